/* The tensor memory accelerator and its maps. Loads land in any order, when the scheduler gives the
 * copy engine a turn, and most of them only once a thread waits. Until then their destination is
 * garbage. A store happens when it is awaited, and its source must not have changed. */
#include "block.h"

#include <cuda.h>

#include <stdlib.h>
#include <string.h>

enum { RANK = 5, MOST_TRANSFERS = 4096, MARK = 0x70616d74 };

typedef struct Map {
    char *start;
    uint64_t sizes[RANK], strides[RANK]; /* the strides are in bytes */
    uint32_t box[RANK], swizzle, mark;
} Map;
_Static_assert(sizeof(Map) <= sizeof(CUtensorMap), "a map does not fit");

static uint32_t bytes_of_type(CUtensorMapDataType type) {
    switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
        return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
        return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
        return 4;
    default:
        return 0;
    }
}

CUresult cuTensorMapReplaceAddress(CUtensorMap *tensorMap, void *globalAddress) {
    Map *map = (Map *)tensorMap;
    if ((uintptr_t)map % 64 || map->mark != MARK || (uintptr_t)globalAddress % PIECE_BYTES)
        return CUDA_ERROR_INVALID_VALUE;
    map->start = globalAddress;
    return CUDA_SUCCESS;
}

/* What cuda.h forbids is invalid, and what it allows but this does not model is not supported. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *tensorMap, CUtensorMapDataType tensorDataType,
                                cuuint32_t tensorRank, void *globalAddress,
                                const cuuint64_t *globalDim, const cuuint64_t *globalStrides,
                                const cuuint32_t *boxDim, const cuuint32_t *elementStrides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion l2Promotion,
                                CUtensorMapFloatOOBfill oobFill) {
    (void)l2Promotion;
    Map map = {.strides = {bytes_of_type(tensorDataType)}, .mark = MARK};
    if (tensorRank != RANK || !map.strides[0] || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
        swizzle > CU_TENSOR_MAP_SWIZZLE_128B || oobFill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
        return CUDA_ERROR_NOT_SUPPORTED;
    for (int axis = 0; axis < RANK; axis++) {
        map.sizes[axis] = globalDim[axis];
        map.box[axis] = boxDim[axis];
        if (axis > 0)
            map.strides[axis] = globalStrides[axis - 1];
        if (map.sizes[axis] - 1 > UINT32_MAX || map.box[axis] - 1 > 255 ||
            map.strides[axis] >> 40 || (axis > 0 && map.strides[axis] % PIECE_BYTES))
            return CUDA_ERROR_INVALID_VALUE;
        if (elementStrides[axis] != 1)
            return CUDA_ERROR_NOT_SUPPORTED;
    }
    uint64_t row_bytes = map.box[0] * map.strides[0];
    map.swizzle = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16U << swizzle;
    if (row_bytes % PIECE_BYTES || (map.swizzle && row_bytes > map.swizzle))
        return CUDA_ERROR_INVALID_VALUE;
    if (row_bytes < map.swizzle)
        return CUDA_ERROR_NOT_SUPPORTED;
    memset(tensorMap, 0, sizeof *tensorMap);
    memcpy(tensorMap, &map, sizeof map);
    return cuTensorMapReplaceAddress(tensorMap, globalAddress);
}

/* ---- Transfers ------------------------------------------------------------------------------- */

typedef struct Transfer {
    enum { LOAD, STORE, ADD } kind;
    int thread;
    bool is_eager;
    uint32_t address, bytes, barrier; /* in shared memory */
    char *original;                   /* of a STORE or an ADD: its source at the start */
    const Map *map;
    int32_t corner[RANK];
    float *sums;
} Transfer;

static Transfer transfers[MOST_TRANSFERS];
static int count;
static uint32_t eagerness; /* how many of four loads do not wait to be awaited */

void reset_transfers(void) {
    while (count > 0)
        free(transfers[--count].original);
    eagerness = draw(2) ? 0 : draw(5);
}

/* How many bytes of the piece at this offset in the box are within the tensor, and where. */
static uint32_t locate_piece(const Transfer *transfer, uint32_t offset, char **global) {
    const Map *map = transfer->map;
    uint64_t rest = offset / map->strides[0], place = 0, room = 0;
    for (int axis = 0; axis < RANK; rest /= map->box[axis++]) {
        uint64_t index = (int64_t)transfer->corner[axis] + rest % map->box[axis];
        if (index >= map->sizes[axis]) /* or negative */
            return 0;
        place += index * map->strides[axis];
        room = axis == 0 ? (map->sizes[0] - index) * map->strides[0] : room;
    }
    *global = map->start + place;
    return room < PIECE_BYTES ? (uint32_t)room : PIECE_BYTES;
}

