"""Head dimensions above 256 on the GPU, which has other kernels for them, in both passes."""

import pytest
from hypothesis import strategies as st

from harness.accuracy import naming
from harness.busy import busy_case
from harness.cases import CORNERS, HARD_VALUES, KINDS, Case
from harness.generated import cases, for_generated_cases, modified_cases
from harness.layouts import LAYOUTS, lay_out
from harness.modifiers import OPTIONS
from harness.passes import check_passes, expect_same_passes, run_passes

pytestmark = pytest.mark.gpu

DIMS = [(512, 512), (512, 64), (64, 512), (320, 264), (257, 511)]


@pytest.fixture
def widest(gpu_dtype):
    return Case("cuda", gpu_dtype, dim=512, value_dim=512, with_dlse=True)


@pytest.mark.parametrize(("dim", "value_dim"), DIMS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(widest, kind, dim, value_dim):
    check_passes(widest.but(**KINDS[kind]).but(dim=dim, value_dim=value_dim))


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(widest, option):
    check_passes(widest.but(**OPTIONS[option]))


@pytest.mark.parametrize("values", HARD_VALUES)
def test_hard_values(widest, values):
    check_passes(widest.but(values=values, causal=True))


@pytest.mark.parametrize("corner", CORNERS)
def test_corners(widest, corner):
    check_passes(widest.but(**CORNERS[corner]))


@pytest.mark.parametrize("problem", ["causal", "packed", "fp32_out"])
def test_busy_processors(widest, problem):
    """A kernel may take a wider V than its name says, which forcing it does not try."""
    check_passes(busy_case(problem, widest, 64, 32))


@pytest.mark.parametrize("side", ["queries", "keys"])
def test_long_sums(widest, side):
    case = widest.but(batch=1, queries=20, keys=20, heads=1, kv_heads=1)
    check_passes(case.but(**{side: 70_000}))


@pytest.mark.parametrize("layout", ["heads_first", "sliced", "unaligned"])
def test_layouts_give_the_bits_of_a_contiguous_copy(widest, layout):
    case = widest.but(deterministic=True, **KINDS["packed"])
    moved = [lay_out(x, LAYOUTS[layout]) for x in case.inputs()]
    with naming(layout):
        expect_same_passes(case, run_passes(case, moved, LAYOUTS[layout]), run_passes(case))


@pytest.mark.parametrize("narrow_cases", [cases, modified_cases], ids=["plain", "modified"])
def test_generated_cases(gpu_dtype, narrow_cases):
    @st.composite
    def wide_cases(draw, device, dtype):
        dims = draw(st.permutations([draw(st.integers(257, 512)), draw(st.integers(16, 512))]))
        return draw(narrow_cases(device, dtype)).but(dim=dims[0], value_dim=dims[1])

    for_generated_cases(check_passes, "cuda", gpu_dtype, 5, 12, wide_cases)
