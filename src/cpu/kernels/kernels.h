/* The contract between the loop nest and the tile kernels of one instruction set.
 *
 * Queries run along the vector lanes, so a tile's queries, scores and output are all held
 * transposed. A row's maximum, sum and rescaling then need no step across lanes, and every matrix
 * product has one form: broadcast an element of one operand into a row of vectors of the other. */
#ifndef CATTN_CPU_KERNELS_KERNELS_H
#define CATTN_CPU_KERNELS_KERNELS_H

#include "base/problem.h"

#define LOG2_E 1.4426950408889634

enum {
    CACHE_LINE = 64,
    LINE_WORDS = CACHE_LINE / sizeof(float),
    MAX_TILE_ROWS = 64,
    MAX_TILE_VECTORS = 6,
    MAX_ROWS = 192, /* in a tile or a block */
    MAX_UPCOMING = 8,
    LONG_BLOCK_KEYS = 512,  /* of decoding, whose prefetching starts anew in each block */
    SHORT_BLOCK_KEYS = 128, /* of decoding with modifiers */
    STREAMS = 4,            /* decoding reads the quarters of a block side by side */
    MOST_SWEEP_KEYS = 4 * STREAMS,
    MOST_LEAD = 32 * STREAMS,
    BAND_ROWS = 4,
    KEY_STEP = 2 /* divides every level's key_step */
};

/* 32 bits of an operand: one float, or two bf16 that are neighbours along the summed axis. */
typedef float Word;

/* What ALiBi and dropout know of each row of a tile. */
typedef struct RowTerms {
    float slope[MAX_TILE_ROWS];
    int32_t position[MAX_TILE_ROWS];
    uint32_t dropout_word[MAX_TILE_ROWS];
} RowTerms;

/* Rows of attention that read the same keys, and their running state. The arrays have one entry a
 * row. Lanes past the last row hold zeros, and are never stored. */
typedef struct QueryTile {
    _Alignas(CACHE_LINE) float row_max[MAX_TILE_ROWS]; /* of the scores so far */
    float row_sum[MAX_TILE_ROWS];                      /* of the weights so far */
    float next_max[MAX_TILE_ROWS];                     /* from `score` to `softmax` */
    float rescale[MAX_TILE_ROWS];                      /* from `softmax` to `accumulate` */
    int32_t begin[MAX_TILE_ROWS], end[MAX_TILE_ROWS];  /* visible keys; neither ever falls */
    Word *queries;                                     /* [words in a row][tile_rows] */
    float *output;   /* [value_dim, rounded up to a line][tile_rows], not yet divided by row_sum */
    RowTerms *terms; /* NULL without ALiBi and dropout */
    TileKeys seen;
    int64_t first_row;
    int32_t rows, vectors;
    bool is_loaded, has_output;   /* false until the first step, and until the first `accumulate` */
    bool is_stored, is_restarted; /* see cattn_restart_overflowed_rows */
} QueryTile;

/* Some rows of one of the caller's tensors. A NULL row reads as zeros, like any past the last. */
typedef struct Rows {
    const cattn_tensor *tensor;
    int32_t count;
    void *at[MAX_ROWS];
} Rows;

/* What will be read or written soon. The products prefetch it in passing. */
typedef struct Upcoming {
    uintptr_t tile; /* the next tile's arrays, from the first byte not yet asked for */
    bool can_wait;  /* there are enough steps to ask for the rows slowly */
    int32_t count;
    Rows rows[MAX_UPCOMING]; /* the soonest last */
} Upcoming;

/* Up to BAND_ROWS rows of a tile that is decoded. Such a tile's output is [row][value_dim]. Here
 * both dimensions are rounded up to whole vectors. */
typedef struct Band {
    QueryTile *tile;
    int32_t first_row, rows;
    int64_t member; /* its KV head, counted within the bundle */
    float *queries; /* [vector of columns][BAND_ROWS] */
    float *sums;    /* laid out like the queries; zeros between steps */
    float *scores;  /* [slot][BAND_ROWS]; then weights */
} Band;

/* A block of keys or values in decoding. `at` holds the rows of the bundle's first KV head, in the
 * order of their slots. */
