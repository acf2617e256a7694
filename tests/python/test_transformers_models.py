"""One small model of each kind that does more with its attention than call it."""

import copy
import pickle

import pytest
import torch

import cattn
from harness.calls import watch_forward_passes
from harness.model_checks import examine
from harness.models import (
    COMMON,
    FAMILIES,
    expect_same,
    generation,
    padded_batch,
    small_model,
    switch,
    training_step,
    transformers,
)

ATTEND = transformers.AttentionInterface()["cattn"]
MAKE_MASK = transformers.AttentionMaskInterface()["cattn"]
pytestmark = pytest.mark.filterwarnings("ignore:this model computes with its attention mask")

LAYERS = ["sliding_attention", "full_attention"]
GEMMA = COMMON | {"head_dim": 16, "sliding_window": 7, "layer_types": LAYERS}
DECODERS = {
    "gemma4_text": GEMMA
    | {"num_hidden_layers": 4, "layer_types": LAYERS * 2, "num_kv_shared_layers": 2}
    | {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8, "global_head_dim": 16},
    "doge": COMMON,
    "deepseek_v32": COMMON
    | FAMILIES["deepseek_v3"]
    | {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 16},
}


@pytest.fixture
def calls(monkeypatch):
    return watch_forward_passes(monkeypatch)


def build(kind, config, device, **options):
    torch.manual_seed(0)
    return getattr(transformers, kind).from_config(config, **options).to(device).eval()


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("family", DECODERS)
def test_shared_keys_computed_masks_and_sparse_indices(device, family, padding, calls):
    config = transformers.AutoConfig.for_model(family, **DECODERS[family])
    model = build("AutoModelForCausalLM", config, device)
    inputs = padded_batch(padding, device, tokens=9)
    expect_same(training_step(model, "cattn", inputs), training_step(model, "eager", inputs))
    assert len(calls) == config.num_hidden_layers
    for cache in ("dynamic", "static"):
        ours, eager = (
            generation(model, name, inputs, 3, cache_implementation=cache)
            for name in ("cattn", "eager")
        )
        expect_same(ours, eager)


def test_self_and_cross_attention_under_one_joined_mask(device, calls):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    encoder = {"text_config": GEMMA, "vision_config": tower, "mm_tokens_per_image": 4}
    inputs = padded_batch("right", device)
    inputs |= {f"decoder_{name}": x for name, x in padded_batch("right", device, 12).items()}

    def run(attention):
        config = transformers.T5Gemma2Config(encoder=copy.deepcopy(encoder), decoder=dict(GEMMA))
        model = build("AutoModel", config, device, attn_implementation=attention)
        return training_step(model, attention, inputs)

    expect_same(run("cattn"), run("eager"))
    assert len(calls) == 4


def test_a_model_that_looks_its_layers_up_by_the_attentions_name(device, calls):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 16}
    image = {"image_size": 16, "patch_size": 4, "window_size": 2, "global_attn_indexes": [1]}
    inputs = {"pixel_values": torch.randn(2, 3, 16, 16).to(device)}

    def run(attention):
        config = transformers.SamVisionConfig(**sizes, **image, initializer_range=0.3)
        model = build("AutoModel", config, device, attn_implementation=attention)
        return training_step(model, attention, inputs)

    expect_same(run("cattn"), run("eager"))
    assert len(calls) == 2


@pytest.mark.parametrize("model_type", ["llava", "falcon", "whisper", "sam_hq_vision_model"])
def test_a_sample_of_the_sweep_over_every_model(model_type):
    report = examine(model_type)
    assert report["calls"] and set(report["verdicts"].values()) - {"eager fails"} == {"same"}


def test_a_model_with_attention_of_its_own_is_refused_with_advice_that_works():
    config = transformers.GPTNeoConfig(hidden_size=16, num_heads=2)
    with pytest.raises(NotImplementedError, match=r'of its own.*attn_implementation="eager"$'):
        build("AutoModel", config, "cpu", attn_implementation="cattn")
    config = transformers.BloomConfig(vocab_size=96, hidden_size=16, n_layer=1, n_head=2)
    with pytest.warns(UserWarning, match="BloomModel has attention of its own"):
        model = build("AutoModel", config, "cpu", attn_implementation="cattn")
    with pytest.raises(NotImplementedError, match=r'computes with its attention mask.*"eager"$'):
        model(padded_batch("none", "cpu")["input_ids"])


