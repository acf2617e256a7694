"""cattn's stand-in for `flash_attn.ops`, of which it has the rotary embedding."""
