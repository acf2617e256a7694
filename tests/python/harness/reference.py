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


class Reference:
    """`out` and `lse` in fp64, and `magnitude`, each row's largest |scale| * sum(|q| |k|)."""

    def __init__(self, case, q, k, v):
        heads = q.shape[2]
        self.queries = Side(q, case.q_offsets, case.q_lengths)
        keys = Side(k, case.k_offsets, case.k_lengths)
        self.hidden = ~visibility(case, self.queries, keys)
        self.scale = q.shape[-1] ** -0.5 if case.scale is None else case.scale
        self.inputs = self.queries.gather(q, heads), keys.gather(k, heads), keys.gather(v, heads)

        q, k, v = (x.double() for x in self.inputs)
        scores = self.mask((q @ k.mT).mul_(self.scale))
        self.out = self.queries.scatter(self.weights(scores) @ v, 0)
        self.lse = self.queries.scatter(scores.logsumexp(-1), -torch.inf).mT
        magnitude = (q.abs() @ k.abs().mT).masked_fill_(self.hidden, 0).amax(-1) * abs(self.scale)
        self.magnitude = self.queries.scatter(magnitude, 0).mT

    def mask(self, scores):
        return scores.masked_fill_(self.hidden, -torch.inf)

    def weights(self, scores):
        return scores.softmax(-1).masked_fill_(self.hidden, 0)

    def plain(self, dtype):
        """Matmul, softmax, matmul in `dtype`. Like PyTorch's, each step sums in fp32 and rounds."""

        def rounded(x):
            return x.to(dtype).float()

        q, k, v = (x.float() for x in self.inputs)
        scores = self.mask(rounded(rounded(q @ k.mT) * self.scale))
        return self.queries.scatter(rounded(rounded(self.weights(scores)) @ v), 0)
