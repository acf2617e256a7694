"""The suites: which cases each one has, whom cattn races in it, and how they are timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from . import recorded
from .cases import DTYPE_BYTES, Case, square


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    method: str  # a key of timing.METHODS
    cases: Sequence[Case]
    peers: Sequence[str] = ()  # keys of contenders.CONTENDERS
    slow_peers: Sequence[str] = ()  # slow to start, so they run only on request
    multiples: Mapping[str, float] = field(default_factory=dict)  # best peer / cuDNN, recorded
    by_default: bool = True
    # Which cases a peer enters, if not all.
    only: Mapping[str, Callable[[Case], object]] = field(default_factory=dict)
    # What is set for the process that measures, and how the name of cattn's kernel must then start.
    environment: Mapping[str, str] = field(default_factory=dict)
    kernels: str = ""

    def peers_in(self, case: Case) -> list[str]:
        return [peer for peer in self.peers if peer not in self.only or self.only[peer](case)]


_MASKS = (False, True)
_DOCUMENTS = (3000, 120, 517, 4096, 33, 900, 2048, 1500, 64, 777, 2500, 829)

_SPARSE = (
    Case("documents", 1, 16384, 16384, 16, 16, 128, causal=True, documents=_DOCUMENTS),
    Case("window", 1, 16384, 16384, 16, 16, 128, causal=True, window=1024),
)

# Name, batch, queries, keys, heads, KV heads, head dimension.
_AWKWARD = (
    Case("clip-l/text", 256, 77, 77, 12, 12, 64, causal=True),
    Case("vit-b16", 128, 197, 197, 12, 12, 64),
    Case("vit-h14", 64, 257, 257, 16, 16, 80),
    Case("siglip/so400m", 32, 729, 729, 16, 16, 72),
    Case("whisper/encoder", 16, 1500, 1500, 20, 20, 64),
    Case("sd1.5/cross", 8, 4096, 77, 8, 8, 40),  # a 512 x 512 image attends to its prompt
    Case("sd1.5/deep", 16, 560, 560, 8, 8, 160),  # the third level, for a 640 x 896 image
    Case("sd3/joint", 2, 4429, 4429, 24, 24, 64),  # 4,096 image tokens and 333 of text
    Case("phi-3/mini", 2, 3000, 3000, 32, 32, 96, causal=True),
    Case("llama-3.2/3b", 8, 1100, 1100, 24, 8, 128, causal=True),
    Case("qwen2.5/7b", 1, 5000, 5000, 28, 4, 128, causal=True),
    Case("qwen3/235b", 4, 700, 700, 64, 4, 128, causal=True),
)

_GPU_GRID = Suite(
    "grid",
    "The grid: 16,384 tokens in the batch, heads x d = 2,048",
    "burst",
    [
        square(16384 // length, length, 2048 // dim, dim, causal)
        for dim, causal, length in product((64, 128, 256), _MASKS, recorded.GRID_LENGTHS)
    ],
    peers=("cudnn", "fa2"),
    multiples=recorded.GRID_FORWARD,
)
_GPU_SPARSE = Suite(
    "sparse",
    "12 packed documents, and a window of 1,024 keys",
    "burst",
    _SPARSE,
    slow_peers=("flex", "cudnn"),
)
_GPU_AWKWARD = Suite(
    "awkward", "Awkward shapes from real models", "burst", _AWKWARD, peers=("cudnn",)
)

_MODIFIERS: dict[str, dict[str, Any]] = {
    "softcap": {"softcap": 50.0},
    "alibi": {"alibi": True},
    "dropout": {"dropout": 0.1},
    "sinks": {"sinks": True},
}


def _as_masks(sparse: Sequence[Case], full: Case) -> list[Case]:
    return [
        *(replace(case, name=f"{case.name}/bool", dense="bool") for case in sparse),
        *(replace(case, name=f"{case.name}/additive", dense="additive") for case in sparse),
        replace(full, name="random/bool", dense="bool", scattered=True),
    ]


def _is_boolean(case: Case) -> bool:
    """For an additive mask, a peer would make the very same call again."""
    return case.dense == "bool"


def _modified(shapes: Sequence[Case], *names: str) -> list[Case]:
    return [
        replace(case, name=f"{name}/d{case.dim}", **_MODIFIERS[name])
        for name, case in product(names, shapes)
    ]


_GPU_MASKS = Suite(
    "masks",
    "The documents, the window and a random half of the keys, each given as a dense mask",
    "burst",
    _as_masks(_SPARSE, square(4, 4096, 16, 128, False)),
    peers=("unprepared", "plain", "flex", "cudnn"),
    only={"flex": _is_boolean, "cudnn": _is_boolean},
)
_GPU_BIAS = Suite(
    "bias",
    "A learned bias that the batch shares",
    "burst",
    [Case("bias", 8, 2048, 2048, 16, 16, 64, bias=True)],
    peers=("plain", "cudnn", "efficient"),
)
_GPU_MODIFIERS = Suite(
    "modifiers",
    "Soft cap, ALiBi, dropout and sinks, on the grid's causal cells of length 4,096",
    "burst",
    _modified([square(4, 4096, 2048 // dim, dim, True) for dim in (64, 128)], *_MODIFIERS),
    peers=("plain", "flex", "cudnn"),
    only={"flex": lambda case: case.softcap or case.alibi, "cudnn": lambda case: case.dropout},
)

_GPU_FP32 = Suite(
    "fp32",
    "fp32: batch 8, 16 heads",
    "burst",
    [square(8, 2048, 16, dim, causal, "fp32") for dim, causal in product((64, 128), _MASKS)],
    peers=("efficient",),
)
_GPU_WIDE = Suite(
    "wide",
    "A head dimension of 512: batch 1, 8 heads",
    "burst",
    [square(1, 4096, 8, 512, causal) for causal in _MASKS],
    peers=("efficient",),
)
_GPU_FP8 = Suite(
    "fp8",
    "FP8, with a scale for each head or token, on the grid's cells of length 16,384",
    "burst",
    [
        replace(case, name=f"{scaled}/{case.name}", fp8=scaled)
        for scaled in ("head", "token")
        for case in _GPU_GRID.cases
        if case.keys == 16384
    ],
    peers=("quantizing", "plain"),
)
_GPU_PORTABLE = [
    Suite(
        name,
        f"The grid with the portable kernels, in {kibibytes} KiB of shared memory",
        "burst",
        _GPU_GRID.cases,
        peers=("fa2",),
        by_default=False,
        environment={"CATTN_CUDA_ARCH": architecture},
        kernels="sm80_",
    )
    for name, architecture, kibibytes in [("portable", "sm_80", 163), ("portable-99", "sm_86", 99)]
]

_GPU_FORWARD = (
    _GPU_GRID,
    Suite(
        "standard",
        "Against standard attention: batch 8, 16 heads",
        "burst",
        [square(8, length, 16, 64, False) for length in (1024, 2048, 4096, 8192)],
        peers=("standard",),
    ),
    _GPU_SPARSE,
    _GPU_AWKWARD,
    Suite(
        "host",
        "Host time of a small call from Python",
        "host",
        [square(1, 128, 8, 64, False)],
        peers=("pytorch",),
    ),
    Suite(
        "long",
        "Memory as length grows",
        "once",
        [square(1, 4**power, 2, 128, True) for power in range(6, 11)],
    ),
    Suite(
        "sustained",
        "Under sustained load: batch 2, 16 heads",
        "sustained",
        [square(2, 8192, 16, 128, causal) for causal in _MASKS],
        peers=("cudnn",),
        multiples=recorded.SUSTAINED_FORWARD,
        by_default=False,
    ),
    _GPU_MASKS,
    _GPU_BIAS,
    _GPU_MODIFIERS,
    _GPU_FP32,
    _GPU_WIDE,
    _GPU_FP8,
    *_GPU_PORTABLE,
)

_CPU_GRID = Suite(
    "grid",
    "The grid: batch 1, 8 heads",
    "alternate",
    [
        square(1, length, 8, dim, causal, dtype)
        for dtype, dim, causal, length in product(
            DTYPE_BYTES, (64, 128), _MASKS, (512, 1024, 2048, 4096)
        )
    ],
    peers=("peak", "openvino", "pytorch", "standard"),
)

_CPU_AVX2 = Suite(
    "avx2",
    "The grid's long cases, held to AVX2",
    "alternate",
    [case for case in _CPU_GRID.cases if case.keys >= 2048 and case.dtype != "fp16"],
    peers=("peak",),
    by_default=False,
    environment={"CATTN_CPU_LEVEL": "avx2"},
    kernels="avx2_",
)
_SCALING = ("one-thread", "peak", "one-thread-peak")
_CPU_SERVER = Suite(
    "server",
    "For many cores: batch 1, 32 heads",
    "alternate",
    [square(1, 4096, 32, 128, False, dtype) for dtype in ("bf16", "fp32")],
    peers=("pytorch", *_SCALING),
    by_default=False,
    only=dict.fromkeys(_SCALING, lambda case: case.dtype == "fp32"),
)

# The GPU's, at an eighth of the length.
_SHORT_DOCUMENTS = (375, 15, 65, 512, 4, 112, 256, 188, 8, 97, 312, 104)
_SHORT_SPARSE = (
    Case("documents", 1, 2048, 2048, 8, 8, 128, causal=True, documents=_SHORT_DOCUMENTS),
    Case("window", 1, 2048, 2048, 8, 8, 128, causal=True, window=128),
)

_CPU_MODIFIERS = Suite(
    "modifiers",
    "Dense masks, a learned bias, ALiBi and dropout",
    "alternate",
    [
        replace(case, name=f"{dtype}/{case.name}", dtype=dtype)
        for dtype in ("fp32", "bf16")
        for case in (
            *_as_masks(_SHORT_SPARSE, square(1, 1024, 8, 128, False)),
            Case("bias", 4, 1024, 1024, 8, 8, 64, bias=True),
            *_modified([square(1, 1024, 8, dim, True) for dim in (64, 128)], "alibi", "dropout"),
        )
    ],
    peers=("unprepared", "plain", "pytorch"),
    only={"unprepared": lambda case: case.dense},
)


def _backward(suite: Suite, **changes: Any) -> Suite:
    return replace(suite, cases=[replace(case, backward=True) for case in suite.cases], **changes)


def _training(layers: int, heads: int, dtype: str, peers: Sequence[str]) -> Suite:
    title = f"A training step of a GPT with {layers} layers, on 16,384 tokens"
    shapes = (square(16384 // length, length, heads, 64, True) for length in (2048, 16384))
    cases = [replace(case, layers=layers, dtype=dtype) for case in shapes]
    return Suite("training", title, "step", cases, peers)


_GPU_BACKWARD = (
    _backward(_GPU_GRID, multiples=recorded.GRID_BACKWARD),
    _backward(_GPU_SPARSE),
    _backward(_GPU_AWKWARD),
    Suite(
        "deterministic",
        "The deterministic mode beside cattn's ordinary one",
        "burst",
        [replace(square(4, 4096, 16, 128, True), backward=True, deterministic=True)],
        peers=("ordinary",),
    ),
    _backward(_GPU_MASKS, peers=("unprepared", "plain", "flex"), only={"flex": _is_boolean}),
    _backward(_GPU_BIAS, peers=("plain", "efficient")),  # cuDNN has no gradient for a bias
    _backward(_GPU_MODIFIERS),
    *map(_backward, (_GPU_FP32, _GPU_WIDE, *_GPU_PORTABLE)),
    _training(12, 12, "bf16", peers=("pytorch", "cudnn")),
)

_CPU_BACKWARD = (
    _backward(_CPU_GRID, method="brief", peers=("peak", "pytorch")),
    *(_backward(suite, method="brief") for suite in (_CPU_MODIFIERS, _CPU_AVX2, _CPU_SERVER)),
    replace(_training(2, 2, "fp32", peers=("pytorch",)), by_default=False),
)

DEVICES = ("cuda", "cpu")
DIRECTIONS = ("forward", "backward")

SUITES: dict[tuple[str, str], Sequence[Suite]] = {
    ("cuda", "forward"): _GPU_FORWARD,
    ("cuda", "backward"): _GPU_BACKWARD,
    ("cpu", "forward"): (_CPU_GRID, _CPU_MODIFIERS, _CPU_AVX2, _CPU_SERVER),
    ("cpu", "backward"): _CPU_BACKWARD,
}
