"""cattn's stand-in for flash-attn's compiled extension.

Its names can be imported, as TransformerEngine needs, but not called: their positional arguments
are private to each release of the original.
"""

from cattn_compat.calls import refused

_INTERFACE = "flash_attn.flash_attn_interface"

fwd = refused("flash_attn_2_cuda.fwd", f"{_INTERFACE}._flash_attn_forward")
varlen_fwd = refused("flash_attn_2_cuda.varlen_fwd", f"{_INTERFACE}._flash_attn_varlen_forward")
bwd = refused("flash_attn_2_cuda.bwd", f"{_INTERFACE}._flash_attn_backward")
varlen_bwd = refused("flash_attn_2_cuda.varlen_bwd", f"{_INTERFACE}._flash_attn_varlen_backward")
fwd_kvcache = refused("flash_attn_2_cuda.fwd_kvcache", "flash_attn.flash_attn_with_kvcache")
