"""The suites of a GPU, for attention over a cache."""

from dataclasses import replace

from ..problem import Problem
from ..results import BEST_PEER, Target
from .common import FLASH, K, Problems, decode, mean_and_worst, pages, prefill, serving, varied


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
_DECODES = {case: x for cell in _TABLE for case, x in decode(*cell).items()}
_SMALL_DECODES = "(heads first/)?1 x [18]k"
_MIDDLE = decode(16, 8 * K)
_RAGGED = _MIDDLE["16 x 8k"].with_lengths((1,) * 64, (K,) * 31 + (128 * K,) + (K,) * 32)
_LATENT = replace(_DECODES["64 x 4k"], kv_heads=1, dim=576, value_dim=512, latent=True)


SUITES = [
    serving(
        "decode",
        "Decoding over a contiguous cache",
        varied(_DECODES, {"": {}, "heads first": {"heads_first": True}}),
        FLASH,
        [
            Target("cudnn", 1.1, _SMALL_DECODES),
            Target("cudnn", 0.98, f"(?!{_SMALL_DECODES})"),
            *mean_and_worst(BEST_PEER, None, None),
        ],
    ),
    serving(
        "pages",
        "Shuffled pages",
        {
            **varied(_MIDDLE, pages(16, 1)),
            **prefill(4, 4 * K, interface="cache", page_size=16),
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
    serving(
        "paged-options",
        "Prefill in shuffled pages of 16, with each option",
        _paged_options(),
        ("dense", "16-bit", "fa4", "fa3"),
        [Target("dense", 0.85, "softcap|alibi|tree|mask"), Target("16-bit", 0.8, "fp8")],
        unit="TFLOP/s",
        only={"dense": "^(?!fp8)", "16-bit": "fp8"} | dict.fromkeys(FLASH, "plain|softcap"),
    ),
    serving(
        "ragged",
        "One sequence of 128k among 63 of 1k",
        varied({"": _RAGGED}, pages(16, 256)),
        ("fa4", "fa3"),
        [Target("GB/s", 2800)],
    ),
    serving(
        "drafts",
        "Four drafts for each sequence",
        varied(_MIDDLE, {"chain": {"queries": 4}, "tree": {"queries": 4, "tree": 4}}),
        ("one-token", "fa4", "fa3"),
        [Target("one-token", 1 / 1.15)],
    ),
    serving(
        "fp8-cache",
        "An FP8 cache, with a scale for each head or token",
        varied(decode(16, 8 * K, kv_dtype="fp8"), {"head": {}, "token": {"token_scales": True}}),
        ("16-bit",),
        [Target("16-bit", 1.7, "head"), Target("16-bit", None, "token")],
    ),
    serving(
        "latent",
        "Latent attention in pages of 64",
        {f"{heads} heads": replace(_LATENT, heads=heads, page_size=64) for heads in (16, 128)},
        ("fa3",),
        [Target("GB/s", 2600, "16 ", aim="3000"), Target("TFLOP/s", 450, "128 ", aim="600")],
    ),
    serving(
        "invariant",
        "The invariant mode",
        varied({**decode(1, 8 * K), **_MIDDLE, **prefill(4, 4 * K)}, {"": {"invariant": True}}),
        ("ordinary",),
        [Target("ordinary")],
    ),
]
