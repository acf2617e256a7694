"""The attention calls. Each hands its arguments to the layer for q's array library."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar, overload

from cattn import _native
from cattn._fp8 import Quantized
from cattn._layers import find_layer, for_sdpa, for_torch
from cattn._library import Prepared, Sequences, Window
from cattn._modifiers import BlockMask, Summary, gather, refuse_causal_bias


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


Array = TypeVar("Array", bound=_Shaped)
Indices = _Shaped | Sequence[int]
Seed = int | tuple[int, int] | _Shaped

if TYPE_CHECKING:
    from typing_extensions import Unpack

    class Options(TypedDict, total=False):
        causal: bool
        scale: float | None
        window: Window | None
        mask: object
        bias: object
        block_mask: BlockMask | None
        softcap: float | None
        alibi: object
        sinks: object
        dropout: float
        seed: Seed | None
        deterministic: bool
        chunk: int | None
        query_position: int | None
        q_lengths: Indices | None
        k_lengths: Indices | None
        q_starts: Indices | None
        k_starts: Indices | None
        invariant: bool
        out_dtype: object


@overload
def attention(
    q: Quantized,
    k: Quantized,
    v: Quantized,
    *,
    return_lse: bool = ...,
    **options: "Unpack[Options]",
) -> Any: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = ..., **options: "Unpack[Options]"
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **options: "Unpack[Options]"
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **options: "Unpack[Options]"
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    mask: Any = None,
    bias: Any = None,
    block_mask: BlockMask | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Seed | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    chunk: int | None = None,
    query_position: int | None = None,
    q_lengths: Indices | None = None,
    k_lengths: Indices | None = None,
    q_starts: Indices | None = None,
    k_starts: Indices | None = None,
    invariant: bool = False,
    out_dtype: object = None,
) -> Any:
    """Computes dropout(softmax(scores)) v over the visible keys, without storing the scores.

    scores = softcap * tanh(scale * q k^T / softcap) - alibi * |p - j| + bias

    Query i stands at position p = query_position + i among the keys. Key j is visible if every
    rule that is given allows it. A query that sees no key gets an output of 0 and an LSE of -inf.

    Args:
        q: [batch, queries, heads, dim], in float32, bfloat16 or float16, with any strides. For
            FP8, all three are `Quantized`.
        k: [batch, keys, kv_heads, dim], where kv_heads divides heads.
        v: [batch, keys, kv_heads, value_dim].
        causal: Allow only j <= p.
        scale: By default dim ** -0.5.
        window: (left, right) allows p - left <= j <= p + right. None is no bound.
        mask: Allow only where it is true. It is bool and broadcasts to
            [batch, heads, queries, keys], or is the `Summary` of such an array.
        bias: Like mask, but in q's dtype or float32. -inf hides a key.
        block_mask: Allow only the blocks of this `BlockMask` that are true.
        softcap: A number above 0. None and 0 are no cap.
        alibi: Slopes, [heads] or [batch, heads], in q's dtype or float32.
        sinks: [heads], in q's dtype or float32. One more score for each query, which has no value.
        dropout: The share of the weights to drop. The rest are divided by 1 - dropout.
        seed: For dropout: an integer, (seed, offset), or those two as an int64 array on q's device.
            By default it is drawn from PyTorch's generator for that device, or from numpy.random.
        deterministic: Make a GPU's backward pass give the same bits each time, as all else does.
        return_lse: Also return ln(sum(exp(score))), as float32 [batch, heads, queries].
        chunk: Allow only j // chunk == p // chunk.
        query_position: By default the last query stands at the last key. 0 puts the first query
            at the first key, as PyTorch does.
        q_lengths, k_lengths: [batch]; how many tokens each sequence uses. The rest is padding.
        q_starts, k_starts: [batch]; how many of those, at the start, are padding too. Queries and
            keys count from there.
        invariant: Make a query's bits depend only on its own scores and values, so that they are
            the same in any batch and in `cache_attention`. It is slower.
        out_dtype: q's dtype (the default) or float32.

    Returns:
        out or (out, lse), of q's library and device. out is [batch, queries, heads, value_dim].
    """
    sequences = None
    if not (q_lengths is None and k_lengths is None and q_starts is None and k_starts is None):
        sequences = (None, None, q_lengths, k_lengths, q_starts, k_starts)
    rules = (causal, scale, window, chunk, query_position, invariant)
    layer = for_torch.layer if type(q).__module__ == "torch" else find_layer(q)
    if (
        mask is None
        and bias is None
        and block_mask is None
        and softcap is None
        and alibi is None
        and sinks is None
        and not dropout
        and seed is None
    ):
        return layer.forward(q, k, v, sequences, rules, out_dtype, return_lse, deterministic)
    seed = layer.draw_seed(q) if dropout and seed is None else seed
    modifiers = gather(mask, bias, block_mask, softcap, alibi, sinks, dropout, seed)
    return layer.forward_any(
        q, k, v, sequences, rules, modifiers, out_dtype, return_lse, deterministic
    )


@overload
def packed_attention(
    q: Quantized,
    k: Quantized,
    v: Quantized,
    q_offsets: Indices,
    k_offsets: Indices | None = ...,
    *,
    return_lse: bool = ...,
    **options: "Unpack[Options]",
) -> Any: ...
@overload
def packed_attention(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: Indices,
    k_offsets: Indices | None = ...,
    *,
    return_lse: Literal[False] = ...,
    **options: "Unpack[Options]",
) -> Array: ...
@overload
def packed_attention(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: Indices,
    k_offsets: Indices | None = ...,
    *,
    return_lse: Literal[True],
    **options: "Unpack[Options]",
) -> tuple[Array, Array]: ...
@overload
def packed_attention(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: Indices,
    k_offsets: Indices | None = ...,
    *,
    return_lse: bool,
    **options: "Unpack[Options]",
) -> Array | tuple[Array, Array]: ...
def packed_attention(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: Indices,
    k_offsets: Indices | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    mask: Any = None,
    bias: Any = None,
    block_mask: BlockMask | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Seed | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    chunk: int | None = None,
    query_position: int | None = None,
    q_lengths: Indices | None = None,
    k_lengths: Indices | None = None,
    q_starts: Indices | None = None,
    k_starts: Indices | None = None,
    invariant: bool = False,
    out_dtype: object = None,
) -> Any:
    """`attention` for sequences of different lengths, laid end to end.

    q, k, v and the output are [tokens, heads, dim], and the LSE is [heads, tokens]. Sequence s owns
    the tokens from offsets[s] up to offsets[s + 1]; k_offsets defaults to q_offsets. With q_lengths
    or k_lengths it uses only the first of them. Queries that no sequence uses get an output of 0.

    A mask or a bias broadcasts to [sequences, heads, queries, keys], where queries and keys count
    from the start of each sequence, and those axes hold at least the longest. One that several
    sequences share is refused if it spans all the packed tokens, as [tokens, tokens] does.

    Offsets and lengths are read in place if they are int32 on q's device, and otherwise converted.
    """
    if q_offsets is None:
        raise TypeError("q_offsets is None; it must be an array or a list of integers")
    k_offsets = q_offsets if k_offsets is None else k_offsets
    sequences = (q_offsets, k_offsets, q_lengths, k_lengths, q_starts, k_starts)
    rules = (causal, scale, window, chunk, query_position, invariant)
    layer = for_torch.layer if type(q).__module__ == "torch" else find_layer(q)
    if (
        mask is None
        and bias is None
        and block_mask is None
        and softcap is None
        and alibi is None
        and sinks is None
        and not dropout
        and seed is None
    ):
        return layer.forward(q, k, v, sequences, rules, out_dtype, return_lse, deterministic)
    seed = layer.draw_seed(q) if dropout and seed is None else seed
    modifiers = gather(mask, bias, block_mask, softcap, alibi, sinks, dropout, seed)
    return layer.forward_any(
        q, k, v, sequences, rules, modifiers, out_dtype, return_lse, deterministic
    )


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | Summary | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """A stand-in for PyTorch's function of this name, for torch tensors in its layout.

    Args:
        query: [..., heads, queries, dim]. All axes but the last two are optional, and broadcast.
        key: [..., heads, keys, dim].
        value: [..., heads, keys, value_dim].
        attn_mask: Broadcasts to [..., heads, queries, keys]. If it is bool, it allows the keys
            where it is true. If it is in query's dtype or float32, it is added to the scores.
        dropout_p: The share of the weights to drop.
        is_causal: Let query i see only the keys up to i.
        scale: By default dim ** -0.5.
        enable_gqa: Let key and value have any number of heads that divides query's.

    Returns:
        [..., heads, queries, value_dim]. A query that sees no key gets 0.
    """
    out: Array = for_sdpa.layer.attend(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    return out


def summarize(mask_or_bias: _Shaped) -> Summary:
    """Finds the tiles that a mask or a bias hides or leaves alone, as each call otherwise would.

    Pass the result in its place, to any number of calls, for as long as it does not change.
    """
    refuse_causal_bias("mask_or_bias", mask_or_bias)
    summary: Summary = find_layer(mask_or_bias, "mask_or_bias").summarize(mask_or_bias)
    return summary


def _sequences(q_offsets: Any, k_offsets: Any, *lengths_and_starts: Any) -> Sequences:
    if q_offsets is None and k_offsets is not None:
        raise TypeError("k_offsets is given; it needs q_offsets")
    return (q_offsets, q_offsets if k_offsets is None else k_offsets, *lengths_and_starts)


def attention_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    q_offsets: Indices | None = None,
    k_offsets: Indices | None = None,
    *,
    dlse: Array | None = None,
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    dbias: Array | None = None,
    dsinks: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    mask: Any = None,
    bias: Any = None,
    block_mask: BlockMask | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Seed | None = None,
    deterministic: bool = False,
    chunk: int | None = None,
    query_position: int | None = None,
    q_lengths: Indices | None = None,
    k_lengths: Indices | None = None,
    q_starts: Indices | None = None,
    k_starts: Indices | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of `attention`, or with offsets of `packed_attention`, without autograd.

    The weights are recomputed as exp(score - lse). So out and lse may be those of longer rows than
    these keys make up, which gives these keys' part of the gradients. The options that are not
    listed below must be those of the forward pass.

    Args:
        dout: The gradient of out, in q's dtype. If it is float32 like out, it is rounded.
        out, lse: The results of the forward pass.
        dlse: The gradient of lse, in float32.
        dq, dk, dv: Arrays to overwrite in place of new ones, such as views of one packed gradient.
        dbias, dsinks: Arrays like bias and sinks, to overwrite with their gradients.
        seed: The forward's, which dropout needs.

    Returns:
        (dq, dk, dv), in the shapes and the dtype of q, k and v.
    """
    sequences = _sequences(q_offsets, k_offsets, q_lengths, k_lengths, q_starts, k_starts)
    rules = (causal, scale, window, chunk, query_position, False)
    if dropout and seed is None:
        raise TypeError("seed is None; with dropout it must be the one that the forward was given")
    modifiers = gather(mask, bias, block_mask, softcap, alibi, sinks, dropout, seed)
    given, into = (out, lse, dout, dlse), (dq, dk, dv, dbias, dsinks)
    gradients: tuple[Array, Array, Array] = find_layer(q).backward(
        q, k, v, sequences, rules, modifiers, deterministic, given, into
    )
    return gradients


