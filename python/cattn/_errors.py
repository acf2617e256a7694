"""Words errors as the caller knows the arguments. The extension calls `refusal` and `failure`."""

from typing import Any

from cattn._fields import (
    ADDENDS,
    APPEND_NAMES,
    CAPTURED,
    KINDS,
    LEARNED,
    MASK_CAPTURED,
    Problem,
    count_sequences,
    shape,
)
from cattn._records import Shaped

NUMBERS = ("float32", "bfloat16", "float16")

_LABELS = {
    "window_left": "window[0]",
    "window_right": "window[1]",
    "cos": "rotary.cos",
    "sin": "rotary.sin",
    "column": "rotary.column",
    "rotary_column": "rotary.column",
    "seed_array": "seed",
    "mask_summary": "mask's summary",
    "bias_summary": "bias's summary",
    "found_k_scale": "k_cache.scale",
    "found_v_scale": "v_cache.scale",
    "k_format": "k_cache.format",
    "v_format": "v_cache.format",
    "k_length": "k_lengths",
    **{f"tangents->{name}": f"t{name}" for name in LEARNED},
    "mask_mod_summary": "mask_mod's summary",
    **{name: f"score_mod's tensor {i}" for i, name in enumerate(CAPTURED)},
    **{name: f"mask_mod's tensor {i}" for i, name in enumerate(MASK_CAPTURED)},
    **{f"d{name}": f"the gradient of score_mod's tensor {i}" for i, name in enumerate(CAPTURED)},
}
_BESIDE_A_CACHE = {"k": "k_cache", "v": "v_cache", "tokens->k": "k", "tokens->v": "v"}
_MODIFIERS = ADDENDS | {"mask", "block_mask"}


def type_name(value: object) -> str:
    """With its module, unless that is private. cattn's own types are known by the package's."""
    module, name = type(value).__module__, type(value).__qualname__
    if module.startswith("cattn."):
        return f"cattn.{name}"
    return name if module == "builtins" or "._" in f".{module}" else f"{module}.{name}"


def dtype_name(dtype: object) -> str:
    """The same for NumPy and PyTorch."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def spell(shape: Any) -> str:
    return f"[{', '.join(map(str, shape))}]"


def label(name: str, problem: Problem) -> str:
    """The caller's name for a field."""
    if "q" not in problem and name in APPEND_NAMES:
        return APPEND_NAMES[name]
    return _LABELS.get(name, name)


def check_like(name: str, derivative: Shaped, of: Shaped | None) -> None:
    """Of a gradient or a tangent, whose name is one letter and then that of its array."""
    if of is None:
        raise ValueError(f"{name} is given; it needs {name[1:]}")
    if derivative.shape != shape(of):
        raise ValueError(
            f"{name} must have the shape of {name[1:]}: {spell(shape(of))}, not "
            f"{spell(derivative.shape)}"
        )
    if derivative.dtype != of.dtype:
        raise ValueError(
            f"{name} must have the dtype of {name[1:]}: {of.dtype}, not {derivative.dtype}"
        )


