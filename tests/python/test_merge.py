"""Merging partial results by their LSEs, its gradients, and a shared prefix."""

import itertools

import pytest
import torch

import cattn
from harness.accuracy import check, expect_none, naming, relative_l2
from harness.caches import Served, Step, guarded_allocations
from harness.cases import Case
from harness.layouts import LAYOUTS, lay_out


def draw_parts(device, dtype, count, shape=(2, 19, 3, 64), offset=0):
    generator = torch.Generator().manual_seed(count)
    outs = torch.randn(count, *shape, generator=generator).to(device, dtype)
    lses = offset + 3 * torch.randn(count, *shape[:-1], generator=generator).mT.to(device)
    return [*outs], [*lses.contiguous()]


def merge_in_fp64(outs, lses):
    outs, lses = (torch.stack([x.double() for x in parts]) for parts in (outs, lses))
    weights = lses.softmax(0).nan_to_num().mT[..., None]
    return (weights * outs.where(lses.mT[..., None] > -torch.inf, 0)).sum(0), lses.logsumexp(0)


def check_merge(outs, lses, out_dtype=None):
    with guarded_allocations(outs[0].device.type):
        out, lse = cattn.merge(outs, lses, out_dtype=out_dtype)
    exact, exact_lse = merge_in_fp64(outs, lses)
    assert (out.shape, out.dtype) == (exact.shape, out_dtype or outs[0].dtype)
    assert (lse.shape, lse.dtype) == (exact_lse.shape, torch.float32)
    near = (lse - exact_lse).abs() <= 2e-6 * (1 + exact_lse.abs())
    expect_none(~near.where(exact_lse.isfinite(), lse == exact_lse), "wrong LSE", lse, exact_lse)
    expect_none(~out.isfinite(), "out is not finite", out, exact)
    if out.dtype == torch.float32:
        assert relative_l2(out, exact) < 2e-6
    else:
        rounding = torch.finfo(out.dtype).eps / 2
        assert (out - exact).abs().max() <= (rounding + 2e-6) * exact.abs().max()


@pytest.mark.parametrize("count", [1, 2, 3, 32, 33, 70])
def test_counts_of_parts(target, count):
    check_merge(*draw_parts(*target, count))


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1), (3, 2, 5, 7), (1, 9, 2, 200), (2, 3, 2, 512), (40, 3, 24), (70000, 1, 1, 2)],
    ids=str,
)
def test_shapes(one_target, shape):
    check_merge(*draw_parts(*one_target, 3, shape))


@pytest.mark.parametrize("shape", [(0, 4, 2, 8), (2, 0, 2, 8), (0, 2, 8)], ids=str)
def test_no_queries(device, shape):
    outs, lses = draw_parts(device, torch.float32, 2, shape)
    assert [x.shape for x in cattn.merge(outs, lses)] == [outs[0].shape, lses[0].shape]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(one_target, layout):
    parts = draw_parts(*one_target, 2)
    check_merge(*([lay_out(x, LAYOUTS[layout]) for x in xs] for xs in parts))


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_dtypes_may_all_differ(device, out_dtype):
    outs, lses = draw_parts(device, torch.float32, 3)
    check_merge([outs[0].half(), outs[1], outs[2].bfloat16()], lses, out_dtype)


@pytest.mark.parametrize("offset", [-1e4, 300, 1e30])
def test_large_lses(device, offset):
    check_merge(*draw_parts(device, torch.float32, 4, offset=offset))


@pytest.mark.parametrize("count", [3, 35])
def test_merging_into_the_first_part_or_into_other_arrays(one_target, count):
    outs, lses = draw_parts(*one_target, count)
    wanted = cattn.merge(outs, lses, out_dtype=torch.float16)
    out, lse = (x.new_full((*x.shape, 2), 7) for x in wanted)
    cattn.merge(outs, lses, into=(out[..., 0], lse[..., 0]))
    assert all(map(torch.equal, (out[..., 0], lse[..., 0]), wanted))
    assert (out[..., 1] == 7).all() and (lse[..., 1] == 7).all()

    wanted, version = cattn.merge(outs, lses), outs[0]._version
    out, lse = cattn.merge(outs, lses, into=(outs[0], lses[0]))
    assert out is outs[0] and lse is lses[0] and out._version > version
    assert all(map(torch.equal, (out, lse), wanted))


def test_merging_in_place_with_numpy_and_when_compiled(fresh_compiler):
    def in_place(outs, lses):
        cattn.merge(outs, lses, into=(outs[0], lses[0]))

    compiled = torch.compile(in_place, backend="aot_eager", fullgraph=True)
    for merge, convert in [(in_place, torch.Tensor.numpy), (compiled, lambda x: x)]:
        parts = [[x.clone() for x in xs] for xs in draw_parts("cpu", torch.float32, 2)]
        wanted = cattn.merge(*parts)
        merge(*([convert(x) for x in xs] for xs in parts))
        assert all(map(torch.equal, (xs[0] for xs in parts), wanted))


def test_what_cannot_be_merged_into():
    outs, lses = draw_parts("cpu", torch.float32, 2)
    for into, error, message in [
        (outs[0], TypeError, "into is a torch.Tensor"),
        ((outs[0], None), TypeError, r"into\[1\] is a NoneType"),
        ((outs[0], lses[0].mT), ValueError, r"into\[1\] has shape"),
        ((outs[0][:1], lses[0]), ValueError, "shape"),
        ((outs[0], lses[0].half()), ValueError, "lse"),
        ((outs[1], lses[0]), ValueError, "overlaps"),
        ((outs[0].clone().requires_grad_(), lses[0]), NotImplementedError, "requires a gradient"),
    ]:
        with pytest.raises(error, match=message):
            cattn.merge(outs, lses, into=into)
    with pytest.raises(TypeError, match="out_dtype and into"):
        cattn.merge(outs, lses, out_dtype=torch.float32, into=(outs[0], lses[0]))


