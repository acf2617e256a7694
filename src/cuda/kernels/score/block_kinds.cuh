/* What the masks and the bias do to a block of a tile: the block kind of base/cells.h, as one
 * hexadecimal digit for each group of 64 rows. */
#ifndef CATTN_CUDA_KERNELS_SCORE_BLOCK_KINDS_CUH
#define CATTN_CUDA_KERNELS_SCORE_BLOCK_KINDS_CUH

#include "cuda/kernels/score/functions.cuh"

#define EACH_GROUP (0x111U >> 4 * (3 - GROUPS))
#define ALL_HIDDEN (BOX_IS_HIDDEN * EACH_GROUP)
static_assert(BOX_IS_HIDDEN == 8 && GROUP_ROWS == SUMMARY_CELL, "a group has a digit and a cell");

/* A digit has no room for another source. So where a mask function is partial, it says that the
 * block mask is, and both are then applied if they exist. */
#define MUST_CALL MUST_READ(OF_BLOCK_MASK)

INLINE uint32_t kind_of_group(uint32_t block_kinds, int group) {
    return block_kinds >> 4 * group & 15;
}

/* The cells of a source, as a kernel's rows and columns see them. */
typedef struct Plane {
    int64_t start, row_stride, column_stride;
    uint32_t rows, columns; /* in a cell */
} Plane;

INLINE Plane plane_of(const Cells *cells, const Site *site) {
    int64_t start = site->sequence * cells->sequence_stride + site->head * cells->head_stride;
    uint32_t queries = cells->queries, keys = cells->keys;
    return ROWS_ARE_KEYS(PART)
               ? Plane{start, cells->key_stride, cells->query_stride, keys, queries}
               : Plane{start, cells->query_stride, cells->key_stride, queries, keys};
}

/* A tile's groups, each of so many tokens. A tile of keys may serve several `heads`, from the
 * site's on. They are classified together, so that all take the same blocks. */
typedef struct Groups {
    int tokens, heads;
    bool are_packed; /* with too many heads to look at, so cells that differ by head are partial */
} Groups;

/* Each group's digit is 1 if any of its scores in the block is so. */
typedef struct Findings {
    uint32_t not_hidden, not_full;
} Findings;

/* Cells that are multiples of 64 both ways meet a group's block once, or twice if it is wider. So a
 * few loads, all in flight together, do the work of kind_of_box. */
INLINE Findings sample_cells(const Cells *cells, Plane plane, const Site *site, Groups groups,
                             int column) {
    const uint8_t *of_head = cells->kinds + plane.start;
    int last_column = min32(column + TILE_COLUMNS, site->grid.columns) - 1;
    int64_t left = column / plane.columns * plane.column_stride;
    int64_t right = last_column / plane.columns * plane.column_stride;
    Findings found = {};
    ROLLED_FOR (int head = 0; head < (cells->head_stride ? groups.heads : 1);
                head++, of_head += cells->head_stride) {
        UNROLLED_FOR (int group = 0; group < GROUPS; group++) {
            int row = clamp32(site->row + group * groups.tokens, 0, site->rows - 1);
            const uint8_t *of_row = of_head + row / plane.rows * plane.row_stride;
            uint32_t first = kind_of_cell(cells, of_row[left]);
            uint32_t last =
                TILE_COLUMNS > SUMMARY_CELL ? kind_of_cell(cells, of_row[right]) : first;
            found.not_hidden |= (first != HIDDEN || last != HIDDEN) << 4 * group;
            found.not_full |= (first != FULL || last != FULL) << 4 * group;
        }
    }
    return found;
}

INLINE Findings scan_cells(const Cells *cells, const Site *site, Groups groups, int column) {
    Range columns = {column, min32(column + TILE_COLUMNS, site->grid.columns)};
    Findings found = {};
    ROLLED_FOR (int group = 0; group < GROUPS; group++) {
        int row = clamp32(site->row + group * groups.tokens, 0, site->rows - 1);
        Range rows = {row, min32(row + groups.tokens, site->rows)};
        int kind = kind_of_box(cells, Box{site->sequence,
                                          {site->head, site->head + groups.heads},
                                          ROWS_ARE_KEYS(PART) ? columns : rows,
                                          ROWS_ARE_KEYS(PART) ? rows : columns});
        found.not_hidden |= (kind != HIDDEN) << 4 * group;
        found.not_full |= (kind != FULL) << 4 * group;
    }
    return found;
}

/* A group with no rows counts as hidden. */
INLINE uint32_t classify_block(const Modifiers *modifiers, const Site *site, Groups groups,
                               int column) {
    uint32_t live = 0, block_kinds = 0;
    UNROLLED_FOR (int group = 0; group < GROUPS; group++)
        live |= ((uint32_t)(site->row + group * groups.tokens) < (uint32_t)site->rows) << 4 * group;
    UNROLLED_FOR (int source = 0; source < SOURCES; source++) {
        const Cells *cells = &modifiers->cells[source];
        if (!cells->kinds || (source == OF_BIAS && !has(modifiers, HAS_BIAS)))
            continue;
        if (groups.are_packed && cells->has_heads) {
            block_kinds |= EACH_GROUP * MUST_READ(source);
            continue;
        }
        Plane plane = plane_of(cells, site);
        if (source != OF_BLOCK_MASK)
            plane.rows = plane.columns = SUMMARY_CELL; /* as they are, but known when compiling */
        Findings found = (plane.rows | plane.columns) % SUMMARY_CELL == 0
                             ? sample_cells(cells, plane, site, groups, column)
                             : scan_cells(cells, site, groups, column);
        live &= found.not_hidden;
        block_kinds |= found.not_full * MUST_READ(source);
    }
    if (CALLS(modifiers, HAS_MASK_MOD)) {
        const Cells cells = cells_of_mask_function(site->sequence);
        Findings found = groups.are_packed && cells.has_heads
                             ? Findings{EACH_GROUP, EACH_GROUP}
                             : sample_cells(&cells, plane_of(&cells, site), site, groups, column);
        live &= found.not_hidden;
        block_kinds |= found.not_full * MUST_CALL;
    }
    return block_kinds & live * 15 | (live ^ EACH_GROUP) * BOX_IS_HIDDEN;
}

#endif
