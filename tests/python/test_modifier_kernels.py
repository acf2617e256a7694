"""Each GPU kernel for modified scores in turn, on problems that keep every processor busy."""

from itertools import product

import pytest

import cattn
from harness.busy import busy_case, read_kernel_name
from harness.c_call import Call
from harness.cases import Case
from harness.modifiers import SINGLES, TOGETHER, Pattern
from harness.passes import (
    check_backward,
    check_forward,
    check_passes,
    expect_same_passes,
    run_passes,
)

KERNELS = [name for name in cattn.kernels("cuda") if "_bf16_" in name or "_fp16_" in name]
MODIFIED = [name for name in KERNELS if name.endswith(("_modified", "_biased"))]
MASKED = [name for name in KERNELS if name.endswith("_masked")]
PLAIN = [name for name in KERNELS if name not in MODIFIED + MASKED]

# One of the busy problems, its modifiers, and whether a bias's rows are aligned to 16 bytes.
PROBLEMS = {
    "mask": ("dense", {"mask": Pattern("tiles", cell=192)}, False),
    "packed_masks": ("packed", SINGLES["mask"] | SINGLES["block_mask"], False),
    "aligned_bias": ("dense", {"bias": Pattern(axes="hqk")}, True),
    "aligned_additive_mask": ("causal", {"bias": Pattern("tiles", "bqk", cell=192)}, True),
    "softcap+alibi+dropout": (
        "window",
        {**SINGLES["softcap"], **SINGLES["alibi"], **SINGLES["dropout"]},
        False,
    ),
    "padded_together": ("padded", TOGETHER, True),
    "packed_together": ("packed", TOGETHER | {"bias": Pattern(axes="hqk", fp32=True)}, False),
}


def busy_and_modified(problem, base, tile_queries, tile_keys):
    name, modifiers, aligned = PROBLEMS[problem]
    case = busy_case(name, base, tile_queries, tile_keys).but(with_dlse=True, **modifiers)
    return case.but(keys=case.keys + -case.keys % 8) if aligned else case


def check_forced(kernel, case):
    if "forward" in kernel:
        check_forward(case)
    else:
        check_backward(case, case.inputs())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "problem"),
    [*product(MODIFIED, PROBLEMS), *product(MASKED, ["mask", "packed_masks"])],
)
def test_every_modified_kernel(kernel, problem, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel)
    case = busy_and_modified(problem, *read_kernel_name(kernel))
    if "forward" in kernel:
        assert Call(case, case.inputs()).kernel == kernel
    check_forced(kernel, case)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [name for name in KERNELS if "_bf16_" in name])
def test_sinks_work_with_every_kernel(kernel, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel)
    case = busy_case("padded", *read_kernel_name(kernel))
    check_forced(kernel, case.but(with_dlse=True, **SINGLES["sinks"]))


@pytest.mark.gpu
@pytest.mark.parametrize("option", [name for name in SINGLES if name != "sinks"])
@pytest.mark.parametrize("part", ["forward", "backward_dq", "backward_dkv", "backward_dqkv"])
def test_a_plain_kernel_refuses_modifiers(part, option, monkeypatch):
    kernel = next(name for name in PLAIN if f"_{part}_" in name)
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel)
    with pytest.raises(AssertionError, match=r"^unsupported: "):
        run_passes(read_kernel_name(kernel)[0].but(**SINGLES[option]))


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_chosen_kernels(one_target, problem):
    """They give the same bits each time, dbias and dsinks included."""
    base = Case(*one_target, value_dim=64, deterministic=True)
    case = busy_and_modified(problem, base, *((128, 128) if base.device == "cuda" else (64, 64)))
    wanted = check_passes(case)
    for _ in range(2):
        expect_same_passes(case, run_passes(case), wanted)
