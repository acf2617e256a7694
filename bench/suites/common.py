"""The shapes and the suites that both devices run, at different sizes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..contenders import RANKS
from ..problem import Problem, mask_name
from ..results import Suite, Target

Problems = Mapping[str, Problem]

K = 1024
MASKS = (False, True)
DTYPES = ("fp32", "bf16", "fp16")
FLASH = ("fa4", "fa3", "cudnn")
DOCUMENTS = (3000, 120, 517, 4096, 33, 900, 2048, 1500, 64, 777, 2500, 829)
SHORT_DOCUMENTS = (375, 15, 65, 512, 4, 112, 256, 188, 8, 97, 312, 104)  # an eighth of those


def square(batch: int, length: int, heads: int, dim: int, causal: bool, **more: Any) -> Problem:
    return Problem(batch, length, length, heads, heads, dim, causal=causal, **more)


def by_shape(problems: Iterable[Problem]) -> Problems:
    return {f"d{x.dim}/{mask_name(x.causal)}/{x.keys}": x for x in problems}


def varied(problems: Problems, variants: Mapping[str, Mapping[str, Any]]) -> Problems:
    """Each problem with each of these changes, whose name comes first."""
    return {
        f"{variant}/{case}".strip("/"): replace(problem, **changes)
        for variant, changes in variants.items()
        for case, problem in problems.items()
    }


def in_dtypes(problems: Problems, *dtypes: str) -> Problems:
    return varied(problems, {dtype: {"dtype": dtype} for dtype in dtypes})


def mean_and_worst(other: str, mean: float | None, worst: float | None) -> list[Target]:
    return [Target(other, mean, across="mean"), Target(other, worst, across="worst")]


def backward(suite: Suite, targets: Sequence[Target] | None = None, **changes: Any) -> Suite:
    """vLLM's FlashAttention-3 and OpenVINO have no backward pass."""
    changes.setdefault("others", [x for x in suite.others if x not in ("fa3", "openvino")])
    changes.setdefault("method", {"alternate": "brief"}.get(suite.method, suite.method))
    changes["problems"] = {case: replace(x, backward=True) for case, x in suite.problems.items()}
    changes["targets"] = suite.targets if targets is None else targets
    return replace(suite, direction="backward", **changes)


MODIFIERS: dict[str, dict[str, Any]] = {
    "softcap": {"softcap": 50.0},
    "alibi": {"alibi": True},
    "dropout": {"dropout": 0.1},
    "sinks": {"sinks": True},
}


def as_masks(documents: tuple[int, ...], window: int, full: Problem) -> Problems:
    causal = square(1, sum(documents), full.heads, 128, True)
    sparse = {
        "documents": replace(causal, documents=documents),
        "window": replace(causal, window=window),
    }
    return {
        **{f"{case}/bool": replace(x, mask="bool") for case, x in sparse.items()},
        **{f"{case}/additive": replace(x, mask="additive") for case, x in sparse.items()},
        "random/bool": replace(full, mask="bool", scattered=True),
    }


def decode(batch: int, length: int, **more: Any) -> Problems:
    problem = Problem(batch, 1, length, 32, 8, 128, interface="cache", cold=True, causal=True)
    return {f"{batch} x {length // K}k": replace(problem, **more)}


def prefill(batch: int, length: int, **more: Any) -> Problems:
    problem = Problem(batch, length, length, 32, 8, 128, causal=True)
    return {f"prefill {batch} x {length // K}k": replace(problem, **more)}


def gpt(layers: int, heads: int, dtype: str, peers: Sequence[str], group: str) -> Suite:
    shapes = (square(16 * K // n, n, heads, 64, True, dtype=dtype) for n in (2 * K, 16 * K))
    return Suite(
        "training",
        f"A training step of a GPT with {layers} layers, on 16,384 tokens",
        by_shape(replace(x, work="gpt", layers=layers) for x in shapes),
        peers,
        [Target("ms"), Target("pytorch")],
        "step",
        "ms",
        "backward",
        group,
    )


def transforms(shapes: Iterable[Problem], is_gpu: bool) -> list[Suite]:
    """Standard attention, vmap and JAX take only the shorter length. A CPU has no targets."""

    def bound(value: float) -> float | None:
        return value if is_gpu else None

    cells = by_shape(shapes)
    shortest = min(x.keys for x in cells.values())
    short = {case: x for case, x in cells.items() if x.keys == shortest}
    timing: dict[str, Any] = {} if is_gpu else {"method": "alternate", "unit": "GFLOP/s"}
    unit = timing.get("unit", "TFLOP/s")
    jvp = Suite(
        "jvp",
        "torch.func.jvp with tangents of q, k and v, as six products",
        varied(cells, {"": {"work": "jvp"}}),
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
        varied(short, {"vmap": {"work": "vmap"}}),
        ["direct"],
        [Target("direct", bound(1 / 1.05), "vmap")],
        group="transforms",
        **timing,
    )
    with_row_max = replace(
        mapped,
        problems={**mapped.problems, **varied(cells, {"row max": {"work": "row max"}})},
        targets=[*mapped.targets, Target("direct", bound(1 / 1.1), "row max")],
    )
    in_jax = Suite(
        "jax",
        "Under jax.jit, beside the same call from PyTorch and beside jax.nn",
        varied(short, {"": {"work": "jax"}}),
        ["from-torch", "jax.nn"],
        [Target("from-torch", bound(1 / 1.03)), Target("jax.nn", bound(1))],
        "model",
        unit,
        group="transforms",
        environment={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
    return [jvp, with_row_max, backward(mapped), in_jax, backward(in_jax)]


def models(layer: Problem, sizes: Mapping[str, tuple[int, int]], padded: float) -> list[Suite]:
    """A padded batch's lengths are spread evenly from a quarter of the longest."""
    problems = {}
    for work, (batch, longest) in sizes.items():
        spread = tuple(round(longest * (1 + 3 * i / (batch - 1)) / 4) for i in range(batch))
        for name, keys in [("even", (longest,) * batch), ("padded", spread)]:
            queries = (1,) * batch if work == "decode" else keys
            problems[f"{work}/{name}"] = replace(layer, work=work).with_lengths(queries, keys)
    first = square(1, K, 8, 64, True)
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


def ring(problem: Problem, **changes: Any) -> list[Suite]:
    title = f"Each of {RANKS} ranks of a causal ring, with no communication"
    others = ["fewer-heads", *(f"rank-{rank}" for rank in range(RANKS))]
    suite = Suite("ring", title, by_shape([problem]), others, group="", **changes)
    return [suite, backward(suite, method=suite.method)]


def serving(name: str, title: str, problems: Problems, *rest: Any, **more: Any) -> Suite:
    return replace(
        Suite(name, title, problems, *rest), **{"unit": "us", "group": "serving", **more}
    )


def pages(*sizes: int) -> dict[str, dict[str, int]]:
    return {f"pages of {size}": {"page_size": size} for size in sizes}
