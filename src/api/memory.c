#include "api/memory.h"

#include "api/overlap.h"
#include "base/error.h"

cattn_status cattn_check_memory(const Argument *arguments, int count) {
    Footprint footprints[MOST_ARGUMENTS];
    for (int i = 0; i < count; i++) {
        const Argument *argument = &arguments[i];
        if (!argument->data)
            return FAIL(CATTN_INVALID, "{%s}.data is NULL; only an empty tensor may have no data",
                        argument->name);
        footprints[i] = argument->tensor ? cattn_tensor_footprint(argument->tensor)
                                         : cattn_array_footprint(argument->data, argument->bytes);
    }
    for (int i = 0; i < count; i++) {
        if (!arguments[i].written)
            continue;
        if (cattn_overlaps_itself(&footprints[i]))
            return FAIL(CATTN_INVALID,
                        "{%s} has strides that overlap; each element needs memory of its own",
                        arguments[i].name);
        for (int j = 0; j < count; j++)
            if (j != i && cattn_footprints_overlap(&footprints[i], &footprints[j]))
                return FAIL(CATTN_INVALID, "{%s} overlaps {%s}; it needs memory of its own",
                            arguments[i].name, arguments[j].name);
    }
    return CATTN_OK;
}
