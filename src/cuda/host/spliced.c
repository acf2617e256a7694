#include "cuda/host/spliced.h"

#include "base/error.h"
#include "cuda/host/launch.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define MOST_KEPT 256 /* beside those in use */

typedef struct Spliced {
    struct Spliced *next; /* which was last used earlier */
    Text key;
    Kernel kernel; /* with no image */
    int32_t users;
    bool is_in_graph; /* which may launch it at any time, so it stays */
} Spliced;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Spliced *latest;

/* The functions' structure. Their tensors' data, shapes and strides are no part of it. */
static Text key_of(const Kernel *kernel, const Splice *splice) {
    Text key = {0};
    cattn_write(&key, kernel->name, strlen(kernel->name) + 1);
    cattn_write(&key, &splice->settings, sizeof splice->settings);
    for (int function = 0; function < FUNCTIONS; function++) {
        const Program *program = splice->programs[function];
        if (!program)
            continue;
        const int32_t numbers[] = {function,       program->count,      program->result,
                                   program->slope, program->term_count, program->captured_count};
        cattn_write(&key, numbers, sizeof numbers);
        cattn_write(&key, program->nodes, (size_t)program->count * sizeof(Node));
        cattn_write(&key, program->terms, (size_t)program->term_count * sizeof(GradientTerm));
        for (int32_t tensor = 0; tensor < program->captured_count; tensor++)
            cattn_write(&key, &program->captured[tensor].dtype, sizeof(int32_t));
    }
    return key;
}

static void discard(Spliced *spliced) {
    if (spliced->kernel.library) /* the driver waits for its launches */
        cattn_driver.cuLibraryUnload(spliced->kernel.library);
    free(spliced->key.data);
    free(spliced);
}

static void discard_oldest(void) {
    int32_t kept = 0;
    for (Spliced **link = &latest, *one; (one = *link);) {
        if (one->users || one->is_in_graph || ++kept <= MOST_KEPT) {
            link = &one->next;
        } else {
            *link = one->next;
            discard(one);
        }
    }
}

/* Takes it out of the list, if it is there. */
static Spliced *take_out(const Text *key) {
    for (Spliced **link = &latest, *one; (one = *link); link = &one->next) {
        if (one->key.length == key->length && memcmp(one->key.data, key->data, key->length) == 0) {
            *link = one->next;
            return one;
        }
    }
    return NULL;
}

/* NULL if memory has run out. A new one is not loaded yet. */
static Spliced *acquire(const Kernel *kernel, const Splice *splice, bool is_captured) {
    Text key = key_of(kernel, splice);
    pthread_mutex_lock(&lock);
    Spliced *own = key.has_failed ? NULL : take_out(&key);
    if (!own && !key.has_failed && (own = calloc(1, sizeof *own))) {
        own->key = key;
        key.data = NULL;
        own->kernel = (Kernel){.name = kernel->name,
                               .family = kernel->family == SM90 ? SM90 : SM80, /* so no PDL */
                               .threads = kernel->threads,
                               .shared_bytes = kernel->shared_bytes};
        if (!is_captured)
            discard_oldest();
    }
    if (own) {
        own->next = latest;
        own->users++;
        own->is_in_graph |= is_captured;
        latest = own;
    }
    pthread_mutex_unlock(&lock);
    free(key.data);
    return own;
}

static void release(Spliced *spliced) {
    pthread_mutex_lock(&lock);
    spliced->users--;
    pthread_mutex_unlock(&lock);
}

/* The list is not locked meanwhile, so other functions run while the driver compiles this one. */
static cattn_status compile(Spliced *spliced, const Kernel *kernel, const Splice *splice,
                            const Gpu *gpu) {
    if (is_loaded(&spliced->kernel, gpu))
        return CATTN_OK;
    Text ptx = cattn_splice(kernel, splice);
    cattn_status status = ptx.has_failed
                              ? FAIL(CATTN_OUT_OF_MEMORY, "could not allocate a function's PTX")
                              : cattn_load(&spliced->kernel, ptx.data, gpu);
    free(ptx.data);
    return status;
}

cattn_status cattn_launch_spliced(const Kernel *kernel, const Splice *splice, const Gpu *gpu,
                                  CUstream stream, int64_t blocks, void *params[2]) {
    Spliced *spliced = acquire(kernel, splice, cattn_is_capturing(stream));
    if (!spliced)
        return FAIL(CATTN_OUT_OF_MEMORY, "could not allocate a function's kernel");
    cattn_status status = compile(spliced, kernel, splice, gpu);
    if (status == CATTN_OK)
        status = cattn_launch_loaded(&spliced->kernel, gpu, stream, blocks, params);
    release(spliced);
    return status;
}
