"""Which weights cattn's dropout keeps: src/base/dropout.h, said again for tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor

SEED, OFFSET = 0x1234_5678_9ABC_DEF0, 7
OF_QUERIES, OF_KEYS = 0, 1

# Words are held in int64. A product of two may wrap around, which leaves its low 32 bits right.
_WORD = 2**32 - 1


def _stir(state: int, number: int) -> int:
    x = ((state ^ number) + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _word(source: int, index: Tensor) -> Tensor:
    x = (index ^ (source & _WORD)) * 0xED5AD4BB & _WORD
    x = ((x ^ x >> 11) + (source >> 32)) * 0xAC4C1B51 & _WORD
    x = (x ^ x >> 15) * 0x31848BAB & _WORD
    return (x ^ x >> 14) | 1


def words(sequence: int, heads: Iterable[int], side: int, index: Tensor) -> Tensor:
    """[heads, *index.shape]: the random word of each of these queries, or keys."""
    state = _stir(_stir(0, SEED), OFFSET)
    sources = (_stir(state, sequence << 32 | head << 1 | side) for head in heads)
    return torch.stack([_word(source, index) for source in sources])


def is_kept(query_words: Tensor, key_words: Tensor, rate: float) -> Tensor:
    return (query_words * key_words & _WORD) >= int(rate * 2**32)
