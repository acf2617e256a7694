"""The program over a library that is wrong on purpose, and over a pretended GPU (faults.c)."""

import re

import pytest


@pytest.fixture
def faulty(build, execute, need):
    path = build / "tests/cli/cattn_faulty"
    need(path.exists(), "a build with CATTN_TESTS")
    return lambda line, **options: execute(path, *line.split(), **options)


@pytest.fixture
def on_fake_gpu(build, faulty, need):
    folder = build / "tests/cli"
    need((folder / "libcuda.so.1").exists(), "cuda.h at build time")
    return lambda line, **options: faulty(
        line, CATTN_TEST_GPU=90, LD_LIBRARY_PATH=folder, **options
    )


@pytest.mark.parametrize(
    ("fault", "dtype", "case", "message"),
    [
        ("scale", "fp32", "no-lse", "the relative L2 error is"),
        ("first-element", "fp32", "peaked", "at batch 0, token 0, head 0, column 0"),
        ("scale", "bf16", "no-lse", "the largest error is"),
        ("scale", "fp16", "no-lse", "the largest error is"),
        ("window", "bf16", "window", "lse is"),
        ("reads-padding", "bf16", "padded-keys", "nan, not a number"),
        ("skips-column", "fp16", "dim-7", "not a number, at batch 0, token 0, head 0, column 6"),
        ("no-lse", "bf16", "causal", "nan, not a number"),
        ("lse", "bf16", "causal", "lse is"),
        ("overrun", "bf16", "sliced", "wrote outside out"),
        ("workspace-overrun", "bf16", "dim-7", "wrote outside workspace"),
        ("unsteady", "fp32", "dim-7", "the same call twice gave other bits"),
        ("dirty-tail", "fp32", "packed", "out is 1, not that of an unused token"),
        ("refuses", "fp32", "dim-7", "kernel   none"),
        ("backward-scale", "fp32", "causal", "the relative L2 error is"),
        ("backward-scale", "bf16", "causal", "; dq is"),
        ("backward-scale", "fp16", "peaked", "; dq is"),
        ("ignores-dlse", "bf16", "lse-gradient", "; dq is"),
        ("first-dv", "fp32", "sink", "; dv is"),
        ("last-out", "bf16", "causal-long", "the row-by-row error is"),
        ("last-dq", "bf16", "causal-long", "; dq is"),
        ("last-dk", "bf16", "causal-long", "the row-by-row error is"),
        ("last-dv", "bf16", "causal-long", "the row-by-row error is"),
        ("dq-overrun", "bf16", "sliced", "wrote outside dq"),
        ("backward-workspace-overrun", "bf16", "dim-7", "wrote outside workspace"),
        ("unsteady-unless-asked", "fp32", "dim-7", "the same call twice gave other bits"),
        ("dirty-dk-tail", "fp32", "packed", "dk is 1, not that of an unused token"),
        ("refuses-backward", "fp32", "dim-7", "kernel   none"),
        ("summary", "bf16", "mask-documents", "lse is"),
        ("ignores-block-mask", "fp16", "block-mask-odd", "lse is"),
        ("one-slope", "bf16", "alibi", "lse is"),
        ("ignores-offset", "bf16", "dropout", "; out is"),
        ("backward-seed", "bf16", "dropout", "; dq is"),
        ("backward-scale", "bf16", "softcap", "; dq is"),
        ("dbias-of-one-sequence", "bf16", "bias", "; dbias is"),
        ("dbias-overrun", "fp16", "bias-of-keys", "wrote outside dbias"),
        ("first-dsink", "fp32", "sinks", "; dsinks is"),
        ("scale", "bf16", "cache-latent", "lse is"),
        ("appends-no-values", "fp16", "cache-decode", "nan, not a number"),
        ("one-v-scale", "bf16", "cache-fp8", "; out is"),
        ("appends-no-values", "fp32", "cache-q4_0", "nan, not a number"),
        ("scale", "bf16", "cache-q8_0", "lse is"),
        ("merges-one-part", "fp32", "merge", "lse is"),
        ("rotates", "bf16", "fp8-packed", "; out is"),
        ("one-q-scale", "fp16", "fp8", "lse is"),
        ("one-q-scale", "bf16", "fp8-paged", "lse is"),
    ],
)
def test_check_catches_a_fault(faulty, fault, dtype, case, message):
    line = f"check --device cpu --dtype {dtype} --case {case}"
    assert faulty(line).stdout.endswith("1 passed, 0 failed\n")
    output = faulty(line, CATTN_TEST_FAULT=fault, status=1).stdout
    assert f"FAILED {case}: " in output
    assert output.endswith("0 passed, 1 failed\n")
    assert message in output


