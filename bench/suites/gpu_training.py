"""The suites of a GPU, for the shapes of training that lie far from the grid."""

from dataclasses import replace

from ..problem import Problem
from ..results import BEST_PEER, Suite, Target
from .common import K, backward, square, varied

_GROUPED = Suite(
    "grouped",
    "Grouped heads at batch 1, and few queries on many keys",
    {
        "32 on 8/8k": Problem(1, 8 * K, 8 * K, 32, 8, 128, causal=True),
        "32 on 1/6k": Problem(1, 6 * K, 6 * K, 32, 1, 128, causal=True),
        "64 on 4/3k": Problem(1, 3 * K, 3 * K, 64, 4, 128, causal=True),
        "64 on 1/4k/d64": Problem(1, 4 * K, 4 * K, 64, 1, 64, causal=True),
        "few/64 on 50k": Problem(2, 64, 50_000, 8, 8, 64),
    },
    ("fa4", "cudnn"),
    [Target("fa4", 1, r"\d+ on"), Target("cudnn", 1, "few")],
    group="off-grid",
)
_PATTERNS = Suite(
    "patterns",
    "A prefix of 3,000 as a mask, and a window of 128 with sinks",
    {
        "prefix": square(1, 16 * K, 16, 128, True, mask="bool", prefix=3000),
        "window": Problem(2, 6 * K, 6 * K, 64, 8, 64, causal=True, window=128, sinks=True),
    },
    ("fa4",),
    [Target("fa4", 1, "prefix"), Target("fa4", 1.6, "window")],
    group="off-grid",
)
_BIASES = Suite(
    "biases",
    "A learned bias in fp32, and one whose rows are not aligned, beside an aligned one in 16 bits",
    varied(
        {f"d{dim}": square(16, 1000, 16, dim, False, bias=True) for dim in (64, 128)},
        {"fp32": {"wide_bias": True}, "unaligned": {"queries": 1001, "keys": 1001}},
    ),
    ("aligned",),
    [Target("aligned", 1 / 1.25)],
    group="off-grid",
)
_SWIN = square(4 * K, 49, 6, 32, False)
_TEXTS = tuple(1 + 37 * i % 60 for i in range(3000))
_SHORT = Suite(
    "short",
    "Sequences of 64 tokens or fewer",
    {
        "8192 x 16/d64": square(8 * K, 16, 8, 64, False),
        "2048 x 33/d128": square(2 * K, 33, 8, 128, False),
        "4096 x 49/d32": _SWIN,
        "packed/d64": square(1, 1, 12, 64, False, interface="packed").with_lengths(_TEXTS, _TEXTS),
        "bias/4096 x 49/d32": replace(_SWIN, bias=True),
    },
    ("fa4", "cudnn", "fa2", "efficient"),
    [Target(BEST_PEER, 2, "(?!bias)"), Target(BEST_PEER, 1.5, "bias"), Target("us")],
    unit="us",
    group="off-grid",
)

SUITES = [
    *(_GROUPED, _PATTERNS, _BIASES, _SHORT),
    *map(backward, (_GROUPED, _BIASES, _SHORT)),
    backward(_PATTERNS, [_PATTERNS.targets[0], Target("fa4", None, "window")]),
]
