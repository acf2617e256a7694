"""Attention with the whole matrix of scores, in torch, on any device. It shares nothing with cattn.

Every kind of batch is first gathered into one padded batch, so nothing loops over sequences.
"""

import torch

from harness.dropout import kept_weights


class Side:
    """Where the queries or the keys of each sequence lie in their tensor."""

    def __init__(self, tensor, offsets, lengths):
        batch, tokens = tensor.shape[:2]
        if offsets is None:
            rows, starts, sizes = list(range(batch)), [0] * batch, [tokens] * batch
        else:
            starts = offsets[:-1]
            rows = [0] * len(starts)
            sizes = [end - start for start, end in zip(starts, offsets[1:], strict=True)]
        sizes = sizes if lengths is None else lengths
        table = torch.tensor([rows, starts, sizes], dtype=torch.long, device=tensor.device)
        rows, starts, self.lengths = table[:, :, None]  # each [sequences, 1]
        self.index = torch.arange(max([1, *sizes]), device=tensor.device)
        self.used = self.index < self.lengths  # [sequences, longest]
        self.padded = self.used.nonzero(as_tuple=True)
        self.places = (rows.expand_as(self.used)[self.padded], (starts + self.index)[self.padded])
        self.shape = (batch, tokens)

    def gather(self, tensor, heads):
        """To [sequences, heads, longest, dim], with zeros for padding."""
        result = tensor.new_zeros(*self.used.shape, *tensor.shape[2:])
        result[self.padded] = tensor[self.places]
        return result.transpose(1, 2).repeat_interleave(heads // tensor.shape[2], dim=1)

    def scatter(self, padded, unused):
        """From [sequences, heads, longest, ...] to [batch, tokens, heads, ...]."""
        padded = padded.transpose(1, 2)
        result = padded.new_full((*self.shape, *padded.shape[2:]), unused)
        result[self.places] = padded[self.padded]
        return result

    def places_of(self, sequences):
        """The indices of the tokens that those sequences use."""
        kept = torch.isin(self.padded[0], torch.tensor(sequences, device=self.index.device))
        return tuple(index[kept] for index in self.places)

    def poison(self, tensor, sequences, value):
        """A copy with `value` everywhere but in the tokens that those sequences use."""
        result, places = torch.full_like(tensor, value), self.places_of(sequences)
        result[places] = tensor[places]
        return result


def positions(case, queries, keys):
    """Of each query among the keys: [sequences, 1, longest queries, 1]."""
    first = keys.lengths - queries.lengths
    if case.query_position is not None:
        first = torch.full_like(first, case.query_position)
    return (queries.index + first)[:, None, :, None]


def visibility(case, queries, keys):
    """By position alone: [sequences, 1, longest queries, longest keys]."""
    p, j = positions(case, queries, keys), keys.index
    visible = queries.used[:, None, :, None] & keys.used[:, None, None, :]
    left, right = case.window or (None, None)
    if case.causal:
        visible &= j <= p
    if left is not None:
        visible &= p - j <= left
    if right is not None:
        visible &= j - p <= right
    if case.chunk is not None:
        visible &= j // case.chunk == p // case.chunk
    return visible


def rounding_to(dtype):
    """Like PyTorch's, each step of plain attention sums in fp32 and then rounds."""
    return lambda x: x.to(dtype).float()


def unrounded(x):
    return x


class Gathered:
    """A case's inputs as one padded batch, with as many KV heads as query heads."""

    def __init__(self, case, q, k, v):
        self.case, self.heads, self.kv_heads = case, q.shape[2], k.shape[2]
        self.queries = Side(q, case.q_offsets, case.q_lengths)
        self.keys = Side(k, case.k_offsets, case.k_lengths)
        self.scale = q.shape[-1] ** -0.5 if case.scale is None else case.scale
        sides = (self.queries, self.keys, self.keys)
        self.inputs = [side.gather(x, self.heads) for side, x in zip(sides, (q, k, v), strict=True)]

        given = case.modifiers
        self.alibi, self.sinks = given.get("alibi"), given.get("sinks")
        self.bias = self.over_scores(given["bias"]) if "bias" in given else None
        self.hidden = ~visibility(case, self.queries, self.keys)
        if "bias" in given:
            self.hidden = self.hidden | (self.bias == -torch.inf)
        for name, block in [("mask", (1, 1)), ("block_mask", case.block)]:
            if name in given:
                self.hidden = self.hidden | (
                    self.over_scores(given[name].view(torch.int8), block) == 0
                )
        if case.dropout:
            shape = (len(self.hidden), self.heads, *self.hidden.shape[2:])
            self.kept = kept_weights(case.dropout, case.dropout_seed, shape, q.device)

    def over_scores(self, tensor, block=(1, 1)):
        """With one element for each query and key of the padded batch, or broadcast."""
        for axis, side, size in zip((2, 3), (self.queries, self.keys), block, strict=True):
            if tensor.shape[axis] == 0:  # the padded batch has one token even then
                tensor = tensor.sum(axis, keepdim=True)
            elif tensor.shape[axis] > 1:
                tensor = tensor.index_select(axis, side.index // size)
        return tensor

    def capped(self, q, k, rounded=unrounded):
        """The scores before ALiBi and the bias, and their derivative by scale * q.k."""
        scores, cap = rounded(rounded(q @ k.mT).mul_(self.scale)), self.case.softcap
        if cap is None:
            return scores, None
        share = (scores.double() / cap).tanh_()
        return rounded((share * cap).to(q.dtype)), rounded((1 - share * share).to(q.dtype))

    def scores(self, capped):
        """Plain attention too adds in fp32, for 16 bits would lose a score beside a large bias."""
        if self.alibi is not None:
            distance = (positions(self.case, self.queries, self.keys) - self.keys.index).abs()
            capped -= self.alibi.to(capped.dtype) * distance
        if self.bias is not None:
            capped += self.bias
        return capped.masked_fill_(self.hidden, -torch.inf)

    def with_sinks(self, scores):
        """The sinks are a last column."""
        if self.sinks is None:
            return scores
        return torch.cat([scores, self.sinks.to(scores.dtype).expand(*scores.shape[:3], 1)], -1)

    def split(self, weights):
        """Those of the keys, and those of the sinks."""
        keys = self.hidden.shape[-1]
        return weights[..., :keys].masked_fill_(self.hidden, 0), weights[..., keys:].nan_to_num()

    def weights(self, scores):
        return self.split(self.with_sinks(scores).softmax(-1))

    def drop(self, x, rounded=unrounded):
        rate = self.case.dropout
        return rounded((x * self.kept).mul_(1 / (1 - rate) if rate < 1 else 0)) if rate else x

    def seeing_queries(self):
        """[batch, queries, heads or 1, 1]"""
        return self.queries.scatter(~self.hidden.all(-1, keepdim=True), False)


class Reference(Gathered):
    """`out` and `lse` in fp64, and `magnitude`, each row's largest |scale| * sum(|q| |k|)."""

    def __init__(self, case, q, k, v):
        super().__init__(case, q, k, v)
        q, k, v = (x.double() for x in self.inputs)
        scores = self.scores(self.capped(q, k)[0])
        self.out = self.queries.scatter(self.drop(self.weights(scores)[0]) @ v, 0)
        self.lse = self.queries.scatter(self.with_sinks(scores).logsumexp(-1), -torch.inf).mT
        magnitude = (q.abs() @ k.abs().mT).masked_fill_(self.hidden, 0).amax(-1) * abs(self.scale)
        self.magnitude = self.queries.scatter(magnitude, 0).mT

    def plain(self, dtype):
        """Matmul, softmax, matmul in `dtype`."""
        rounded = rounding_to(dtype)
        q, k, v = (x.float() for x in self.inputs)
        weights, _ = self.weights(self.scores(self.capped(q, k, rounded)[0]))
        return self.queries.scatter(rounded(self.drop(rounded(weights), rounded) @ v), 0)


class GradientReference(Gathered):
    """`gradients` in fp64, from the out and the LSE that the backward pass is given. `names` says
    what they are: dq, dk, dv, and then dbias and dsinks if the case wants them.

    `cancellation` is what each may lose in subtracting dout . out from dout . v in fp32.
    """

    def __init__(self, case, q, k, v, out, lse, dout, dlse):
        super().__init__(case, q, k, v)
        self.names = ["dq", "dk", "dv", *case.differentiated()]
        dlse = torch.zeros_like(lse) if dlse is None else dlse
        per_query = (out, lse.mT[..., None], dout, dlse.mT[..., None])
        out, self.lse, self.dout, self.dlse = (
            self.queries.gather(x, self.heads) for x in per_query
        )
        q, k, v, dout = (x.double() for x in (*self.inputs, self.dout))
        self.delta = (dout * out.double()).sum(-1, keepdim=True)

        capped, slope = self.capped(q, k)
        weights, of_sinks = self.weights_from_lse(self.scores(capped))
        dscores = self.drop(dout @ v.mT).add_(self.dlse - self.delta).mul_(weights)
        more = self.of_modifiers(dscores, of_sinks * (self.dlse - self.delta))
        ddots = (dscores if slope is None else dscores * slope) * self.scale
        self.gradients = [*self.products(self.drop(weights), ddots, q, k, dout), *more]

        sizes = self.drop(dout.abs() @ v.abs().mT).mul_(weights)
        losses = [
            abs(self.scale) * x for x in (sizes @ k.abs(), self.sum_groups(sizes.mT @ q.abs()))
        ]
        more = self.of_modifiers(sizes, of_sinks * (dout * out).abs().sum(-1, keepdim=True))
        losses += [torch.zeros(1), *more]
        self.cancellation = [2**-22 * x.max().item() if x.numel() else 0 for x in losses]

    def weights_from_lse(self, scores):
        weights, of_sinks = self.split(self.with_sinks(scores).sub_(self.lse).exp_())
        return weights, of_sinks * self.queries.used[:, None, :, None]

    def sum_groups(self, per_head):
        return per_head.unflatten(1, (self.kv_heads, self.heads // self.kv_heads)).sum(2)

    def products(self, weights, ddots, q, k, dout):
        dk, dv = (
            self.keys.scatter(self.sum_groups(x), 0) for x in (ddots.mT @ q, weights.mT @ dout)
        )
        return self.queries.scatter(ddots @ k, 0), dk, dv

    def sum_like_bias(self, per_pair):
        shape = self.case.modifiers["bias"].shape
        for axis in range(4):
            if shape[axis] == 1:
                per_pair = per_pair.sum(axis, keepdim=True)
        result = per_pair.new_zeros(shape)
        common = (..., *map(slice, map(min, result.shape[2:], per_pair.shape[2:])))
        result[common] = per_pair[common]
        return result

    def of_modifiers(self, per_pair, per_row):
        """Sums in the shapes of dbias and dsinks, as far as those are wanted."""
        return [
            self.sum_like_bias(per_pair) if name == "dbias" else per_row.sum((0, 2, 3))
            for name in self.names[3:]
        ]

    def seen(self):
        """For each gradient, which of its elements have a part in a visible pair."""
        visible = ~self.hidden.expand(-1, self.heads, -1, -1)
        keys = self.keys.scatter(self.sum_groups(visible.any(-2)[..., None]) > 0, False)
        used = self.queries.used[:, None, :, None].expand(-1, self.heads, -1, -1)
        more = [x != 0 for x in self.of_modifiers(visible, used)]
        return self.seeing_queries(), keys, keys, *more

    def plain(self, dtype, whole_rows=True):
        """What autograd makes of matmul, softmax, matmul in `dtype`. For part of a longer row, the
        softmax and its derivative take their sums over the row from the given LSE and out."""
        rounded = rounding_to(dtype)
        q, k, v, dout = (x.float() for x in (*self.inputs, self.dout))
        capped, slope = self.capped(q, k, rounded)
        softmax = self.weights if whole_rows else self.weights_from_lse
        weights, of_sinks = map(rounded, softmax(self.scores(capped)))
        dweights = self.drop(rounded(dout @ v.mT), rounded)
        delta = (weights * dweights).sum(-1, keepdim=True) if whole_rows else self.delta.float()
        dscores = rounded(weights * (dweights - delta + self.dlse))
        ddots = rounded((dscores if slope is None else rounded(dscores * slope)) * self.scale)
        gradients = self.products(self.drop(weights, rounded), ddots, q, k, dout)
        more = self.of_modifiers(dscores, rounded(of_sinks * (self.dlse - delta)))
        sources = self.case.differentiated().values()
        return [
            *map(rounded, gradients),
            *(x.to(y.dtype) for x, y in zip(more, sources, strict=True)),
        ]