def with_empty_rows(outs, lses):
    """Query 0 is empty in every part, and query i + 1 in part i."""
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        out[:, [0, i + 1]], lse[..., [0, i + 1]] = torch.nan, -torch.inf
    return outs, lses


def test_an_empty_row_has_no_effect(target):
    check_merge(*with_empty_rows(*draw_parts(*target, 3)))


@pytest.mark.parametrize("where", ["out", "lse"])
def test_nan_is_not_hidden(device, where):
    outs, lses = draw_parts(device, torch.float32, 3)
    (outs[1] if where == "out" else lses[1].mT)[1, 5, 2] = torch.nan
    out, _ = cattn.merge(outs, lses)
    assert out.isnan().all(-1).nonzero().tolist() == [[1, 5, 2]]
    assert out.isnan().sum() == out.shape[-1]


def gradients_of(merge, outs, lses, used=("out", "lse")):
    leaves = [x.clone().requires_grad_() for x in (*outs, *lses)]
    results = dict(
        zip(("out", "lse"), merge(leaves[: len(outs)], leaves[len(outs) :]), strict=True)
    )
    results = [results[name] for name in used]
    upstream = [torch.arange(x.numel()).view(x.shape).remainder(7).sub(3).to(x) for x in results]
    return torch.autograd.grad(results, leaves, upstream, materialize_grads=True)


@pytest.mark.parametrize("used", [("out", "lse"), ("out",), ("lse",)], ids="+".join)
@pytest.mark.parametrize(("count", "shape"), [(3, (2, 19, 3, 64)), (35, (9, 2, 16))], ids=str)
def test_gradients(one_target, count, shape, used):
    parts = draw_parts(*one_target, count, shape)
    exact = gradients_of(merge_in_fp64, *([x.double() for x in xs] for xs in parts), used)
    got = gradients_of(cattn.merge, *parts, used)
    for name, some in (("douts", slice(count)), ("dlses", slice(count, None))):
        ours, wanted = torch.stack(got[some]), torch.stack(exact[some])
        bound = max(1e-5, torch.finfo(ours.dtype).eps / 2)
        assert relative_l2(ours, wanted) <= bound, name


def test_empty_rows_get_no_gradient(device):
    outs, lses = with_empty_rows(*draw_parts(device, torch.float32, 3))
    gradients = gradients_of(cattn.merge, outs, lses)
    for i, (dout, dlse) in enumerate(zip(gradients[:3], gradients[3:], strict=True)):
        assert dout.isfinite().all() and dlse.isfinite().all()
        assert not dout[:, [0, i + 1]].any() and not dlse[..., [0, i + 1]].any()


CUTS = (0, 100, 101, 333)


def in_parts(case, q, k, v):
    first, options = case.keys - case.queries, {"out_dtype": torch.float32, "return_lse": True}
    parts = [
        cattn.attention(q, k[:, a:b], v[:, a:b], causal=True, query_position=first - a, **options)
        for a, b in itertools.pairwise(CUTS)
    ]
    return cattn.merge(*zip(*parts, strict=True), out_dtype=case.dtype)


def test_parts_of_the_keys_make_the_whole(target):
    case = Case(*target, queries=300, causal=True)
    inputs = case.inputs()
    check(case, inputs, in_parts(case, *inputs))


def test_so_do_their_gradients(device):
    case = Case(device, torch.float32, queries=300, causal=True, with_dlse=True)
    leaves = [x.requires_grad_() for x in case.inputs()]
    got, whole = (
        torch.autograd.grad(results, leaves, case.upstream())
        for results in (in_parts(case, *leaves), case.run(*leaves))
    )
    for name, ours, wanted in zip(("dq", "dk", "dv"), got, whole, strict=True):
        assert relative_l2(ours, wanted.double()) < 1e-5, name


def test_a_shared_prefix_is_read_once(target):
    """All the queries meet the prefix as one sequence, and then each its own keys."""
    prefix, own = 320, (1, 40, 17, 200, 64, 3)
    served = Served(Step(*target, (1,) * len(own), tuple(prefix + keys for keys in own)))
    for rows in (served.k, served.v):
        for sequence in rows.split(served.step.keys):
            sequence[:prefix] = rows[:prefix]
    given, options = served.arguments, {"out_dtype": torch.float32}
    with naming(served.step):
        out, lse = served.run(
            q=given["q"].transpose(0, 1),
            k_lengths=prefix,
            page_table=given["page_table"][:1],
            causal=False,
            **options,
        )
        rest = served.run(k_starts=[prefix] * len(own), **options)
        outs, lses = (out.transpose(0, 1), rest[0]), (lse.transpose(0, 2), rest[1])
        served.check(cattn.merge(outs, lses, out_dtype=served.step.dtype))


@pytest.mark.gpu
def test_a_graph_captures_it():
    outs, lses = draw_parts("cuda", torch.bfloat16, 3)
    cattn.merge(outs, lses)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = cattn.merge(outs, lses)
    lses[1] += 2
    graph.replay()
    assert all(map(torch.equal, results, cattn.merge(outs, lses)))
