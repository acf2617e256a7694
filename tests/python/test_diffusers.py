"""set_attention_backend("cattn") in tiny random models of diffusers, beside PyTorch's attention."""

import importlib
import os

import pytest
import torch

from harness.accuracy import relative_l2
from harness.calls import watch_forward_passes

# CI must not skip these. A machine with a GPU need not have diffusers, so they run on the CPU.
diffusers = (importlib.import_module if os.environ.get("CI") else pytest.importorskip)("diffusers")

from diffusers.models.attention_dispatch import dispatch_attention_fn  # noqa: E402

import cattn.diffusers  # noqa: E402, F401


def unet():
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D"],
    }
    sizes = {"cross_attention_dim": 16, "attention_head_dim": 2, "norm_num_groups": 4}
    model = diffusers.UNet2DConditionModel(
        **blocks, **sizes, block_out_channels=[16], layers_per_block=1
    )
    return model, {
        "sample": torch.randn(2, 4, 6, 6),
        "timestep": 3,
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "encoder_attention_mask": torch.arange(5) < torch.tensor([[5], [2]]),
    }


def flux():
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 4, 8)}
    sizes = {"in_channels": 4, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(**heads, **sizes, num_layers=1, num_single_layers=1)
    return model, {
        "hidden_states": torch.randn(2, 12, 4),
        "encoder_hidden_states": torch.randn(2, 5, 16),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.tensor([0.3, 0.6]),
        "img_ids": torch.randn(12, 3),
        "txt_ids": torch.randn(5, 3),
    }


def wan():
    heads = {"num_attention_heads": 2, "attention_head_dim": 12, "rope_max_seq_len": 16}
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 8, "ffn_dim": 16}
    return diffusers.WanTransformer3DModel(**heads, **sizes, num_layers=1), {
        "hidden_states": torch.randn(2, 4, 2, 6, 6),
        "timestep": torch.tensor([3, 7]),
        "encoder_hidden_states": torch.randn(2, 5, 16),
    }


def wan_autoencoder():
    sizes = {"base_dim": 4, "z_dim": 16, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    return diffusers.AutoencoderKLWan(**sizes), {"sample": torch.randn(1, 3, 1, 16, 16)}


LAYERS = {unet: 8, flux: 2, wan: 2, wan_autoencoder: 2}


@pytest.fixture
def calls(monkeypatch):
    torch.manual_seed(0)
    return watch_forward_passes(monkeypatch)


def step(model, inputs, run=None):
    """The output, and all the gradients end to end."""
    out = (model if run is None else run)(**inputs, return_dict=False)[0]
    loss = (out.flatten() * torch.arange(out.numel()).cos()).sum()
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return out.detach(), torch.cat([x.flatten() for x in gradients if x is not None])


def expect_same(results, wanted):
    assert all(relative_l2(x, y.double()) < 1e-4 for x, y in zip(results, wanted, strict=True))


@pytest.mark.parametrize("make", LAYERS)
def test_every_layer_runs_on_cattn_with_the_same_gradients(make, calls):
    model, inputs = make()
    wanted = step(model, inputs)
    assert not calls
    model.set_attention_backend("cattn")
    expect_same(step(model, inputs), wanted)
    assert len(calls) == LAYERS[make]


@pytest.mark.parametrize("undo", ["reset_attention_backend", "set_attention_backend"])
@pytest.mark.parametrize("make", [unet, wan_autoencoder])
def test_the_choice_can_be_undone(make, undo, calls):
    model, inputs = make()
    model.set_attention_backend("cattn")
    getattr(model, undo)(*["native"] * undo.startswith("set"))
    model(**inputs)
    assert not calls


@pytest.mark.parametrize("make", [unet, flux])
def test_the_context_manager(make, calls):
    model, inputs = make()
    with diffusers.attention_backend("cattn"):
        ours = step(model, inputs)
    expect_same(ours, step(model, inputs))
    assert len(calls) == LAYERS[make]


def test_a_checkpoint_is_recomputed_on_cattn(calls):
    model, inputs = unet()
    wanted = step(model, inputs)
    model.set_attention_backend("cattn")
    model.enable_gradient_checkpointing()
    expect_same(step(model, inputs), wanted)
    assert len(calls) > LAYERS[unet]


@pytest.mark.sweep
@pytest.mark.parametrize("make", [unet, flux])
def test_it_compiles_whole(make, calls, fresh_compiler):
    model, inputs = make()
    wanted = step(model, inputs)
    model.set_attention_backend("cattn")
    expect_same(step(model, inputs, torch.compile(model, fullgraph=True, backend="eager")), wanted)
    assert len(calls) == LAYERS[make]


def test_a_processor_that_stays_is_named():
    model, _ = unet()
    model.set_attention_slice(1)
    with pytest.warns(UserWarning, match="cannot replace the attention of SlicedAttnProcessor"):
        model.set_attention_backend("cattn")


@pytest.mark.parametrize("shape", [(3, 5), (4, 5), (3, 1, 4, 5)])
def test_masks_are_read_as_the_native_back_end_reads_them(shape, calls):
    q, (k, v), mask = torch.randn(3, 4, 2, 8), torch.randn(2, 3, 5, 2, 8), torch.rand(shape) < 0.7
    expect_same(*[[dispatch_attention_fn(q, k, v, mask, backend=x)] for x in ("cattn", "native")])
    assert len(calls) == 1


def test_heads_that_are_too_wide_are_left_to_pytorch(calls, monkeypatch):
    monkeypatch.setattr("cattn.torch.routing._warned", set())
    q, k, v = torch.randn(3, 1, 5, 1, 640)
    with pytest.warns(UserWarning, match="leaves this attention to PyTorch: a head dimension"):
        out = dispatch_attention_fn(q, k, v, backend="cattn")
    assert not calls and torch.equal(out, dispatch_attention_fn(q, k, v, backend="native"))


def test_context_parallelism_is_refused():
    x = torch.ones(1, 4, 2, 8)
    with pytest.raises(NotImplementedError, match="context parallelism"):
        dispatch_attention_fn(x, x, x, backend="cattn", parallel_config=object())
