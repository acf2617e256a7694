"""Documents that share a row get what each gets alone, however transformers is told of them."""

import copy

import pytest
import torch

from harness.calls import watch_forward_passes
from harness.models import (
    COMMON,
    FAMILIES,
    expect_same,
    masks_of,
    packed_batch,
    padded_batch,
    small_model,
    switch,
    training_step,
    transformers,
)
from harness.training import frugal_inductor


@pytest.fixture
def calls(monkeypatch):
    return watch_forward_passes(monkeypatch)


def alone(model, ids, offsets):
    """For `training_step`: runs each document by itself."""
    documents = ids.flatten().split(offsets.diff().tolist())
    return lambda **_: [
        torch.cat([model(x[None])[0][0] for x in documents]).unflatten(0, ids.shape)
    ]


def check_apart(model, inputs, offsets, run=None):
    ours = training_step(model, "cattn", inputs, run)
    each = alone(model, inputs["input_ids"], offsets)
    expect_same(ours, training_step(model, "eager", inputs, each))


def told(way, inputs, offsets):
    ones = {"attention_mask": torch.ones_like(inputs["input_ids"])}
    counted = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return (
        inputs
        | {
            "no cache": {"use_cache": False},
            "defaults": {},
            "ones": ones,
            "offsets": counted,
            "offsets, no cache": counted | {"use_cache": False},
            "offsets, ones": counted | ones,
        }[way]
    )


