"""What vLLM selects and declines, and steps that are padded for graphs. No engine is started."""

from types import SimpleNamespace

import pytest
import torch
from engine import DEVICE, recording, vllm
from models import GROUPED, LATENT, make


def select(folder, *options, head_size=64, cache="auto", **layer):
    """The back end of a layer, under the options of `vllm serve`."""
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.attention.selector import get_attn_backend

    parser = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = vllm.EngineArgs.from_cli_args(parser.parse_args(["--model", str(folder), *options]))
    with vllm.config.set_current_vllm_config(arguments.create_engine_config()):
        return get_attn_backend(head_size, torch.bfloat16, cache, **layer)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    make(folder := tmp_path_factory.mktemp("llama"), "llama", **GROUPED)
    return folder


CUSTOM = "--attention-backend", "CUSTOM"


def test_only_custom_selects_cattn(llama, tmp_path):
    make(tmp_path, "deepseek_v3", **LATENT)
    assert select(llama).__module__.startswith("vllm.")
    assert select(llama, *CUSTOM).__module__.startswith("cattn.")
    assert select(tmp_path, *CUSTOM, head_size=576, use_mla=True).is_mla()


def test_another_plug_in_keeps_the_name():
    from vllm.v1.attention.backends import registry

    import cattn.vllm

    custom = registry.AttentionBackendEnum.CUSTOM
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry._ATTN_OVERRIDES, custom, "another.Backend")
        cattn.vllm.register()
        assert custom.get_path() == "another.Backend"


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"head_size": 520}, "head_size not supported"),
        ({"cache": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        ({"cache": "float16"}, "the model's dtype"),
        ({"use_mm_prefix": True}, "multimodal token full attention not supported"),
        ({"use_sparse": True}, "sparse not supported"),
        ({"use_mla": True}, "MLA not supported"),
    ],
)
def test_the_rest_is_declined(llama, layer, reason):
    with pytest.raises(ValueError, match=reason):
        select(llama, *CUSTOM, **layer)


@pytest.mark.parametrize("name", ["is_diffusion", "rswa_window"])
def test_models_with_other_masks_are_declined(llama, monkeypatch, name):
    monkeypatch.setattr("cattn.vllm._backends._current_model", lambda: model)
    model = SimpleNamespace(
        **{"use_mla": False, "is_diffusion": False, "rswa_window": None, name: 1}
    )
    with pytest.raises(ValueError, match=r"sequence not supported|prompt not supported"):
        select(llama, *CUSTOM, head_size=96)


@pytest.mark.parametrize("slot_count", [5, 8, 16])
def test_a_padded_step_reads_vllms_buffers_in_place(llama, slot_count):
    """A graph replays the calls of one step after vLLM has written another into its buffers."""
    backend = select(llama, *CUSTOM)
    q, k, v, out = torch.randn(4, 8, 2, 64, device=DEVICE)
    cache = torch.randn(4, 2, 16, 128, device=DEVICE)
    offsets, lengths, table = (
        torch.zeros(x, dtype=torch.int32, device=DEVICE) for x in (5, 4, (4, 2))
    )
    slots = torch.full((slot_count,), -1, device=DEVICE)
    batch = SimpleNamespace(
        num_reqs=3,
        query_start_loc=offsets,
        seq_lens=lengths,
        block_table_tensor=table,
        slot_mapping=slots,
        causal=True,
    )
    step = backend.get_builder_cls()(None, [], None, DEVICE).build(0, batch)

    offsets.copy_(torch.tensor([0, 1, 5, 5, 5]))
    lengths.copy_(torch.tensor([10, 4, 0, 0]))
    table.copy_(torch.tensor([[2, 0], [1, 0], [-1, -1], [-1, -1]]))
    slots[:5] = torch.tensor([41, 16, 17, 18, 19])
    written = cache.clone()
    written[2, :, 9], written[1, :, :4] = (
        torch.cat((k, v), -1)[0],
        torch.cat((k, v), -1)[1:5].transpose(0, 1),
    )
    with recording() as calls:
        backend.get_impl_cls()(2, 64, 0.125).forward(None, q, k, v, cache, step, out)

    assert len(calls) == 1
    assert torch.equal(cache, written)
    for tokens, rows in [(slice(0, 1), written[2, :, :10]), (slice(1, 5), written[1, :, :4])]:
        expected = torch.nn.functional.scaled_dot_product_attention(
            q[tokens].transpose(0, 1), *rows.chunk(2, -1), is_causal=tokens.start == 1
        )
        torch.testing.assert_close(out[tokens], expected.transpose(0, 1), atol=1e-4, rtol=0)


def test_latent_drafts_that_are_not_causal_see_each_other(tmp_path):
    make(tmp_path, "deepseek_v3", **LATENT)
    backend = select(tmp_path, *CUSTOM, head_size=576, use_mla=True)
    q, cache = torch.randn(3, 2, 576, device=DEVICE), torch.randn(1, 16, 576, device=DEVICE)
    batch = SimpleNamespace(
        num_reqs=1,
        num_actual_tokens=3,
        max_query_len=3,
        query_start_loc=torch.tensor([0, 3], device=DEVICE),
        seq_lens=torch.tensor([7], device=DEVICE),
        block_table_tensor=torch.tensor([[0]], device=DEVICE),
        slot_mapping=None,
        causal=False,
    )
    step = backend.get_builder_cls()(None, [], None, DEVICE).build(0, batch)
    layer = backend.get_impl_cls()(2, 576, 0.05, "auto", 512, 128, None)
    out, _ = layer.forward_mqa(q, cache, step, SimpleNamespace(_k_scale=None))
    rows = cache[0, :7]
    torch.testing.assert_close(out, (0.05 * q @ rows.T).softmax(-1) @ rows[:, :512])
