"""From the forms that an argument may have to the arrays and the constants of a compiled call."""

from collections.abc import Hashable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from cattn._errors import NUMBERS, label, spell, type_name
from cattn._fields import (
    ADDENDS,
    INDICES,
    KINDS,
    SCALARS,
    SCALES,
    Problem,
    count_sequences,
    leader_of,
)
from cattn.arrays import check_length, check_scale
from cattn.arrays import numpy as numpy_layer
from cattn.jax.primitive import Arrays

# With each value's type, or a compiler's cache would take True for 1.
Constants = tuple[tuple[str, object, type], ...]

_INT32 = np.iinfo(np.int32)
_NUMBERS = frozenset(map(jnp.dtype, NUMBERS))


def expect_array(name: str, value: object, like: str) -> Any:
    """As everywhere in JAX, a NumPy array will do."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray):
        return numpy_layer.expect_array(name, value, like)
    raise TypeError(f"{name} is a {type_name(value)}; it must be a jax.Array, like {like}")


def _indices(name: str, value: object, problem: Problem) -> Any:
    """A value that int32 cannot hold stays out of range."""
    known = label(name, problem)
    if not isinstance(value, jax.Array):
        listed = numpy_layer.lend(name, value, problem, False)
        return listed.clip(_INT32.min, _INT32.max).astype(np.int32)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{known} has dtype {value.dtype}; it must be int32 or int64")
    if value.dtype in (np.int32, np.int64):
        return value
    return (value.clip(None, _INT32.max) if value.itemsize >= 4 else value).astype(np.int32)


@jax.jit
def _halves_of_seed(seed: jax.Array) -> jax.Array:
    """The seed and the offset as four words, each with its low half first."""
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and seed.ndim == 0:
        seed = jax.random.key_data(seed)
        if seed.shape != (2,):
            return jnp.resize(seed, (4,))
    if not jnp.issubdtype(seed.dtype, jnp.integer) or seed.shape not in ((), (2,)):
        raise TypeError(
            f"seed has shape {spell(seed.shape)} and is {seed.dtype}; it must be one key of "
            "jax.random, an integer, or integers of shape [2]"
        )
    pair = seed if seed.ndim else jnp.stack([seed, jnp.zeros_like(seed)])
    return jnp.stack([pair, pair >> 16 >> 16], 1).astype(np.uint32).ravel()


def _to_float32(x: jax.Array) -> jax.Array:
    """A finite number stays finite, since only -inf hides a key."""
    if x.itemsize > 4:
        largest = float(np.finfo(np.float32).max)
        x = jnp.where(jnp.isinf(x), x, x.clip(-largest, largest))
    return x.astype(np.float32)


def _array(name: str, value: object, problem: Problem) -> Any:
    if name in INDICES:
        return _indices(name, value, problem)
    if name in SCALES and not isinstance(value, (jax.Array, np.ndarray)):
        check_scale(label(name, problem), value.item() if isinstance(value, np.generic) else value)
        return np.array(value, np.float32)
    x = expect_array(label(name, problem), value, leader_of(problem))
    if name == "seed_array":
        is_wide = isinstance(x, np.ndarray) and x.dtype == np.int64 and x.shape == (2,)
        return x.copy().view(np.uint32) if is_wide else _halves_of_seed(x)
    if name in ADDENDS and x.dtype not in _NUMBERS and jnp.issubdtype(x.dtype, jnp.floating):
        return (
            numpy_layer.lend(name, x, problem, False) if type(x) is np.ndarray else _to_float32(x)
        )
    return x


def dtype_name(name: str, value: Any) -> str:
    try:
        return str(jnp.dtype(value).name)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be a dtype of JAX") from None


def refuse_function(name: str) -> NoReturn:
    raise NotImplementedError(
        f"q is a jax.Array; {name} needs NumPy's arrays or PyTorch's tensors, so use mask or bias"
    )


def _constant(name: str, value: object, problem: Problem) -> object:
    if KINDS[name] == "function":  # from a summary
        refuse_function(name)
    if KINDS[name] == "dtype":
        return dtype_name(name, value)
    if isinstance(value, jax.Array) or not isinstance(value, Hashable):
        raise TypeError(
            f"{label(name, problem)} is a {type_name(value)}; it must be a Python number or flag, "
            "which under jit is static"
        )
    return value


def _check_columns(columns: int, k_cache: object) -> None:
    width = (0, *getattr(k_cache, "shape", ()))[-1]
    if not 1 <= columns <= width:
        raise ValueError(f"v_cache is {columns}; as a number of columns it must be 1 to {width}")


def split(problem: Problem) -> tuple[Constants, Arrays]:
    """Indices that were given on the host are NumPy's arrays."""
    constants, arrays = [], {}
    for name, value in problem.items():
        if name in SCALARS:
            constants.append((name, _constant(name, value, problem), type(value)))
        elif name == "v_cache" and type(value) is int:
            _check_columns(value, problem["k_cache"])
            constants.append((name, value, int))
        else:
            arrays[name] = _array(name, value, problem)
    if "k_length" in problem:
        check_length(problem["k_length"])
        arrays["k_lengths"] = np.full(count_sequences(arrays), problem["k_length"], np.int32)
        constants = [each for each in constants if each[0] != "k_length"]
    elif "k_cache" in arrays and "k_lengths" in arrays and arrays["k_lengths"].ndim == 0:
        arrays["k_lengths"] = jnp.broadcast_to(arrays["k_lengths"], (count_sequences(arrays),))
    return tuple(constants), arrays
