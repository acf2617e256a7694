/* The fastest that a CPU can read: a sum of 64-bit words. Every thread calls sum_pieces. */
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

typedef uint64_t vector __attribute__((vector_size(32)));

enum { PIECE_BYTES = 1 << 20, LINE_BYTES = 2 * sizeof(vector) };

/* Threads draw pieces from `next`, so that a late or interrupted one holds nobody up. A piece is
 * read as so many `streams` side by side, a power of two: some cores keep more loads in flight
 * that way. Returns the sum of this thread's pieces. */
uint64_t sum_pieces(const char *data, int64_t bytes, atomic_int *next, int streams) {
    vector even = {0}, odd = {0};
    for (int64_t at; (at = (int64_t)atomic_fetch_add(next, 1) * PIECE_BYTES) < bytes;) {
        int64_t stream_bytes = (bytes - at < PIECE_BYTES ? bytes - at : PIECE_BYTES) / streams;
        for (int64_t line = 0; line < stream_bytes; line += LINE_BYTES) {
            for (int stream = 0; stream < streams; stream++) {
                const char *from = data + at + stream * stream_bytes + line;
                vector first, second;
                memcpy(&first, from, sizeof first);
                memcpy(&second, from + sizeof first, sizeof second);
                even += first;
                odd += second;
            }
        }
    }
    even += odd;
    return even[0] + even[1] + even[2] + even[3];
}
