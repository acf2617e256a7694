"""What `route_sdpa` replaces in PyTorch, and which calls it leaves there.

It replaces Python's attributes, not the dispatcher's kernels: torch.compile watches the former, so
neither a compiled function nor a cached graph outlives the routing that it was made under.
"""

import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import assume_constant_result, is_dynamo_compiling
from torch.nn import functional
from torch.nn.attention.bias import CausalBias

from cattn._attention import plan
from cattn._attention import scaled_dot_product_attention as stand_in
from cattn._errors import type_name
from cattn._routing import count_call, route_sdpa
from cattn.torch import private
from cattn.torch.sdpa import attend

PYTORCHS = functional.scaled_dot_product_attention
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_TYPES = (Tensor, torch.nn.Parameter, CausalBias, *private.TRACERS_TENSORS)
_LARGEST_DIM = 512
_TOO_WIDE = f"a head dimension is not from 1 to {_LARGEST_DIM}"

_warned: set[str] = set()
_refusals: dict[str, str | None] = {}  # by device


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.was_routed: bool | None = None  # the forward pass whose backward is running, if known


_thread = _ThreadState()


def _is_routed() -> bool:
    """The two attentions save other tensors and drop other weights, so a checkpoint must be
    recomputed by the one that made it. All that was recorded under the routing says so."""
    if _thread.was_routed is not None:
        return _thread.was_routed
    return torch.compiler.is_compiling() or not private.is_in_backward()


@assume_constant_result  # type: ignore[untyped-decorator]  # a compiler runs it while it traces
def _leave(reason: str) -> None:
    count_call(False)
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"cattn leaves this attention to PyTorch: {reason}", stacklevel=3)


@assume_constant_result  # type: ignore[untyped-decorator]
def _takes_unless_math_is_asked_for(is_traced: bool) -> bool:
    """The math back end is how a user gets a second derivative, so it needs no warning."""
    if is_traced:
        private.guard_on_asks_for_math()
    is_taken = not private.asks_for_math()
    count_call(is_taken)
    return is_taken


@assume_constant_result  # type: ignore[untyped-decorator]
def _refusal_of(device: str) -> str | None:
    """Why the library can run nothing there, such as a missing kernel or too old a driver."""
    if device not in _refusals:
        with private.unwatched():  # a tracer's, or a transform's
            x = torch.empty(1, 1, 1, 64, dtype=torch.float16, device=device)
            try:
                plan(x, x, x)
                _refusals[device] = None
            except RuntimeError as error:
                _refusals[device] = str(error)
    return _refusals[device]


@assume_constant_result  # type: ignore[untyped-decorator]
def _is_differentiated_twice() -> bool:
    """A gradient around forward mode is taken to be of the output alone, as in MeanFlow."""
    reverse, forward = private.count_reverse_modes(), private.count_forward_modes()
    return reverse > 1 or forward > 1 or private.has_gradient_in_forward_mode()


def _fits(x: Tensor) -> bool:
    return x.ndim == 0 or 1 <= x.shape[-1] <= _LARGEST_DIM


def attend_unless_too_wide(
    query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **named: Any
) -> Tensor:
    """The stand-in, but for heads that it would refuse. Those go to PyTorch, with a warning."""
    if _fits(query) and _fits(value):
        return stand_in(query, key, value, *arguments, **named)
    _leave(_TOO_WIDE)
    return PYTORCHS(query, key, value, *arguments, **named)


