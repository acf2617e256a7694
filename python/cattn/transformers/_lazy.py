"""An object that builds the tensor it stands for when a model first uses it as one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

_OPERATORS = (
    "add", "and", "eq", "ge", "getitem", "gt", "invert", "le", "len", "lt", "mul", "ne", "neg",
    "or", "radd", "rand", "rmul", "ror", "rsub", "setitem", "sub", "truediv",
)  # fmt: skip


def built(x: Any) -> Any:
    """With tensors in place of the lazy ones."""
    if type(x) in (list, tuple):
        return type(x)([built(part) for part in x])
    return x.tensor() if isinstance(x, LazyTensor) else x


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.tensor(), name)(*built(others))


class LazyTensor:
    def tensor(self) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the attention mask has no {name}")
        return getattr(self.tensor(), name)

    def __bool__(self) -> bool:
        return True  # or a test of truth would build it, for its length

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named = {name: built(x) for name, x in (named or {}).items()}
        return function(*built(arguments), **named)


for _name in _OPERATORS:
    setattr(LazyTensor, f"__{_name}__", _operator(f"__{_name}__"))
