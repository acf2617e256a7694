"""cattn on FP8 inputs, with the rotation and a scale for each head or token."""

from torch import Tensor

import cattn

from .call import Call
from .cases import Case
from .inputs import Inputs


def _quantize(
    case: Case, inputs: Inputs
) -> tuple[cattn.Quantized, cattn.Quantized, cattn.Quantized]:
    q, k, v = inputs.qkv
    return cattn.quantize(q, k, v, rotate=True, block=1 if case.fp8 == "token" else None)


def prepare_fp8(case: Case, inputs: Inputs, counts_quantizing: bool = False) -> Call:
    quantized = _quantize(case, inputs)

    def run() -> Tensor:
        given = _quantize(case, inputs) if counts_quantizing else quantized
        out: Tensor = cattn.attention(*given, causal=case.causal)
        return out

    return Call(run, lambda out: out, cattn.plan(*quantized, causal=case.causal).kernel)


def as_quantized(case: Case, inputs: Inputs) -> Inputs:
    """What those FP8 inputs stand for, in fp32."""
    return Inputs(
        *(
            x.data.float() * (x.scale.mT if x.block else x.scale[:, None])[..., None]
            for x in _quantize(case, inputs)
        )
    )
