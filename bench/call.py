"""What a contender hands to the race, and what contenders share during one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_caches: list[Any] = []


@dataclass(frozen=True)
class Call:
    """All that can be done beforehand is already done."""

    run: Callable[[], Any]
    error: Callable[[Any], float]  # of what `run` gave, as a share of what is allowed
    flop: float = 0  # in one repetition
    note: str = ""  # such as the kernel's name
    repetitions: int = 1  # in one `run`
    counts: dict[str, int] = field(default_factory=dict)


def per_race(make: Function) -> Function:
    """Keeps what a function makes, such as inputs, until `end_race`."""
    _caches.append(cached := cache(make))
    return cast(Function, cached)


def end_race() -> None:
    for cached in _caches:
        cached.cache_clear()
