"""Which of the keywords that reach a layer's attention may be left unread.

A model passes on whatever its caller gave it, so most keywords are meant for another part of it.
But one that is new to cattn might change the scores, and is refused.
"""

import functools
import inspect
import sys
from typing import Any

from torch import Tensor
from torch.compiler import assume_constant_result

IGNORED_KEYWORDS = {
    # For the loss and the output layer
    "labels", "logits_to_keep", "num_items_in_batch", "shift_labels",
    # Bounds, which cattn does not need
    "max_length_k", "max_length_q", "max_seqlen",
    # For the embeddings and caches, and for convolutional and recurrent layers
    "cache", "cache_params", "cache_position", "inputs_embeds", "mm_token_type_ids",
    "moe_mm_token_type_ids", "past_key_values", "per_layer_inputs", "ple_input_ids",
    "position_embeddings", "seq_idx", "shared_kv_states", "token_type_ids",
    # For another tower of the model
    "bilinear_indices", "bilinear_weights", "cross_attention_gate", "cu_seqlens",
    "cu_window_seqlens", "deepstack_visual_embeds", "grid_thw", "interp_indices", "interp_weights",
    "merge_sizes", "padding_mask", "padding_mask_videos", "patch_attention_mask", "query_embeds",
    "second_per_grid_ts", "spatial_shapes", "visual_pos_masks", "window_index",
}  # fmt: skip
_INPUTS_OF_TOWERS = ("audio_", "decoder_", "encoder_", "image_", "input_", "pixel_", "video_")


@functools.cache
def _parameters_of_eager(source: str) -> frozenset[str]:
    eager = getattr(sys.modules.get(source), "eager_attention_forward", None)
    return frozenset(inspect.signature(eager).parameters if eager else ())


@assume_constant_result  # type: ignore[untyped-decorator]  # a compiler runs it while it traces
def _is_read_by_eager(source: str, name: str) -> bool:
    """A model's file holds the plain attention that defines its result."""
    return name in _parameters_of_eager(source)


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, (tuple, list, dict)):
        return any(_holds_tensor(x) for x in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor)


def check_keywords(module: Any, given: dict[str, Any], honoured: set[str]) -> None:
    for name, value in given.items():
        if value is None or name in honoured:
            continue
        if _is_read_by_eager(type(module).__module__, name):
            raise NotImplementedError(
                f'this model gives its attention {name}, which cattn cannot apply; use "eager"'
            )
        is_known = name in IGNORED_KEYWORDS or name.startswith(_INPUTS_OF_TOWERS)
        if not is_known and _holds_tensor(value):
            raise NotImplementedError(
                f"this model gives its attention {name}, which cattn does not know. If it does not "
                f'change the attention, call cattn.transformers.IGNORED_KEYWORDS.add("{name}"); '
                'otherwise use "eager"'
            )
