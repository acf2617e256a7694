"""Outside a sweep, the CPU's dtypes that run the same kernels take a test's cases in turn."""

import collections

import torch

import cattn

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def cpu_kernel(dtype):
    x = torch.ones(1, 256, 1, 64, dtype=dtype)
    return cattn.plan(x, x, x).kernel


def out_of_turn(items):
    """The turn is the sum of the places of a case's other parameters, as in a Latin square. So each
    value of one meets every dtype, if the others have enough values."""
    kernels = {dtype: cpu_kernel(dtype) for dtype in DTYPES}
    places = collections.defaultdict(dict)  # of the values of each parameter of each test
    tests = collections.defaultdict(list)
    for item in items:
        parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        device, dtype = parameters.pop("target", (None, None))
        if device == "cpu":
            turn = 0
            for name, value in parameters.items():
                seen = places[item.function, name]
                turn += seen.setdefault(repr(value), len(seen))
            tests[item.function, dtype].append((item, turn))
    for (_, dtype), cases in tests.items():
        sharers = [other for other in DTYPES if kernels[other] == kernels[dtype]]
        if len({turn for _, turn in cases}) >= len(sharers):  # or a dtype would get no case
            yield from (item for item, turn in cases if sharers[turn % len(sharers)] != dtype)
