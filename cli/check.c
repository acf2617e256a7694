/* cattn check: a conformance run on the user's own hardware. */
#include "accuracy.h"
#include "commands.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The reference's multiplications for one case, which keep a device's run to a few seconds. */
#define WORK_PER_CASE 8e6

typedef struct Settings {
    const char *device, *name;
    cattn_dtype dtype;
    int64_t seed, rows;
} Settings;

typedef struct Score {
    int passed, failed, unsupported;
} Score;

static bool repeats_itself(Trial *trial, Text *why) {
    uint64_t first = hash_outputs(trial);
    return run_trial(trial, why) &&
           (hash_outputs(trial) == first || failure(why, "the same call twice gave other bits"));
}

/* Of the trial's pass. */
static bool conforms(Trial *trial, const Settings *settings, bool must_repeat, Text *why) {
    Accuracy accuracy[GRADIENTS];
    return run_trial(trial, why) &&
           is_accurate(trial, settings->rows, WORK_PER_CASE, accuracy, why) &&
           (!must_repeat || repeats_itself(trial, why)) && wrote_only_outputs(trial, why);
}

typedef enum Verdict { PASSED, FAILED, UNSUPPORTED } Verdict;

/* Only then may a device refuse a case. */
static bool has_forced_kernel(const Device *device) {
    const char *name = getenv("CATTN_CUDA_KERNEL");
    return is_gpu(device) && name && *name;
}

static Verdict judge_plan(cattn_status status, const Device *device, Text *why) {
    if (status == CATTN_OK)
        return PASSED;
    failure(why, "%s", cattn_last_error());
    return status == CATTN_UNSUPPORTED && has_forced_kernel(device) ? UNSUPPORTED : FAILED;
}

static Verdict judge_passes(Trial *trial, const Device *device, const Settings *settings,
                            Text *why) {
    if (!conforms(trial, settings, true, why))
        return FAILED;
    const Case *spec = &trial->spec;
    if (spec->no_lse || spec->page_size || spec->merged || spec->quantized)
        return PASSED;
    if (!run_trial(trial, why)) /* the last test has poisoned the output */
        return FAILED;
    /* A GPU has two modes, and only the second promises the same bits. */
    for (int deterministic = 0; deterministic <= is_gpu(device); deterministic++) {
        Verdict planned = judge_plan(begin_backward(trial, deterministic), device, why);
        if (planned != PASSED)
            return planned;
        if (!conforms(trial, settings, deterministic || !is_gpu(device), why))
            return FAILED;
    }
    return PASSED;
}

/* On a terminal, replaces the line. A log gets only the results. */
static void show_progress(const char *line) {
    if (isatty(STDOUT_FILENO)) {
        printf("\r\033[K%s", line);
        fflush(stdout);
    }
}

static Text command_to_repeat(const Trial *trial, const Device *device, const Settings *settings) {
    static const char *const variables[] = {"CATTN_CPU_LEVEL", "CATTN_CUDA_ARCH",
                                            "CATTN_CUDA_KERNEL"};
    Text command = {""};
    for (size_t i = 0; i < COUNT(variables); i++)
        if (getenv(variables[i]))
            append(&command, "%s=%s ", variables[i], getenv(variables[i]));
    append(&command, "cattn check --device %s --dtype %s --case %s --seed %" PRId64, device->name,
           cattn_dtype_name(trial->spec.shape.dtype), trial->spec.name, settings->seed);
    if (settings->rows)
        append(&command, " --rows %" PRId64, settings->rows);
    return command;
}

static void check_case(const Case *spec, const Device *device, const Settings *settings,
                       Score *score, Text *refusal) {
    Trial trial;
    Text why;
    Verdict verdict =
        judge_plan(begin_trial(&trial, spec, device, (uint64_t)settings->seed), device, &why);
    if (verdict == PASSED)
        verdict = judge_passes(&trial, device, settings, &why);
    if (verdict == UNSUPPORTED) {
        score->unsupported++;
        *refusal = why;
    } else if (verdict == PASSED) {
        score->passed++;
    } else {
        score->failed++;
        show_progress("");
        printf("FAILED %s: %s\n  problem  %s\n  kernel   %s%s\n  repeat   %s\n", spec->name,
               why.chars, shape_text(&trial.spec.shape).chars,
               trial.plan.kernel ? trial.plan.kernel : "none",
               trial.placed_gradients.deterministic ? ", deterministic" : "",
               command_to_repeat(&trial, device, settings).chars);
    }
    end_trial(&trial);
}