def _why_not(query: Any, key: Any, value: Any, mask: Any) -> str | None:
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if type(x) not in _TYPES:
            return f"an argument is a {type_name(x)}"
        if type(x) is not CausalBias and x.is_nested:
            return "an argument is a nested tensor"
    if query.dtype not in _DTYPES:
        return f"the dtype is {query.dtype}"
    if not (query.is_cpu or query.is_cuda):
        return f"the device is {query.device.type}"
    if not _fits(query) or not _fits(value):
        return _TOO_WIDE
    if private.is_transformed() and _is_differentiated_twice():
        return "torch.func takes a second derivative of it"
    refusal: str | None = _refusal_of("cpu" if query.is_cpu else str(query.device))
    return refusal


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function of this name, as `cattn.route_sdpa` has replaced it."""
    # A module that imported this by name still has it when the routing has ended.
    is_on = functional.scaled_dot_product_attention is not PYTORCHS and _is_routed()
    if is_on and not hasattr(attn_mask, "is_for_cattn"):  # then a Redirection takes the call
        reason = _why_not(query, key, value, attn_mask)
        # Dynamo does not look into MultiheadAttention, but runs it on its own tensors.
        is_traced = is_dynamo_compiling() or type(query) in private.TRACERS_TENSORS
        if reason is not None:
            _leave(reason)
        elif _takes_unless_math_is_asked_for(is_traced):
            return attend(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    grouped = {"enable_gqa": True} if enable_gqa else {}  # PyTorch 2.4 has no such argument
    return PYTORCHS(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **grouped)


def _warning_of_weights(original: Callable[..., Any]) -> Callable[..., Any]:
    place = list(inspect.signature(original).parameters).index("need_weights")

    def multi_head_attention_forward(*arguments: Any, **named: Any) -> Any:
        if arguments[place] if len(arguments) > place else named.get("need_weights", True):
            _leave("MultiheadAttention is asked for its weights; pass need_weights=False")
        return original(*arguments, **named)

    return multi_head_attention_forward


def _knowing_both_names(original: Any) -> Any:
    """A CausalBias knows PyTorch's function by its attribute, and would otherwise let it read
    memory that holds no mask."""

    def __torch_function__(_: Any, function: Any, *arguments: Any, **named: Any) -> Any:
        known = functional.scaled_dot_product_attention if function is PYTORCHS else function
        return original(known, *arguments, **named)

    return classmethod(__torch_function__)


def _run(is_routed: bool, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    before, _thread.was_routed = _thread.was_routed, is_routed
    try:
        with route_sdpa() if is_routed else nullcontext():
            return function(*arguments, **named)
    finally:
        _thread.was_routed = before


def _with_routed_backward(original: Callable[..., None]) -> Callable[..., None]:
    """For the context of a custom function, which is what a reentrant checkpoint is."""
    apply: Any = BackwardCFunction.apply  # before it is replaced too

    def __init__(context: Any) -> None:
        original(context)
        weak = weakref.ref(context)  # a cycle would keep its saved tensors alive
        context.apply = functools.partial(_run, _is_routed(), lambda *x: apply(weak(), *x))

    return __init__


def _with_routed_unpacking(original: Callable[..., None]) -> Callable[..., None]:
    """Any other checkpoint recomputes when a saved tensor is first unpacked."""

    def __init__(hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
        if not isinstance(unpack_hook, torch.fx.GraphModule):  # which a compiler must recognise
            unpack_hook = functools.partial(_run, _is_routed(), unpack_hook)
        original(hooks, pack_hook, unpack_hook)

    return __init__


def _unrouted_unless_marked(original: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled block cannot ask whether it runs in a backward pass, but it watches `_thread`."""
    return lambda *arguments: _run(False, original, *arguments)


def _recomputed_as_at_first(name: str) -> property:
    """Likewise for the attribute in which PyTorch's other checkpoint keeps its function."""

    def store(owner: Any, function: Callable[..., Any]) -> None:
        vars(owner)[name] = functools.partial(_run, _is_routed(), function)

    def load(owner: Any) -> Callable[..., Any]:
        # A function stored before the routing began is bare. For any other, the inner _run decides.
        return functools.partial(_run, False, vars(owner)[name])

    return property(load, store)


@contextmanager
def patch() -> Iterator[None]:
    with ExitStack() as undo:

        def replace(owner: Any, name: str, make: Callable[[Any], Any]) -> None:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, make(getattr(owner, name, None)))

        replace(functional, "scaled_dot_product_attention", lambda _: scaled_dot_product_attention)
        replace(functional, "multi_head_attention_forward", _warning_of_weights)
        replace(CausalBias, "__torch_function__", _knowing_both_names)
        replace(BackwardCFunction, "__init__", _with_routed_backward)
        replace(BackwardCFunction, "apply", _unrouted_unless_marked)
        replace(saved_tensors_hooks, "__init__", _with_routed_unpacking)
        owner, name = private.RECOMPUTED_FUNCTION
        replace(owner, name, lambda _: _recomputed_as_at_first(name))
        # In inference, PyTorch's fused layers would never reach the function.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        yield
