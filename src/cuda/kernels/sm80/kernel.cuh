/* The frame of an attention kernel for any GPU from compute capability 8.0 on.
 *
 * A few thread blocks stay on each multiprocessor and work through tiles of TILE_ROWS rows. Each
 * warp keeps the sums of its rows in registers while the columns stream past in blocks of
 * TILE_COLUMNS, and all warps share in the loads.
 *
 * The file that includes this one, last, has defined the arithmetic:
 *
 *     State                        a thread's registers
 *     begin(w, state)              before a tile's first block
 *     work(w, state, walk)         adds a walk's blocks to the sums, and calls count_block for each
 *     set_aside, add_back          (w, state): move the sums to the workspace, and add them back
 *     finish(w, state)             writes the outputs
 */
#ifndef CATTN_CUDA_KERNELS_SM80_KERNEL_CUH
#define CATTN_CUDA_KERNELS_SM80_KERNEL_CUH

#define LONGEST_RUN (LONGEST_SUM(ELEMENT_BYTES) / TILE_COLUMNS)

/* Before the block at `column` is added to the sums. For an invariant result, runs end at fixed
 * keys.
 */
INLINE void count_block(Warp *w, State *state, uint32_t column) {
    const uint32_t longest = LONGEST_SUM(ELEMENT_BYTES);
    bool starts_run =
        CAN_SERVE ? column / longest != w->info.column / longest : w->summed % LONGEST_RUN == 0;
    if (starts_run && w->summed > 0) {
        if (w->summed > LONGEST_RUN)
            add_back(w, state);
        set_aside(w, state);
        w->summed = LONGEST_RUN; /* enough to say that some are aside */
    }
    w->summed++;
}

INLINE void enter_tile(Warp *w, const Tile *tile) {
    const AttentionParams *params = &w->params->attention;
    const Site *site = &w->info.site;
    w->tile = tile;
    w->info.site = site_of(&params->schedule, tile);
    w->summed = 0;
    w->seen = w->unmasked = Range{0, 0};
    /* With packed heads, a warp may have any of its unit's tokens. */
    bool is_packed = packed_heads(packing_of(w)) > 1;
    int row =
        site->row + (is_packed ? tokens_in(packing_of(w), w->row - w->row % ROW_UNIT) : w->row);
    int count = min32(site->rows - row, is_packed ? tokens_in(packing_of(w), ROW_UNIT) : WARP_ROWS);
    if (row < 0 || count <= 0)
        return;
    Range first = visible_columns(PART, &params->schedule.rules, site->grid, row);
    Range last = visible_columns(PART, &params->schedule.rules, site->grid, row + count - 1);
    w->seen = Range{first.begin, last.end};
    /* The other signs are applied along with the mask. */
    if (params->sign == 1 && (!SHARES_DSCORES || count == WARP_ROWS))
        w->unmasked =
            unmasked_columns(modifiers_of(w), first, last, site->rows, site->grid.columns);
}

INLINE void attend_tile(Warp *w) {
    State state;
    UNROLLED_FOR (int which = 0; which < RESIDENTS; which++)
        load_resident(w, which);
    begin(w, &state);
    ROLLED_FOR (int left = repeats_of(&w->params->attention.schedule); left > 0; left--) {
        complete_block_info(modifiers_of(w), &w->info);
        Walk walk = start_walk(w);
        work(w, &state, &walk);
        w->info.site.head += ROWS_ARE_KEYS(PART);
    }
    if (w->summed > LONGEST_RUN)
        add_back(w, &state);
    finish(w, &state);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    KERNEL(const __grid_constant__ Sm80Params params) {
    extern __shared__ __align__(128) char memory[];
    Warp warp = {&params, (Shared *)memory, uniform(threadIdx.x / 32)}, *w = &warp;
    w->partner = (uint32_t)w->index % PARTNERS;
    w->row = (uint32_t)w->index / PARTNERS * WARP_ROWS;
    int32_t entry = 0;
    for (uint32_t round = 0;; round++) {
        Tile *tile = &w->shared->tiles[round % 2];
        if (threadIdx.x == 0) {
            *tile = next_tile(&params.attention.schedule, round, &entry);
            fit_to_sequence(&params.attention.schedule, tile);
            find_blocks(tile, origin_of(w, tile->seen));
        }
        await_loads();
        if (tile->head < 0)
            return;
        enter_tile(w, tile);
        attend_tile(w);
    }
}

#endif
