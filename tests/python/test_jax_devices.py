"""JAX's calls on each device, judged by the oracle. Each test compiles one program."""

import numpy as np
import pytest
import torch

import cattn
from harness.accuracy import bits, check, expect_same_bits
from harness.caches import BATCHES, FP8, Served, Step
from harness.cases import KINDS, Case
from harness.in_jax import arrays_and_rest, jax, to_jax, to_torch
from harness.modifiers import Pattern
from harness.passes import check_true_gradients, train

# XLA decides by itself whether to put a program into a CUDA graph.
NO_GRAPH = {"xla_gpu_enable_command_buffer": ""}
IN_A_GRAPH = {"xla_gpu_graph_min_graph_size": 1}

MODIFIED = {
    "mask": Pattern("tiles", "bqk"),
    "bias": Pattern(axes="hqk"),
    "block_mask": Pattern("random"),
    "alibi": Pattern(axes="h"),
    "sinks": Pattern(axes="h"),
    "softcap": 20.0,
    "dropout": 0.25,
    "with_dlse": True,
}


def both_passes(case):
    """A function from the case's arrays to out, lse and all gradients, and those as tensors."""
    options = case.options()
    tensors = {
        name: x for name, x in options.items() if isinstance(x, (torch.Tensor, cattn.BlockMask))
    }
    rest = {name: x for name, x in options.items() if name not in tensors}
    attend = cattn.packed_attention if case.packed else cattn.attention
    first = 0 if case.packed else ...

    def run(inputs, arrays, dout, dlse):
        def forward(inputs, learned):
            q, k, v = (x[first] for x in inputs)
            results = attend(q, k, v, return_lse=True, **arrays | learned, **rest)
            return [x[None] if case.packed else x for x in results[: 1 + case.with_dlse]], results

        learned = {name[1:]: arrays[name[1:]] for name in case.differentiated()}
        _, backward, results = jax.vjp(forward, inputs, learned, has_aux=True)
        dqkv, further = backward([dout, dlse][: 1 + case.with_dlse])
        return [x[None] if case.packed else x for x in results], [*dqkv, *further.values()]

    return run, (case.inputs(), tensors, *case.upstream())


def judge(case, tensors, found):
    inputs, _, *upstream = tensors
    results, gradients = to_torch(found, case.device)
    check(case, inputs, results)
    check_true_gradients(case, gradients, inputs, upstream)


@pytest.mark.parametrize(
    ("fields", "graph"),
    [(MODIFIED, NO_GRAPH), (KINDS["packed"], NO_GRAPH), (KINDS["causal"], IN_A_GRAPH)],
    ids=["modified", "packed", "in a graph"],
)
def test_both_passes(device, fields, graph):
    """The later runs find other numbers in other buffers."""
    case = Case(device, torch.bfloat16, **fields)
    run, tensors = both_passes(case)
    compiled, kept = jax.jit(run, compiler_options=graph), []
    for seed in range(3 if graph is IN_A_GRAPH else 1):
        tensors = (case.but(seed=seed).inputs(), *tensors[1:])
        kept.append(to_jax(tensors, device))
        judge(case, tensors, compiled(*kept[-1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_backward_pass_gets_the_remainders(device, dtype):
    """The LSE's shows in rows whose every key has a large bias, and the output's in the bits."""
    bias = torch.zeros(1, 1, 70, 24, device=device)
    bias[:, :, ::3] = -1e9
    case = Case(device, dtype, queries=70, keys=24, bias=bias, deterministic=True)
    run, tensors = both_passes(case)
    _, gradients = to_torch(
        jax.jit(run, compiler_options=NO_GRAPH)(*to_jax(tensors, device)), device
    )
    expect_same_bits(gradients, train(case))


def test_a_vmap_that_repeats_the_call(device):
    """The examples share a whole mask for each sequence, whose rows have an odd size."""
    case = Case(device, torch.bfloat16, mask=Pattern("random", "bqk"))
    run, (_, *rest) = both_passes(case)
    examples = [case.but(seed=seed).inputs() for seed in range(2)]
    stacked = [torch.stack(each) for each in zip(*examples, strict=True)]
    mapped = jax.jit(jax.vmap(run, (0, None, None, None)), compiler_options=NO_GRAPH)
    found = jax.device_get(mapped(*to_jax((stacked, *rest), device)))
    for i, inputs in enumerate(examples):
        judge(case, (inputs, *rest), jax.tree.map(lambda x: x[i], found))  # noqa: B023


def test_a_step_writes_a_donated_cache_in_place(device):
    """With rotary embedding and an FP8 cache that finds its scales, it gives PyTorch's bits."""
    served = Served(Step(device, torch.bfloat16, **BATCHES["drafts"], cache_dtype=FP8, scales=1))
    q = served.arguments["q"]
    angles = 6 * served.uniform(600, 16)
    new = {name: served.uniform(len(q), 2, 64).bfloat16() for name in "kv"}
    new["rotary"] = cattn.Rotary(angles.cos(), angles.sin())
    tensors = served.arguments | served.quantized_caches() | new
    arrays, rest = arrays_and_rest(to_jax(tensors, device))
    # On a CPU they may lie in NumPy's memory, which cannot be donated.
    caches = jax.device_put([arrays.pop(name) for name in ("k_cache", "v_cache")], may_alias=False)
    addresses = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(caches)]

    def step(caches, arrays):
        out, *caches = cattn.cache_attention(k_cache=caches[0], v_cache=caches[1], **arrays, **rest)
        return out, caches

    found = jax.jit(step, donate_argnums=0, compiler_options=NO_GRAPH)(caches, arrays)
    wanted = cattn.cache_attention(**tensors), [tensors["k_cache"], tensors["v_cache"]]
    assert wanted[0].isfinite().all()
    for got, x in zip(*map(jax.tree.leaves, (to_torch(found, device), wanted)), strict=True):
        assert torch.equal(bits(got), bits(x))
    assert [x.unsafe_buffer_pointer() for x in jax.tree.leaves(found[1])] == addresses


def test_quantizing_and_appending_give_pytorchs_bits(device):
    case = Case(device, torch.bfloat16, queries=130, keys=130)

    def run(q, k, v, k_cache, v_cache, lengths):
        quantized = cattn.quantize(q, k, v, rotate=True)
        caches = cattn.append(k_cache, v_cache, k, v, lengths) or (k_cache, v_cache)
        return cattn.attention(*quantized, causal=True), *caches

    tensors = case.inputs()
    tensors += [tensors[0].new_zeros(2, 200, 2, 64) for _ in "kv"]
    tensors += [torch.tensor([130, 177], dtype=torch.int32, device=device)]
    found = jax.jit(run, compiler_options=NO_GRAPH)(*to_jax(tensors, device))
    for got, wanted in zip(to_torch(found, device), run(*tensors), strict=True):
        assert np.isfinite(float(wanted.sum())) and torch.equal(got, wanted)
