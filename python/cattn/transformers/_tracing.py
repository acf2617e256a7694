"""When the host cannot ask for a tensor's values."""

from torch import Tensor
from transformers.utils import import_utils

from cattn.torch.private import is_mapped


def is_tracing(x: Tensor) -> bool:
    """Under vmap too, where each example has its own, and on the meta device."""
    return bool(import_utils.is_tracing(x)) or is_mapped(x) or x.is_meta
