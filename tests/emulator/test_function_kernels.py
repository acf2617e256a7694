"""The kernels that a user's functions are spliced into, on the emulated GPU and on a real one."""

import ctypes
import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from random_functions import random_functions

import cattn
import test_functions as passes
from harness import SWEEP
from harness.accuracy import naming
from harness.functions import (
    HEADS,
    check_forward,
    check_passes,
    draw,
    normal,
    table_and_documents,
    tile_of,
)
from harness.kernels import ARCHITECTURE, DTYPES, WHY_NO_GPU, Kernel

REAL = pytest.param("cuda", marks=pytest.mark.gpu)
OFTEN = pytest.mark.parametrize("gpu", ["cpu", REAL], indirect=True)
SELDOM = pytest.mark.parametrize(
    "gpu", [pytest.param("cpu", marks=pytest.mark.sweep), REAL], indirect=True
)


@pytest.fixture
def gpu(request):
    """The device for tensors, which is the CPU for the emulated GPU."""
    if request.param == "cpu":
        request.getfixturevalue("emulated_gpu")
    elif WHY_NO_GPU:
        pytest.skip(f"needs a GPU of sm_80 or later: {WHY_NO_GPU}")
    return request.param


def programmed_kernels():
    """The library does not list them. The 16-bit dtypes take the variants in turn."""
    variants = (Path(__file__).parents[2] / "src/cuda/variants.cmake").read_text()
    line = r"(sm\d+)(_fp32)?\((\w+) +DIMS +(\d+) +(\d+) TILE +(\d+) +(\d+) .* WITH (.* programmed)"
    for turn, (family, fp32, part, *sizes, sets) in enumerate(re.findall(line, variants)):
        dtype, shape = "fp32" if fp32 else ("bf16", "fp16")[turn % 2], "d{}_v{}_q{}_k{}"
        yield f"{family}_{part}_{dtype}_{shape.format(*sizes)}_{sets.replace(' ', '_')}"


def assemble(ptxas, execute, folder, ptx):
    """As a driver would. Serialised products would be right, but slow."""
    (folder / "spliced.ptx").write_bytes(ptx)
    target = "sm_90a" if b".target sm_90a" in ptx else "sm_80"
    report = execute(ptxas, f"-arch={target}", "spliced.ptx", "-o", "spliced.cubin", cwd=folder)
    assert report.stdout + report.stderr == ""


@pytest.fixture
def assembled(request, gpu, execute, tmp_path):
    """After the test, ptxas must take all that the emulated GPU was given."""
    yield
    if gpu == "cpu":
        emulator = request.getfixturevalue("emulated_gpu")
        cache = (emulator.folder.parents[1] / "CMakeCache.txt").read_text()
        nvcc = Path(re.search("CATTN_NVCC:\\w+=(.*)", cache)[1]).resolve()
        assert emulator.spliced
        for ptx in emulator.spliced:
            assemble(nvcc.with_name("ptxas"), execute, tmp_path, ptx)


@OFTEN
def test_a_learned_table_and_documents(gpu, assembled):
    inputs = draw(gpu, torch.bfloat16, queries=200, dim=128)
    check_passes(inputs, *table_and_documents(gpu))


@SELDOM
@pytest.mark.parametrize("name", list(programmed_kernels()))
def test_every_programmed_kernel(gpu, name, assembled, monkeypatch):
    kernel = Kernel.named(name)
    if gpu == "cuda" and kernel.family == "sm90" and ARCHITECTURE != "sm_90":
        pytest.skip("needs Hopper")
    monkeypatch.setenv("CATTN_CUDA_KERNEL", name)
    target, dim = (gpu, kernel.case.dtype), min(kernel.case.dim, 512)
    options, learned = table_and_documents(gpu)
    if kernel.takes_only_caches:
        passes.test_over_a_cache_the_query_is_its_position(target, 5, paged=True)
    elif kernel.part == "jvp":
        passes.test_tangents(target)
    elif kernel.part == "weigh":
        passes.test_statistics(target)
    elif kernel.is_backward:
        check_passes(draw(*target, dim=dim), options, learned)
    else:
        inputs = draw(*target, dim=dim)
        out, lse = cattn.attention(*inputs, return_lse=True, **options)
        check_forward(tile_of(*inputs, options), out, lse)


