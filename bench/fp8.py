"""cattn on FP8 inputs, with a scale for each token and the rotation."""

from torch import Tensor

import cattn

from .call import Call
from .cases import Case
from .inputs import Inputs


def _quantize(inputs: Inputs) -> tuple[cattn.Quantized, cattn.Quantized, cattn.Quantized]:
    q, k, v = inputs.qkv
    return cattn.quantize(q, k, v, rotate=True)


def prepare_fp8(case: Case, inputs: Inputs, counts_quantizing: bool = False) -> Call:
    quantized = _quantize(inputs)

    def run() -> Tensor:
        given = _quantize(inputs) if counts_quantizing else quantized
        out: Tensor = cattn.attention(*given, causal=case.causal)
        return out

    return Call(run, lambda out: out, cattn.plan(*quantized, causal=case.causal).kernel)


def as_quantized(inputs: Inputs) -> Inputs:
    """What those FP8 inputs stand for, in fp32."""
    return Inputs(*(x.data.float() * x.scale.mT[..., None] for x in _quantize(inputs)))
