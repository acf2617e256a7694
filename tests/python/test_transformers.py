"""attn_implementation="cattn" in small random models, beside eager attention."""

import copy
import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import cattn
from harness.accuracy import relative_l2
from harness.calls import watch_forward_passes
from harness.models import (
    CHUNKED,
    COMMON,
    FAMILIES,
    expect_same,
    generation,
    masks_of,
    packed_batch,
    padded_batch,
    small_model,
    switch,
    training_step,
    transformers,
)
from harness.training import frugal_inductor

PADDINGS = ["none", "left", "right", "both", "holes"]
NO_CACHE = {"use_cache": False}
ATTEND = transformers.AttentionInterface()["cattn"]
sweep = pytest.mark.sweep


@pytest.fixture
def calls(monkeypatch):
    return watch_forward_passes(monkeypatch)


def check_training(model, inputs):
    expect_same(training_step(model, "cattn", inputs), training_step(model, "eager", inputs))


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_training(device, family, padding, calls):
    check_training(small_model(family, device), padded_batch(padding, device))
    assert [name for name, _ in calls] == ["forward"] * 2
    assert [x.shape for x in masks_of(calls)] == [(3, 1, 1, 21)] * 2 * (padding == "holes")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generation(device, family, padding, cache, calls):
    """It begins inside the window and ends beyond it."""
    model, inputs = small_model(family, device), padded_batch(padding, device, tokens=5)
    ours, eager = (
        generation(model, name, inputs, cache_implementation=cache) for name in ("cattn", "eager")
    )
    expect_same(ours, eager)
    assert len(calls) == 12 and all(x.shape[2] == 1 for x in masks_of(calls))
    if padding != "right":
        assert not masks_of(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["left", "both"])
def test_a_long_prompt_in_pieces(device, padding, cache):
    model, inputs = small_model("gemma2", device), padded_batch(padding, device, tokens=40)
    ids, mask = inputs.values()

    @torch.no_grad()
    def run(attention):
        model.set_attn_implementation(attention)
        kind = transformers.StaticCache if cache == "static" else transformers.DynamicCache
        past = kind(config=model.config, **({"max_cache_len": 50} if cache == "static" else {}))
        pieces = [
            model(ids[:, a:b], mask[:, :b], past_key_values=past).logits
            for a, b in ((0, 4), (4, 22), (22, 25), (25, 40))
        ]
        return [torch.cat(pieces, 1)[mask.bool()]]

    expect_same(run("cattn"), run("eager"))


@pytest.mark.parametrize("family", FAMILIES)
def test_custom_masks(device, family):
    model, ids = small_model(family, device), padded_batch("none", device)["input_ids"]
    torch.manual_seed(2)
    visible = ((torch.rand(3, 1, 21, 21) < 0.5) | torch.eye(21, dtype=torch.bool)).to(device)
    added = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    wanted = training_step(model, "eager", {"input_ids": ids, "attention_mask": added})
    for mask in (visible, added):
        expect_same(
            training_step(model, "cattn", {"input_ids": ids, "attention_mask": mask}), wanted
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_accurate_as_eager_attention(device, family):
    model = small_model(family, device, torch.bfloat16)
    exact, inputs = copy.deepcopy(model).float(), padded_batch("left", device, tokens=150)

    def run(model, attention):
        """One step of decoding on a given token, since rounding may change which one is best."""
        trained = training_step(model, attention, inputs)
        with torch.no_grad():
            ids, mask = inputs.values()
            past = model(ids[:, :-1], mask[:, :-1]).past_key_values
            return *trained, model(ids[:, -1:], mask, past_key_values=past).logits

    for ours, eager, wanted in zip(
        run(model, "cattn"), run(model, "eager"), run(exact, "eager"), strict=True
    ):
        assert relative_l2(ours, wanted.double()) < 2 * relative_l2(eager, wanted.double())


def test_autocast_with_an_fp32_cache(device):
    model, inputs = small_model("llama", device), padded_batch("left", device)
    wanted = generation(model, "eager", inputs, steps=1)[0]
    with torch.autocast(device, torch.float16):
        assert (
            relative_l2(generation(model, "cattn", inputs, steps=2)[0][:1], wanted.double()) < 0.02
        )


def test_checkpointing_and_dropout(device):
    model, inputs = copy.deepcopy(small_model("llama", device)), padded_batch("right", device)
    without_dropout = training_step(model.train(), "cattn", inputs)
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.3
    torch.manual_seed(3)
    wanted = training_step(model, "cattn", inputs)
    model.gradient_checkpointing_enable()
    torch.manual_seed(3)
    expect_same(training_step(model, "cattn", inputs), wanted)
    assert relative_l2(wanted[0], without_dropout[0].double()) > 0.1


OTHER_PATTERNS = {
    "t5": ("AutoModel", {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}),
    "modernbert": ("AutoModel", COMMON | {"local_attention": 8}),
    "llama4_text": ("AutoModelForCausalLM", COMMON | CHUNKED),
}


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("family", OTHER_PATTERNS)
def test_position_biases_two_sided_windows_and_chunks(device, family, padding, calls):
    kind, settings = OTHER_PATTERNS[family]
    inputs = padded_batch(padding, device)
    if family == "t5":
        decoder = padded_batch(padding, device, tokens=12)
        inputs |= {f"decoder_{name}": x for name, x in decoder.items()}

    def run(attention):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **settings | {"vocab_size": 96})
        model = getattr(transformers, kind).from_config(config, attn_implementation=attention)
        return training_step(model.to(device).eval(), attention, inputs)

    expect_same(run("cattn"), run("eager"))
    assert len(calls) == (3 if family == "t5" else 2)