READS = {
    "head": lambda x, h, q, k: x[h, 0],
    "query": lambda x, h, q, k: x[h, q],
    "key": lambda x, h, q, k: x[h, k],
    "distance": lambda x, h, q, k: x[h, q - k],
    "clamped distance": lambda x, h, q, k: x[h, (q - k).clamp(-3, 3)],
    "pair": lambda x, h, q, k: x[h, (q // 9 - k // 9) * 17 + q % 9 - k % 9],
}


@SELDOM
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(
    ("dtype", "dim", "deterministic"),
    [("bf16", 64, False), ("fp16", 64, True), ("bf16", 128, False), ("fp32", 64, True)],
)
def test_each_way_that_scores_share_a_captured_element(gpu, read, dtype, dim, deterministic):
    table = normal(gpu, torch.float32, HEADS, 400).requires_grad_()
    options = {
        "score_mod": lambda score, b, h, q, k: score * READS[read](table, h, q, k).sigmoid(),
        "deterministic": deterministic,
    }
    check_passes(draw(gpu, DTYPES[dtype], (1,), 170, 141, dim), options, [table])


@pytest.mark.parametrize(
    ("gpu", "seed"),
    [
        ("cpu", 0),
        *(pytest.param("cpu", x, marks=pytest.mark.sweep) for x in range(1, 6 * SWEEP)),
        *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in range(6 * SWEEP)),
    ],
    indirect=["gpu"],
)
def test_random_functions(gpu, seed, assembled):
    options, learned, text = random_functions(gpu, seed)
    dtype, dim = [(torch.float32, 64), (torch.bfloat16, 128), (torch.float16, 64)][seed % 3]
    with naming(text):
        inputs = draw(gpu, dtype, queries=70, keys=135, dim=dim)
        check_passes(inputs, options | {"deterministic": seed % 2 == 0}, learned)


def results_of(gpu, dtype, operations, *operands):
    """[operations, pairs of operands]. With one key, a row's largest score is the function's."""
    a, b = (x.to(gpu) for x in operands)

    def score_mod(score, _, h, q, k):
        result = score
        for head, operation in enumerate(operations):
            result = torch.where(h == head, operation(a[q], b[q]), result)
        return result

    q = torch.zeros(1, len(a), len(operations), 64, dtype=dtype, device=gpu)
    key = torch.zeros(1, 1, len(operations), 64, dtype=dtype, device=gpu)
    return cattn.attention(q, key, key, score_mod=score_mod, return_row_max=True)[1][0].cpu()


def tamed(operation):
    def with_finite_results(a, b):
        result = operation(a, b)
        return torch.where(result.isnan(), 12345.0, result.clamp(-1e38, 1e38))

    return with_finite_results


@SELDOM
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 0), (torch.bfloat16, 1e-5)], ids=str)
def test_operations_on_floats(gpu, dtype, error, assembled):
    """fp32 gets correct rounding, as does whatever decides an index."""
    sizes = torch.tensor([0, 1e-40, 0.1, 0.5, 1, 2, 2.5, 3, 16, 81, 1000.5, math.inf, math.nan])
    a, b = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).T
    unary = [torch.sqrt, torch.exp, torch.exp2, torch.log, torch.log2, torch.sin, torch.cos]
    operations = [torch.div, torch.pow, torch.minimum, torch.maximum]
    operations += [lambda a, _, f=f: f(a) for f in [*unary, torch.floor]]
    operations = list(map(tamed, operations))
    wanted = torch.stack([f(a.double(), b.double()) for f in operations]).float()
    got = results_of(gpu, dtype, operations, a, b)
    is_usual = (a.abs() != sizes[1]) & (b.abs() != sizes[1]) if error else slice(None)
    torch.testing.assert_close(got[:, is_usual], wanted[:, is_usual], rtol=error, atol=error / 10)


