"""Attention over a sequence that is split among the ranks of a torch.distributed process group."""

from cattn.distributed._all_to_all import all_to_all_attention
from cattn.distributed._layout import Layout
from cattn.distributed._ring import ring_attention

__all__ = ["Layout", "all_to_all_attention", "ring_attention"]
