"""Which weights dropout keeps, stated again in Python, so that no back end can change it alone."""

import functools

import numpy as np
import torch

WORD = 2**32 - 1


def stir(state, number):
    """SplitMix64, on arrays of uint64."""
    x = (state ^ number) + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return x ^ (x >> np.uint64(31))


def words(seed, sequences, heads, side, tokens):
    """[sequences, heads, tokens], for the queries (side 0) or the keys (side 1)."""
    state = functools.reduce(stir, np.array(seed, np.uint64), np.zeros(1, np.uint64))
    sequence, head = np.ogrid[:sequences, :heads]
    source = stir(state, (sequence * 2**32 + head * 2 + side).astype(np.uint64))[..., None]
    low, high = source.astype(np.uint32), (source >> np.uint64(32)).astype(np.uint32)
    x = (np.arange(tokens, dtype=np.uint32) ^ low) * np.uint32(0xED5AD4BB)
    x = ((x ^ (x >> 11)) + high) * np.uint32(0xAC4C1B51)
    x = (x ^ (x >> 15)) * np.uint32(0x31848BAB)
    return torch.from_numpy(((x ^ (x >> 14)) | 1).astype(np.int64))


def kept_weights(rate, seed, shape, device):
    """Booleans [sequences, heads, queries, keys], for a `seed` of (seed, offset)."""
    queries, keys = (words(seed, *shape[:2], side, shape[2 + side]).to(device) for side in (0, 1))
    products = (queries[..., None] * keys[..., None, :]).bitwise_and_(WORD)
    return products >= int(rate * 2**32)