@SELDOM
def test_operations_on_ints(gpu, assembled):
    sizes = torch.tensor([0, 1, 2, 7, 31, 32, 100, 2**31 - 1])
    a, b = torch.cartesian_prod(*[torch.cat([sizes, -sizes, torch.tensor([-(2**31)])])] * 2).T
    divisor, count = b.where(b != 0, 1), b.where((b >= 0) & (b < 32), 32)
    table = torch.arange(7, device=gpu)
    cases = [
        (lambda a, b: a // b, a // divisor * (b != 0)),
        (lambda a, b: a % b, a % divisor),
        (lambda a, b: a << b, a << count),
        (lambda a, b: a >> b, a >> count),
        (lambda a, b: table[a], a.where(a >= 0, a + 7).clamp(0, 6)),
        *((lambda a, b, n=n: a // n, a // n) for n in (7, 32)),
        *((lambda a, b, n=n: a % n, a % n) for n in (7, 32)),
    ]
    halves = [lambda a, b, f=f, n=n: f(a, b) >> n & 0xFFFF for f, _ in cases for n in (0, 16)]
    wanted = torch.stack([x >> n & 0xFFFF for _, x in cases for n in (0, 16)])
    assert torch.equal(results_of(gpu, torch.bfloat16, halves, a.int(), b.int()), wanted.float())


@pytest.mark.sweep
@pytest.mark.parametrize("name", passes.further_options("cpu"))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_beside_other_options(emulated_gpu, dtype, name):
    passes.test_beside_other_options(("cpu", dtype), name)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_packed_and_cached_keys_and_awkward_functions(emulated_gpu, dtype):
    target = "cpu", dtype
    passes.test_packed_sequences_count_from_their_own_starts(target)
    for queries, paged in [(1, True), (5, False), (130, True)]:
        passes.test_over_a_cache_the_query_is_its_position(target, queries, paged)
    passes.test_several_learned_tensors_in_a_function_that_is_not_linear(target)
    passes.test_minus_infinity_hides_and_hidden_pairs_may_be_nan(target)
    passes.test_the_deterministic_backward_repeats_its_bits(target)
    passes.test_a_summary_gives_the_bits_of_its_function(target, {"q_offsets": [0, 40, 300]})
    passes.test_a_summary_serves_the_axes_that_its_function_ignores(target)


def test_only_a_new_structure_is_compiled(emulated_gpu):
    def attend(table):
        inputs = draw("cpu", torch.float32, (1,), 20)
        options = {"score_mod": lambda score, b, h, q, k: score - table[k, q]}
        out, lse = cattn.attention(*inputs, return_lse=True, **options)
        check_forward(tile_of(*inputs, options), out, lse)
        return ctypes.c_int.in_dll(emulated_gpu.driver, "gpu_libraries").value

    loaded = attend(normal("cpu", torch.float32, 5, 9))
    assert attend(normal("cpu", torch.float32, 30, 21).T) == loaded
    assert attend(normal("cpu", torch.float16, 5, 9)) == loaded + 1


@pytest.mark.sweep
def test_threads_share_a_bounded_number_of_kernels(emulated_gpu):
    q, count = torch.zeros(1, 1, 1, 64), ctypes.c_int.in_dll(emulated_gpu.driver, "gpu_libraries")

    def lse_with(constant):
        def score_mod(score, b, h, q, k):
            return score + constant

        return cattn.attention(q, q, q, score_mod=score_mod, return_lse=True)[1].item()

    before, constants = count.value, [*range(1, 280), 1, 279]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lse_with, constants)) == constants
    assert count.value - before <= 256 + 3
