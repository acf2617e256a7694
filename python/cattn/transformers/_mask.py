"""What a model's layers get in place of a queries by keys mask. It is made once for all of them."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.compiler import assume_constant_result
from torch.nn.functional import pad
from transformers import masking_utils

from cattn.torch.private import assert_async, surely, version_of
from cattn.transformers._lazy import LazyTensor, built
from cattn.transformers._own_attention import advice_for
from cattn.transformers._packed_cache import mark, refuse_if
from cattn.transformers._packing import Packing, are_of_tokens, pack, restarts, same_document
from cattn.transformers._padding import can_place, padding_as_spans, placement
from cattn.transformers._rules import MaskFunction, QueryPlace, Rules, rules_of
from cattn.transformers._tracing import is_tracing

_HOLE = "a packed document has padding inside it, which compiled code cannot take; remove it"
_PACKED_AFTER_A_CACHE = (
    "position_ids begin a new document, and the cache already holds tokens; a cache does not "
    "remember documents, so pass the packed rows in one call, or give a 4-D attention_mask"
)
_PACKED_INTO_A_STATIC_CACHE = (
    "position_ids begin a new document, and compiled code cannot pack a prompt into a static "
    "cache; give each document a row of its own, or pass use_cache=False"
)


class Request(NamedTuple):
    """What transformers asked for. It begins with the arguments of `masking_utils.sdpa_mask`."""

    batch: int
    queries: int
    keys: int
    q_offset: int | Tensor
    kv_offset: int
    function: MaskFunction
    attention_mask: Tensor | None
    use_vmap: bool
    device: Any  # of the tensors that the function reads
    dtype: torch.dtype
    configuration: type
    is_cross_attention: bool
    cache: Any

    def evaluate(self) -> Tensor:
        mask: Tensor = masking_utils.sdpa_mask(
            *self[:7], allow_is_causal_skip=False, use_vmap=self.use_vmap, device=self.device
        )
        return mask


def _moved(x: Any, device: Any, non_blocking: bool) -> Any:
    if isinstance(x, dict):
        return {name: _moved(part, device, non_blocking) for name, part in x.items()}
    if isinstance(x, CompactMask):
        return x.to(device, non_blocking=non_blocking)
    if isinstance(x, Packing):
        return Packing(*[_moved(part, device, non_blocking) for part in x])
    return x.to(device, non_blocking=non_blocking) if isinstance(x, Tensor) else x


def _count_last_queries(index: Any) -> int | None:
    """n, if the index is [:, :, -n:] or [:, :, -n:, :]. With 0, that takes them all."""
    if type(index) is not tuple or len(index) < 3:
        return None
    if not all(type(x) is slice and x.stop is None and x.step is None for x in index):
        return None
    batch, heads, queries, keys, *_ = [x.start for x in index] + [None]
    is_tail = batch is None and heads is None and keys is None and type(queries) is int
    return -queries if is_tail and queries <= 0 else None


@assume_constant_result  # type: ignore[untyped-decorator]  # a compiler runs it while it traces
def _allow_building(configuration: type) -> None:
    problem = "this model computes with its attention mask"
    if (advice := advice_for(configuration)) is not None:
        raise NotImplementedError(f"{problem}, in attention of its own; {advice}")
    warnings.warn(f"{problem}, so cattn builds one of queries by keys", stacklevel=1)


@dataclass(eq=False)
class CompactMask(LazyTensor):
    """Which keys each query sees. To a model that looks into it, it is eager attention's mask."""

    request: Request
    rules: Rules | None  # if the pattern is one that the kernels know
    real: Tensor | None  # bool [batch, keys], unless there is known to be no padding
    options: dict[str, Any]  # of `cattn.attention`, for rows that hold one document
    documents: Tensor | None = None  # [batch, queries], if a row may hold several
    packing: Packing | None = None  # of those documents, if the packed call can take them
    awaits_position_ids: bool = False  # some models give theirs to the layers alone
    # The invariant mode needs each key at its own index, so this also spans those that a sliding
    # window's cache has dropped.
    whole: "CompactMask | None" = None
    _latest: tuple[Tensor, "CompactMask"] | None = None  # those that a layer last gave
    _tensor: Tensor | None = None
    _device: Any = None  # if it has been moved

    ndim: ClassVar[int] = 4  # so that transformers takes it for a finished mask
    is_for_cattn: ClassVar[bool] = (
        True  # so that route_sdpa passes it on to the layer's own stand-in
    )

    @property
    def shape(self) -> torch.Size:
        """Of the mask that it stands for."""
        return torch.Size((self.request.batch, 1, self.request.queries, self.request.keys))

    @property
    def dtype(self) -> torch.dtype:
        return self.request.dtype

    @property
    def device(self) -> torch.device:
        return torch.device(self.request.device if self._device is None else self._device)

    def visible(self) -> Tensor:
        """Bool [batch, 1, queries, keys]."""
        if self.rules is None and self.documents is None:
            return self.options["mask"]  # type: ignore[no-any-return]
        visible = self.request.evaluate().to(self.device)
        if self.documents is None:
            return visible
        spare_keys = (0, self.request.keys - self.request.queries)
        return visible & pad(same_document(self.documents), spare_keys, value=True)

    def tensor(self) -> Tensor:
        if self._tensor is None:
            _allow_building(self.request.configuration)
            # An inference tensor would not count the model's writes.
            with nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False):
                zero = torch.zeros((), dtype=self.dtype, device=self.device)
                self._tensor = torch.where(self.visible(), zero, torch.finfo(self.dtype).min)
        return self._tensor

    def as_the_model_left_it(self) -> "CompactMask | Tensor":
        """The tensor, if the model may have written to it."""
        if self._tensor is None or not (torch.compiler.is_compiling() or version_of(self._tensor)):
            return self
        return self._tensor

    def with_position_ids(self, position_ids: Tensor) -> "CompactMask":
        """Keeps apart the documents that these show. Only the first layer to ask waits."""
        if torch.compiler.is_compiling():
            return _packed_by(self, position_ids)
        if self._latest is None or self._latest[0] is not position_ids:
            self._latest = position_ids, _packed_by(replace(self, _latest=None), position_ids)
        return self._latest[1]

    def __getitem__(self, index: Any) -> Any:
        """It stays compact for a model whose later layers take only the last queries."""
        count = _count_last_queries(index)
        if count == 0:
            return self
        is_plain = self.rules is not None and self.documents is None and self._device is None
        if count is None or not is_plain or self._tensor is not None:
            return self.tensor()[built(index)]
        dropped = max(self.request.queries - count, 0)
        queries, q_offset = self.request.queries - dropped, self.request.q_offset + dropped
        mask = _unpacked(self.request._replace(queries=queries, q_offset=q_offset), self.rules)
        return replace(mask, whole=self.whole and self.whole[index])

    def dense_options(self) -> dict[str, Any]:
        """For one call of `cattn.attention` that keeps the documents apart too."""
        return dict(self.options) if self.documents is None else {"mask": self.visible()}

    def to(self, *arguments: Any, non_blocking: bool = False, **named: Any) -> Any:
        """It stays compact for a model whose layers are spread over several devices."""
        targets = [*arguments, *named.values()]
        if len(targets) != 1 or not isinstance(targets[0], (torch.device, str, int)):
            named["non_blocking"] = non_blocking
            return self.tensor().to(*arguments, **named)
        if self._tensor is not None:
            return self._tensor.to(targets[0], non_blocking=non_blocking)
        names = ("real", "options", "documents", "packing", "whole")
        moved = _moved({name: getattr(self, name) for name in names}, targets[0], non_blocking)
        return replace(self, **moved, _device=targets[0], _latest=None)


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


