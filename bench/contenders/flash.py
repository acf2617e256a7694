"""FlashAttention-4, from `flash-attn-4`, and FlashAttention-3's forward pass, as vLLM builds it."""

import os
import sys
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from torch import Tensor

from .. import masks
from ..inputs import Inputs, Layout
from .attention import Attention, checked


def _import_fa4() -> Any:
    """cattn's stand-in is called `flash_attn` too, so the folder comes from the distribution."""
    if "flash_attn.cute" not in sys.modules:
        folder = metadata.distribution("flash-attn-4").locate_file("flash_attn")
        spec = ModuleSpec("flash_attn", None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules["flash_attn"] = module_from_spec(spec)
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    return import_module("flash_attn.cute")


@checked
def prepare_fa4(name: str, inputs: Inputs) -> Attention:
    fa4, problem, queries, keys = _import_fa4(), inputs.problem, inputs.queries, inputs.keys
    from . import fa4_mods

    options: dict[str, Any] = {
        "softcap": problem.softcap,
        "learnable_sink": inputs.learned.get("sinks"),
        "deterministic": problem.deterministic,
        "num_splits": 1 if problem.backward else 0,  # 0 lets it choose
        **(fa4_mods.alibi_options(inputs) if problem.alibi else {}),
        **(fa4_mods.score_options(inputs) if problem.score else {}),
    }
    if problem.mask or problem.chunk:
        options |= fa4_mods.mask_options(inputs)
    else:
        options |= {"causal": problem.causal, "window_size": masks.window(inputs) or (None, None)}

    is_even = queries.is_even and (keys.is_even or problem.page_size)
    q_layout: Layout = "batch" if is_even else "packed"
    kv_layout: Layout = "paged" if problem.page_size else q_layout
    if q_layout == "packed":
        options["cu_seqlens_q"] = queries.offsets
    if kv_layout == "packed":
        options["cu_seqlens_k"] = keys.offsets
    if kv_layout == "paged":
        options |= {"seqused_k": keys.lengths, "page_table": keys.page_table}
    if kv_layout != "batch":
        options |= {"max_seqlen_q": problem.queries, "max_seqlen_k": problem.keys}
    function = fa4.flash_attn_func if kv_layout == "batch" else fa4.flash_attn_varlen_func

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return function(q, k, v, **options)[0]

    return Attention(attend, q_layout, kv_layout)


@checked
def prepare_fa3(name: str, inputs: Inputs) -> Attention:
    """That build takes only packed queries."""
    fa3, problem, keys = import_module("vllm.vllm_flash_attn"), inputs.problem, inputs.keys
    if not fa3.FA3_AVAILABLE:
        raise ImportError(fa3.fa_version_unsupported_reason(3))
    # Of a latent cache's columns it takes the values, and those that only the keys have, apart.
    own = problem.v_dim if problem.latent else 0
    options: dict[str, Any] = {
        "max_seqlen_q": problem.queries,
        "max_seqlen_k": problem.keys,
        "cu_seqlens_q": inputs.queries.offsets,
        "causal": problem.causal,
        "window_size": masks.window(inputs) or (-1, -1),
    }
    if problem.page_size:
        # vLLM plans a step once for all its layers, so that is not timed.
        options["scheduler_metadata"] = fa3.get_scheduler_metadata(
            batch_size=problem.batch,
            num_heads_q=problem.heads,
            num_heads_kv=problem.kv_heads,
            headdim=problem.dim - own,
            headdim_v=problem.v_dim,
            cache_seqlens=keys.lengths,
            qkv_dtype=inputs.q.dtype,
            page_size=problem.page_size,
            has_softcap=bool(problem.softcap),
            **options,
        )
        options |= {"seqused_k": keys.lengths, "block_table": keys.page_table}
    else:
        options["cu_seqlens_k"] = keys.offsets
    options |= {"softmax_scale": problem.dim**-0.5, "softcap": problem.softcap, "fa_version": 3}
    options["s_aux"] = inputs.learned.get("sinks")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if own:
            return fa3.flash_attn_varlen_func(
                q[..., own:], k[..., own:], v, q_v=q[..., :own], **options
            )
        return fa3.flash_attn_varlen_func(q, k, v, **options)

    return Attention(attend, "packed", "paged" if problem.page_size else "packed")
