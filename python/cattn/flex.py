"""A stand-in for the module torch.nn.attention.flex_attention.

`flex_attention` and `create_block_mask` are cattn's. Every other name is PyTorch's own.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as _theirs

from cattn._attention import flex_attention, summarize_mask_mod
from cattn._options import MaskMod
from cattn._records import MaskModSummary

__all__ = ["create_block_mask", "flex_attention"]
__all__ += [name for name in _theirs.__all__ if name not in __all__]

_PAIRS_AT_ONCE = 2**24
_LISTS = _theirs.BlockMask.__annotations__.keys() - {"mask_mod", "seq_lengths", "BLOCK_SIZE"}


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(_theirs, name)


class SummarizedBlockMask(_theirs.BlockMask):
    """cattn reads only its summary. PyTorch's lists of blocks are made when they are asked for."""

    from_kv_blocks = _theirs.BlockMask.from_kv_blocks  # which makes one of PyTorch's own class

    def __init__(
        self,
        summary: MaskModSummary,
        shape: tuple[int, int, int, int],
        device: torch.device,
        block_size: tuple[int, int],
    ) -> None:
        self.summary, self._batch, self._device = summary, shape[:2], device
        self.mask_mod, self.seq_lengths, self.BLOCK_SIZE = summary.function, shape[2:], block_size

    @property
    def shape(self) -> tuple[int, ...]:
        return *self._batch, *self.seq_lengths

    def to(self, device: torch.device | str) -> _theirs.BlockMask:
        is_there = torch.empty(0, device=device).device == self._device
        return self if is_there else super().to(device)

    def __getattr__(self, name: str) -> Any:
        if name not in _LISTS:
            raise AttributeError(name)
        vars(self).update(vars(self._with_lists()) | vars(self))
        return object.__getattribute__(self, name)

    def _with_lists(self) -> _theirs.BlockMask:
        """PyTorch stores the whole mask to make them, so it gets a few rows of blocks at a time."""
        (batch, heads, queries, keys), size = self.shape, self.BLOCK_SIZE
        step = max(_PAIRS_AT_ONCE // (batch * heads * keys * size[0]), 1) * size[0]

        def part_from(first: int) -> _theirs.BlockMask:
            def shifted(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Any:
                return self.summary.function(b, h, q + first, k)

            rows = min(step, queries - first)
            return _theirs.create_block_mask(shifted, batch, heads, rows, keys, self._device, size)

        parts = [part_from(first) for first in range(0, queries, step)]
        names = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"
        lists: Any = {name: torch.cat([getattr(x, name) for x in parts], 2) for name in names}
        whole: _theirs.BlockMask = _theirs.BlockMask.from_kv_blocks(**lists, BLOCK_SIZE=size)
        return whole


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    **_for_pytorchs_kernels: object,
) -> _theirs.BlockMask:
    """Summarises the function on the device, without storing a tokens x tokens tensor.

    The result is a BlockMask of PyTorch's, which holds the function and the tensors that it
    captures as they are now. By default the device is the GPU, if there is one.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    batch, heads = 1 if B is None else B, 1 if H is None else H
    token = torch.empty(64, dtype=torch.float16, device=device)
    q, k = [token.expand(batch, tokens, heads, -1) for tokens in (Q_LEN, KV_LEN)]
    size = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    summary = summarize_mask_mod(mask_mod, q, k)
    return SummarizedBlockMask(summary, (batch, heads, Q_LEN, KV_LEN), token.device, size)
