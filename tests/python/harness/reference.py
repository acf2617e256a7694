"""The oracle's view of a whole case, with results in the layout of the case's tensors."""

import dataclasses

import torch

from oracle import Problem, problem
from oracle.passes import Backward, Forward
from oracle.tile import Tile


def tile_of(case, q, k, v, **more):
    fields = {
        x.name: getattr(case, x.name) for x in dataclasses.fields(Problem) if x.name in vars(case)
    }
    forms = {
        "block_mask": lambda x: (x, case.block),
        "alibi": lambda x: x[:, :, 0, 0],
        "sinks": lambda x: x[0, :, 0, 0],
    }
    fields |= {name: forms.get(name, lambda x: x)(x) for name, x in case.modifiers.items()}
    normal = case.values == "normal" and not case.dout_offset
    return Tile(Problem(q, k, v, **fields | more | {"seed": case.dropout_seed, "normal": normal}))


def kept_weights(rate, seed, shape, device):
    """Booleans [sequences, heads, queries, keys], for a `seed` of (seed, offset)."""
    q, k = (torch.zeros(shape[0], size, shape[1], 1, device=device) for size in shape[2:])
    return Tile(Problem(q, k, k, dropout=rate, seed=seed)).kept


class Reference:
    """`out` and `lse` in fp64."""

    def __init__(self, case, q, k, v):
        self.tile = tile_of(case, q, k, v)
        self.forward = Forward(self.tile)
        self.out = self.tile.queries.scatter(self.forward.out, 0)
        self.lse = self.tile.queries.scatter(self.forward.lse[..., 0], -torch.inf).mT


class GradientReference:
    """`gradients` in fp64, from the out and the LSE that the backward pass is given: dq, dk, dv,
    and then dbias and dsinks if the case wants them."""

    def __init__(self, case, q, k, v, out, lse, dout, dlse, whole_rows=True):
        self.case, self.tile = case, tile_of(case, q, k, v)
        dlse = torch.zeros_like(lse) if dlse is None else dlse
        per_query = (out, lse.mT[..., None], dout, dlse.mT[..., None])
        gathered = (self.tile.queries.gather(x, self.tile.heads) for x in per_query)
        self.backward = Backward(self.tile, *gathered, list(case.differentiated()), whole_rows)
        self.gradients = [self.scatter(*named) for named in self.backward.exact.items()]

    def scatter(self, name, x):
        """From the tile's layout to that of the gradient, with zeros for what no sequence uses."""
        if name == "dbias":
            queries, keys = self.case.modifiers["bias"].shape[2:]
            return torch.nn.functional.pad(x, (0, keys - x.shape[3], 0, queries - x.shape[2]))
        tokens = self.tile.queries if name == "dq" else self.tile.keys
        return x if name == "dsinks" else tokens.scatter(x, 0)

    def gather(self, name, x):
        if name in ("dbias", "dsinks"):
            return self.tile.select(x) if name == "dbias" else x
        return (self.tile.queries if name == "dq" else self.tile.keys).gather(x, slice(None))

    def seen(self):
        """For each gradient, which of its elements have a part in a visible pair."""
        tile = self.tile
        visible = ~tile.hidden.expand(-1, tile.problem.heads, -1, -1)
        used = tile.queries.used[:, None, :, None].expand(-1, tile.problem.heads, -1, -1)
        keys = visible.any(2).unflatten(1, (-1, tile.problem.group)).any(2)[..., None]
        found = [visible.any(3, keepdim=True), keys, keys, *self.backward.extra_sums(visible, used)]
        return [self.scatter(*named) != 0 for named in zip(self.backward.exact, found, strict=True)]


class Side(problem.Tokens):
    """The queries or the keys of every sequence of a case."""

    def __init__(self, tensor, offsets, lengths):
        side = problem.Side(tensor, offsets, lengths, None)
        super().__init__(side, torch.arange(len(side.lengths), device=tensor.device))

    def places_of(self, sequences):
        """The indices of the tokens that those sequences use."""
        kept = torch.isin(self.owners, torch.tensor(sequences, device=self.owners.device))
        return tuple(index[kept] for index in self.places)

    def poison(self, tensor, sequences, value):
        """A copy with `value` everywhere but in the tokens that those sequences use."""
        result, places = torch.full_like(tensor, value), self.places_of(sequences)
        result[places] = tensor[places]
        return result
