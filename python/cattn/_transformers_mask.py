"""What a model's layers get in place of a queries by keys mask. It is made once for all of them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import numpy
import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from cattn._transformers_rules import MaskFunction, Rules, rules_of

OTHER_WAYS = 'load it with attn_implementation="sdpa" and call cattn.route_sdpa(), or with "eager"'
_NOT_A_TENSOR = (
    f"this model computes with its attention mask, which cattn does not build; {OTHER_WAYS}"
)


@dataclass
class CompactMask:
    """The options of `cattn.attention` that say which keys each query sees."""

    shape: tuple[int, int, int, int]  # of the mask that it stands for
    options: dict[str, Any]
    offsets: Tensor | None = None  # of a packed batch, over all its rows laid end to end

    ndim: ClassVar[int] = 4  # so that transformers takes it for a finished mask

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "CompactMask":
        """For a model whose layers are spread over several devices."""
        if isinstance(device, torch.dtype):
            self._refuse()

        def move(x: Any) -> Any:
            return x.to(device, non_blocking=non_blocking) if isinstance(x, Tensor) else x

        options = {name: move(x) for name, x in self.options.items()}
        return replace(self, options=options, offsets=move(self.offsets))

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the mask has no {name}: {_NOT_A_TENSOR}")  # as hasattr expects

    __torch_function__ = __getitem__ = __invert__ = __neg__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse


def _document_offsets(documents: Tensor) -> Tensor:
    """A trace cannot depend on how many documents there are. It makes room for one at each token,
    and leaves those empty that it does not need."""
    counts = documents[:, -1:] + 1
    numbers = (documents + counts.cumsum(0) - counts).flatten()
    most = numbers.shape[0] if is_tracing(documents) else int(numbers[-1]) + 1
    # Inductor 2.11 cannot lower searchsorted on a view for a GPU, so the tokens are counted.
    sizes = numbers.new_zeros(most + 1).index_add(0, numbers + 1, torch.ones_like(numbers))
    return sizes.cumsum(0).int()


def _spans(real: Tensor) -> Any:
    """[2, batch] on the host: where each row's real tokens start and end. It is None if a row has
    padding between them. This waits for the device."""
    rows, width = real.cpu().numpy(), real.shape[1]
    counts = numpy.array([numpy.count_nonzero(row) for row in rows])
    starts = numpy.where(counts > 0, rows.argmax(1), width)
    ends = width - rows[:, ::-1].argmax(1)
    return numpy.stack([starts, ends]) if (ends - starts == counts).all() else None


def _padding_as_spans(
    real: Tensor, rules: Rules, queries: int, position: int
) -> dict[str, Any] | None:
    """Starts and lengths, by which the plain kernels skip padding, if they can describe it."""
    keys = real.shape[1]
    reach = position + queries if rules.causal else keys
    spans = _spans(real[:, :reach])
    if spans is None:
        return None
    has_left, has_right = spans[0].any(), (spans[1] < reach).any()
    starts = ends = None
    if has_left or has_right or reach < keys:
        starts, ends = torch.from_numpy(spans.astype("int32")).to(real.device, non_blocking=True)
    options = {
        "k_starts": starts if has_left else None,
        "k_lengths": ends if has_right or reach < keys else None,
    }
    has_positions = rules.causal or rules.left is not None
    if not has_positions or (not has_right and reach == position + queries):
        return options  # the last query stands at the last key, as cattn assumes
    # Padded queries are skipped only if they see no key. A loss, a pooling or the next step of
    # generation may read the others.
    if position != 0 or queries != reach or (has_left and not rules.causal):
        return None
    return {**options, "query_position": 0, "q_starts": options["k_starts"]}


def _placement(
    rules: Rules, batch: int, queries: int, keys: int, position: int | Tensor, device: Any
) -> dict[str, Any]:
    """The options that put the first query at this position among the keys."""
    if not rules.causal and rules.left is None:
        return {}
    if isinstance(position, Tensor):  # a static cache counts its tokens on the device
        return {"k_lengths": (position + queries).int().repeat(batch)}
    if position + queries == keys:
        return {}
    if not rules.causal:
        return {"query_position": position}
    return {"k_lengths": torch.full((batch,), position + queries, dtype=torch.int32, device=device)}


def _can_place(rules: Rules, queries: int, keys: int, position: int | Tensor) -> bool:
    if isinstance(position, Tensor):
        return rules.documents is None and (rules.causal or rules.left is None)
    if rules.documents is not None:
        return position == 0 and queries == keys
    return not rules.causal or 0 <= position <= keys - queries


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> CompactMask:
    """For transformers' AttentionMaskInterface. It never gives None, which a model that has its own
    attention would take for leave to see every key."""
    if isinstance(attention_mask, CompactMask):  # `generate` made it beforehand, for a static cache
        return attention_mask
    shape, position = (batch_size, 1, q_length, kv_length), q_offset - kv_offset
    rules = rules_of(mask_function)
    if (
        rules is not None
        and rules.documents is not None
        and (use_vmap or attention_mask is not None)
    ):
        rules = None  # the model numbered these itself, so a document need not be in one piece
    if rules is None or not _can_place(rules, q_length, kv_length, position):
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        dense = masking_utils.sdpa_mask(
            *sizes,
            mask_function,
            attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        return CompactMask(shape, {"mask": dense})

    options: dict[str, Any] = {"causal": rules.causal}
    if rules.left is not None:
        options["window"] = (rules.left, rules.right)
    if rules.documents is not None:
        return CompactMask(shape, options, _document_offsets(rules.documents))
    real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    can_look = real is not None and not is_tracing(real)
    if real is not None and not (can_look and real.all()):
        real = real[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        if can_look and q_length > 0 and kv_length > 0:
            spans = _padding_as_spans(real, rules, q_length, int(position))
            if spans is not None:
                return CompactMask(shape, options | spans)
        options["mask"] = real[:, None, None]
    placement = _placement(rules, batch_size, q_length, kv_length, position, device)
    return CompactMask(shape, {**options, **placement})
