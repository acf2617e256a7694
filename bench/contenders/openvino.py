"""OpenVINO's ScaledDotProductAttention operator, compiled for one shape and for latency."""

import sys
from importlib import import_module
from typing import Any

import torch

from ..inputs import Inputs
from .attention import Attention, checked

# OpenVINO's names for a dtype: as a type, and as something that a CPU can do.
_NAMES = {"fp32": ("f32", "FP32"), "bf16": ("bf16", "BF16"), "fp16": ("f16", "FP16")}


def _import_openvino() -> Any:
    # Importing the model converter sends usage statistics to its makers. OpenVINO loads without it
    # if its import fails, which an entry of None brings about.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino.tools.ovc", None)
    return import_module("openvino")


@checked
def prepare(name: str, inputs: Inputs) -> Attention:
    """It is bound to its own copy of the inputs."""
    openvino, problem = _import_openvino(), inputs.problem
    core = openvino.Core()
    type_name, capability = _NAMES[problem.dtype]
    element = getattr(openvino.Type, type_name)
    # Asked for fp16 on a CPU without it, OpenVINO would compute in bf16, and lose three bits.
    native = capability in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": element if native else openvino.Type.f32,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }

    tensors = [inputs.keys.arrange(rows, "copied") for rows in (inputs.q, inputs.k, inputs.v)]
    parameters = [openvino.opset13.parameter(list(tensor.shape), element) for tensor in tensors]
    attention = openvino.opset13.scaled_dot_product_attention(*parameters, causal=problem.causal)
    model = core.compile_model(openvino.Model([attention], parameters), "CPU", settings)

    def shared(tensor: torch.Tensor) -> Any:
        memory = tensor.view(torch.uint8).numpy()
        return openvino.Tensor(memory, openvino.Shape(list(tensor.shape)), element)

    tensors.append(torch.empty_like(tensors[0]))
    request = model.create_infer_request()
    for index, tensor in enumerate(tensors[:3]):
        request.set_input_tensor(index, shared(tensor))
    request.set_output_tensor(shared(tensors[3]))

    def attend(*_: torch.Tensor) -> torch.Tensor:
        request.infer(share_outputs=True)  # or it would copy the output
        return tensors[3]  # the closure also keeps the inputs alive

    executed = model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    precision = next(dtype for dtype, (name, _) in _NAMES.items() if name == executed)
    return Attention(attend, "copied", "copied", f"computes in {precision}")
