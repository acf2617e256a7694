"""FlashAttention-3's speed as a multiple of cuDNN's. These figures were recorded separately.

FlashAttention-3 does not come with PyTorch, so the benchmark does not run it. It was raced against
cuDNN once, by the same method. Where cuDNN won, the multiple is 1.
"""

SOURCE = (
    "FlashAttention-3 (source of August 2026) against cuDNN 9.19 on an H100 80GB HBM3, "
    "with PyTorch 2.11 and CUDA 13.0"
)

GRID_LENGTHS = (1024, 4096, 16384)

_GRID = {
    "d64/full": (1.00, 1.10, 1.18),
    "d64/causal": (1.00, 1.13, 1.21),
    "d128/full": (1.04, 1.08, 1.11),
    "d128/causal": (1.05, 1.19, 1.19),
    "d256/full": (1.06, 1.09, 1.11),
    "d256/causal": (1.05, 1.20, 1.24),
}

# By the name of the case.
GRID_FORWARD = {
    f"{row}/{length}": multiple
    for row, multiples in _GRID.items()
    for length, multiple in zip(GRID_LENGTHS, multiples, strict=True)
}
SUSTAINED_FORWARD = {"d128/full/8192": 669 / 620, "d128/causal/8192": 629 / 534}
