"""DTensors. Sequences and heads are independent, so each rank attends within its own shard."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from cattn._errors import check_modifiers, spell, type_name
from cattn._fields import KINDS, VECTORS, Problem, has_function
from cattn.torch.direct import refuse_outdated_summary

if TYPE_CHECKING or torch.__version__ >= "2.5":
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
else:
    from torch.distributed._tensor import DTensor, Partial, Replicate, Shard
if TYPE_CHECKING:
    from torch.distributed.tensor import Placement

_AXES_OF_MODIFIERS = {"mask": 4, "bias": 4, "slopes": 2, "per_head": 2}  # by kind


def _sharded_axes(q: DTensor, packed: bool) -> list[int | None]:
    """For each axis of the mesh, the axis of q that it splits."""
    axes: list[int | None] = []
    for placement in q.placements:
        axis = placement.dim % q.ndim if type(placement) is Shard else None
        if not (placement.is_replicate() or axis == q.ndim - 2 or (axis == 0 and not packed)):
            raise NotImplementedError(
                f"q has placements {q.placements}; each must replicate it, or shard its heads or "
                "a batch that is not packed"
            )
        axes.append(axis)
    return axes


def _placements(axes: list[int | None], moved: dict[int, int]) -> list["Placement"]:
    """Those of a tensor that has q's axis a at moved[a], and is replicated along the others."""
    return [Shard(moved[a]) if a is not None and a in moved else Replicate() for a in axes]


def _count_ranks(q: DTensor, axes: list[int | None], axis: int) -> int:
    """Among how many an axis of q is split."""
    return math.prod([q.device_mesh.size(i) for i, split in enumerate(axes) if split == axis])


def _local_keys(x: DTensor, q: DTensor, axes: list[int | None]) -> torch.Tensor:
    """This rank's part of k or v. Heads are repeated until they divide among ranks as q's do."""
    mesh, head = q.device_mesh, q.ndim - 2
    heads, kv_heads = q.shape[head], x.shape[head]
    ranks = _count_ranks(q, axes, head)
    if kv_heads != heads and kv_heads % ranks:
        counts = [n for n in range(kv_heads, heads, kv_heads) if n % ranks == 0 and heads % n == 0]
        fewest = counts[0] if counts else heads
        whole = x.redistribute(mesh, _placements(axes, {0: 0} if head == 2 else {}))
        shape = (*x.shape[:-1], fewest // kv_heads, x.shape[-1])
        x = whole.unsqueeze(-2).expand(shape).flatten(-3, -2)  # type: ignore[assignment]
    return x.redistribute(mesh, q.placements).to_local()


def _local_indices(values: torch.Tensor, q: DTensor, placements: list["Placement"]) -> torch.Tensor:
    """Offsets or lengths that are no DTensor are those of the whole batch."""
    mesh = q.device_mesh
    if not isinstance(values, DTensor):
        if all(placement.is_replicate() for placement in placements):
            return values
        whole = torch.as_tensor(values, device=q.device)
        values = DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)
    return values.redistribute(mesh, placements).to_local()


def _local_modifier(x: torch.Tensor, rank: int, q: DTensor, axes: list[int | None]) -> torch.Tensor:
    """This rank's part of a tensor that broadcasts to `rank` axes, of which [batch, heads] lead."""
    mesh, missing = q.device_mesh, rank - x.ndim
    places = ((0, -missing), (q.ndim - 2, 1 - missing))
    moved = {axis: place for axis, place in places if place >= 0 and x.shape[place] != 1}
    placements = _placements(axes, moved)
    if not isinstance(x, DTensor):
        if not x.requires_grad and all(placement.is_replicate() for placement in placements):
            return x
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
    # Where ranks share an entry but not the scores, each finds only a part of its gradient.
    of_gradient = [
        Partial() if axis is not None and axis not in moved else placement
        for axis, placement in zip(axes, placements, strict=True)
    ]
    return x.redistribute(mesh, placements).to_local(grad_placements=of_gradient)


def _local_problem(problem: Problem, axes: list[int | None], by_batch: dict[int, int]) -> Problem:
    q, local = problem["q"], dict(problem)
    for name, x in problem.items():
        if name in VECTORS:
            local[name] = _local_indices(x, q, _placements(axes, by_batch))
        elif KINDS[name] in _AXES_OF_MODIFIERS:
            local[name] = _local_modifier(x, _AXES_OF_MODIFIERS[KINDS[name]], q, axes)
            if local[name] is not x:
                local.pop(f"{name}_summary", None)
        elif name in ("k", "v"):
            local[name] = _local_keys(x, q, axes)
        elif name == "seed_array":
            local[name] = _local_indices(x, q, _placements(axes, {}))
    if "dropout" in problem:
        # Each shard counts its sequences and heads from 0, so with one offset all would drop alike.
        shard, offset = 0, problem.get("seed_offset", 0)
        for i, axis in enumerate(axes):
            if axis is not None:
                shard = shard * q.device_mesh.size(i) + q.device_mesh.get_local_rank(i)
        local["seed_offset"] = offset + shard * 2**40 if offset < 2**62 else offset - shard * 2**40
    return local | {"q": q.to_local(), "return_lse": True}


def _join(
    local: torch.Tensor,
    q: DTensor,
    axes: list[int | None],
    moved: dict[int, int],
    shape: tuple[int, ...],
) -> DTensor:
    mesh, placements = q.device_mesh, _placements(axes, moved)
    if all(q.shape[axis] % _count_ranks(q, axes, axis) == 0 for axis in (0, q.ndim - 2)):
        return DTensor.from_local(local, mesh, placements, run_check=False)
    # Uneven shards need the shape spelled out, which torch.compile takes only as constants.
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides
    )


def forward_on_shards(
    forward: Callable[[Problem], torch.Tensor | tuple[torch.Tensor, ...]], problem: Problem
) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v, packed = problem["q"], problem["k"], problem["v"], "q_offsets" in problem
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, DTensor):
            raise TypeError(f"{name} is a {type_name(x)}; it must be a DTensor, like q")
        if x.ndim != 4 - packed or x.device_mesh != q.device_mesh:
            raise ValueError(f"{name} must have {4 - packed} axes, and lie on q's device mesh")
    if has_function(problem):
        raise NotImplementedError(
            "q is a DTensor, and score_mod or mask_mod would see a shard's own batch and heads; "
            "pass the local shards"
        )
    axes, head = _sharded_axes(q, packed), q.ndim - 2
    *batch, queries, heads, _ = q.shape
    # Shards could fit each other on some ranks though the whole tensors do not.
    if k.shape[:-1] != v.shape[:-1] or k.shape[:-3] != q.shape[:-3] or heads % max(k.shape[-2], 1):
        raise ValueError(
            f"k and v have shapes {spell(k.shape)} and {spell(v.shape)}, which do not fit "
            f"{spell(q.shape)}"
        )
    by_batch = {} if packed else {0: 0}
    if not torch.compiler.is_dynamo_compiling():
        check_modifiers(problem)
        refuse_outdated_summary(problem)
    out, lse = forward(_local_problem(problem, axes, by_batch))
    return (
        _join(out, q, axes, {**by_batch, head: head}, (*batch, queries, heads, v.shape[-1])),
        _join(lse, q, axes, {**by_batch, head: head - 1}, (*batch, heads, queries)),
    )
