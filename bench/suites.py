"""The suites: each one's problems, whom cattn races in it, how they are timed, and the targets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from .contenders import RANKS
from .problem import Problem, mask_name
from .results import BEST_PEER, Suite, Target

Problems = Mapping[str, Problem]

K = 1024
_MASKS = (False, True)
_DTYPES = ("fp32", "bf16", "fp16")
_FLASH = ("fa4", "fa3", "cudnn")


def _square(batch: int, length: int, heads: int, dim: int, causal: bool, **more: Any) -> Problem:
    return Problem(batch, length, length, heads, heads, dim, causal=causal, **more)


def _by_shape(problems: Iterable[Problem]) -> Problems:
    return {f"d{x.dim}/{mask_name(x.causal)}/{x.keys}": x for x in problems}


def _varied(problems: Problems, variants: Mapping[str, Mapping[str, Any]]) -> Problems:
    """Each problem with each of these changes, whose name comes first."""
    return {
        f"{variant}/{case}".strip("/"): replace(problem, **changes)
        for variant, changes in variants.items()
        for case, problem in problems.items()
    }


def _in(problems: Problems, *dtypes: str) -> Problems:
    return _varied(problems, {dtype: {"dtype": dtype} for dtype in dtypes})


def _mean_and_worst(other: str, mean: float | None, worst: float | None) -> list[Target]:
    return [Target(other, mean, across="mean"), Target(other, worst, across="worst")]


def _backward(suite: Suite, targets: Sequence[Target] | None = None, **changes: Any) -> Suite:
    """vLLM's FlashAttention-3 and OpenVINO have no backward pass."""
    changes.setdefault("others", [x for x in suite.others if x not in ("fa3", "openvino")])
    changes.setdefault("method", {"alternate": "brief"}.get(suite.method, suite.method))
    changes["problems"] = {case: replace(x, backward=True) for case, x in suite.problems.items()}
    changes["targets"] = suite.targets if targets is None else targets
    return replace(suite, direction="backward", **changes)


# What both devices run, at different sizes.

_MODIFIERS: dict[str, dict[str, Any]] = {
    "softcap": {"softcap": 50.0},
    "alibi": {"alibi": True},
    "dropout": {"dropout": 0.1},
    "sinks": {"sinks": True},
}


def _as_masks(documents: tuple[int, ...], window: int, full: Problem) -> Problems:
    causal = _square(1, sum(documents), full.heads, 128, True)
    sparse = {
        "documents": replace(causal, documents=documents),
        "window": replace(causal, window=window),
    }
    return {
        **{f"{case}/bool": replace(x, mask="bool") for case, x in sparse.items()},
        **{f"{case}/additive": replace(x, mask="additive") for case, x in sparse.items()},
        "random/bool": replace(full, mask="bool", scattered=True),
    }


def _decode(batch: int, length: int, **more: Any) -> Problems:
    problem = Problem(batch, 1, length, 32, 8, 128, interface="cache", cold=True, causal=True)
    return {f"{batch} x {length // K}k": replace(problem, **more)}


def _prefill(batch: int, length: int, **more: Any) -> Problems:
    problem = Problem(batch, length, length, 32, 8, 128, causal=True)
    return {f"prefill {batch} x {length // K}k": replace(problem, **more)}


