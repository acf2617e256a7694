"""Made the files in programs/, with cattn 0.1.0 and its stand-in for flash-attn on the path.

NAME.pt2 is a program from `torch.export`. NAME.pt has a list of (inputs, results) for it. They are
the record of a release, so they are never made again with a later one.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map

import cattn.ops
import flash_attn  # noqa: F401 (registers its operators)

sys.path.insert(0, str(Path(__file__).parents[2] / "python"))

from harness.exported import has_narrow_tensors, results_of

FOLDER = Path(__file__).parent / "programs"
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
HEADS, KV_HEADS, DIM = 4, 2, 16
ours, theirs = torch.ops.cattn, torch.ops.flash_attn
torch.manual_seed(0)


class SummaryOf(NamedTuple):
    argument: str


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def scales(*shape):
    return 0.5 + torch.rand(shape)


def tokens(*leading, heads=KV_HEADS, dtype=torch.float32):
    """Multiples of 1/4, which take little room once they are compressed."""
    return torch.randn(*leading, heads, DIM).mul(4).round().div(4).to(dtype)


def qkv(q_axes, k_axes, dtype=torch.float32):
    q = tokens(*q_axes, heads=HEADS, dtype=dtype)
    return {"q": q, "k": tokens(*k_axes, dtype=dtype), "v": tokens(*k_axes, dtype=dtype)}


# The axes of q and of k, and options, for the operators that take no cache.
PACKED = {"q_offsets": ints(0, 3, 8), "k_offsets": ints(0, 7, 12)}
PADDED = {"q_lengths": ints(5, 4), "k_lengths": ints(6, 7), "q_starts": ints(1, 0)}
LEARNED = {"bias": torch.randn(1, HEADS, 5, 7), "sinks": torch.randn(HEADS)}
MASKS = {"mask": torch.rand(2, 1, 5, 7) < 0.8, "block_mask": torch.rand(3, 2) < 0.8}
MASKS |= {"block_queries": 2, "block_keys": 4, "mask_summary": SummaryOf("mask")}
DROPOUT = {"dropout": 0.25, "seed": 11, "seed_offset": 5, "seed_array": torch.tensor([3, 4])}
DENSE = (2, 5), (2, 7)
PROBLEMS = [
    (*DENSE, {}),
    ((8,), (12,), PACKED | {"causal": True, "scale": 0.4, "invariant": True}),
    (*DENSE, PADDED | {"k_starts": ints(0, 2), "window_left": 2, "window_right": 1}),
    (*DENSE, {"chunk": 3, "query_position": 1, "deterministic": True} | DROPOUT),
    (*DENSE, LEARNED | {"bias_summary": SummaryOf("bias"), "alibi": scales(HEADS)}),
    (*DENSE, MASKS | {"softcap": 2.0}),
]


def forward_calls():
    for *axes, options in PROBLEMS:
        yield qkv(*axes) | options
    yield qkv(*DENSE, BF16) | {"out_dtype": torch.float32}


def backward_calls(every=False):
    for *axes, options in PROBLEMS:
        call = qkv(*axes) | options
        out, lse = invoke(ours.attention.default, call)
        call |= {
            "out": out,
            "lse": lse,
            "dout": tokens(*out.shape[:-2], heads=HEADS, dtype=out.dtype),
        }
        call["dlse"] = torch.randn_like(lse) if "sinks" in options else None
        yield call | {f"with_d{name}": name in options for name in LEARNED if every}


def fp8_calls():
    blocks = [(None, 2, None), (1, 1, 1), (4, None, 4)]
    for index, (q_axes, k_axes, options) in enumerate(PROBLEMS):
        call = qkv(q_axes, k_axes, FP8) | options | {"dtype": BF16, "invariant": False}
        for name, block in zip("qkv", blocks[index % 3], strict=True):
            *batch, length, heads, _ = call[name].shape
            shape = (*batch, heads, -(-length // block)) if block else (2, heads)
            call |= {f"{name}_scale": scales(*shape), f"{name}_block": block}
        yield call | ({"out_dtype": torch.float32} if index else {"dtype": torch.float16})


def caches(dtype, pages=5, size=4):
    return {name: tokens(pages, size, dtype=dtype) for name in ("k_cache", "v_cache")}


PAGED = {"page_table": ints([3, 0], [1, 4]), "k_lengths": ints(8, 6)}
BY_ROW = {"cache_rows": ints(2, 0), "k_lengths": ints(8, 7), "k_starts": ints(1, 2)}


def cache_calls(fp8=False):
    def call(q_axes, narrow=False, pages=5, size=4, **options):
        q = tokens(*q_axes, heads=HEADS, dtype=FP8 if fp8 else BF16 if narrow else torch.float32)
        given = {"q": q, "causal": True, "invariant": False}
        if fp8:
            given |= {"q_scale": scales(*q_axes[:-1], HEADS, q_axes[-1]), "q_block": 1}
            given["dtype"] = BF16
        return given | caches(FP8 if fp8 or narrow else torch.float32, pages, size) | options

    tree = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()
    modifiers = {"sinks": torch.randn(HEADS), "alibi": scales(HEADS) / 4, "softcap": 2.0}
    padded = {"q_lengths": ints(3, 2), "q_starts": ints(1, 0)}
    yield call((2, 3), **PAGED, tree_mask=tree, **modifiers)
    yield call((4,), **PAGED, q_offsets=ints(0, 1, 4), scale=0.4, chunk=5, invariant=not fp8)
    yield call((2, 3), pages=3, size=8, **BY_ROW, **padded)
    yield call((2, 3), **PAGED, causal=False, window_left=2, window_right=1)
    by_head = {name: scales(KV_HEADS) for name in ("k_scale", "v_scale")}
    yield call((2, 1), True, **PAGED, **by_head, out_dtype=torch.float32)
    by_block = {name: scales(5, KV_HEADS, 2) for name in ("k_scale", "v_scale")}
    yield call((2, 1), True, **PAGED, **by_block, cache_scale_block=2)


def append_calls():
    def call(axes, cache_dtype=torch.float32, pages=5, size=4, **options):
        dtype = BF16 if cache_dtype == FP8 else cache_dtype
        given = {"k": tokens(*axes, dtype=dtype), "v": tokens(*axes, dtype=dtype)}
        given |= {"interleaved": False, "column": 0}
        return given | caches(cache_dtype, pages, size) | options

    angles = 6 * torch.rand(9, 4)
    rotary = {"cos": angles.cos(), "sin": angles.sin()}
    yield call((2, 3), **PAGED, **rotary, q=tokens(2, 3, heads=HEADS), interleaved=True, column=4)
    yield call((4,), **PAGED, offsets=ints(0, 1, 4))
    yield call((2, 3), pages=3, size=8, **BY_ROW, **rotary, lengths=ints(3, 2), starts=ints(1, 0))
    yield call((3,), **rotary, slots=ints(7, -1, 12), positions=ints(5, 0, 2))
    yield call((2, 1), FP8, **PAGED, k_scale=scales(KV_HEADS), v_scale=scales(KV_HEADS))
    found = {name: scales(5, KV_HEADS, 4) for name in ("found_k_scale", "found_v_scale")}
    yield call((2, 1), FP8, **PAGED, **found, cache_scale_block=1)


def merge_calls():
    outs = [tokens(2, 3) for _ in range(3)]
    lses = [torch.randn(2, KV_HEADS, 3) for _ in range(3)]
    yield from ({"outs": outs, "lses": lses, "out_dtype": x} for x in (torch.float32, BF16))


def quantize_calls():
    yield {"x": tokens(2, 5), "block": 1, "rotate": False}
    yield {"x": tokens(5, dtype=BF16), "block": 4, "rotate": True}


FLASH = {"dropout_p": 0.25, "softmax_scale": 0.4, "softcap": 2.0, "alibi_slopes": scales(HEADS) / 4}
FLASH_RULES = [{"causal": True}, {"window_size_left": 2, "window_size_right": 1}]
VARLEN = {"cu_seqlens_q": ints(0, 3, 8), "cu_seqlens_k": ints(0, 7, 12)}
VARLEN |= {"max_seqlen_q": 5, "max_seqlen_k": 7}


def flash_calls(varlen=False, backward=False):
    for rules in FLASH_RULES:
        call = (qkv((8,), (12,), BF16) | VARLEN if varlen else qkv(*DENSE, BF16)) | FLASH | rules
        call |= {"zero_tensors": True} if varlen else {}
        if not backward:
            yield call | {"return_softmax": "causal" in rules}
            continue
        forward = theirs._flash_attn_varlen_forward if varlen else theirs._flash_attn_forward
        out, lse, _, rng_state = invoke(forward.default, call)
        call |= {"out": out, "softmax_lse": lse, "rng_state": rng_state, "deterministic": True}
        gradients = {f"d{name}": torch.zeros_like(call[name]) for name in "qkv"}
        yield call | gradients | {"dout": tokens(*out.shape[:-2], heads=HEADS, dtype=out.dtype)}
    if varlen and not backward:
        pages = {"block_table": PAGED["page_table"], "seqused_k": ints(8, 6), "num_splits": 2}
        yield qkv((8,), (5, 4), BF16) | VARLEN | pages | {"leftpad_k": ints(1, 0)}


OPERATORS = {
    "attention": (ours.attention.default, forward_calls()),
    "attention_backward": (ours.attention_backward.default, backward_calls()),
    "attention_backward_all": (ours.attention_backward.all, backward_calls(every=True)),
    "attention_fp8": (ours.attention_fp8.default, fp8_calls()),
    "cache_attention": (ours.cache_attention.default, cache_calls()),
    "cache_attention_fp8": (ours.cache_attention_fp8.default, cache_calls(fp8=True)),
    "append": (ours.append.default, append_calls()),
    "merge": (ours.merge.default, merge_calls()),
    "quantize": (ours.quantize.default, quantize_calls()),
    "flash_forward": (theirs._flash_attn_forward.default, flash_calls()),
    "flash_backward": (theirs._flash_attn_backward.default, flash_calls(backward=True)),
    "flash_varlen_forward": (theirs._flash_attn_varlen_forward.default, flash_calls(True)),
    "flash_varlen_backward": (theirs._flash_attn_varlen_backward.default, flash_calls(True, True)),
}


def invoke(operator, call):
    """With None for each argument that has neither a value nor a default."""
    required = [x.name for x in operator._schema.arguments if not x.has_default_value()]
    summaries = {
        name: ours.summarize(call[x.argument])
        for name, x in call.items()
        if isinstance(x, SummaryOf)
    }
    return operator(**dict.fromkeys(required) | call | summaries)


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(tensors)


def shared(results, inputs):
    """An input that has not changed is stored once."""

    def key(x):
        return x.dtype, x.shape, str(x.tolist())

    known = {key(x): x.detach() for x in tree_leaves(inputs)}
    return [known.get(key(x), x) for x in results]


def save(name, function, *inputs, dynamic=None, functional=False):
    program = torch.export.export(
        Program(function), inputs[:1], dynamic_shapes=dynamic and [dynamic]
    )
    program = program.run_decompositions({}) if functional else program
    for node in program.graph.nodes:  # the rest tells of the machine that made it
        node.meta = {key: value for key, value in node.meta.items() if key == "val"}
    program.example_inputs = None
    torch.export.save(program, FOLDER / f"{name}.pt2")
    torch.save([(x, shared(results_of(function, x), x)) for x in inputs], FOLDER / f"{name}.pt")


def save_operator(name, operator, calls):
    """Every argument has, in some call, a value that is not its default."""
    calls = list(calls)
    for argument in operator._schema.arguments:
        values = (call.get(argument.name) for call in calls)
        is_given = any(
            torch.is_tensor(x) or x not in (None, argument.default_value) for x in values
        )
        is_refused = name.endswith("fp8") and argument.name == "invariant"
        assert is_given or is_refused, f"{name} never gets {argument.name}"
    for suffix, narrow in [("", False), ("_narrow", True)]:
        if alike := [call for call in calls if has_narrow_tensors(call) == narrow]:
            save_calls(name + suffix, operator, alike)


def save_calls(name, operator, calls):
    def is_input(value):
        return isinstance(value, (torch.Tensor, list))

    def function(tensors):
        results = [invoke(operator, x | y) for x, y in zip(calls, tensors, strict=True)]
        return [x for x in results if x is not None] or [torch.zeros(1)]  # a program needs one

    inputs = [{key: x for key, x in call.items() if is_input(x)} for call in calls]
    save(name, function, tree_map(torch.clone, inputs))


def save_public_calls():
    """With dynamic shapes, and sizes as arguments. Each also runs on a shape that is new."""
    batch, queries, keys = (Dim(name, min=2, max=4096) for name in ("batch", "queries", "keys"))

    def training(tensors):
        q, k, v, bias, sinks = tensors
        sized = {"window": (k.shape[1] - 2, q.shape[1] - 2), "chunk": k.shape[1] + 1}
        sized |= {"query_position": q.shape[1] - 1, "dropout": 0.1, "seed": (7, 2)}
        return cattn.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **sized)

    def learned(b, n, m):
        tensors = *qkv((b, n), (b, m)).values(), torch.randn(n, m), torch.randn(HEADS)
        return [x.requires_grad_() for x in tensors]

    shapes = [{0: batch, 1: queries}, *[{0: batch, 1: keys}] * 2, {0: queries, 1: keys}, None]
    save("training", training, learned(2, 5, 7), learned(3, 4, 9), dynamic=shapes)

    def packed(tensors):
        *inputs, offsets = tensors
        rules = {"causal": True, "return_lse": True}
        parts = [
            cattn.packed_attention(*inputs, offsets, **rules),
            cattn.packed_attention(*cattn.quantize(*inputs, rotate=True), offsets, **rules),
        ]
        return cattn.merge(*zip(*parts, strict=True))

    inputs = [[*qkv(x[-1:], x[-1:], BF16).values(), ints(*x)] for x in [(0, 3, 8), (0, 1, 5, 11)]]
    save("packed", packed, *inputs, dynamic=[{0: queries}] * 3 + [{0: batch}])

    def step(tensors):
        q, k, v, k_cache, v_cache, lengths, table, angles = tensors
        rotary = cattn.Rotary(angles.cos(), angles.sin())
        new = {"k": k, "v": v, "rotary": rotary}
        return cattn.cache_attention(q, k_cache, v_cache, lengths, page_table=table, **new)

    def served(b, n):
        table = torch.randperm(2 * b, dtype=torch.int32).view(b, 2)
        pool = caches(torch.float32, 2 * b + 1).values()
        return [
            *qkv((b, n), (b, n)).values(),
            *pool,
            ints(8, 5, 7)[:b].clone(),
            table,
            torch.rand(8, 4),
        ]

    shapes = [*[{0: batch, 1: queries}] * 3, *[{0: keys}] * 2, *[{0: batch}] * 2, None]
    for name, functional in [("step", False), ("functional_step", True)]:
        save(name, step, served(2, 3), served(3, 2), dynamic=shapes, functional=functional)

    # What a model made once and kept becomes a constant of its program.
    kept = {"mask": cattn.summarize(MASKS["mask"]), "bias": cattn.summarize(LEARNED["bias"])}
    save("kept_summaries", lambda x: cattn.attention(*x, **kept), [*qkv(*DENSE).values()])


if __name__ == "__main__":
    assert cattn.__version__ == "0.1.0"
    for name, (operator, calls) in OPERATORS.items():
        save_operator(name, operator, calls)
    save_public_calls()
