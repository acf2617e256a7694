"""A platform plug-in that runs vLLM's CUDA wheel on a CPU, without its compiled parts.

Triton's interpreter runs the small kernels that prepare a batch and sample, so the model runners
are the ones that a GPU uses. Nothing here concerns attention.
"""

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton, although that finds no driver
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}

_libraries = []


def activate():
    if not _libraries:
        import torch

        library = torch.library.Library("_C", "FRAGMENT")
        library.define("init_cpu_memory_env(int[] nodes) -> ()")
        library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
        # Layers look these up when they are built, and then run their plain PyTorch instead.
        for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new"):
            library.define(f"{name}(Tensor(a!) out, Tensor x) -> ()")
        _libraries.append(library)
    return "cpu_platform.Platform"
