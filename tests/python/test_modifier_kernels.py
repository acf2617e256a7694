"""Each GPU kernel for modified scores in turn, on problems that keep every processor busy."""

import pytest

from harness.busy import busy_case
from harness.c_call import Call
from harness.cases import Case
from harness.kernels import NOT_FP16, USABLE, force, name_of, with_problems
from harness.modifiers import SINGLES, TOGETHER, Pattern
from harness.passes import (
    check_backward,
    check_forward,
    check_passes,
    expect_same_passes,
    run_passes,
)

PLAIN = {(x.family, x.part): x for x in reversed(USABLE) if x.score == "plain"}

# One of the busy problems, its modifiers, and whether a bias's rows are aligned to 16 bytes.
PROBLEMS = {
    "mask": ("dense", {"mask": Pattern("tiles", cell=192)}, False),
    "packed_masks": ("packed", SINGLES["mask"] | SINGLES["block_mask"], False),
    "aligned_bias": ("dense", {"bias": Pattern(axes="hqk")}, True),
    "aligned_additive_mask": ("causal", {"bias": Pattern("tiles", "bqk", cell=192)}, True),
    "aligned_fp32_bias": ("causal", {"bias": Pattern("tiles", "bhqk", fp32=True)}, True),
    "unaligned_fp32_bias": ("dense", {"bias": Pattern(axes="hqk", fp32=True)}, False),
    "softcap": ("causal", SINGLES["softcap"], False),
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
    if kernel.is_backward:
        check_backward(case, case.inputs())
    else:
        check_forward(case)


def pairs_of(kernels):
    modified = [kernel for kernel in kernels if kernel.takes_modifiers]
    masked = [kernel for kernel in kernels if kernel.score == "masked"]
    capped = [(kernel, "softcap") for kernel in kernels if kernel.score == "capped"]
    pairs = with_problems(modified, [problem for problem in PROBLEMS if problem != "softcap"])
    return pairs + with_problems(masked, ["mask", "packed_masks"]) + capped


def case_for(kernel, problem, device):
    """Smaller tiles would leave the masks with a single cell."""
    tile = (max(size, 64) for size in kernel.tile)
    return busy_and_modified(problem, kernel.case.but(device=device), *tile)


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "problem"), pairs_of(USABLE), ids=name_of)
def test_every_modified_kernel(kernel, problem, monkeypatch):
    force(kernel, monkeypatch)
    case = case_for(kernel, problem, "cuda")
    if not kernel.is_backward:
        assert Call(case, case.inputs()).kernel == kernel.name
    check_forced(kernel, case)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", NOT_FP16, ids=name_of)
def test_sinks_work_with_every_kernel(kernel, monkeypatch):
    force(kernel, monkeypatch)
    case = busy_case("padded", kernel.case, *kernel.tile)
    check_forced(kernel, case.but(with_dlse=True, **SINGLES["sinks"]))


@pytest.mark.gpu
@pytest.mark.parametrize("option", [name for name in SINGLES if name != "sinks"])
@pytest.mark.parametrize("kernel", PLAIN.values(), ids=name_of)
def test_a_plain_kernel_refuses_modifiers(kernel, option, monkeypatch):
    force(kernel, monkeypatch)
    with pytest.raises(AssertionError, match=r"^unsupported: "):
        run_passes(kernel.case.but(queries=9, keys=9, **SINGLES[option]))


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_chosen_kernels(one_target, problem):
    """They give the same bits each time, dbias and dsinks included."""
    base = Case(*one_target, value_dim=64, deterministic=True)
    case = busy_and_modified(problem, base, *((128, 128) if base.device == "cuda" else (64, 64)))
    wanted = check_passes(case)
    for _ in range(2):
        expect_same_passes(case, run_passes(case), wanted)
