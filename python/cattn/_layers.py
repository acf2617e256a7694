"""Finds the layer for an array library, and imports it on first use.

A layer is a module with the functions `forward`, `forward_any` (which takes modifiers too),
`backward`, `prepare`, `cache_attention`, `append`, `merge`, `summarize` and `draw_seed`.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

from cattn._library import type_name


def _load(name: str) -> ModuleType:
    if name not in ("numpy", "torch", "torch_sdpa"):
        raise AttributeError(name)
    layer = importlib.import_module(f"cattn._{name}")
    setattr(layers, name, layer)
    return layer


# The cache is a module because torch.compile reads a module's attributes without tracing how they
# come about. With a dict, it would compile again after the first call had filled it.
layers = ModuleType("layers")
layers.__getattr__ = _load  # type: ignore[method-assign]


def find_layer(q: object, name: str = "q") -> Any:
    """Imports neither library: if q belongs to one, the caller already has."""
    if isinstance(q, getattr(sys.modules.get("torch"), "Tensor", ())):
        return layers.torch
    if isinstance(q, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return layers.numpy
    raise TypeError(f"{name} is a {type_name(q)}; it must be a NumPy array or a torch.Tensor")
