"""DTensors and FSDP2 on two ranks of CPUs. As a program, this file forks the ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import cattn
from every_modifier import explicitly, make
from harness.cases import Case, packing
from harness.ranks import World, expect_passed, fork_worlds, run_worlds
from harness.training import Block, expect_close, leaves, through_autograd

if torch.__version__ >= "2.6":
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
else:
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed._tensor import Partial, Replicate, Shard, distribute_tensor

BASE = Case("cpu", torch.float32, 4, 20, 30, dim=16, value_dim=8, causal=True, with_dlse=True)
LENGTHS = {"q_lengths": [20, 0, 7, 13], "k_lengths": [30, 5, 21, 1]}
# The case, and the axes along which q, and k and v, are sharded.
SHARDINGS = {
    "replicated": (BASE, None, None),
    "batch": (BASE.but(**LENGTHS), 0, 0),
    "uneven batch": (BASE.but(batch=3, k_lengths=[30, 5, 21]), 0, None),
    "heads": (BASE.but(**LENGTHS), 2, 2),
    "heads with whole keys": (BASE, 2, None),
    "one KV head": (BASE.but(kv_heads=1), 2, None),
    "a group on both ranks": (BASE.but(heads=6, kv_heads=3), 2, 2),
    "uneven heads": (BASE.but(heads=3, kv_heads=3), 2, 2),
    "uneven groups": (BASE.but(heads=9, kv_heads=3), 2, None),
    "packed heads": (BASE.but(**packing([5, 0, 12], tail=2)), 1, 1),
    "packed on one KV head": (BASE.but(kv_heads=1, **packing([5, 12])), 1, None),
    "compiled": (BASE.but(kv_heads=1), 2, None),
    "compiled for any length": (BASE, 2, 2),
}
IS_OLD = torch.__version__ < "2.6"
NEWER = ("compiled for any length", "dropout", "fsdp")  # checks that need what an old PyTorch lacks


def check_sharding(mesh, name):
    case, q_axis, kv_axis = SHARDINGS[name]
    placements = [
        [Replicate() if axis is None else Shard(axis)] for axis in (q_axis, kv_axis, kv_axis)
    ]
    attend = cattn.packed_attention if case.packed else cattn.attention
    options = case.options()
    if name == "batch":
        options["q_lengths"] = distribute_tensor(options["q_lengths"], mesh, placements[0])

    def attend_on_shards(q, k, v):
        return attend(q, k, v, return_lse=True, **options)

    if name.startswith("compiled"):
        torch.compiler.reset()
        attend_on_shards = torch.compile(attend_on_shards, backend="aot_eager", fullgraph=True)

    def strip(x):
        return x[0] if case.packed else x

    whole = case.inputs()
    inputs = leaves(
        distribute_tensor(strip(x), mesh, p) for x, p in zip(whole, placements, strict=True)
    )
    if name == "compiled for any length":
        attend_on_shards(*leaves(x[:, :7].contiguous() for x in inputs))
    results = attend_on_shards(*inputs)
    assert list(results[0].placements) == placements[0]
    results = [x.full_tensor() for x in results]
    expect_close(
        [x.nan_to_num(torch.nan, neginf=0) for x in results],
        [strip(x).nan_to_num(neginf=0) for x in case.run(*whole)],
    )
    gradients = torch.autograd.grad(results, inputs, list(map(strip, case.upstream())))
    expect_close([x.full_tensor() for x in gradients], map(strip, through_autograd(case, whole)))


def check_modifiers(mesh, axis):
    """Modifiers describe the whole batch, and each rank's part of their gradients is summed."""
    inputs, options = make(dtype=torch.float32)
    options["dropout"] = 0
    wanted = explicitly(inputs, options)
    placements = [Replicate() if axis is None else Shard(axis)]
    learned = leaves(
        [
            *(distribute_tensor(x, mesh, placements) for x in inputs),
            distribute_tensor(options["bias"], mesh, [Shard(0)]),
            options["sinks"],
        ]
    )
    options |= {"mask": cattn.summarize(options["mask"]), "bias": learned[3], "sinks": learned[4]}
    out = cattn.attention(*learned[:3], **options).full_tensor()
    *gradients, dsinks = torch.autograd.grad(out, learned, out.detach())
    expect_close([out.detach(), *(x.full_tensor() for x in gradients), dsinks], wanted)


