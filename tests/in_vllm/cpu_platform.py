"""vLLM's CPU platform, with what it takes to run the wheel for GPUs as a GPU would."""

import functools

import torch
from triton.runtime import interpreter
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """For latent attention it would turn off chunked prefill and prefix caching."""
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        chunks = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        prefixes = cache.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunks
        cache.enable_prefix_caching = prefixes
        vllm_config.kernel_config.enable_jit_warmup = False  # the interpreter compiles nothing
        _avoid_what_needs_a_gpu()


@functools.cache
def _avoid_what_needs_a_gpu():
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run this kernel
    torch.empty, torch.zeros = _unpinned(torch.empty), _unpinned(torch.zeros)
    convert = interpreter._implicit_cvt  # fails on a bool
    interpreter._implicit_cvt = lambda x: convert(int(x) if isinstance(x, bool) else x)


def _unpinned(allocate):
    return lambda *sizes, pin_memory=False, **options: allocate(*sizes, **options)
