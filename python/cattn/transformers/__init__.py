"""Importing this module lets transformers load a model with `attn_implementation="cattn"`, or with
`"cattn_invariant"` for the invariant mode."""

import functools

from transformers import AttentionInterface, AttentionMaskInterface

from cattn.transformers._attention import attend
from cattn.transformers._keywords import IGNORED_KEYWORDS
from cattn.transformers._mask import make_mask
from cattn.transformers._own_attention import watch_loading
from cattn.transformers._rules import carry_position_ids, label_mask_functions

__all__ = ["IGNORED_KEYWORDS"]

_IMPLEMENTATIONS = {"cattn": attend, "cattn_invariant": functools.partial(attend, invariant=True)}

label_mask_functions()
carry_position_ids(tuple(_IMPLEMENTATIONS))
watch_loading(tuple(_IMPLEMENTATIONS))
for _name, _function in _IMPLEMENTATIONS.items():
    AttentionInterface.register(_name, _function)
    AttentionMaskInterface.register(_name, make_mask)
