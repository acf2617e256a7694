"""vmap, checkpoint and shard_map give what the plain calls do."""

import functools

import numpy as np
import pytest

import cattn
from harness.in_jax import (
    calls_in,
    expect_close,
    jax,
    jnp,
    normal,
    on_the_cpu,  # noqa: F401
    qkv,
)

P = jax.sharding.PartitionSpec
SIZE = 3


def with_gradients(attend=cattn.attention, **options):
    """A function of a dict of arrays."""

    def loss(learned, rest):
        out, lse = attend(**learned, **rest, **options, return_lse=True)
        return (out * out).sum() + jnp.where(lse > -np.inf, lse, 0).sum(), (out, lse)

    def run(arrays):
        learned = {x: arrays[x] for x in ("q", "k", "v", "bias", "sinks") if x in arrays}
        rest = {name: x for name, x in arrays.items() if name not in learned}
        return jax.grad(loss, has_aux=True)(learned, rest)

    return run


def draw(shapes, seed):
    """A shape stands for random numbers, and a list for those values in turn."""

    def one(name, x):
        if isinstance(x, list):
            return np.array(x[seed % len(x)], np.int32)
        numbers = np.asarray(normal(*x, seed=seed * 1000 + sum(name.encode())))
        return numbers > -0.5 if "mask" in name else np.abs(numbers) if name == "alibi" else numbers

    return {name: one(name, x) for name, x in shapes.items()}


def check_vmap(function, shapes, shared, is_folded):
    """The mapped axis is the last, which no rule can take for the batch."""
    fixed = draw({name: shapes[name] for name in shared.split()}, 0)
    examples = [draw(shapes, seed) | fixed for seed in range(SIZE)]
    stacked = jax.tree.map(lambda *xs: np.stack(xs, -1), *examples) | fixed
    mapped = jax.jit(
        jax.vmap(function, ({name: None if name in fixed else -1 for name in shapes},))
    )
    calls = calls_in(mapped, stacked)
    assert [not call.repeats for call in calls] == is_folded
    wanted = jax.tree.map(lambda *xs: np.stack(xs), *map(jax.jit(function), examples))
    expect_close(mapped(stacked), wanted)


def dense(batch, **more):
    return {"q": (batch, 40, 4, 8), "k": (batch, 33, 2, 8), "v": (batch, 33, 2, 8)} | more


PACKED = {"q": (40, 4, 8), "k": (33, 2, 8), "v": (33, 2, 8)}
PACKED |= {"q_offsets": [[0, 7, 40], [3, 3, 29]], "k_offsets": [[2, 20, 30], [0, 9, 33]]}
BOTH, FORWARD_ONLY, NEITHER = [True, True], [True, False], [False, False]


@pytest.mark.parametrize(
    ("shapes", "shared", "is_folded"),
    [
        (dense(2, mask=(4, 40, 33), k_lengths=[[9, 33]], alibi=(4,)), "mask k_lengths", BOTH),
        (dense(1, mask=(40, 33), bias=(4, 40, 33)), "k v bias", BOTH),
        (dense(2, mask=(2, 1, 1, 33), bias=(2, 1, 40, 33)), "q k mask", BOTH),
        (dense(2, bias=(40, 33), sinks=(4,)), "bias sinks", FORWARD_ONLY),
        (dense(2, mask=(40, 33), bias=(2, 1, 40, 33)), "bias k", NEITHER),
    ],
)
def test_vmap(shapes, shared, is_folded):
    check_vmap(with_gradients(), shapes, shared, is_folded)


@pytest.mark.parametrize(
    ("more", "shared"),
    [
        ({"mask": (33, 24)}, "mask"),
        ({"q_lengths": [[5, 20]], "bias": (2, 1, 33, 24)}, "q_offsets v"),
    ],
)
def test_vmap_of_packed_batches(more, shared):
    check_vmap(with_gradients(cattn.packed_attention), PACKED | more, shared, BOTH)


def test_offsets_out_of_range_reach_no_other_example():
    q, k, v = qkv(2, queries=33)
    offsets = jnp.array([[0, 9, 35], [4, 9, 33]])
    with pytest.raises(jax.errors.JaxRuntimeError, match="is -1"):
        jax.vmap(cattn.packed_attention)(q, k, v, offsets).block_until_ready()


def test_each_example_drops_what_it_would_alone():
    check_vmap(with_gradients(dropout=0.3), dense(1, seed=[[1, 0], [2, 0], [3, 0]]), "", NEITHER)


