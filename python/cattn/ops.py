"""The PyTorch operators, `cattn::attention` and the others of `__all__`.

Importing this module registers them, as does the first call with a tensor. Compilers, exporters and
dispatch modes see cattn as these.

Exported programs hold their schemas, so those only grow. A new option goes at the end, with a
default that turns it off. The forward's results never change, and it stays free of side effects, so
random state comes in as an argument. A further gradient needs a new overload of the backward.
"""

from cattn._torch_cache_ops import append, cache_attention
from cattn._torch_fp8_ops import attention_fp8, cache_attention_fp8, quantize
from cattn._torch_merge import merge_operator as merge
from cattn._torch_ops import attention, attention_backward, attention_backward_all, summarize

__all__ = [
    "append",
    "attention",
    "attention_backward",
    "attention_backward_all",
    "attention_fp8",
    "cache_attention",
    "cache_attention_fp8",
    "merge",
    "quantize",
    "summarize",
]
