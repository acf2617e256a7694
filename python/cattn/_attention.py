"""The attention calls. Each states a problem, and hands it to the layer for q's array library."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, cast, overload

from cattn._errors import check_like, dtype_name, spell
from cattn._fields import LEARNED_ADDENDS, Problem
from cattn._functions.fields import new_summary, open_function
from cattn._options import (
    AttentionOptions,
    AttentionStatistics,
    BackwardOptions,
    Indices,
    JvpOptions,
    MaskMod,
    ScoreMod,
    SummaryOptions,
    list_options,
)
from cattn._problem import Call, lacks_seed, refuse_causal_bias
from cattn._records import Array, MaskModSummary, Quantized, Shaped, Summary
from cattn.arrays import layer_of, on_first_use, torch_layer

if TYPE_CHECKING:
    from typing_extensions import Unpack

ATTENTION = Call("attention", AttentionStatistics)
PACKED_ATTENTION = Call("packed_attention", AttentionStatistics)
ATTENTION_BACKWARD = Call("attention_backward", BackwardOptions)
ATTENTION_JVP = Call("attention_jvp", JvpOptions)
PLAN = Call("plan", AttentionOptions)
SUMMARIZE_MASK_MOD = Call("summarize_mask_mod", SummaryOptions)

_sdpa = on_first_use("cattn.torch.sdpa")
_flex = on_first_use("cattn.torch.flex")


@overload
def attention(
    q: Quantized,
    k: Quantized,
    v: Quantized,
    *,
    return_lse: bool = ...,
    **options: "Unpack[AttentionOptions]",
) -> Any: ...
@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: Literal[False] = ...,
    **options: "Unpack[AttentionOptions]",
) -> Array: ...
@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: Literal[True],
    **options: "Unpack[AttentionOptions]",
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **options: "Unpack[AttentionOptions]"
) -> Array | tuple[Array, Array]: ...
@overload
def attention(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    *,
    return_lse: bool = ...,
    **options: "Unpack[AttentionStatistics]",
) -> Any: ...
def attention(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    *,
    return_lse: bool = False,
    **options: "Unpack[AttentionStatistics]",
) -> object:
    """Computes dropout(softmax(scale * q k^T)) v over the visible keys, without storing the scores.

    A query that sees no key gets an output of 0 and an LSE of -inf.

    Args:
        q: [batch, queries, heads, dim], in float32, bfloat16 or float16, with any strides. For
            FP8, all three are `Quantized`.
        k: [batch, keys, kv_heads, dim], where kv_heads divides heads. It is in q's dtype, or on a
            CPU in 16 bits under a float32 q.
        v: [batch, keys, kv_heads, value_dim], in k's dtype.
        return_lse: Also return ln(sum(exp(score))), as float32 [batch, heads, queries].
        options: Which keys are visible, what changes the scores, and the rest of
            `AttentionOptions`, which describes each. Those of `Statistics` ask for more results.

    Returns:
        out or (out, lse), of q's library and device. out is [batch, queries, heads, value_dim].
        Any statistics follow.
    """
    problem: Problem = {"q": q, "k": k, "v": v}
    if options or type(q) is Quantized:
        ATTENTION.state(problem, options, type(q) is Quantized)
        if "dropout" in options:
            _draw_seed(problem)
    if return_lse:
        problem["return_lse"] = True
    # The first test spares a call, which is 1% of the smallest attention.
    layer = torch_layer.module if type(q).__module__ == "torch" else layer_of(problem["q"])
    return layer.forward(problem)


@overload
def packed_attention(
    q: Quantized,
    k: Quantized,
    v: Quantized,
    q_offsets: Indices,
    k_offsets: Indices | None = ...,
    *,
    return_lse: bool = ...,
    **options: "Unpack[AttentionOptions]",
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
    **options: "Unpack[AttentionOptions]",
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
    **options: "Unpack[AttentionOptions]",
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
    **options: "Unpack[AttentionOptions]",
) -> Array | tuple[Array, Array]: ...
@overload
def packed_attention(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    q_offsets: Indices,
    k_offsets: Indices | None = ...,
    *,
    return_lse: bool = ...,
    **options: "Unpack[AttentionStatistics]",
) -> Any: ...
def packed_attention(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    q_offsets: Indices,
    k_offsets: Indices | None = None,
    *,
    return_lse: bool = False,
    **options: "Unpack[AttentionStatistics]",
) -> object:
    """`attention` for sequences of different lengths, laid end to end.

    q, k, v and the output are [tokens, heads, dim], and the LSE is [heads, tokens]. Sequence s owns
    the tokens from offsets[s] up to offsets[s + 1]; k_offsets defaults to q_offsets. With q_lengths
    or k_lengths it uses only the first of them. Queries that no sequence uses get an output of 0.

    A mask or a bias broadcasts to [sequences, heads, queries, keys], where queries and keys count
    from the start of each sequence, and those axes hold at least the longest.

    Offsets and lengths are read in place if they are int32 or int64 on q's device.
    """
    if q_offsets is None:
        raise TypeError("q_offsets is None; it must be an array or a list of integers")
    problem: Problem = {"q": q, "k": k, "v": v, "q_offsets": q_offsets}
    if k_offsets is not None and k_offsets is not q_offsets:
        problem["k_offsets"] = k_offsets
    PACKED_ATTENTION.state(problem, options, type(q) is Quantized)
    if return_lse:
        problem["return_lse"] = True
    if "dropout" in options:
        _draw_seed(problem)
    return layer_of(problem["q"]).forward(problem)


def _draw_seed(problem: Problem) -> None:
    if "dropout" in problem and lacks_seed(problem):
        problem["seed_array"] = layer_of(problem["q"]).draw_seed(problem["q"])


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
            where it is true. If it is a float, it is added to the scores.
        dropout_p: The share of the weights to drop.
        is_causal: Let query i see only the keys up to i.
        scale: By default dim ** -0.5.
        enable_gqa: Let key and value have any number of heads that divides query's.

    Returns:
        [..., heads, queries, value_dim]. A query that sees no key gets 0.
    """
    out: Array = _sdpa.module.attend(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    return out


def flex_attention(
    query: Array,
    key: Array,
    value: Array,
    score_mod: ScoreMod | None = None,
    block_mask: object = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: object = None,
) -> Any:
    """A stand-in for PyTorch's function of this name, for torch tensors in its layout. It needs no
    torch.compile. `cattn.flex` stands in for the rest of its module.

    Args:
        query, key, value: [batch, heads, tokens, dim]. The last two may have a batch of 1.
        block_mask: PyTorch's BlockMask, from its create_block_mask or from that of `cattn.flex`.
        kernel_options: These tune PyTorch's kernels, and are ignored.
        return_aux: PyTorch's AuxRequest.

    Returns:
        out, (out, lse) or (out, AuxOutput). A query that sees no key gets 0.
    """
    return _flex.module.attend(
        query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, return_aux
    )


def summarize(mask_or_bias: Shaped) -> Summary:
    """Finds the tiles that a boolean mask hides or leaves alone, as each call otherwise would.

    Pass the result in its place, to any number of calls. It holds the mask as it is now. A bias is
    taken too, but each call reads that anew, so that it can be learned.
    """
    refuse_causal_bias("mask_or_bias", mask_or_bias)
    layer = layer_of(mask_or_bias, "mask_or_bias")
    x = layer.expect_array("mask_or_bias", mask_or_bias, "q")
    dtype = dtype_name(getattr(x.dtype, "type", x.dtype))
    if not (dtype.startswith("bool") or "float" in dtype):
        raise TypeError(f"mask_or_bias has dtype {x.dtype}; it must be bool or a float")
    if x.ndim > 4:
        raise ValueError(f"mask_or_bias has shape {spell(x.shape)}; it must be of at most 4 axes")
    return layer.summarize(x)


def _with_offsets(
    problem: Problem, q_offsets: Indices | None, k_offsets: Indices | None
) -> Problem:
    if q_offsets is None and k_offsets is not None:
        raise TypeError("k_offsets is given; it needs q_offsets")
    offsets = {"q_offsets": q_offsets, "k_offsets": k_offsets}
    return problem | {name: x for name, x in offsets.items() if x is not None}


def summarize_mask_mod(
    mask_mod: MaskMod,
    q: Shaped,
    k: Shaped,
    q_offsets: Indices | None = None,
    k_offsets: Indices | None = None,
    **options: "Unpack[SummaryOptions]",
) -> MaskModSummary:
    """Finds the tiles that a mask function hides or leaves alone, as each call otherwise would.

    Pass the result in its place, to any number of calls on the same sequences. It holds the
    function, and the tensors that it captures, as they are now.

    Args:
        q, k: Like those of the calls, whose dtype and head dimension may differ. No value is read.
    """
    problem = _with_offsets({"q": q, "k": k}, q_offsets, k_offsets)
    open_function(problem, "mask_mod", mask_mod)
    SUMMARIZE_MASK_MOD.state(problem, options, False)
    return new_summary(mask_mod, problem)


def attention_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    q_offsets: Indices | None = None,
    k_offsets: Indices | None = None,
    **options: "Unpack[BackwardOptions]",
) -> tuple[Array, Array, Array]:
    """The gradients of `attention`, or with offsets of `packed_attention`, without autograd.

    The weights are recomputed as exp(score - lse). So out and lse may be those of longer rows than
    these keys make up, which gives these keys' part of the gradients.

    Args:
        dout: The gradient of out, in q's dtype. If it is float32 like out, it is rounded.
        out, lse: The results of the forward pass.
        options: Those of the forward pass, with its seed if it had dropout, and the rest of
            `BackwardOptions`.

    Returns:
        (dq, dk, dv), in the shapes and dtypes of q, k and v.
    """
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout}
    problem = _with_offsets(tensors, q_offsets, k_offsets)
    ATTENTION_BACKWARD.state(problem, options, type(q) is Quantized)
    if "dropout" in problem and lacks_seed(problem):
        raise TypeError("seed is None; with dropout it must be the one that the forward was given")
    layer = layer_of(q)
    for of in LEARNED_ADDENDS:  # the layers may convert these, so the library cannot compare them
        if (name := f"d{of}") in problem:
            check_like(name, layer.expect_array(name, problem[name], "q"), problem.get(of))
    return layer.backward(problem)


