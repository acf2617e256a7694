"""A tiny random model of any type that transformers lists, and inputs for it.

Sizes shrink by the names of their fields, and inputs are made by the names of the parameters of
`forward`. Several guesses are offered, for the caller to try in turn.
"""

import copy
import importlib
import inspect
import itertools
import math
import re
from typing import NamedTuple

import torch

from harness.models import transformers

VOCABULARY, TOKENS, ROWS = 160, 13, 2
LARGEST = 40_000_000  # parameters

_HEADS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM", "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    "MODEL_FOR_CAUSAL_LM", "MODEL",
)  # fmt: skip
_DEPTH = re.compile(r"(^|_)(layers?|depth|blocks|hidden_layers)$")
_HEAD_COUNT = re.compile(r"heads?$|^num_heads|heads_")
_KV_HEAD_COUNT = re.compile(r"key_value|kv")
_HEAD_DIM = re.compile(r"head_(dim|size)|^d_kv$|^d_head$|kv_channels|rotary_dim")
_WIDTH = re.compile(r"size|dim|^d_|_d_|d_model|channels|width|rank|n_embd|n_inner|features")
_NO_WIDTH = re.compile(r"image|patch|frame|kernel|window|chunk|mel|position|codebook_size|block")
_FEW = {
    r"vocab": VOCABULARY,
    r"index_topk": 4,
    r"mm_tokens_per_image|num_query_tokens|num_queries": 4,
    r"(n_?groups?|topk_group|expert_group|kv_shared_layers|first_k_dense|num_dense_layers)$": 1,
    r"(experts?_per_tok|top_?k|moe_k$|selected_experts)": 2,
    r"experts$": 4,
    r"(sliding_window(_size)?|attention_chunk_size|local_attention)$": 6,
    r"max_(target_|source_)?position|n_positions": 128,
}


# For fields whose default is None, and which a model needs all the same.
_NEEDED = {
    "vocab_size": VOCABULARY, "num_experts_per_tok": 2, "n_routed_experts": 4, "num_experts": 4,
    "n_shared_experts": 1, "top_k_experts": 2, "moe_intermediate_size": 64, "head_dim": 16,
    "num_key_value_heads": 2, "sliding_window": 6, "prediction_length": 4, "pad_token_id": 0,
    "vocabulary_map": {"<image>": 101, "<|extra_200|>": 102}, "default_language": "en_XX",
    "image_token_index": 101, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16,
    "indexer_budget": 4, "indexer_compress_ratio": 2,
}  # fmt: skip
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_chunk_size": 4, "mamba_d_state": 8}
_SPARSE = {"layer_types": ["full_attention", "minimax_m3_sparse"], "index_block_size": 2}
_SPARSE |= {"index_n_heads": 2}
# What no rule finds, and what turns on a kind of attention that the defaults leave off.
_SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "glm5_next_text": {"index_kpool": 2},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimi": {"upsample_groups": 64},
    "minimax_m3_vl_text": _SPARSE,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "sam_hq_prompt_encoder": {"image_size": 64, "image_embedding_size": 4},
    "sam_prompt_encoder": {"image_size": 64, "image_embedding_size": 4},
}


class Sizes(NamedTuple):
    width: int | None  # None leaves the widths and the heads as they are
    heads: int | None
    is_shallow: bool = True
    fills: bool = False  # the fields of _NEEDED


def model_types():
    return list(transformers.CONFIG_MAPPING.keys())


def classes_of(model_type):
    """Those that can generate come first. A part of a larger model is in no table."""
    auto, configuration = transformers.models.auto, transformers.CONFIG_MAPPING[model_type]
    listed = [getattr(auto.modeling_auto, f"{x}_MAPPING_NAMES").get(model_type) for x in _HEADS]
    names = dict.fromkeys(x if isinstance(x, str) else x[0] for x in listed if x)
    if names:
        return [getattr(transformers, name) for name in names]
    source = importlib.import_module(
        configuration.__module__.replace(".configuration", ".modeling")
    )
    return [
        x
        for name, x in vars(source).items()
        if getattr(x, "config_class", None) is configuration and "PreTrained" not in name
    ][:2]


def _is_number(x):
    return isinstance(x, int) and not isinstance(x, bool)