USES = {
    "slice": lambda mask: mask[:, :, 1:, :3],
    "arithmetic": lambda mask: 1 - mask / 2,
    "comparison": lambda mask: (mask == 0) & (mask > -1),
    "operand": lambda mask: torch.ones(4) + mask,
    "list": lambda mask: torch.cat([mask, mask], dim=-1),
    "keyword": lambda mask: torch.add(torch.ones(1), other=mask),
    "method": lambda mask: mask.transpose(2, 3),
    "cast": lambda mask: mask.to(torch.float64),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_mask_as_a_tensor_builds_eager_attentions(use):
    real = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]]).bool()
    wanted = transformers.masking_utils.eager_mask(2, 4, 4, attention_mask=real)
    with pytest.warns(UserWarning, match="cattn builds one of queries by keys"):
        assert torch.equal(USES[use](MAKE_MASK(2, 4, 4, attention_mask=real)), USES[use](wanted))


@pytest.mark.filterwarnings("error")
def test_describing_or_copying_the_mask_builds_nothing():
    mask = copy.deepcopy(MAKE_MASK(2, 3, 4, q_offset=1, dtype=torch.bfloat16))
    assert (mask.shape, mask.dtype, mask.device.type) == ((2, 1, 3, 4), torch.bfloat16, "cpu")
    assert mask and not hasattr(mask, "keys")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [0, 1, 3])
def test_taking_the_last_queries_builds_nothing(count):
    q, k, v = torch.randn(3, 2, 2, 5, 8)
    real = torch.arange(5) >= torch.tensor([[0], [1]])
    mask = MAKE_MASK(2, 5, 5, attention_mask=real)
    ours, _ = ATTEND(None, q[:, :, -count:], k, v, mask[:, :, -count:, :])
    expect_same([ours], [ATTEND(None, q, k, v, mask)[0][:, -count:]])


def test_keys_that_were_selected_from_several_documents_are_refused():
    x, mask = torch.ones(1, 2, 4, 8), torch.ones(1, 2, 4, 4, dtype=torch.bool)
    layer = torch.nn.ModuleDict({"indexer": torch.nn.Identity()})
    with pytest.raises(ValueError, match="indexer selects keys from other documents"):
        ATTEND(layer, x, x, x, mask, cu_seq_lens_q=torch.tensor([0, 1, 4]))


def test_a_row_that_an_added_mask_hides_gets_eager_attentions_gradient():
    q, k, v = leaves = torch.randn(3, 1, 2, 4, 8).requires_grad_().unbind()
    visible = torch.ones(1, 1, 4, 4).tril(-1).bool()
    added = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    eager = ((q @ k.mT / 8**0.5 + added).softmax(-1) @ v).transpose(1, 2)
    outs = ATTEND(None, q, k, v, added)[0], eager
    expect_same(*[torch.autograd.grad(out.sum(), leaves) for out in outs])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_mask_counts(mode):
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    with mode():
        mask = MAKE_MASK(1, 4, 4)
        mask[0, 0].fill_(0)
        ours, _ = ATTEND(None, q, k, v, mask)
    expect_same([ours], [((q @ k.mT / 8**0.5).softmax(-1) @ v).transpose(1, 2)])


def test_a_model_with_redirected_layers_is_pickled(monkeypatch):
    sizes = {"hidden_size": 16, "output_channels": 8, "num_attention_heads": 2, "mlp_dim": 8}
    config = transformers.SamVisionConfig(**sizes, num_hidden_layers=1, image_size=32)
    model = transformers.SamVisionModel._from_config(config, attn_implementation="cattn")
    image = torch.randn(1, 3, 32, 32)
    wanted, calls = model(image)[0], watch_forward_passes(monkeypatch)
    assert torch.equal(pickle.loads(pickle.dumps(model))(image)[0], wanted) and calls


@pytest.mark.filterwarnings("error")
def test_routing_leaves_a_redirected_layer_to_cattn(monkeypatch):
    config = transformers.FalconConfig(vocab_size=9, hidden_size=32, num_attention_heads=4)
    model = transformers.AutoModel.from_config(config, attn_implementation="cattn")
    calls = watch_forward_passes(monkeypatch)
    with cattn.route_sdpa():
        model(torch.ones(1, 5, dtype=torch.long))
    assert len(calls) == config.num_hidden_layers


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_a_model_under_jit_trace():
    model = copy.deepcopy(small_model("llama", "cpu")).requires_grad_(False)
    switch(model, "cattn")
    first, second = torch.randint(1, 90, (2, 2, 9))
    traced = torch.jit.trace(lambda x: model(x, use_cache=False).logits, first, check_trace=False)
    expect_same([traced(second)], [model(second).logits])


def test_a_model_on_the_meta_device():
    model = copy.deepcopy(small_model("llama", "cpu")).to("meta")
    switch(model, "cattn")
    ids = torch.ones(2, 5, dtype=torch.long, device="meta")
    assert model(ids, attention_mask=ids).logits.shape == (2, 5, COMMON["vocab_size"])


def test_one_set_of_queries_for_a_batch_of_keys(device):
    q, (k, v) = torch.randn(1, 2, 3, 8).to(device), torch.randn(2, 4, 2, 5, 8).to(device)
    wanted = (q @ k.mT / 8**0.5).softmax(-1) @ v
    expect_same([ATTEND(None, q, k, v, None)[0]], [wanted.transpose(1, 2)])


