"""Quantising to FP8, and from a `Quantized` to the fields of a problem."""

from typing import Any, overload

from cattn._errors import NUMBERS, broadcasts, dtype_name, spell, type_name
from cattn._fields import Problem, shape
from cattn._records import Quantized, Shaped
from cattn.arrays import check_scale, layer_of

_LARGEST_BLOCK = 2**30  # it holds any tensor's tokens
_WIDEST = 576


@overload
def quantize(q: Shaped, *, rotate: bool = ..., block: int | None = ...) -> Quantized: ...
@overload
def quantize(
    q: Shaped, k: Shaped, v: Shaped, *, rotate: bool = ..., block: int | None = ...
) -> tuple[Quantized, Quantized, Quantized]: ...
def quantize(
    q: Shaped,
    k: Shaped | None = None,
    v: Shaped | None = None,
    *,
    rotate: bool = False,
    block: int | None = 1,
) -> Quantized | tuple[Quantized, Quantized, Quantized]:
    """Rounds q, k and v to FP8, with scales, for any of the attention calls. It has no gradients.

    Args:
        q, k, v: [batch, tokens, heads, dim] or [tokens, heads, dim]. One array may come alone:
            the queries for a cache, or a cache itself.
        rotate: First turn q and k by a Hadamard matrix. That leaves their products as they are,
            and spreads each outlier over its row.
        block: The tokens of a head that share a scale: a power of two, or None for all of them,
            with which attention is fastest. A block knows nothing of sequences, so for a padded
            or packed batch keep it at 1. A cache that will be appended to needs 1.

    Returns:
        A `Quantized` for each that is given.
    """
    if block is not None:
        _check_block("block", block)
    if not isinstance(rotate, bool):
        raise TypeError(f"rotate is {rotate!r}; it must be True or False")
    if (k is None) != (v is None):
        raise TypeError("only one of k and v is given; give both, or q alone")
    layer = layer_of(q)

    def one(name: str, given: object, turn: bool) -> Quantized:
        x = layer.expect_array(name, given, "q")
        _check_input(name, x, turn)
        data, scale = layer.quantize(name, x, block or _LARGEST_BLOCK, turn)
        if block is None and scale.shape[-1] == 1:  # without tokens there is no scale
            return Quantized(data, scale[..., 0], None, turn, x.dtype, True)
        return Quantized(data, scale, block or _LARGEST_BLOCK, turn, x.dtype, block != 1)

    if k is None:
        return one("q", q, rotate)
    return one("q", q, rotate), one("k", k, rotate), one("v", v, False)


