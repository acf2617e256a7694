"""What vLLM asks of a back end before it builds a model: what it serves, and its cache's layout."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

import cattn
from cattn.vllm._attention import Attention
from cattn.vllm._latent import LatentAttention, LatentStepBuilder
from cattn.vllm._step import FP8_CACHES, StepBuilder

_ROW_ALIGNMENT = 16  # bytes, of a head's row in a GPU's cache


def _current_model() -> Any:
    config = get_current_vllm_config_or_none()
    return config and config.model_config


def backend_of_current_model() -> type:
    model = _current_model()
    return LatentBackend if model and model.use_mla else StandardBackend


def _why_not_on_gpu(head_size: int, dtype: torch.dtype, is_fp8: bool) -> str | None:
    if not current_platform.is_cuda():
        return "cattn runs on NVIDIA GPUs and on CPUs"
    if not cattn.kernels("cuda"):
        return "this cattn was built without CUDA"
    if is_fp8 and dtype is torch.float32:
        return "an FP8 cache on a GPU needs a model in 16 bits"
    if head_size * (1 if is_fp8 else dtype.itemsize) % _ROW_ALIGNMENT:
        return f"a head on a GPU must take a multiple of {_ROW_ALIGNMENT} bytes"
    return None


class _Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[Any]:
        """cattn takes any size, but vLLM gives a sliding window the smallest that is named here."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or capability.major >= 8

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: object
    ) -> str | None:
        model = _current_model()
        if model and model.is_diffusion:
            return "a causal flag for each sequence not supported"
        if model and model.rswa_window is not None:
            return "a sliding window that spares the prompt not supported"
        if kv_cache_dtype in ("bfloat16", "float16") and getattr(torch, kv_cache_dtype) != dtype:
            return "a cache in 16 bits must have the model's dtype"
        if current_platform.is_cpu():
            return None
        return _why_not_on_gpu(head_size, dtype, kv_cache_dtype in FP8_CACHES)


class StandardBackend(_Backend):
    @staticmethod
    def get_impl_cls() -> type:
        return Attention

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 512

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder")

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    # vLLM 0.36 lays out the cache itself, in this same shape, and calls neither of the next two.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "",
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """cattn reads any order in place, so the user or the KV connector chooses."""
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        page = (1, 2, 3) if get_kv_cache_layout() == "HND" else (2, 1, 3)
        return (1, 0, *(axis + 1 for axis in page)) if include_num_layers_dimension else (0, *page)


class LatentBackend(_Backend):
    @staticmethod
    def get_impl_cls() -> type:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type:
        return LatentStepBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 576

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        """The host's counts of queries decide where the batch is split."""
        return False

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "",
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return (1, 0, 2, 3) if include_num_layers_dimension else (0, 1, 2)
