/* cattn bench: the speed, the error and the memory of one shape. */
#include "accuracy.h"
#include "commands.h"
#include "gpu.h"

#include <inttypes.h>
#include <stdio.h>
#include <time.h>

/* The reference's multiplications for the error: about a second's worth. */
#define REFERENCE_WORK 4e8

/* A call that takes longer, in seconds, needs neither warming up nor company. */
#define LONG_CALL 0.05

enum { MAX_ROUNDS = 1000, CALLS_IN_BURST = 4, REST_NANOSECONDS = 20000000 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void call(const Trial *trial, int times) {
    for (int i = 0; i < times; i++)
        if (call_pass(trial) != CATTN_OK)
            quit(EXIT_FAILURE, "%s", cattn_last_error());
}

/* The seconds for one call, from `calls` in a row that follow `untimed` such runs. */
static double time_calls(const Trial *trial, int calls, int untimed) {
    if (trial->where.backend == CATTN_CUDA) {
        /* The rest lets a GPU return to its top clock, so that every round meets the same one. */
        nanosleep(&(struct timespec){.tv_nsec = REST_NANOSECONDS}, NULL);
        gpu_begin_timing(trial->where.stream);
        call(trial, calls);
        return gpu_end_timing(trial->where.stream, untimed) / calls;
    }
    call(trial, calls * untimed);
    double start = now();
    call(trial, calls);
    return (now() - start) / calls;
}

static int compare_seconds(const void *a, const void *b) {
    double first = *(const double *)a, second = *(const double *)b;
    return (first > second) - (first < second);
}

static double visible_pairs(const Shape *shape) {
    int64_t pairs = 0;
    for (int64_t query = 0; query < shape->queries; query++) {
        int64_t position = position_of(&shape->options, query, shape->queries, shape->keys);
        Interval seen = keys_seen(&shape->options, position, shape->keys);
        pairs += seen.end - seen.begin;
    }
    return (double)pairs;
}

static void report_speed(const Trial *trial, int64_t rounds) {
    double seconds[MAX_ROUNDS] = {time_calls(trial, 1, 0)};
    bool is_long = seconds[0] > LONG_CALL;
    if (!rounds)
        rounds = seconds[0] > 20 * LONG_CALL ? 1 : 5;
    for (int64_t round = is_long; round < rounds; round++) /* a long first call counts as it is */
        seconds[round] = is_long ? time_calls(trial, 1, 0) : time_calls(trial, CALLS_IN_BURST, 1);
    qsort(seconds, (size_t)rounds, sizeof *seconds, compare_seconds);
    double median = (seconds[(rounds - 1) / 2] + seconds[rounds / 2]) / 2;

    printf("time     %s", seconds_text(median).chars);
    if (rounds > 1)
        printf(" (median of %" PRId64 ", from %s to %s)", rounds, seconds_text(seconds[0]).chars,
               seconds_text(seconds[rounds - 1]).chars);
    const Shape *shape = &trial->spec.shape;
    double flop = flop_of_pairs(shape, visible_pairs(shape)) * (trial->is_backward ? 2.5 : 1);
    printf("\nspeed    %.4g TFLOP/s (%s FLOP on visible pairs)\n", flop / median * 1e-12,
           count_text(flop).chars);
}

/* The backward pass has a gradient beside each tensor. */
static double bytes_of_pass(const Shape *shape, bool backward) {
    return tensor_bytes(shape) * (backward ? 2 : 1);
}

static void report_memory(const Trial *trial, const Device *device) {
    const Shape *shape = &trial->spec.shape;
    double room = (double)device->about.memory_bytes;
    double tensors = bytes_of_pass(shape, trial->is_backward);
    printf("memory   %s of inputs%s, and beyond them\n"
           "           cattn               %s of workspace\n"
           "           standard attention  %s of scores%s\n",
           bytes_text(tensors).chars, trial->is_backward ? ", output and gradients" : " and output",
           bytes_text((double)trial->plan.workspace_bytes).chars,
           bytes_text(score_bytes(shape)).chars,
           room && tensors + score_bytes(shape) > room ? ", which would not fit" : "");
}

static Device best_device(void) {
    Text why;
    for (int32_t ordinal = 0, gpus = count_gpus(&why); ordinal < gpus; ordinal++) {
        Device gpu = device_at(CATTN_CUDA, ordinal);
        if (is_usable(&gpu, &why))
            return gpu;
    }
    printf("Using the CPU: %s\n\n", why.chars);
    return device_at(CATTN_CPU, 0);
}

static void require_room(double bytes, const Device *device) {
    double room = device->about.memory_bytes ? (double)device->about.memory_bytes : 0x1p48;
    if (bytes > room)
        quit(EXIT_FAILURE, "the tensors need %s, but %s has %s; lower --length, --batch or --heads",
             bytes_text(bytes).chars, device->name, bytes_text(room).chars);
}

/* Runs the trial's pass once, and ends the program if the result is wrong. */
static void report_errors(Trial *trial, int64_t rows) {
    printf("kernel   %s, in tiles of %d queries x %d keys\n", trial->plan.kernel,
           trial->plan.tile_queries, trial->plan.tile_keys);
    Accuracy accuracy[GRADIENTS];
    Text why;
    if (!run_trial(trial, &why) || !is_accurate(trial, rows, REFERENCE_WORK, accuracy, &why))
        quit(EXIT_FAILURE, "%s", why.chars);
    for (int i = 0; i < (trial->is_backward ? GRADIENTS : 1); i++)
        printf("error %-3s%.2g %s, on %s rows (plain attention %.2g, limit %.2g)\n",
               trial->is_backward ? output_names[DQ + i] : "", accuracy[i].error,
               accuracy[i].measure, count_text((double)accuracy[i].rows).chars,
               accuracy[i].plain_error, accuracy[i].limit);
}

static void turn_to_backward(Trial *trial, bool deterministic) {
    Text why;
    if (!run_trial(trial, &why))
        quit(EXIT_FAILURE, "%s", why.chars);
    if (begin_backward(trial, deterministic) != CATTN_OK)
        quit(EXIT_FAILURE, "%s", cattn_last_error());
}

int bench_command(char **arguments) {
    const char *name = NULL;
    int64_t threads = 0, rounds = 0, rows = 0;
    bool backward = false, deterministic = false;
    const Option options[] = {
        {"--backward", NULL, "run the backward pass", .given = &backward},
        {"--deterministic", NULL, "with --backward: add up in a fixed order, as CPUs always do",
         .given = &deterministic},
        {"--device", "NAME", "cpu, cuda or cuda:N (the first usable GPU, or else the CPU)",
         .word = &name},
        {"--threads", "N", "the most CPU threads to use (all)", .integer = &threads, .least = 1,
         .most = INT32_MAX},
        {"--rounds", "N", "timings to take the median of (5, or 1 for a call above a second)",
         .integer = &rounds, .least = 1, .most = MAX_ROUNDS},
        {"--rows", "N", "rows to compare with the reference (about a second's worth)",
         .integer = &rows, .least = 1, .most = INT64_MAX},
        {0},
    };
    const Usage usage = {"bench",
                         "Runs one shape on normal random inputs. Prints the kernel, its error "
                         "against a reference in\ndouble, its speed, and its memory beside "
                         "standard attention's. A wrong result is not timed.",
                         {NULL, options}};
    Case spec = {.shape = parse_shape(usage, arguments)};
    spec.no_lse = !backward;
    if (deterministic && !backward)
        quit(EXIT_USAGE, "--deterministic needs --backward; the forward pass always is");
    Device device = name ? device_named(name) : best_device();
    if (threads && !is_gpu(&device)) {
        device.where.threads = threads;
        device.about.processors = smaller(device.about.processors, threads);
    }
    require_room(bytes_of_pass(&spec.shape, backward), &device);
    printf("device   %s: %s\nproblem  %s\n", device.name, device_text(&device).chars,
           shape_text(&spec.shape).chars);

    Trial trial;
    open_device(&device);
    if (begin_trial(&trial, &spec, &device, 1) != CATTN_OK)
        quit(EXIT_FAILURE, "%s", cattn_last_error());
    if (backward)
        turn_to_backward(&trial, deterministic);
    report_errors(&trial, rows);
    report_speed(&trial, rounds);
    report_memory(&trial, &device);
    end_trial(&trial);
    close_device(&device);
    return EXIT_SUCCESS;
}
