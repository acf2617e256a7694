"""Keeps vLLM off the network. It would look for this machine's address, and report its use."""

import os
import uuid

ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def meet_in_a_file():
    """A plug-in. vLLM 0.26 takes PyTorch's TCP store, which listens on every interface."""
    from vllm.v1.executor import uniproc_executor

    folder = os.environ["VLLM_CACHE_ROOT"]
    uniproc_executor.get_distributed_init_method = lambda *_: f"file://{folder}/{uuid.uuid4()}"
