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

_IS_INVARIANT = {"cattn": False, "cattn_invariant": True}

label_mask_functions()
carry_position_ids(tuple(_IS_INVARIANT))
watch_loading(tuple(_IS_INVARIANT))
for _name, _invariant in _IS_INVARIANT.items():
    AttentionInterface.register(_name, functools.partial(attend, invariant=_invariant))
    AttentionMaskInterface.register(_name, functools.partial(make_mask, invariant=_invariant))
