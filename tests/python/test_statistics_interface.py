"""Statistics beside autograd, the transforms, the compiler and NumPy, and wrong requests."""

import itertools

import numpy as np
import pytest
import torch
from torch import func

import cattn
import cattn.ops
from cattn.torch.operator import OPERATORS
from harness.caches import BATCHES, Served, Step
from harness.calls import watch
from harness.cases import Case
from harness.statistics import asking_for_all

ALL = asking_for_all([4, 0, 1])
OFFSETS = [0, 3, 9]


def inputs(device, dtype=torch.float32, **changes):
    return Case(device, dtype, 2, 9, 9, dim=16).but(**changes).inputs()


def dense(q, k, v):
    return cattn.attention(q, k, v, causal=True, return_lse=True, **ALL)


def packed(q, k, v):
    return cattn.packed_attention(q[0], k[0], v[0], OFFSETS, return_lse=True, **ALL)


def expect_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=2e-6)


def test_each_result_that_is_asked_for_comes_in_order(device):
    q, k, v = inputs(device)
    out, *rest = dense(q, k, v)
    options = {"return_lse": True} | ALL
    for chosen in itertools.product([False, True], repeat=4):
        off = {"return_lse": False, "return_row_max": False}
        asked = off | dict(itertools.compress(options.items(), chosen))
        wanted = (out, *itertools.compress(rest, chosen))
        expect_close(cattn.attention(q, k, v, causal=True, **asked), wanted if any(chosen) else out)


@pytest.mark.parametrize("attend", [dense, packed])
def test_they_come_from_the_pass_that_trains(one_target, attend, monkeypatch):
    learned = [x.requires_grad_() for x in inputs(*one_target)]
    with torch.no_grad():
        wanted = attend(*learned)
    calls = watch(monkeypatch, "forward", "forward_if_plain")
    out, lse, *statistics = attend(*learned)
    assert len(calls) == 1 and not any(x.requires_grad for x in statistics)
    expect_close(statistics, wanted[2:])
    if attend is dense:
        alone = cattn.attention(*learned, causal=True, return_lse=True)
    else:
        alone = cattn.packed_attention(*(x[0] for x in learned), OFFSETS, return_lse=True)
    found = (torch.autograd.grad(x.sum() + y.sum(), learned) for x, y in ((out, lse), alone))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("attend", [dense, packed])
@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, 0, 0)])
def test_vmap(device, attend, axes):
    first, second = inputs(device), inputs(device, seed=1)
    second = [x if axis is None else y for x, y, axis in zip(first, second, axes, strict=True)]
    each = zip(first, second, axes, strict=True)
    stacked = [x if axis is None else torch.stack([x, y]) for x, y, axis in each]
    wanted = tuple(map(torch.stack, zip(attend(*first), attend(*second), strict=True)))
    expect_close(func.vmap(attend, axes)(*stacked), wanted)


def test_vmap_folds_the_totals_of_a_packed_batch(device):
    def totals(*tensors):
        return cattn.packed_attention(*tensors, OFFSETS, return_key_totals=True)[1]

    tensors = inputs(device)
    expect_close(func.vmap(totals)(*tensors), torch.stack([*map(totals, *tensors)]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_gives_them_no_tangents(device):
    q, k, v = inputs(device)
    results, tangents = func.jvp(lambda q: dense(q, k, v), (q,), (q,))
    expect_close(results, dense(q, k, v))
    expect_close(tangents[:2], cattn.attention_jvp(q, k, v, tq=q, causal=True, return_lse=True)[2:])
    assert not any(x.any() for x in tangents[2:])


@pytest.mark.parametrize("attend", [dense, packed])
def test_compiled_training(device, attend, fresh_compiler):
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=True)
    learned = [x.requires_grad_() for x in inputs(device)]
    found, wanted = compiled(*learned), attend(*learned)
    expect_close(found, wanted)
    expect_close(*(torch.autograd.grad(x[0].square().sum(), learned) for x in (found, wanted)))


@pytest.mark.parametrize(
    "fields", [{}, {"page": None}, {"page": None, "cache_rows": True}], ids=str
)
@pytest.mark.parametrize("batch", ["prefill", "drafts"])
def test_the_operator_for_a_cache_knows_its_shapes(device, batch, fields):
    served = Served(Step(device, torch.float32, **BATCHES[batch], **fields))
    operator = OPERATORS["cache_attention.statistics"]
    problem = {name: x for name, x in served.arguments.items() if x is not None} | ALL
    results = torch.library.opcheck(
        operator.overload, operator.arguments(problem), test_utils="test_faketensor"
    )
    assert results == {"test_faketensor": "SUCCESS"}


@pytest.mark.parametrize("appends", [False, True])
def test_a_compiled_step(device, appends, fresh_compiler):
    q, k, v = inputs(device, keys=30)
    new = {"k": q[:, :, :2] * 2, "v": q[:, :, 2:] * 3} if appends else {}
    lengths = torch.tensor([30, 12], device=device)

    def step(k_cache, v_cache):
        return *cattn.cache_attention(q, k_cache, v_cache, lengths, **new, **ALL), k_cache

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    expect_close(compiled(k.clone(), v.clone()), step(k, v))


def test_numpy():
    tensors = inputs("cpu")
    for got, wanted in zip(dense(*(x.numpy() for x in tensors)), dense(*tensors), strict=True):
        assert type(got) is np.ndarray and np.array_equal(got, wanted)


def test_beside_an_output_of_the_callers(device):
    q, k, v = inputs(device)
    out = torch.empty_like(q)
    results = cattn.attention(q, k, v, causal=True, out=out, return_lse=True, **ALL)
    assert results[0] is out
    expect_close(results, dense(q, k, v))


@pytest.mark.parametrize(
    ("queries", "error", "message"),
    [
        ([9], ValueError, "return_weights has the index 9; q has only 9 queries"),
        ([0, -10], ValueError, "return_weights has the index -10"),
        ([2**70], ValueError, "return_weights has the index"),
        (True, TypeError, "return_weights must be a list .*, not bool"),
        (torch.tensor([1]), TypeError, "return_weights must be a list .*, not torch.Tensor"),
        ([1.0], TypeError, "an entry of return_weights is 1.0"),
    ],
)
def test_bad_queries_are_refused_before_anything_is_written(queries, error, message):
    q, k, v = inputs("cpu")
    out = torch.zeros_like(q)
    with pytest.raises(error, match=message):
        cattn.attention(q, k, v, out=out, return_weights=queries)
    assert not out.any()
