/* One case with its memory, on the host and on the device that runs it. */
#ifndef CATTN_CLI_TRIAL_H
#define CATTN_CLI_TRIAL_H

#include "cases.h"
#include "device.h"

/* On the CPU, `host` and `device` are the same memory. */
typedef struct Buffer {
    char *host, *device;
    size_t bytes;
} Buffer;

enum { Q, K, V, DOUT, DLSE, OUT, LSE, DQ, DK, DV, DBIAS, DSINKS, WORKSPACE };
enum { Q_OFFSETS = WORKSPACE + 1, K_OFFSETS, Q_LENGTHS, K_LENGTHS, DROPOUT_OFFSET };
enum { MASK = DROPOUT_OFFSET + 1, BIAS, BLOCK_MASK, ALIBI, SINKS, MASK_SUMMARY, BIAS_SUMMARY };
enum { K_CACHE = BIAS_SUMMARY + 1, V_CACHE, PAGE_TABLE, PART_OUTS, PART_LSES };
enum { NARROW_Q = PART_LSES + 1, NARROW_K, NARROW_V, Q_SCALE, K_SCALE, V_SCALE, BUFFERS };

/* From OUT to DSINKS. */
extern const char *const output_names[WORKSPACE];

/* Whatever is not an input holds this byte before the call. It makes a NaN in every dtype. */
enum { POISON = 0xff };

typedef struct Trial {
    Case spec; /* with its shape complete, and the tensors' own lengths in it */
    uint64_t seed;
    cattn_attention host, placed; /* the problem, in host memory and in the device's */
    cattn_gradients host_gradients, placed_gradients;
    cattn_tensor dropout_factors; /* with dropout: what it multiplies each weight by */
    cattn_new_tokens new_tokens;  /* with a cache */
    cattn_parts parts;            /* with a merge */
    cattn_quantization quantizations[V + 1];
    bool is_backward;
    cattn_where where;
    cattn_plan plan;
    Buffer buffers[BUFFERS];
} Trial;

/* The sequence is tensor[batch, start : start + length]. */
typedef struct Place {
    int64_t batch, start, length;
} Place;

/* Allocates, plans and makes the inputs. On a failure, cattn_last_error says why. Either way the
 * trial needs end_trial. */
cattn_status begin_trial(Trial *trial, const Case *spec, const Device *device, uint64_t seed);
void end_trial(Trial *trial);

/* Turns to the backward pass, on the outputs of the latest forward run. From here on the trial's
 * outputs are the gradients. It may be called again, to change the mode. */
cattn_status begin_backward(Trial *trial, bool deterministic);

/* One of the tensors from OUT to DSINKS. The last two have their queries before their heads. */
const cattn_tensor *host_tensor(const Trial *trial, int which);

/* Calls the library for the trial's pass, and nothing else. */
cattn_status call_pass(const Trial *trial);

/* Poisons the outputs and the workspace, runs the problem, and brings the outputs to the host. */
bool run_trial(Trial *trial, Text *why);

/* A hash that any change to a single byte of the outputs changes. */
uint64_t hash_outputs(const Trial *trial);

/* Whether the latest run left the memory between and around its outputs alone. It poisons them. */
bool wrote_only_outputs(Trial *trial, Text *why);

Buffer *add_buffer(Trial *trial, int which, size_t bytes);

/* Gives a tensor that has its shape the strides of the trial's layout, and memory. */
void add_tensor(Trial *trial, int which, cattn_tensor *host, cattn_tensor *placed);

/* Copies the host's side to the device. */
void upload(const Buffer *buffer);

/* add_tensor and both of those. Returns the device's view. */
cattn_tensor add_poisoned(Trial *trial, int which, cattn_tensor host);

Place queries_of(const Trial *trial, int64_t sequence);
Place keys_of(const Trial *trial, int64_t sequence);

#endif
