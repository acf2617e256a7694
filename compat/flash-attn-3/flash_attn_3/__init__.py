"""cattn's stand-in for FlashAttention-3. It is not the original, and holds none of its code."""
