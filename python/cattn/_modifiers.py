"""Masks, biases and the other modifiers of scores and weights, for any array library."""

import functools
import operator
from typing import Any, NamedTuple

from cattn._library import Modifiers, Sequences, type_name

NUMBERS = ("float32", "bfloat16", "float16")


class Summary(NamedTuple):
    """What `summarize` returns. Pass it as `mask` or `bias`, in place of its tensor."""

    tensor: Any
    data: Any  # bytes on the tensor's device, in a format that is private to this release


class BlockMask(NamedTuple):
    """A mask with one bool for each block of scores. The last blocks may be cut short."""

    blocks: Any  # broadcasts to [batch, heads, blocks of queries, blocks of keys]
    size: int | tuple[int, int]  # a block's queries and keys; multiples of 64 are fastest


def _integer(name: str, value: Any, wanted: str) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, bool) or hasattr(value, "__dlpack__") or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; it must be {wanted}")
    return operator.index(value)


def _refuse_bool(name: str, value: object) -> None:
    """True would count as 1, which is a valid cap and a valid rate."""
    if type(value).__name__ in ("bool", "bool_"):  # NumPy's too
        raise TypeError(f"{name} is {value}; it must be a number")


def is_causal_bias(x: object) -> bool:
    """PyTorch's CausalBias is a tensor in name only: its shape and its memory mean nothing."""
    return type(x).__name__ == "CausalBias"  # its module is slow to import


def refuse_causal_bias(name: str, x: object) -> None:
    if is_causal_bias(x):
        raise TypeError(
            f"{name} is a CausalBias, which holds no values; use causal=True, with "
            "query_position=0 for the upper left, or cattn.scaled_dot_product_attention"
        )


def _is_pair(value: object) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2


def _open_block_mask(block_mask: object) -> tuple[Any, int, int]:
    if block_mask is None:
        return None, 0, 0
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask is a {type_name(block_mask)}; it must be a cattn.BlockMask")
    if block_mask.blocks is None:
        raise TypeError("block_mask.blocks is None; it must be an array")
    size: Any = block_mask.size
    queries, keys = [
        _integer("block_mask.size", x, "an integer or (queries, keys)")
        for x in (size if _is_pair(size) else (size, size))
    ]
    return block_mask.blocks, queries, keys


def _signed_word(value: object) -> int:
    """The same 64 bits as a signed integer, which is all that PyTorch's operators take."""
    word = _integer("seed", value, "an integer, (seed, offset), an int64 array [2] or None")
    if not -(2**63) <= word < 2**64:
        raise ValueError(f"seed is {word}; it must fit in 64 bits")
    return word if word < 2**63 else word - 2**64


def _open_seed(seed: Any) -> tuple[Any, int, int]:
    if seed is None:
        return None, 0, 0
    if _is_pair(seed):
        return None, _signed_word(seed[0]), _signed_word(seed[1])
    if not isinstance(seed, int) and hasattr(seed, "__dlpack__"):
        return seed, 0, 0
    return None, _signed_word(seed), 0


def gather(
    mask: Any,
    bias: Any,
    block_mask: Any,
    softcap: Any,
    alibi: Any,
    sinks: Any,
    dropout: Any,
    seed: Any,
) -> Modifiers | None:
    """From the arguments of a public call."""
    if not dropout and mask is bias is block_mask is softcap is alibi is sinks is None:
        if seed is not None:
            _open_seed(seed)  # to refuse what is none
        return None
    dropout = dropout or 0.0
    _refuse_bool("softcap", softcap)
    _refuse_bool("dropout", dropout)
    mask, mask_summary = mask if isinstance(mask, Summary) else (mask, None)
    bias, bias_summary = bias if isinstance(bias, Summary) else (bias, None)
    refuse_causal_bias("mask", mask)
    refuse_causal_bias("bias", bias)
    blocks, queries, keys = _open_block_mask(block_mask)
    seed_array, seed, offset = _open_seed(seed)
    arrays = (bias, sinks, alibi, bias_summary, mask, mask_summary, blocks, seed_array)
    return Modifiers(*arrays, queries, keys, softcap, dropout, seed, offset)


def spell_dtype(dtype: object) -> str:
    """The same for NumPy and PyTorch."""
    return str(dtype).removeprefix("torch.")


dtype_name = functools.cache(spell_dtype)  # faster, but torch.compile warns of a cache


def _device(x: object) -> object:
    return getattr(x, "device", "cpu")


def spell(shape: Any) -> str:
    return f"[{', '.join(map(str, shape))}]"


def broadcasts(shape: tuple[int, ...], target: tuple[int | str, ...]) -> bool:
    """A word in the target stands for a size that only the library can find."""
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        if size != 1 and size != wanted and not isinstance(wanted, str):
            return False
    return len(shape) <= len(target)


