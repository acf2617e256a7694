"""All that cattn takes from PyTorch's private APIs, under names that say what it is for."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _get_cudnn_sdp_enabled,
    _get_flash_sdp_enabled,
    _get_math_sdp_enabled,
    _get_mem_efficient_sdp_enabled,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._functorch import (
    CVmapInterpreterPtr,
    TransformType,
    _add_batch_dim,
    _unwrap_batched,
    get_interpreter_stack,
    get_unwrapped,
    is_batchedtensor,
    is_functorch_wrapped_tensor,
    is_legacy_batchedtensor,
    peek_interpreter_stack,
)
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch._higher_order_ops import auto_functionalize
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch, checkpoint

from cattn.arrays import HOST, Allocator

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_VMAP = torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)
_MATH = torch._C._SDPBackend.MATH.value
_sdp_priority_order = getattr(torch._C, "_get_sdp_priority_order", lambda: [None])
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)

# ---- Who watches a call ----

TRACERS_TENSORS = (FakeTensor, FunctionalTensor)
FUNCTIONALIZATION = FunctionalTensorMode
is_any_autocast_enabled = _is_any_autocast_enabled
is_transformed = _are_functorch_transforms_active  # by torch.func
hidden_from_dynamo = _disable_dynamo


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def escapes_a_guard() -> bool:
    """Whether something may watch the call that `make_guard`'s guards do not see, or see too late:
    PyTorch takes half a millisecond to refuse to lend a transform's tensor. The last flag is set
    for a mode on any thread, but for an export's too."""
    return (
        is_dynamo_compiling()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _python_dispatch._is_in_torch_dispatch_mode
    )


def is_watched() -> bool:
    """By a compiler, a tracer, a dispatch mode, a transform or forward mode."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return True
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    # An export's tracer of real tensors is on a stack of its own, behind a slower test.
    return _is_torch_function_mode_enabled() and _dispatch_tls_is_dispatch_key_included(
        _PRE_DISPATCH
    )


def asks_for_math() -> bool:
    """Whether `sdpa_kernel` has left only the math back end, or has put it first."""
    if _get_flash_sdp_enabled() or _get_mem_efficient_sdp_enabled() or _get_cudnn_sdp_enabled():
        return _sdp_priority_order()[0] == _MATH and _get_math_sdp_enabled()
    return _get_math_sdp_enabled()


def guard_on_asks_for_math() -> None:
    """Makes the graph that Dynamo is tracing, if any, valid only for the answer that holds when
    its function is entered. PyTorch has no guard on `sdpa_kernel`."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
    from torch._dynamo.symbolic_convert import tls

    if (tracer := getattr(tls, "current_tx", None)) is not None:
        function = AttrSource(tracer.import_source(__name__), asks_for_math.__name__)
        install_guard(CallFunctionNoArgsSource(function).make_guard(GuardBuilder.EQUALS_MATCH))


@contextmanager
def unwatched() -> Iterator[None]:
    with _python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def below_autograd(operator: OpOverload, keys: Any, values: tuple[object, ...]) -> Any:
    """Passes a call on from an autograd kernel, which got those dispatch keys."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *values)


def make_guard(tensors: tuple[Tensor, ...]) -> Callable[..., bool] | None:
    """It compares each tensor's type, dtype, device and need of a gradient, and its dispatch keys
    as the thread's state changes them. It aborts the process on a tensor that has no strides."""
    guards = getattr(_guards, "TensorGuards", None)
    free = [[None] * x.dim() for x in tensors]
    return guards and guards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free).check


# ---- Transforms ----

is_wrapper = is_functorch_wrapped_tensor  # which may outlive its transform, as under vjp
is_batched_gradient = is_legacy_batchedtensor  # of is_grads_batched, which has an older vmap

Rule = Callable[[int, list[int | None], tuple[object, ...]], list[tuple[Tensor, bool]]]
"""For vmap: from the number of examples, the arguments' mapped axes and the arguments, to the
results, and whether each has the mapped axis. That is in front."""


def count_reverse_modes() -> int:
    """How many of grad, vjp and jacrev enclose the call."""
    return sum(x.key() == TransformType.Grad for x in get_interpreter_stack() or ())


def count_forward_modes() -> int:
    """Likewise for jvp and jacfwd."""
    return sum(x.key() == TransformType.Jvp for x in get_interpreter_stack() or ())


def kernel_may_get_tangents() -> bool:
    """For an autograd kernel. A compiled graph enters forward mode without telling `forward_ad`."""
    return is_in_forward_mode() or (is_transformed() and count_forward_modes() > 0)