def test_the_printed_command_repeats_a_failure(faulty):
    failing = {"CATTN_TEST_FAULT": "scale", "status": 1}
    first = faulty("check --device cpu --seed 7 --case no-lse", **failing).stdout
    reason, command = re.findall(r"(FAILED.*)\n.*\n.*\n  repeat .*cattn (.*)", first)[-1]
    assert reason in faulty(command, **failing).stdout
    assert reason not in faulty(command.replace("--seed 7", "--seed 8"), **failing).stdout


@pytest.mark.parametrize(("fault", "option"), [("scale", ""), ("backward-scale", "--backward")])
def test_bench_does_not_time_a_wrong_result(faulty, fault, option):
    result = faulty(f"bench --device cpu --length 64 {option}", CATTN_TEST_FAULT=fault, status=1)
    assert "above the limit" in result.stderr
    assert "TFLOP/s" not in result.stdout


@pytest.mark.parametrize(
    "case",
    ["packed-with-gaps", "reversed", "no-lse", "lse-gradient", "bias-documents", "all-modifiers"],
)
def test_check_visits_the_cpu_and_the_gpu(on_fake_gpu, case):
    result = on_fake_gpu(f"check --case {case} --dtype fp32")
    assert re.search(r"^cpu: .*^cuda:0: ", result.stdout, re.M | re.S)
    assert result.stdout.endswith("2 passed, 0 failed\n")
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("case", "dtypes"),
    [("cache-mixed-batch", 3), ("cache-fp8", 2), ("cache-latent", 3), ("merge", 3), ("fp8", 2)],
)
def test_check_gives_the_gpu_the_serving_cases_that_it_supports(on_fake_gpu, case, dtypes):
    output = on_fake_gpu(f"check --device cuda --case {case}").stdout
    assert output.endswith(f"\n{dtypes} passed, 0 failed\n")


def test_a_gpu_must_repeat_its_gradients_only_when_asked(on_fake_gpu):
    line = "check --device cuda --dtype fp16 --case dim-7"
    assert "1 passed" in on_fake_gpu(line, CATTN_TEST_FAULT="unsteady-unless-asked").stdout
    output = on_fake_gpu(line, CATTN_TEST_FAULT="unsteady-dq", status=1).stdout
    assert re.search(r"gave other bits\n.*\n  kernel +\w+_backward, deterministic", output)


def test_a_gpu_may_refuse_a_case_only_for_a_forced_kernel(on_fake_gpu):
    """And a check that ran nothing fails."""
    line = "check --device cuda --dtype bf16 --case dim-7"
    refusing = {"CATTN_TEST_FAULT": "refuses-backward", "status": 1}
    assert on_fake_gpu(line, CATTN_CUDA_KERNEL="", **refusing).stdout.endswith(", 1 failed\n")
    output = on_fake_gpu(line, CATTN_CUDA_KERNEL="any", **refusing).stdout
    assert "1 not supported" in output and output.endswith("0 passed, 0 failed\n")


def test_check_stops_at_a_kernel_that_crashes(on_fake_gpu):
    output = on_fake_gpu("check --device cuda", CATTN_TEST_FAULT="crash", status=1).stdout
    assert "the kernel failed: illegal address" in output
    assert output.endswith("0 passed, 1 failed\n")


def test_bench_times_a_graph_on_the_gpu(on_fake_gpu):
    result = on_fake_gpu("bench --length 100 --heads 1 --dim 25")
    assert result.stdout.startswith("device   cuda:0")
    assert "time     250 us" in result.stdout  # 1 ms for four calls
    assert "speed    0.004 TFLOP/s (1,000,000 FLOP" in result.stdout
    assert result.stderr == ""


def test_bench_times_the_backward_on_the_gpu(on_fake_gpu):
    result = on_fake_gpu("bench --length 100 --heads 1 --dim 25 --backward --deterministic")
    assert "speed    0.01 TFLOP/s (2,500,000 FLOP" in result.stdout
    assert result.stderr == ""
