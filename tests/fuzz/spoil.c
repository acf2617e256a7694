/* Changes one field of a call. Some changes make it wrong, and others only unusual. */
#include "call.h"

/* Mostly near what it was. */
static int64_t another(int64_t value) {
    return one_in(2) ? (int64_t)((uint64_t)value + (uint64_t)ONE_OF(-1, 1, 2, 16))
                     : awkward_integer();
}

static void *another_pointer(void) {
    return one_in(3) ? NULL : one_in(2) ? MISALIGNED_MEMORY : BORROWED_MEMORY;
}

static void spoil_tensor(cattn_tensor *tensor, const Slot slots[], int count) {
    int64_t axis = between(0, AXES - 1);
    Slot other = slots[between(0, count - 1)];
    switch (between(0, 9)) {
    case 0:
        tensor->dtype = (int32_t)between(-1, CATTN_I64 + 1);
        break;
    case 1:
        tensor->data = another_pointer();
        break;
    case 2:
        tensor->reserved = (int32_t)awkward_integer();
        break;
    case 3:
        *tensor = has_type(other, "cattn_tensor") ? *(cattn_tensor *)other.at : (cattn_tensor){0};
        break;
    case 4:
    case 5:
        tensor->shape[axis] = another(tensor->shape[axis]);
        break;
    default:
        tensor->stride[axis] = another(tensor->stride[axis]);
    }
}

static void spoil_integers(int32_t **array) {
    static int32_t one_entry[2];
    if (!*array) {
        one_entry[0] = 1;
        one_entry[1] = (int32_t)between(0, 2);
        *array = one_entry + 1;
    } else if (one_in(4) || !(*array)[-1]) {
        *array = NULL;
    } else {
        int32_t *entry = *array + between(0, (*array)[-1] - 1);
        *entry = (int32_t)another(*entry);
    }
}

/* What lies past a shorter struct reads as zero. */
static void spoil_size(Call *call, int descriptor) {
    size_t bytes, *size = descriptor_of(call, descriptor, &bytes);
    *size = (size_t)(one_in(3) ? awkward_integer() : 8 * between(2, (int64_t)bytes / 8));
    if (*size >= sizeof *size && *size < bytes)
        memset((char *)size + *size, 0, bytes - *size);
}

static bool is_zero(Slot slot) {
    static const char zeros[sizeof(cattn_device)];
    return slot.field->bytes && memcmp(slot.at, zeros, slot.field->bytes) == 0;
}

/* It prefers the fields that are in use. */
static Slot some_slot(const Slot slots[], int count) {
    Slot slot = slots[between(0, count - 1)];
    while (is_zero(slot) && !one_in(4))
        slot = slots[between(0, count - 1)];
    return slot;
}

void spoil(Call *call) {
    Slot slots[MOST_SLOTS];
    int count = list_slots(call, slots);
    Slot slot = some_slot(slots, count);
    call->is_spoilt = true;
    if (strcmp(slot.field->name, "size") == 0)
        spoil_size(call, slot.descriptor);
    else if (strcmp(slot.field->name, "int64_arrays") == 0)
        *(uint64_t *)slot.at |= (uint64_t)CATTN_POSITIONS << between(1, 50);
    else if (has_type(slot, "cattn_tensor"))
        spoil_tensor(slot.at, slots, count);
    else if (has_type(slot, "const int32_t *"))
        spoil_integers(slot.at);
    else if (has_type(slot, "int64_t") || has_type(slot, "uint64_t") || has_type(slot, "size_t"))
        *(int64_t *)slot.at = another(*(int64_t *)slot.at);
    else if (has_type(slot, "int32_t"))
        *(int32_t *)slot.at = (int32_t)another(*(int32_t *)slot.at);
    else if (has_type(slot, "double"))
        *(double *)slot.at = awkward_real();
    else if (has_type(slot, "bool"))
        *(bool *)slot.at ^= true;
    else if (strchr(slot.field->type, '['))
        ((uint8_t *)slot.at)[between(0, (int64_t)slot.field->bytes - 1)] = 1;
    else if (has_type(slot, "cattn_run_tasks *") || has_type(slot, "const cattn_tensor *") ||
             has_type(slot, "const cattn_new_tokens *") ||
             has_type(slot, "const cattn_function *") || has_type(slot, "const cattn_captured *"))
        memset(slot.at, 0, slot.field->bytes);
    else if (strchr(slot.field->type, '*'))
        *(void **)slot.at = another_pointer();
    else
        found("spoil.c has no rule for %s, of type %s", slot.field->name, slot.field->type);
}