def _gpt(layers: int, heads: int, dtype: str, peers: Sequence[str], group: str) -> Suite:
    shapes = (_square(16 * K // n, n, heads, 64, True, dtype=dtype) for n in (2 * K, 16 * K))
    return Suite(
        "training",
        f"A training step of a GPT with {layers} layers, on 16,384 tokens",
        _by_shape(replace(x, work="gpt", layers=layers) for x in shapes),
        peers,
        [Target("ms"), Target("pytorch")],
        "step",
        "ms",
        "backward",
        group,
    )


def _transforms(shapes: Iterable[Problem], is_gpu: bool) -> list[Suite]:
    """Standard attention, vmap and JAX take only the shorter length. A CPU has no targets."""

    def bound(value: float) -> float | None:
        return value if is_gpu else None

    cells = _by_shape(shapes)
    shortest = min(x.keys for x in cells.values())
    short = {case: x for case, x in cells.items() if x.keys == shortest}
    timing: dict[str, Any] = {} if is_gpu else {"method": "alternate", "unit": "GFLOP/s"}
    unit = timing.get("unit", "TFLOP/s")
    jvp = Suite(
        "jvp",
        "torch.func.jvp with tangents of q, k and v, as six products",
        _varied(cells, {"": {"work": "jvp"}}),
        ["standard"],
        [
            Target(unit, bound(600), ".*/full", aim="750" if is_gpu else ""),
            Target(unit, None, ".*/causal"),
            Target("standard", None, f".*/full/{shortest}"),
        ],
        group="",
        only={"standard": f"full/{shortest}"},
        **timing,
    )
    mapped = Suite(
        "transforms",
        "vmap over the batch, and the row maximum, beside the plain call",
        _varied(short, {"vmap": {"work": "vmap"}}),
        ["direct"],
        [Target("direct", bound(1 / 1.05), "vmap")],
        group="transforms",
        **timing,
    )
    with_row_max = replace(
        mapped,
        problems={**mapped.problems, **_varied(cells, {"row max": {"work": "row max"}})},
        targets=[*mapped.targets, Target("direct", bound(1 / 1.1), "row max")],
    )
    in_jax = Suite(
        "jax",
        "Under jax.jit, beside the same call from PyTorch and beside jax.nn",
        _varied(short, {"": {"work": "jax"}}),
        ["from-torch", "jax.nn"],
        [Target("from-torch", bound(1 / 1.03)), Target("jax.nn", bound(1))],
        "model",
        unit,
        group="transforms",
        environment={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
    return [jvp, with_row_max, _backward(mapped), in_jax, _backward(in_jax)]


def _models(layer: Problem, sizes: Mapping[str, tuple[int, int]], padded: float) -> list[Suite]:
    """A padded batch's lengths are spread evenly from a quarter of the longest."""
    problems = {}
    for work, (batch, longest) in sizes.items():
        spread = tuple(round(longest * (1 + 3 * i / (batch - 1)) / 4) for i in range(batch))
        for name, keys in [("even", (longest,) * batch), ("padded", spread)]:
            queries = (1,) * batch if work == "decode" else keys
            problems[f"{work}/{name}"] = replace(layer, work=work).with_lengths(queries, keys)
    first = _square(1, K, 8, 64, True)
    starts = {"import": 100, "first call": 200} if layer.dtype == "bf16" else {"import": 100}
    return [
        Suite(
            "models",
            "A model in transformers, beside `sdpa`",
            problems,
            ["pytorch"],
            [Target("pytorch", padded if x == "training/padded" else 1, x) for x in problems],
            "model",
            "ms",
            group="models",
        ),
        Suite(
            "startup",
            "What a new process pays before its first result",
            {work: replace(first, work=work) for work in starts},
            targets=[Target("ms", bound, work) for work, bound in starts.items()],
            method="process",
            unit="ms",
            group="models",
        ),
    ]


def _ring(problem: Problem, **changes: Any) -> list[Suite]:
    title = f"Each of {RANKS} ranks of a causal ring, with no communication"
    others = ["fewer-heads", *(f"rank-{rank}" for rank in range(RANKS))]
    suite = Suite("ring", title, _by_shape([problem]), others, group="", **changes)
    return [suite, _backward(suite, method=suite.method)]


# GPUs: attention without a cache.

_CELLS = _by_shape(
    _square(16 * K // length, length, 2048 // dim, dim, causal)
    for dim, causal, length in product((64, 128, 256), _MASKS, (K, 4 * K, 16 * K))
)
_MEAN_RATE = Target("TFLOP/s", across="mean")
_GRID = Suite(
    "grid",
    "The grid: 16,384 tokens in the batch, heads x d = 2,048",
    _CELLS,
    (*_FLASH, "fa2"),
    [
        _MEAN_RATE,
        *_mean_and_worst(BEST_PEER, 1.02, 0.95),
        Target("cudnn", 1.13, across="mean"),
        *(Target(peer, across="mean") for peer in ("fa4", "fa3", "fa2")),
    ],
)
_BACKWARD_GRID = [
    _MEAN_RATE,
    *_mean_and_worst(BEST_PEER, 1, None),
    *_mean_and_worst("cudnn", 1.18, 1),
    *_mean_and_worst("fa4", None, None),
    Target("fa2", across="mean"),
]

_DOCUMENTS = (3000, 120, 517, 4096, 33, 900, 2048, 1500, 64, 777, 2500, 829)
_DENSE_MASKS = _as_masks(_DOCUMENTS, K, _square(4, 4 * K, 16, 128, False))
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
    _FLASH,
    [*_mean_and_worst("cudnn", None, 1), *_mean_and_worst(BEST_PEER, None, None)],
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
    {"bias": _square(8, 2 * K, 16, 64, False, bias=True)},
    ("plain", "cudnn", "efficient"),
    [Target("cudnn", 1.2)],
)
_MODIFIED = Suite(
    "modifiers",
    "Soft cap, ALiBi, dropout and sinks, on the grid's causal cells of length 4,096",
    _varied({f"d{dim}": _CELLS[f"d{dim}/causal/4096"] for dim in (64, 128)}, _MODIFIERS),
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
    _in(_by_shape(_square(8, 2 * K, 16, *x) for x in product((64, 128), _MASKS)), "fp32"),
    ("efficient",),
    [Target("efficient", 1, aim="2x")],
)
_WIDE = Suite(
    "wide",
    "A head dimension of 512: batch 1, 8 heads",
    _by_shape(_square(1, 4 * K, 8, 512, causal) for causal in _MASKS),
    ("efficient",),
    [Target("efficient", 2, "d512/full"), Target("efficient", None, "d512/causal")],
)
_PORTABLE = [
    Suite(
        name,
        f"The grid with the portable kernels, in {kibibytes} KiB of shared memory",
        _CELLS,
        ("fa2",),
        [_MEAN_RATE, *_mean_and_worst("fa2", mean, None)],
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
_SMALL = _square(1, 128, 8, 64, False)

_GPU = [
    _GRID,
    Suite(
        "standard",
        "Against standard attention: batch 8, 16 heads",
        _by_shape(_square(8, n * K, 16, 64, False) for n in (1, 2, 4, 8)),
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
        _by_shape(_square(1, 4**power, 2, 128, True) for power in range(6, 11)),
        targets=[Target("ms", None, ".*/1048576")],
        method="once",
    ),
    Suite(
        "sustained",
        "Under sustained load: batch 2, 16 heads",
        _by_shape(_square(2, 8 * K, 16, 128, causal) for causal in _MASKS),
        _FLASH,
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
        _varied(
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
        _by_shape(
            _square(32 // n, n * K, 16, 128, c) for c, n in product(_MASKS, (1, 2, 4, 8, 16))
        ),
        ("standard",),
        method="counted",
        group="",
    ),
    _backward(_GRID, _BACKWARD_GRID),
    _backward(_SPARSE, [Target("TFLOP/s", 460, "documents"), Target("TFLOP/s", 420, "window")]),
    _backward(_AWKWARD),
    _backward(
        Suite(
            "deterministic",
            "The deterministic mode beside cattn's ordinary one",
            _by_shape([_square(4, 4 * K, 16, 128, True, deterministic=True)]),
            ("ordinary",),
            [Target("TFLOP/s", 440), Target("ordinary", aim="0.95x")],
        )
    ),
    _backward(_MASKED, _MASK_TARGETS, others=("unprepared", "plain", "fa4", "flex")),
    # cuDNN has no gradient for a bias.
    _backward(_BIAS, [Target("efficient", 2.5)], others=("plain", "efficient")),
    _backward(_WIDE, [replace(_WIDE.targets[0], bound=4), _WIDE.targets[1]]),
    *map(_backward, (_MODIFIED, _FP32, *_PORTABLE)),
    _gpt(12, 12, "bf16", ("pytorch", "cudnn"), "default"),
    *_models(
        Problem(1, 1, 1, 32, 8, 64, causal=True),
        {"training": (4, 8 * K), "prefill": (4, 8 * K), "decode": (8, 8 * K)},
        padded=1.3,
    ),
    *_ring(Problem(1, 128 * K, 128 * K, 32, 8, 128, causal=True)),
]


# GPUs: attention over a cache.


def _serving(name: str, title: str, problems: Problems, *rest: Any, **more: Any) -> Suite:
    return replace(
        Suite(name, title, problems, *rest), **{"unit": "us", "group": "serving", **more}
    )


def _paged_options() -> Problems:
    """The tree is that of two short sequences of 16 drafts, which share a step with the prompts."""
    problems: dict[str, Problem] = {}
    for case, shape in {
        "3 x 3k/d128": Problem(3, 3 * K, 3 * K, 32, 8, 128),
        "3 x 3k/d64": Problem(3, 3 * K, 3 * K, 64, 8, 64),
        "3 x 3k/d256": Problem(3, 3 * K, 3 * K, 16, 8, 256),
        "2k on 16k/d128": Problem(1, 2 * K, 16 * K, 32, 8, 128),
    }.items():
        paged = replace(shape, interface="cache", page_size=16, causal=True)
        queries, keys = zip(*paged.lengths, *[(16, K)] * 2, strict=True)
        documents = (shape.keys // 3, shape.keys - shape.keys // 3)
        problems |= {
            f"plain/{case}": paged,
            f"softcap/{case}": replace(paged, softcap=50.0),
            f"alibi/{case}": replace(paged, alibi=True),
            f"tree/{case}": replace(paged, tree=16).with_lengths(queries, keys),
            f"mask/{case}": replace(paged, mask="bool", documents=documents),
            f"fp8/{case}": replace(paged, kv_dtype="fp8"),
        }
    return problems


_TABLE = [(1, K), (1, 8 * K), (1, 128 * K), (16, 8 * K), (64, 4 * K), (256, K)]
_DECODES = {case: x for cell in _TABLE for case, x in _decode(*cell).items()}
_SMALL_DECODES = "(heads first/)?1 x [18]k"
_MIDDLE = _decode(16, 8 * K)
_RAGGED = _MIDDLE["16 x 8k"].with_lengths((1,) * 64, (K,) * 31 + (128 * K,) + (K,) * 32)
_LATENT = replace(_DECODES["64 x 4k"], kv_heads=1, dim=576, value_dim=512, latent=True)


def _pages(*sizes: int) -> dict[str, dict[str, int]]:
    return {f"pages of {size}": {"page_size": size} for size in sizes}


_GPU += [
    _serving(
        "decode",
        "Decoding over a contiguous cache",
        _varied(_DECODES, {"": {}, "heads first": {"heads_first": True}}),
        _FLASH,
        [
            Target("cudnn", 1.1, _SMALL_DECODES),
            Target("cudnn", 0.98, f"(?!{_SMALL_DECODES})"),
            *_mean_and_worst(BEST_PEER, None, None),
        ],
    ),
    _serving(
        "pages",
        "Shuffled pages",
        {
            **_varied(_MIDDLE, _pages(16, 1)),
            **_prefill(4, 4 * K, interface="cache", page_size=16),
        },
        ("contiguous", "dense", "fa4", "fa3"),
        [
            Target("contiguous", 0.95, "pages of 16"),
            Target("contiguous", 0.8, "pages of 1/"),
            Target("dense", 0.9, "prefill"),
            Target("TFLOP/s", None, "prefill"),
        ],
        only={"contiguous": "pages", "dense": "prefill"},
    ),
    _serving(
        "paged-options",
        "Prefill in shuffled pages of 16, with each option",
        _paged_options(),
        ("dense", "16-bit", "fa4", "fa3"),
        [Target("dense", 0.85, "softcap|alibi|tree|mask"), Target("16-bit", 0.8, "fp8")],
        unit="TFLOP/s",
        only={"dense": "^(?!fp8)", "16-bit": "fp8"} | dict.fromkeys(_FLASH, "plain|softcap"),
    ),
    _serving(
        "ragged",
        "One sequence of 128k among 63 of 1k",
        _varied({"": _RAGGED}, _pages(16, 256)),
        ("fa4", "fa3"),
        [Target("GB/s", 2800)],
    ),
    _serving(
        "drafts",
        "Four drafts for each sequence",
        _varied(_MIDDLE, {"chain": {"queries": 4}, "tree": {"queries": 4, "tree": 4}}),
        ("one-token", "fa4", "fa3"),
        [Target("one-token", 1 / 1.15)],
    ),
    _serving(
        "fp8-cache",
        "An FP8 cache, with a scale for each head or token",
        _varied(_decode(16, 8 * K, kv_dtype="fp8"), {"head": {}, "token": {"token_scales": True}}),
        ("16-bit",),
        [Target("16-bit", 1.7, "head"), Target("16-bit", None, "token")],
    ),
    _serving(
        "latent",
        "Latent attention in pages of 64",
        {f"{heads} heads": replace(_LATENT, heads=heads, page_size=64) for heads in (16, 128)},
        ("fa3",),
        [Target("GB/s", 2600, "16 ", aim="3000"), Target("TFLOP/s", 450, "128 ", aim="600")],
    ),
    _serving(
        "invariant",
        "The invariant mode",
        _varied({**_decode(1, 8 * K), **_MIDDLE, **_prefill(4, 4 * K)}, {"": {"invariant": True}}),
        ("ordinary",),
        [Target("ordinary")],
    ),
]


# CPUs.

_ON_CPU: dict[str, Any] = {"method": "alternate", "unit": "GFLOP/s"}
_CPU_CELLS = _by_shape(
    _square(1, length, 8, dim, causal)
    for dim, causal, length in product((64, 128), _MASKS, (512, K, 2 * K, 4 * K))
)


def _shares_of_peak(bounds: Mapping[str, float | None]) -> list[Target]:
    """From length 2,048 up, and at 512."""
    long = [Target("peak", x, f"{dtype}/.*/(2048|4096)", "mean") for dtype, x in bounds.items()]
    return [*long, *(Target("peak", None, f"{dtype}/.*/512", "mean") for dtype in bounds)]


_CPU_GRID = Suite(
    "grid",
    "The grid: batch 1, 8 heads",
    _in(_CPU_CELLS, *_DTYPES),
    ("peak", "openvino", "pytorch", "standard"),
    [
        *_shares_of_peak({"fp32": 0.82, "bf16": 0.77, "fp16": None}),
        *(
            x
            for peer in ("pytorch", "openvino", "standard")
            for x in _mean_and_worst(peer, None, 1)
        ),
    ],
    **_ON_CPU,
)
_CPU_MODIFIED = Suite(
    "modifiers",
    "Dense masks, a learned bias, ALiBi and dropout",
    _in(
        {
            # The GPU's documents and window, at an eighth of the length.
            **_as_masks(
                (375, 15, 65, 512, 4, 112, 256, 188, 8, 97, 312, 104),
                128,
                _CPU_CELLS["d128/full/1024"],
            ),
            "bias": _square(4, K, 8, 64, False, bias=True),
            **_varied(
                {f"d{dim}": _CPU_CELLS[f"d{dim}/causal/1024"] for dim in (64, 128)},
                {name: _MODIFIERS[name] for name in ("alibi", "dropout")},
            ),
        },
        "fp32",
        "bf16",
    ),
    ("unprepared", "plain", "pytorch"),
    [
        *_mean_and_worst("pytorch", None, 1),
        Target("pytorch", 1, ".*/bool", "worst", "unprepared"),
    ],
    only={"unprepared": "bool"},
    **_ON_CPU,
)
_AVX2 = Suite(
    "avx2",
    "The grid's long cases, held to AVX2",
    _in({case: x for case, x in _CPU_CELLS.items() if x.keys >= 2 * K}, "fp32", "bf16"),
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
    _in(_by_shape([_square(1, 4 * K, 32, 128, False)]), "bf16", "fp32"),
    ("pytorch", *_SCALING),
    [Target("pytorch", 1.2), Target("one-thread-peak", None, "fp32", of="peak")],
    group="",
    only=dict.fromkeys(_SCALING, "fp32"),
    **_ON_CPU,
)
_CPU_DECODE = _decode(1, 32 * K)
_CPU_HEADS = _varied(
    _decode(1, 16 * K, dtype="fp16"),
    {
        f"{heads} on {kv_heads}/d{dim}": {"heads": heads, "kv_heads": kv_heads, "dim": dim}
        for heads, kv_heads, dim in (
            (16, 16, 128), (16, 8, 128), (9, 3, 64), (32, 8, 64), (32, 8, 128), (28, 4, 128)
        )
    },
)  # fmt: skip

_CPU = [
    _CPU_GRID,
    _CPU_MODIFIED,
    _AVX2,
    _SERVER,
    _backward(
        _CPU_GRID,
        [
            *_shares_of_peak({"fp32": 0.7, "bf16": 0.6, "fp16": None}),
            *_mean_and_worst("pytorch", None, 1),
        ],
        others=("peak", "pytorch"),
    ),
    _backward(_CPU_MODIFIED),
    *(_backward(x, [replace(t, bound=None) for t in x.targets]) for x in (_AVX2, _SERVER)),
    _gpt(2, 2, "fp32", ("pytorch",), ""),
    *_models(
        Problem(1, 1, 1, 9, 3, 64, dtype="fp32", causal=True),
        {"training": (2, 256), "prefill": (2, 512), "decode": (4, K)},
        padded=1,
    ),
    *_ring(Problem(1, 8 * K, 8 * K, 4, 1, 64, dtype="fp32", causal=True), **_ON_CPU),
    _serving(
        "decode",
        "Decoding, beside the memory's bandwidth",
        {
            **_varied(_in(_CPU_DECODE, *_DTYPES), {"": {}, "heads first": {"heads_first": True}}),
            **_varied(_in(_CPU_DECODE, *_DTYPES), _pages(16)),
            **_varied(
                _CPU_DECODE,
                {f"fp32 queries/{x}": {"dtype": "fp32", "kv_dtype": x} for x in _DTYPES[1:]},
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
    _serving(
        "blocks",
        "Decoding from q8_0 and q4_0, beside fp16",
        _varied(_CPU_HEADS, {x: {"kv_dtype": x} for x in ("q8_0", "q4_0")}),
        ("16-bit",),
        [Target("16-bit", 1.4, "q8_0"), Target("16-bit", None, "q4_0")],
        method="alternate",
    ),
    _serving(
        "invariant",
        "The invariant mode",
        _varied({**_CPU_DECODE, **_prefill(1, K)}, {"fp32": {"dtype": "fp32", "invariant": True}}),
        ("ordinary",),
        [Target("ordinary")],
        method="alternate",
    ),
]

_GPU += _transforms(
    (
        _square(16 // n, n * K, 2 * K // dim, dim, causal)
        for dim, causal, n in product((64, 128), _MASKS, (4, 16))
    ),
    is_gpu=True,
)
_CPU += _transforms(
    (_square(2, n, 4, 64, causal, dtype="fp32") for causal, n in product(_MASKS, (512, K))),
    is_gpu=False,
)

SUITES = {"cuda": _GPU, "cpu": _CPU}
