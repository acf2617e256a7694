"""Writing in place as flash-attn's rotary kernel does."""

from torch import Tensor


def overwrite(x: Tensor, result: Tensor) -> Tensor:
    """Copies the result into x, and returns whichever of them carries the result's gradient.

    Autograd is not told of the write. It would refuse one to a leaf or to a part from `unbind`,
    both of which the original takes.
    """
    (x.data if x.requires_grad else x).copy_(result.detach())
    return result if result.requires_grad else x
