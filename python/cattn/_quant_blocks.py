"""From a `QuantBlocks` to the fields of a problem."""

from cattn._fields import Problem
from cattn._records import QuantBlocks

BLOCK_ELEMENTS = 32
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}


def open_quant_blocks(problem: Problem) -> None:
    """Replaces each `QuantBlocks` with its bytes and the field of its format."""
    for side in "kv":
        cache = problem.get(f"{side}_cache")
        if type(cache) is QuantBlocks:
            if not isinstance(cache.format, str) or cache.format not in BLOCK_BYTES:
                raise ValueError(
                    f"{side}_cache.format is {cache.format!r}; it must be 'q8_0' or 'q4_0'"
                )
            problem[f"{side}_cache"], problem[f"{side}_format"] = cache.data, cache.format
    if "k_format" in problem and type(columns := problem.get("v_cache")) is int:  # latent, in JAX
        if columns % BLOCK_ELEMENTS:
            raise ValueError(f"v_cache is {columns}; it must be a multiple of {BLOCK_ELEMENTS}")
        problem["v_format"] = problem["k_format"]
        problem["v_cache"] = columns // BLOCK_ELEMENTS * BLOCK_BYTES[problem["k_format"]]


def count_value_columns(problem: Problem) -> int:
    values = problem["v_cache" if "v_cache" in problem else "v"]
    width: int = values if isinstance(values, int) else values.shape[-1]
    if "v_format" in problem:
        return width // BLOCK_BYTES[problem["v_format"]] * BLOCK_ELEMENTS
    return width
