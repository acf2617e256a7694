"""Wrong arguments get an error that names them; and what cattn says of itself."""

import ctypes
import pathlib
import re

import pytest
import torch

import cattn
from cattn.torch import direct
from harness.cases import Case

DENSE = [
    (TypeError, "q is a list", lambda x: {"q": [1.0]}),
    (TypeError, "v is a NoneType", lambda x: {"v": None}),
    (TypeError, "k is a numpy.ndarray", lambda x: {"k": x.cpu().float().numpy()}),
    (TypeError, "q has dtype torch.float64", lambda x: {"q": x.double()}),
    (TypeError, "v has dtype torch.int32", lambda x: {"v": x.int()}),
    (ValueError, "k is fp16; it must be bf16", lambda x: {"k": x.half()}),
    (ValueError, r"q has shape .*\[batch, tokens, heads, dim\]", lambda x: {"q": x[0]}),
    (ValueError, r"v has shape \[1, ", lambda x: {"v": x[None]}),
    (ValueError, "k has shape .* q's head dimension", lambda x: {"k": x[..., :8]}),
    (ValueError, "v has shape", lambda x: {"v": x[:, :3]}),
    (ValueError, "k has 3 heads", lambda x: {"k": x[:, :, :3], "v": x[:, :, :3]}),
    (ValueError, "k has a batch of 1", lambda x: {"k": x[:1], "v": x[:1]}),
    (ValueError, "v has a head dimension of 0", lambda x: {"v": x[..., :0]}),
    (ValueError, "v has a head dimension of 528", lambda x: {"v": x.repeat(1, 1, 1, 33)}),
    (ValueError, "k has shape", lambda x: {"k": x[:, :1].expand(-1, 10**9 + 1, -1, -1)}),
    (ValueError, "scale is", {"scale": torch.nan}),
    (ValueError, "scale is", {"scale": 1e39}),
    (TypeError, "scale is '1'", {"scale": "1"}),
    (TypeError, "scale is tensor", {"scale": torch.tensor(1.0)}),
    (TypeError, "window is 5", {"window": 5}),
    (TypeError, r"window is \(1, 2, 3\)", {"window": (1, 2, 3)}),
    (TypeError, r"window\[1\] is 2.5", {"window": (1, 2.5)}),
    (ValueError, r"window\[0\] is -1; .* None for no bound", {"window": (-1, -1)}),
    (ValueError, r"window\[1\] is -2", {"window": (None, -2)}),
    (TypeError, r"attention\(\) got an unexpected keyword argument 'casual'", {"casual": None}),
    (ValueError, "chunk is 0", {"chunk": 0}),
    (TypeError, "chunk is True", {"chunk": True}),
    (ValueError, "query_position is", {"query_position": 2**64}),
    (TypeError, "out_dtype is torch.float16", {"out_dtype": torch.float16}),
    (ValueError, "q_lengths has 3 entries; it must have 2", {"q_lengths": [1, 1, 1]}),
    (TypeError, "k_lengths is 3", {"k_lengths": 3}),
    (TypeError, "k_lengths", lambda x: {"k_lengths": x[:, 0, 0, 0]}),
    (TypeError, "k_lengths", lambda x: {"k_lengths": x[:, 0, 0, 0].bool()}),
    (ValueError, "k_lengths has shape", lambda x: {"k_lengths": x[:, :, 0, 0].int()}),
]

PACKED = [
    (ValueError, r"q has shape .*\[tokens, heads, dim\]", lambda x: {"q": x[None]}),
    (TypeError, "q_offsets is None", {"q_offsets": None}),
    (ValueError, r"q_offsets has shape .*\[sequences \+ 1\]", {"q_offsets": []}),
    (TypeError, r"q_offsets\[1\] is 5.0", {"q_offsets": [0, 5.0]}),
    (ValueError, "k_offsets has 2 entries; it must have 3", {"k_offsets": [0, 5]}),
    (ValueError, "q_lengths has 1 entries; it must have 2", {"q_lengths": [1]}),
    (ValueError, r"k has shape \[5, 4, 8\]; it must be \[5, 4, 16\]", lambda x: {"k": x[..., :8]}),
    (ValueError, r"v has shape \[3, 4, 16\]; it must be \[5, 4, 16\]", lambda x: {"v": x[:3]}),
]


