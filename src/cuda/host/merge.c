#include "cuda/host/merge.h"

#include "cuda/host/launch.h"
#include "cuda/host/tensor_map.h"

_Static_assert(CATTN_MAX_PARTS <= MOST_MERGED, "one launch takes them all");

cattn_status cattn_launch_merge(const Merge *merge, const Gpu *gpu, CUstream stream) {
    MergeParams params = {.out = cattn_elements(&merge->out),
                          .lse = cattn_view(&merge->lse),
                          .extent = cattn_extent(&merge->out),
                          .count = merge->count,
                          .lanes_log2 = lanes_log2_for(merge->out.shape[DIM])};
    for (int32_t i = 0; i < merge->count; i++) {
        params.outs[i] = cattn_elements(&merge->outs[i]);
        params.lses[i] = cattn_view(&merge->lses[i]);
    }
    int64_t blocks = CEIL_DIV(params.extent.rows, MERGE_THREADS >> params.lanes_log2);
    return cattn_launch(&cattn_helper_kernels[MERGE], gpu, stream, blocks, &params);
}