static void move_box(const Transfer *transfer) {
    for (uint32_t offset = 0; offset < transfer->bytes; offset += PIECE_BYTES) {
        uint32_t address = swizzled(transfer->address + offset, transfer->map->swizzle);
        char *piece = shared_bytes(address, PIECE_BYTES, PIECE_BYTES), *global = NULL;
        uint32_t bytes = locate_piece(transfer, offset, &global);
        if (transfer->kind == LOAD) {
            memset(piece, 0, PIECE_BYTES);
            note_store(address, -1);
        }
        if (bytes)
            memcpy(transfer->kind == LOAD ? piece : global, transfer->kind == LOAD ? global : piece,
                   bytes);
    }
}

static void finish_store(const Transfer *transfer) {
    const char *source = shared_bytes(transfer->address, transfer->bytes, 1);
    bool changed = memcmp(source, transfer->original, transfer->bytes) != 0;
    free(transfer->original);
    if (changed)
        fail("shared memory at %#x changed while TMA was storing it for thread %d",
             transfer->address, transfer->thread);
    if (transfer->kind == STORE)
        move_box(transfer);
    else
        for (uint32_t i = 0; i < transfer->bytes / sizeof(float); i++)
            transfer->sums[i] += ((const float *)source)[i];
}

static Transfer take(int index) {
    Transfer transfer = transfers[index];
    transfers[index] = transfers[--count];
    return transfer;
}

bool finish_a_load(void) {
    for (int turn = 0, first = (int)draw(count); turn < count; turn++) {
        int index = (first + turn) % count;
        if (transfers[index].kind == LOAD &&
            (transfers[index].is_eager || is_awaited(transfers[index].barrier))) {
            Transfer load = take(index);
            move_box(&load);
            count_on_barrier(load.barrier, 0, -(int)load.bytes);
            return true;
        }
    }
    return false;
}

void check_end_of_transfers(void) {
    if (count > 0)
        fail("it ends before a TMA transfer that thread %d started at %#x", transfers->thread,
             transfers->address);
}

static void start(Transfer transfer) {
    uint32_t alignment = transfer.kind == ADD ? PIECE_BYTES : 128;
    if (count == MOST_TRANSFERS)
        fail("%d TMA transfers are under way", count);
    transfer.thread = own_thread();
    transfer.is_eager = draw(4) < eagerness;
    if (transfer.kind == LOAD) {
        memset(shared_bytes(transfer.address, transfer.bytes, alignment), GARBAGE, transfer.bytes);
    } else {
        const char *source = shared_bytes(transfer.address, transfer.bytes, alignment);
        for (uint32_t offset = 0; offset < transfer.bytes; offset += PIECE_BYTES)
            if (!is_fenced(transfer.address + offset))
                fail("shared memory at %#x reaches TMA with no fence.proxy.async",
                     transfer.address + offset);
        transfer.original = malloc(transfer.bytes);
        if (!transfer.original)
            fail("the host is out of memory");
        memcpy(transfer.original, source, transfer.bytes);
    }
    transfers[count++] = transfer;
}

static void start_box(Transfer transfer, const Map *map, const int32_t corner[RANK]) {
    if ((uintptr_t)map % 64 || map->mark != MARK)
        fail("there is no tensor map at %p", (const void *)map);
    if (corner[0] * map->strides[0] % PIECE_BYTES)
        fail("a box starts at column %d, which is not on a multiple of 16 bytes", corner[0]);
    transfer.map = map;
    transfer.bytes = (uint32_t)map->strides[0];
    for (int axis = 0; axis < RANK; axis++) {
        if (transfer.kind == STORE && corner[axis] < 0)
            fail("a box to store starts at %d on axis %d", corner[axis], axis);
        transfer.corner[axis] = corner[axis];
        transfer.bytes *= map->box[axis];
    }
    start(transfer);
}

void gpu_tma_load(uint32_t to, const void *map, const int32_t corner[5], uint32_t barrier) {
    start_box((Transfer){.kind = LOAD, .address = to, .barrier = barrier}, map, corner);
}

void gpu_tma_store(uint32_t from, const void *map, const int32_t corner[5]) {
    start_box((Transfer){.kind = STORE, .address = from}, map, corner);
}

void gpu_tma_add(void *to, uint32_t from, uint32_t bytes) {
    if (((uintptr_t)to | bytes) % PIECE_BYTES)
        fail("TMA adds %u bytes to %p; both must be multiples of 16", bytes, to);
    start((Transfer){.kind = ADD, .address = from, .bytes = bytes, .sums = to});
}

void gpu_await_stores(void) {
    dawdle();
    for (int index = count - 1; index >= 0; index--) {
        if (transfers[index].kind != LOAD && transfers[index].thread == own_thread()) {
            Transfer store = take(index);
            finish_store(&store);
        }
    }
}