def shape_of_scales(data_shape: tuple[int, ...], block: int) -> tuple[int, ...]:
    *batch, tokens, heads, _ = data_shape
    return (*batch, heads, (tokens + block - 1) // block)


def _check_block(name: str, block: object) -> None:
    if isinstance(block, bool) or not isinstance(block, int):
        raise TypeError(f"{name} is {block!r}; it must be an integer or None")
    if not 1 <= block <= _LARGEST_BLOCK or block & (block - 1):
        raise ValueError(f"{name} is {block}; it must be a power of two, up to 2**30")


def _check_input(name: str, x: Any, rotate: bool) -> None:
    """Its results are allocated before the library sees it."""
    if dtype_name(x.dtype.type if hasattr(x, "flags") else x.dtype) not in NUMBERS:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be float32, bfloat16 or float16")
    if x.ndim not in (3, 4) or not 1 <= x.shape[-1] <= _WIDEST or (rotate and x.shape[-1] % 2):
        raise ValueError(
            f"{name} has shape {spell(x.shape)}; it must be [batch, tokens, heads, dim] or "
            f"[tokens, heads, dim], with {'an even' if rotate else 'a'} dim of at most {_WIDEST}"
        )


def _check(name: str, x: Quantized) -> None:
    """The library would broadcast a scale that lacks its blocks."""
    if not hasattr(x.data, "ndim"):
        raise TypeError(f"{name}.data is a {type_name(x.data)}; it must be an array")
    if dtype_name(x.data.dtype) != "float8_e4m3fn":
        raise TypeError(f"{name}.data has dtype {x.data.dtype}; it must be float8_e4m3fn")
    sizes: tuple[int, ...] = ()
    if isinstance(x.scale, (int, float)):
        check_scale(f"{name}.scale", x.scale)
    else:
        sizes = shape(x.scale)
    if sizes and not dtype_name(x.scale.dtype).endswith(("float32", "f4")):
        raise TypeError(f"{name}.scale has dtype {x.scale.dtype}; it must be float32")
    if x.block is not None:
        _check_block(f"{name}.block", x.block)
    if x.ndim not in (3, 4):
        return  # the extension refuses that
    is_cache, wanted = name.endswith("_cache"), ""
    if x.block is not None:
        if sizes != shape_of_scales(x.shape, x.block):
            wanted = (
                f"for blocks of {x.block} it must be {spell(shape_of_scales(x.shape, x.block))}"
            )
    elif is_cache and not broadcasts(sizes, (x.shape[0], x.shape[-2])):
        wanted = "without a block it must be [kv_heads] or [pages, kv_heads]"
    elif len(sizes) > 2:
        wanted = "without a block it must be [heads] or [sequences, heads]"
    if wanted:
        raise ValueError(f"{name}.scale has shape {spell(sizes)}; {wanted}")


def _open_tokens(problem: Problem, name: str) -> None:
    x = problem[name]
    _check(name, x)
    problem[name], problem[f"{name}_scale"] = x.data, 1.0 if x.scale is None else x.scale
    if x.block is not None:
        problem[f"{name}_block"] = x.block


def _open_keys_and_values(problem: Problem, q: Quantized) -> None:
    k, v, dtype = problem["k"], problem["v"], problem["dtype"]
    for name, x in (("k", k), ("v", v)):
        if not isinstance(x, Quantized):
            raise TypeError(f"{name} is a {type_name(x)}; it must be a cattn.Quantized, like q")
        if x.dtype is not None and dtype_name(x.dtype) != dtype_name(dtype):
            raise TypeError(f"{name}.dtype is {x.dtype}; it must be None, or {dtype} like q's")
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
    _open_tokens(problem, "k")
    _open_tokens(problem, "v")


def _open_caches(problem: Problem, is_q_rotated: bool) -> None:
    if "k_scale" in problem or "v_scale" in problem:
        raise TypeError("k_scale or v_scale is given; a cattn.Quantized cache has its own scales")
    caches = {side: problem[f"{side}_cache"] for side in "kv" if f"{side}_cache" in problem}
    for side, x in caches.items():
        if not isinstance(x, Quantized):
            raise TypeError(
                f"{side}_cache is a {type_name(x)}; both caches must be cattn.Quantized"
            )
        _check(f"{side}_cache", x)
    blocks = [x.block for x in caches.values() if x.block is not None]
    if blocks and blocks[0] != blocks[-1]:
        raise ValueError(
            f"block is {blocks[0]} for k_cache and {blocks[1]} for v_cache; they must agree"
        )
    if "v" in caches and caches["v"].rotated:
        raise ValueError("v_cache is rotated; only q and k_cache may be")
    if "k" in problem and caches["k"].rotated:
        raise NotImplementedError("k_cache is rotated; an append cannot rotate the new keys so")
    if caches["k"].rotated != is_q_rotated:
        raise ValueError("only one of q and k_cache is rotated; they must be rotated alike")
    for side, x in caches.items():
        if x.fitted and "k" in problem:
            raise ValueError(
                f"{side}_cache was quantized with block={x.block}, which leaves no room in its "
                "scales, so new tokens would saturate. Quantize it with block=1, and an append "
                "finds each token's scale; or choose scales that have room, and pass "
                "cattn.Quantized(data, scale, block)"
            )
        problem[f"{side}_cache"] = x.data
        if x.scale is not None:
            is_found = x.block == 1 and side in problem
            problem[f"found_{side}_scale" if is_found else f"{side}_scale"] = x.scale
        if x.block is None and not isinstance(x.scale, (int, float)) and len(shape(x.scale)) == 2:
            blocks.append(_LARGEST_BLOCK)  # scales by page
    if blocks:
        problem["cache_scale_block"] = blocks[0]


def open_quantized(problem: Problem) -> None:
    """Replaces each `Quantized` with its data and the fields of its scales."""
    q, is_rotated = problem.get("q"), False
    if type(q) is Quantized:
        if "dout" in problem:
            raise NotImplementedError("q is a cattn.Quantized, and FP8 has no backward pass")
        layer, is_rotated = layer_of(q.data, "q.data"), q.rotated
        problem["dtype"] = layer.BFLOAT16 if q.dtype is None else q.dtype
        if dtype_name(problem["dtype"]) not in NUMBERS:
            raise TypeError(f"q.dtype is {q.dtype!r}; it must be float32, bfloat16 or float16")
        _open_tokens(problem, "q")
        if "k_cache" not in problem:
            _open_keys_and_values(problem, q)
            return
        if "k" in problem:
            raise NotImplementedError("k is given with a quantized q; call cattn.append first")
    if type(problem.get("k_cache")) is Quantized or type(problem.get("v_cache")) is Quantized:
        _open_caches(problem, is_rotated)
    elif is_rotated:
        raise ValueError("q is rotated; k_cache must then be a cattn.Quantized that is rotated too")