def attention_jvp(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: Indices | None = None,
    k_offsets: Indices | None = None,
    *,
    return_lse: bool = False,
    **options: "Unpack[JvpOptions]",
) -> tuple[Array, ...]:
    """`attention`, or with offsets `packed_attention`, and its tangent, in one pass.

    Under PyTorch's autograd out and lse have gradients, and their tangents have none.

    Args:
        options: The tangents tq, tk, tv, tbias and tsinks, and the rest of `JvpOptions`.

    Returns:
        (out, tout), or with return_lse (out, lse, tout, tlse).
    """
    problem = _with_offsets({"q": q, "k": k, "v": v}, q_offsets, k_offsets)
    if type(q) is Quantized:
        raise NotImplementedError("q is in FP8, which has no derivatives; use 16-bit inputs")
    ATTENTION_JVP.state(problem, options, False)
    _draw_seed(problem)
    problem["return_tangents"] = True
    if return_lse:
        problem["return_lse"] = True
    return cast("tuple[Array, ...]", layer_of(q).forward(problem))


@dataclass(frozen=True)
class Plan:
    """How a call would run."""

    kernel: str  # one of cattn.kernels(device)
    workspace_bytes: int  # all the memory that it needs beyond its inputs and outputs
    tile_queries: int  # the tile of scores that the kernel holds at one time
    tile_keys: int


