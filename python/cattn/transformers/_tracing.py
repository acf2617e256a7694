"""When the host cannot ask for a tensor's values."""

from torch import Tensor
from transformers.utils import import_utils

from cattn.torch.private import is_transformed


def is_tracing(x: Tensor) -> bool:
    """Under torch.func too, whose tensors have no memory to read, and on the meta device."""
    return bool(import_utils.is_tracing(x)) or is_transformed() or x.is_meta
