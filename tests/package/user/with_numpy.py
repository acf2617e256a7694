"""What a user of NumPy writes. It is run, and given to mypy, against an installed wheel."""

import numpy
from numpy.typing import NDArray

import cattn

Array = NDArray[numpy.float32]


def plain_attention(q: Array, k: Array, v: Array) -> Array:
    scores = numpy.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    weights = numpy.tril(numpy.exp(scores))
    out: Array = numpy.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
    return out


q, k, v = numpy.random.default_rng(0).standard_normal((3, 2, 200, 4, 64), dtype=numpy.float32)
out = cattn.attention(q, k, v, causal=True)
numpy.testing.assert_allclose(out, plain_attention(q, k, v), rtol=0, atol=1e-5)
print(cattn.__file__)
