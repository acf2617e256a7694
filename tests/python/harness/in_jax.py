"""Torch's tensors as JAX's arrays and back, so that the same cases and the same oracle serve."""

import numpy as np
import pytest
import torch

jax = pytest.importorskip("jax")
jnp = jax.numpy

import cattn.jax  # noqa: E402, F401 (makes the records pytrees)
from harness.accuracy import bits  # noqa: E402


def to_jax(tree, device="cpu"):
    """Nothing is compiled for this."""
    if device != "cpu" and jax.default_backend() == "cpu":
        pytest.skip("this JAX has no plugin for CUDA")

    def convert(x):
        if not isinstance(x, torch.Tensor):
            return x
        dtype = jnp.dtype(str(x.dtype).removeprefix("torch."))
        return jax.device_put(bits(x.cpu()).numpy().view(dtype).copy(), jax.devices(device)[0])

    return jax.tree.map(convert, tree)


def to_torch(tree, device="cpu"):
    def convert(x):
        integers = torch.from_numpy(np.array(x).view(f"i{x.dtype.itemsize}"))
        return integers.view(getattr(torch, x.dtype.name)).to(device)

    return jax.tree.map(convert, tree)


def arrays_and_rest(arguments):
    """Those that jit can trace, and the static ones."""
    arrays = {
        name: x
        for name, x in arguments.items()
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    }
    return arrays, {name: x for name, x in arguments.items() if name not in arrays}


def normal(*shape, seed=0, dtype=np.float32):
    numbers = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return jax.device_put(numbers.astype(dtype))


def qkv(*batch, queries=20, keys=33, dtype=np.float32):
    sizes = [(queries, 4), (keys, 2), (keys, 2)]
    return [normal(*batch, *each, 16, seed=i, dtype=dtype) for i, each in enumerate(sizes)]


def expect_close(got, wanted, tolerance=1e-5):
    def compare(x, y):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = (np.asarray(each, np.float64) for each in (x, y))
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(compare, got, wanted)


def calls_in(function, *arguments):
    """The calls of the library that it makes, each a cattn.jax.primitive.Call."""

    def search(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "cattn":
                yield equation.params["call"]
            for inner in equation.params.values():
                if hasattr(inner, "eqns"):
                    yield from search(inner)

    return list(search(jax.make_jaxpr(function)(*arguments)))


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Unless a test puts its arrays elsewhere."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
