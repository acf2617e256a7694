"""Importing this module lets a model of diffusers take `set_attention_backend("cattn")`.

Newer processors ask diffusers' registry for their attention. Older ones, such as a UNet's, and some
layers of autoencoders call PyTorch's themselves, and are given the same switch here.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from diffusers import ModelMixin
from diffusers.models import attention_dispatch, attention_processor
from torch import Tensor

from cattn.torch.redirection import Redirection
from cattn.torch.routing import attend_unless_too_wide

__all__: list[str] = []

_NAME = "cattn"
_REGISTRY = attention_dispatch._AttentionBackendRegistry


def _add_member(enumeration: Any, value: str) -> Any:
    """diffusers checks a back end's name against an enumeration, which has no way to grow."""
    member: Any = str.__new__(enumeration, value)
    member._name_, member._value_ = value.upper(), value
    setattr(enumeration, member._name_, member)
    enumeration._member_map_[member._name_] = enumeration._value2member_map_[value] = member
    enumeration._member_names_.append(member._name_)
    return member


_BACKEND = _add_member(attention_dispatch.AttentionBackendName, _NAME)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Tensor:
    """Tensors are [batch, tokens, heads, dim]. diffusers drops any argument that is not named."""
    if return_lse or _parallel_config is not None:
        raise NotImplementedError(
            "cattn's back end has neither return_lse nor diffusers' context parallelism; "
            'for the latter, use set_attention_backend("native")'
        )
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]  # diffusers reads this as the padding of the keys
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = attend_unless_too_wide(
        q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return out.transpose(1, 2)


@functools.cache
def _add_switch(kind: type, method: str) -> bool:
    """Makes the method obey `_attention_backend`, if it calls PyTorch's attention."""
    original: Any = getattr(kind, method)
    names = getattr(getattr(original, "__code__", None), "co_names", ())
    if "scaled_dot_product_attention" not in names:
        return hasattr(original, "obeys_cattn")

    @functools.wraps(original)  # diffusers reads a processor's signature
    def switched(self: Any, *arguments: Any, **named: Any) -> Any:
        if (getattr(self, "_attention_backend", None) or _REGISTRY._active_backend) != _BACKEND:
            return original(self, *arguments, **named)
        with Redirection(attend_unless_too_wide):
            return original(self, *arguments, **named)

    vars(switched)["obeys_cattn"] = True
    setattr(kind, method, switched)
    return True


def _switch_the_rest(model: Any, is_chosen: bool) -> None:
    """diffusers passes over any processor that does not ask its registry, without a word."""
    left = set()
    for module in model.modules():
        processor = getattr(module, "processor", None)
        owner, method = (processor, "__call__") if callable(processor) else (module, "forward")
        if not is_chosen:
            if vars(owner).get("_attention_backend") == _BACKEND:
                owner._attention_backend = None
        elif _add_switch(owner.__class__, method):
            owner._attention_backend = _BACKEND
        elif owner is processor and not hasattr(processor, "_attention_backend"):
            left.add(type(processor).__name__)
    if left:
        warnings.warn(
            f"cattn cannot replace the attention of {', '.join(sorted(left))}, which computes it "
            "by other means than PyTorch's; give the model its default processors first",
            stacklevel=3,
        )


def _followed_by_the_rest(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def choose(model: Any, *arguments: str, **named: str) -> None:
        original(model, *arguments, **named)
        _switch_the_rest(model, _NAME in map(str.lower, (*arguments, *named.values())))

    return choose


_REGISTRY.register(_BACKEND)(_attend)
ModelMixin.set_attention_backend = _followed_by_the_rest(ModelMixin.set_attention_backend)
ModelMixin.reset_attention_backend = _followed_by_the_rest(ModelMixin.reset_attention_backend)
# `with attention_backend("cattn")` is shown no model, so the common processors get the switch now.
for _kind in vars(attention_processor).values():
    if isinstance(_kind, type):
        _add_switch(_kind, "__call__")