def plan(
    q: Shaped,
    k: Shaped,
    v: Shaped,
    q_offsets: Indices | None = None,
    k_offsets: Indices | None = None,
    *,
    return_lse: bool = False,
    backward: bool = False,
    with_dbias: bool = False,
    **options: "Unpack[AttentionOptions]",
) -> Plan:
    """Says how `attention`, or with offsets `packed_attention`, would run, or why it cannot.

    With `backward`, it says that of their backward pass, for contiguous gradients. These include
    all that it can have, but that of the bias only with `with_dbias`, and those of captured tensors
    only if they require one.
    """
    problem = _with_offsets({"q": q, "k": k, "v": v}, q_offsets, k_offsets)
    PLAN.state(problem, options, type(q) is Quantized)
    if with_dbias and ("bias" not in problem or not backward):
        raise ValueError("with_dbias is set; it needs bias and backward=True")
    problem |= {f"with_d{name}": True for name in LEARNED_ADDENDS if name in problem}
    problem |= {"with_dbias": bool(with_dbias), "return_lse": bool(return_lse)}
    return Plan(*layer_of(problem["q"]).plan(problem, backward))


for _function in (attention, packed_attention):
    list_options(_function, AttentionStatistics)
list_options(summarize_mask_mod, SummaryOptions)
list_options(plan, AttentionOptions)
list_options(attention_jvp, JvpOptions)
list_options(attention_backward, BackwardOptions)