def test_one_exported_program_takes_any_length_and_packing():
    config = transformers.AutoConfig.for_model("mistral", **COMMON | FAMILIES["mistral"])
    model = build("AutoModel", config, "cpu", attn_implementation="cattn")

    def batch(tokens):
        inputs = padded_batch("left", "cpu", tokens)
        positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0) % 13
        return inputs | {"position_ids": positions, "use_cache": False}

    axis = {1: torch.export.Dim("tokens", min=2)}
    shapes = {name: None if name == "use_cache" else axis for name in batch(9)}
    program = torch.export.export(model, (), batch(9), dynamic_shapes=shapes).module()
    for tokens in (4, 30):
        expect_same(*[[run(**batch(tokens))[0].detach()] for run in (program, model)])


class Selecting(torch.nn.Module):
    """Runs a model on some of the rows or tokens, whose number depends on the data."""

    def __init__(self, model, axis):
        super().__init__()
        self.model, self.axis = model, axis

    def forward(self, ids):
        chosen = (ids.select(1 - self.axis, 0) % 3).nonzero()[:, 0]
        torch._check(chosen.shape[0] >= 1)
        return self.model(ids.index_select(self.axis, chosen), use_cache=False)[0]


@pytest.mark.sweep
@pytest.mark.parametrize(("family", "axis"), [("llama", 1), ("bert", 0), ("bert", 1)])
def test_an_exported_model_takes_sizes_from_data(family, axis):
    config = transformers.AutoConfig.for_model(family, **COMMON)
    model = Selecting(build("AutoModel", config, "cpu", attn_implementation="cattn"), axis)
    ids = torch.arange(1, 36).view(5, 7)
    program = torch.export.export(model, (ids,)).module()
    for other in (ids, ids * 3 % 90 + 1):
        expect_same([program(other).detach()], [model(other).detach()])


def test_exported_attention_takes_sizes_from_data():
    class Layer(torch.nn.Module):
        def forward(self, x, rows, tokens):
            k = x[rows][:, :, tokens]
            mask = MAKE_MASK(k.shape[0], k.shape[2], k.shape[2])
            positions = torch.arange(k.shape[2])[None] % 4
            return (
                ATTEND(None, k, k, k, mask, position_ids=positions)[0],
                ATTEND(None, k, k, k, None, is_causal=True)[0],
                ATTEND(None, x[:1], k, k, None, position_ids=positions)[0],
            )

    x, place = torch.randn(3, 2, 9, 8), torch.arange(9)
    program = torch.export.export(Layer(), (x, place[:3] < 2, place < 5)).module()
    for inputs in [(x, place[:3] > 1, place > 1), (x, place[:3] < 3, place == 4)]:
        expect_same(program(*inputs), Layer()(*inputs))


@pytest.mark.sweep
def test_one_exported_program_with_a_static_cache_takes_the_prompt_and_each_step():
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    config = transformers.AutoConfig.for_model("llama", **COMMON)
    model = build("AutoModelForCausalLM", config, "cpu", attn_implementation="cattn")
    model.generation_config.update(use_cache=True, cache_implementation="static")
    stepping = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=24)
    ids, tokens = padded_batch("none", "cpu")["input_ids"][:1], torch.export.Dim("tokens", max=23)
    example = {"input_ids": ids[:, :5], "cache_position": torch.arange(5)}
    shapes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    with torch.no_grad():
        program = torch.export.export(stepping, (), example, dynamic_shapes=shapes).module()
        steps = torch.arange(21).split([17, 1, 3])
        logits = [program(input_ids=ids[:, x], cache_position=x) for x in steps]
        expect_same([torch.cat(logits, 1)], [model(ids).logits])


@pytest.mark.parametrize("form", ["starts", "mask", "compiled", "added"])
def test_decoding_a_padded_batch_splits_its_keys_like_any_other(device, form, monkeypatch):
    q, k = (
        torch.ones(2, n, h, 64, dtype=torch.bfloat16, device=device) for n, h in [(1, 8), (2048, 2)]
    )
    real = torch.arange(2048, device=device) >= torch.tensor([[0], [700]], device=device)
    q_offset = 2047
    if form == "mask":
        real[1, 900] = False
    if form == "compiled":  # which cannot look at the padding, nor at a static cache's count
        monkeypatch.setattr(cattn.transformers._mask, "is_tracing", lambda _: True)
        q_offset = torch.tensor(1500, device=device)
    mask = MAKE_MASK(2, 1, 2048, q_offset, attention_mask=real, device=device, dtype=q.dtype)
    options = {"bias": mask.tensor()} if form == "added" else mask.options
    assert ("mask" in options) == (form in ("mask", "compiled"))
    assert "decode" in cattn.plan(q, k, k, **options).kernel
