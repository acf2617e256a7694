"""The suites of score and mask functions."""

from dataclasses import replace

from ..results import Suite, Target
from .common import DOCUMENTS, SHORT_DOCUMENTS, K, backward, mean_and_worst, square, varied

_CAUSAL = {f"d{dim}": square(4, 4 * K, 2 * K // dim, dim, True) for dim in (64, 128)}
_MASKED = square(1, 16 * K, 16, 128, True, mask="function")

# FlexAttention does not compile the table on a GPU.
_FUNCTIONS = Suite(
    "functions",
    "Score and mask functions, with each mask's summary prepared",
    {
        **varied(_CAUSAL, {name: {"score": name} for name in ("alibi", "table")}),
        **{name: replace(_CAUSAL["d128"], score=name) for name in ("cap", "forgetting")},
        "mask/prefix": replace(_MASKED, prefix=3000),
        "mask/documents": replace(_MASKED, documents=DOCUMENTS),
        "mask/image": replace(_MASKED, causal=False, image=25),
        "mask/blocks": replace(_MASKED, causal=False, queries=32 * K, keys=32 * K, blocks=True),
        "mask/window": replace(_MASKED, window=K),
        "mask/dilated": replace(_MASKED, window=4 * K, dilation=4),
    },
    ("unprepared", "fa4", "flex"),
    [*mean_and_worst("fa4", 1.1, 1), Target("flex", 1.5, "(?!table)", "mean")],
    group="functions",
    only={"unprepared": "mask"},
)
_TABLES = Suite(
    "learned-table",
    "The backward pass with a table's gradient, beside that without",
    varied(_CAUSAL, {"": {"score": "table", "learned_table": True, "backward": True}}),
    ("frozen",),
    [Target("frozen", 1 / 1.5)],
    direction="backward",
    group="functions",
)
_LONG = replace(_MASKED, queries=128 * K, keys=128 * K, documents=DOCUMENTS * 8)
_DOCUMENTS_AT_LENGTH = Suite(
    "long-documents",
    "Documents as a mask function at 131,072 tokens, beside the packed call",
    {"attention": _LONG},
    ("plain",),
    [Target("plain", 0.8)],
    group="functions",
)
_SUMMARY = Suite(
    "summary",
    "The summary of that function",
    {"documents": replace(_LONG, work="summary")},
    targets=[Target("ms", aim="5")],
    unit="ms",
    group="functions",
)
_FIRST = square(1, K, 8, 64, True)
_COMPILING = Suite(
    "compiling",
    "A function's first call, and its first in a later process",
    {work: replace(_FIRST, work=work) for work in ("new function", "known function")},
    targets=[Target("ms", 2000, "new"), Target("ms", 100, "known")],
    method="process",
    unit="ms",
    group="functions",
)
GPU_SUITES = [
    *(_FUNCTIONS, _DOCUMENTS_AT_LENGTH, _SUMMARY, _COMPILING),
    *(backward(_FUNCTIONS), _TABLES, backward(_DOCUMENTS_AT_LENGTH)),
]

_SMALL = square(1, 2 * K, 8, 64, True, dtype="fp32")
_ON_CPU = Suite(
    "functions",
    "Score and mask functions, in fp32",
    {
        **{name: replace(_SMALL, score=name) for name in ("alibi", "table", "cap", "forgetting")},
        "mask/prefix": replace(_SMALL, mask="function", prefix=375),
        "mask/documents": replace(_SMALL, mask="function", documents=SHORT_DOCUMENTS),
    },
    ("plain", "flex"),
    [Target("flex", 1, across="worst"), Target("plain", 1 / 1.5, "table")],
    method="alternate",
    unit="GFLOP/s",
    group="functions",
)
CPU_SUITES = [_ON_CPU, backward(_ON_CPU, [Target("plain")], others=["plain"])]
