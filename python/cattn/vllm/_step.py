"""One step of the engine, as all the layers that share a page table see it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

FP8_CACHES = ("fp8", "fp8_e4m3")


@dataclass
class Step:
    """Views of vLLM's own buffers, which it refills before it replays a CUDA graph. They keep its
    names, since its wrappers of a back end, as for cross-attention, replace some."""

    query_start_loc: Tensor  # [sequences + 1]
    seq_lens: Tensor  # [sequences], counting the new tokens
    block_table: Tensor  # [sequences, pages]
    slot_mapping: Tensor  # [tokens], -1 for padding
    causal: bool


def first_sequences(batch: Any, count: int) -> Step:
    return Step(
        batch.query_start_loc[: count + 1],
        batch.seq_lens[:count],
        batch.block_table_tensor[:count],
        batch.slot_mapping,
        batch.causal,
    )


class StepBuilder(AttentionMetadataBuilder):
    # cattn divides a batch's work on the device, so a graph holds for any mixture of sequences.
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        """vLLM declares this abstract."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        return first_sequences(common_attn_metadata, common_attn_metadata.num_reqs)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds nothing that is derived from the buffers, so it is always up to date."""