@dataclass(frozen=True)
class Plan:
    """How a call would run."""

    kernel: str  # one of cattn.kernels(device)
    workspace_bytes: int  # all the memory that it needs beyond its inputs and outputs
    tile_queries: int  # the tile of scores that the kernel holds at one time
    tile_keys: int


def plan(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: Indices | None = None,
    k_offsets: Indices | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    mask: Any = None,
    bias: Any = None,
    block_mask: BlockMask | None = None,
    softcap: float | None = None,
    alibi: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Seed | None = None,
    return_lse: bool = False,
    chunk: int | None = None,
    query_position: int | None = None,
    q_lengths: Indices | None = None,
    k_lengths: Indices | None = None,
    q_starts: Indices | None = None,
    k_starts: Indices | None = None,
    invariant: bool = False,
    out_dtype: object = None,
    backward: bool = False,
    with_dbias: bool = False,
    deterministic: bool = False,
) -> Plan:
    """Says how `attention`, or with offsets `packed_attention`, would run, or why it cannot.

    With `backward`, it says that of their backward pass, for contiguous gradients. These include
    that of any sinks, and with `with_dbias` that of the bias.
    """
    sequences = _sequences(q_offsets, k_offsets, q_lengths, k_lengths, q_starts, k_starts)
    rules = (causal, scale, window, chunk, query_position, invariant and not backward)
    if with_dbias and (bias is None or not backward):
        raise ValueError("with_dbias is set; it needs bias and backward=True")
    modifiers = gather(mask, bias, block_mask, softcap, alibi, sinks, dropout, seed)
    arguments: Prepared = find_layer(q).prepare(q, k, v, sequences, rules, modifiers, out_dtype)
    if backward:
        return Plan(*_native.plan_backward(*arguments, deterministic, with_dbias))
    return Plan(*_native.plan_forward(*arguments, return_lse))
