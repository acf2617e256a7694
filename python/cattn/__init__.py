"""Exact attention, computed in tiles, for NumPy arrays and PyTorch tensors on CPUs and GPUs."""

import os as _os

from cattn import _log, _native
from cattn._attention import (
    Plan,
    attention,
    attention_backward,
    attention_jvp,
    flex_attention,
    packed_attention,
    plan,
    scaled_dot_product_attention,
    summarize,
    summarize_mask_mod,
)
from cattn._cache import append, cache_attention
from cattn._devices import (
    Device,
    describe,
    devices,
    get_spare_multiprocessors,
    kernels,
    set_spare_multiprocessors,
)
from cattn._fp8 import quantize
from cattn._merge import merge
from cattn._records import BlockMask, MaskModSummary, QuantBlocks, Quantized, Rotary, Summary
from cattn._routing import Routing, route_sdpa

__all__ = [
    "BlockMask",
    "Device",
    "MaskModSummary",
    "Plan",
    "QuantBlocks",
    "Quantized",
    "Rotary",
    "Routing",
    "Summary",
    "__version__",
    "append",
    "attention",
    "attention_backward",
    "attention_jvp",
    "cache_attention",
    "describe",
    "devices",
    "flex_attention",
    "get_spare_multiprocessors",
    "kernels",
    "merge",
    "packed_attention",
    "plan",
    "quantize",
    "route_sdpa",
    "scaled_dot_product_attention",
    "set_spare_multiprocessors",
    "summarize",
    "summarize_mask_mod",
]

__version__: str = _native.version()

if _os.environ.get("CATTN_LOG", "0") not in ("", "0"):
    _log.start()
