"""Models that choose their attention by other means than transformers' AttentionInterface."""

import sys
import warnings
from typing import Any

from transformers import PreTrainedModel

from cattn.torch.redirection import Redirection

_advice: dict[type, str] = {}  # by the configuration of each model in which cattn cannot run


def _redirected(layer: Any) -> type:
    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        with Redirection():
            return layer.forward(self, *arguments, **named)

    return type(layer.__name__, (layer,), {"forward": forward, "__module__": layer.__module__})


def _prepare(model: Any, implementation: str) -> None:
    """Some models look their layers' classes up in a table, by the name of the attention."""
    source = vars(sys.modules[type(model).__module__])
    tables = [x for name, x in source.items() if name.endswith("_ATTENTION_CLASSES")]
    advice = 'load it with attn_implementation="eager"'
    if model._supports_sdpa:
        advice = 'load it with attn_implementation="sdpa" and call cattn.route_sdpa()'
    problem = f"{type(model).__name__} has attention of its own, which cattn cannot replace"
    for table in tables:
        if table.get("sdpa") in (None, table.get("eager")) or implementation != "cattn":
            raise NotImplementedError(f"{problem}; {advice}")
        table[implementation] = _redirected(table["sdpa"])
    if not tables and not model._can_set_attn_implementation():
        _advice[type(model.config)] = advice
        warnings.warn(f"{problem}; {advice}", stacklevel=2)


def advice_for(configuration: type) -> str | None:
    """What to do instead, if cattn cannot run in the model of this class of configuration."""
    return _advice.get(configuration)


def watch_loading(implementations: tuple[str, ...]) -> None:
    choose = PreTrainedModel.get_correct_attn_implementation

    def get_correct_attn_implementation(model: Any, *arguments: Any, **named: Any) -> Any:
        chosen = choose(model, *arguments, **named)
        if chosen in implementations:
            _prepare(model, chosen)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation
