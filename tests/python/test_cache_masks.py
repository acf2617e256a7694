"""Masks, biases and block masks over a KV cache, by the accuracy rule."""

import pytest
import torch

from harness.accuracy import expect_same_bits, naming
from harness.caches import BATCHES, FP8, LATENT, Served, Step, check_step, left_padding
from harness.generated import for_generated_cases, masked_steps
from harness.modifiers import SINGLES, Pattern

OPTIONS = {name: SINGLES[name] for name in ("mask", "bias", "additive_mask", "block_mask")}
TOGETHER = {
    "mask": Pattern("tiles", "bqk", spare=9),
    "bias": Pattern("normal", "hqk", fp32=True),
    "block_mask": Pattern("random"),
    "block": (16, 48),
}
CACHES = {
    "contiguous": {"page": None},
    "pages of 3": {"page": 3},
    "pages of 64": {"page": 64, "heads": 8, "dim": 128},
    "freed pages": {"window": (70, 0)},
    "left padding": {"k_starts": left_padding(range(7)), "form": "left padded"},
    "fp8": {"cache_dtype": FP8, "scales": "head"},
    "fp8 by token": {"cache_dtype": FP8, "scales": 1},
    "trees": {"tree": 9},
    "every modifier": {"softcap": 5.0, "alibi": "sequence", "sinks": True},
    "latent": LATENT,
    "int64": {"index_dtype": torch.int64},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("batch", BATCHES)
def test_each_option(target, batch, option):
    check_step(Step(*target, **BATCHES[batch], **OPTIONS[option], poison=True))


@pytest.mark.parametrize("cache", CACHES)
def test_each_kind_of_cache(device, cache):
    """A mixed batch has sequences that are decoded, and others that are prefilled."""
    step = Step(device, torch.bfloat16, **BATCHES["mixed"], **TOGETHER, poison=True)
    check_step(step.but(**CACHES[cache]))


@pytest.mark.parametrize("kind", ["first_tiles_hidden", "last_tiles_hidden", "padding", "nothing"])
def test_splits_that_a_mask_hides_whole(one_target, kind):
    step = Step(*one_target, (1, 3), (9000, 9000), mask=Pattern(kind, "bqk"), causal=False)
    check_step(step)


def test_invariance_holds_under_masks(one_target):
    step = Step(*one_target, **BATCHES["mixed"], **TOGETHER, invariant=True)
    with naming(step):
        expect_same_bits(Served(step.but(page=None)).run(), check_step(step))


@pytest.mark.parametrize("seed", [0, 1])
def test_generated_steps(target, seed):
    for_generated_cases(check_step, *target, seed, 12, masked_steps)
