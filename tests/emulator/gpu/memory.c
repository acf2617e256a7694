/* A block's dynamic shared memory. It starts as garbage, and lies between pages that fault. */
#define _DEFAULT_SOURCE
#include "block.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define FIRST_ADDRESS 1024 /* the system keeps the first KiB */
#define ROOM (256 * 1024)

/* A kernel's `extern __shared__` array is bound to the second of these three. */
__asm__(".pushsection .bss\n.balign 65536\n.skip 262144\n"
        ".globl gpu_shared_memory\n.type gpu_shared_memory, %object\n"
        "gpu_shared_memory: .skip 262144\n.size gpu_shared_memory, 262144\n"
        ".skip 262144\n.popsection");
extern char gpu_shared_memory[];

static uint32_t size, mapped;

/* For the rule that fence.proxy.async must come between a thread's store and TMA or wgmma. Either
 * the thread that stored has fenced since, or the one that reads. */
static uint64_t now, fenced_at[MOST_THREADS];
static struct {
    uint64_t at;
    int thread;
} stores[ROOM / PIECE_BYTES];

void reset_shared_memory(uint32_t bytes) {
    uint32_t page = (uint32_t)getpagesize();
    if (bytes != size || !mapped) {
        size = bytes;
        mapped = (bytes + page - 1) / page * page;
        mprotect((void *)((uintptr_t)gpu_shared_memory - ROOM), (size_t)3 * ROOM, PROT_NONE);
        mprotect(gpu_shared_memory, mapped, PROT_READ | PROT_WRITE);
    }
    memset(gpu_shared_memory, GARBAGE, mapped);
    memset(stores, 0, bytes / PIECE_BYTES * sizeof *stores);
}

void check_end_of_shared_memory(void) {
    for (uint32_t byte = size; byte < mapped; byte++)
        if ((uint8_t)gpu_shared_memory[byte] != GARBAGE)
            fail("byte %u of shared memory was written, but there are only %u", byte, size);
}

char *shared_bytes(uint32_t address, uint32_t bytes, uint32_t alignment) {
    uint32_t offset = address - FIRST_ADDRESS;
    if (offset > size || bytes > size - offset)
        fail("%u bytes at %#x are outside shared memory, which runs from %#x to %#x", bytes,
             address, FIRST_ADDRESS, FIRST_ADDRESS + size);
    if (address & (alignment - 1))
        fail("the shared address %#x is not a multiple of %u", address, alignment);
    return gpu_shared_memory + offset;
}

bool is_fenced(uint32_t address) {
    uint32_t piece = (address - FIRST_ADDRESS) / PIECE_BYTES;
    return stores[piece].at <= fenced_at[stores[piece].thread] ||
           stores[piece].at <= fenced_at[own_thread()];
}

void note_store(uint32_t address, int thread) {
    uint32_t piece = (address - FIRST_ADDRESS) / PIECE_BYTES;
    stores[piece].at = thread < 0 ? 0 : ++now;
    stores[piece].thread = thread < 0 ? 0 : thread;
}

void gpu_fence_async_proxy(void) {
    fenced_at[own_thread()] = ++now;
}

uint32_t gpu_shared_address(const void *pointer) {
    uintptr_t offset = (uintptr_t)pointer - (uintptr_t)gpu_shared_memory;
    if (offset > size)
        fail("%p is not in dynamic shared memory, and no other has addresses here", pointer);
    return FIRST_ADDRESS + (uint32_t)offset;
}

void *gpu_shared_pointer(uint32_t address) {
    return shared_bytes(address, 0, 1);
}

void gpu_load_shared(void *to, uint32_t address, uint32_t bytes) {
    memcpy(to, shared_bytes(address, bytes, bytes), bytes);
}

void gpu_store_shared(uint32_t address, const void *from, uint32_t bytes) {
    memcpy(shared_bytes(address, bytes, bytes), from, bytes);
    note_store(address, own_thread());
}