def has_gradient_in_forward_mode() -> bool:
    """Whether forward mode encloses a grad, vjp or jacrev that encloses the call."""
    kinds = [x.key() for x in get_interpreter_stack() or ()]
    if TransformType.Jvp in kinds:
        return TransformType.Grad in kinds[kinds.index(TransformType.Jvp) :]
    return TransformType.Grad in kinds and is_in_forward_mode()


def may_get_gradient(x: Tensor) -> bool:
    """A wrapper's requires_grad tells only of the innermost transform."""
    if is_dynamo_compiling():
        return x.requires_grad or (is_transformed() and x.is_floating_point())
    while not x.requires_grad and is_wrapper(x):
        x = get_unwrapped(x)
    return x.requires_grad


def is_mapped(x: Tensor) -> bool:
    """By any vmap. It is not for a compiler to trace."""
    while is_wrapper(x) and not is_batchedtensor(x):
        x = get_unwrapped(x)
    return is_batchedtensor(x)


def assert_async(condition: Tensor, message: str) -> None:
    """Without waiting for its device. Under vmap it must hold for every example."""
    if not is_dynamo_compiling() and is_mapped(condition):
        while is_wrapper(condition):
            condition = get_unwrapped(condition)
        condition = condition.all()
    torch._assert_async(condition, message)


def make_recorder(
    operator: OpOverload, save: Callable[..., None], differentiate: Callable[..., object]
) -> Callable[..., tuple[Tensor, ...]]:
    """For an autograd kernel. It takes results from `below_autograd` and then the values that they
    depend on. It records them as those of PyTorch's own operators are recorded, once for each level
    of torch.func, which `register_autograd` cannot do."""

    def forward(ctx: object, results: tuple[Tensor, ...], *values: object) -> object:
        save(ctx, values, results)
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(f"cattn_{operator._opname}", (_SingleLevelFunction,), methods)

    def record(*arguments: object) -> tuple[Tensor, ...]:
        with enable_single_level_autograd_function():
            results: tuple[Tensor, ...] = function.apply(*arguments)
        return results

    return record


def under_vmap(operator: Callable[..., object], rule: Rule, *values: object) -> object:
    """A kernel for the key FuncTorchBatched. That of `register_vmap` walks the arguments as trees,
    which for so many takes longer than all the rest."""
    interpreter = peek_interpreter_stack()
    level = interpreter.level()
    pairs = [_unwrap_batched(x, level) if isinstance(x, Tensor) else (x, None) for x in values]
    axes = [axis for _, axis in pairs]
    with torch._C._ExcludeDispatchKeyGuard(_VMAP):
        if axes.count(None) == len(axes):  # only an outer vmap maps any
            return operator(*values)
        results = rule(
            CVmapInterpreterPtr(interpreter).batchSize(), axes, tuple(x for x, _ in pairs)
        )
    return tuple(_add_batch_dim(x, 0, level) if is_mapped else x for x, is_mapped in results)


def _batch_of_gradient(x: object, level: int) -> Tensor | None:
    """For a level that the tensor lacks, PyTorch makes up a batch of the size offered."""
    if not (isinstance(x, Tensor) and is_batched_gradient(x)):
        return None
    first, second = (torch._remove_batch_dim(x, level, size, 0) for size in (1, 2))
    return first if len(first) == len(second) else None


def under_older_vmap(rule: Rule, *values: object) -> object:
    """A kernel for the key Batched. That vmap counts its levels for each thread, and a GPU's
    backward pass runs on another, so only the tensors can tell the level."""
    for level in itertools.count(1):
        batches = [_batch_of_gradient(x, level) for x in values]
        if sizes := [len(x) for x in batches if x is not None]:
            break
    axes = [None if x is None else 0 for x in batches]
    values = tuple(x if batch is None else batch for x, batch in zip(values, batches, strict=True))
    results = rule(sizes[0], axes, values)
    return tuple(torch._add_batch_dim(x, 0, level) if is_mapped else x for x, is_mapped in results)


# ---- Tensors ----


is_lazy_zero = Tensor._is_zerotensor


def version_of(x: Tensor) -> int:
    return x._version


def surely(condition: bool) -> bool:
    """For a condition on sizes. It is False where it depends on data that a compiler lacks."""
    if not is_dynamo_compiling() and not isinstance(condition, torch.SymBool):
        return bool(condition)  # under torch.jit.trace it is a tensor
    from torch.fx.experimental import symbolic_shapes  # which is slow to import

    if hasattr(symbolic_shapes, "guard_or_false"):  # from PyTorch 2.8 on
        condition = symbolic_shapes.guard_or_false(condition)
    return bool(condition)