def _smaller(name, value, fields, sizes):
    width, heads = sizes.width, sizes.heads
    if re.search(r"token_(id|index)$|_idx$", name):
        return value if value < 3 else 100 + value % (VOCABULARY - 100)
    for pattern, most in _FEW.items():
        if re.search(pattern, name):
            return min(value, most)
    if _DEPTH.search(name):
        return min(value, 2) if sizes.is_shallow else value
    if width is None:
        return value
    if _HEAD_DIM.search(name):
        return min(value, width // heads * (2 if name == "qk_head_dim" else 1))
    if _HEAD_COUNT.search(name):
        is_grouped = _KV_HEAD_COUNT.search(name) and value != fields.get("num_attention_heads")
        return min(value, heads // 2) if is_grouped else heads
    if name == "image_size" and _is_number(fields.get("patch_size")) and "depths" not in fields:
        return min(value, 4 * fields["patch_size"])
    return min(value, width) if _WIDTH.search(name) and not _NO_WIDTH.search(name) else value


def _layers(config, fields):
    """One layer of each kind stays, or two if others share its keys."""
    depth = getattr(config, "num_hidden_layers", None)
    if not _is_number(depth) or depth <= 2 or "depths" in fields:
        return {}
    lists = {name: x for name, x in fields.items() if isinstance(x, list) and len(x) == depth}
    kinds = next((lists[x] for x in ("layer_types", "layers_block_type") if x in lists), [0])
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept * 2 if len(kept) == 1 or "num_kv_shared_layers" in fields else kept
    changes = {name: [x[i] for i in kept] for name, x in lists.items()}
    return changes | ({"num_hidden_layers": len(kept)} if "num_hidden_layers" in fields else {})


def _rotary_sections(config, fields, sizes):
    """Rotary positions along three axes share out a head's pairs, by default 64 of them."""
    rope, name = fields.get("rope_parameters") or {}, config.model_type
    if "rope_theta" not in rope or "vision" in name or not re.search("vl|omni|glm.*[vi]|ocr", name):
        return {}
    pairs = int(sizes.width // sizes.heads * rope.get("partial_rotary_factor", 1)) // 2
    sections = [pairs // 3, pairs // 3, pairs - pairs // 3 * 2]
    return {"rope_parameters": rope | {"mrope_section": sections}}


def _changes(config, sizes):
    """The fields that make this configuration small."""
    fields, changes = config.to_dict(), {}
    for name, value in fields.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            changes[name] = _smaller_config(part, sizes)
        elif _is_number(value) and (new := _smaller(name, value, fields, sizes)) != value:
            changes[name] = new
        elif value is None and sizes.fills and name in _NEEDED:
            changes[name] = _NEEDED[name]
        elif name.endswith("token_id") and isinstance(value, list):
            changes[name] = 2
        elif name == "decoder_in_channels" and sizes.width:
            changes[name] = [min(x, sizes.width) for x in value]
        elif name == "depths" and value and _is_number(value[0]):
            changes[name] = [min(x, 2) for x in value]
    if sizes.is_shallow:
        changes |= _layers(config, fields)
    if sizes.width:
        changes |= _rotary_sections(config, fields, sizes)
    return changes | _SPECIAL.get(config.model_type, {})


def _smaller_config(config, sizes):
    if config.model_type == "timm_backbone":  # which needs another package
        stages = {"depths": [1] * 4, "hidden_sizes": [16] * 4, "out_indices": config.out_indices}
        return transformers.ResNetConfig(embedding_size=16, **stages)
    changes = _changes(config, sizes)
    try:
        return type(config)(**config.to_dict() | changes)
    except Exception:  # a field that it derives from the others no longer fits them
        known = inspect.signature(type(config)).parameters
        return type(config)(**{name: x for name, x in changes.items() if name in known})


def configurations(model_type):
    """Functions that make one, the cheapest first."""
    kind = transformers.CONFIG_MAPPING[model_type]
    narrow = [Sizes(64, 4), Sizes(64, 4, fills=True), Sizes(64, 4, is_shallow=False, fills=True)]
    for sizes in (*narrow, Sizes(256, 2), Sizes(None, None)):
        yield lambda sizes=sizes: _smaller_config(kind(), sizes)


def build(kind, config, attention):
    """The same weights whatever the attention, and such that a wrong key shows."""
    torch.manual_seed(0)
    options = {"attn_implementation": attention, "experts_implementation": "eager"}
    with torch.no_grad():
        model = kind._from_config(copy.deepcopy(config), dtype=torch.float32, **options)
        for x in model.parameters():
            if x.ndim > 1 and x.is_floating_point():
                x.normal_(0, max(math.prod(x.shape[1:]), 16) ** -0.5)
            elif x.is_floating_point():
                size = min(float(x.abs().mean()), 1) or 1  # gates begin closed
                x.add_(torch.rand_like(x), alpha=0.3 * size)
    return model.eval()


def is_small(kind, config):
    with torch.device("meta"):
        return kind._from_config(copy.deepcopy(config)).num_parameters() <= LARGEST


def _field(config, *names, default=None):
    """From the configuration, or from that of its tower."""
    towers = ("vision_config", "audio_config", "encoder_config", "encoder", "backbone_config")
    for part in (*[getattr(config, tower, None) for tower in towers], config):
        for name in names:
            if value := getattr(part, name, None):
                return value[0] if isinstance(value, (list, tuple)) else value
    return default


def _pictures(config, names):
    side, patch = _field(config, "image_size", default=64), _field(config, "patch_size", default=4)
    colours = _field(config, "num_channels", "in_channels", default=3)
    name = next((x for x in ("pixel_values", "hidden_states") if x in names), None)
    grid = next((x for x in ("image_grid_thw", "grid_thw") if x in names), None)
    if name and grid:
        size = colours * _field(config, "temporal_patch_size", default=1) * patch**2
        for pixels in (torch.randn(32, size), torch.randn(32, colours, patch, patch)):
            yield {name: pixels, grid: torch.tensor([[1, 4, 4]] * ROWS)}
    elif "spatial_shapes" in names:
        patches = {"pixel_values": torch.randn(ROWS, 16, colours * patch**2)}
        real = torch.arange(16) < torch.tensor([[16], [12]])
        yield patches | {
            "pixel_attention_mask": real,
            "spatial_shapes": torch.tensor([[4, 4], [3, 4]]),
        }
    elif "pixel_values" in names and side <= 512:
        pixels = torch.randn(ROWS, colours, side, side)
        yield {"pixel_values": pixels}
        if "qformer_input_ids" in names:
            yield {"pixel_values": pixels, "qformer_input_ids": torch.randint(3, 99, (ROWS, 5))}
        if "image_sizes" in names:
            yield {"pixel_values": pixels, "image_sizes": torch.tensor([[side, side]] * ROWS)}
        frames = _field(config, "num_frames", default=1)
        seen = {x: torch.ones(ROWS, TOKENS, 1) for x in names if x == "image_attention_mask"}
        yield {"pixel_values": torch.randn(ROWS, frames, colours, side, side)} | seen
    elif "pixel_values_videos" in names:
        yield {"pixel_values_videos": torch.randn(ROWS, 2, colours, 64, 64)}


def _signals(config, names):
    bins = _field(config, "num_mel_bins", "feature_projection_input_dim", "input_dim", default=80)
    frames = 2 * _field(config, "max_source_positions", default=32)
    if "input_features" in names:
        real = {x: torch.ones(ROWS, frames).long() for x in names if x == "input_features_mask"}
        yield {"input_features": torch.randn(ROWS, bins, frames)} | real
        yield {"input_features": torch.randn(ROWS, frames, bins)} | real
    if "input_values" in names:
        yield {"input_values": torch.randn(ROWS, 4000)}
        yield {"input_values": torch.randn(ROWS, 1, 4000)}
        yield {"input_values": torch.randn(ROWS, _field(config, "max_length", default=64), bins)}
    if "past_values" in names:
        length = _field(config, "context_length", default=64)
        yield {"past_values": torch.randn(ROWS, length, _field(config, "num_input_channels") or 1)}
        yield {"past_values": torch.randn(ROWS, min(length, 128))}


def _with_image_tokens(model, text, picture):
    """A language model wants a placeholder in its text for each feature of an image."""
    token = getattr(model.config, "image_token_id", None)
    if token is None or "input_ids" not in text or not hasattr(model, "get_image_features"):
        return text | picture
    with torch.no_grad():
        features = model.get_image_features(**picture).pooler_output
    count = sum(x.numel() // x.shape[-1] for x in features) // ROWS
    ids = text["input_ids"]
    ids = torch.cat([ids[:, :6], ids.new_full((ROWS, count), token), ids[:, 6:]], 1)
    names = inspect.signature(model.forward).parameters
    kinds = {
        x: (ids == token).long() for x in ("token_type_ids", "mm_token_type_ids") if x in names
    }
    return text | picture | kinds | {"input_ids": ids}


def inputs_for(model):
    """Functions that make a batch without padding, the fullest first."""
    torch.manual_seed(1)
    config, names = model.config, inspect.signature(model.forward).parameters
    top = min(getattr(config.get_text_config(), "vocab_size", None) or 100, 100)
    text = {
        name: torch.randint(3, max(top, 4), (ROWS, tokens))
        for name, tokens in (("input_ids", TOKENS), ("decoder_input_ids", TOKENS - 4))
        if name in names
    }
    decoder = {name: x for name, x in text.items() if name != "input_ids"}
    for picture in _pictures(config, names):
        yield lambda picture=picture: _with_image_tokens(model, text, picture)
    others = [{}] * bool(text) + list(_signals(config, names))
    if "inputs_embeds" in names:
        width = _field(config, "hidden_size", default=64)
        others.append({"inputs_embeds": torch.randn(ROWS, TOKENS, width)})
    for other, words in itertools.product(others, [text, decoder][: 1 + ("input_ids" in text)]):
        yield lambda inputs=words | other: inputs
