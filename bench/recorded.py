"""FlashAttention-3's speed as a multiple of cuDNN's. These figures were recorded separately.

FlashAttention-3 does not come with PyTorch, so the benchmark does not run it. It was raced against
cuDNN once, by the same method. Where cuDNN won, the multiple is 1.
"""

SOURCE = (
    "FlashAttention-3 (source of August 2026) against cuDNN 9.19 on an H100 80GB HBM3, "
    "with PyTorch 2.11 and CUDA 13.0"
)

GRID_LENGTHS = (1024, 4096, 16384)

# At each of those lengths: the forward, then the backward.
_GRID = {
    "d64/full": ((1.00, 1.10, 1.18), (1.18, 1.20, 1.14)),
    "d64/causal": ((1.00, 1.13, 1.21), (1.13, 1.30, 1.34)),
    "d128/full": ((1.04, 1.08, 1.11), (1.09, 1.10, 1.16)),
    "d128/causal": ((1.05, 1.19, 1.19), (1.09, 1.16, 1.13)),
    "d256/full": ((1.06, 1.09, 1.11), (1.20, 1.25, 1.24)),
    "d256/causal": ((1.05, 1.20, 1.24), (1.09, 1.16, 1.23)),
}

# By the name of the case.
GRID_FORWARD, GRID_BACKWARD = (
    {
        f"{row}/{length}": multiple
        for row, passes in _GRID.items()
        for length, multiple in zip(GRID_LENGTHS, passes[index], strict=True)
    }
    for index in (0, 1)
)
SUSTAINED_FORWARD = {"d128/full/8192": 669 / 620, "d128/causal/8192": 629 / 534}
