#include "cpu/captured_sums.h"

/* The sum is (high + low / BIN) * unit. The unit is a power of BIN that only rises, to stay near
 * the largest addend, and what an addend gives to a bin is the same whenever it comes. So every
 * addend is rounded to 2^-31 of the largest or better. */
typedef struct BinnedSum {
    double unit; /* 0 at first, and NaN after an addend that is not finite */
    uint64_t high, low;
} BinnedSum;

#define BIN 0x1p32
#define LEAST_UNIT 0x1p-160

/* So many neighbouring elements share a lock. */
enum { LOCKED_ELEMENTS = 512 };

/* The last place of the sum is 1. */
static double nearest_whole(double x) {
    return (x + 0x1.8p52) - 0x1.8p52;
}

static void add(BinnedSum *sum, double addend) {
    if (!isfinite(addend) || isnan(sum->unit)) {
        sum->unit = NAN;
        return;
    }
    if (sum->unit == 0)
        sum->unit = LEAST_UNIT;
    while (fabs(addend) >= sum->unit * (BIN / 2))
        *sum = (BinnedSum){sum->unit * BIN, 0, sum->high};
    double units = addend / sum->unit, high = nearest_whole(units);
    sum->high += (uint64_t)(int64_t)high;
    sum->low += (uint64_t)(int64_t)nearest_whole((units - high) * BIN);
}

static size_t count_sums(const Program *program) {
    return (size_t)start_of_gradient(program, program->captured_count);
}

size_t cattn_captured_sums_bytes(const Problem *problem) {
    return wants_dcaptured(problem)
               ? ROUND_UP(count_sums(problem->score_mod) * sizeof(BinnedSum), CACHE_LINE)
               : 0;
}

void cattn_start_captured_sums(CapturedSums *sums, const Program *program, void *memory) {
    sums->program = program;
    sums->sums = memset(memory, 0, count_sums(program) * sizeof(BinnedSum));
    for (int32_t i = 0; i < SUM_LOCKS; i++)
        sums->locks[i] = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

/* A thread keeps its lock for as long as its elements are under it. NULL is no lock. */
static void change_lock(pthread_mutex_t **held, pthread_mutex_t *next) {
    if (*held == next)
        return;
    if (*held)
        pthread_mutex_unlock(*held);
    if (next)
        pthread_mutex_lock(next);
    *held = next;
}

/* Neighbours with the same element, as at the clamped ends of a table, are added up first. */
void cattn_move_to_sums(CapturedSums *sums, int32_t tensor, const Layout *elements,
                        Value *addends) {
    int64_t start = start_of_gradient(sums->program, tensor);
    int32_t size = elements->size, period = elements->period;
    pthread_mutex_t *held = NULL;
    for (int32_t first = 0; first < min32(period, size); first++) {
        for (int32_t i = first; i < size;) {
            if (addends[i].f == 0) { /* its element may never have been evaluated */
                i += period;
                continue;
            }
            int32_t element = elements->first[i].i;
            double addend = 0;
            for (; i < size && addends[i].f != 0 && elements->first[i].i == element; i += period) {
                addend += addends[i].f;
                addends[i].f = 0;
            }
            change_lock(&held, &sums->locks[(start + element) / LOCKED_ELEMENTS % SUM_LOCKS]);
            add(&sums->sums[start + element], addend);
        }
    }
    change_lock(&held, NULL);
}

void cattn_finish_captured_sums(CapturedSums *sums) {
    const Program *program = sums->program;
    const BinnedSum *sum = sums->sums;
    for (int32_t t = 0; t < program->captured_count; t++) {
        int64_t count = program->wanted >> t & 1 ? count_elements(&program->captured[t]) : 0;
        for (int64_t i = 0; i < count; i++, sum++)
            program->gradients[t][i] =
                (float)(((double)(int64_t)sum->high + (double)(int64_t)sum->low / BIN) * sum->unit);
    }
    for (int32_t i = 0; i < SUM_LOCKS; i++)
        pthread_mutex_destroy(&sums->locks[i]);
}
