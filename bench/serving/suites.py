"""The races, and the targets that each is held to."""

from dataclasses import dataclass, replace
from typing import Literal

from ..cases import DTYPE_BYTES

K = 1024


@dataclass(frozen=True)
class Keys:
    """The contents of a cache, however they are laid out."""

    lengths: tuple[int, ...]
    kv_heads: int = 8
    dim: int = 128
    latent_dim: int = 0  # so many of the keys' first columns are the values
    dtype: str = "bf16"  # or "fp8"

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.dim

    @property
    def bytes(self) -> int:
        element = 1 if self.dtype == "fp8" else DTYPE_BYTES[self.dtype]
        return (
            sum(self.lengths) * self.kv_heads * self.dim * element * (1 if self.latent_dim else 2)
        )


@dataclass(frozen=True)
class Contender:
    """One call on a cache, which is causal."""

    keys: Keys
    by: Literal["cache_attention", "attention", "cudnn", "pytorch", "memory"] = "cache_attention"
    queries: int = 1  # of each sequence
    heads: int = 32
    dtype: str = "bf16"  # q's
    page_size: int = 0  # or 0 for a contiguous cache
    heads_first: bool = False  # in a contiguous cache, each head's tokens lie together
    parents: tuple[int, ...] = ()  # of each query in a tree of drafts, or -1
    invariant: bool = False
    scales_by_token: bool = False  # an FP8 cache's scales are stored once for each token

    @property
    def is_ours(self) -> bool:
        return self.by in ("cache_attention", "attention")

    @property
    def flop(self) -> float:
        keys, queries = self.keys, self.queries
        pairs = sum(queries * (length - (queries - 1) / 2) for length in keys.lengths)
        return 2 * (keys.dim + keys.value_dim) * pairs * self.heads


@dataclass(frozen=True)
class Target:
    """A contender's figure in a unit, or else its speed as a multiple of another contender's."""

    of: str
    measure: str
    least: float | None = None
    aim: str = ""


@dataclass(frozen=True)
class Race:
    name: str
    contenders: dict[str, Contender]
    targets: list[Target]
    rotation_bytes: int = 256 * 2**20  # of the distinct copies that the calls go through


def _even(batch: int, length: int) -> tuple[str, Contender]:
    return f"{batch} x {length // K}k", Contender(Keys((length,) * batch))


def _decode(batch: int, length: int) -> Race:
    name, ours = _even(batch, length)
    is_large = batch * length >= 128 * K
    contenders = {"cattn": ours, "cuDNN": replace(ours, by="cudnn")}
    contenders |= {f"{x} heads first": replace(y, heads_first=True) for x, y in contenders.items()}
    least = 0.98 if is_large else 1.1
    targets = [Target(f"cattn{order}", f"cuDNN{order}", least) for order in ("", " heads first")]
    if is_large:
        targets.append(Target("cattn", "GB/s", aim="3200"))
    elif length == K:
        targets.append(Target("cattn", "microseconds", aim="5"))
    return Race(name, contenders, targets)


def _pages(name: str, ours: Contender) -> Race:
    contenders = {"contiguous": ours} | {
        f"pages of {x}": replace(ours, page_size=x) for x in (16, 1)
    }
    targets = [Target("pages of 16", "contiguous", 0.95), Target("pages of 1", "contiguous", 0.8)]
    return Race(name, contenders, targets)


def _prefill(batch: int, length: int) -> tuple[str, Contender]:
    name, ours = _even(batch, length)
    return f"prefill {name}", replace(ours, by="attention", queries=length)


def _unrotated(race: Race) -> Race:
    """For a prefill, which is bound by arithmetic."""
    return replace(race, rotation_bytes=0)


def _paged_prefill(name: str, dense: Contender) -> Race:
    paged = replace(dense, by="cache_attention", page_size=16)
    targets = [Target("pages of 16", "dense", 0.9)]
    return Race(name, {"dense": dense, "pages of 16": paged}, targets)