typedef struct Block {
    const cattn_tensor *tensor;
    int64_t count, member_bytes;
    int64_t sweep_keys; /* a multiple of STREAMS that divides MOST_SWEEP_KEYS; it changes no bit */
    float *staged; /* NULL, or room to copy each sweep into floats; only then may a row be NULL */

    /* The products prefetch so many slots ahead. That many of the next block's rows follow this
     * block's in `at`. */
    int64_t lead;
    void *at[LONG_BLOCK_KEYS + MOST_LEAD];
} Block;

/* Decoding pads a block to whole sweeps. */
static inline int32_t slots_in(Range block) {
    return ROUND_UP(block.end - block.begin, MOST_SWEEP_KEYS);
}

/* A block's rows and a band's scores lie in the order in which they are read: one from each stream
 * in turn. */
static inline int32_t slot_of(int32_t key, int32_t slots) {
    return key % (slots / STREAMS) * STREAMS + key / (slots / STREAMS);
}

/* Rows, copied from the caller's layout and dtype into words. A panel is packed "along" if a
 * product sums over the head dimension, and a word then holds neighbouring columns of one row. It
 * is packed "across" if the product sums over the rows, and a word then holds one column of
 * neighbouring rows. */
typedef struct Panel {
    Word *words;
    int32_t width, stride; /* in words */
} Panel;

/* The keys of a block that one tile sees. Vector v of the tile needs only the first keys[v]
 * keys, which trims a tile on the causal diagonal to a staircase. */
typedef struct Step {
    Range block;
    Upcoming *upcoming; /* NULL in decoding */
    int32_t first_key;
    int32_t keys[MAX_TILE_VECTORS];
    float *scores; /* [key][tile_rows]; then weights, in words: [key / word_elements][tile_rows] */
} Step;

/* For one row, a byte for each of a step's keys: 0 if a mask hides it. */
typedef uint8_t Flags[MAX_ROWS];

/* What the modifiers do in one step. The arrays have the layout of the step's scores. What does not
 * apply is 0 or NULL. */
typedef struct Changes {
    float scale; /* comes first, and is always applied */
    float cap;
    bool has_alibi;
    const Rows *bias;   /* from the step's first key on */
    const Flags *flags; /* [tile_rows] */
    bool keeps_hidden;  /* a score of -infinity stays so, whatever is added to it */

    /* Dropout. */
    const uint32_t *key_words;
    uint32_t threshold;
    float factor;

    /* Written for derivatives: that of the cap and score_mod, and dS before it is applied. */
    float *dcaps, *dbias;
} Changes;

/* A run of vectors, `stride` words apart. If it `has_rows`, each vector of a tile's rows has its
 * own run, beside that of the one before. */
typedef struct Operand {
    Value *at;
    int32_t stride;
    bool has_rows;
} Operand;

static inline Value *at_lane(Operand operand, int32_t lane) {
    return operand.at + (operand.has_rows ? lane : 0);
}

/* What an instruction may do besides a node's operation. */
enum {
    OP_SPREAD = OPCODES, /* each lane of a becomes a whole vector */
    OP_UNLESS_HIDDEN,    /* b * c, or 0 where a is -infinity */
    OP_ADD_PRODUCT,      /* to += a * b, unless a is 0 */
    OP_COUNT             /* one vector: the sum of a's, which are bools */
};

/* One operation of a user's function. An operand that it does not use must still be readable. */
typedef struct Instruction {
    Node node;
    bool takes_floats;            /* as its first operand */
    const cattn_captured *tensor; /* of OP_LOAD */
    Operand to, a, b, c;
} Instruction;

/* A tile of the backward pass. dq takes the place of the output, with a `rescale` of 1, and with a
 * `row_sum` of 1, or of 0 for a row that has no gradient. */
