"""What all the operators share: their library, and the forms in which the dispatcher takes options.

It would convert some types that are wrong, so those are refused here.
"""

from typing import Any

import torch
from torch import Tensor

from cattn._library import Rules, Sequences
from cattn._modifiers import spell

library = torch.library.Library("cattn", "FRAGMENT")  # type: ignore[no-untyped-call]


def define(schema: str) -> None:
    library.define(schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]


def python_number(x: Any) -> Any:
    """The compiler takes a NumPy scalar, such as 1 / np.sqrt(dim), for an array."""
    return x.item() if type(x).__module__ == "numpy" else x


def real(name: str, x: Any) -> Any:
    if isinstance(x, Tensor):
        raise TypeError(f"{name} is a tensor; it must be a number or None")
    return python_number(x)


def integer(name: str, x: Any) -> Any:
    if isinstance(x, bool):
        raise TypeError(f"{name} is {x}; it must be an integer or None")
    return python_number(x)


def flatten_sequences(sequences: Sequences) -> list[Tensor | None]:
    return [
        x if x is None or isinstance(x, Tensor) else torch.as_tensor(x, device="cpu")
        for x in sequences
    ]


def flatten_rules(rules: Rules) -> tuple[Any, ...]:
    """With the window as two bounds."""
    causal, scale, window, chunk, query_position, invariant = rules
    if window is not None and not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise TypeError(f"window is {window!r}; it must be (left, right) or None")
    left, right = window or (None, None)
    named = {
        "window[0]": left,
        "window[1]": right,
        "chunk": chunk,
        "query_position": query_position,
    }
    integers = [integer(name, x) for name, x in named.items()]
    return (bool(causal), real("scale", scale), *integers, bool(invariant))


def output_shapes(
    q_offsets: Tensor | None, values: Tensor, out_dtype: Any, **tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """out and the LSE, for a fake kernel. It checks only the axes of `tokens`, among which is q.
    The extension checks the rest when the call runs."""
    for name, x in tokens.items():
        if x.dim() != (4 if q_offsets is None else 3):
            axes = "[batch, tokens, heads, dim]" if q_offsets is None else "[tokens, heads, dim]"
            raise ValueError(f"{name} has shape {spell(x.shape)}; it must be {axes}")
    q = tokens["q"]
    *batch, queries, heads, _ = q.shape
    out = q.new_empty((*batch, queries, heads, values.shape[-1]), dtype=out_dtype)
    return out, q.new_empty((*batch, heads, queries), dtype=torch.float32)


def refuse_stray_meta(first: Tensor, *values: object) -> None:
    """One meta tensor is enough to reach a fake kernel, which would leave results unwritten."""
    if not first.is_meta and any(isinstance(x, Tensor) and x.is_meta for x in values):
        raise ValueError(f"an argument is on meta; all must be on {first.device}")
