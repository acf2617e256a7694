"""A layer of multi-head latent attention (MLA).

A token's row in the cache is its latent vector and then its rotary key. Sequences with few queries
attend to those rows in place, as one KV head (MQA), with the up-projections absorbed into the
queries and the output. That takes about 3.4 times the products of ordinary heads, so long prompts
have their keys and values projected up instead (MHA).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
from vllm.v1.attention.backend import AttentionCGSupport, MLAAttentionImpl

import cattn
from cattn.vllm._step import FP8_CACHES, Step, StepBuilder, first_sequences

# In DeepSeek's sizes a score takes 1,088 products absorbed and 320 otherwise, and projecting a key
# up takes 131,072 for each head.
MOST_ABSORBED_QUERIES = 131072 // (1088 - 320)


class Piece(NamedTuple):
    """A run of each prompt's keys, laid end to end, which are projected up together."""

    pages: Tensor  # [keys]
    rows: Tensor  # [keys], within those pages
    k_offsets: Tensor  # [prompts + 1]


@dataclass
class LatentStep:
    """vLLM's layer reads the fields up to `prefill`, and splits the tokens by them."""

    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int
    decode: Step  # the sequences that attend in place
    prefill: None = None  # vLLM's own record, without which it quantises the output itself
    q_offsets: Tensor | None = None  # of the prompts, from the first
    pieces: tuple[Piece, ...] = ()  # from the last keys to the first


def _offsets(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


class LatentStepBuilder(StepBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    reorder_batch_threshold = MOST_ABSORBED_QUERIES

    def build(  # type: ignore[override]
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> LatentStep:
        batch = common_attn_metadata
        sequences, tokens = batch.num_reqs, batch.num_actual_tokens
        first = self._find_first_prompt(batch)
        decode = first_sequences(batch, first)
        if first == sequences:
            return LatentStep(tokens, tokens, sequences, 0, decode)

        start = int(batch.query_start_loc_cpu[first])
        q_offsets = batch.query_start_loc[first : sequences + 1] - start
        queries = batch.query_start_loc_cpu[first : sequences + 1].diff()
        lengths = batch.seq_lens_cpu_upper_bound[first:sequences]  # exact for prompts
        pieces = self._cut(queries, lengths, batch.block_table_tensor[first:sequences])
        return LatentStep(
            tokens, start, first, sequences - first, decode, None, q_offsets, tuple(pieces)
        )

    @staticmethod
    def _find_first_prompt(batch: Any) -> int:
        """The first sequence that is projected up. vLLM puts those that decode before it, but
        short prompts may follow. The two ways round differently, so the invariant mode keeps to
        one."""
        has_long = batch.max_query_len > MOST_ABSORBED_QUERIES
        if has_long and batch.causal and not envs.VLLM_BATCH_INVARIANT:
            queries = batch.query_start_loc_cpu[: batch.num_reqs + 1].diff().tolist()
            for sequence, count in enumerate(queries):
                if count > MOST_ABSORBED_QUERIES:
                    return sequence
        return int(batch.num_reqs)

    def _cut(self, queries: Tensor, lengths: Tensor, table: Tensor) -> Iterator[Piece]:
        """A piece has as many keys as vLLM leaves memory for. The first has the step's new keys, so
        it alone needs the causal rule. The counts are on the host."""
        budget = MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size(self.vllm_config)
        page_size = self.kv_cache_spec.block_size
        ends, least = lengths.long(), queries.long()
        while ends.any():
            spare = max(budget - int(least.sum()), 0)
            counts = least + _offsets(ends - least).clamp(max=spare).diff()
            ends, least, offsets = ends - counts, torch.zeros_like(least), _offsets(counts)
            prompt = torch.repeat_interleave(counts)
            position = torch.arange(len(prompt)) + (ends - offsets[:-1])[prompt]
            prompt, position, offsets = (
                x.to(self.device, non_blocking=True) for x in (prompt, position, offsets)
            )
            yield Piece(table[prompt, position // page_size].long(), position % page_size, offsets)


class LatentAttention(MLAAttentionImpl):
    supports_dcp = supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        kv_b_proj: Any,
        sinks: Tensor | None = None,
        **_implied: object,
    ) -> None:
        if sinks is not None:
            raise NotImplementedError("cattn serves no latent attention with sinks in vLLM")
        self.num_heads, self.num_kv_heads = num_heads, 1
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self._rank, self._plain_dim, self._project_up = kv_lora_rank, qk_nope_head_dim, kv_b_proj
        self._is_fp8, self._is_invariant = kv_cache_dtype in FP8_CACHES, envs.VLLM_BATCH_INVARIANT

    def _scales(self, scale: Tensor) -> dict[str, Any]:
        return dict.fromkeys(("k_scale", "v_scale"), scale.view(1)) if self._is_fp8 else {}

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """A row's two parts are written as a key and a value, which spares joining them first."""
        if not kv_cache.numel():  # vLLM is measuring memory
            return
        rows = (kv_cache.view(torch.float8_e4m3fn) if self._is_fp8 else kv_cache).unsqueeze(2)
        count = slot_mapping.shape[0]
        cattn.append(
            rows[..., : self._rank],
            rows[..., self._rank :],
            kv_c_normed[:count, None],
            k_pe[:count],
            slots=slot_mapping,
            **self._scales(k_scale),
        )

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentStep,
        layer: Any,
    ) -> tuple[Tensor, None]:
        step, rows = attn_metadata.decode, kv_c_and_k_pe_cache.unsqueeze(2)
        out = cattn.cache_attention(
            torch.cat(q, -1) if isinstance(q, tuple) else q,
            rows,
            rows[..., : self._rank],
            step.seq_lens,
            q_offsets=step.query_start_loc,
            page_table=step.block_table,
            causal=step.causal,
            scale=self.scale,
            invariant=self._is_invariant,
            **self._scales(layer._k_scale),
        )
        return out, None

    def _project(
        self, cache: Tensor, piece: Piece, scale: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """A piece's keys and values, as [keys, heads, dim]."""
        if self._is_fp8:
            bits = cache.view(torch.uint8)[piece.pages, piece.rows]
            rows = (bits.view(torch.float8_e4m3fn).float() * scale).to(dtype)
        else:
            rows = cache[piece.pages, piece.rows]
        latent, rotary = rows[:, : self._rank].contiguous(), rows[:, None, self._rank :]
        heads = self._project_up(latent)[0].unflatten(1, (self.num_heads, -1))
        k = torch.cat((heads[..., : self._plain_dim], rotary.expand(-1, self.num_heads, -1)), -1)
        return k, heads[..., self._plain_dim :]

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentStep,
        k_scale: Tensor,
        output: Tensor,
        output_scale: None = None,
    ) -> None:
        """The new tokens are in the cache already, and are read from there with the rest."""
        q_offsets, (last, *earlier) = attn_metadata.q_offsets, attn_metadata.pieces
        assert q_offsets is not None

        def attend(piece: Piece, **options: Any) -> tuple[Tensor, Tensor]:
            k, v = self._project(kv_c_and_k_pe_cache, piece, k_scale, q.dtype)
            out, lse = cattn.packed_attention(
                q, k, v, q_offsets, piece.k_offsets, scale=self.scale, return_lse=True, **options
            )
            return out, lse

        result = output.view(len(q), self.num_heads, -1)
        if not earlier:
            attend(last, causal=True, out=result)
            return
        total = attend(last, causal=True, out_dtype=torch.float32)
        for piece in earlier:
            out, lse = attend(piece, out_dtype=torch.float32)
            cattn.merge((total[0], out), (total[1], lse), into=total)
        result.copy_(total[0])
