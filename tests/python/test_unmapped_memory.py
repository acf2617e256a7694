"""GPU tensors that border on unmapped addresses, where a stray read is a fault.

Guard bands full of NaN cannot show a read whose result is thrown away.
"""

import contextlib
import ctypes
import types
from ctypes import byref, c_int32, c_size_t, c_uint64

import pytest
import torch

from harness import fp8
from harness.accuracy import check, check_gradients, naming
from harness.c_call import Call, view_of
from harness.caches import FP8, LATENT, Served, Step
from harness.kernels import EVERY, FOR_FP8, NOT_FP16, force, name_of

pytestmark = pytest.mark.gpu

IN_FP8 = [kernel for kernel in FOR_FP8 if kernel.is_usable]

PAGE = 2**21
PINNED, ON_DEVICE, READ_WRITE = 1, 1, 3


@pytest.fixture(scope="module")
def islands():
    """Eight pages of GPU memory as bytes, each between pages that are not mapped."""
    torch.cuda.init()
    torch.cuda.synchronize()
    driver, device = ctypes.CDLL("libcuda.so.1"), torch.cuda.current_device()
    properties = (c_int32 * 8)(PINNED, 0, ON_DEVICE, device)  # a CUmemAllocationProp
    access = (c_int32 * 3)(ON_DEVICE, device, READ_WRITE)  # a CUmemAccessDesc
    page, zero, start = c_size_t(PAGE), c_uint64(0), c_uint64()

    def call(name, *arguments):
        assert getattr(driver, name)(*arguments) == 0, name

    with contextlib.ExitStack() as undo:
        call("cuMemAddressReserve", byref(start), c_size_t(17 * PAGE), zero, zero, zero)
        undo.callback(driver.cuMemAddressFree, start, c_size_t(17 * PAGE))
        pages = []
        for i in range(8):
            address, handle = c_uint64(start.value + (2 * i + 1) * PAGE), c_uint64()
            call("cuMemCreate", byref(handle), page, properties, zero)
            undo.callback(driver.cuMemRelease, handle)
            call("cuMemMap", address, page, zero, handle, zero)
            undo.callback(driver.cuMemUnmap, address, page)
            call("cuMemSetAccess", address, page, access, c_size_t(1))
            lent = {
                "shape": (PAGE,),
                "typestr": "|u1",
                "data": (address.value, False),
                "version": 2,
            }
            pages.append(torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=lent)))
            assert pages[-1].data_ptr() == address.value
        yield pages


def on_shore(island, tensor, edge):
    memory = island[: tensor.nbytes] if edge == "start" else island[-tensor.nbytes :]
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("edge", ["start", "end"])
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("kernel", NOT_FP16, ids=name_of)
def test_nothing_beside_a_tensor_is_touched(kernel, narrow, edge, islands, spare, monkeypatch):
    """Narrow heads leave whole boxes of columns empty, and these lengths whole warpgroups."""
    force(kernel, monkeypatch)
    spare(10**6)  # one block takes all tiles, so it also prefetches
    case = kernel.case.but(queries=133, keys=135, heads=2, kv_heads=1, causal=True)
    if narrow:
        case = case.but(dim=24, value_dim=16)
    q, k, v, out, lse, dout, dlse = case.tensors()
    tensors = (q, k, v, out, dout, q, k, v)
    q, k, v, out, dout, *gradients = map(on_shore, islands, tensors, [edge] * 8)
    if not kernel.is_backward:
        call = Call(case, [q, k, v])
        call.problem.out = view_of(out.fill_(torch.nan))
        with naming(case):
            check(case, [q, k, v], (out, call.results()[1]))
    else:
        tensors = [q, k, v, out, lse, dout, dlse]
        with naming(case):
            check_gradients(case, tensors, case.backward(*tensors, into=gradients))


@pytest.mark.parametrize("edge", ["start", "end"])
@pytest.mark.parametrize("scales", [1, 32, "sequence"])
@pytest.mark.parametrize("kernel", [x for x in IN_FP8 if not x.takes_only_caches], ids=name_of)
def test_nothing_beside_fp8_or_its_scales_is_touched(
    kernel, scales, edge, islands, spare, monkeypatch
):
    force(kernel, monkeypatch)
    spare(10**6)
    case = kernel.case.but(queries=133, keys=135, heads=2, kv_heads=1, causal=True)
    quantized, exact = fp8.narrow_inputs(case, scales)
    moved = [
        x._replace(data=on_shore(one, x.data, edge), scale=on_shore(other, x.scale, edge))
        for x, one, other in zip(quantized, islands[:3], islands[3:6], strict=True)
    ]
    fp8.judge(case, exact, fp8.run(case, moved))


def caches_of(kernel):
    """The fields of a step for each kind of cache that the kernel reads by itself."""
    narrow = [{"cache_dtype": FP8, "scales": scales} for scales in ("sequence", 1)]
    has_wide = "dequant" not in kernel.features and kernel.takes_pages
    return [{}] * bool(has_wide) + narrow * kernel.takes_fp8_caches


@pytest.mark.parametrize("gap", [0, 5])
@pytest.mark.parametrize("edge", ["start", "end"])
@pytest.mark.parametrize(
    ("kernel", "fields"),
    [(x, fields) for x in EVERY + IN_FP8 if x.is_usable for fields in caches_of(x)],
    ids=name_of,
)
def test_nothing_beside_a_cache_is_touched(kernel, fields, edge, gap, islands, monkeypatch):
    """The first key and the last are `gap` rows from the ends of the cache."""
    force(kernel, monkeypatch)
    case, keys, starts = kernel.case, (9, 150, 64 - gap), (gap, 37, 64)
    step = Step(case.device, case.dtype, (2, 1, 3), keys, k_starts=starts, **fields)
    step = step.but(page=64, in_order=True, dim=case.dim, value_dim=case.value_dim)
    step = step.but(**LATENT) if case.dim == LATENT["dim"] else step
    served = fp8.ServedInFp8(step) if kernel in IN_FP8 else Served(step)
    given, (page, row) = served.arguments, served.k_places
    assert (64 * page + row)[[0, -1]].tolist() == [gap, 64 * len(given["k_cache"]) - 1 - gap]
    names = ("k_cache", "v_cache", "k_scale", "v_scale", "page_table", "k_lengths", "k_starts", "q")
    for island, name in zip(islands, names, strict=True):
        owner = served.block_scales if name in served.block_scales else given
        if isinstance(owner.get(name), torch.Tensor):
            owner[name] = on_shore(island, owner[name], edge)
    if step.latent:
        given["v_cache"] = given["k_cache"][..., : step.value_dim]
    served.check()
