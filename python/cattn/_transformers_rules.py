"""What a mask function of transformers means, found without calling it.

transformers says which keys a query sees with a function of their indices, which it puts together
from a few closures. A compiler cannot look into a closure. So the functions that make them are
wrapped, and label each with its meaning. They do nothing else, and other kinds of attention never
read the label. A function that has none is evaluated into a mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]


class Rules(NamedTuple):
    """A query sees the keys that all of these allow."""

    causal: bool = False
    left: int | None = None  # how far before the query a key may be
    right: int | None = None
    documents: Tensor | None = None  # [batch, tokens], rising from 0 in each row; only its own


def rules_of(function: MaskFunction) -> Rules | None:
    if function is masking_utils.causal_mask_function:
        return Rules(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Rules()
    return getattr(function, "cattn_rules", None)


def _all_of(*functions: MaskFunction) -> Rules | None:
    causal, fields = False, [None, None, None]
    for function in functions:
        rules = rules_of(function)
        if rules is None:
            return None
        causal = causal or rules.causal
        for place, field in enumerate(rules[1:]):
            if field is not None:
                if fields[place] is not None:
                    return None
                fields[place] = field  # type: ignore[call-overload]
    return Rules(causal, *fields)


def _label(maker: str, meaning: Callable[..., Rules | None]) -> None:
    make = getattr(masking_utils, maker, None)
    if make is None:
        raise ImportError(
            f"this transformers has no masking_utils.{maker}; cattn is tested with version 5.17"
        )

    def make_labelled(*arguments: Any, **named: Any) -> Any:
        function = make(*arguments, **named)
        function.cattn_rules = meaning(*arguments, *named.values())
        return function

    setattr(masking_utils, maker, make_labelled)


def label_mask_functions() -> None:
    _label("and_masks", _all_of)
    _label("sliding_window_overlay", lambda size: Rules(left=size - 1))
    _label("sliding_window_bidirectional_overlay", lambda reach: Rules(left=reach, right=reach))
    _label("packed_sequence_mask_function", lambda documents: Rules(documents=documents))
