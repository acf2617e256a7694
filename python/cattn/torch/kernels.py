"""What the operators do with a problem: on real tensors, and on those that have only shapes."""

import torch
from torch import Tensor

from cattn._ambiguity import refuse_masks_of_all_tokens
from cattn._errors import check_modifiers, spell
from cattn._fields import CAPTURED, FOR_TRAINING, GRADIENTS, LEARNED, Problem, leader_of, results_of
from cattn._quant_blocks import count_value_columns
from cattn.torch import direct
from cattn.torch.operator import Kernels, Results
from cattn.torch.tensors import tensors_of


def refuse_stray_meta(first: Tensor, *others: Tensor) -> None:
    """One meta tensor is enough to reach a fake kernel, which would leave results unwritten."""
    if not first.is_meta and any(x.is_meta for x in others):
        raise ValueError(f"an argument is on meta; all must be on {first.device}")


def _check_devices(problem: Problem) -> None:
    try:
        refuse_stray_meta(problem[leader_of(problem)], *tensors_of(problem).values())
    except ValueError:
        if "q" in problem:
            check_modifiers(problem)
        raise


def _forward(problem: Problem) -> Results:
    refuse_masks_of_all_tokens(problem)
    out, lse = direct.forward(problem | {"return_lse": True})
    return {"out": out, "lse": lse}


def _forward_shapes(problem: Problem) -> Results:
    """It checks only the axes. The extension checks the rest when the call runs."""
    packed = "q_offsets" in problem
    for name in "qkv":
        if name in problem and problem[name].dim() != 4 - packed:
            axes = "[tokens, heads, dim]" if packed else "[batch, tokens, heads, dim]"
            raise ValueError(f"{name} has shape {spell(problem[name].shape)}; it must be {axes}")
    _check_devices(problem)
    q = problem["q"]
    *batch, queries, heads, _ = q.shape
    dtype = problem.get("out_dtype", problem.get("dtype"))
    return {
        "out": q.new_empty((*batch, queries, heads, count_value_columns(problem)), dtype=dtype),
        "lse": q.new_empty((*batch, heads, queries), dtype=torch.float32),
    }


def _as_asked(problem: Problem) -> Results:
    """A forward pass whose fields ask for the LSE and for other results."""
    refuse_masks_of_all_tokens(problem)
    if "return_weights" in problem:
        problem["return_weights"] = tuple(problem["return_weights"])
    results = zip(results_of(problem), direct.forward(problem), strict=True)
    return {name: x for name, x in results if x is not None}


def _shape_of_key_totals(problem: Problem) -> tuple[int, ...]:
    *batch, keys, kv_heads, _ = problem["k_cache" if "k_cache" in problem else "k"].shape
    if "page_table" in problem:
        sequences, pages = problem["page_table"].shape
        return sequences, kv_heads, keys * pages
    return *(problem["cache_rows"].shape if "cache_rows" in problem else batch), kv_heads, keys


def _shapes_as_asked(problem: Problem) -> Results:
    results = _forward_shapes(problem)
    out, lse = results.values()
    for name in results_of(problem)[2:]:
        if name == "tout":
            results[name] = out.new_empty(out.shape)
        elif name == "key_totals":
            results[name] = lse.new_empty(_shape_of_key_totals(problem))
        elif name == "weights":
            rows = len(problem["return_weights"]), _shape_of_key_totals(problem)[-1]
            results[name] = lse.new_empty(*lse.shape[:-1], *rows)
        elif name != "out_remainder":
            results[name] = lse.new_empty(lse.shape)
        elif out.dtype is not torch.float32:
            results[name] = out.new_empty(out.shape, dtype=torch.uint8)
    return results


def _asking_for(fields: Problem) -> Kernels:
    return Kernels(lambda x: _as_asked(x | fields), lambda x: _shapes_as_asked(x | fields))


def _new_gradient(name: str, x: Tensor) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32) if name in CAPTURED else x.new_empty(x.shape)


def new_gradients(problem: Problem, names: list[str]) -> Results:
    """Uninitialised, for the fields of those names."""
    for name in names:
        if name not in problem:
            raise ValueError(f"with_d{name} is set; it needs {name}")
    return {f"d{name}": _new_gradient(name, problem[name]) for name in names}


def _asked_for(problem: Problem) -> list[str]:
    """Takes out the flags that ask for further gradients."""
    return [name for name in (*LEARNED, *CAPTURED) if problem.pop(f"with_d{name}", False)]


def _backward(problem: Problem) -> Results:
    refuse_masks_of_all_tokens(problem)
    further = new_gradients(problem, _asked_for(problem))
    return dict(zip(GRADIENTS, direct.backward(problem | further), strict=False)) | further


def _backward_shapes(problem: Problem) -> Results:
    _check_devices(problem)
    return new_gradients(problem, [*"qkv", *_asked_for(problem)])


def _append(problem: Problem) -> Results:
    direct.append(problem)
    return {}


def _append_shapes(problem: Problem) -> Results:
    _check_devices(problem)
    return {}


FORWARD = Kernels(_forward, _forward_shapes)
TRAINING_FORWARD = _asking_for(FOR_TRAINING)
STATISTICS_FORWARD = _asking_for({"return_lse": True})
JVP = _asking_for({"return_lse": True, "return_tangents": True})
BACKWARD = Kernels(_backward, _backward_shapes)
APPEND = Kernels(_append, _append_shapes)


def summary_shape(mask_or_bias: Tensor) -> Tensor:
    """The size is the library's to choose, in the release that runs the program."""
    return mask_or_bias.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)


MASK_MOD_SUMMARY = Kernels(
    lambda problem: {"mask_mod_summary": direct.summarize_mask_mod(problem)},
    lambda problem: {"mask_mod_summary": summary_shape(problem["q"])},
)
