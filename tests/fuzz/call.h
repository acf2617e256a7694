/* One round of the fuzzer. It draws a call that is right, perhaps spoils some of its fields, gives
 * it the memory that the fields then describe, and judges what the library makes of it.
 *
 * A new field needs a line in ../c/fields.h, and one in draw.c that gives it a right value. A new
 * descriptor also needs a place below, and a new call a row in functions.c. */
#ifndef CATTN_FUZZ_CALL_H
#define CATTN_FUZZ_CALL_H

#include "base/freestanding.h"
#include "base/quant_blocks.h"
#include "base/tensor.h"
#include "chance.h"
#include "fields.h"

/* Until furnish, a pointer to data holds one of these, or NULL. */
#define OWN_MEMORY ((void *)16)
#define MISALIGNED_MEMORY ((void *)32)
#define BORROWED_MEMORY ((void *)48)

enum {
    PROBLEM,
    GRADIENTS,
    TANGENTS,
    WEIGHTS,
    TOKENS,
    QUANTIZATION,
    PARTS,
    WHERE,
    PLAN,
    DEVICE,
    DESCRIPTORS
};
enum { MOST_OUTPUTS = 8, MOST_VIEWS = 3, MOST_SLOTS = 256, MOST_INTEGERS = 1 << 16 };

/* It shares the memory of another tensor, for as long as it fits inside that. */
typedef struct View {
    cattn_tensor *tensor;
    const cattn_tensor *of;
} View;

typedef struct Call {
    const struct Function *function;
    cattn_attention problem;
    cattn_gradients gradients;
    cattn_tangents tangents;
    cattn_weights weights;
    cattn_new_tokens tokens;
    cattn_quantization quantization;
    cattn_parts parts;
    cattn_where where;
    cattn_plan plan;
    cattn_device device;
    cattn_tensor outs[CATTN_MAX_PARTS], lses[CATTN_MAX_PARTS];

    cattn_tensor *outputs[MOST_OUTPUTS]; /* NULL ends them */
    View views[MOST_VIEWS];
    bool has[DESCRIPTORS];

    int64_t work;       /* about the most multiplications that the reference should need */
    bool is_spoilt;     /* so it may be refused */
    bool has_any_bytes; /* its inputs may hold anything, so its numbers say nothing */
} Call;

/* What the library is given: a copy of each descriptor in memory of its own size. */
typedef void *Passed[DESCRIPTORS];

typedef struct Function {
    const char *name;
    int weight; /* in the choice of a round's function */
    void (*draw)(Call *call);
    cattn_status (*run)(const Call *call, Passed passed);
    cattn_status (*plan)(Passed passed); /* optional */
} Function;

const Function *some_function(void);

/* A field of one of the call's descriptors. */
typedef struct Slot {
    const Field *field;
    void *at;
    int descriptor;
} Slot;

int list_slots(Call *call, Slot slots[MOST_SLOTS]);
void *descriptor_of(Call *call, int descriptor, size_t *bytes);

static inline bool has_type(Slot slot, const char *type) {
    return strcmp(slot.field->type, type) == 0;
}

/* What stands for q's dtype in the header's rules, if that is FP8. */
static inline int32_t working_dtype_of(const cattn_attention *p) {
    if (p->wide_dtype)
        return p->wide_dtype;
    return p->q.dtype != CATTN_F8_E4M3 ? p->q.dtype
           : p->out.dtype == CATTN_F16 ? CATTN_F16
                                       : CATTN_BF16;
}

#define ALL_INDEX_ARRAYS (2 * CATTN_POSITIONS - 1)

/* The cattn_index_array of a field, or 0. */
static inline uint64_t index_array_named(const char *name) {
    static const char *const names[] = {"q_offsets",  "k_offsets", "q_lengths",
                                        "k_lengths",  "q_starts",  "k_starts",
                                        "page_table", "slots",     "positions"};
    for (size_t bit = 0; name && bit < COUNT(names); bit++)
        if (strcmp(name, names[bit]) == 0)
            return (uint64_t)1 << bit;
    return 0;
}

/* draw.c. An array of integers that it makes has its count before its first entry. */
void draw_where(Call *call);
void draw_forward(Call *call);
void draw_backward(Call *call);
void draw_jvp(Call *call);
void draw_weighing(Call *call);
void draw_vast_problem(Call *call);
void draw_append(Call *call);
void draw_step(Call *call);
void draw_quantization(Call *call);
void draw_merge(Call *call);
void draw_summary(Call *call);

/* spoil.c */
void spoil(Call *call);

/* furnish.c. Only the workspace is left, since it needs a plan. */
void furnish(Call *call);
void furnish_workspace(Call *call, size_t planned_bytes);
void pass(Call *call, Passed passed);

/* judge.c. The first returns the kernel that ran, if it is known. */
const char *judge(Call *call, bool *was_refused);
_Noreturn void found(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* operations.c: a call of its own, with score and mask functions. */
void try_operations(void);

/* scalars.c: the functions that take no descriptor. */
void try_scalar_functions(void);

/* Runs the statement that follows for each unit `at` of a tensor that has memory. A unit is an
 * element, or a quantised block. */
#define FOR_EACH(at, tensor)                                                                       \
    for (int64_t at[AXES] = {0}, left = count_elements(tensor) / unit_elements((tensor)->dtype);   \
         left--; advance(at, tensor))

static inline int64_t count_elements(const cattn_tensor *tensor) {
    const int64_t *shape = tensor->shape;
    return !tensor->data || is_empty(tensor) ? 0 : shape[0] * shape[1] * shape[2] * shape[3];
}

static inline int64_t unit_bytes(int32_t dtype) {
    return storage_bytes(dtype, unit_elements(dtype));
}

static inline float load_any(const void *data, int32_t dtype, int64_t index) {
    return has_quant_blocks(dtype) ? load_quantized(data, dtype, index)
                                   : load_element(data, dtype, index);
}

static inline void advance(int64_t at[AXES], const cattn_tensor *tensor) {
    at[DIM] += unit_elements(tensor->dtype) - 1;
    for (int axis = AXES - 1; axis >= 0 && ++at[axis] == tensor->shape[axis]; axis--)
        at[axis] = 0;
}

static inline char *element_at(const cattn_tensor *tensor, const int64_t at[AXES]) {
    return (char *)row_at(tensor, at[0], at[1], at[2]) +
           storage_bytes(tensor->dtype, at[3] * tensor->stride[3]);
}

#endif
