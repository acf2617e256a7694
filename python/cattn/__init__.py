"""Exact attention, computed in tiles, for NumPy arrays and PyTorch tensors on CPUs and GPUs."""

from cattn import _native
from cattn._attention import Plan, attention, packed_attention, plan
from cattn._devices import Device, describe, devices, kernels

__all__ = [
    "Device",
    "Plan",
    "__version__",
    "attention",
    "describe",
    "devices",
    "kernels",
    "packed_attention",
    "plan",
]

__version__: str = _native.version()
