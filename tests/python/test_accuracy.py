"""The forward pass against the accuracy rules: shapes, rules of visibility and hard values."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from harness import SWEEP
from harness.accuracy import check, naming
from harness.cases import HARD_VALUES, KINDS, Case, packing

EDGES = [size + step for size in (16, 64, 96, 128, 192, 256, 384) for step in (-1, 0, 1)]
SIZES = st.one_of(st.integers(1, 420), st.sampled_from([1, 2, *EDGES]))


@st.composite
def batches(draw):
    kind = draw(st.sampled_from(["dense", "padded", "packed", "packed with lengths"]))
    count = draw(st.integers(1, 4))
    if kind.startswith("packed"):
        sizes = st.lists(st.one_of(SIZES, st.integers(0, 3)), min_size=count, max_size=count)
        q_sizes = draw(sizes)
        k_sizes = draw(st.one_of(st.just(q_sizes), sizes))
        fields = packing(q_sizes, k_sizes, lead=draw(st.integers(0, 3)), tail=draw(SIZES) - 1)
    else:
        fields = {"batch": count, "queries": draw(SIZES), "keys": draw(SIZES)}
        q_sizes, k_sizes = [fields["queries"]] * count, [fields["keys"]] * count
    for name, owned in [("q_lengths", q_sizes), ("k_lengths", k_sizes)]:
        if kind in ("padded", "packed with lengths") and draw(st.integers(0, 3)) < 3:
            fields[name] = [size - draw(st.integers(0, size)) for size in owned]
    return fields


@st.composite
def cases(draw, device, dtype):
    def maybe(strategy):
        return draw(strategy) if draw(st.integers(0, 2)) == 2 else None

    dims = st.one_of(st.sampled_from([64, 128, 96, 192, 256, 40, 80]), st.integers(1, 256))
    heads, kv_heads = draw(st.sampled_from([(4, 4), (4, 2), (5, 1), (6, 2), (16, 1)]))
    bound = st.one_of(SIZES, st.sampled_from([0, None, 2**40]))
    # The rules compare errors, which says nothing of a handful of outputs: so 4 heads or more,
    # and narrow values are left to the test of head dimensions.
    dim = draw(dims)
    value_dim = max(16, maybe(dims) or dim)
    return Case(
        device,
        dtype,
        **draw(batches()),
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        value_dim=value_dim,
        causal=draw(st.booleans()),
        window=maybe(st.tuples(bound, bound)),
        chunk=maybe(SIZES),
        query_position=maybe(st.one_of(st.just(0), st.integers(-200, 500))),
        scale=maybe(st.sampled_from([0.2, -0.1, 0.01])),
        out_dtype=maybe(st.just(torch.float32)),
        seed=draw(st.integers(0, 999)),
    )


@pytest.mark.parametrize(
    ("seed", "count"), [pytest.param(0, 20, marks=pytest.mark.quick), (1, 100)]
)
def test_generated_cases(target, seed, count):
    # Shrinking is left to the CPU: a GPU that has faulted fails every case.
    phases = [hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * (target[0] == "cpu")

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count * SWEEP,
        phases=phases,
        deadline=None,
        database=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases(*target))
    def holds(case):
        check(case)

    holds()


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("values", ["normal", *HARD_VALUES])
def test_hard_values(target, values, kind):
    check(Case(*target, values=values, **KINDS[kind]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("values", ["normal", *HARD_VALUES])
def test_long_rows_beside_cudnn(target, values, causal):
    shape = {"batch": 1, "queries": 1100, "keys": 1100, "heads": 2, "kv_heads": 2}
    check(
        Case(*target, **shape, dim=128 if causal else 64, causal=causal, values=values), cudnn=True
    )


@pytest.mark.parametrize(("dim", "value_dim"), [(96, 96), (192, 128), (256, 256)])
def test_wide_heads_beside_cudnn(target, dim, value_dim):
    case = Case(*target, queries=520, keys=520, dim=dim, value_dim=value_dim, causal=True)
    check(case, cudnn=True)


@pytest.mark.parametrize("residue", [pytest.param(0, marks=pytest.mark.quick), 1, 2])
def test_head_dimensions(target, residue):
    largest = 512 if target[0] == "cpu" else 256
    dims = {*range(1, 10), *range(8, largest + 1, 8), *range(15, largest, 32), 65, 129, largest - 1}
    dims = sorted(range(1, largest + 1) if SWEEP > 1 else dims)
    case = Case(*target, batch=1, queries=70, keys=140, causal=True)
    for dim in dims[residue::3]:
        check(case.but(dim=dim))
        check(case.but(dim=dim, value_dim=largest + 1 - dim))


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 1), (14, 2), (16, 1), (130, 1)])
@pytest.mark.parametrize("queries", [1, 5, 77])
def test_head_groups(target, heads, kv_heads, queries):
    check(Case(*target, queries=queries, heads=heads, kv_heads=kv_heads, causal=True))


@pytest.mark.quick
@pytest.mark.parametrize("scale", [0.0, -0.125, -3.0, 1.0, 1e-30])
@pytest.mark.parametrize("kind", ["dense", "causal", "packed"])
def test_any_scale(target, scale, kind):
    check(Case(*target, scale=scale, **KINDS[kind]))


@pytest.mark.quick
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("largest", [1e3, 1e5, 1e7, 1e10, 1e20, 3e38])
def test_huge_scores(target, largest, sign):
    """Small whole q.k make ties, and keep plain attention exact enough to give a tight bound."""
    case = Case(*target, causal=True, values="whole numbers")
    q, k, v = case.but(values="normal").inputs()
    q, k = ((x > 0).to(x.dtype) for x in (q, k))
    q[..., 0] = k[..., 0] = 1  # so that all scores have the same sign
    products = torch.einsum("bihd,bjgd->bijhg", q.float(), k.float())
    scale = torch.tensor(sign * largest / products.max().item()).item()
    check(case.but(scale=scale), (q, k, v))
    grown = 2.0 ** min(int(largest).bit_length() // 2 - 4, 15 if q.dtype == torch.float16 else 60)
    check(case.but(scale=scale / grown**2), (q * grown, k * grown, v))


@pytest.mark.quick
def test_huge_scores_from_normal_numbers(target):
    case = Case(*target, causal=True, values="huge")
    q, k, v = case.but(values="normal").inputs()
    check(case, (q * 1e4, k * 1e4, v))
    check(case.but(scale=100.0), (q * 1e4, k * 1e4, v))


@pytest.mark.quick
@pytest.mark.parametrize("keys", [3, 20000])
def test_largest_fp16_values_stay_finite(device, keys):
    case = Case(device, torch.float16, batch=1, queries=70, keys=keys, dim=32)
    q, k, v = case.inputs()
    v[..., 0], v[..., 1], v[..., 2:] = 65504, -65504, 50000 + 2000 * v[..., 2:].clamp(-4, 4)
    check(case, (q, k, v))


@pytest.mark.parametrize("kind", KINDS)
def test_fp32_output_keeps_more_bits(device, kind):
    case = Case(device, torch.bfloat16, out_dtype=torch.float32, **KINDS[kind])
    out, _ = check(case)
    with naming(case):
        assert (out != out.bfloat16()).sum() > 0.9 * (out != 0).sum()
