"""The records that callers pass as arguments. Their arrays are of any library, and those that
callers read back have no narrower type, since Python 3.10 has no generic NamedTuple."""

from typing import Any, NamedTuple, Protocol, TypeVar


class Shaped(Protocol):
    """What the arrays of all libraries have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> object: ...


Array = TypeVar("Array", bound=Shaped)


class BlockMask(NamedTuple):
    """A mask with one bool for each block of scores. The last blocks may be cut short."""

    blocks: Any  # broadcasts to [batch, heads, blocks of queries, blocks of keys]
    size: int | tuple[int, int]  # a block's queries and keys; multiples of 64 are fastest


class Summary(NamedTuple):
    """What `summarize` returns. Pass it as `mask` or `bias`, in place of its tensor.

    A boolean mask's holds a copy that nothing else can reach, and calls read only that. Nothing
    can show that a bias is unchanged, so its summary holds only the tensor.
    """

    tensor: Any
    data: Shaped | None  # the kinds of the snapshot's tiles, in a format private to this release
    snapshot: Shaped | None = None


class MaskModSummary(NamedTuple):
    """What `summarize_mask_mod` returns. Pass it as `mask_mod`, in place of its function."""

    function: Any
    fields: dict[str, Any]  # the function's operations, and copies of the tensors that it captures
    shape: tuple[int | None, ...]  # q's, up to the heads; None serves any size
    geometry: dict[str, Any]  # the rest of what it was made for
    data: Shaped | None  # the kinds of its tiles, in a format private to this release


class Rotary(NamedTuple):
    """Rotary embedding: a pair of columns (x, y) becomes (x cos - y sin, x sin + y cos)."""

    cos: Any  # [positions, pairs], in float32 or k's dtype
    sin: Any
    interleaved: bool = False  # the pairs are (0, 1), (2, 3), not (0, pairs), (1, pairs + 1)
    column: int = 0  # the first of the 2 * pairs columns that are turned


class QuantBlocks(NamedTuple):
    """A KV cache on the CPU in one of ggml's formats. Pass it as k_cache or v_cache.

    Each 32 elements of a row are one block: an fp16 scale, and then 8 or 4 bits for each. Bytes of
    0 stand for zeros, and an append quantises its tokens.
    """

    data: Any  # uint8 [batch or pages, tokens, kv_heads, dim // 32 * 34], or for q4_0 * 18
    format: str  # "q8_0" or "q4_0"


class Quantized(NamedTuple):
    """What `quantize` returns. Pass such as q, k and v, or as an FP8 cache and its q.

    An element of `data` stands for itself times its scale. With a `block`, there is a scale for
    each so many tokens: float32 [batch, heads, blocks], or for packed data [heads, blocks]. Without
    one, `scale` is a float, or float32 [heads] or [sequences, heads]. In a cache, the first axis of
    `scale` is that of `data`: it goes by page.
    """

    data: Any  # float8_e4m3fn, in the shape of q, k or v
    scale: Any = 1.0
    block: int | None = None
    rotated: bool = False
    dtype: Any = None  # that it stands for, and that the output gets; by default bfloat16
    fitted: bool = False  # `quantize` fitted each scale to several tokens, and it has no room

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.data.shape
        return shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> object:
        return getattr(self.data, "device", "cpu")
