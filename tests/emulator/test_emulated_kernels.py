"""The CUDA kernels on the emulated GPU, judged by the same rules as on a real one."""

import pytest
import torch

import test_cache_guarantees as guarantees
import test_cache_kernels as cache_kernels
import test_invariance as invariance
import test_modifier_kernels as modifier_kernels
import test_modifier_masks as modifier_masks
import test_packed_and_split as packed_and_split
import test_short_sequences as short_sequences
import test_true_gradients as true_gradients
from harness.accuracy import expect_same_bits
from harness.busy import PROBLEMS, busy_case
from harness.c_call import Call
from harness.caches import BATCHES, FP8, Step, check_step, left_padding
from harness.cases import KINDS, Case, packing
from harness.kernels import BUILT, EVERY, FOR_SHORT, name_of, with_problems
from harness.layouts import LAYOUTS, lay_out
from harness.modifiers import Pattern
from harness.passes import check_backward, check_forward, check_passes, check_true_gradients, train
from test_append import Appending, rotary_tables
from test_every_variant import check_helpers, helper_kernels
from test_merge import check_merge, draw_parts

CASE = Case("cpu", torch.bfloat16)
STEP = Step("cpu", torch.bfloat16, **BATCHES["mixed"], poison=True)


@pytest.mark.parametrize("kind", KINDS)
def test_hoppers_forward(emulated_gpu, kind):
    check_forward(CASE.but(**KINDS[kind]))
    assert emulated_gpu.has_run("sm90_forward")


def test_hoppers_forward_with_modifiers(emulated_gpu):
    check_forward(CASE.but(mask=Pattern("tiles"), bias=Pattern(axes="hqk"), softcap=5.0))
    assert emulated_gpu.has_run("summarize", "sm90_forward.*_(modified|biased)")


@pytest.mark.parametrize("fp32", [False, True])
def test_a_bias_with_unaligned_rows_is_copied_for_tma(emulated_gpu, fp32):
    check_passes(CASE.but(queries=131, keys=131, heads=2, bias=Pattern(axes="hqk", fp32=fp32)))
    score = "biased32" if fp32 else "biased"
    parts = [f"sm90_{x}_.*_{score}$" for x in ("forward", "backward_dq", "backward_dkv")]
    assert emulated_gpu.has_run("copy", "sm90_dbias", *parts)


@pytest.mark.parametrize("kind", modifier_masks.AWKWARD)
def test_strides_change_no_choice_of_kernel(emulated_gpu, kind):
    modifier_masks.test_strides_change_no_choice_of_kernel("cpu", kind)
    assert emulated_gpu.has_run("sm90_forward")


def test_an_unaligned_bias_that_many_heads_share_is_copied(emulated_gpu):
    check_forward(
        CASE.but(
            batch=2, queries=3, keys=131, heads=32, kv_heads=1, bias=Pattern(axes="qk"), dropout=0.1
        )
    )
    assert emulated_gpu.has_run("copy", "sm90_forward.*_biased")


@pytest.mark.parametrize("keys", [0, 100])
def test_many_short_rows_are_decoded_outside_a_cache(emulated_gpu, keys):
    check_forward(CASE.but(dtype=torch.float32, batch=5, queries=1, keys=keys))
    assert emulated_gpu.has_run("sm80_decode")


