"""cattn's stand-in for flash-attn's rotary embeddings, in PyTorch's operators.

cos and sin are [positions, pairs], and columns past 2 * pairs are left as they are.
"""

import torch
from torch import Tensor

from cattn_compat.calls import split_heads, unpack
from cattn_compat.rotary import join_pairs, pairs_of, turn
from flash_attn._in_place import overwrite
from flash_attn.ops.triton.rotary import apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    first, second = pairs_of(x, interleaved)
    return join_pairs(-second, first, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Here cos and sin have a row for each token: [tokens, pairs] or [batch, tokens, pairs]."""
    return turn(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is [batch, tokens, heads, dim], or with `cu_seqlens` [tokens, heads, dim]."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place.

    qkv is [batch, tokens, 3, heads, dim], or [batch, tokens, num_heads_q + 2 kv_heads, dim].
    """
    of_keys = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k

    def change(old: Tensor) -> Tensor:
        q, k, v = split_heads(old, num_heads_q)
        q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
        k = apply_rotary(k, *of_keys, seqlen_offsets, interleaved=interleaved)
        return torch.cat((q, k, v), 2).reshape(old.shape)

    return overwrite(qkv, change)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Turns k in place. kv is [batch, tokens, 2, heads, dim]."""

    def change(old: Tensor) -> Tensor:
        k, v = unpack("kv", old, 2, 5)
        k = apply_rotary(k, cos, sin, seqlen_offsets, interleaved=interleaved)
        return torch.stack((k, v), 2)

    return overwrite(kv, change)


class RotaryEmbedding(torch.nn.Module):
    """Keeps cos and sin for the first `dim` columns, and applies them in place.

    With `scale_base` it is xPos (Sun and others, 2022): queries shrink with their position, and
    keys grow by as much. Models subclass the original, so the private names are its names.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        rates = None if scale_base is None else self._decay_rates(device)
        self.register_buffer("scale", rates, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0, dim // 2)
        self._cos_k_cached = self._sin_k_cached = self._cos_cached

    def _shares(self, device: torch.device | str | None) -> Tensor:
        """For each pair, from 0 up to nearly 1."""
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _decay_rates(self, device: torch.device | str | None) -> Tensor:
        return (self._shares(device) + 0.4) / 1.4

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._shares(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        held = self._cos_cached
        if (
            seqlen <= self._seq_len_cached
            and (held.device, held.dtype) == (device, dtype)
            and not (torch.is_grad_enabled() and held.is_inference())  # autograd cannot save those
        ):
            return
        # Casting the module rounds the buffer, which would spoil the angles of late positions.
        is_exact = self.inv_freq.dtype == torch.float32
        inv_freq = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=inv_freq.device, dtype=torch.float32)[:, None]
        angles = positions * inv_freq
        decay: Tensor | float = 1.0
        if self.scale_base is not None:
            rates = self._decay_rates(angles.device)
            decay = rates ** ((positions - seqlen // 2) / self.scale_base)
        cos, sin = angles.cos(), angles.sin()
        self._seq_len_cached = seqlen
        self._cos_cached, self._sin_cached = (cos * decay).to(dtype), (sin * decay).to(dtype)
        self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype), (sin / decay).to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Gives qkv, or (q, kv) if the first argument is q.

        A tensor as `seqlen_offset` needs `max_seqlen`, at this call or an earlier one.
        """
        if max_seqlen is None and isinstance(seqlen_offset, Tensor):
            if not self._seq_len_cached:
                raise ValueError("seqlen_offset is a tensor; it needs max_seqlen")
            max_seqlen = self._seq_len_cached
        elif max_seqlen is None:
            max_seqlen = int(seqlen_offset) + max(x.shape[1] for x in (qkv, kv) if x is not None)
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin = cos_k, sin_k = self._cos_cached, self._sin_cached
        if self.scale_base is not None:
            cos_k, sin_k = self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        return (
            apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset),
        )