@pytest.mark.parametrize("padding", ["right", "both"])
@pytest.mark.parametrize("causal", [True, False])
def test_padded_positions_get_what_sdpa_gives_them(device, causal, padding):
    """`labels=input_ids` puts them in the loss, which must be the same in evaluation."""
    model, inputs = small_model("mistral", device), padded_batch(padding, device)
    inputs |= {"is_causal": causal, "labels": inputs["input_ids"]}
    embeddings = model.get_input_embeddings().weight

    def run(attention, training):
        switch(model, attention)
        with torch.set_grad_enabled(training), sdpa_kernel(SDPBackend.MATH):
            result = model(**inputs)
        gradients = torch.autograd.grad(result.loss, embeddings) if training else ()
        return result.logits.detach(), *gradients

    for training in (True, False):
        expect_same(run("cattn", training), run("sdpa", training))


def test_invariant_mode(device):
    """A model's other layers round by the batch's shape, so attention gets given activations."""
    attend = transformers.AttentionInterface()["cattn_invariant"]
    make_mask = transformers.AttentionMaskInterface()["cattn_invariant"]
    torch.manual_seed(4)
    q, k, v = (torch.randn(2, heads, 700, 64).to(device) for heads in (4, 2, 2))
    real = torch.arange(700, device=device) >= torch.tensor([[0], [37]], device=device)
    alone = [x[1:, :, 37:] for x in (q, k, v)]
    trained, _ = attend(None, *alone, make_mask(1, 663, 663, device=device))
    with torch.no_grad():
        mask = make_mask(2, 1, 700, q_offset=699, attention_mask=real, device=device)
        decoded, _ = attend(None, q[:, :, -1:], k, v, mask)
    assert torch.equal(decoded[1, 0], trained[0, -1])
    model, inputs = small_model("gpt_oss", device), padded_batch("left", device)
    expect_same(generation(model, "cattn_invariant", inputs), generation(model, "eager", inputs))


def test_invariant_mode_after_a_cache_has_dropped_keys(device):
    attend = transformers.AttentionInterface()["cattn_invariant"]
    make_mask = functools.partial(
        transformers.AttentionMaskInterface()["cattn_invariant"],
        mask_function=transformers.masking_utils.sliding_window_causal_mask_function(300),
        attention_mask=torch.arange(700, device=device)[None] >= 37,
        device=device,
    )
    torch.manual_seed(4)
    q, k, v = (torch.randn(1, heads, 700, 64).to(device) for heads in (4, 2, 2))
    trained, _ = attend(None, q, k, v, make_mask(1, 700, 700))
    with torch.no_grad():
        mask = make_mask(1, 1, 300, q_offset=699, kv_offset=400)
        decoded, _ = attend(None, q[:, :, -1:], k[:, :, 400:], v[:, :, 400:], mask)
    assert torch.equal(decoded[0, 0], trained[0, -1])


