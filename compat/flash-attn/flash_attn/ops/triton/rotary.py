"""cattn's stand-in for flash-attn's rotary kernel, in PyTorch's operators."""

from torch import Tensor

from cattn_compat.calls import check_axes
from cattn_compat.rotary import find_positions, turn, turn_at
from flash_attn._in_place import overwrite


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Turns token t of each sequence to position seqlen_offsets + t, or with `conjugate` back.

    Args:
        x: [batch, tokens, heads, dim], or with `cu_seqlens` [tokens, heads, dim].
        cos, sin: [positions, pairs]. They get no gradient.
        seqlen_offsets: One integer, or [batch].
        max_seqlen: A hint, which has no effect.
    """
    check_axes("x", x, "cu_seqlens", cu_seqlens)
    cos, sin = cos.detach(), -sin.detach() if conjugate else sin.detach()

    def change(old: Tensor) -> Tensor:
        if cu_seqlens is not None or isinstance(seqlen_offsets, Tensor):
            positions = find_positions(old, seqlen_offsets, cu_seqlens)
            return turn_at(old, cos, sin, positions, interleaved)
        first, end = seqlen_offsets, seqlen_offsets + old.shape[1]
        if first < 0 or end > len(cos):
            raise ValueError(
                f"seqlen_offsets is {first}; x's {old.shape[1]} tokens must lie within the "
                f"{len(cos)} positions of cos"
            )
        return turn(old, cos[first:end], sin[first:end], interleaved)

    return overwrite(x, change) if inplace else change(x)
