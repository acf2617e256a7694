"""The suites of a GPU, for attention without a cache."""

from dataclasses import replace
from itertools import product

from ..problem import Problem
from ..results import BEST_PEER, Suite, Target
from .common import (
    DOCUMENTS,
    FLASH,
    MASKS,
    MODIFIERS,
    K,
    as_masks,
    backward,
    by_shape,
    gpt,
    in_dtypes,
    mean_and_worst,
    models,
    ring,
    square,
    transforms,
    varied,
)

_CELLS = by_shape(
    square(16 * K // length, length, 2048 // dim, dim, causal)
    for dim, causal, length in product((64, 128, 256), MASKS, (K, 4 * K, 16 * K))
)
_MEAN_RATE = Target("TFLOP/s", across="mean")
_GRID = Suite(
    "grid",
    "The grid: 16,384 tokens in the batch, heads x d = 2,048",
    _CELLS,
    (*FLASH, "fa2"),
    [
        _MEAN_RATE,
        *mean_and_worst(BEST_PEER, 1.02, 0.95),
        Target("cudnn", 1.13, across="mean"),
        *(Target(peer, across="mean") for peer in ("fa4", "fa3", "fa2")),
    ],
)
_BACKWARD_GRID = [
    _MEAN_RATE,
    *mean_and_worst(BEST_PEER, 1, None),
    *mean_and_worst("cudnn", 1.38, 1),
    *mean_and_worst("fa4", None, 1.02),
    Target("fa2", across="mean"),
]

_DENSE_MASKS = as_masks(DOCUMENTS, K, square(4, 4 * K, 16, 128, False))
_SPARSE = Suite(
    "sparse",
    "12 packed documents, and a window of 1,024 keys",
    {case: _DENSE_MASKS[f"{case}/bool"].plain() for case in ("documents", "window")},
    ("fa4", "fa3"),
    [Target("TFLOP/s", 575, "documents"), Target("TFLOP/s", 550, "window")],
    slow_peers=("flex", "cudnn"),
)

# Batch, queries, keys, heads, KV heads, head dimension.
_AWKWARD = Suite(
    "awkward",
    "Awkward shapes from real models",
    {
        "clip-l/text": Problem(256, 77, 77, 12, 12, 64, causal=True),
        "vit-b16": Problem(128, 197, 197, 12, 12, 64),
        "vit-h14": Problem(64, 257, 257, 16, 16, 80),
        "siglip/so400m": Problem(32, 729, 729, 16, 16, 72),
        "whisper/encoder": Problem(16, 1500, 1500, 20, 20, 64),
        "sd1.5/cross": Problem(8, 4096, 77, 8, 8, 40),  # a 512 x 512 image attends to its prompt
        "sd1.5/deep": Problem(16, 560, 560, 8, 8, 160),  # the third level, for a 640 x 896 image
        "sd3/joint": Problem(2, 4429, 4429, 24, 24, 64),  # 4,096 image tokens and 333 of text
        "phi-3/mini": Problem(2, 3000, 3000, 32, 32, 96, causal=True),
        "llama-3.2/3b": Problem(8, 1100, 1100, 24, 8, 128, causal=True),
        "qwen2.5/7b": Problem(1, 5000, 5000, 28, 4, 128, causal=True),
        "qwen3/235b": Problem(4, 700, 700, 64, 4, 128, causal=True),
    },
    FLASH,
    [*mean_and_worst("cudnn", None, 1), *mean_and_worst(BEST_PEER, None, None)],
)

_SPARSE_MASKS = "(documents|window)/bool"
_MASK_TARGETS = [
    Target("flex", 1.4, _SPARSE_MASKS),
    Target("plain", None, _SPARSE_MASKS, aim="0.90x"),
    Target("fa4", None, ".*/bool"),
]
_MASKED = Suite(
    "masks",
    "The documents, the window and a random half of the keys, each given as a dense mask",
    _DENSE_MASKS,
    ("unprepared", "plain", "fa4", "flex", "cudnn"),
    [*_MASK_TARGETS, Target("cudnn", 13, _SPARSE_MASKS, of="unprepared")],
    # For an additive mask, these would make the very same call again.
    only=dict.fromkeys(("unprepared", "fa4", "flex", "cudnn"), "bool"),
)
_BIAS = Suite(
    "bias",
    "A learned bias that the batch shares",
    {"bias": square(8, 2 * K, 16, 64, False, bias=True)},
    ("plain", "cudnn", "efficient"),
    [Target("cudnn", 1.2)],
)
_MODIFIED = Suite(
    "modifiers",
    "Soft cap, ALiBi, dropout and sinks, on the grid's causal cells of length 4,096",
    varied({f"d{dim}": _CELLS[f"d{dim}/causal/4096"] for dim in (64, 128)}, MODIFIERS),
    ("plain", "fa4", "fa3", "flex", "cudnn"),
    [
        Target("flex", 1.2, "softcap|alibi"),
        Target("cudnn", 1, "dropout"),
        Target("plain", 0.97, "sinks"),
        Target(BEST_PEER),
    ],
    only={"flex": "softcap|alibi", "cudnn": "dropout"},
)
_FP32 = Suite(
    "fp32",
    "fp32: batch 8, 16 heads",
    in_dtypes(by_shape(square(8, 2 * K, 16, *x) for x in product((64, 128), MASKS)), "fp32"),
    ("efficient",),
    [Target("efficient", 1, aim="2x")],
)
_WIDE = Suite(
    "wide",
    "A head dimension of 512: batch 1, 8 heads",
    by_shape(square(1, 4 * K, 8, 512, causal) for causal in MASKS),
    ("efficient",),
    [Target("efficient", 2, "d512/full"), Target("efficient", None, "d512/causal")],
)
_PORTABLE = [
    Suite(
        name,
        f"The grid with the portable kernels, in {kibibytes} KiB of shared memory",
        _CELLS,
        ("fa2",),
        [_MEAN_RATE, *mean_and_worst("fa2", mean, None)],
        group="",
        environment={"CATTN_CUDA_ARCH": architecture},
        kernels="sm80_",
    )
    for name, architecture, kibibytes, mean in [
        ("portable", "sm_80", 163, 1),
        ("portable-99", "sm_86", 99, None),
    ]
]
_FP8 = {"kv_dtype": "fp8", "fp8_queries": True}
_SMALL = square(1, 128, 8, 64, False)

SUITES = [
    _GRID,
    Suite(
        "standard",
        "Against standard attention: batch 8, 16 heads",
        by_shape(square(8, n * K, 16, 64, False) for n in (1, 2, 4, 8)),
        ("standard",),
        [
            Target("standard", bound, f".*/{n * K}")
            for n, bound in [(1, 7.0), (2, 8.4), (4, 10.4), (8, None)]
        ],
    ),
    _SPARSE,
    _AWKWARD,
    Suite(
        "host",
        "Host time of a small call from Python",
        {
            "attention": _SMALL,
            "packed": replace(_SMALL, interface="packed"),
            "cache": replace(_SMALL, interface="cache", queries=1, causal=True, page_size=16),
            "sdpa": replace(_SMALL, interface="sdpa"),
        },
        ("pytorch",),
        [Target("us", 8, "attention", aim="5"), Target("us", None, "packed|cache|sdpa")],
        "host",
        "us",
        only={"pytorch": "attention"},
    ),
    Suite(
        "long",
        "Memory as length grows",
        by_shape(square(1, 4**power, 2, 128, True) for power in range(6, 11)),
        targets=[Target("ms", None, ".*/1048576")],
        method="once",
    ),
    Suite(
        "sustained",
        "Under sustained load: batch 2, 16 heads",
        by_shape(square(2, 8 * K, 16, 128, causal) for causal in MASKS),
        FLASH,
        [
            Target(BEST_PEER),
            Target("cudnn", 1.05, "d128/full"),
            Target("cudnn", 1.14, "d128/causal"),
        ],
        "sustained",
        group="",
    ),
    _MASKED,
    _BIAS,
    _MODIFIED,
    _FP32,
    _WIDE,
    Suite(
        "fp8",
        "FP8, with a scale for each head or token, on the grid's cells of length 16,384",
        varied(
            {case: x for case, x in _CELLS.items() if x.keys == 16 * K},
            {"head": _FP8, "token": _FP8 | {"token_scales": True}},
        ),
        ("quantizing", "plain"),
        [
            Target("TFLOP/s", 950, ".*/d128/full"),
            Target("TFLOP/s", 1050, ".*/d256/full"),
            *(Target("plain", across="mean", of=x) for x in ("cattn", "quantizing")),
        ],
    ),
    *_PORTABLE,
    # The batch keeps each tensor at 128 MiB, well above the size of L2, at every length.
    Suite(
        "traffic",
        "DRAM traffic and peak memory: 32,768 tokens in the batch",
        by_shape(square(32 // n, n * K, 16, 128, c) for c, n in product(MASKS, (1, 2, 4, 8, 16))),
        ("standard",),
        method="counted",
        group="",
    ),
    backward(_GRID, _BACKWARD_GRID),
    backward(_SPARSE, [Target("TFLOP/s", 460, "documents"), Target("TFLOP/s", 420, "window")]),
    backward(_AWKWARD),
    backward(
        Suite(
            "deterministic",
            "The deterministic mode beside cattn's ordinary one",
            by_shape([square(4, 4 * K, 16, 128, True, deterministic=True)]),
            ("ordinary",),
            [Target("TFLOP/s", 440), Target("ordinary", aim="0.95x")],
        )
    ),
    backward(_MASKED, _MASK_TARGETS, others=("unprepared", "plain", "fa4", "flex")),
    # cuDNN has no gradient for a bias.
    backward(_BIAS, [Target("efficient", 2.5)], others=("plain", "efficient")),
    backward(_WIDE, [replace(_WIDE.targets[0], bound=4), _WIDE.targets[1]]),
    *map(backward, (_MODIFIED, _FP32, *_PORTABLE)),
    gpt(12, 12, "bf16", ("pytorch", "cudnn"), "default"),
    *models(
        Problem(1, 1, 1, 32, 8, 64, causal=True),
        {"training": (4, 8 * K), "prefill": (4, 8 * K), "decode": (8, 8 * K)},
        padded=1.3,
    ),
    *ring(Problem(1, 128 * K, 128 * K, 32, 8, 128, causal=True)),
]


SUITES += transforms(
    (
        square(16 // n, n * K, 2 * K // dim, dim, causal)
        for dim, causal, n in product((64, 128), MASKS, (4, 16))
    ),
    is_gpu=True,
)
