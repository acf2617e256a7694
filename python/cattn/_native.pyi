from collections.abc import Callable
from typing import Any

from cattn._library import Cache, Library, Modifiers, NewTokens, Rules, Sequences

def forward(
    library: Library,
    q: object,
    k: object,
    v: object,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    fp32_out: bool,
    return_lse: bool,
    /,
) -> Any: ...
def forward_guarded(
    library: Library,
    q: object,
    k: object,
    v: object,
    guard: Callable[[Any, Any, Any], bool] | None,
    rules: Rules,
    return_lse: bool,
    /,
) -> Any: ...
def plan_forward(
    library: Library,
    q: object,
    k: object,
    v: object,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    fp32_out: bool,
    return_lse: bool,
    /,
) -> tuple[str, int, int, int]: ...
def backward(
    library: Library,
    q: object,
    k: object,
    v: object,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    deterministic: bool,
    out: object,
    lse: object,
    dout: object,
    dlse: object,
    dq: object,
    dk: object,
    dv: object,
    dbias: object,
    dsinks: object,
    /,
) -> tuple[Any, Any, Any]: ...
def plan_backward(
    library: Library,
    q: object,
    k: object,
    v: object,
    sequences: Sequences | None,
    rules: Rules,
    modifiers: Modifiers | None,
    fp32_out: bool,
    deterministic: bool,
    dbias: bool,
    /,
) -> tuple[str, int, int, int]: ...
def cache_forward(
    library: Library,
    q: object,
    k_cache: object,
    v_cache: object,
    sequences: Sequences,
    rules: Rules,
    modifiers: Modifiers | None,
    cache: Cache,
    new: NewTokens | None,
    fp32_out: bool,
    return_lse: bool,
    /,
) -> Any: ...
def append(
    library: Library,
    q_to_turn_in_place: object,
    k_cache: object,
    v_cache: object,
    sequences: Sequences,
    cache: Cache,
    new: NewTokens,
    /,
) -> None: ...
def merge(
    library: Library,
    outs: tuple[Any, ...],
    lses: tuple[Any, ...],
    dtype_index: int,
    into: tuple[Any, ...] | None,
    /,
) -> tuple[Any, Any]: ...
def quantize(
    library: Library, x: object, out: object, scale: object, block: int, rotate: bool, /
) -> None: ...
def plan_summary(library: Library, mask_or_bias: object, /) -> int: ...
def summarize(library: Library, mask_or_bias: object, summary: object, /) -> Any: ...
def get_spare_multiprocessors() -> int: ...
def set_spare_multiprocessors(count: int, /) -> None: ...
def count_gpus() -> int: ...
def describe_device(device: int, /) -> tuple[str, str, int, int]: ...
def kernel_names(device: int, /) -> list[str]: ...
def version() -> str: ...