@pytest.mark.parametrize(
    ("packed", "error", "message", "changes"),
    [(False, *row) for row in DENSE] + [(True, *row) for row in PACKED],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments(device, packed, error, message, changes):
    x = torch.ones(2, 5, 4, 16, dtype=torch.bfloat16, device=device)
    function, x = (cattn.packed_attention, x[0]) if packed else (cattn.attention, x)
    arguments = {"q": x, "k": x, "v": x} | ({"q_offsets": [0, 2, 5]} if packed else {})
    with pytest.raises(error, match=message):
        function(**arguments | (changes(x) if callable(changes) else changes))
    assert torch.equal(function(**arguments), x)


BACKWARD = [
    (TypeError, "lse is a NoneType", lambda x: {"lse": None}),
    (TypeError, "dq is a list", lambda x: {"dq": []}),
    (TypeError, "k_offsets is given", lambda x: {"k_offsets": [0, 5]}),
    (ValueError, "dout has shape", lambda x: {"dout": x[:, :3]}),
    (ValueError, "dout is fp32; it must be bf16", lambda x: {"dout": x.float()}),
    (ValueError, "out is fp16", lambda x: {"out": x.half()}),
    (ValueError, r"lse has shape .*\[batch, heads, queries\]", lambda x: {"lse": x.float()}),
    (
        ValueError,
        r"lse has shape \[2, 5, 4\]; it must be \[2, 4, 5\],",
        lambda x: {"lse": x[..., 0].float()},
    ),
    (ValueError, "dlse is bf16; it must be fp32", lambda x: {"dlse": x[..., 0].mT}),
    (ValueError, r"dlse has shape \[5, 4\]; it must", lambda x: {"dlse": x[0, ..., 0].float()}),
    (ValueError, "dk has shape", lambda x: {"dk": x[:1].clone()}),
    (ValueError, "dv is fp32", lambda x: {"dv": x.float()}),
    (ValueError, "dq overlaps q", lambda x: {"dq": x}),
    (ValueError, "dq has strides that overlap", lambda x: {"dq": x[:1].clone().expand_as(x)}),
    (ValueError, "dk has shape", lambda x: {"dk": x[:1], "q": torch._neg_view(x)}),
]


@pytest.mark.parametrize(
    ("error", "message", "changes"), BACKWARD, ids=[message for _, message, _ in BACKWARD]
)
def test_wrong_arguments_of_the_backward(device, error, message, changes):
    x = torch.ones(2, 5, 4, 16, dtype=torch.bfloat16, device=device)
    out, lse = cattn.attention(x, x, x, return_lse=True)
    untouched = torch.full_like(x, 7)
    arguments = {"dout": x, "q": x, "k": x, "v": x, "out": out, "lse": lse, "dv": untouched}
    with pytest.raises(error, match=message):
        cattn.attention_backward(**arguments | changes(x))
    assert (untouched == 7).all()


@pytest.mark.parametrize("name", ["out", "lse", "dout", "dlse", "dq", "dk", "dv"])
def test_wrong_packed_shapes_are_given_as_the_caller_has_them(name):
    x = torch.ones(5, 4, 16)
    out, lse = cattn.packed_attention(x, x, x, [0, 5], return_lse=True)
    arguments = {"dout": x, "q": x, "k": x, "v": x, "out": out, "lse": lse, "dlse": lse}
    right = arguments.get(name, x)
    message = f"{name} has shape {list(right[1:].shape)}; it must be {list(right.shape)},"
    with pytest.raises(ValueError, match=re.escape(message)):
        cattn.attention_backward(**arguments | {name: right[1:].clone()}, q_offsets=[0, 5])


@pytest.mark.parametrize(("count", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_a_wrong_count_of_spare_multiprocessors(count, error):
    with pytest.raises(error):
        cattn.set_spare_multiprocessors(count)
    assert cattn.get_spare_multiprocessors() == 0


def test_a_flag_is_no_count_of_multiprocessors():
    with pytest.raises(TypeError, match="count is True"):
        cattn.set_spare_multiprocessors(True)


def test_the_count_of_spare_multiprocessors_reaches_the_library(device, spare):
    """Only the library's refusal shows that from outside."""
    case = Case(device, torch.bfloat16)
    tensors = case.tensors()
    cattn._native.set_spare_multiprocessors(-1)
    for call in (lambda: case.run(*tensors[:3]), lambda: case.backward(*tensors)):
        with pytest.raises(ValueError, match="spare_multiprocessors is -1"):
            call()


def lend_as_gpu_tensor(tensor):
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + 8).value = 2  # DLTensor.device.device_type = kDLCUDA
    return capsule


def test_a_gpu_tensor_without_gpu_support_gets_the_reason(change_library):
    if len(cattn.devices()) > 1:
        pytest.skip("needs a build without CUDA, or a machine without a GPU")
    change_library(
        exchange=None,
        to_dlpack=lend_as_gpu_tensor,
        allocators={0: direct.LIBRARY.allocators[-1]},
        current_stream=lambda device: 0,
    )
    x = torch.ones(1, 5, 1, 64, dtype=torch.bfloat16)
    reason = "driver|GPU" if cattn.kernels("cuda") else "no CUDA support.*pip install"
    with pytest.raises(RuntimeError, match=reason):
        cattn.attention(x, x, x)
    with pytest.raises(RuntimeError, match=reason):
        cattn.describe("cuda")


def test_the_version_is_the_headers():
    header = (pathlib.Path(__file__).parents[2] / "include/cattn.h").read_text()
    assert cattn.__version__ == ".".join(re.findall(r"#define CATTN_VERSION_\w+ (\d+)", header))


def test_describing_a_device(device):
    described = cattn.describe(torch.device(device))
    assert described in cattn.devices() and described.device.startswith(device)
    assert described.name and described.processors >= 1 and described.memory_bytes > 0
    assert len(set(cattn.kernels(device))) == len(cattn.kernels(device)) > 0
    if device == "cuda":
        assert described.processors == torch.cuda.get_device_properties(0).multi_processor_count


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cpu:7", 0])
def test_unknown_devices(name):
    with pytest.raises(ValueError, match="device is"):
        cattn.describe(name)


@pytest.mark.parametrize("causal", ["no", torch.ones(4, 4, dtype=torch.bool)])
def test_causal_must_be_a_flag(causal):
    q = torch.randn(1, 4, 2, 8)
    with pytest.raises(TypeError, match="causal is a"):
        cattn.attention(q, q, q, causal=causal)


@pytest.mark.parametrize("out_dtype", ["foo", torch.float32])
def test_numpy_needs_a_numpy_out_dtype(out_dtype):
    q = torch.randn(1, 4, 2, 8).numpy()
    with pytest.raises(TypeError, match="out_dtype"):
        cattn.attention(q, q, q, out_dtype=out_dtype)
