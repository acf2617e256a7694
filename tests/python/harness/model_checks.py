"""The rule for every model: what runs with sdpa runs with cattn, and matches eager attention."""

import functools
import inspect
import re
import traceback
import warnings
from unittest import mock

import pytest
import torch

import cattn
from harness import any_model
from harness.accuracy import relative_l2
from harness.calls import watch_forward_passes
from harness.models import transformers

TOLERANCE = 3e-4  # fp32 through a whole model; a wrong key gives a hundred times more
_DOCUMENTS = (5, 1, 7)
# Eager attention adds a boolean mask to its scores, where a model gives its text tower one.
_SDPA_FOR_THE_TEXT = {"": "eager", "text_config": "sdpa"}
_MASKS = {"input_ids": "attention_mask", "decoder_input_ids": "decoder_attention_mask"}


def describe(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{place.filename.rpartition('/')[2]}:{place.lineno}"
    return f"{type(error).__name__} at {where}: {' '.join(str(error).split())[:300]}"


def _floats(x):
    if isinstance(x, (dict, list, tuple)):
        return [y for part in (x.values() if isinstance(x, dict) else x) for y in _floats(part)]
    return [x] if isinstance(x, torch.Tensor) and x.is_floating_point() and x.ndim else []


def _output(model, inputs):
    """The first, at the real tokens. Padding may get other results, as it does from sdpa."""
    torch.manual_seed(2)
    out = _floats(model(**inputs))[0]
    real = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    if real is not None and real.shape == out.shape[:2]:
        out = out[real.bool()]
    elif real is not None and out.ndim > 2:  # of another length, whose one half is surely real
        out = out.chunk(2, 1)[0 if real[-1, 0] else -1]
    return out.nan_to_num(torch.nan, 0, 0)


def _training(model, inputs):
    out, weights = _output(model, inputs), [x for x in model.parameters() if x.requires_grad]
    if not out.requires_grad:
        return [out]
    loss = (out.flatten() * torch.arange(out.numel()).cos()).sum()
    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
    return [out.detach(), torch.cat([x.flatten() for x in gradients if x is not None])]


@torch.no_grad()
def _inference(model, inputs):
    return [_output(model, inputs)]


def _generation(model, inputs, cache):
    inputs = {name: x for name, x in inputs.items() if not name.startswith("decoder_")}
    options = {"do_sample": False, "disable_compile": True, "eos_token_id": None, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    result = model.generate(**inputs, max_new_tokens=3, cache_implementation=cache, **options)
    return [torch.stack(result.logits).nan_to_num(torch.nan, 0, 0)]


def _padded(inputs, side, names):
    masks = {}
    for name, x in inputs.items():
        mask = _MASKS.get(name, "attention_mask" if name.startswith("input") else None)
        if mask in names and mask not in masks:
            masks[mask] = torch.ones(x.shape[:2], dtype=torch.long)
            masks[mask][-1, : x.shape[1] // 3] = 0
    return inputs | {name: x if side == "left" else x.flip(1) for name, x in masks.items()}


def _packed(inputs, with_offsets):
    positions = torch.cat([torch.arange(n) for n in _DOCUMENTS])[None]
    packed = {"input_ids": inputs["input_ids"][:1, : sum(_DOCUMENTS)], "position_ids": positions}
    packed["input_ids"] = packed["input_ids"].clamp(max=99)  # without an image's placeholders
    if with_offsets:
        offsets = torch.tensor([0, *_DOCUMENTS]).cumsum(0).int()
        packed |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        packed |= {"max_length_q": max(_DOCUMENTS), "max_length_k": max(_DOCUMENTS)}
    return packed | {"use_cache": False}


def _with_documents_in_the_mask(check, model):
    """Many models do not show their positions to eager attention's mask, and none their offsets."""
    numbers = torch.arange(len(_DOCUMENTS)).repeat_interleave(torch.tensor(_DOCUMENTS))
    apart, make = numbers[:, None] == numbers, transformers.masking_utils.sdpa_mask

    def make_mask(**named):
        mask = make(**named | {"allow_is_bidirectional_skip": False})
        return mask & apart if mask.shape[2:] == apart.shape else mask

    with mock.patch.object(transformers.masking_utils, "sdpa_mask", make_mask):
        return check(model)


def _with_each_document_alone(check, model):
    ids = check.keywords["inputs"]["input_ids"]
    alone = [
        {"input_ids": x, "position_ids": torch.arange(x.shape[1])[None], "use_cache": False}
        for x in ids.split(_DOCUMENTS, 1)
    ]
    return [torch.cat([_inference(model, inputs)[0] for inputs in alone], 1)]


def _checks(model, inputs):
    """By name, functions of a model that give the tensors to compare."""
    names, bind = inspect.signature(model.forward).parameters, functools.partial
    left, right = (_padded(inputs, side, names) for side in ("left", "right"))
    is_padded = len(left) > len(inputs)
    checks = {"plain": bind(_inference if is_padded else _training, inputs=inputs)}
    if is_padded:
        checks["right padding"] = bind(_training, inputs=right)
        checks["left padding"] = bind(_inference, inputs=left)
    if "input_ids" in inputs and "position_ids" in names and "decoder_input_ids" not in inputs:
        checks["packed"] = bind(_inference, inputs=_packed(inputs, False))
        checks["packed by offsets"] = bind(_inference, inputs=_packed(inputs, True))
    if model.can_generate():
        checks["dynamic cache"] = bind(_generation, inputs=left, cache=None)
        checks["static cache"] = bind(_generation, inputs=left, cache="static")
    return checks


def _attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _distance(results, wanted):
    if isinstance(results, Exception) or isinstance(wanted, Exception):
        return torch.inf
    if [x.shape for x in results] != [x.shape for x in wanted]:
        return torch.inf
    pairs = zip(results, wanted, strict=True)
    errors = torch.tensor(
        [float(relative_l2(x, y.double())) for x, y in pairs if x.any() or y.any()]
    )
    return float(errors.nan_to_num(torch.inf).max()) if len(errors) else 0.0


def _working_setup(model_type):
    """The first guess that eager attention can run."""
    errors = []
    for make_config in any_model.configurations(model_type):
        for kind in any_model.classes_of(model_type):
            try:
                config = make_config()
                if not any_model.is_small(kind, config):
                    raise MemoryError("it stays too large")
                model = any_model.build(kind, config, "eager")
            except Exception as error:
                errors.append(error)
                continue
            for make_inputs in any_model.inputs_for(model):
                try:
                    inputs = make_inputs()
                    if _inference(model, inputs)[0].isfinite().all():
                        return config, model.train().eval(), inputs  # which empties its caches
                except Exception as error:
                    errors.append(error)
    raise errors[0] if errors else LookupError("no class, or no input, is known for it")


class _Trial:
    def __init__(self, config, eager):
        self.config, self.models = config, {"eager": eager}

    def run(self, check, attention):
        if attention not in self.models:
            kind = type(self.models["eager"])
            chosen = _SDPA_FOR_THE_TEXT if attention == "sdpa for the text" else attention
            self.models[attention] = _attempt(any_model.build, kind, self.config, chosen)
        model = self.models[attention]
        return model if isinstance(model, Exception) else _attempt(check, model)

    def advice_works(self, check, error, wanted):
        if "position_ids alone" in str(error):
            check = functools.partial(_inference, inputs=_packed(check.keywords["inputs"], False))
            return self.verdict("packed", check) == "same"
        named = re.search(r'"(eager|sdpa)"', str(error))
        if not isinstance(error, NotImplementedError) or named is None:
            return False
        with cattn.route_sdpa() if "route_sdpa" in str(error) else warnings.catch_warnings():
            return _distance(self.run(check, named[1]), wanted) < TOLERANCE

    def verdict(self, name, check):
        wanted = self.run(check, "eager")
        if _distance(wanted, wanted) != 0:
            return "eager fails"
        ours = self.run(check, "cattn")
        if _distance(ours, wanted) < TOLERANCE:
            return "same"
        if name.startswith("packed"):
            for apart in (_with_documents_in_the_mask, _with_each_document_alone):
                if _distance(ours, self.run(functools.partial(apart, check), "eager")) < TOLERANCE:
                    return "same"
        sdpa = self.run(check, "sdpa")
        if not isinstance(ours, Exception):
            if isinstance(sdpa, Exception) and hasattr(self.config, "text_config"):
                sdpa = self.run(check, "sdpa for the text")
            if _distance(ours, sdpa) < TOLERANCE:
                return "as sdpa"
            fault = f"off by {_distance(ours, wanted):.1e}"
        elif name.startswith("packed") and "a row of its own" in str(ours):
            alone = self.run(functools.partial(_with_each_document_alone, check), "eager")
            if _distance(sdpa, alone) > TOLERANCE:  # it only runs by mixing the documents
                return "refused"
            fault = describe(ours)
        elif isinstance(sdpa, Exception) and self.advice_works(check, ours, wanted):
            return "refused"
        else:
            fault = describe(ours)
        return f"FAILED: {fault}; sdpa is off by {_distance(sdpa, wanted):.1e}"


def _loading(model_type):
    """A model that cannot be run here must at least load, or be refused with advice."""
    make_config = next(any_model.configurations(model_type))

    def load(attention):
        with torch.device("meta"):
            kind = any_model.classes_of(model_type)[0]
            return kind._from_config(make_config(), attn_implementation=attention)

    error = _attempt(load, "cattn")
    if not isinstance(error, Exception) or isinstance(_attempt(load, "eager"), Exception):
        return {}
    if isinstance(error, NotImplementedError) and isinstance(_attempt(load, "sdpa"), Exception):
        return {"verdicts": {"loading": "refused"}}
    return {"verdicts": {"loading": f"FAILED: {describe(error)}"}}


def examine(model_type):
    """The verdict of each check, how many calls reached cattn, and what it warned of."""
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        try:
            config, eager, inputs = _working_setup(model_type)
        except Exception as error:
            return _loading(model_type) | {"untested": describe(error)}
        calls, trial = watch_forward_passes(patch), _Trial(config, eager)
        checks = _checks(eager, inputs)
        verdicts = {name: trial.verdict(name, check) for name, check in checks.items()}
        if not calls and eager._supports_sdpa:
            with cattn.route_sdpa():
                trial.run(checks["plain"], "sdpa")
            if calls:
                verdicts["plain"] = "FAILED: it has sdpa, and nothing reached cattn"
    return {
        "class": type(eager).__name__,
        "inputs": list(inputs),
        "has_sdpa": eager._supports_sdpa,
        "calls": len(calls),
        "warnings": sorted({str(x.message) for x in caught if "cattn" in str(x.message)}),
        "verdicts": verdicts,
    }


def failures(report):
    verdicts = report.get("verdicts", {})
    return {name: verdict for name, verdict in verdicts.items() if verdict.startswith("FAILED")}
