"""Importing this module lets transformers load a model with `attn_implementation="cattn"`, or with
`"cattn_invariant"` for the invariant mode."""

import functools

from transformers import AttentionInterface, AttentionMaskInterface

from cattn.transformers._attention import attend
from cattn.transformers._batching import admit_to_batching
from cattn.transformers._keywords import IGNORED_KEYWORDS
from cattn.transformers._mask import make_mask
from cattn.transformers._own_attention import Attentions, watch_loading
from cattn.transformers._rules import carry_position_ids, label_mask_functions

__all__ = ["IGNORED_KEYWORDS"]

_ATTENTIONS: Attentions = {}

label_mask_functions()
for _name, _invariant in {"cattn": False, "cattn_invariant": True}.items():
    _ATTENTIONS[_name] = functools.partial(attend, invariant=_invariant)
    AttentionInterface.register(_name, _ATTENTIONS[_name])
    AttentionMaskInterface.register(_name, functools.partial(make_mask, invariant=_invariant))
carry_position_ids(tuple(_ATTENTIONS))
watch_loading(_ATTENTIONS)
admit_to_batching(_ATTENTIONS)
