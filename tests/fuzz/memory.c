#include "memory.h"

#include "base/freestanding.h"
#include "chance.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* AddressSanitizer also watches the end of a block that has no page's edge. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#endif

#define MOST_BYTES (16LL << 20)
#define MOST_SPAN (1LL << 37)

typedef struct Blocks {
    char *mapping, *first, *remembered;
    int64_t mapped_bytes, count, bytes, step;
    Use use;
} Blocks;

static Blocks all[512];
static int held;

static int64_t page_bytes(void) {
    return sysconf(_SC_PAGESIZE);
}

/* The pages that the index-th block lies in. */
static char *pages_of(const Blocks *blocks, int64_t index, size_t *bytes) {
    char *start = blocks->first + index * blocks->step;
    int64_t before = (int64_t)((uintptr_t)start % (uintptr_t)page_bytes());
    *bytes = (size_t)ROUND_UP(before + blocks->bytes, page_bytes());
    return start - before;
}

static void open_block(const Blocks *blocks, int64_t index) {
    size_t bytes;
    char *pages = pages_of(blocks, index, &bytes), *start = blocks->first + index * blocks->step;
    if (mprotect(pages, bytes, PROT_READ | PROT_WRITE))
        abort();
    ASAN_POISON_MEMORY_REGION(pages, bytes);
    ASAN_UNPOISON_MEMORY_REGION(start, (size_t)blocks->bytes);
    memset(start, 0xff, (size_t)blocks->bytes);
}

char *new_blocks(int64_t count, int64_t bytes, int64_t step, Use use) {
    int64_t page = page_bytes();
    if (bytes < 0 || (double)count * ((double)bytes + (double)page) > MOST_BYTES ||
        (count > 1 && (step < bytes + 3 * page || (double)count * (double)step > MOST_SPAN)))
        return NULL;
    if (held == COUNT(all))
        abort();
    Blocks *blocks = &all[held++];
    *blocks = (Blocks){.mapped_bytes = (count - 1) * step + bytes + 4 * page,
                       .remembered = malloc((size_t)(count * bytes) + 1),
                       .count = count,
                       .bytes = bytes,
                       .step = step,
                       .use = use};
    blocks->mapping = mmap(NULL, (size_t)blocks->mapped_bytes, PROT_NONE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (blocks->mapping == MAP_FAILED || !blocks->remembered)
        abort();
    blocks->first = blocks->mapping + page + (one_in(4) ? 0 : ROUND_UP(bytes, page) - bytes);
    for (int64_t index = 0; index < count; index++)
        open_block(blocks, index);
    return blocks->first;
}

char *new_block(int64_t bytes, Use use) {
    return new_blocks(1, bytes, 0, use);
}

char *borrow(int64_t bytes, int64_t alignment, Use use) {
    for (int attempt = 0; held && attempt < 8; attempt++) {
        Blocks *blocks = &all[between(0, held - 1)];
        if (blocks->bytes < bytes)
            continue;
        blocks->use = use == SCRATCH ? use : blocks->use;
        return blocks->first + between(0, (blocks->bytes - bytes) / alignment) * alignment;
    }
    return NULL;
}

void remember_memory(void) {
    for (const Blocks *b = all; b < all + held; b++)
        for (int64_t i = 0; i < b->count; i++)
            memcpy(b->remembered + i * b->bytes, b->first + i * b->step, (size_t)b->bytes);
}

bool memory_has_changed(bool counts_scratch) {
    for (const Blocks *b = all; b < all + held; b++)
        for (int64_t i = 0; i < b->count && (counts_scratch || b->use == KEPT); i++)
            if (memcmp(b->remembered + i * b->bytes, b->first + i * b->step, (size_t)b->bytes) != 0)
                return true;
    return false;
}

void release_memory(void) {
    while (held) {
        const Blocks *blocks = &all[--held];
        for (int64_t index = 0; index < blocks->count; index++) {
            size_t bytes;
            char *pages = pages_of(blocks, index, &bytes);
            ASAN_UNPOISON_MEMORY_REGION(pages, bytes);
        }
        munmap(blocks->mapping, (size_t)blocks->mapped_bytes);
        free(blocks->remembered);
    }
}