def check_dropout(mesh):
    """Shards with equal inputs and equal generators drop different weights. Replicas agree."""
    x = torch.randn(1, 20, 1, 8).expand(2, -1, 2, -1).contiguous()

    def attend(q):
        return cattn.attention(q, q, q, dropout=0.5)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    for placement, run in [(Shard(0), attend), (Shard(2), compiled), (Replicate(), attend)]:
        local = run(distribute_tensor(x, mesh, [placement])).to_local()
        both = [torch.empty_like(local) for _ in range(2)]
        dist.all_gather(both, local)
        assert torch.equal(*both) == placement.is_replicate()


def check_refusals(mesh):
    q, k, v = (distribute_tensor(x, mesh, [Shard(0)]) for x in BASE.inputs())
    for placement in (Shard(1), Shard(3), Partial()):
        with pytest.raises(NotImplementedError, match="q has placements"):
            cattn.attention(type(q).from_local(q.to_local(), mesh, [placement]), q, q)
    with pytest.raises(TypeError, match=r"k is a torch\.Tensor; it must be a DTensor"):
        cattn.attention(q, k.to_local(), v)
    with pytest.raises(NotImplementedError, match="score_mod or mask_mod would see a shard's"):
        cattn.attention(q, k, v, mask_mod=lambda b, h, i, j: h > 0)
    with pytest.raises(TypeError, match="v is a DTensor"):
        cattn.attention(q.to_local(), k.to_local(), v)
    with pytest.raises(ValueError, match="k and v have shapes"):
        cattn.attention(q, k[:, :, :1], v)
    with pytest.raises(ValueError, match=r"bias has shape \[2, 1, 1, 1\].* \[4, 4, 20, 30\]"):
        cattn.attention(q, k, v, bias=torch.ones(2, 1, 1, 1))
    with pytest.raises(TypeError, match="bias is a DTensor"):
        cattn.attention(q.to_local(), k.to_local(), v.to_local(), bias=q)
    with pytest.raises(NotImplementedError, match="mask_or_bias is a DTensor"):
        cattn.summarize(q)
    with pytest.raises(NotImplementedError, match="q is a DTensor"):
        cattn.attention_backward(q, q, k, v, q, q)


def check_fsdp(mesh):
    """Compiled and checkpointed blocks take the steps that one process takes on all the data."""

    class Checkpointed(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False)

    alone = torch.nn.Sequential(Block(0), Block(1))
    sharded = torch.nn.Sequential(Checkpointed(Block(0)), Checkpointed(Block(1)))
    for layer in sharded:
        layer.forward = torch.compile(layer.forward, backend="aot_eager", fullgraph=True)
        fully_shard(layer, mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5) for model in (alone, sharded)]
    for _ in range(3):
        x = torch.randn(2, 3, 40, Block.WIDTH)
        alone(x.flatten(0, 1)).square().mean().backward()
        sharded(x[dist.get_rank()]).square().mean().backward()
        gradients = [p.grad.full_tensor() for p in sharded.parameters()]
        expect_close(gradients, [p.grad for p in alone.parameters()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


CHECKS = {name: functools.partial(check_sharding, name=name) for name in SHARDINGS}
CHECKS |= {f"modifiers along {a}": functools.partial(check_modifiers, axis=a) for a in (None, 0, 2)}
CHECKS |= {"dropout": check_dropout, "refusals": check_refusals, "fsdp": check_fsdp}


def run_check(name):
    if not (IS_OLD and name in NEWER):
        CHECKS[name](whole_mesh())


@functools.cache
def whole_mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2,))


WORLDS = {"two": World(2, {name: functools.partial(run_check, name) for name in CHECKS})}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return run_worlds(__file__, WORLDS, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CHECKS)
def test_two_ranks(name, logs):
    if IS_OLD and name in NEWER:
        pytest.skip("needs PyTorch 2.6")
    expect_passed(logs["two"], name)


if __name__ == "__main__":
    fork_worlds(WORLDS)
