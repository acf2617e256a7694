"""Calls of the extension on tensors that are just their memory, unseen by the rest of PyTorch."""

import itertools
from collections.abc import Callable, MutableMapping

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from cattn import _native
from cattn._errors import label
from cattn._fields import INDICES, KINDS, Problem, count_sequences, has_function, leader_of, written
from cattn._fp8 import shape_of_scales
from cattn.arrays import (
    INTEGERS_MUST_FIT,
    LARGEST_INDEX,
    Allocator,
    Library,
    check_captured_integers,
    check_length,
)
from cattn.torch import private
from cattn.torch.tensors import NUMBERS, unexpanded

_OTHER_INTEGERS = (torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_FUNCTIONS = ("score_mod", "mask_mod")
_NEED_CARE = INDICES | {"k_length", "mask_summary", *_FUNCTIONS}

# ---- How the extension reaches PyTorch ----


class _Allocators(dict[int, Allocator]):
    def __missing__(self, device: int) -> Allocator:
        return self.setdefault(device, private.make_allocator(device))


def _is_forked() -> bool:
    """Whether this process is a fork. The extension sees only the forks after its import."""
    forked_without_exec = 0x40
    try:
        with open("/proc/self/stat", "rb") as stat:
            flags = int(stat.read().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & forked_without_exec)


# Making a guard takes as long as a call, which a program that alternates must not pay each time.
_STRANGERS_PER_GUARD = 64
_strangers = itertools.count()
_guards: dict[int, Callable[..., bool]] = {}


NEEDS_AUTOGRAD = object()


def _admit(*tensors: Tensor) -> object:
    """For tensors that no guard knows: True if they may go straight to the extension,
    NEEDS_AUTOGRAD if only that is in the way, and otherwise None. A guard tells in one call that
    others are of the same kind, in less than half the time of these questions."""
    if private.is_watched() or private.is_any_autocast_enabled():
        return None
    is_learned = False
    for x in tensors:
        if x.is_neg():
            return None
        is_learned = is_learned or x.requires_grad
    if is_learned:
        return NEEDS_AUTOGRAD if torch.is_grad_enabled() else True
    if len(tensors) not in _guards or next(_strangers) % _STRANGERS_PER_GUARD == 0:
        is_aliased = len(set(map(id, tensors))) < len(tensors)  # which a guard never accepts
        if not is_aliased and (guard := private.make_guard(tensors)):
            _guards[len(tensors)] = guard
    return True


def note_writes(problem: Problem) -> None:
    """So that autograd notices if it had saved the old contents."""
    for name in written(problem):
        increment_version(problem[name])


LIBRARY = Library[Tensor](
    allocators=_Allocators(),
    dtypes=(*NUMBERS, torch.uint8),
    to_dlpack=private.to_dlpack,
    current_stream=private.current_stream,
    count_threads=torch.get_num_threads,
    openmp=0 if _is_forked() else private.find_openmp(),
    exchange=getattr(Tensor, "__dlpack_c_exchange_api__", None),
    tensor_type=Tensor,
    parameter_type=torch.nn.Parameter,
    guards=_guards,
    admit=_admit,
    note_writes=note_writes,
)

# ---- Summaries ----

# From a summary's data to the caller's tensors and their versions at the time. Were those in the
# Summary, compiled code would be specialised on them, and could not compare them when it runs.
_sources: MutableMapping[Tensor, list[tuple[Tensor, int]]] = WeakIdKeyDictionary()
_OUTDATED = {
    "mask_summary": "mask was changed in place after cattn.summarize; it needs a new summary",
    "mask_mod_summary": "a tensor of mask_mod, or of the sequences, was changed in place after the "
    "function was summarised; it needs a new summary",
}


def summarize(mask_or_bias: Tensor) -> Tensor:
    size = _native.plan_summary(LIBRARY, mask_or_bias, {})
    data = mask_or_bias.new_empty(size, dtype=torch.uint8)
    _native.summarize(LIBRARY, mask_or_bias, {"mask_summary": data})
    return data


def summarize_mask_mod(given: Problem) -> Tensor:
    problem = lendable(given | {"v": given["k"]})  # indices are checked as those of a whole call
    size = _native.plan_mask_mod_summary(LIBRARY, problem)
    data: Tensor = problem["q"].new_empty(size, dtype=torch.uint8)
    _native.summarize_mask_mod(LIBRARY, problem | {"mask_mod_summary": data})
    return data


def watch_for_changes(data: Tensor, *sources: Tensor) -> None:
    """Tensors that were made in inference mode count no versions."""
    _sources[data] = [(x, private.version_of(x)) for x in sources if not x.is_inference()]


def refuse_outdated_summary(problem: Problem) -> None:
    """Whoever changes a mask in place expects the next call to follow."""
    for name in _OUTDATED:
        if name in problem and not is_dynamo_compiling():
            for x, version in _sources.get(problem[name], ()):
                if private.version_of(x) != version:
                    raise ValueError(_OUTDATED[name])


# ---- Problems ----


def _to_int64(x: Tensor) -> Tensor:
    signed = x.long()
    return signed.masked_fill_(signed < 0, LARGEST_INDEX) if x.dtype is torch.uint64 else signed


# The version of each captured tensor on a GPU when it was last checked, so that layers pay once.
_checked: MutableMapping[Tensor, int] = WeakIdKeyDictionary()


def check_integers(name: str, x: Tensor) -> None:
    """Of a captured tensor. On a GPU it does not wait, and an assertion fails there."""
    if x.dtype is not torch.int64 or not x.numel() or not (x.is_cpu or x.is_cuda):
        return
    if x.is_cpu:
        least, most = unexpanded(x).aminmax()
        check_captured_integers(name, int(least), int(most))
        return
    version = -1 if x.is_inference() else private.version_of(x)
    if (version < 0 or _checked.get(x) != version) and not torch.cuda.is_current_stream_capturing():
        stored = unexpanded(x)
        private.assert_async((stored == stored.int()).all(), f"{name}: {INTEGERS_MUST_FIT}")
        _checked[x] = version


def _prepare_functions(problem: Problem) -> None:
    for name, x in problem.items():
        if name in _FUNCTIONS:  # an operator gets a list
            problem[name] = tuple(x)
        elif KINDS[name] == "captured":
            check_integers(label(name, problem), x)


def lendable(given: Problem, checks_indices: bool = True) -> Problem:
    """With its indices contiguous and on the device. It never waits for that device, so this is the
    last moment at which the values that the host has can be judged."""
    problem = dict(given)
    if _NEED_CARE.isdisjoint(problem):
        return problem
    leader = problem[leader_of(problem)]
    refuse_outdated_summary(problem)
    if has_function(problem):
        _prepare_functions(problem)
    length = problem.pop("k_length", None)
    if length is not None:
        check_length(length)
        problem["k_lengths"] = torch.full(
            (count_sequences(problem),), length, dtype=torch.int32, device="cpu"
        )
    on_host = []
    for name in INDICES.intersection(problem):
        x = problem[name]
        problem[name] = (_to_int64(x) if x.dtype in _OTHER_INTEGERS else x).contiguous()
        if x.is_cpu and leader.is_cuda:
            on_host.append(name)
    if on_host and checks_indices:
        _native.check_indices(LIBRARY, problem)
    for name in on_host:
        if name == "k_lengths" and length is not None:  # a graph can capture a fill
            problem[name] = leader.new_full(problem[name].shape, length, dtype=torch.int32)
        elif torch.cuda.is_current_stream_capturing():
            raise ValueError(
                f"{label(name, problem)} is on the host; in a CUDA graph it must be on "
                f"{leader.device}"
            )
        else:  # the driver has read pageable memory, but not pinned, by the time the copy returns
            x = problem[name].clone() if problem[name].is_pinned() else problem[name]
            problem[name] = x.to(leader.device, non_blocking=True)
    return problem


def forward(problem: Problem) -> Tensor | tuple[Tensor, Tensor]:
    results = _native.forward(LIBRARY, lendable(problem))
    note_writes(problem)
    return results


def append(problem: Problem) -> None:
    _native.append(LIBRARY, lendable(problem))
    note_writes(problem)


def backward(given: Problem) -> tuple[Tensor, Tensor, Tensor]:
    problem = lendable(given)
    q, out, dout = problem["q"], problem["out"], problem["dout"]
    if dout.dtype is not q.dtype and dout.dtype is out.dtype is torch.float32:
        problem["dout"] = dout.to(q.dtype)
    if torch.are_deterministic_algorithms_enabled():
        problem["deterministic"] = True
    gradients = _native.backward(LIBRARY, problem)
    note_writes(problem)
    return gradients


def merge(outs: list[Tensor], lses: list[Tensor], results: Problem) -> tuple[Tensor, Tensor]:
    return _native.merge(LIBRARY, results, outs, lses)


def new_quantized(x: Tensor, block: int, _rotate: bool) -> tuple[Tensor, Tensor]:
    data = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return data, x.new_empty(shape_of_scales(x.shape, block), dtype=torch.float32)


def quantize(x: Tensor, block: int, rotate: bool) -> tuple[Tensor, Tensor]:
    data, scale = new_quantized(x, block, rotate)
    _native.quantize(LIBRARY, {"q": x, "out": data, "q_scale": scale, "q_block": block}, rotate)
    return data, scale
