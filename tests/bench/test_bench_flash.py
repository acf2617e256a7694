"""What FlashAttention-3 and -4 are given, shown by stand-ins that compute it with cattn."""

import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

import cattn
from bench import masks, score_mods
from bench.inputs import Inputs
from bench.problem import Problem

CAUSAL = Problem(2, 40, 40, 4, 2, 16, causal=True)
PAGED = replace(CAUSAL, interface="cache", page_size=16, cold=True)


def attend(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, seqused_k=None, table=None, **named):
    window = tuple(None if x == -1 else x for x in named["window_size"])
    options = {"causal": named["causal"], "window": window, "softcap": named["softcap"]}
    options["sinks"] = named.get("s_aux", named.get("learnable_sink"))
    if table is not None:
        options |= {"q_offsets": cu_seqlens_q, "page_table": table}
        return cattn.cache_attention(q, k, v, seqused_k, **options)
    if cu_seqlens_q is None:
        return cattn.attention(q, k, v, **options)
    return cattn.packed_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)


def fa3(q, k, v, block_table=None, q_v=None, **named):
    if q_v is not None:
        q, k = torch.cat([q_v, q], -1), torch.cat([v, k], -1)
    return attend(q, k, v, table=block_table, **named)


def fa4(q, k, v, page_table=None, **named):
    return attend(q, k, v, table=page_table, **named), None


@pytest.fixture
def installed(monkeypatch):
    modules = {
        "vllm.vllm_flash_attn": SimpleNamespace(
            FA3_AVAILABLE=True, flash_attn_varlen_func=fa3, get_scheduler_metadata=dict
        ),
        "flash_attn.cute": SimpleNamespace(flash_attn_func=fa4, flash_attn_varlen_func=fa4),
        "flash_attn.cute.block_sparsity": SimpleNamespace(
            BlockSparseTensorsTorch=lambda *lists, block_size: lists
        ),
        "cutlass": SimpleNamespace(min=min, max=max),
        "cutlass.cute": SimpleNamespace(jit=lambda function: function),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (replace(CAUSAL, window=7, sinks=True), "ok ok"),
        (replace(CAUSAL, causal=False, window=7, softcap=2.0, heads_first=True), "ok ok"),
        (replace(CAUSAL, backward=True, sinks=True).with_lengths((9, 30), (9, 30)), "refused ok"),
        (replace(PAGED, page_size=0).with_lengths((1, 1), (9, 30)), "ok ok"),
        (PAGED.with_lengths((1, 1), (9, 30)), "ok ok"),
        (PAGED.with_lengths((1, 20), (9, 30)), "ok ok"),
        (replace(PAGED, queries=1, kv_heads=1, dim=576, value_dim=512, latent=True), "ok refused"),
        (replace(PAGED, kv_dtype="fp8"), "refused refused"),
        (replace(CAUSAL, dtype="fp32"), "refused refused"),
    ],
)
def test_each_is_given_the_same_problem(installed, statuses, problem, expected):
    assert statuses(problem, "cattn", "fa3", "fa4")[1:] == expected.split(), statuses.entries


@pytest.mark.parametrize(
    "changes",
    [
        {"documents": (300, 1, 999)},
        {"prefix": 500},
        {"chunk": 400, "queries": 200},
        {"causal": False, "blocks": True},
        {"causal": False, "scattered": True},
        {"causal": False, "image": 5},
        {"window": 500, "dilation": 4},
    ],
)
def test_block_lists_and_ranges_make_up_the_mask(installed, changes):
    problem = replace(CAUSAL, **{"queries": 1300, "keys": 1300, "backward": True} | changes)
    inputs = Inputs(problem, "cpu")
    options = import_module("bench.contenders.fa4_mods").mask_options(inputs)
    tensors, keys = options.get("aux_tensors"), torch.arange(problem.keys)
    if tensors is None:
        rule = options["mask_mod"](0, 0, keys[:, None], keys, None, None)
    elif problem.scattered:
        rule = tensors[0].bool()
    else:
        rule = (keys >= tensors[0][:, None]) & (keys < tensors[1][:, None])

    def blocks(counts, order):
        listed = torch.arange(order.shape[-1]) < counts[0, 0, :, None]
        return torch.zeros_like(listed).scatter(1, order[0, 0].long(), listed)

    def pairs(blocks):
        return blocks[torch.arange(problem.queries)[:, None] // 128, keys // 128]

    forward, backward = options["block_sparse_tensors"], options["block_sparse_tensors_bwd"]
    partial, full = blocks(*forward[:2]), blocks(*forward[2:])
    assert torch.equal(pairs(full) | (pairs(partial) & rule), masks.boolean_mask(inputs)[0, 0])
    assert torch.equal(blocks(*backward[:2]), partial.T) and torch.equal(
        blocks(*backward[2:]), full.T
    )


@pytest.mark.parametrize("score", ["table", "forgetting"])
def test_score_functions_are_those_of_the_others(installed, score):
    inputs = Inputs(replace(CAUSAL, queries=300, keys=300, score=score), "cpu")
    options = import_module("bench.contenders.fa4_mods").score_options(inputs)
    for pair in torch.tensor([[0, 1, 7, 2], [1, 3, 299, 0], [1, 0, 0, 299]]):
        got = options["score_mod"](0.5, *pair[:, None], None, options["aux_tensors"])
        assert got == score_mods.score_mod(inputs)(0.5, *pair)


def test_a_peer_that_is_not_installed_is_missing(statuses, monkeypatch):
    for name in ("flash_attn.cute", "vllm.vllm_flash_attn"):
        monkeypatch.setitem(sys.modules, name, None)
    assert statuses(CAUSAL, "cattn", "fa3", "fa4") == ["ok", "missing", "missing"]