def test_hoppers_backward(emulated_gpu, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", "sm90_backward_dqkv_bf16_d128_v128_q64_k128")
    check_passes(CASE.but(batch=1, dim=128, causal=True))
    assert emulated_gpu.has_run("prepare", "sm90_backward_dqkv", "gather")


def test_hoppers_single_backward_adds_up_a_split_group(emulated_gpu, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", "sm90_backward_dqkv_bf16_d128_v128_q64_k128")
    case = CASE.but(batch=2, heads=4, kv_heads=1, queries=130, keys=140, dim=120, causal=True)
    case = case.but(q_lengths=[130, 70], k_lengths=[140, 90])
    check_backward(case, case.inputs())
    assert emulated_gpu.launched.count("gather_bf16") == 3  # dK and dV too, so they were split


def test_hoppers_paired_backward(emulated_gpu):
    check_passes(CASE.but(batch=1, heads=2, dim=200, value_dim=256, causal=True))
    assert emulated_gpu.has_run("sm90_backward_dkv.*_k64", "sm90_backward_dq_")


def test_hoppers_single_backward_with_modifiers(emulated_gpu, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", "sm90_backward_dqkv_bf16_d128_v128_q64_k128_modified")
    case = CASE.but(batch=1, heads=2, queries=300, keys=200, dim=128, softcap=5.0)
    check_backward(case.but(mask=Pattern("tiles")), case.inputs())
    assert emulated_gpu.has_run("sm90_backward_dqkv.*_modified")


@pytest.mark.sweep
@pytest.mark.parametrize(("kernel", "problem"), modifier_kernels.pairs_of(BUILT), ids=name_of)
def test_every_modified_kernel(emulated_gpu, kernel, problem, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
    modifier_kernels.check_forced(kernel, modifier_kernels.case_for(kernel, problem, "cpu"))
    assert kernel.name in emulated_gpu.launched


def test_the_portable_kernels(emulated_gpu):
    check_passes(CASE.but(dtype=torch.float32, batch=1, heads=2, keys=100, causal=True))
    assert emulated_gpu.has_run("sm80_forward", "sm80_backward")


def test_fp32_gradients_where_most_rows_see_one_key(emulated_gpu):
    case = Case("cpu", torch.float32, heads=1, kv_heads=1, dim=158, value_dim=158)
    check_passes(case.but(**packing([119, 1], [1, 225])))


def mostly_in_a_sweep(problems, *always):
    return [pytest.param(x, marks=() if x in always else pytest.mark.sweep) for x in problems]


DTYPES = [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.sweep)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "problem", mostly_in_a_sweep(packed_and_split.FORWARD, "unused rows", "a bias", "packed")
)
def test_packed_heads_and_split_keys(emulated_gpu, problem, dtype):
    case = packed_and_split.few("cpu", dtype, **packed_and_split.FORWARD[problem])
    check_forward(case)
    is_long = problem not in ("a short window", "no key for some")
    assert emulated_gpu.has_run("combine") == is_long or dtype == torch.float32


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("problem", mostly_in_a_sweep(packed_and_split.BACKWARD, "many queries"))
def test_a_backward_with_split_columns(emulated_gpu, problem, dtype):
    check_passes(packed_and_split.few("cpu", dtype, **packed_and_split.BACKWARD[problem]))
    assert emulated_gpu.has_run("gather")


@pytest.mark.parametrize("problem", mostly_in_a_sweep(packed_and_split.STEPS, "pages of 3"))
def test_a_chunk_on_a_long_cache(emulated_gpu, problem):
    check_step(packed_and_split.chat("cpu", torch.bfloat16, **packed_and_split.STEPS[problem]))
    assert emulated_gpu.has_run("sm.*_forward", "combine")


@pytest.mark.parametrize("problem", ["a shared bias", "packed with long ones"])
def test_short_sequences(emulated_gpu, problem):
    check_passes(short_sequences.short_case(CASE, problem))
    assert emulated_gpu.has_run("sm80_short_forward", "sm80_short_backward")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kernel", "problem"), with_problems(FOR_SHORT, [*short_sequences.PROBLEMS]), ids=name_of
)
def test_every_kernel_for_short_sequences(emulated_gpu, kernel, problem, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
    short_sequences.check_kernel(kernel, problem, "cpu")


def test_fp32_gradients_beside_a_large_lse(emulated_gpu):
    case = Case("cpu", torch.float32, batch=1, queries=70, keys=70, heads=2, values="high")
    check_true_gradients(case, train(case))


def test_true_gradients(emulated_gpu):
    target = "cpu", torch.float16
    true_gradients.test_huge_products_that_tie(target, None, "split keys")
    true_gradients.test_large_dscores_in_fp16("cpu", 20, 1000, deterministic=True)
    true_gradients.check_remainders(Case(*target, dim=96, **KINDS["packed"]))
    assert emulated_gpu.has_run("combine", "dscore_scale", "sm90_backward_dkv", "sm90_forward")


@pytest.mark.sweep
@pytest.mark.parametrize("kernel", BUILT, ids=name_of)
def test_true_gradients_of_every_kernel(emulated_gpu, kernel, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
    true_gradients.check_kernel(kernel, "cpu")
    assert kernel.name in emulated_gpu.launched


@pytest.mark.parametrize("problem", packed_and_split.BRIEF)
def test_a_brief_ragged_batch_needs_no_scheduler(emulated_gpu, problem):
    check_forward(packed_and_split.brief("cpu", torch.bfloat16, problem))
    assert emulated_gpu.has_run("sm90_forward") and not emulated_gpu.has_run("scheduler")


def test_a_paged_cache(emulated_gpu):
    for step in (STEP, STEP.but(**BATCHES["mostly empty"])):
        check_step(step.but(k_starts=left_padding(step.keys)))
    assert emulated_gpu.has_run("scheduler", "sm90_forward.*_paged", "sm80_decode", "combine")


@pytest.mark.parametrize("kind", mostly_in_a_sweep(invariance.LONG_KINDS, "plain"))
def test_fixed_splits(emulated_gpu, kind):
    invariance.check_long_rows("cpu", torch.bfloat16, kind)
    assert emulated_gpu.has_run("sm90_forward.*_invariant") and not emulated_gpu.has_run("sm80")


@pytest.mark.sweep
def test_the_invariant_mode_over_fp8(emulated_gpu):
    invariance.test_an_fp8_cache_gives_the_bits_of_training_on_its_values("cpu")
    assert emulated_gpu.has_run("sm90_forward.*_dequant_invariant")


def test_decoding_from_fp8(emulated_gpu):
    check_step(STEP.but(**BATCHES["decode"], cache_dtype=FP8, scales="head"))
    assert emulated_gpu.has_run("sm80_decode", "combine")


def test_a_cache_with_scales_for_blocks(emulated_gpu):
    for step in (STEP, STEP.but(**BATCHES["mostly empty"])):
        check_step(step.but(cache_dtype=FP8, scales=2, window=(70, 0)))
    assert emulated_gpu.has_run("sm80_decode", "sm90_forward.*_dequant_paged")


def test_inputs_that_must_be_copied(emulated_gpu):
    check_forward(CASE, [lay_out(x, LAYOUTS["odd_strides"]) for x in CASE.inputs()])
    assert emulated_gpu.has_run("copy")


@pytest.mark.parametrize("scales", ["head", 4, 1])
def test_append(emulated_gpu, scales):
    appending = Appending(STEP.but(cache_dtype=FP8, scales=scales))
    rotary = rotary_tables(STEP, 16)
    appending.append(rotary=rotary)
    appending.expect_stored(rotary)
    assert emulated_gpu.has_run("append")


@pytest.mark.parametrize("dim", [7, 64, 296])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_merge(emulated_gpu, dtype, dim):
    check_merge(*draw_parts("cpu", dtype, 3, (2, 19, 3, dim)))
    assert emulated_gpu.has_run("merge")


def test_the_order_of_warps_changes_no_bit(emulated_gpu):
    case = CASE.but(**KINDS["packed"])
    wanted = check_forward(case)
    for emulated_gpu.seed in range(1, 6):
        expect_same_bits(Call(case, case.inputs()).results(), wanted)


@pytest.mark.sweep
@pytest.mark.parametrize("route", guarantees.EXTREME_ROUTES)
def test_extremes_in_a_cache(emulated_gpu, route):
    for scale in (1e8, -1e30):
        guarantees.test_huge_scores("cpu", route, scale)
    if route != "latent":
        guarantees.test_largest_fp16_values_stay_finite("cpu", route)
    assert emulated_gpu.has_run("sm")


@pytest.mark.sweep
@pytest.mark.parametrize("kernel", EVERY, ids=name_of)
def test_every_kernel(emulated_gpu, kernel, monkeypatch):
    """The kernels take the problems in turn."""
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
    case = kernel.case.but(device="cpu")
    if kernel.takes_only_caches:
        check_step(cache_kernels.step_for(kernel, poison=True).but(device="cpu"))
    else:
        problems = [problem for problem in PROBLEMS if problem not in ("no_keys", "fp32_out")]
        problem = problems[(EVERY.index(kernel) + emulated_gpu.seed) % len(problems)]
        case = busy_case(problem, case, *kernel.tile)
        (check_passes if kernel.is_backward else check_forward)(case)
    assert kernel.name in emulated_gpu.launched


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (kernel, problem)
        for kernel in EVERY
        for problem in cache_kernels.BY_FEATURES
        if kernel.takes_pages and kernel.case.dtype != torch.float16
        if cache_kernels.takes(kernel, problem)
    ],
    ids=name_of,
)
def test_every_kernel_for_caches_with_its_features(emulated_gpu, kernel, problem, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
    fields = cache_kernels.BY_FEATURES[problem][1]
    check_step(cache_kernels.step_for(kernel, **fields).but(device="cpu"))
    assert kernel.name in emulated_gpu.launched


@pytest.mark.sweep
def test_every_helper(emulated_gpu, monkeypatch, repository):
    check_helpers("cpu", monkeypatch)
    helpers = helper_kernels(repository, emulated_gpu.architecture == "sm_90")
    assert helpers - set(emulated_gpu.launched) == set()
