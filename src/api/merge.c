/* Merging partial results: check, and hand over to a back end. */
#include "api/memory.h"
#include "api/sized.h"
#include "api/views.h"
#include "api/where.h"
#include "base/error.h"

static cattn_status check_part(Merge *merge, int32_t part) {
    const char *name = cattn_out_names[part];
    TRY(cattn_check_numbers(name, &merge->outs[part], CATTN_MAX_DIM));
    TRY(cattn_expect_shape(name, &merge->outs[part], merge->out.shape, "like {out}"));
    return cattn_check_per_query(cattn_lse_names[part], &merge->lses[part], &merge->out);
}

static cattn_status check_parts(const cattn_parts *given, Merge *merge) {
    cattn_parts parts;
    TRY(cattn_read_sized("parts", given, &parts, sizeof parts));
    if (parts.count < 1 || parts.count > CATTN_MAX_PARTS)
        return FAIL(CATTN_INVALID, "{parts->count} is %" PRId64 "; it must be from 1 to %d",
                    parts.count, CATTN_MAX_PARTS);
    if (!parts.outs || !parts.lses)
        return FAIL(CATTN_INVALID, "{parts->%s} is NULL; it must point to %" PRId64 " tensors",
                    parts.outs ? "lses" : "outs", parts.count);
    *merge = (Merge){.out = parts.out, .lse = parts.lse, .count = (int32_t)parts.count};
    TRY(cattn_check_numbers("out", &merge->out, CATTN_MAX_DIM));
    if (!is_left_out(&merge->lse))
        TRY(cattn_check_per_query("lse", &merge->lse, &merge->out));
    for (int32_t part = 0; part < merge->count; part++) {
        merge->outs[part] = parts.outs[part];
        merge->lses[part] = parts.lses[part];
        TRY(check_part(merge, part));
    }
    return CATTN_OK;
}

cattn_status cattn_merge(const cattn_parts *parts, const cattn_where *where) {
    Merge merge;
    cattn_where checked;
    const Backend *backend;
    TRY(check_parts(parts, &merge));
    TRY(cattn_check_where(where, &checked, &backend));
    Argument arguments[MOST_ARGUMENTS];
    TRY(cattn_check_memory(arguments, cattn_list_merge_arguments(&merge, arguments)));
    return is_empty(&merge.out) ? CATTN_OK : backend->merge(&merge, &checked);
}