class Watcher(TorchDispatchMode):
    """Notes the shape of every result, and the operators that bring a value to the host."""

    def __init__(self):
        super().__init__()
        self.shapes, self.reads = set(), 0

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        self.reads += operator.__name__.startswith(("_local_scalar_dense", "nonzero"))
        result = operator(*arguments, **named or {})
        self.shapes.add(tuple(getattr(result, "shape", ())))
        return result


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("padding", ["left", "right", "holes", "packed"])
def test_no_mask_is_built_and_no_layer_waits(device, padding, use_cache, monkeypatch):
    model, watcher = copy.deepcopy(small_model("gemma2", device)), Watcher()
    inputs = packed_batch(device)[0] if padding == "packed" else padded_batch(padding, device)
    training_step(model, "cattn", inputs | NO_CACHE)  # loads the kernels
    reads = []

    def note(mode):
        reads.append(watcher.reads)
        if device == "cuda":
            torch.cuda.set_sync_debug_mode(mode)

    def update(*arguments, original=transformers.Cache.update, **named):
        """A sliding layer of transformers' own cache uploads its window, which waits."""
        note("default")
        results = original(*arguments, **named)
        note("error")
        return results

    monkeypatch.setattr(transformers.Cache, "update", update)
    model.model.layers[0].register_forward_pre_hook(lambda *_: note("error"))
    model.model.layers[-1].register_forward_hook(lambda *_: note("default"))
    try:
        with watcher:
            model(**inputs, use_cache=use_cache)
    finally:
        note("default")
    assert len(set(reads[:-1])) == 1 and not any(x.count(21) > 1 for x in watcher.shapes)
    with watcher:
        training_step(model, "eager", inputs | NO_CACHE)
    assert any(x.count(21) > 1 for x in watcher.shapes)


@pytest.mark.parametrize(
    ("family", "padding", "backend"),
    [
        ("gemma2", "packed", "eager"),
        pytest.param("gemma2", "both", "aot_eager", marks=sweep),
        pytest.param("mistral", "packed", "aot_eager", marks=sweep),
        pytest.param("deepseek_v3", "right", "aot_eager", marks=sweep),
        pytest.param("llama", "packed", "inductor", marks=[sweep, pytest.mark.patience(300)]),
    ],
)
def test_training_compiles_whole(device, family, padding, backend, calls, fresh_compiler):
    model = small_model(family, device)
    inputs = packed_batch(device)[0] if padding == "packed" else padded_batch(padding, device)
    inputs |= NO_CACHE
    with frugal_inductor():
        compiled = torch.compile(model, fullgraph=True, backend=backend)
        ours = training_step(model, "cattn", inputs, compiled)
    expect_same(ours, training_step(model, "eager", inputs))
    # Beside a mask, compiled code makes a packed call too, in case a row holds several documents.
    assert len(calls) == (2 if padding == "packed" else 4)
    assert all(x.shape[2] == 1 for x in masks_of(calls))


@sweep
@pytest.mark.parametrize(("family", "cache"), [("llama", "static"), ("gemma2", "dynamic")])
def test_generation_compiles_whole(device, family, cache, fresh_compiler):
    model, inputs = copy.deepcopy(small_model(family, device)), padded_batch("left", device)
    wanted = generation(model, "eager", inputs, cache_implementation=cache)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    expect_same(generation(model, "cattn", inputs, cache_implementation=cache), wanted)


@sweep
@pytest.mark.patience(300)
def test_the_decoding_that_transformers_compiles(device, calls, fresh_compiler):
    """`generate` makes the mask outside the graph. On a GPU, that is a CUDA graph of Inductor's."""
    model, inputs = copy.deepcopy(small_model("llama", device)), padded_batch("left", device)
    wanted = generation(model, "eager", inputs)
    backend = {"backend": "aot_eager", "mode": None} if device == "cpu" else {}
    compiling = transformers.CompileConfig(fullgraph=True, **backend)
    compiling._compile_all_devices = True
    options = {"cache_implementation": "static", "disable_compile": False}
    with frugal_inductor():
        expect_same(generation(model, "cattn", inputs, compile_config=compiling, **options), wanted)
    assert hasattr(model, "_compiled_call") and not masks_of(calls)


def test_documents_that_a_model_numbers_itself_may_be_scattered(device):
    masks, model = transformers.masking_utils, small_model("llama", device)
    model.set_attn_implementation("cattn")
    numbers, x = torch.tensor([[5, 2, 5]], device=device), torch.ones(1, 3, 8, device=device)
    own = masks.packed_sequence_mask_function(numbers)
    mask = masks.create_bidirectional_mask(model.config, x, None, and_mask_function=own)
    assert torch.equal(mask.options["mask"][0, 0], numbers == numbers.T)


def test_a_mask_moves_with_its_layer():
    real = padded_batch("left", "cpu")["attention_mask"].bool()
    mask = transformers.AttentionMaskInterface()["cattn"](3, 21, 21, attention_mask=real)
    assert mask.to("meta").options["k_starts"].is_meta and mask.options["k_starts"].is_cpu


@pytest.mark.parametrize(
    ("error", "message", "more"),
    [
        (NotImplementedError, "output_attentions is set", {"output_attentions": True}),
        (
            NotImplementedError,
            "gives its attention block_indices",
            {"block_indices": torch.zeros(1)},
        ),
        (ValueError, "packed, and also has padding", {"cu_seq_lens_q": torch.tensor([0, 63])}),
    ],
)
def test_what_it_cannot_do_is_refused(error, message, more):
    with pytest.raises(error, match=message):
        training_step(small_model("llama", "cpu"), "cattn", padded_batch("left", "cpu") | more)


