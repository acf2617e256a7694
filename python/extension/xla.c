/* Calls from a program that XLA compiled. While JAX compiles, `describe_for_xla` turns a record
 * into descriptors, and cattn/jax/program.py notes which of their words point into which buffer.
 * When the program runs, `handle` fills those words in and calls the library, without Python.
 *
 * A program holds no address and only the sized structs of cattn.h, so it stays valid in another
 * process and under a later release. */
#include "extension.h"

#include "xla.h"

#include <stdlib.h>
#include <string.h>

typedef enum Pass { FORWARD, BACKWARD, APPEND, QUANTIZE, QUANTIZE_ROTATED, PASSES } Pass;

/* ---- While JAX compiles ---- */

/* Judges the descriptors as far as shapes decide. */
static bool check_shapes(Call *call, Pass pass, cattn_plan *plan) {
    if (pass == APPEND)
        return succeeded(call, cattn_check_indices(&call->problem, &call->tokens, 0));
    return pass > APPEND || make_plan(call, plan);
}

/* (library, record, pass, device), where no array of the record has memory. Gives the bytes of the
 * descriptors, which are where, problem and that of the pass, and then the fields of their plan. */
PyObject *describe_for_xla(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    enum { RECORD = 1, PASS, DEVICE, END };
    Call call;
    int pass, device;
    if (!start_call(arguments, count, END, &call) || !PyArg_Parse(arguments[PASS], "i", &pass) ||
        !PyArg_Parse(arguments[DEVICE], "i", &device))
        return NULL;
    call.is_backward = pass == BACKWARD;
    call.packing = pass > APPEND ? BY_RANK : DENSE;
    bool (*read)(Call *, PyObject *) = pass < APPEND    ? read_pass
                                       : pass == APPEND ? read_append
                                                        : read_record;
    cattn_plan plan = {0};
    if (!read(&call, arguments[RECORD]))
        return NULL;
    call.where = where_on(device);
    if (!check_shapes(&call, (Pass)pass, &plan))
        return NULL;

    struct {
        cattn_where where;
        cattn_attention problem;
        union {
            cattn_new_tokens tokens;
            cattn_gradients gradients;
            cattn_quantization quantization;
        } last;
    } all;
    memset(&all, 0, sizeof all);
    all.where = call.where;
    all.problem = call.problem;
    all.problem.new_tokens = NULL;
    if (pass == BACKWARD)
        all.last.gradients = call.gradients;
    else if (pass > APPEND)
        all.last.quantization = quantization_of(&call, pass == QUANTIZE_ROTATED);
    else if (pass == APPEND || call.problem.new_tokens)
        all.last.tokens = call.tokens;
    return Py_BuildValue("N(zKii)", PyBytes_FromStringAndSize((const char *)&all, sizeof all),
                         plan.kernel, (unsigned long long)plan.workspace_bytes, plan.tile_queries,
                         plan.tile_keys);
}

/* ---- When the program runs ---- */

enum { WORD = sizeof(int64_t) };

/* A word of the descriptors that is a pointer. */
typedef struct Pointer {
    int64_t word;
    int64_t buffer; /* among the operands, and then the results */
    int64_t offset;

    /* Under a vmap that could not be folded, repetition r adds r / period % count * step bytes. A
     * pointer has one entry for each such axis, all in a row, and only the first has a buffer. */
    int64_t period, count, step;
} Pointer;

/* The attribute "steps" is this, and then the Pointers. */
typedef struct Steps {
    int64_t pass, repetitions;
} Steps;

static XlaError *new_error(const XlaFrame *frame, int32_t code, const char *reason) {
    char message[1024];
    (void)snprintf(message, sizeof message, "cattn: %s", reason);
    XlaErrorRequest request = {.head.size = sizeof request, .message = message, .code = code};
    return frame->api->create_error(&request);
}

static XlaError *error_for(const XlaFrame *frame, cattn_status status) {
    int32_t code = status == CATTN_INVALID         ? XLA_INVALID
                   : status == CATTN_UNSUPPORTED   ? XLA_UNIMPLEMENTED
                   : status == CATTN_OUT_OF_MEMORY ? XLA_EXHAUSTED
                                                   : XLA_INTERNAL;
    return status == CATTN_OK ? NULL : new_error(frame, code, cattn_last_error());
}

static XlaError *refuse_program(const XlaFrame *frame) {
    return new_error(frame, XLA_INVALID, "this release cannot read the call; compile it again");
}

/* An empty string if there is none of that name. */
static XlaString find_attribute(const XlaAttributes *attributes, const char *name) {
    for (int64_t i = 0; i < attributes->count; i++)
        if (attributes->kinds[i] == XLA_STRING && attributes->names[i]->size == strlen(name) &&
            memcmp(attributes->names[i]->bytes, name, strlen(name)) == 0)
            return *(const XlaString *)attributes->values[i];
    return (XlaString){0};
}