typedef struct GradientTile {
    QueryTile base;
    /* The row statistics. The LSE is divided by the scale, so that it can be subtracted from the
     * scores exactly. What that division rounded away is kept as a base-2 exponent. */
    _Alignas(CACHE_LINE) float lse[MAX_TILE_ROWS];
    float lse_remainder[MAX_TILE_ROWS];
    float delta[MAX_TILE_ROWS];     /* dout . out - dlse */
    float large_lse[MAX_TILE_ROWS]; /* or 0. Where it is not, `lse` is of its remainder. */
    bool has_large_lse;
    Word *douts;                 /* transposed, like the queries */
    Panel query_rows, dout_rows; /* packed across, for dk and dv */
} GradientTile;

typedef struct GradientStep {
    Step base;               /* its scores become dS, in the layout of the forward's weights */
    float *dweights;         /* dP: [key][tile_rows] */
    Word *weights, *dscores; /* P and dS: [key][tile_rows / word_elements] */
} GradientStep;

/* The twin of a tile in forward mode, with its queries' and its output's tangents. Its row_sum is
 * that of H = P * (tS - centre). */
typedef struct TangentTile {
    QueryTile base;
    /* The centre is the row's mean tS as it was when the weights summed to `centred_sum`. It spares
     * H the rounding of what cancels in the end. */
    _Alignas(CACHE_LINE) float centre[MAX_TILE_ROWS];
    float centred_sum[MAX_TILE_ROWS];
    float earlier_sum[MAX_TILE_ROWS]; /* of the weights before this step's */
} TangentTile;

/* What the scores' tangents are made of in a step of forward mode. The arrays have the layout of
 * the step's scores. */
typedef struct TangentStep {
    float *dots[2]; /* the first `terms` hold products; dots[0] then gets H, in words */
    int32_t terms, value_dim;
    float scale;        /* of the products */
    const float *dcaps; /* or NULL */
    const Rows *bias;   /* the bias's tangent, from the step's first key on; or NULL */
} TangentStep;

/* A tile whose weights are found again. It has no output. */
typedef struct WeightTile {
    QueryTile base;
    _Alignas(CACHE_LINE) float lse[MAX_TILE_ROWS]; /* -infinity for a row without weights */
    float lse_remainder[MAX_TILE_ROWS];
    bool has_large_lse;
} WeightTile;

