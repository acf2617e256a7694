"""That the emulator finds planted faults."""

import re

import pytest
import torch
from emulator import SOURCES

from harness.cases import Case
from harness.huge import FAR, far_strides, reserve
from harness.passes import check_forward

HOPPERS, PORTABLE = "sm90_forward_bf16_d64_v64_q128_k128", "sm80_forward_bf16_d64_v64_q128_k96"

# The kernel, a header of it, a pattern there and its replacement, and what must be reported.
FAULTS = {
    "a release before the product has ended": (
        HOPPERS,
        "ptx/wgmma.cuh",
        r"gpu_await_products\(pending",
        "if (pending != 1) gpu_await_products(pending",
        "changed while a wgmma was reading",
    ),
    "no wait for a free buffer": (
        HOPPERS,
        "kernels/sm90/loaders.cuh",
        r"await_free\(ring, step\);",
        "",
        "more than its 1 arrivals|changed while a wgmma|deadlock",
    ),
    "no wait for a load": (
        HOPPERS,
        "kernels/sm90/consumer.cuh",
        r"await_full\(RING\(c->shared->stream_mbarriers\[which\]\), step\);",
        r"if (which == 0) \g<0>",
        "more than its 1 arrivals|changed while a wgmma|out is not finite",
    ),
    "no wait for a store": (
        HOPPERS,
        "kernels/sm90/producers.cuh",
        r"tma_await_stores\(\);",
        "",
        "changed while TMA was storing|ends before a TMA transfer",
    ),
    "no proxy fence": (
        HOPPERS,
        "kernels/sm90/kernel.cuh",
        r"fence_async_proxy\(\);",
        "",
        "no fence.proxy.async",
    ),
    "bytes that never come": (
        HOPPERS,
        "kernels/load/tma_rows.cuh",
        r"barrier_arrive_expecting\(barrier,",
        r"\g<0> 16 +",
        "deadlock",
    ),
    "an access beyond shared memory": (
        HOPPERS,
        "kernels/sm90/producers.cuh",
        r"Tile \*tile = &shared->tile;",
        "Tile *tile = &shared[1].tile;",
        "illegal address",
    ),
    "a mask that shows one key too many": (
        HOPPERS,
        "kernels/score/mask_mod.cuh",
        r"column_of\(i\) >= end",
        "column_of(i) > end",
        "LSE|out's error",
    ),
    "a dropped rescale": (
        HOPPERS,
        "kernels/softmax.cuh",
        r"    shrink_output\(output, shrink\);",
        "",
        "out's error",
    ),
    "a 32-bit offset": (
        PORTABLE,
        "abi/layout.h",
        r"batch \* view->batch_stride",
        r"(uint32_t)(\g<0>)",
        "LSE|out's error",
    ),
    "no wait for copies": (
        PORTABLE,
        "ptx/copy.cuh",
        r"gpu_await_copies\(0\)",
        "gpu_await_copies(1)",
        "out is not finite",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(emulated_gpu, fault, tmp_path, monkeypatch, capfd):
    kernel, header, pattern, replacement, report = FAULTS[fault]
    source = next(x for folder in SOURCES if (x := folder / "cuda" / header).exists())
    text, count = re.subn(pattern, replacement, source.read_text())
    assert count > 0
    planted = tmp_path / "cuda" / header
    planted.parent.mkdir(parents=True)
    planted.write_text(text)

    monkeypatch.setenv("CATTN_CUDA_KERNEL", kernel)
    case = Case("cpu", torch.bfloat16, batch=2, queries=300, keys=700, heads=2)
    case = case.but(values="rising" if "rescale" in fault else "normal")
    q, k, v = case.inputs()
    inputs = q, reserve(FAR, "cpu").as_strided(k.shape, far_strides(k, 0)).copy_(k), v
    emulated_gpu.overlay = tmp_path
    with pytest.raises(AssertionError) as caught:
        for emulated_gpu.seed in range(4):
            check_forward(case, inputs)
    assert re.search(report, f"{caught.value}\n{capfd.readouterr().err}")
    emulated_gpu.overlay = None
    check_forward(case, inputs)