def _unpacked(request: Request, rules: Rules | None) -> CompactMask:
    real = _real_keys(request)
    return CompactMask(request, rules, real, _options(request, rules, real))


def _refuse_documents_after_a_cache(mask: CompactMask, position_ids: Tensor) -> None:
    batch, queries, keys, q_offset, kv_offset, *_ = mask.request
    if not are_of_tokens(position_ids, batch, queries):
        return
    real = mask.real
    if real is not None:
        own = torch.arange(queries, device=real.device) + q_offset - kv_offset
        real = real[:, own.clamp(0, keys - 1)]
    begins = restarts(position_ids.expand(batch, -1), real)
    refuse_if(begins.any() & (q_offset != 0), _PACKED_AFTER_A_CACHE)


def _packed_by(mask: CompactMask, position_ids: Tensor) -> CompactMask:
    """Only a call that begins its rows can be packed: a cache does not remember documents."""
    batch, queries, keys, q_offset, *_ = mask.request
    if not are_of_tokens(position_ids, batch, queries):
        return mask
    real = None if mask.real is None else mask.real[:, :queries]
    begins = restarts(position_ids.expand(batch, -1), real)
    if isinstance(q_offset, Tensor):
        begins = begins & (q_offset == 0)
    is_traced = is_tracing(begins)
    if not is_traced and not begins.any():
        return mask
    if is_traced and getattr(mask.request.cache, "is_compileable", False):
        # A mark would be the result of a CUDA graph, which the next step overwrites.
        refuse_if(begins.any(), _PACKED_INTO_A_STATIC_CACHE)
        return mask

    mask = replace(mask, documents=begins.cumsum(1))
    assert mask.documents is not None
    mark(mask.request.cache, mask.documents)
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
    dtype: torch.dtype = torch.float32,
    config: Any = None,
    invariant: bool = False,
    **_: Any,
) -> CompactMask:
    """For transformers' AttentionMaskInterface. It never gives None, which a model that has its own
    attention would take for leave to see every key."""
    if isinstance(attention_mask, CompactMask):  # `generate` made it beforehand, for a static cache
        return attention_mask
    place = (
        q_offset if isinstance(q_offset, QueryPlace) else QueryPlace(q_offset, None, False, None)
    )
    q_offset = place.q_offset + 0  # a static cache goes on counting in its tensor
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    context = (device, dtype, type(config), place.is_cross_attention, place.cache)
    request = Request(*sizes, mask_function, attention_mask, use_vmap, *context)
    may_begin = isinstance(q_offset, Tensor) or q_offset == 0

    rules = rules_of(mask_function)
    if rules is not None and rules.documents is not None:
        is_plain = not use_vmap and attention_mask is None and q_length == kv_length
        if is_plain and isinstance(q_offset, int) and may_begin:
            packing = pack(rules.documents)[0]
            return CompactMask(request, rules, None, {}, rules.documents, packing)
        rules = None  # the model numbered these itself, so a document need not be in one piece
    mask = _unpacked(request, rules)
    if invariant and kv_offset > 0 and rules is not None and rules.has_positions:
        mask.whole = _unpacked(request._replace(keys=kv_offset + kv_length, kv_offset=0), rules)

    is_causal = rules is not None and rules.causal  # then a static cache's spare keys do not count
    if surely(q_length <= 1) or place.is_cross_attention:
        return mask
    if not (kv_length >= q_length if is_causal else surely(kv_length == q_length)):
        return mask
    may_continue = isinstance(q_offset, Tensor) or q_offset != 0
    if may_continue and place.position_ids is not None:
        _refuse_documents_after_a_cache(mask, place.position_ids)
    if not (may_begin and kv_offset == 0):
        return mask
    if place.position_ids is None:
        return replace(mask, awaits_position_ids=True)
    return _packed_by(mask, place.position_ids)