typedef struct Kernels {
    const char *forward_name, *backward_name, *decode_name;
    int32_t lanes, tile_rows, block_keys, backward_block_keys, word_elements;
    int32_t key_step; /* ranges of keys begin and end on multiples of this */

    /* Other kernels to use in the backward pass, or NULL. */
    const struct Kernels *for_backward;

    /* NULL, or the backward's kernels for a head that has no more rows than their `most_rows`. They
     * share the scratch and the constants, but lay out a tile in their own way: see thin.h. */
    const struct Kernels *for_thin;
    int32_t most_rows;

    /* NULL if these kernels can decode. Otherwise others that can, whose words are floats. */
    const struct Kernels *for_floats;

    /* A thread calls these before and after its tiles of a call. They may be NULL. */
    void (*enter)(void), (*leave)(void);

    /* Fill [words in a row][tile_rows] up to a whole vector of rows, or a panel up to a whole step.
     * Only panels of floats take quantised blocks. */
    void (*pack_transposed)(Word *to, const Rows *rows, float factor);
    void (*pack_along)(const Panel *to, const Rows *rows);
    void (*pack_across)(const Panel *to, const Rows *rows);
    void (*pack_values)(const Panel *to, const Rows *rows); /* across, as `accumulate` reads it */

    /* Write output * factor / row_sum, with its remainders unless they are NULL; a panel of floats
     * times factor; or the remainders of a panel that is stored in `dtype`. */
    void (*store_output)(const Rows *to, const Rows *remainders, const QueryTile *tile,
                         float factor);
    void (*store_panel)(const Rows *to, const Panel *from, float factor);
    void (*store_remainders)(const Rows *to, const Panel *from, int32_t dtype);

    /* Whether the sum of so many vectors, `stride` floats apart, is finite in every lane. */
    bool (*has_finite_sum)(const float *from, int64_t vectors, int64_t stride);

    /* scores = K Q^T, or -infinity where hidden. */
    void (*score)(QueryTile *tile, const Step *step, const Panel *keys);

    /* Changes the scores, and finds their maximum again. */
    void (*modify)(QueryTile *tile, const Step *step, const Changes *changes);

    /* Runs each instruction in turn over `count` vectors. Only float_kernels have it. */
    void (*execute)(const Instruction *instructions, int32_t length, int32_t lane, int32_t count);

    /* weights = 2^((scores - row_max) * to_exponent), with row_max and row_sum brought up to date.
     * to_exponent is positive and finite. */
    void (*softmax)(QueryTile *tile, const Step *step, float to_exponent);

    /* words[key - keys.begin][i] = dropout_word(sources[i], key), for all tile_rows lanes. */
    void (*draw_words)(uint32_t *words, const uint64_t *sources, Range keys);

    /* Sets the weights that are not kept to 0. The factor for the others is left to the output. */
    void (*drop)(const QueryTile *tile, const Step *step, const Changes *changes);

    /* output = output * rescale + V^T weights. In the backward pass, dq += K^T dS. */
    void (*accumulate)(QueryTile *tile, const Step *step, const Panel *values);

    /* Gives a band its rows of the tile's queries times `factor`, and sums and an output of 0. */
    void (*start_band)(const Band *band, const Rows *queries, float factor, int64_t value_width);

    /* `score`, `softmax` and `accumulate` for decoding. It is the softmax that hides keys here,
     * and with them any that are not `kept`. */
    void (*score_in_place)(const Band bands[], int32_t count, const Block *keys);
    void (*softmax_in_place)(const Band *band, Range block, Range kept, float to_exponent);
    void (*accumulate_in_place)(const Band bands[], int32_t count, const Block *values);

    /* dots = block transposed, laid out like the step's scores. Nothing is hidden. */
    void (*dot_keys)(float *dots, const QueryTile *tile, const Step *step, const Panel *block,
                     const Word *transposed);

    /* H, from the weights that `softmax` has left in `base`. It joins the row_sum of the
     * tangent's tile as `accumulate` would join its output. */
    void (*weigh_tangents)(TangentTile *tangent, const QueryTile *tile, const Step *base,
                           const TangentStep *step);

    /* Turns the scores into exp(scores * scale - lse - lse_remainder), as floats. */
    void (*find_weights)(const WeightTile *tile, const Step *step, double scale);

    /* sums[key] = that of its floats in the step's scores, up to a whole vector of keys. */
    void (*sum_over_rows)(float *sums, const QueryTile *tile, const Step *step);

    /* dots[i] = row i of a . row i of b, up to a whole vector of rows. b's remainders may be NULL.
     */
    void (*dot_rows)(float *dots, const Rows *a, const Rows *b, const Rows *remainders);

    /* dP = V dout^T. */
    void (*differentiate_weights)(const GradientTile *tile, const GradientStep *step,
                                  const Panel *values);

    /* P = 2^((scores - lse) * to_exponent + lse_remainder), and dS = P * (dP - delta). With
     * `changes`, dropout applies to dP and then to P, and dS goes back through the cap. */
    void (*differentiate_scores)(const GradientTile *tile, const GradientStep *step,
                                 float to_exponent, const Changes *changes);

    /* Adds an array in the layout of the step's scores to rows that run along the keys. Rows may
     * be NULL or share their address, and so may a row's columns share theirs. */
    void (*add_transposed)(const Rows *to, const float *from, const Step *step);

    /* sums += factors rows, from the step's first key on: dk += dS Q, or dv += P dout. */
    void (*add_to_keys)(const Panel *sums, const GradientTile *tile, const Step *step,
                        const Word *factors, const Panel *rows);
} Kernels;

static inline const Kernels *float_kernels(const Kernels *kernels) {
    return kernels->for_floats ? kernels->for_floats : kernels;
}

static inline const Kernels *backward_kernels(const Kernels *kernels) {
    return kernels->for_backward ? kernels->for_backward : kernels;
}

extern const Kernels cattn_portable_kernels, cattn_avx2_kernels, cattn_avx2_backward_kernels,
    cattn_avx512_kernels, cattn_avx512_bf16_kernels, cattn_amx_kernels, cattn_neon_kernels,
    cattn_neon_bf16_kernels;

#endif
