/* The gradient of the bias on any GPU; dbias.cuh has the method. */
#ifndef FEATURES
#define FEATURES MODIFIED
#endif
#define STRIPS 1

#include "cuda/kernels/dbias_store.cuh"
#include "cuda/kernels/sm80/products.cuh"

#define STEPS_AT_ONCE 32

typedef struct Shared {
    union {
        char slices[2][2][SLICE_BYTES]; /* [stage][of the queries, of the keys] */
        Staging sums;
    };
    Step steps[STEPS_AT_ONCE];
    bool adds[STEPS_AT_ONCE];
} Shared;

static_assert(sizeof(Shared) <= SM80_DBIAS_BYTES && THREADS == SM80_DBIAS_THREADS,
              "the host launches it otherwise");

/* A step's slices are those of Q and K, and then those of dout and V. */
INLINE void load_slice(const Sm80DbiasParams *params, Shared *shared, const Step *step, int slice) {
    const DbiasParams *common = &params->common;
    const Site *site = &step->info.site;
    uint32_t to = shared_address(shared->slices[slice % 2]);
    int which = slice >= slices_of(common, 0), dim = common->input_dims[which];
    int skipped = (slice - which * slices_of(common, 0)) * BOX_ROW_BYTES;
    Rows both[] = {
        rows_of(&params->of_queries[which], step->queries, site->head, site->row, site->rows, dim),
        rows_of(&params->of_keys[which], step->keys, site->head / common->group, step->info.column,
                site->grid.columns, dim)};
    UNROLLED_FOR (int i = 0; i < 2; i++) {
        both[i].first += skipped;
        both[i].width -= skipped;
        load_rows(to + i * SLICE_BYTES, DBIAS_TILE, BOX_COLUMNS, own_part(both[i], DBIAS_TILE),
                  false);
    }
}

/* dots [16, TILE_COLUMNS] = Q K^T, or dout V^T. */
INLINE void multiply(const Sm80DbiasParams *params, Shared *shared, const Step *step, int row,
                     float dots[STRIPS][FLOATS], int which) {
    int first = slices_of(&params->common, 0), all = first + slices_of(&params->common, 1);
    ROLLED_FOR (int slice = which * first; slice < (which ? all : first); slice++) {
        await_loads();
        if (slice + 1 < all)
            load_slice(params, shared, step, slice + 1);
        uint32_t pair = shared_address(shared->slices[slice % 2]);
        add_dots(dots, pair + row * BOX_ROW_BYTES, NULL, pair + SLICE_BYTES, 0,
                 BOX_ROW_BYTES / ELEMENT_BYTES);
    }
}

INLINE void take_step(const Sm80DbiasParams *params, Shared *shared, const Step *step, int row,
                      float *sums) {
    float weights[STRIPS][FLOATS] = {}, dweights[STRIPS][FLOATS] = {};
    Fetched fetched;
    load_slice(params, shared, step, 0);
    fetch_for_step(&fetched, &params->common, step, row);
    multiply(params, shared, step, row, weights, FOR_SCORES);
    find_weights(weights[0], &fetched, &params->common, step, row, 0);
    multiply(params, shared, step, row, dweights, FOR_DWEIGHTS);
    add_dscores(sums, weights[0], dweights[0], &fetched, &params->common, step, row);
    __syncthreads();
}

/* The first warp's lanes work out one step each, and those that add something are taken in turn. */
INLINE void add_up_tile(const Sm80DbiasParams *params, Shared *shared, uint32_t tile, int row,
                        float *sums) {
    const DbiasParams *common = &params->common;
    Range steps = steps_of_split(common, tile / common->tiles);
    ROLLED_FOR (uint32_t first = steps.begin; first < steps.end; first += STEPS_AT_ONCE) {
        __syncthreads();
        if (threadIdx.x < STEPS_AT_ONCE) {
            int32_t corner[4];
            uint32_t index = first + threadIdx.x;
            find_corner(common, tile, corner);
            shared->adds[threadIdx.x] =
                index < steps.end && find_step(common, corner, index, &shared->steps[threadIdx.x]);
        }
        __syncthreads();
        ROLLED_FOR (int i = 0; i < STEPS_AT_ONCE; i++)
            if (shared->adds[i])
                take_step(params, shared, &shared->steps[i], row, sums);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const __grid_constant__ Sm80DbiasParams params) {
    extern __shared__ __align__(128) char memory[];
    Shared *shared = (Shared *)memory;
    const DbiasParams *common = &params.common;
    int row = uniform(threadIdx.x / 32) * 16;
    ROLLED_FOR (uint32_t tile = blockIdx.x; tile < common->tiles * common->splits;
                tile += gridDim.x) {
        float sums[FLOATS] = {};
        add_up_tile(&params, shared, tile, row, sums);
        int32_t corner[4], place = place_of_tile(common, tile);
        find_corner(common, tile, corner);
        BlockInfo info = {Site{place, corner[HEAD_AXIS], corner[QUERY_AXIS]}, corner[KEY_AXIS]};
        store_sums(common, &info, sums, shared->sums, row);
    }
}
