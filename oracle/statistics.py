"""The statistics of a tile of whole rows and whole groups of heads, with their bounds."""

import math

from .passes import Forward
from .rule import lse_bound, weight_bound


class Statistics:
    """`row_max` is like the LSE, `weights` like the scores, and `key_totals` is
    [sequences, kv_heads, keys, 1]."""

    def __init__(self, forward: Forward) -> None:
        tile = forward.tile
        self.row_max, self.weights = forward.row_max, forward.weights
        of_lse = lse_bound(tile.problem, forward.lse, forward.magnitude)
        self.weights_bound = weight_bound(self.weights, of_lse).masked_fill_(tile.hidden, 0)
        ones = forward.lse.new_ones(forward.lse.shape)
        self.key_totals = tile.sum_over_queries(self.weights, ones)
        terms = tile.problem.group * len(tile.queries.index)
        of_sum = 1e-6 * max(1, math.sqrt(terms / 1024)) * self.key_totals
        self.key_totals_bound = tile.sum_over_queries(self.weights_bound, ones) + of_sum
