"""Runs one layer that is written for PyTorch's attention on cattn, and leaves all others alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cattn._attention import scaled_dot_product_attention


class Redirection(TorchFunctionMode):
    def __init__(self, stand_in: Callable[..., Any] = scaled_dot_product_attention) -> None:
        super().__init__()
        self.stand_in = stand_in

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            function = self.stand_in
        return function(*arguments, **named or {})
