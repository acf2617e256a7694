"""cattn, through each of its interfaces."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cattn

from .. import masks
from ..call import Call
from ..inputs import Inputs, Layout
from ..problem import BLOCK, Problem
from ..reference import SEED, judge, quantized
from ..score_mods import score_mod
from .attention import Attention, checked, posed
from .pytorch import sdpa_options


def _summary(inputs: Inputs) -> cattn.MaskModSummary:
    q, k = inputs.queries.arrange(inputs.q, "batch"), inputs.caches("batch")[0][0]
    return cattn.summarize_mask_mod(masks.mask_mod(inputs), q, k)


def _mask_options(inputs: Inputs, is_prepared: bool) -> dict[str, Any]:
    problem = inputs.problem
    if problem.mask == "blocks":
        return {"block_mask": cattn.BlockMask(masks.block_mask(inputs), BLOCK)}
    if problem.mask == "additive" and not problem.bias:  # a call takes only one bias
        return {"bias": masks.additive_mask(inputs)}
    if problem.mask == "function":
        return {"mask_mod": _summary(inputs) if is_prepared else masks.mask_mod(inputs)}
    if problem.mask:
        mask = masks.boolean_mask(inputs)
        return {"mask": cattn.summarize(mask) if is_prepared else mask}
    return {"causal": problem.causal, "window": masks.window(inputs), "chunk": problem.chunk}


def _options(name: str, inputs: Inputs) -> dict[str, Any]:
    """Only those that are set, since each keyword costs host time."""
    problem = inputs.problem
    options = _mask_options(inputs, name != "unprepared")
    options |= {
        x: getattr(problem, x) for x in ("softcap", "dropout", "deterministic", "invariant")
    }
    if problem.alibi:
        options["alibi"] = masks.slopes(inputs)
    if problem.dropout:
        options["seed"] = torch.tensor(SEED, device=inputs.device)
    options |= inputs.learned | {"score_mod": score_mod(inputs)}
    return {key: x for key, x in options.items() if isinstance(x, Tensor) or x}


def _over_cache(inputs: Inputs, options: dict[str, Any]) -> Attention:
    problem, queries, keys = inputs.problem, inputs.queries, inputs.keys
    q_layout: Layout = "batch" if queries.is_even else "packed"
    kv_layout: Layout = "paged" if problem.page_size else "batch"
    # As in a server, only the device knows the lengths.
    options = {"causal": False, "k_lengths": keys.lengths} | options
    if not queries.is_even:
        options["q_offsets"] = queries.offsets
    if problem.page_size:
        options["page_table"] = keys.page_table
    if problem.tree:
        options["tree_mask"] = masks.tree_mask(inputs).repeat(problem.batch, 1, 1)
    if inputs.scales and not problem.token_scales:
        options["k_scale"], options["v_scale"] = (x.flatten() for x in inputs.scales)
    attend = partial(cattn.cache_attention, **options)

    def in_blocks(q: Tensor, k: Tensor, v: Tensor) -> Any:
        format = problem.kv_dtype
        return attend(q, cattn.QuantBlocks(k, format), cattn.QuantBlocks(v, format))

    if inputs.k.dtype == torch.uint8:
        return Attention(in_blocks, q_layout, kv_layout)
    if not (inputs.scales and problem.token_scales):
        return Attention(attend, q_layout, kv_layout)
    k_scale, v_scale = (keys.arrange(x, kv_layout)[..., 0].mT.contiguous() for x in inputs.scales)

    def with_scales(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return attend(q, cattn.Quantized(k, k_scale, block=1), cattn.Quantized(v, v_scale, block=1))

    return Attention(with_scales, q_layout, kv_layout)


def _without_cache(name: str, inputs: Inputs, options: dict[str, Any]) -> Attention:
    problem, queries, keys = inputs.problem, inputs.queries, inputs.keys
    layout: Layout = "packed" if problem.interface == "packed" else "batch"
    if layout == "packed":
        options |= {"q_offsets": queries.offsets, "k_offsets": keys.offsets}
    elif not (queries.is_even and keys.is_even):
        options |= {"q_lengths": queries.lengths, "k_lengths": keys.lengths}
    function: Any = cattn.packed_attention if layout == "packed" else cattn.attention
    attend: Any = partial(function, **options)
    given: Any = queries.arrange(inputs.q, layout), *inputs.caches(layout)[0]
    if problem.fp8_queries:
        given, on_fp8 = quantized(problem, *given), attend

        def attend(*qkv: Tensor) -> Any:
            return on_fp8(*(quantized(problem, *qkv) if name == "quantizing" else given))

    dbias = problem.backward and problem.bias
    plan = cattn.plan(*given, backward=problem.backward, with_dbias=dbias, **options)
    tile = {"tile queries": plan.tile_queries, "tile keys": plan.tile_keys}
    return Attention(attend, layout, layout, plan.kernel, tile)


@checked
def prepare(name: str, inputs: Inputs) -> Attention:
    interface = inputs.problem.interface
    if interface == "sdpa":
        options = sdpa_options(inputs, boolean=inputs.problem.mask != "additive")
        return Attention(
            partial(cattn.scaled_dot_product_attention, **options), "swapped", "swapped"
        )
    if interface == "cache":
        return _over_cache(inputs, _options(name, inputs))
    return _without_cache(name, inputs, _options(name, inputs))


def prepare_summary(name: str, problem: Problem, device: str) -> Call:
    """It is judged by the attention that it gives."""
    inputs = posed(problem, device)
    qkv = inputs.queries.arrange(inputs.q, "batch"), *inputs.caches("batch")[0]

    def error(summary: cattn.MaskModSummary) -> float:
        return judge(inputs)(inputs.queries.pack(cattn.attention(*qkv, mask_mod=summary), "batch"))

    data = _summary(inputs).data
    counts = {"bytes": 0 if data is None else data.shape[0]}
    return Call(partial(_summary, inputs), error, counts=counts)


def prepare_on_one_thread(name: str, problem: Problem, device: str) -> Call:
    call, threads = prepare(name, problem, device), torch.get_num_threads()

    def run() -> Any:
        torch.set_num_threads(1)
        try:
            return call.run()
        finally:
            torch.set_num_threads(threads)

    return replace(call, run=run)
