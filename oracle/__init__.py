"""Attention in fp64 and the accuracy rule, by which the tests and the benchmarks judge a result.

It is written in torch, runs on any device, and shares no code with cattn.
"""

from .problem import Problem
from .sampled import SampledBackward, SampledForward, SampledTangents

__all__ = ["Problem", "SampledBackward", "SampledForward", "SampledTangents"]
