"""The operators of attention's two passes, their autograd, and `cattn::summarize`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
from torch._compile import _disable_dynamo

from cattn import _native, _torch_direct
from cattn._library import (
    ARRAYS,
    Given,
    Gradients,
    Modifiers,
    Prepared,
    Rules,
    Sequences,
)
from cattn._modifiers import check
from cattn._torch_autocast import autocast
from cattn._torch_options import (
    MODIFIERS_AT,
    NO_MODIFIERS,
    NO_SEQUENCES,
    OPTIONS,
    flatten,
    unflatten,
)
from cattn._torch_schemas import define, library, output_shapes

for _schema in (
    f"attention(Tensor q, Tensor k, Tensor v, ScalarType? out_dtype=None, {OPTIONS})"
    " -> (Tensor out, Tensor lse)",
    "attention_backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, "
    f"Tensor? dlse=None, {OPTIONS}) -> (Tensor dq, Tensor dk, Tensor dv)",
    # A gradient that is not asked for comes back with no elements.
    "attention_backward.all(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, "
    f"Tensor? dlse, bool with_dbias, bool with_dsinks, {OPTIONS})"
    " -> (Tensor dq, Tensor dk, Tensor dv, Tensor dbias, Tensor dsinks)",
    "summarize(Tensor mask_or_bias) -> Tensor",
):
    define(_schema)

attention = torch.ops.cattn.attention.default
attention_backward = torch.ops.cattn.attention_backward.default
attention_backward_all = torch.ops.cattn.attention_backward.all
summarize = torch.ops.cattn.summarize.default


def _forward(q: Tensor, k: Tensor, v: Tensor, out_dtype: Any = None, *options: Any) -> Any:
    sequences, rules, modifiers, _ = unflatten(*options)
    prepared = _torch_direct.prepare(q, k, v, sequences, rules, modifiers, out_dtype)
    return _native.forward(*prepared, True)


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Any = None,
    *options: Any,
) -> Gradients:
    given = (out, lse, dout, dlse)
    return _torch_direct.backward(q, k, v, *unflatten(*options), given, (None,) * 5)


def _new_gradients(
    modifiers: Modifiers | None, with_dbias: bool, with_dsinks: bool
) -> tuple[Any, Any]:
    """dbias and dsinks, uninitialised, or None."""
    bias, sinks = (modifiers or NO_MODIFIERS)[:2]
    if (with_dbias and bias is None) or (with_dsinks and sinks is None):
        raise ValueError("with_dbias needs bias, and with_dsinks needs sinks")
    return (
        bias.new_empty(bias.shape) if with_dbias else None,
        sinks.new_empty(sinks.shape) if with_dsinks else None,
    )


def _backward_all(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    given, wanted, options = rest[:4], rest[4:6], unflatten(*rest[6:])
    more = _new_gradients(options[2], *wanted)
    gradients = _torch_direct.backward(q, k, v, *options, given, (None, None, None, *more))
    return (*gradients, *(q.new_empty(0) if x is None else x for x in more))


def dispatch_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    given: Given,
    with_dbias: bool,
    with_dsinks: bool,
    options: tuple[Any, ...],
) -> tuple[Any, ...]:
    """dq, dk, dv, dbias or None, and dsinks or None, from the overload that has them."""
    if not (with_dbias or with_dsinks):
        return (*attention_backward(q, k, v, *given, *options), None, None)
    *three, dbias, dsinks = attention_backward_all(
        q, k, v, *given, with_dbias, with_dsinks, *options
    )
    return (*three, dbias if with_dbias else None, dsinks if with_dsinks else None)


def _refuse_stray_meta(
    q: Tensor, k: Tensor, tensors: tuple[Any, ...], options: tuple[Any, ...]
) -> None:
    """One meta tensor is enough to bring a call here, which would leave real results unwritten."""
    if not q.is_meta and any(isinstance(x, Tensor) and x.is_meta for x in (k, *tensors, *options)):
        sequences, _, modifiers, _ = unflatten(*options)
        check(q, k, sequences, modifiers or NO_MODIFIERS)
        raise ValueError(f"an argument is on meta; all must be on {q.device}, like q")


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, out_dtype: Any = None, *options: Any) -> Any:
    results = output_shapes(options[0] if options else None, v, out_dtype, q=q, k=k, v=v)
    _refuse_stray_meta(q, k, (v,), options)
    return results


def _backward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Gradients:
    _refuse_stray_meta(q, k, (v, *rest[:4]), rest[4:])
    return q.new_empty(q.shape), q.new_empty(k.shape), q.new_empty(v.shape)


def _backward_all_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    given, wanted, options = rest[:4], rest[4:6], rest[6:]
    more = _new_gradients(unflatten(*options)[2], *wanted)
    gradients = _backward_shapes(q, k, v, *given, *options)
    return (*gradients, *(q.new_empty(0) if x is None else x for x in more))


# Without fullgraph, the compiler breaks its graph at this operator, and would then trace into it.
_summarize = _disable_dynamo(_torch_direct.summarize)


def _summary_shape(mask_or_bias: Tensor) -> Tensor:
    """The size is the library's to choose, in the release that runs the program."""
    return mask_or_bias.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)


