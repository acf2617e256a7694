"""Finds the layer for an array library, and imports it on first use.

A layer is a module with the functions `forward`, `forward_any` (which takes modifiers too),
`backward`, `prepare`, `cache_attention`, `append`, `merge`, `summarize` and `draw_seed`.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

from cattn._library import type_name


def _on_first_use(name: str) -> ModuleType:
    """Its attribute `layer` is that module.

    The holder is a module because torch.compile reads a module's attributes without tracing how
    they come about. With a dict, it would compile again after the first call had filled it.
    """
    holder = ModuleType(name)

    def load(attribute: str) -> ModuleType:
        if attribute != "layer":
            raise AttributeError(attribute)
        layer = vars(holder)["layer"] = importlib.import_module(name)
        vars(holder).pop("__getattr__", None)  # or Python would not cache the look-up
        return layer

    vars(holder)["__getattr__"] = load
    return holder


for_numpy = _on_first_use("cattn._numpy")
for_torch = _on_first_use("cattn._torch")
for_sdpa = _on_first_use("cattn._torch_sdpa")


def find_layer(q: object, name: str = "q") -> Any:
    """Imports neither library: if q belongs to one, the caller already has."""
    if isinstance(q, getattr(sys.modules.get("torch"), "Tensor", ())):
        return for_torch.layer
    if isinstance(q, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return for_numpy.layer
    raise TypeError(f"{name} is a {type_name(q)}; it must be a NumPy array or a torch.Tensor")