WAYS = ["no cache", "defaults", "ones", "offsets", "offsets, no cache", "offsets, ones"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", [*FAMILIES, "llama4_text"])
def test_documents_are_kept_apart_without_a_mask(device, family, way, calls):
    inputs, offsets = packed_batch(device)
    check_apart(small_model(family, device), told(way, inputs, offsets), offsets)
    assert len(calls) == 2 and not masks_of(calls)


def with_padding(device, hole=False):
    """A row of two documents between padding, a packed row, and a row of one document."""
    rows = [[0, 0, *range(9), *range(7), 0, 0, 0], [*range(4), *range(17)], [0] * 5 + [*range(16)]]
    mask = torch.ones(3, 21, dtype=torch.long)
    mask[0, :2] = mask[0, -3:] = mask[2, :5] = 0
    mask[0 if hole else 2, 8] = 0
    more = {"position_ids": torch.tensor(rows), "attention_mask": mask}
    return padded_batch("none", device) | {name: x.to(device) for name, x in more.items()}


def eager_with_documents(model, inputs):
    """Eager attention under a mask that holds the documents. The model must have no window."""
    real, place = inputs["attention_mask"].bool(), torch.arange(21, device=model.device)
    documents = (inputs["position_ids"] == 0).cumsum(1)
    visible = (
        (documents[:, :, None] == documents[:, None]) & real[:, None] & (place <= place[:, None])
    )
    added = torch.where(visible[:, None], 0.0, torch.finfo(torch.float32).min)
    return training_step(model, "eager", inputs, lambda **x: model(**x | {"attention_mask": added}))


@pytest.mark.parametrize("hole", [False, True])
def test_documents_and_padding_together(device, hole, calls):
    model, inputs = small_model("llama", device), with_padding(device, hole)
    inputs["attention_mask"][2, 8] = 1
    expect_same(training_step(model, "cattn", inputs), eager_with_documents(model, inputs))
    assert bool(masks_of(calls)) == hole


def compiled(model, backend="eager"):
    return torch.compile(model, fullgraph=True, backend=backend)


@pytest.mark.parametrize(
    ("family", "way", "backend"),
    [
        ("gpt_oss", "defaults", "eager"),
        ("llama", "offsets, ones", "eager"),
        pytest.param("mistral", "ones", "aot_eager", marks=pytest.mark.sweep),
        pytest.param(
            "llama", "ones", "inductor", marks=[pytest.mark.sweep, pytest.mark.patience(300)]
        ),
    ],
)
def test_compiled_code_keeps_them_apart(device, family, way, backend, calls, fresh_compiler):
    model, (inputs, offsets) = copy.deepcopy(small_model(family, device)), packed_batch(device)
    if family == "gpt_oss":
        model.set_experts_implementation("batched_mm")
    with frugal_inductor():
        check_apart(model, told(way, inputs, offsets), offsets, compiled(model, backend))
    assert all(x.shape[2] == 1 for x in masks_of(calls))


def test_one_compiled_graph_takes_packed_and_padded_rows(device, calls, fresh_compiler):
    model, inputs = small_model("llama", device), with_padding(device)
    run = compiled(model)
    expect_same(training_step(model, "cattn", inputs, run), eager_with_documents(model, inputs))
    assert all(x.shape[2] == 1 for x in masks_of(calls))
    if device == "cpu":  # on a GPU, the assertion ends the process's use of it
        with pytest.raises(RuntimeError, match="padding inside it"):
            training_step(model, "cattn", with_padding(device, hole=True), run)


def new_cache(kind, model):
    sizes = {"max_cache_len": 30} if kind == "StaticCache" else {}
    return getattr(transformers, kind)(config=model.config, **sizes)


def test_a_prompt_for_a_static_cache(device):
    model, (inputs, offsets) = small_model("gemma2", device), packed_batch(device)
    switch(model, "cattn")
    with torch.no_grad():
        cache = new_cache("StaticCache", model)
        ours = model(**inputs, past_key_values=cache).logits
        switch(model, "eager")
        expect_same([ours], alone(model, inputs["input_ids"], offsets)())


@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
def test_documents_after_a_cache_are_refused(device, kind):
    model, (inputs, _) = small_model("llama", device), packed_batch(device)
    switch(model, "cattn")
    cache = new_cache(kind, model)

    @torch.no_grad()
    def run(tokens):
        model(**{name: x[:1, tokens] for name, x in inputs.items()}, past_key_values=cache)

    run(slice(5)), run(slice(5, 9))
    with pytest.raises(ValueError, match="does not remember documents"):
        run(slice(9, 21))


def check_continuing(model, way, cache, run):
    """The last three tokens of each row come after the prompt: one, and then two together."""
    inputs, offsets = packed_batch(model.device)
    switch(model, "cattn")
    logits = []
    for tokens in (slice(18), slice(18, 19), slice(19, 21)):
        step = {name: x[:, tokens] for name, x in inputs.items()}
        if way == "ones":
            step["attention_mask"] = torch.ones_like(inputs["input_ids"][:, : tokens.stop])
        if way == "offsets" and not logits:
            step = told(way, step, offsets.new_tensor([0, 12, 13, 18, 21, 36]))
        logits.append(run(**step, past_key_values=cache).logits)
    switch(model, "eager")
    expect_same([torch.cat(logits, 1)], alone(model, inputs["input_ids"], offsets)())


@pytest.mark.parametrize(
    ("way", "kind"),
    [("defaults", "DynamicCache"), ("offsets", "DynamicCache"), ("ones", "StaticCache")],
)
@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text"])
@torch.no_grad()
def test_decoding_after_a_packed_prompt_continues_the_last_document(device, family, way, kind):
    model = small_model(family, device)
    check_continuing(model, way, new_cache(kind, model), model)


@pytest.mark.sweep
@torch.no_grad()
def test_compiled_decoding_continues_the_last_document(fresh_compiler):
    model = small_model("llama", "cpu")
    check_continuing(model, "defaults", new_cache("DynamicCache", model), compiled(model))


@pytest.mark.parametrize("change", ["no positions", "a new document", "rows swapped", "one row"])
@torch.no_grad()
def test_any_other_step_after_a_packed_prompt_is_refused(change):
    model, (inputs, _) = small_model("llama", "cpu"), packed_batch("cpu")
    switch(model, "cattn")
    cache = model(**inputs).past_key_values
    rows = torch.tensor({"rows swapped": [1, 0], "one row": [1]}.get(change, [0, 1]))
    cache.batch_select_indices(rows)
    positions = inputs["position_ids"][rows, -1:] + 1
    positions = {"no positions": None, "a new document": positions * 0}.get(change, positions)
    with pytest.raises(ValueError, match="only the last document of each of its rows can go on"):
        model(inputs["input_ids"][rows, :1], position_ids=positions, past_key_values=cache)


@torch.no_grad()
def test_an_emptied_cache_forgets_its_documents():
    model, (inputs, _) = small_model("llama", "cpu"), packed_batch("cpu")
    ids, cache = inputs["input_ids"], new_cache("StaticCache", model)
    switch(model, "cattn")
    model(**inputs, past_key_values=cache)
    cache.reset()
    ours = [model(x, past_key_values=cache).logits for x in ids.split(20, 1)]
    switch(model, "eager")
    expect_same([torch.cat(ours, 1)], [model(ids).logits])


@pytest.mark.parametrize("way", ["defaults", "ones", "offsets"])
def test_an_encoder(device, way):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.BertConfig(**COMMON)).to(device).eval()
    inputs, offsets = packed_batch(device)
    check_apart(model, told(way, inputs, offsets), offsets)


NOT_PACKING = {
    "skips": [*range(8), *range(40, 53)],
    "stalls": [*range(8), *[8] * 5, *range(9, 17)],
    "branches": [*range(12), *range(3, 12)],
}


@pytest.mark.parametrize("positions", NOT_PACKING)
def test_positions_that_never_begin_again_are_one_document(device, positions):
    model, inputs = small_model("llama", device), padded_batch("none", device)
    inputs["position_ids"] = torch.tensor([NOT_PACKING[positions]], device=device)
    expect_same(training_step(model, "cattn", inputs), training_step(model, "eager", inputs))


