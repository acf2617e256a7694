"""Models that do more than hand their attention to transformers' AttentionInterface.

Each kind is recognised in the model's source when it loads, and none by its name.
"""

import contextlib
import copy
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from cattn.torch.redirection import Redirection
from cattn.transformers._lazy import built

Attentions = dict[str, Callable[..., tuple[Tensor, None]]]  # cattn's, by name

_advice: dict[type, str] = {}  # by the configuration of each model in which cattn cannot run
# The configurations of models that have eager attention alone. Nothing else reads the `is_causal`
# of their layers, so it may be untrue.
EAGER_ONLY: set[type] = set()


def advice_for(configuration: type) -> str | None:
    """What to do instead, if cattn cannot run in the model of this class of configuration."""
    return _advice.get(configuration)


def _redirection(attend: Callable[..., tuple[Tensor, None]]) -> Redirection:
    """Unlike the stand-in for PyTorch's attention, this takes the compact mask."""

    def stand_in(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        out, _ = attend(None, query, key, value, attn_mask, dropout_p, scale, is_causal=is_causal)
        return out.transpose(1, 2)

    return Redirection(stand_in)


@functools.cache
def _redirected(layer: Any, chosen: str) -> type:
    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        with _redirection(AttentionInterface()[chosen]):
            return layer.forward(self, *arguments, **named)

    def __reduce__(self: Any) -> Any:  # its name is that of the layer, so pickle cannot find it
        return _new_redirected, (layer, chosen), self.__getstate__()

    members = {"forward": forward, "__reduce__": __reduce__, "__module__": layer.__module__}
    return type(layer.__name__, (layer,), members)


def _new_redirected(layer: Any, chosen: str) -> Any:
    return object.__new__(_redirected(layer, chosen))


def _run_as_under_sdpa(layer: Any, attentions: Attentions) -> None:
    """For a layer that compares the name of its attention with "sdpa"."""
    original = layer.forward

    @functools.wraps(original)
    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        attend = attentions.get(self.config._attn_implementation)
        if attend is None:
            return original(self, *arguments, **named)
        twin = copy.copy(self)  # it shares the weights
        twin.config = copy.copy(self.config)
        twin.config._attn_implementation_internal = "sdpa"
        with _redirection(attend):
            return original(twin, *arguments, **named)

    layer.forward = forward


def _give_real_masks(layer: Any) -> None:
    """For a layer that would pass over a mask that is no tensor."""
    original = layer.forward

    @functools.wraps(original)
    def forward(*arguments: Any, **named: Any) -> Any:
        return original(*built(arguments), **{name: built(x) for name, x in named.items()})

    layer.forward = forward


@functools.cache
def _layers_of(source: str) -> dict[type, str]:
    """The layers that a model's file defines and that speak of a mask's type or of sdpa, with the
    text of their `forward`."""
    layers = {}
    for x in vars(sys.modules[source]).values():
        is_layer = isinstance(x, type) and issubclass(x, torch.nn.Module) and x.__module__ == source
        if is_layer and "forward" in vars(x) and not issubclass(x, PreTrainedModel):
            names = inspect.unwrap(x.forward).__code__.co_names
            if "_attn_implementation" in names or "isinstance" in names:
                with contextlib.suppress(OSError):  # a model typed at a prompt has no file
                    layers[x] = inspect.getsource(x.forward)
    return layers


def _adapt_layers(source: str, attentions: Attentions) -> bool:
    """Whether a layer of this file now runs as under sdpa."""
    found = False
    for layer, text in _layers_of(source).items():
        if "isinstance(attention_mask, torch.Tensor)" in text:
            _give_real_masks(layer)
        # One that passes `indices` under any other name is better served by those.
        if "config._attn_implementation" in text and '"sdpa"' in text and " indices=" not in text:
            _run_as_under_sdpa(layer, attentions)
            found = True
    return found


def _prepare(model: Any, chosen: str, is_adapted: bool) -> None:
    problem = f"{type(model).__name__} has attention of its own, which cattn cannot replace"
    advice = 'load it with attn_implementation="eager"'
    if model._supports_sdpa:
        advice = 'load it with attn_implementation="sdpa" and call cattn.route_sdpa()'
    elif not model._supports_flash_attn:
        EAGER_ONLY.add(type(model.config))
    tables = _tables_of(model)
    for table in tables:
        if "sdpa" not in table or (table["sdpa"] is table.get("eager") and not is_adapted):
            raise NotImplementedError(f"{problem}; {advice}")
        if chosen not in table:
            table[chosen] = table["sdpa"] if is_adapted else _redirected(table["sdpa"], chosen)
    if not tables and not is_adapted and not model._can_set_attn_implementation():
        _advice[type(model.config)] = advice
        warnings.warn(f"{problem}; {advice}", stacklevel=2)


def _tables_of(model: Any) -> list[dict[str, type]]:
    """Some models look their layers' classes up in these, by the name of the attention."""
    source = vars(sys.modules[type(model).__module__])
    return [x for name, x in source.items() if name.endswith("_ATTENTION_CLASSES")]


def _change_classes(model: Any, chosen: str, attentions: Attentions) -> None:
    """`set_attn_implementation` leaves the layers that were chosen from a table as they are."""
    for table in _tables_of(model):
        ours = [table[name] for name in attentions if name in table]
        replaced = [table.get("eager"), table["sdpa"], *ours] if chosen in attentions else ours
        for layer in model.modules():
            if type(layer) in replaced and chosen in table:
                layer.__class__ = table[chosen]


def watch_loading(attentions: Attentions) -> None:
    choose = PreTrainedModel.get_correct_attn_implementation
    adapt_layers = functools.cache(lambda source: _adapt_layers(source, attentions))

    def get_correct_attn_implementation(model: Any, *arguments: Any, **named: Any) -> Any:
        chosen = choose(model, *arguments, **named)
        if chosen in attentions:
            _prepare(model, chosen, adapt_layers(type(model).__module__))
        if chosen in attentions or model.config._attn_implementation in attentions:
            _change_classes(model, chosen, attentions)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation
