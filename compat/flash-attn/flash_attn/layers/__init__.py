"""cattn's stand-in for `flash_attn.layers`, of which it has the rotary embedding."""