def test_positions_along_several_axes_are_one_document(device):
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLTextConfig(**COMMON, rope_parameters=rope)
    model = transformers.Qwen2VLTextModel(config).to(device).eval()
    inputs, place = padded_batch("none", device), torch.arange(21, device=device)
    inputs["position_ids"] = torch.stack([place * 0, place // 7, place % 7])[:, None].expand(
        3, 3, 21
    )
    expect_same(training_step(model, "cattn", inputs), training_step(model, "eager", inputs))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("keys", [10, 21, 30])
@pytest.mark.parametrize("way", ["defaults", "offsets", "copied offsets"])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
@torch.no_grad()
def test_cross_attention_sees_all_of_an_encoder(device, family, way, keys, padded):
    """Also one that has as many tokens as the text, whose offsets would then fit it."""
    torch.manual_seed(0)
    settings = COMMON | {"is_decoder": True, "add_cross_attention": True}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModel.from_config(config).to(device).eval()
    inputs, offsets = packed_batch(device)
    inputs = told(way.removeprefix("copied "), inputs, offsets)
    if way == "copied offsets":
        inputs["cu_seq_lens_k"] = offsets.clone()
    encoder = {"encoder_hidden_states": torch.randn(2, keys, 64).to(device)}
    if padded:
        encoder["encoder_attention_mask"] = padded_batch("right", device, keys)["attention_mask"][
            :2
        ]
    switch(model, "cattn")
    ours = model(**inputs, **encoder)[0][1:, 3:]
    switch(model, "eager")
    wanted = model(inputs["input_ids"][1:, 3:], **{name: x[1:] for name, x in encoder.items()})[0]
    assert offsets[-2] == 21 + 3
    expect_same([ours], [wanted])


def test_offsets_that_fit_both_sides_of_an_encoder_decoder_are_refused():
    sizes = {"vocab_size": 96, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.BartConfig(**sizes, encoder_ffn_dim=8, decoder_ffn_dim=8)
    model = transformers.AutoModel.from_config(config, attn_implementation="cattn")
    inputs, offsets = packed_batch("cpu")
    ids = inputs["input_ids"]
    with pytest.raises(ValueError, match="could describe either or both"):
        model(ids, decoder_input_ids=ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


@pytest.mark.parametrize("text_tokens", [7, 42])
def test_a_vision_tower_ignores_the_offsets_of_the_text(device, text_tokens):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "image_size": 12, "patch_size": 4}
    config = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.CLIPVisionModel(config).to(device).eval()
    inputs = {"pixel_values": torch.randn(3, 3, 12, 12).to(device)}
    offsets = torch.tensor([0, 4, text_tokens], dtype=torch.int32, device=device)
    given = inputs | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    expect_same(training_step(model, "cattn", given), training_step(model, "eager", inputs))


@pytest.mark.parametrize("way", ["position_ids", "cu_seq_lens_q"])
@pytest.mark.parametrize("form", ["no mask", "position bias", "pattern"])
def test_a_layer_of_another_form(device, form, way):
    torch.manual_seed(0)
    (q, k, v), bias = torch.randn(3, 2, 2, 21, 8).to(device), torch.randn(1, 2, 21, 21).to(device)
    (inputs, offsets), place = packed_batch(device), torch.arange(21, device=device)
    documents = (inputs["position_ids"] == 0).cumsum(1)[:, None]
    visible = (documents[..., None] == documents[:, :, None]) & (place <= place[:, None])
    given = {way: inputs.get(way, offsets), "is_causal": True}
    make_mask, mask = transformers.AttentionMaskInterface()["cattn"], None
    if form == "position bias":
        mask, given["position_bias"] = make_mask(2, 21, 21, device=device), bias
    if form == "pattern":
        visible = visible & ((place[:, None] - place) % 2 == 0)
        mask = make_mask(
            2, 21, 21, mask_function=lambda b, h, i, j: (j <= i) & ((i - j) % 2 == 0), device=device
        )
    scores = q @ k.mT / 8**0.5 + given.get("position_bias", 0)
    wanted = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v
    ours, _ = transformers.AttentionInterface()["cattn"](None, q, k, v, mask, **given)
    expect_same([ours], [wanted.transpose(1, 2)])


@pytest.mark.parametrize("with_offsets", [True, False])
def test_the_trainer_with_the_flattening_collator(with_offsets, tmp_path, calls):
    """One step on a packed batch moves the weights as one on the same documents padded does."""
    pytest.importorskip("accelerate")
    rows = [[5, 6, 7, 8, 9], [10, 11], [12, 13, 14]]

    def padded(examples):
        ids = torch.tensor([(x["input_ids"] + [0] * 5)[:5] for x in examples])
        labels = ids.masked_fill(ids == 0, -100)
        labels[:, 0] = -100
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}

    def step(attention, collate):
        model = copy.deepcopy(small_model("mistral", "cpu"))
        switch(model, attention)
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        settings = {"optim": "sgd", "learning_rate": 1.0, "save_strategy": "no", "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=1, report_to=[], **settings)
        data = [{"input_ids": row} for row in rows]
        transformers.Trainer(model, arguments, data_collator=collate, train_dataset=data).train()
        return [torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before]

    flattened = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
    expect_same(step("cattn", flattened), step("eager", padded))
    assert len(calls) == 2 and not masks_of(calls)
