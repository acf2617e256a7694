"""Arrays in FP8 with their scales, for any array library."""

from typing import Any, NamedTuple, NoReturn

from cattn._library import Cache, NewTokens, type_name
from cattn._modifiers import NUMBERS, spell, spell_dtype

LARGEST_BLOCK = 2**30


class Quantized(NamedTuple):
    """What `quantize` returns. Pass such as q, k and v, or as an FP8 cache and its q.

    An element of `data` stands for itself times its scale. With a `block`, there is a scale for
    each so many tokens: float32 [batch, heads, blocks], or for packed data [heads, blocks]. Without
    one, `scale` is a float, or float32 [heads] or [sequences, heads]. In a cache, the first axis of
    `scale` is that of `data`: it goes by page.
    """

    data: Any  # float8_e4m3fn, in the shape of q, k or v
    scale: Any = 1.0
    block: int | None = None
    rotated: bool = False
    dtype: Any = None  # that it stands for, and that the output gets; by default bfloat16

    @property
    def shape(self) -> Any:
        return self.data.shape

    @property
    def ndim(self) -> Any:
        return self.data.ndim

    @property
    def device(self) -> Any:
        return getattr(self.data, "device", "cpu")


Opened = tuple[Any, Any, int | None, int]
"""What the extension takes for one: data, scale, block, and the dtype's place among NUMBERS"""


def open_checked(x: Quantized) -> Opened:
    return x.data, x.scale, x.block, NUMBERS.index(spell_dtype(x.dtype))


def check_block(name: str, block: object) -> None:
    if isinstance(block, bool) or not isinstance(block, int):
        raise TypeError(f"{name} is {block!r}; it must be an integer or None")
    if not 1 <= block <= LARGEST_BLOCK or block & (block - 1):
        raise ValueError(f"{name} is {block}; it must be a power of two, up to 2**30")


def shape_of_scales(shape: Any, block: int) -> tuple[int, ...]:
    *batch, tokens, heads, _ = shape
    return (*batch, heads, (tokens + block - 1) // block)


def check_input(name: str, x: Any, rotate: bool) -> None:
    """Of `quantize`."""
    if spell_dtype(x.dtype) not in NUMBERS:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be float32, bfloat16 or float16")
    if x.ndim not in (3, 4) or not 1 <= x.shape[-1] <= 512 or (rotate and x.shape[-1] % 2):
        raise ValueError(
            f"{name} has shape {spell(x.shape)}; it must be [batch, tokens, heads, dim] or "
            f"[tokens, heads, dim], with {'an even' if rotate else 'a'} dim of at most 512"
        )


def check_one(name: str, x: Quantized) -> None:
    """Once its data and its scale are arrays, and its dtype is set."""
    if spell_dtype(x.dtype) not in NUMBERS:
        raise TypeError(f"{name}.dtype is {x.dtype!r}; it must be float32, bfloat16 or float16")
    if spell_dtype(x.scale.dtype) != "float32":
        raise TypeError(f"{name}.scale has dtype {x.scale.dtype}; it must be float32")
    _check_shape_of_scale(name, x, x.scale.shape, "sequences")


def _check_shape_of_scale(name: str, x: Quantized, shape: Any, first_axis: str) -> None:
    if x.block is not None:
        check_block(f"{name}.block", x.block)
    if x.ndim not in (3, 4):
        return  # the extension refuses that
    if x.block is None and len(shape) > 2:
        raise ValueError(
            f"{name}.scale has shape {spell(shape)}; without a block it must be [heads] "
            f"or [{first_axis}, heads]"
        )
    if x.block is not None and shape != (wanted := shape_of_scales(x.shape, x.block)):
        raise ValueError(
            f"{name}.scale has shape {spell(shape)}; for blocks of {x.block} it must be "
            f"{spell(wanted)}"
        )


def check_together(q: Quantized, k: Any, v: Any) -> None:
    """Once q's dtype is set."""
    for name, x in (("k", k), ("v", v)):
        if not isinstance(x, Quantized):
            raise TypeError(f"{name} is a {type_name(x)}; it must be a cattn.Quantized, like q")
        if x.dtype is not None and x.dtype != q.dtype:
            raise TypeError(f"{name}.dtype is {x.dtype}; it must be None, or {q.dtype} like q's")
    if q.rotated != k.rotated or v.rotated:
        raise ValueError(
            f"rotated is {q.rotated} for q, {k.rotated} for k and {v.rotated} for v; q and k must "
            "be rotated alike, and v never"
        )
    blocks = [x.block for x in (q, k, v) if x.block is not None]
    if any(block != blocks[0] for block in blocks):
        raise ValueError(
            f"block is {q.block} for q, {k.block} for k and {v.block} for v; those that have "
            "blocks must have the same"
        )


def _block_of_cache(name: str, x: Any) -> int | None:
    """Checks one of two caches. Scales by page are those of the largest block."""
    if not isinstance(x, Quantized):
        raise TypeError(f"{name} is a {type_name(x)}; both caches must be cattn.Quantized")
    if not hasattr(x.data, "ndim"):
        raise TypeError(f"{name}.data is a {type_name(x.data)}; it must be an array")
    if spell_dtype(x.data.dtype) != "float8_e4m3fn":
        raise TypeError(f"{name}.data has dtype {x.data.dtype}; it must be float8_e4m3fn")
    shape = () if isinstance(x.scale, (int, float)) else getattr(x.scale, "shape", ())
    if shape and spell_dtype(x.scale.dtype) != "float32":
        raise TypeError(f"{name}.scale has dtype {x.scale.dtype}; it must be float32")
    _check_shape_of_scale(name, x, shape, "pages")
    return LARGEST_BLOCK if x.block is None and len(shape) == 2 else x.block


def open_caches(q: Any, k: Any, v: Any, cache: Cache, appends: bool) -> tuple[Any, Any, Any, Cache]:
    """Where k or v is a Quantized: q, the data of those two, and `cache` with their scales. An
    append has no q, and may have no v."""
    page_table, cache_rows, k_scale, v_scale, tree_mask, _ = cache
    if k_scale is not None or v_scale is not None:
        raise TypeError("k_scale or v_scale is given; a cattn.Quantized cache has its own scales")
    k_block, v_block = _block_of_cache("k_cache", k), None
    if v is None:
        v = Quantized(None, None)
    else:
        v_block = _block_of_cache("v_cache", v)
    if k.block and v.block and k.block != v.block:
        raise ValueError(
            f"block is {k.block} for k_cache and {v.block} for v_cache; they must agree"
        )
    if v.rotated:
        raise ValueError("v_cache is rotated; only q and k_cache may be")
    if appends and k.rotated:
        raise NotImplementedError("k_cache is rotated; an append cannot rotate the new keys so")
    if k.rotated != (isinstance(q, Quantized) and q.rotated):
        raise ValueError("only one of q and k_cache is rotated; they must be rotated alike")
    if k.rotated:  # the layers take a rotated q for a mistake
        q = Quantized(q.data, q.scale, q.block, False, q.dtype)
    block = k.block or v.block or k_block or v_block
    return q, k.data, v.data, (page_table, cache_rows, k.scale, v.scale, tree_mask, block)


def check_for_cache(q: Quantized, new: NewTokens | None) -> None:
    if q.rotated:
        raise ValueError("q is rotated; k_cache must then be a cattn.Quantized that is rotated too")
    if new is not None:
        raise NotImplementedError("k is given with a quantized q; call cattn.append first")


def backward(*_arguments: object) -> NoReturn:
    raise NotImplementedError("q is a cattn.Quantized, and FP8 has no backward pass")
