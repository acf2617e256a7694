"""cattn's stand-in for `flash_attn.ops.triton`. It does not use Triton."""
