"""NumPy arrays give the bits that torch tensors give."""

import ml_dtypes
import numpy as np
import pytest
import torch

import cattn
from harness.cases import KINDS, SEQUENCES, Case

DTYPES = {torch.float32: np.float32, torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16}


def to_numpy(tensor):
    return tensor.float().numpy().astype(DTYPES[tensor.dtype])


def expect_same(arrays, tensors):
    for array, tensor in zip(arrays, tensors, strict=True):
        wanted = to_numpy(tensor)
        assert type(array) is np.ndarray and array.flags.c_contiguous and array.flags.writeable
        assert (array.dtype, array.shape) == (wanted.dtype, wanted.shape)
        assert array.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("index_type", [np.int32, np.int64, ">i4", np.uint16, None])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_numpy_in_gives_numpy_out(dtype, kind, index_type):
    case = Case("cpu", dtype, **KINDS[kind])
    inputs = case.inputs()
    sequences = {
        name: np.array(values, index_type).repeat(2)[::2] if index_type else values
        for name in SEQUENCES
        if (values := getattr(case, name)) is not None
    }
    expect_same(case.run(*map(to_numpy, inputs), **sequences), case.run(*inputs))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients(dtype, kind):
    case = Case("cpu", dtype, with_dlse=True, out_dtype=torch.float32, **KINDS[kind])
    tensors = case.tensors()
    arrays = list(map(to_numpy, tensors))
    sequences = {name: x.numpy() for name, x in case.sequences().items()}
    wanted = case.backward(*tensors)
    for dout in (arrays[5], unaligned(arrays[5].astype(np.float32))):
        expect_same(case.backward(*arrays[:5], dout, arrays[6], **sequences), wanted)


def test_gradients_into_one_packed_array():
    case = Case("cpu", torch.bfloat16, keys=150, kv_heads=4)
    *tensors, _ = case.tensors()
    dqkv = np.full((2, 150, 3, 4, 64), np.nan, ml_dtypes.bfloat16)
    views = [dqkv[:, :, i] for i in range(3)]
    results = case.backward(*map(to_numpy, tensors), None, into=views)
    assert all(result is view for result, view in zip(results, views, strict=True))
    expect_same([dqkv], [torch.stack(case.backward(*tensors, None), dim=2)])
    for form in (read_only, in_records, byte_swapped):
        with pytest.raises(ValueError, match="dk must be writable"):
            case.backward(*map(to_numpy, tensors), None, into=(None, form(views[1].copy()), None))


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def in_records(x):
    """Its strides are no multiple of its element's size."""
    records = np.zeros(x.shape, [("value", x.dtype), ("other", np.uint8)])
    records["value"] = x
    return records["value"]


def backwards(x):
    return np.flip(np.flip(x).copy())


def byte_swapped(x):
    return x.view(f"u{x.itemsize}").byteswap().view(x.dtype.newbyteorder())


def subclassed(x):
    return x.view(type("Subclass", (np.ndarray,), {}))


@pytest.mark.parametrize(
    "form",
    [read_only, unaligned, in_records, backwards, byte_swapped, subclassed, np.asfortranarray],
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("keys", [0, 50])
def test_any_array(dtype, form, keys):
    case = Case("cpu", dtype, queries=30, keys=keys)
    inputs = case.inputs()
    expect_same(case.run(*(form(to_numpy(x)) for x in inputs)), case.run(*inputs))


@pytest.mark.parametrize("out_dtype", [np.float32, "float32", np.dtype("f4")])
def test_fp32_output(out_dtype):
    case = Case("cpu", torch.bfloat16, out_dtype=torch.float32)
    inputs = case.inputs()
    expect_same(case.but(out_dtype=out_dtype).run(*map(to_numpy, inputs)), case.run(*inputs))


def test_numpy_scalars_as_options():
    q, k, v = map(to_numpy, Case("cpu", torch.float32).inputs())
    wanted = cattn.attention(q, k, v, causal=True, scale=0.5, window=(9, None), chunk=50)
    scalars = {"causal": np.True_, "scale": np.float32(0.5), "chunk": np.uint8(50)}
    assert (cattn.attention(q, k, v, window=[np.int64(9), None], **scalars) == wanted).all()


X = np.ones((1, 3, 2, 8), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": X.astype(np.float64)}, "k has dtype float64"),
        ({"v": X.astype(np.int32)}, "v has dtype int32"),
        ({"q": np.zeros(X.shape, "V2")}, "q has dtype"),
        ({"q": X.astype(ml_dtypes.float8_e5m2)}, "q has dtype float8_e5m2"),
        ({"v": np.ma.array(X)}, "v is a masked array"),
        ({"k": torch.ones(X.shape)}, "k is a torch.Tensor; it must be a NumPy array"),
        ({"k_lengths": torch.tensor([1])}, "k_lengths is a torch.Tensor"),
        ({"k_lengths": np.ones(1)}, r"k_lengths\[0\] is 1.0"),
        ({"out_dtype": np.float16}, "out_dtype is"),
    ],
)
def test_what_is_refused(changes, message):
    with pytest.raises(TypeError, match=message):
        cattn.attention(**{"q": X, "k": X, "v": X} | changes)


def test_an_output_too_large_for_memory():
    q = np.broadcast_to(X[:, :1], (2**17, 2**26, 2, 8))
    k = np.broadcast_to(X, (2**17, 3, 2, 8))
    with pytest.raises(MemoryError):
        cattn.attention(q, k, k)


@pytest.mark.parametrize("dtype", [np.float64, np.longdouble])
def test_the_lowest_finite_bias_hides_no_key(dtype):
    x = np.ones((1, 2, 1, 8), np.float32)
    assert (cattn.attention(x, x, x, bias=np.full((2, 2), np.finfo(dtype).min)) == 1).all()
