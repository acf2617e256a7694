"""What cattn's stand-ins for flash-attn and FlashAttention-3 have in common. It is not public."""