STEP = {"q": (2, 1, 4, 8), "k_cache": (2, 16, 2, 8), "v_cache": (2, 16, 2, 8)}
STEP |= {"k_lengths": [[3, 16], [9, 1]]}
NEW = {"k": (2, 1, 2, 8), "v": (2, 1, 2, 8)}


@pytest.mark.parametrize(
    ("more", "shared", "is_folded"),
    [
        (NEW, "v_cache k", True),
        ({"page_table": [[[0], [1]], [[1], [1]]]}, "k_cache v_cache", True),
        (NEW | {"cache_rows": [[0, 1], [1, 0]]}, "", False),
    ],
)
def test_vmap_of_caches(more, shared, is_folded):
    check_vmap(lambda arrays: cattn.cache_attention(**arrays), STEP | more, shared, [is_folded])


def test_vmap_of_fp8():
    def run(arrays):
        return cattn.attention(*cattn.quantize(**arrays, block=16))

    check_vmap(run, dense(1), "k", [True] * 4)
    check_vmap(lambda x: cattn.quantize(**x, block=16), {"q": (40, 4, 8)}, "", [True])


@pytest.mark.parametrize(("more", "is_folded"), [({}, BOTH), ({"sinks": (2, 4)}, NEITHER)])
def test_vmap_of_vmap(more, is_folded):
    shapes = {name: (2, *shape) for name, shape in dense(1).items()} | more | {"k": (1, 33, 2, 8)}
    inner = jax.vmap(with_gradients(), ({name: None if name == "k" else 0 for name in shapes},))
    check_vmap(inner, shapes, "v k", is_folded)


def test_vmap_never_expands_a_mask():
    shapes = [(8, 2, 2048, 1, 8)] * 3, (2, 1, 2048, 2048)
    inputs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes[0]]
    mapped = jax.vmap(lambda mask, *inputs: cattn.attention(*inputs, mask=mask), (None, 0, 0, 0))
    compiled = jax.jit(mapped).lower(jax.ShapeDtypeStruct(shapes[1], bool), *inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 2048


def test_a_jacobian():
    q, k, v = qkv(1, queries=2, keys=5)
    found, wanted = (
        jax.jit(jax.jacrev(attend, (0, 1, 2)))(q, k, v)
        for attend in (cattn.attention, jax.nn.dot_product_attention)
    )
    expect_close(found, wanted)


def test_a_checkpoint_runs_the_forward_again_unless_its_results_are_saved():
    inputs, key = qkv(2), jax.random.key(0)

    def loss(q, k, v):
        return (cattn.attention(2 * q, k, v, dropout=0.2, seed=key) ** 2).sum()

    wanted = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*inputs)
    for policy, calls in [(None, 3), (jax.checkpoint_policies.save_only_these_names("cattn"), 2)]:
        run = jax.jit(jax.value_and_grad(jax.checkpoint(loss, policy=policy), (0, 1, 2)))
        assert len(calls_in(run, *inputs)) == calls
        expect_close(run(*inputs), wanted)


SPECS = dict.fromkeys("qkv", P("batch", None, "heads")) | {"bias": P(), "sinks": P("heads")}


def on_mesh(axis_type):
    devices = np.reshape(jax.devices("cpu"), (2, 2))
    mesh = jax.sharding.Mesh(devices, ("batch", "heads"), axis_types=(axis_type,) * 2)
    arrays = draw(dense(2, bias=(40, 33), sinks=(4,)), 0)
    shardings = {name: jax.NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    return mesh, jax.device_put(arrays, shardings), jax.jit(with_gradients(causal=True))(arrays)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_gradients_of_what_shards_share(check_vma):
    mesh, arrays, wanted = on_mesh(jax.sharding.AxisType.Explicit)

    def attend(return_lse, **arrays):
        return jax.shard_map(
            lambda arrays: cattn.attention(**arrays, causal=True, return_lse=return_lse),
            in_specs=(SPECS,),
            out_specs=(SPECS["q"], P("batch", "heads")),
            check_vma=check_vma,
        )(arrays)

    with jax.set_mesh(mesh):
        expect_close(jax.jit(with_gradients(attend))(arrays), wanted)
        with pytest.raises(NotImplementedError, match=r"is sharded as .* jax\.shard_map"):
            jax.eval_shape(functools.partial(cattn.attention, causal=True), **arrays)


def test_arrays_that_xla_shards_by_itself():
    _, arrays, wanted = on_mesh(jax.sharding.AxisType.Auto)
    expect_close(jax.jit(with_gradients(causal=True))(arrays), wanted)