def _forward_in_autocast(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: Any = None, *options: Any
) -> Any:
    q, k, v, modifiers = autocast(q, k, v, unflatten(*options)[2])
    if modifiers is not None:
        options = (*options[:MODIFIERS_AT], *modifiers)
    with torch.autocast("cpu", enabled=False), torch.autocast(q.device.type, enabled=False):
        return attention(q, k, v, out_dtype, *options)


def refuse_learned_slopes(modifiers: Modifiers) -> None:
    if modifiers.alibi is not None and modifiers.alibi.requires_grad:
        raise NotImplementedError(
            "alibi requires a gradient, and cattn has none for it; detach it, or learn a bias"
        )


def _save(
    ctx: Any,
    tensors: tuple[Tensor, ...],
    bias_at: int,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    deterministic: bool,
) -> None:
    """`bias_at` is the bias's place among the inputs. The sinks follow it."""
    arrays, numbers = ((), ()) if modifiers is None else (modifiers[:ARRAYS], modifiers[ARRAYS:])
    ctx.save_for_backward(*tensors, *(sequences or NO_SEQUENCES), *arrays)
    ctx.options = bias_at, rules, numbers, deterministic
    ctx.set_materialize_grads(False)


def _save_flat(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    options = unflatten(*inputs[4:])
    refuse_learned_slopes(options[2] or NO_MODIFIERS)
    _save(ctx, (*inputs[:3], *output), 4 + MODIFIERS_AT, *options)


def can_skip_operator(*values: Any) -> bool:
    """For a backward pass. Where it is itself recorded, the operator refuses its derivative."""
    return _torch_direct.is_plain(*values) and not (
        torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)
    )


def _refuse_batched(*gradients: Tensor | None) -> None:
    for x in gradients:
        if x is not None and (is_legacy_batchedtensor(x) or is_batchedtensor(x)):
            raise NotImplementedError(
                "cattn has no batched gradients (is_grads_batched, vectorize=True, or a backward "
                "pass under vmap); take them one at a time"
            )


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    _refuse_batched(dout, dlse)
    q, k, v, out, lse, *arrays = ctx.saved_tensors
    bias_at, rules, numbers, deterministic = ctx.options
    sequences, needed = tuple(arrays[: len(NO_SEQUENCES)]), ctx.needs_input_grad
    modifiers, with_dbias, with_dsinks, dbias, dsinks = None, False, False, None, None
    if numbers:
        modifiers = Modifiers(*arrays[len(sequences) :], *numbers)
        with_dbias = modifiers.bias is not None and needed[bias_at]
        with_dsinks = modifiers.sinks is not None and needed[bias_at + 1]
    given: Given = (out, lse, q.new_zeros(out.shape) if dout is None else dout, dlse)
    if can_skip_operator(q, k, v, *given, *arrays):
        if with_dbias or with_dsinks:
            dbias, dsinks = _new_gradients(modifiers, with_dbias, with_dsinks)
        into = (None, None, None, dbias, dsinks)
        dq, dk, dv = _torch_direct.backward(
            q, k, v, sequences, rules, modifiers, deterministic, given, into
        )
    else:
        options = flatten(sequences, rules, modifiers, deterministic)
        dq, dk, dv, dbias, dsinks = dispatch_backward(
            q, k, v, given, with_dbias, with_dsinks, options
        )
    gradients = [dq, dk, dv] + [None] * (len(needed) - 3)
    if with_dbias:
        gradients[bias_at] = dbias
    if with_dsinks:
        gradients[bias_at + 1] = dsinks
    return tuple(gradients)


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError(
        "cattn has no second derivative: its backward pass cannot be differentiated"
    )


class Attention(torch.autograd.Function):
    """The operator's autograd for plain tensors, without two trips through the dispatcher."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        prepared: Prepared,
        deterministic: bool,
        *_bias_and_sinks: Any,
    ) -> Any:
        results = _native.forward(*prepared, True)
        *_, sequences, rules, modifiers, _ = prepared
        _save(ctx, (q, k, v, *results), 5, sequences, rules, modifiers, deterministic)
        return results

    backward = staticmethod(_differentiate)


# Function.apply wraps this in slow preparations for torch.func, which the caller has refused.
record_eagerly: Callable[..., Any] = super(torch.autograd.Function, Attention).apply

for _key in ("CPU", "CUDA"):
    library.impl("attention", _forward, _key)  # type: ignore[no-untyped-call]
    library.impl("attention", _forward_in_autocast, f"Autocast{_key}")  # type: ignore[no-untyped-call]
    library.impl("attention_backward", _backward, _key)  # type: ignore[no-untyped-call]
    library.impl("attention_backward.all", _backward_all, _key)  # type: ignore[no-untyped-call]
    library.impl("summarize", _summarize, _key)  # type: ignore[no-untyped-call]
torch.library.register_fake(attention, _forward_shapes, lib=library)
torch.library.register_fake(attention_backward, _backward_shapes, lib=library)
torch.library.register_fake(attention_backward_all, _backward_all_shapes, lib=library)
torch.library.register_fake(summarize, _summary_shape, lib=library)
torch.library.register_autograd(attention, _differentiate, setup_context=_save_flat, lib=library)
for _operator in (attention_backward, attention_backward_all):
    torch.library.register_autograd(_operator, _refuse_second_derivative, lib=library)