# ---- Memory, streams and threads, each by the cheapest way that the version offers ----

to_dlpack = torch._C._to_dlpack
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def make_allocator(device: int) -> Allocator:
    # The allocators that Inductor's generated code calls skip argument parsing and the dispatcher,
    # which more than halves their cost. The one for CUDA allocates on the current device.
    name = "_empty_strided_cpu" if device == HOST else "_empty_strided_cuda"
    direct: Allocator | None = getattr(_guards, name, None)
    if direct and (device == HOST or torch.cuda.device_count() == 1):
        return direct
    target = torch.device("cpu") if device == HOST else torch.device("cuda", device)

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> object:
        if direct and torch._C._cuda_getDevice() == device:
            return direct(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=target)

    return allocate


def find_openmp() -> int:
    """GOMP_parallel, or 0. Searching from PyTorch's own extension finds its own runtime."""
    if not torch._C.has_openmp:
        return 0
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return ctypes.cast(parallel, ctypes.c_void_p).value or 0


# ---- Process groups, checkpoints and compilers ----


def store_of(
    group: "torch.distributed.ProcessGroup", prefix: str
) -> "torch._C._distributed_c10d.Store":
    """A part of the store through which the group's ranks found each other."""
    store = torch.distributed.distributed_c10d._get_process_group_store(group)
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def timeout_of(group: "torch.distributed.ProcessGroup", device: torch.device) -> timedelta:
    timeout: timedelta = group._get_backend(device).options._timeout
    return timeout


RECOMPUTED_FUNCTION = (checkpoint._CheckpointFrame, "recompute_fn")  # a class and its attribute


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def replace_copying_form(mark: Any, copying: Callable[[Tensor, Tensor | None], Tensor]) -> None:
    """Where a graph still needs the old contents of what `mark(x, after)` writes, Inductor marks a
    copy. That of PyTorch 2.11 adds an input's storage offset twice, and so has other contents."""
    original: Any = getattr(auto_functionalize, "auto_functionalized_v2_dense", None)

    def decompose(operator: Any, _only_clone_these_bases: Any = None, **named: Any) -> Any:
        if operator is mark and _only_clone_these_bases:
            (base,) = named["_all_bases"]
            if not (isinstance(base.storage_offset(), int) and base.storage_offset() == 0):
                return None, copying(base, named["after"])
        return original(operator, _only_clone_these_bases, **named)

    vars(auto_functionalize)["auto_functionalized_v2_dense"] = decompose


def _keep_out_of_the_cache() -> None:
    """AOTAutograd does not cache a graph that calls a function which it does not know."""


def pin_overlapping_inputs(x: Tensor) -> None:
    """Makes the graph that Dynamo is tracing valid only for the present geometry of its inputs
    that lie in the storage of the fake tensor x and overlap each other.

    Where such an input is written, AOTAutograd replaces them all with views of one base, and puts
    their sizes and offsets in the graph as constants. Neither a guard nor its cache's key has them.
    """
    if not isinstance(x, FakeTensor) or torch._guards.TracingContext.try_get() is None:
        return
    shape_env: Any = x.fake_mode.shape_env
    storage = x.untyped_storage()._cdata
    inputs = [
        tracked
        for tracked in getattr(shape_env, "tracked_fakes", None) or ()
        if isinstance(tracked.fake, FakeTensor) and tracked.fake.untyped_storage()._cdata == storage
    ]
    if len(inputs) < 2:
        return
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    if tracer is None or torch.compiler.is_exporting():  # an export keeps its inputs as they are
        return

    def called(source: object, method: str) -> Any:
        return CallFunctionNoArgsSource(AttrSource(source, method))

    with shape_env.suppress_guards():
        fakes = [tracked.fake for tracked in inputs]
        overlapping = torch._C._dynamo.guards.compute_overlapping_tensors(fakes, symbolic=True)
    for fake, source in ((fakes[i], inputs[i].source) for i in overlapping):
        for size in (*fake.shape, *fake.stride(), fake.storage_offset()):
            int(size)  # which guards a symbol
        extent = called(called(source, "untyped_storage"), "nbytes")
        for value in (called(source, "storage_offset"), extent):
            install_guard(value.make_guard(GuardBuilder.EQUALS_MATCH))
    if overlapping:
        tracer.output.create_node("call_function", _keep_out_of_the_cache, (), {})
