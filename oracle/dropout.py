"""Which weights dropout keeps, stated again in Python, so that no back end can change it alone."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

OF_QUERIES, OF_KEYS = 0, 1


def _split_mix(state: NDArray[np.uint64], number: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (state ^ number) + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray(x ^ (x >> np.uint64(31)))


def words(
    seed: tuple[int, int], sequences: Sequence[int], heads: Sequence[int], side: int, index: Tensor
) -> Tensor:
    """[sequences, heads, tokens]: the random 32 bits of each of these queries, or keys."""
    state = functools.reduce(_split_mix, np.array(seed, np.uint64), np.zeros(1, np.uint64))
    stream = np.array(sequences)[:, None] * 2**32 + np.array(heads) * 2 + side
    source = _split_mix(state, stream.astype(np.uint64))[..., None]
    low, high = source.astype(np.uint32), (source >> np.uint64(32)).astype(np.uint32)
    x = (index.cpu().numpy().astype(np.uint32) ^ low) * np.uint32(0xED5AD4BB)
    x = ((x ^ (x >> 11)) + high) * np.uint32(0xAC4C1B51)
    x = (x ^ (x >> 15)) * np.uint32(0x31848BAB)
    return torch.from_numpy(((x ^ (x >> 14)) | 1).astype(np.int64)).to(index.device)


def is_kept(query_words: Tensor, key_words: Tensor, rate: float) -> Tensor:
    # The product may wrap around in int64, which leaves its low 32 bits right.
    return (query_words * key_words & (2**32 - 1)) >= int(rate * 2**32)