def _allowed_dtypes(name: str, q_dtype: str) -> tuple[str, ...]:
    if name in ("mask", "block_mask"):
        return ("bool",)
    numbers = ("float32",) if q_dtype == "float32" else (q_dtype, "float32")
    return ("bool", *numbers) if name == "attn_mask" else numbers


def check_array(name: str, x: Any, target: tuple[int | str, ...], axes: str, q: Any) -> None:
    """Of a modifier that must broadcast to `target`, whose axes have the names `axes`."""
    dtype, fault = dtype_name(x.dtype), ""
    kind: type[Exception] = ValueError
    allowed = _allowed_dtypes(name, dtype_name(q.dtype))
    if dtype not in allowed:
        kind = ValueError if dtype in NUMBERS and "float32" in allowed else TypeError
        fault = f"be {' or '.join(allowed)}"
        if name == "mask" and "float" in dtype:
            fault += " (a mask that is added goes in bias=)"
        if name == "bias" and dtype == "bool":
            fault += " (a boolean mask goes in mask=)"
        fault += " and "
    if _device(x) != _device(q):
        fault += f"be on {_device(q)} and "
    if fault or not broadcasts(x.shape, target):
        raise kind(
            f"{name} has shape {spell(x.shape)} and is {dtype} on {_device(x)}; "
            f"it must {fault}broadcast to {spell(target)}, which is [{axes}]"
        )


def _count_blocks(tokens: tuple[int | str, ...], m: Modifiers) -> list[int | str]:
    size = (m.block_queries, m.block_keys)
    if not 1 <= min(size) <= max(size) <= 10**9:
        raise ValueError(f"block_mask.size is {size}; each must be from 1 to {10**9}")
    return [
        f"{count} / {each}" if isinstance(count, str) else -(-count // each)
        for count, each in zip(tokens, size, strict=True)
    ]


def _is_vector(offsets: Any) -> bool:
    return getattr(offsets, "ndim", 1) == 1 and len(offsets) > 0


def _refuse_packed_axes(name: str, x: Any, q: Any, k: Any) -> None:
    """The library would take such a tensor, and give every sequence its top left corner."""
    sequences, _, queries, keys = (1, 1, 1, 1, *x.shape)[-4:]
    if sequences == 1 and (1 < queries == q.shape[0] or 1 < keys == k.shape[0]):
        raise ValueError(
            f"{name} has shape {spell(x.shape)}, which spans all the packed tokens, "
            f"{spell((q.shape[0], k.shape[0]))}; it must broadcast to [sequences, heads, most "
            "queries, most keys], where queries and keys count from the start of each sequence. "
            f"Give each sequence its own part, or pass this {name} to cattn.attention with a batch "
            "of 1. If all sequences are to share its top left corner, expand it along their axis"
        )


def check_sinks(sinks: Any, q: Any) -> None:
    if q.ndim >= 3 and sinks.shape != (q.shape[-2],):
        raise ValueError(
            f"sinks has shape {spell(sinks.shape)}; it must be [{q.shape[-2]}], which is [heads]"
        )


def check(q: Any, k: Any, sequences: Sequences | None, m: Modifiers) -> None:
    """The library checks these too, but knows them only with the four axes that it is given."""
    offsets = None if sequences is None else sequences[0]
    rank = 4 if offsets is None else 3
    if q.ndim != rank or k.ndim != rank or (rank == 3 and not _is_vector(offsets)):
        return  # the extension refuses those
    heads = q.shape[-2]
    if offsets is None:
        batch, first, tokens = q.shape[0], "batch", (q.shape[1], k.shape[1])
    else:
        batch, first, tokens = len(offsets) - 1, "sequences", ("most queries", "most keys")
    for name, x in (("mask", m.mask), ("bias", m.bias)):
        if x is not None:
            check_array(name, x, (batch, heads, *tokens), f"{first}, heads, queries, keys", q)
            if offsets is not None and batch > 1:
                _refuse_packed_axes(name, x, q, k)
    if m.block_mask is not None:
        axes = f"{first}, heads, blocks of queries, blocks of keys"
        check_array("block_mask", m.block_mask, (batch, heads, *_count_blocks(tokens, m)), axes, q)
    if m.alibi is not None:
        check_array("alibi", m.alibi, (batch, heads), f"{first}, heads", q)
    if m.sinks is not None:
        check_sinks(m.sinks, q)
        check_array("sinks", m.sinks, (heads,), "heads", q)


def check_gradient(name: str, gradient: Any, of: Any) -> None:
    """Of dq, dbias or the like, if it is given."""
    if gradient is None:
        return
    if of is None:
        raise ValueError(f"{name} is given; it needs {name[1:]}")
    if (gradient.shape, gradient.dtype, _device(gradient)) != (of.shape, of.dtype, _device(of)):
        raise ValueError(
            f"{name} must have the shape, dtype and device of {name[1:]}: "
            f"{spell(of.shape)}, {of.dtype} and {_device(of)}, "
            f"not {spell(gradient.shape)}, {gradient.dtype} and {_device(gradient)}"
        )
