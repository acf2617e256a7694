"""The suites of a CPU."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from ..problem import Problem
from ..results import Suite, Target
from .common import (
    DTYPES,
    MASKS,
    MODIFIERS,
    SHORT_DOCUMENTS,
    K,
    as_masks,
    backward,
    by_shape,
    decode,
    gpt,
    in_dtypes,
    mean_and_worst,
    models,
    pages,
    prefill,
    ring,
    serving,
    square,
    transforms,
    varied,
)

_ON_CPU: dict[str, Any] = {"method": "alternate", "unit": "GFLOP/s"}
_CPU_CELLS = by_shape(
    square(1, length, 8, dim, causal)
    for dim, causal, length in product((64, 128), MASKS, (512, K, 2 * K, 4 * K))
)


def _shares_of_peak(bounds: Mapping[str, float | None]) -> list[Target]:
    """From length 2,048 up, and at 512."""
    long = [Target("peak", x, f"{dtype}/.*/(2048|4096)", "mean") for dtype, x in bounds.items()]
    return [*long, *(Target("peak", None, f"{dtype}/.*/512", "mean") for dtype in bounds)]


_CPU_GRID = Suite(
    "grid",
    "The grid: batch 1, 8 heads",
    in_dtypes(_CPU_CELLS, *DTYPES),
    ("peak", "openvino", "pytorch", "standard"),
    [
        *_shares_of_peak({"fp32": 0.82, "bf16": 0.77, "fp16": None}),
        *(x for peer in ("pytorch", "openvino", "standard") for x in mean_and_worst(peer, None, 1)),
    ],
    **_ON_CPU,
)
_CPU_MODIFIED = Suite(
    "modifiers",
    "Dense masks, a learned bias, ALiBi and dropout",
    in_dtypes(
        {
            # The GPU's documents and window, at an eighth of the length.
            **as_masks(SHORT_DOCUMENTS, 128, _CPU_CELLS["d128/full/1024"]),
            "bias": square(4, K, 8, 64, False, bias=True),
            **varied(
                {f"d{dim}": _CPU_CELLS[f"d{dim}/causal/1024"] for dim in (64, 128)},
                {name: MODIFIERS[name] for name in ("alibi", "dropout")},
            ),
        },
        "fp32",
        "bf16",
    ),
    ("unprepared", "plain", "pytorch"),
    [
        *mean_and_worst("pytorch", None, 1),
        Target("pytorch", 1, ".*/bool", "worst", "unprepared"),
    ],
    only={"unprepared": "bool"},
    **_ON_CPU,
)
_AVX2 = Suite(
    "avx2",
    "The grid's long cases, held to AVX2",
    in_dtypes({case: x for case, x in _CPU_CELLS.items() if x.keys >= 2 * K}, "fp32", "bf16"),
    ("peak",),
    _shares_of_peak({"fp32": 0.8, "bf16": 0.8}),
    group="",
    environment={"CATTN_CPU_LEVEL": "avx2"},
    kernels="avx2_",
    **_ON_CPU,
)
_SCALING = ("one-thread", "peak", "one-thread-peak")
_SERVER = Suite(
    "server",
    "For many cores: batch 1, 32 heads",
    in_dtypes(by_shape([square(1, 4 * K, 32, 128, False)]), "bf16", "fp32"),
    ("pytorch", *_SCALING),
    [Target("pytorch", 1.2), Target("one-thread-peak", None, "fp32", of="peak")],
    group="",
    only=dict.fromkeys(_SCALING, "fp32"),
    **_ON_CPU,
)
_CPU_DECODE = decode(1, 32 * K)
_CPU_HEADS = varied(
    decode(1, 16 * K, dtype="fp16"),
    {
        f"{heads} on {kv_heads}/d{dim}": {"heads": heads, "kv_heads": kv_heads, "dim": dim}
        for heads, kv_heads, dim in (
            (16, 16, 128), (16, 8, 128), (9, 3, 64), (32, 8, 64), (32, 8, 128), (28, 4, 128)
        )
    },
)  # fmt: skip

SUITES = [
    _CPU_GRID,
    _CPU_MODIFIED,
    _AVX2,
    _SERVER,
    backward(
        _CPU_GRID,
        [
            *_shares_of_peak({"fp32": 0.7, "bf16": 0.6, "fp16": None}),
            *mean_and_worst("pytorch", None, 1),
        ],
        others=("peak", "pytorch"),
    ),
    backward(_CPU_MODIFIED),
    *(backward(x, [replace(t, bound=None) for t in x.targets]) for x in (_AVX2, _SERVER)),
    gpt(2, 2, "fp32", ("pytorch",), ""),
    *models(
        Problem(1, 1, 1, 9, 3, 64, dtype="fp32", causal=True),
        {"training": (2, 256), "prefill": (2, 512), "decode": (4, K)},
        padded=1,
    ),
    *ring(Problem(1, 8 * K, 8 * K, 4, 1, 64, dtype="fp32", causal=True), **_ON_CPU),
    serving(
        "decode",
        "Decoding, beside the memory's bandwidth",
        {
            **varied(
                in_dtypes(_CPU_DECODE, *DTYPES), {"": {}, "heads first": {"heads_first": True}}
            ),
            **varied(in_dtypes(_CPU_DECODE, *DTYPES), pages(16)),
            **varied(
                _CPU_DECODE,
                {f"fp32 queries/{x}": {"dtype": "fp32", "kv_dtype": x} for x in DTYPES[1:]},
            ),
            **_CPU_HEADS,
        },
        ("memory", "pytorch"),
        [
            Target("memory", 0.8, "(fp32|bf16|fp16)/", aim="0.9x"),
            Target("memory", None, "heads|pages|fp32 queries|\\d+ on"),
            Target("pytorch", None, "(fp32|bf16|fp16)/"),
        ],
        method="alternate",
        unit="GB/s",
        only={"pytorch": "^(fp32|bf16|fp16)/"},
    ),
    serving(
        "blocks",
        "Decoding from q8_0 and q4_0, beside fp16",
        varied(_CPU_HEADS, {x: {"kv_dtype": x} for x in ("q8_0", "q4_0")}),
        ("16-bit",),
        [Target("16-bit", 1.4, "q8_0"), Target("16-bit", None, "q4_0")],
        method="alternate",
    ),
    serving(
        "invariant",
        "The invariant mode",
        varied({**_CPU_DECODE, **prefill(1, K)}, {"fp32": {"dtype": "fp32", "invariant": True}}),
        ("ordinary",),
        [Target("ordinary")],
        method="alternate",
    ),
]

SUITES += transforms(
    (square(2, n, 4, 64, causal, dtype="fp32") for causal, n in product(MASKS, (512, K))),
    is_gpu=False,
)
