"""The GPU's kernels: what their names say, which of them this run can use, and forcing one."""

import functools
import os
import re
from typing import NamedTuple

import pytest
import torch

import cattn
from harness import SWEEP
from harness.cases import Case

HOPPER, PORTABLE = "sm90", "sm80"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
NAME = re.compile(r"(sm\d+)_(\w+?)_(bf16|fp16|fp32)_d(\d+)_v(\d+)_q(\d+)_k(\d+)(?:_(\w+))?")

# The library follows changes to this variable only if its first GPU call finds it.
os.environ.setdefault("CATTN_CUDA_KERNEL", "")


class Kernel(NamedTuple):
    name: str
    family: str
    part: str
    features: frozenset  # the sets of abi/features.h that its name ends with
    case: Case  # with its dtype and its largest head dimensions
    tile: tuple  # queries and keys

    @classmethod
    def named(cls, name):
        family, part, dtype, *sizes, features = NAME.fullmatch(name).groups("")
        dim, value_dim, *tile = map(int, sizes)
        case = Case("cuda", DTYPES[dtype], dim=dim, value_dim=min(value_dim, 512))
        return cls(name, family, part, frozenset(features.split("_")) - {""}, case, tuple(tile))

    @property
    def is_backward(self):
        return "backward" in self.part

    @property
    def takes_only_caches(self):
        return self.part == "decode" or bool(self.features & {"paged", "dequant"})

    @property
    def takes_pages(self):
        return bool(self.features & {"paged", "serving", "invariant"})

    @property
    def score(self):
        """Its features along that axis."""
        scores = ("masked", "capped", "modified", "biased", "biased32")
        return next((x for x in scores if x in self.features), "plain")

    @property
    def takes_modifiers(self):
        return self.score not in ("plain", "masked", "capped")

    @property
    def gives_row_max(self):
        is_forward = self.part in ("forward", "decode", "short_forward")
        return is_forward and (self.takes_modifiers or "maxima" in self.features)

    @property
    def takes_fp8_caches(self):
        has_16_bits = self.case.dtype != torch.float32
        return "dequant" in self.features or ("serving" in self.features and has_16_bits)

    @property
    def is_usable(self):
        return ARCHITECTURE and (self.family == PORTABLE or ARCHITECTURE == "sm_90")

    def plan(self):
        return self.case.plan(*self.case.but(queries=1, keys=1).inputs(), backward=self.is_backward)


def describe_gpu():
    """The architecture that the GPU has or acts as, or else why there is none."""
    try:
        return cattn.describe("cuda").architecture, None
    except RuntimeError as error:
        return None, str(error)


ARCHITECTURE, WHY_NO_GPU = describe_gpu()
_ALL = [Kernel.named(name) for name in cattn.kernels("cuda")]
FOR_FP8 = [kernel for kernel in _ALL if "fp8" in kernel.features]
FOR_SHORT = [kernel for kernel in _ALL if kernel.part.startswith("short")]
FOR_JVP = [kernel for kernel in _ALL if kernel.part == "jvp"]
FOR_WEIGHTS = [kernel for kernel in _ALL if kernel.part == "weigh"]
EVERY = [x for x in _ALL if x not in FOR_FP8 + FOR_SHORT + FOR_JVP + FOR_WEIGHTS]  # other
BUILT = [kernel for kernel in EVERY if not kernel.takes_only_caches]
USABLE = [kernel for kernel in BUILT if kernel.is_usable]
NOT_FP16 = [kernel for kernel in USABLE if kernel.case.dtype != torch.float16]


def name_of(value):
    """For the ids of tests."""
    return value.name if isinstance(value, Kernel) else None


def with_problems(kernels, problems):
    """Pairs of a kernel and a problem. A variant's bf16 and fp16 kernels differ in little more
    than their conversions, so outside a sweep they take the problems in turn."""
    variants, pairs = {}, []
    for kernel in kernels:
        variant = variants.setdefault(re.sub("bf16|fp16", "", kernel.name), len(variants))
        turn = variant + (kernel.case.dtype == torch.float16)
        is_alone = SWEEP > 1 or kernel.case.dtype == torch.float32
        pairs += [(kernel, x) for x in (problems if is_alone else problems[turn % 2 :: 2])]
    return pairs


@functools.cache
def fits_the_gpu(name):
    """Of the forced kernel. Only a GPU with less shared memory than an H100 may refuse it."""
    try:
        Kernel.named(name).plan()
    except NotImplementedError as error:
        if "cannot run" in str(error) and ARCHITECTURE != "sm_90":
            return False
        raise
    return True


def force(kernel, monkeypatch):
    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel.name)
    if kernel in BUILT and not fits_the_gpu(kernel.name):
        pytest.skip(f"the kernel needs more shared memory than {ARCHITECTURE} has")
