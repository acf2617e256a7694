"""Finds the layer for an array library, and imports it on first use.

A layer is a module with the functions `forward`, `forward_any` (which takes modifiers too),
`backward`, `prepare`, `cache_attention`, `append`, `merge`, `summarize` and `draw_seed`, and the
dtype `FP32`. Each library has another for FP8, with those of the functions that can take a
`Quantized`, and `quantize`.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

from cattn._fp8 import Quantized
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
for_numpy_fp8 = _on_first_use("cattn._numpy_fp8")
for_torch_fp8 = _on_first_use("cattn._torch_fp8")
for_sdpa = _on_first_use("cattn._torch_sdpa")


def _is_of_torch(x: object, name: str) -> bool:
    """Imports neither library: if x belongs to one, the caller already has."""
    if isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        return True
    if isinstance(x, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return False
    raise TypeError(f"{name} is a {type_name(x)}; it must be a NumPy array or a torch.Tensor")


def find_layer(x: object, name: str = "q") -> Any:
    if name == "q" and isinstance(x, Quantized):
        return find_fp8_layer(x.data, "q.data")
    return for_torch.layer if _is_of_torch(x, name) else for_numpy.layer


def find_fp8_layer(x: object, name: str) -> Any:
    return for_torch_fp8.layer if _is_of_torch(x, name) else for_numpy_fp8.layer
