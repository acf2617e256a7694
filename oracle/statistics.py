"""The statistics of a tile of whole rows and whole groups of heads, with their bounds."""

import math

from .passes import Forward
from .rule import lse_bound, weight_bound


class Statistics:
    """`row_max` is like the LSE, `weights` like the scores, and `key_totals` is
    [sequences, kv_heads, keys, 1]."""

    def __init__(self, forward: Forward) -> None:
        tile = forward.tile
        scores = tile.scores(tile.q, tile.k)[0][..., : len(tile.keys.index)]
        self.row_max, self.weights = scores.amax(-1, keepdim=True), forward.weights
        of_lse = lse_bound(tile.problem, forward.lse, forward.magnitude)
        self.weights_bound = weight_bound(self.weights, of_lse).masked_fill_(tile.hidden, 0)
        ones = scores.new_ones(*scores.shape[:3], 1)
        self.key_totals = tile.sum_over_queries(self.weights, ones)
        terms = tile.problem.group * scores.shape[2]
        of_sum = 1e-6 * max(1, math.sqrt(terms / 1024)) * self.key_totals
        self.key_totals_bound = tile.sum_over_queries(self.weights_bound, ones) + of_sum
