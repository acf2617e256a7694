"""What transformers knows when it asks for a mask, and does not say.

It says which keys a query sees with a function of their indices, which it puts together from a few
closures. A compiler cannot look into a closure. So the functions that make them are wrapped, and
label each with its meaning. They do nothing else, and other kinds of attention never read the
label. A function that has none is evaluated into a mask.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

from cattn.transformers._packed_cache import is_marked, without_earlier_documents

MaskFunction = Callable[..., Any]


class Rules(NamedTuple):
    """A query sees the keys that all of these allow."""

    causal: bool = False
    left: int | None = None  # how far before the query a key may be
    right: int | None = None
    chunk: int | None = None  # counted from the end of the left padding
    documents: Tensor | None = None  # [batch, tokens], rising from 0 in each row; only its own

    @property
    def has_positions(self) -> bool:
        return self.causal or self.left is not None or self.chunk is not None

    def options(self) -> dict[str, Any]:
        """For `cattn.attention`, without the documents."""
        options: dict[str, Any] = {"causal": self.causal}
        if self.left is not None:
            options["window"] = (self.left, self.right)
        if self.chunk is not None:
            options["chunk"] = self.chunk
        return options


def rules_of(function: MaskFunction) -> Rules | None:
    if function is masking_utils.causal_mask_function:
        return Rules(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Rules()
    return getattr(function, "cattn_rules", None)


def _all_of(*functions: MaskFunction) -> Rules | None:
    causal, fields = False, [None, None, None, None]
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
    _label("chunked_overlay", lambda size, _: Rules(chunk=size))
    _label("packed_sequence_mask_function", lambda documents: Rules(documents=documents))
    # Later releases apply the rules to positions within each document, as a packed batch does.
    if hasattr(masking_utils, "remap_positions_for_packed_sequence"):
        _label("remap_positions_for_packed_sequence", lambda function, _: rules_of(function))


class QueryPlace(NamedTuple):
    """What `make_mask` gets in place of `q_offset`, which transformers passes on unread."""

    q_offset: Any
    position_ids: Tensor | None
    is_cross_attention: bool
    cache: Any


def carry_position_ids(implementations: tuple[str, ...]) -> None:
    """transformers looks for packed documents only if it has neither a cache nor a mask. With the
    position_ids, `make_mask` finds them in the other cases too, once for all the layers."""
    prepare = masking_utils._preprocess_mask_arguments
    names = tuple(inspect.signature(prepare).parameters)

    def prepare_for_cattn(*arguments: Any, **named: Any) -> Any:
        results = prepare(*arguments, **named)
        given = dict(zip(names, arguments, strict=False)) | named
        if given["config"]._attn_implementation not in implementations:
            return results
        is_finished, padding, documents, queries, keys, q_offset, kv_offset = results
        is_cross_attention = given.get("encoder_hidden_states") is not None
        cache = None if is_cross_attention else given.get("cache", given.get("past_key_values"))
        position_ids = given["position_ids"]
        if is_marked(cache) and not is_finished and (padding is None or padding.ndim == 2):
            shape = (given["inputs_embeds"].shape[0], queries, kv_offset + keys)
            padding = without_earlier_documents(cache, padding, position_ids, shape, q_offset)
        place = QueryPlace(q_offset, position_ids, is_cross_attention, cache)
        return is_finished, padding, documents, queries, keys, place, kv_offset

    masking_utils._preprocess_mask_arguments = prepare_for_cattn
