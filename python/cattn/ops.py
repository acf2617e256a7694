"""The PyTorch operators, `cattn::attention` and `cattn::attention_backward`.

Importing this module registers them, as does the first call with a tensor. Compilers, exporters and
dispatch modes see cattn as these two.

Exported programs hold their schemas, so those only grow. A new option goes at the end of `Options`
with a default that turns it off. The forward's results never change, and it stays free of side
effects, so random state must come in as a tensor. A further gradient needs a new overload of the
backward.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cattn import _native, _torch_direct
from cattn._library import Given, Gradients, Prepared, Rules, Sequences

__all__ = ["attention", "attention_backward"]


class Options(NamedTuple):
    """What both operators' arguments end with. The dispatcher drops trailing defaults."""

    q_offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    q_lengths: Tensor | None = None
    k_lengths: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    window_left: int | None = None
    window_right: int | None = None
    chunk: int | None = None
    query_position: int | None = None
    deterministic: bool = False


_OPTIONS = (
    "Tensor? q_offsets=None, Tensor? k_offsets=None, Tensor? q_lengths=None, "
    "Tensor? k_lengths=None, bool causal=False, float? scale=None, SymInt? window_left=None, "
    "SymInt? window_right=None, SymInt? chunk=None, SymInt? query_position=None, "
    "bool deterministic=False"
)
_library = torch.library.Library("cattn", "FRAGMENT")  # type: ignore[no-untyped-call]
for _schema in (
    f"attention(Tensor q, Tensor k, Tensor v, ScalarType? out_dtype=None, {_OPTIONS})"
    " -> (Tensor out, Tensor lse)",
    "attention_backward(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, "
    f"Tensor? dlse=None, {_OPTIONS}) -> (Tensor dq, Tensor dk, Tensor dv)",
):
    _library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]

attention = torch.ops.cattn.attention.default
attention_backward = torch.ops.cattn.attention_backward.default


def _python_number(x: Any) -> Any:
    """The compiler takes a NumPy scalar, such as 1 / np.sqrt(dim), for an array."""
    return x.item() if type(x).__module__ == "numpy" else x


def flatten(sequences: Sequences | None, rules: Rules, deterministic: bool) -> tuple[Any, ...]:
    """To `Options`. The dispatcher would convert some wrong types that the extension refuses."""
    causal, scale, window, chunk, query_position = rules
    if window is not None and not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise TypeError(f"window is {window!r}; it must be (left, right) or None")
    if isinstance(scale, Tensor):
        raise TypeError("scale is a tensor; it must be a number or None")
    arrays = [
        x if x is None or isinstance(x, Tensor) else torch.as_tensor(x, device="cpu")
        for x in sequences or (None,) * 4
    ]
    left, right = window or (None, None)
    numbers = [_python_number(x) for x in (scale, left, right, chunk, query_position)]
    return (*arrays, bool(causal), *numbers, bool(deterministic))


def _unflatten(*flat: Any) -> tuple[Sequences, Rules, bool]:
    o = Options(*flat)
    if o.q_offsets is None and o.k_offsets is not None:
        raise TypeError("k_offsets is given; it needs q_offsets")
    k_offsets = o.q_offsets if o.k_offsets is None else o.k_offsets
    rules = (o.causal, o.scale, (o.window_left, o.window_right), o.chunk, o.query_position)
    return (o.q_offsets, k_offsets, o.q_lengths, o.k_lengths), rules, o.deterministic


def _forward(q: Tensor, k: Tensor, v: Tensor, out_dtype: Any = None, *options: Any) -> Any:
    sequences, rules, _ = _unflatten(*options)
    return _native.forward(*_torch_direct.prepare(q, k, v, sequences, rules, out_dtype), True)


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
    return _torch_direct.backward(q, k, v, *_unflatten(*options), (out, lse, dout, dlse))


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, out_dtype: Any = None, *options: Any) -> Any:
    """Checks only what it relies on. The extension checks the rest when the call runs."""
    packed = Options(*options).q_offsets is not None
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dim() != 4 - packed:
            axes = "[tokens, heads, dim]" if packed else "[batch, tokens, heads, dim]"
            raise ValueError(f"{name} has shape {x.shape}; it must be {axes}")
    *batch, queries, heads, _ = q.shape
    out = q.new_empty((*batch, queries, heads, v.shape[-1]), dtype=out_dtype)
    return out, q.new_empty((*batch, heads, queries), dtype=torch.float32)


def _backward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Gradients:
    return q.new_empty(q.shape), q.new_empty(k.shape), q.new_empty(v.shape)


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Like PyTorch's attention, cattn runs in autocast's lower precision."""
    device = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return q, k, v
    dtype, eligible = (
        torch.get_autocast_dtype(device),
        (torch.float32, torch.bfloat16, torch.float16),
    )
    return tuple(x.to(dtype) if x.dtype in eligible else x for x in (q, k, v))


def _forward_in_autocast(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    inputs = autocast(q, k, v)
    with torch.autocast("cpu", enabled=False), torch.autocast(q.device.type, enabled=False):
        return attention(*inputs, *rest)


def _save(
    ctx: Any,
    tensors: tuple[Tensor, ...],
    sequences: Sequences | None,
    rules: Rules,
    deterministic: bool,
) -> None:
    ctx.save_for_backward(*tensors, *(sequences or (None,) * 4))
    ctx.options = rules, deterministic
    ctx.set_materialize_grads(False)


def _save_flat(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _save(ctx, (*inputs[:3], *output), *_unflatten(*inputs[4:]))


def can_skip_operator(*values: Any) -> bool:
    """For a backward pass. Where it is itself recorded, the operator refuses its derivative."""
    return _torch_direct.is_plain(*values) and not (
        torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values)
    )


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    q, k, v, out, lse, *arrays = ctx.saved_tensors
    rules, deterministic = ctx.options
    sequences = tuple(arrays)
    given: Given = (out, lse, q.new_zeros(out.shape) if dout is None else dout, dlse)
    if can_skip_operator(q, k, v, *given, *sequences):
        gradients = _torch_direct.backward(q, k, v, sequences, rules, deterministic, given)
    else:
        gradients = attention_backward(q, k, v, *given, *flatten(sequences, rules, deterministic))
    return (*gradients, *(None,) * (len(ctx.needs_input_grad) - 3))


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError(
        "cattn has no second derivative: its backward pass cannot be differentiated"
    )


class Attention(torch.autograd.Function):
    """The operator's autograd for plain tensors, without two trips through the dispatcher."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, prepared: Prepared, deterministic: bool
    ) -> Any:
        results = _native.forward(*prepared, True)
        *_, sequences, rules, _ = prepared
        _save(ctx, (q, k, v, *results), sequences, rules, deterministic)
        return results

    backward = staticmethod(_differentiate)


# Function.apply wraps this in slow preparations for torch.func, which the caller has refused.
record_eagerly: Callable[..., Any] = super(torch.autograd.Function, Attention).apply

for _key in ("CPU", "CUDA"):
    _library.impl("attention", _forward, _key)  # type: ignore[no-untyped-call]
    _library.impl("attention", _forward_in_autocast, f"Autocast{_key}")  # type: ignore[no-untyped-call]
    _library.impl("attention_backward", _backward, _key)  # type: ignore[no-untyped-call]
torch.library.register_fake(attention, _forward_shapes, lib=_library)
torch.library.register_fake(attention_backward, _backward_shapes, lib=_library)
torch.library.register_autograd(attention, _differentiate, setup_context=_save_flat, lib=_library)
torch.library.register_autograd(attention_backward, _refuse_second_derivative, lib=_library)