def _ragged() -> Race:
    ours = Contender(Keys((K,) * 31 + (128 * K,) + (K,) * 32), page_size=16)
    contenders = {"pages of 16": ours, "pages of 256": replace(ours, page_size=256)}
    return Race("1 x 128k among 63 x 1k", contenders, [Target(x, "GB/s", 2800) for x in contenders])


def _drafts(name: str, one: Contender) -> Race:
    drafts = {
        "four in a chain": replace(one, queries=4),
        "four in a tree": replace(one, queries=4, parents=(-1, 0, 0, 1)),
    }
    return Race(
        name, {"one token": one} | drafts, [Target(x, "one token", 1 / 1.15) for x in drafts]
    )


def _fp8(name: str, bf16: Contender) -> Race:
    fp8 = replace(bf16, keys=replace(bf16.keys, dtype="fp8"))
    contenders = {"bf16": bf16, "fp8": fp8, "fp8 by token": replace(fp8, scales_by_token=True)}
    return Race(name, contenders, [Target("fp8", "bf16", 1.7), Target("fp8 by token", "bf16")])


def _latent() -> Race:
    keys = Keys((4 * K,) * 64, kv_heads=1, dim=576, latent_dim=512)
    contenders = {
        f"{heads} heads": Contender(keys, heads=heads, page_size=64) for heads in (16, 128)
    }
    targets = [Target("16 heads", "GB/s", 2600, "3000"), Target("128 heads", "TFLOP/s", 450, "600")]
    return Race("64 x 4k", contenders, targets)


def _invariant(name: str, ours: Contender) -> Race:
    contenders = {"ordinary": ours, "invariant": replace(ours, invariant=True)}
    return Race(name, contenders, [Target("invariant", "ordinary")])


def _in(dtype: str, ours: Contender) -> Contender:
    return replace(ours, keys=replace(ours.keys, dtype=dtype), dtype=dtype)


def _cpu_decode(dtype: str) -> Race:
    name, ours = _even(1, 32 * K)
    ours = _in(dtype, ours)
    contenders = {
        "cattn": ours,
        "heads first": replace(ours, heads_first=True),
        "pages of 16": replace(ours, page_size=16),
    }
    if dtype != "fp32":
        contenders["fp32 queries"] = replace(ours, dtype="fp32")
    targets = [Target("cattn", "memory", 0.75, "0.9x"), Target("cattn", "PyTorch")]
    targets += [Target(other, "memory") for other in contenders if other != "cattn"]
    contenders["memory"] = replace(ours, by="memory")
    contenders["PyTorch"] = replace(ours, by="pytorch", heads_first=True)
    return Race(f"{dtype} {name}", contenders, targets)


def _cpu_invariant(name: str, ours: Contender) -> Race:
    return _invariant(f"fp32 {name}", _in("fp32", ours))


_DECODE_TABLE = [(1, K), (1, 8 * K), (1, 128 * K), (16, 8 * K), (64, 4 * K), (256, K)]
_MIDDLE = _even(16, 8 * K)
_PREFILL = _prefill(4, 4 * K)

SUITES = {
    "cuda": {
        "decode": [_decode(*cell) for cell in _DECODE_TABLE],
        "pages": [_pages(*_MIDDLE), _unrotated(_paged_prefill(*_PREFILL))],
        "ragged": [_ragged()],
        "drafts": [_drafts(*_MIDDLE)],
        "fp8": [_fp8(*_MIDDLE)],
        "latent": [_latent()],
        "invariant": [
            _invariant(*_even(1, 8 * K)),
            _invariant(*_MIDDLE),
            _unrotated(_invariant(*_PREFILL)),
        ],
    },
    "cpu": {
        "decode": [_cpu_decode(dtype) for dtype in ("fp32", "bf16", "fp16")],
        "invariant": [
            _cpu_invariant(*_even(1, 32 * K)),
            _unrotated(_cpu_invariant(*_prefill(1, K))),
        ],
    },
}
