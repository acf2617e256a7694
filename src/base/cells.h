/* What a mask, a bias or a block mask does to a tile of scores, found without reading all of it.
 *
 * The scores are cut into cells, and one byte gives each cell's kind. A summary holds such bytes
 * for cells of 64 by 64. A block mask is such bytes already, for cells of its own size. */
#ifndef CATTN_BASE_CELLS_H
#define CATTN_BASE_CELLS_H

#include "base/freestanding.h"
#include "base/visible.h"

/* A full cell changes no score. It is never wrong to treat any cell as partial, and read it. */
enum { HIDDEN = 0, FULL = 1, PARTIAL = 2 };

#define SUMMARY_CELL 64

typedef struct Cells {
    const uint8_t *kinds; /* NULL if there is no such tensor */
    int64_t sequence_stride, head_stride, query_stride, key_stride; /* 0 where it is broadcast */
    int32_t queries, keys;                                          /* in one cell */
    bool are_booleans;                                              /* so any byte but 0 is FULL */
    bool has_heads; /* even with a stride of 0, so that what depends on this gives the same bits */
} Cells;

INLINE uint32_t kind_of_cell(const Cells *cells, uint8_t byte) {
    return cells->are_booleans ? byte != 0 : byte;
}

/* Some scores of one sequence. The ranges are not empty, and lie within its lengths. */
typedef struct Box {
    int32_t sequence;
    Range heads, queries, keys;
} Box;

INLINE int32_t kind_of_box(const Cells *cells, Box box) {
    if (!cells->kinds)
        return FULL;
    const uint8_t *of_head =
        cells->kinds + box.sequence * cells->sequence_stride + box.heads.begin * cells->head_stride;
    uint32_t top = (uint32_t)box.queries.begin / (uint32_t)cells->queries;
    uint32_t bottom = (uint32_t)(box.queries.end - 1) / (uint32_t)cells->queries;
    uint32_t left = (uint32_t)box.keys.begin / (uint32_t)cells->keys;
    uint32_t right = (uint32_t)(box.keys.end - 1) / (uint32_t)cells->keys;
    uint32_t not_hidden = 0, not_full = 0;
    ROLLED_FOR (int32_t heads = cells->head_stride ? box.heads.end - box.heads.begin : 1; heads > 0;
                heads--, of_head += cells->head_stride) {
        ROLLED_FOR (uint32_t row = top; row <= bottom; row++) {
            ROLLED_FOR (uint32_t column = left; column <= right; column++) {
                uint32_t kind = kind_of_cell(
                    cells, of_head[row * cells->query_stride + column * cells->key_stride]);
                not_hidden |= kind;
                not_full |= kind ^ FULL;
            }
        }
    }
    return !not_hidden ? HIDDEN : !not_full ? FULL : PARTIAL;
}

/* A problem's cells come from three sources. */
enum { OF_MASK, OF_BIAS, OF_BLOCK_MASK, SOURCES };

/* The block kind on a box: BOX_IS_HIDDEN, or else a bit for each source that must be read. */
#define MUST_READ(source) (1U << (source))
#define BOX_IS_HIDDEN MUST_READ(SOURCES)

INLINE uint32_t classify_box(const Cells cells[SOURCES], Box box) {
    uint32_t block_kind = 0;
    ROLLED_FOR (int32_t source = 0; source < SOURCES; source++) {
        int32_t kind = kind_of_box(&cells[source], box);
        if (kind == HIDDEN)
            return BOX_IS_HIDDEN;
        block_kind |= kind == PARTIAL ? MUST_READ(source) : 0;
    }
    return block_kind;
}

#endif