@pytest.mark.parametrize("value", [torch.ones(1), (torch.ones(1), None), {"a": [torch.ones(1)]}])
def test_an_unknown_tensor_is_refused_until_it_is_declared_harmless(value, request):
    model, inputs = small_model("llama", "cpu"), padded_batch("left", "cpu")
    wanted = training_step(model, "eager", inputs)
    known = {"num_items_in_batch": torch.tensor(9), "token_type_ids": inputs["input_ids"], "tag": 1}
    expect_same(training_step(model, "cattn", inputs | known), wanted)
    with pytest.raises(NotImplementedError, match=r'IGNORED_KEYWORDS.add\("gate"\)'):
        training_step(model, "cattn", inputs | {"gate": value})
    cattn.transformers.IGNORED_KEYWORDS.add("gate")
    request.addfinalizer(lambda: cattn.transformers.IGNORED_KEYWORDS.remove("gate"))
    expect_same(training_step(model, "cattn", inputs | {"gate": value}), wanted)


def eager_attention_forward(module, query, key, value, attention_mask, temperature=1.0, **_):
    """As in the file of a model, which `Layer` is part of."""


class Layer(torch.nn.Module):
    """It has no `is_causal`."""


def test_a_number_that_the_models_own_attention_reads_is_refused():
    x = torch.ones(1, 1, 5, 8)
    with pytest.raises(NotImplementedError, match="temperature, which cattn cannot apply"):
        ATTEND(Layer(), x, x, x, None, temperature=2.0)


@pytest.mark.parametrize("keys", [5, 9])
def test_a_layer_with_no_mask_and_no_word_on_causality_sees_every_key(device, keys):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 2, n, 8).to(device) for n in (5, keys, keys))
    wanted = (q @ k.mT / 8**0.5).softmax(-1) @ v
    expect_same([ATTEND(Layer(), q, k, v, None, sliding_window=2)[0]], [wanted.transpose(1, 2)])


@pytest.mark.parametrize("form", ["padded", "packed"])
def test_a_sink_for_each_query(device, form):
    torch.manual_seed(0)
    leaves = [torch.randn(2, 3, 6, n).to(device).requires_grad_() for n in (8, 8, 8, 1)]
    q, k, v, sinks = leaves
    place = torch.arange(6, device=device)
    if form == "padded":
        real = place >= torch.tensor([[0], [2]], device=device)
        visible, given = real[:, None, None], {}
    else:
        real, visible, given = (
            None,
            place[:, None] // 3 == place // 3,
            {"position_ids": place[None] % 3},
        )
    mask = transformers.AttentionMaskInterface()["cattn"](
        2, 6, 6, attention_mask=real, device=device
    )
    scores = (q @ k.mT / 8**0.5).masked_fill(~visible | (place > place[:, None]), -torch.inf)
    wanted = (torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v).transpose(1, 2)
    ours, _ = ATTEND(Layer(), q, k, v, mask, sinks=sinks, **given)
    expect_same(
        *[[x.detach(), *torch.autograd.grad(x.sin().sum(), leaves)] for x in (ours, wanted)]
    )


def test_a_model_with_a_sink_for_each_query(device):
    if not hasattr(transformers, "Inkling2TextConfig"):
        pytest.skip("this transformers has no Inkling2")
    torch.manual_seed(0)
    heads = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16}
    experts = {"moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 2}
    sizes = {"head_dim": 16, "sliding_window_size": 7, "rel_extent": 8, "unpadded_vocab_size": 96}
    layers = ["hybrid_sliding", "hybrid"]
    config = transformers.Inkling2TextConfig(**COMMON | heads | experts | sizes, layer_types=layers)
    model = transformers.AutoModel.from_config(config, experts_implementation="eager")
    check_training(model.to(device).eval(), padded_batch("left", device))


def test_a_mask_for_other_sizes_is_refused():
    x, mask = torch.ones(1, 1, 5, 8), transformers.AttentionMaskInterface()["cattn"](1, 4, 4)
    with pytest.raises(ValueError, match=r"made for \[4, 4\].*has \[5, 5\]"):
        ATTEND(None, x, x, x, mask)


def test_too_old_a_transformers_is_explained(monkeypatch):
    monkeypatch.delattr(transformers.masking_utils, "and_masks")
    with pytest.raises(ImportError, match=r"no masking_utils\.and_masks; .* version 5\.17"):
        cattn.transformers.label_mask_functions()
