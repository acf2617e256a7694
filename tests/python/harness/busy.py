"""Problems that keep every processor busy, sized by a kernel's tiles."""

import random

import torch

import cattn
from harness.cases import packing

PROBLEMS = [
    "dense",
    "causal",
    "window",
    "chunk",
    "padded",
    "packed",
    "fp32_out",
    "no_keys",
    "narrow",
    "rising",
]


def busy_case(problem, base, tile_queries, tile_keys):
    """About four tiles of queries for each processor, so that a persistent kernel carries its
    pipeline from one tile to the next, and more tiles of keys than a pipeline has stages."""
    queries, keys = 3 * tile_queries + 37, 5 * tile_keys + 19
    heads = 2 * (cattn.describe(base.device).processors // 6 + 1)
    base = base.but(batch=3, queries=queries, keys=keys, heads=heads, kv_heads=heads // 2)
    edges = [0, 1, tile_queries, tile_queries + 1, tile_keys - 1, 2 * tile_keys, queries, keys]
    sizes = random.Random(0).sample(edges * 2, 16)
    fields = {
        "dense": {},
        "causal": {"causal": True, "queries": keys + tile_queries + 5},
        "window": {"window": (tile_keys + 9, 30), "kv_heads": heads},
        "chunk": {"chunk": 2 * tile_keys - 7, "causal": True},
        "padded": {"q_lengths": [queries, 5, tile_queries], "k_lengths": [tile_keys + 1, keys, 0]},
        "packed": {"causal": True} | packing(sizes[:10], sizes[6:], lead=1, tail=150),
        "fp32_out": {"out_dtype": torch.float32, "causal": True},
        "no_keys": {"keys": 0},
        "narrow": {"dim": base.dim - 8, "value_dim": base.value_dim - 24, "keys": tile_keys - 3},
        "rising": {"values": "rising"},
    }
    return base.but(**fields[problem])