static bool point_at_buffers(const XlaFrame *frame, XlaString steps, int64_t repetition,
                             uint64_t *words, int64_t word_count) {
    const XlaBuffers *operands = &frame->operands, *results = &frame->results;
    for (size_t at = sizeof(Steps); at + sizeof(Pointer) <= steps.size; at += sizeof(Pointer)) {
        Pointer p;
        memcpy(&p, steps.bytes + at, sizeof p);
        if (p.word < 0 || p.word >= word_count || p.buffer >= operands->count + results->count ||
            p.period < 1 || p.count < 1)
            return false;
        char *address;
        if (p.buffer >= operands->count)
            address = results->buffers[p.buffer - operands->count]->data;
        else if (p.buffer >= 0)
            address = operands->buffers[p.buffer]->data;
        else
            memcpy((void *)&address, &words[p.word], sizeof address);
        address += p.offset + repetition / p.period % p.count * p.step;
        memcpy(&words[p.word], (const void *)&address, sizeof address);
    }
    return true;
}

/* On a GPU the last result is the workspace, so XLA plans its memory with all the rest. */
static XlaError *find_gpu(const XlaFrame *frame, cattn_where *where) {
    XlaStreamRequest stream = {.head.size = sizeof stream, .context = frame->context};
    XlaDeviceRequest device = {.head.size = sizeof device, .context = frame->context};
    XlaError *error = frame->api->get_stream(&stream);
    if (!error)
        error = frame->api->get_device(&device);
    const XlaBuffer *workspace = frame->results.buffers[frame->results.count - 1];
    where->stream = stream.stream;
    where->device = device.ordinal;
    where->workspace = workspace->data;
    where->workspace_bytes = (size_t)workspace->shape[0];
    return error;
}

static cattn_status run_pass(Pass pass, cattn_attention *problem, const void *last,
                             const cattn_where *where) {
    if (pass == BACKWARD)
        return cattn_backward(problem, last, where);
    if (pass == APPEND)
        return cattn_append(problem, last, where);
    if (pass != FORWARD)
        return cattn_quantize(last, where);
    const cattn_new_tokens *tokens = last;
    problem->new_tokens = tokens->size ? tokens : NULL;
    return cattn_forward(problem, where);
}

/* Each descriptor starts with its size, which is that of the release that described it. */
static bool find_next(const uint64_t *words, int64_t word_count, int64_t *at) {
    uint64_t size = words[*at] / WORD;
    if (size == 0 || size >= (uint64_t)(word_count - *at))
        return false;
    *at += (int64_t)size;
    return true;
}

static XlaError *run(const XlaFrame *frame, uint64_t *words, int64_t word_count) {
    XlaString attribute = find_attribute(&frame->attributes, "steps");
    Steps steps = {.pass = PASSES};
    if (attribute.size >= sizeof steps)
        memcpy(&steps, attribute.bytes, sizeof steps);
    int64_t problem = 0;
    bool has_problem = find_next(words, word_count, &problem);
    int64_t last = problem;
    if (!has_problem || !find_next(words, word_count, &last) || (uint64_t)steps.pass >= PASSES)
        return refuse_program(frame);

    cattn_where *where = (void *)words;
    XlaError *error = where->backend == CATTN_CUDA ? find_gpu(frame, where) : NULL;
    for (int64_t repetition = 0; !error && repetition < steps.repetitions; repetition++) {
        if (!point_at_buffers(frame, attribute, repetition, words, word_count))
            return refuse_program(frame);
        error = error_for(
            frame, run_pass((Pass)steps.pass, (void *)(words + problem), words + last, where));
    }
    return error;
}

/* CATTN_VALIDATE makes a call wait for its stream, which no CUDA graph can capture. */
static void describe_handler(XlaMetadata *metadata) {
    metadata->version = (XlaVersion){{.size = sizeof(XlaVersion)}, XLA_MAJOR, XLA_MINOR};
    metadata->traits = getenv("CATTN_VALIDATE") ? 0 : XLA_FITS_IN_GRAPHS;
}

static XlaError *handle(XlaFrame *frame) {
    XlaExtension *extension = frame->head.extension;
    if (extension && extension->kind == XLA_METADATA) {
        describe_handler(((XlaMetadataRequest *)extension)->metadata);
        return NULL;
    }
    XlaString descriptors = find_attribute(&frame->attributes, "descriptors");
    if (descriptors.size < WORD)
        return refuse_program(frame);
    /* Unlike a declared array, allocated memory may be read as the structs that were copied in. */
    uint64_t *words = malloc(descriptors.size);
    if (!words)
        return new_error(frame, XLA_EXHAUSTED, "could not allocate a call's descriptors");
    memcpy(words, descriptors.bytes, descriptors.size);
    XlaError *error = run(frame, words, (int64_t)(descriptors.size / WORD));
    free(words);
    return error;
}

PyObject *xla_handler(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    XlaError *(*handler)(XlaFrame *) = handle;
    void *address;
    memcpy((void *)&address, (const void *)&handler, sizeof address);
    return PyCapsule_New(address, NULL, NULL);
}
