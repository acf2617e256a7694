"""Attention with the whole matrix of scores, in torch, on any device. It shares nothing with cattn.

Every kind of batch is first gathered into one padded batch, so nothing loops over sequences.
"""

import torch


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


def visibility(case, queries, keys):
    """[sequences, 1, longest queries, longest keys]"""
    first = keys.lengths - queries.lengths if case.query_position is None else case.query_position
    p, j = (queries.index + first)[..., None], keys.index
    visible = queries.used[:, :, None] & keys.used[:, None, :]
    left, right = case.window or (None, None)
    if case.causal:
        visible &= j <= p
    if left is not None:
        visible &= p - j <= left
    if right is not None:
        visible &= j - p <= right
    if case.chunk is not None:
        visible &= j // case.chunk == p // case.chunk
    return visible[:, None]


def rounding_to(dtype):
    """Like PyTorch's, each step of plain attention sums in fp32 and then rounds."""
    return lambda x: x.to(dtype).float()


class Gathered:
    """A case's inputs as one padded batch, with as many KV heads as query heads."""

    def __init__(self, case, q, k, v):
        self.heads, self.kv_heads = q.shape[2], k.shape[2]
        self.queries = Side(q, case.q_offsets, case.q_lengths)
        self.keys = Side(k, case.k_offsets, case.k_lengths)
        self.hidden = ~visibility(case, self.queries, self.keys)
        self.scale = q.shape[-1] ** -0.5 if case.scale is None else case.scale
        sides = (self.queries, self.keys, self.keys)
        self.inputs = [side.gather(x, self.heads) for side, x in zip(sides, (q, k, v), strict=True)]

    def mask(self, scores):
        return scores.masked_fill_(self.hidden, -torch.inf)

    def weights(self, scores):
        return scores.softmax(-1).masked_fill_(self.hidden, 0)

    def plain_scores(self, rounded):
        q, k, _ = self.inputs
        return self.mask(rounded(rounded(q.float() @ k.float().mT) * self.scale))


class Reference(Gathered):
    """`out` and `lse` in fp64, and `magnitude`, each row's largest |scale| * sum(|q| |k|)."""

    def __init__(self, case, q, k, v):
        super().__init__(case, q, k, v)
        q, k, v = (x.double() for x in self.inputs)
        scores = self.mask((q @ k.mT).mul_(self.scale))
        self.out = self.queries.scatter(self.weights(scores) @ v, 0)
        self.lse = self.queries.scatter(scores.logsumexp(-1), -torch.inf).mT
        magnitude = (q.abs() @ k.abs().mT).masked_fill_(self.hidden, 0).amax(-1) * abs(self.scale)
        self.magnitude = self.queries.scatter(magnitude, 0).mT

    def plain(self, dtype):
        """Matmul, softmax, matmul in `dtype`."""
        rounded = rounding_to(dtype)
        weights = rounded(self.weights(self.plain_scores(rounded)))
        return self.queries.scatter(rounded(weights @ self.inputs[2].float()), 0)


class GradientReference(Gathered):
    """`gradients` (dq, dk, dv) in fp64, from the out and the LSE that the backward pass is given.

    `cancellation` is what each may lose in subtracting dout . out from dout . v in fp32.
    """

    def __init__(self, case, q, k, v, out, lse, dout, dlse):
        super().__init__(case, q, k, v)
        dlse = torch.zeros_like(lse) if dlse is None else dlse
        per_query = (out, lse.mT[..., None], dout, dlse.mT[..., None])
        out, self.lse, self.dout, self.dlse = (
            self.queries.gather(x, self.heads) for x in per_query
        )
        q, k, v, dout = (x.double() for x in (*self.inputs, self.dout))
        self.delta = (dout * out.double()).sum(-1, keepdim=True)

        weights = self.weights_from_lse((q @ k.mT).mul_(self.scale))
        dscores = (dout @ v.mT).add_(self.dlse - self.delta).mul_(weights).mul_(self.scale)
        self.gradients = self.products(weights, dscores, q, k, dout)
        sizes = (dout.abs() @ v.abs().mT).mul_(weights).mul_(2**-22 * abs(self.scale))
        losses = sizes @ k.abs(), self.sum_groups(sizes.mT @ q.abs())
        self.cancellation = [x.max().item() if x.numel() else 0 for x in losses] + [0]

    def weights_from_lse(self, scores):
        return scores.sub_(self.lse).exp_().masked_fill_(self.hidden, 0)

    def sum_groups(self, per_head):
        return per_head.unflatten(1, (self.kv_heads, self.heads // self.kv_heads)).sum(2)

    def products(self, weights, dscores, q, k, dout):
        dk, dv = (
            self.keys.scatter(self.sum_groups(x), 0) for x in (dscores.mT @ q, weights.mT @ dout)
        )
        return self.queries.scatter(dscores @ k, 0), dk, dv

    def seen(self):
        """Which queries see a key and which keys a query, as [batch, tokens, 1, 1]."""
        visible = ~self.hidden
        queries = self.queries.scatter(visible.any(-1, keepdim=True), False)
        keys = self.keys.scatter(visible.mT.any(-1, keepdim=True), False)
        return queries, keys, keys

    def plain(self, dtype, whole_rows=True):
        """What autograd makes of matmul, softmax, matmul in `dtype`. For part of a longer row, the
        softmax and its derivative take their sums over the row from the given LSE and out."""
        rounded = rounding_to(dtype)
        q, k, v, dout = (x.float() for x in (*self.inputs, self.dout))
        scores = self.plain_scores(rounded)
        weights = rounded(self.weights(scores) if whole_rows else self.weights_from_lse(scores))
        dweights = rounded(dout @ v.mT)
        delta = (weights * dweights).sum(-1, keepdim=True) if whole_rows else self.delta.float()
        dscores = rounded(rounded(weights * (dweights - delta + self.dlse)) * self.scale)
        return [rounded(x) for x in self.products(weights, dscores, q, k, dout)]
