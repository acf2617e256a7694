"""What a model's layers get in place of a queries by keys mask. It is made once for all of them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from cattn.torch.private import assert_async
from cattn.transformers._packing import Packing, pack, restarts, same_document
from cattn.transformers._padding import can_place, padding_as_spans, placement
from cattn.transformers._rules import MaskFunction, QueryPlace, Rules, rules_of

OTHER_WAYS = 'load it with attn_implementation="sdpa" and call cattn.route_sdpa(), or with "eager"'
_NOT_A_TENSOR = (
    f"this model computes with its attention mask, which cattn does not build; {OTHER_WAYS}"
)
_HOLE = "a packed document has padding inside it, which compiled code cannot take; remove it"


class Request(NamedTuple):
    """The arguments of `masking_utils.sdpa_mask`, in its order."""

    batch: int
    queries: int
    keys: int
    q_offset: int | Tensor
    kv_offset: int
    function: MaskFunction
    attention_mask: Tensor | None
    use_vmap: bool
    device: Any

    def evaluate(self) -> Tensor:
        mask: Tensor = masking_utils.sdpa_mask(
            *self[:7], allow_is_causal_skip=False, use_vmap=self.use_vmap, device=self.device
        )
        return mask


def _moved(x: Any, device: Any, non_blocking: bool) -> Any:
    if isinstance(x, dict):
        return {name: _moved(part, device, non_blocking) for name, part in x.items()}
    if isinstance(x, Packing):
        return Packing(*[_moved(part, device, non_blocking) for part in x])
    return x.to(device, non_blocking=non_blocking) if isinstance(x, Tensor) else x


@dataclass
class CompactMask:
    """Which keys each query sees."""

    request: Request
    rules: Rules | None  # if the pattern is one that the kernels know
    real: Tensor | None  # bool [batch, keys], unless there is known to be no padding
    options: dict[str, Any]  # of `cattn.attention`, for rows that hold one document
    documents: Tensor | None = None  # [batch, queries], if a row may hold several
    packing: Packing | None = None  # of those documents, if the packed call can take them
    awaits_position_ids: bool = False  # some models give theirs to the layers alone
    _latest: tuple[Tensor, "CompactMask"] | None = None  # those that a layer last gave

    ndim: ClassVar[int] = 4  # so that transformers takes it for a finished mask

    @property
    def shape(self) -> torch.Size:
        """Of the mask that it stands for."""
        return torch.Size((self.request.batch, 1, self.request.queries, self.request.keys))

    def with_position_ids(self, position_ids: Tensor) -> "CompactMask":
        """Keeps apart the documents that these show. Only the first layer to ask waits."""
        if torch.compiler.is_compiling():
            return _packed_by(self, position_ids)
        if self._latest is None or self._latest[0] is not position_ids:
            self._latest = position_ids, _packed_by(replace(self, _latest=None), position_ids)
        return self._latest[1]

    def dense_options(self) -> dict[str, Any]:
        """For one call of `cattn.attention` that keeps the documents apart too."""
        if self.documents is None:
            return dict(self.options)
        spare_keys = (0, self.request.keys - self.request.queries)
        apart = torch.nn.functional.pad(same_document(self.documents), spare_keys, value=True)
        return {"mask": self.request.evaluate().to(apart.device) & apart}

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "CompactMask":
        """For a model whose layers are spread over several devices."""
        if isinstance(device, torch.dtype):
            self._refuse()
        names = ("real", "options", "documents", "packing")
        moved = _moved({name: getattr(self, name) for name in names}, device, non_blocking)
        return replace(self, **moved, _latest=None)

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the mask has no {name}: {_NOT_A_TENSOR}")  # as hasattr expects

    __torch_function__ = __getitem__ = __invert__ = __neg__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse


def _real_keys(request: Request) -> Tensor | None:
    batch, _, keys, _, first, _, attention_mask, *_ = request
    real: Tensor | None = masking_utils.prepare_padding_mask(attention_mask, keys, first)
    if real is None or (not is_tracing(real) and real.all()):
        return None
    return real[:, first : first + keys].bool().expand(batch, -1)


def _options(request: Request, rules: Rules | None, real: Tensor | None) -> dict[str, Any]:
    batch, queries, keys, q_offset, kv_offset, *_ = request
    position = q_offset - kv_offset
    if (
        rules is None
        or not can_place(rules, queries, keys, position)
        or (rules.chunk is not None and (real is not None or kv_offset != 0))
    ):
        return {"mask": request.evaluate()}
    options = rules.options()
    if real is not None:
        if not is_tracing(real) and queries > 0 and keys > 0:
            spans = padding_as_spans(real, rules, queries, int(position))
            if spans is not None:
                return options | spans
        options["mask"] = real[:, None, None]
    return options | placement(rules, batch, queries, keys, position, request.device)


def _packed_by(mask: CompactMask, position_ids: Tensor) -> CompactMask:
    """Only a call that begins its rows can be packed: a cache does not remember documents."""
    batch, queries, keys, q_offset, *_ = mask.request
    if position_ids.shape not in ((1, queries), (batch, queries)):  # such as positions in an image
        return mask
    real = None if mask.real is None else mask.real[:, :queries]
    begins = restarts(position_ids.expand(batch, -1), real)
    if isinstance(q_offset, Tensor):
        begins = begins & (q_offset == 0)
    is_traced = is_tracing(begins)
    if not is_traced and not begins.any():
        return mask

    mask = replace(mask, documents=begins.cumsum(1))
    assert mask.documents is not None
    if mask.rules is not None:
        may_be_dense = is_traced and (real is not None or queries != keys)
        if may_be_dense and real is None:
            real = torch.ones_like(begins)
        packing, fits = pack(mask.documents, real, begins.any(1) if may_be_dense else None)
        if fits is not None and is_traced:
            assert_async(fits, _HOLE)
        if is_traced or fits is None or fits:
            return replace(mask, packing=packing)
    return replace(mask, options=mask.dense_options(), documents=None, rules=None)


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
    place = q_offset if isinstance(q_offset, QueryPlace) else QueryPlace(q_offset, None, False)
    q_offset = place.q_offset + 0  # a static cache goes on counting in its tensor
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    request = Request(*sizes, mask_function, attention_mask, use_vmap, device)
    may_begin = isinstance(q_offset, Tensor) or q_offset == 0

    rules = rules_of(mask_function)
    if rules is not None and rules.documents is not None:
        is_plain = not use_vmap and attention_mask is None and q_length == kv_length
        if is_plain and isinstance(q_offset, int) and may_begin:
            packing = pack(rules.documents)[0]
            return CompactMask(request, rules, None, {}, rules.documents, packing)
        rules = None  # the model numbered these itself, so a document need not be in one piece
    real = _real_keys(request)
    mask = CompactMask(request, rules, real, _options(request, rules, real))

    has_spare_keys = kv_length > q_length and rules is not None and rules.causal
    is_self_attention = not place.is_cross_attention and (kv_length == q_length or has_spare_keys)
    if not (is_self_attention and may_begin and kv_offset == 0 and q_length > 1):
        return mask
    if place.position_ids is None:
        return replace(mask, awaits_position_ids=True)
    return _packed_by(mask, place.position_ids)
