"""The stand-in for jax.nn.dot_product_attention, on the public call."""

import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cattn._attention import attention

_BEFORE_ALL_KEYS = -(10**9)
_HIDDEN_SCORE = -0.7 * float(np.finfo(np.float32).max)  # what jax.nn gives a key that is masked


def _rules(is_causal: bool, window: int | tuple[int, int] | None) -> dict[str, Any]:
    """The first query stands at the first key. JAX also takes a window that leaves a query out."""
    if window is None:
        return {"causal": bool(is_causal), "query_position": 0}
    left, right = map(operator.index, window if isinstance(window, (tuple, list)) else [window] * 2)
    right = min(right, 0) if is_causal else right
    if left + right < 0:
        return {"causal": True, "query_position": _BEFORE_ALL_KEYS}
    shift = min(right, 0) - min(left, 0)
    return {"window": (left + shift, right - shift), "query_position": shift}


def _lengths(name: str, given: ArrayLike, tokens: jax.Array) -> jax.Array:
    lengths = jnp.asarray(given)
    if lengths.shape != tokens.shape[:1] or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"{name} has shape {list(lengths.shape)} and is {lengths.dtype}; it must be int32 "
            f"[batch], which is [{len(tokens)}]"
        )
    return lengths.clip(0, tokens.shape[1])


def _may_see_nothing(options: dict[str, Any], queries: int, keys: int) -> bool:
    left = options.get("window", (queries,))[0]
    is_beyond = options["query_position"] != 0 or queries - left > keys
    return keys > 0 and (is_beyond or "mask" in options or "k_lengths" in options)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """A stand-in for jax.nn's function of this name, which never stores the scores.

    As there, a query that sees no key gets the mean of all the values.

    Args:
        query: [batch, queries, heads, dim], where the batch is optional.
        key, value: [batch, keys, kv_heads, dim], where kv_heads divides heads.
        bias: Is added to the scores. It broadcasts to [batch, heads, queries, keys].
        mask: Like bias, but bool: it allows the keys where it is true.
        scale: By default dim ** -0.5. One that is traced is multiplied into the queries.
        is_causal: Let query i see only the keys up to i.
        query_seq_lengths: [batch]. The queries beyond get an output of 0.
        key_value_seq_lengths: [batch]. The keys beyond are hidden.
        local_window_size: (left, right) allows keys i - left to i + right. A number is both.
        implementation: Has no effect.
        return_residual: Also return the LSE, as [batch, queries, heads] in the inputs' dtype and
            with no gradient.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}; it must be 'xla', 'cudnn' or None")
    given = [jnp.asarray(x) for x in (query, key, value)]
    q, k, v = (x.reshape((1,) * (4 - x.ndim) + x.shape) for x in given)
    options = _rules(is_causal, local_window_size)
    options["_literal"] = True
    if isinstance(scale, jax.core.Tracer):
        q, options["scale"] = (q.astype(np.float32) * scale).astype(q.dtype), 1.0
    elif scale is not None:
        options["scale"] = float(scale)
    if bias is not None:
        bias = jnp.asarray(bias)
        options["bias"] = bias if jnp.issubdtype(bias.dtype, jnp.floating) else bias.astype(float)
    if mask is not None:
        options["mask"] = jnp.asarray(mask)
    if query_seq_lengths is not None:
        options["q_lengths"] = _lengths("query_seq_lengths", query_seq_lengths, q)
    if key_value_seq_lengths is not None:
        options["k_lengths"] = _lengths("key_value_seq_lengths", key_value_seq_lengths, k)

    may_see_nothing = _may_see_nothing(options, q.shape[1], k.shape[1])
    if not (may_see_nothing or return_residual):
        out = attention(q, k, v, **options)
        return out.reshape(given[0].shape[:-1] + v.shape[-1:])
    out, lse = attention(q, k, v, return_lse=True, **options)
    lse = jax.lax.stop_gradient(lse).mT
    sees_nothing = lse == -jnp.inf
    if may_see_nothing:
        is_used = jnp.arange(q.shape[1]) < jnp.reshape(
            options.get("q_lengths", q.shape[1]), (-1, 1)
        )
        mean = v.mean(1, np.float32, keepdims=True).repeat(q.shape[2] // v.shape[2], 2)
        out = jnp.where((sees_nothing & is_used[..., None])[..., None], mean.astype(out.dtype), out)
    out = out.reshape(given[0].shape[:-1] + v.shape[-1:])
    if not return_residual:
        return out
    return out, jnp.where(sees_nothing, _HIDDEN_SCORE, lse).astype(k.dtype).reshape(out.shape[:-1])
