from typing import Any

from cattn._library import Library, Rules, Sequences

def forward(
    library: Library,
    q: object,
    k: object,
    v: object,
    sequences: Sequences | None,
    rules: Rules,
    fp32_out: bool,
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
    fp32_out: bool,
    return_lse: bool,
    /,
) -> tuple[str, int, int, int]: ...
def count_gpus() -> int: ...
def describe_device(device: int, /) -> tuple[str, str, int, int]: ...
def kernel_names(device: int, /) -> list[str]: ...
def version() -> str: ...