class _Labels(dict[str, str]):
    """The caller's names for those in the library's templates."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(_BESIDE_A_CACHE if "k_cache" in problem else {})
        self.problem = problem
        if "k_cache" in problem and "q" not in problem and "rotated_q" not in problem:
            self["q"] = "k"
        if "cache_rows" in problem:
            self["page_table"] = "cache_rows"

    def __missing__(self, name: str) -> str:
        return label(name, self.problem)


def refusal(problem: Problem, kind: type[Exception], name: str, text: str) -> Exception:
    """For an argument that the extension cannot put in a descriptor."""
    return _fuller(problem, name) or kind(f"{label(name, problem)} {text}")


def failure(problem: Problem, kind: type[Exception], name: str | None, template: str) -> Exception:
    """For a descriptor that the library refuses. It counts axes that Python does not have."""
    labels = _Labels(problem)
    if name is not None and "has shape" in template:
        name = name.removesuffix("s") if name in ("outs", "lses") else name
        field_kind = KINDS.get(labels[name])
        if field_kind == "per_query":
            template = template.replace(", 1]", "]")
        if field_kind in ("tokens", "per_query") and _is_packed(problem):
            template = template.replace("[1, ", "[").replace("[batch, ", "[")
    if name == "page_table" and "cache_rows" in problem:
        template = template.replace(", 0]", "]").replace(" page", " row")
    template = template.replace("leave it unset", "use None")
    return _fuller(problem, name) or kind(template.format_map(labels))


def _is_packed(problem: Problem) -> bool:
    return any(name in problem and problem[name].ndim == 3 for name in ("q", "k", "out"))


def _fuller(problem: Problem, name: str | None) -> Exception | None:
    """A modifier that was refused gets all its faults in one message, with its own axes."""
    try:
        if name in _MODIFIERS:
            check_modifiers(problem)
    except (TypeError, ValueError) as error:
        return error
    return None


def broadcasts(shape: tuple[int, ...], target: tuple[int | str, ...]) -> bool:
    """A word in the target stands for a size that only the library can find."""
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        if size != 1 and size != wanted and not isinstance(wanted, str):
            return False
    return len(shape) <= len(target)


def check_modifier(name: str, x: Any, target: tuple[int | str, ...], axes: str, q: Any) -> None:
    """Of an array that must broadcast to `target`, whose axes have the names `axes`."""
    dtype, device, wanted = dtype_name(x.dtype), *(getattr(y, "device", "cpu") for y in (x, q))
    takes_bool, takes_float = name.endswith("mask"), name not in ("mask", "block_mask")
    is_typed = takes_bool if dtype == "bool" else takes_float and "float" in dtype
    fault = ""
    if not is_typed:
        fault = "be " + " or ".join(
            ["bool"] * takes_bool + ["float32 or another float"] * takes_float
        )
        if name == "mask" and "float" in dtype:
            fault += " (a mask that is added goes in bias=)"
        if name == "bias" and dtype == "bool":
            fault += " (a boolean mask goes in mask=)"
        fault += " and "
    if device != wanted:
        fault += f"be on {wanted} and "
    if fault or not broadcasts(x.shape, target):
        raise (ValueError if is_typed else TypeError)(
            f"{name} has shape {spell(x.shape)} and is {dtype} on {device}; "
            f"it must {fault}broadcast to {spell(target)}, which is [{axes}]"
        )


def check_modifiers(problem: Problem) -> None:
    """For where the library has refused one, or will never see it whole."""
    q, packed = problem["q"], "q_offsets" in problem
    if q.ndim != 4 - packed or ("k_cache" not in problem and problem["k"].ndim != q.ndim):
        return
    first, leading = "sequences" if packed else "batch", (count_sequences(problem), q.shape[-2])
    queries = "most queries" if packed else q.shape[1]
    keys = "most keys" if packed or "k_cache" in problem else problem["k"].shape[1]
    for name, x in problem.items():
        kind = KINDS[name] if name in _MODIFIERS else None
        if name == "block_mask":
            sizes = (max(problem["block_queries"], 1), max(problem["block_keys"], 1))
            blocks = [
                f"{count} / {size}" if isinstance(count, str) else -(-count // size)
                for count, size in zip((queries, keys), sizes, strict=True)
            ]
            axes = f"{first}, heads, blocks of queries, blocks of keys"
            check_modifier(name, x, (*leading, *blocks), axes, q)
        elif kind in ("mask", "bias"):
            check_modifier(name, x, (*leading, queries, keys), f"{first}, heads, queries, keys", q)
        elif kind == "slopes":
            check_modifier(name, x, leading, f"{first}, heads", q)
        elif kind == "per_head":
            if x.shape != leading[1:]:
                raise ValueError(
                    f"{name} has shape {spell(x.shape)}; it must be {spell(leading[1:])}, which is "
                    "[heads]"
                )
            check_modifier(name, x, leading[1:], "heads", q)
