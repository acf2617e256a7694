#include "cuda/host/tensor_map.h"

#include "base/error.h"
#include "cuda/host/driver.h"

_Static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) &&
                   _Alignof(TensorMap) >= _Alignof(CUtensorMap),
               "TensorMap stands for CUtensorMap");

#define ROW_ALIGNMENT 16 /* bytes */
#define LARGEST_STRIDE ((int64_t)1 << 40)

bool cattn_is_mappable(const cattn_tensor *tensor) {
    if (is_empty(tensor))
        return true;
    int64_t bytes = element_bytes(tensor->dtype);
    uintptr_t address = (uintptr_t)tensor->data;
    for (int axis = 0; axis < DIM; axis++) {
        int64_t stride = tensor->stride[axis] * bytes;
        if (stride < 0 || stride >= LARGEST_STRIDE || stride % ROW_ALIGNMENT)
            return false;
    }
    /* A map starts up to a tile early. Below 4 GiB, an address is an offset from NULL in a plan. */
    uintptr_t early = (uintptr_t)(LARGEST_TILE * tensor->stride[TOKEN] * bytes);
    bool can_start_early = address > early || address >> 32 == 0;
    return tensor->stride[DIM] == 1 && address % ROW_ALIGNMENT == 0 && can_start_early;
}

/* The dimensions are column, row of the tile, token, head and batch. */
typedef struct Layout {
    cuuint64_t sizes[5], strides[4], heads_in_box;
} Layout;

static cattn_status encode(void *start, const Layout *layout, TensorMap *map) {
    cuuint32_t box[] = {BOX_COLUMNS, (cuuint32_t)layout->sizes[1], 1,
                        (cuuint32_t)layout->heads_in_box, 1},
               steps[] = {1, 1, 1, 1, 1};
    return cattn_driver_status(
        cattn_driver.cuTensorMapEncodeTiled(
            (CUtensorMap *)map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, start, layout->sizes,
            layout->strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a tensor to the GPU");
}

enum { KEPT_MAPS = 8 };

typedef struct RecentMaps {
    TensorMap maps[KEPT_MAPS];
    Layout layouts[KEPT_MAPS];
    void *starts[KEPT_MAPS];
    unsigned made;
} RecentMaps;

/* If it were inlined, the compiler would look the thread's storage up again at each use. */
__attribute__((noinline)) static RecentMaps *recent_maps(void) {
    static _Thread_local RecentMaps recent;
    return &recent;
}

static bool has_layout(const RecentMaps *recent, int place, const Layout *layout) {
    return memcmp(&recent->layouts[place], layout, sizeof *layout) == 0;
}

/* Giving a recent map a new address takes less time than encoding one. */
static cattn_status make_map(const RecentMaps *recent, void *start, const Layout *layout,
                             TensorMap *map) {
    for (int i = 0; i < KEPT_MAPS; i++) {
        if (has_layout(recent, i, layout)) {
            *map = recent->maps[i];
            return cattn_driver_status(
                cattn_driver.cuTensorMapReplaceAddress((CUtensorMap *)map, start),
                "describe a tensor to the GPU");
        }
    }
    return encode(start, layout, map);
}

/* An allocator tends to give a loop the same addresses again. Then the driver is not needed. */
static cattn_status find_map(void *start, const Layout *layout, TensorMap *map) {
    RecentMaps *recent = recent_maps();
    for (int i = 0; i < KEPT_MAPS; i++) {
        if (recent->starts[i] == start && has_layout(recent, i, layout)) {
            *map = recent->maps[i];
            return CATTN_OK;
        }
    }
    TRY(make_map(recent, start, layout, map));
    unsigned place = recent->made++ % KEPT_MAPS;
    recent->maps[place] = *map;
    recent->layouts[place] = *layout;
    recent->starts[place] = start;
    return CATTN_OK;
}

/* Row and token have the same stride: kernels/load/tma_rows.cuh tells how that cuts a tile
 * anywhere. */
static cattn_status map_rows(const cattn_tensor *tensor, int32_t tile_rows, int32_t heads,
                             bool cuts_ends, TensorMap *map) {
    if (is_empty(tensor))
        return CATTN_OK;
    View view = cattn_view(tensor);
    const int64_t *shape = tensor->shape;
    Layout layout = {{stored_dim(tensor), tile_rows, shape[TOKEN] + 1, shape[HEAD], shape[BATCH]},
                     {view.token_stride, view.token_stride, view.head_stride, view.batch_stride},
                     heads};
    return find_map(view.data - (cuts_ends ? tile_rows * view.token_stride : 0), &layout, map);
}

cattn_status cattn_map_tensor(const cattn_tensor *tensor, int32_t tile_rows, TensorMap *map) {
    return map_rows(tensor, tile_rows, 1, true, map);
}

cattn_status cattn_map_packed(const cattn_tensor *tensor, int32_t tokens, int32_t heads,
                              TensorMap *map) {
    return map_rows(tensor, tokens, heads, true, map);
}

cattn_status cattn_map_late_rows(const cattn_tensor *tensor, int32_t tile_rows, TensorMap *map) {
    return map_rows(tensor, tile_rows, 1, false, map);
}

cattn_status cattn_map_blank(const cattn_tensor *some, int32_t tile_columns, TensorMap *map) {
    return is_empty(some) ? CATTN_OK
                          : find_map(some->data,
                                     &(Layout){.sizes = {1, BLANK_ROWS(tile_columns), 1, 1, 1},
                                               .heads_in_box = 1},
                                     map);
}

View cattn_view(const cattn_tensor *tensor) {
    int64_t bytes = element_bytes(tensor->dtype);
    const int64_t *stride = tensor->stride;
    return (View){tensor->data, stride[BATCH] * bytes, stride[TOKEN] * bytes, stride[HEAD] * bytes,
                  stride[DIM] * bytes};
}

Extent cattn_extent(const cattn_tensor *tensor) {
    const int64_t *shape = tensor->shape;
    return (Extent){shape[BATCH] * shape[TOKEN] * shape[HEAD], (int32_t)shape[TOKEN],
                    (int32_t)shape[HEAD], (int32_t)shape[DIM]};
}

Elements cattn_elements(const cattn_tensor *tensor) {
    _Static_assert(IS_F32 == (int)CATTN_F32 && IS_BF16 == (int)CATTN_BF16 &&
                       IS_F16 == (int)CATTN_F16 && IS_E4M3 == (int)CATTN_F8_E4M3,
                   "the kernels number the dtypes alike");
    if (is_empty(tensor))
        return (Elements){0};
    const int64_t *stride = tensor->stride;
    int64_t start = (int64_t)(intptr_t)tensor->data / element_bytes(tensor->dtype);
    int64_t steps = start | tensor->shape[DIM] | stride[BATCH] | stride[TOKEN] | stride[HEAD];
    return (Elements){cattn_view(tensor), tensor->dtype,
                      stride[DIM] == 1 && steps % PIECE_COLUMNS == 0};
}
