"""Runs one layer that is written for PyTorch's attention on cattn, and leaves all others alone."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from cattn.torch.routing import PYTORCHS


class Redirection(TorchFunctionMode):
    def __init__(self, stand_in: Callable[..., Any]) -> None:
        super().__init__()
        self.stand_in = stand_in

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        if function is PYTORCHS:
            function = self.stand_in
        return function(*arguments, **named or {})