/* FP8 queries are only as accurate as 16 bits. A GPU reads no quantised blocks, and under fp32
 * queries no FP8 cache. */
static bool applies(const Case *spec, cattn_dtype dtype, const Device *device) {
    if (spec->blocks && is_gpu(device))
        return false;
    bool is_for_16_bits = spec->quantized || (is_gpu(device) && spec->fp8);
    return dtype != CATTN_F32 || !is_for_16_bits;
}

/* Returns whether the device still works. */
static bool check_dtype(cattn_dtype dtype, const Device *device, const Settings *settings,
                        Score *total) {
    Score score = {0};
    Text refusal;
    bool works = true;
    for (size_t i = 0; i < conformance_case_count && works; i++) {
        Case spec = conformance_cases[i];
        if ((settings->name && strcmp(settings->name, spec.name) != 0) ||
            !applies(&spec, dtype, device))
            continue;
        spec.shape.dtype = dtype;
        show_progress(text("  %s: %zu/%zu %s", cattn_dtype_name(dtype), i + 1,
                           conformance_case_count, spec.name)
                          .chars);
        check_case(&spec, device, settings, &score, &refusal);
        works = !score.failed || device_works(device);
    }
    show_progress("");
    printf("  %s: %d of %d right\n", cattn_dtype_name(dtype), score.passed,
           score.passed + score.failed);
    if (score.unsupported)
        printf("        %d not supported: %s\n", score.unsupported, refusal.chars);
    if (!works)
        printf("  stopped: %s takes no more work after that fault\n", device->name);
    total->passed += score.passed;
    total->failed += score.failed;
    return works;
}

static void check_device(Device device, const Settings *settings, Score *total) {
    Text why;
    if (is_gpu(&device) && !has_forced_kernel(&device) && !is_usable(&device, &why)) {
        printf("%s is not usable: %s\n", device.name, why.chars);
        return;
    }
    printf("%s: %s\n", device.name, device_text(&device).chars);
    open_device(&device);
    for (cattn_dtype dtype = CATTN_F32; dtype <= CATTN_F16; dtype++)
        if ((!settings->dtype || dtype == settings->dtype) &&
            !check_dtype(dtype, &device, settings, total))
            break;
    close_device(&device);
}

static void check_all_devices(const Settings *settings, Score *total) {
    check_device(device_at(CATTN_CPU, 0), settings, total);
    Text why;
    int32_t gpus = count_gpus(&why);
    if (gpus == 0)
        printf("no GPU: %s\n", why.chars);
    for (int32_t ordinal = 0; ordinal < gpus; ordinal++)
        check_device(device_at(CATTN_CUDA, ordinal), settings, total);
}

static bool is_case(const char *name) {
    for (size_t i = 0; i < conformance_case_count; i++)
        if (strcmp(name, conformance_cases[i].name) == 0)
            return true;
    return false;
}

int check_command(char **arguments) {
    Settings settings = {.seed = 1};
    bool list = false;
    const Option options[] = {
        {"--device", "NAME", "cpu, cuda or cuda:N (the CPU and every usable GPU)",
         .word = &settings.device},
        {"--dtype", "NAME", "fp32, bf16 or fp16 (all)", .dtype = &settings.dtype},
        {"--case", "NAME", "one of the cases (all)", .word = &settings.name},
        {"--list", NULL, "print the cases' names", .given = &list},
        {"--seed", "N", "of the inputs and the sampled rows (1)", .integer = &settings.seed,
         .most = INT64_MAX},
        {"--rows", "N", "rows of a case to compare (as many as keep the run short)",
         .integer = &settings.rows, .least = 1, .most = INT64_MAX},
        {0},
    };
    const Usage usage = {"check",
                         "Tests the forward and backward kernels on this machine against a "
                         "reference in double, over masks,\nbiases, dropout, head groups, ragged "
                         "batches, KV caches, FP8, layouts "
                         "and hard inputs. The exit\nstatus is 0 if cases ran and all passed.",
                         {options}};
    parse_options(&usage, arguments);
    if (settings.name && !is_case(settings.name))
        quit(EXIT_USAGE, "--case is '%s'; it must be a name that --list prints", settings.name);
    if (list) {
        for (size_t i = 0; i < conformance_case_count; i++)
            puts(conformance_cases[i].name);
        return EXIT_SUCCESS;
    }

    Score total = {0};
    if (settings.device)
        check_device(device_named(settings.device), &settings, &total);
    else
        check_all_devices(&settings, &total);
    printf("%d passed, %d failed\n", total.passed, total.failed);
    return total.passed && !total.failed ? EXIT_SUCCESS : EXIT_FAILURE;
}
