"""`python -m cattn.transformers serve ...` is `transformers serve ...` with cattn as its attention.
That command itself takes only the names of transformers' own."""

from typing import Any

from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.transformers import app

from cattn.transformers import _ATTENTIONS

_validate = ModelManager._validate_args


def _choose(attn_implementation: str | None, *_: Any, **__: Any) -> str:
    return attn_implementation or "cattn"


def _validate_all_but_the_name(manager: Any) -> None:
    name = manager.attn_implementation
    manager.attn_implementation = None if name in _ATTENTIONS else name
    _validate(manager)
    manager.attn_implementation = name


if __name__ == "__main__":
    ModelManager._resolve_attn_implementation = staticmethod(_choose)
    ModelManager._validate_args = _validate_all_but_the_name
    app()
