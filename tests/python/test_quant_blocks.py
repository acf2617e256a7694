"""Caches in q8_0 and q4_0. tests/c has every level's kernels, and the bytes of odd blocks."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import cattn
from cattn import QuantBlocks
from harness.accuracy import expect_same_bits
from harness.caches import BATCHES, LATENT, Served, Step
from harness.modifiers import Pattern
from oracle.quant_blocks import BLOCK_BYTES, dequantize, quantize


class InBlocks(Served):
    """A format of None leaves that cache in q's dtype. Rows that no query sees are NaN."""

    def __init__(self, step, formats):
        self.formats = formats
        super().__init__(step.but(poison=True))

    def draw_tokens(self):
        q, *tokens = super().draw_tokens()
        pairs = zip(tokens, self.formats, strict=True)
        return q, *(dequantize(quantize(x, format), format) if format else x for x, format in pairs)

    def fill_caches(self):
        for side, rows, format in zip("kv", (self.k, self.v), self.formats, strict=True):
            self.arguments[f"{side}_cache"] = (
                self.new_blocks(rows, format) if format else self.new_cache(rows)
            )
        if self.step.latent:
            data, format = self.arguments["k_cache"]
            columns = data[..., : self.step.value_dim // 32 * BLOCK_BYTES[format]]
            self.arguments["v_cache"] = QuantBlocks(columns, format)

    def new_blocks(self, rows, format):
        """With the heads first in memory, so that no stride is the usual one."""
        rows, (pages, size) = quantize(rows[self.seen], format), self.cache_shape
        data = rows.new_full((pages, rows.shape[1], size, rows.shape[2]), 255).transpose(1, 2)
        data[tuple(x[self.seen] for x in self.k_places)] = rows
        return QuantBlocks(data, format)


STEPS = {
    "decode": (torch.float32, ("q8_0", "q8_0"), BATCHES["decode"] | {"heads": 14, "dim": 128}),
    "drafts": (torch.bfloat16, ("q4_0", "q4_0"), BATCHES["drafts"] | {"tree": 8, "page": 1}),
    "prefill": (torch.float16, ("q8_0", "q4_0"), BATCHES["prefill"] | {"value_dim": 96}),
    "mixed": (torch.bfloat16, ("q8_0", None), BATCHES["mixed"] | {"window": (70, 0)}),
    "masked": (torch.float32, (None, "q4_0"), BATCHES["mixed"] | {"mask": Pattern("random")}),
    "latent": (torch.float32, ("q8_0", "q8_0"), BATCHES["decode"] | LATENT),
}


@pytest.mark.parametrize("name", STEPS)
def test_attention_is_that_of_the_numbers_that_the_blocks_stand_for(name):
    dtype, formats, fields = STEPS[name]
    InBlocks(Step("cpu", dtype, **fields), formats).check()


def new_step(dtype=torch.float32, device="cpu"):
    """Three new tokens for each of two sequences, in pages of 4."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(2, 3, heads, dim, generator=generator).to(device, dtype)
        for heads, dim in ((4, 64), (2, 64), (2, 96))
    )
    k_cache, v_cache = (
        QuantBlocks(torch.zeros(5, 4, 2, width, dtype=torch.uint8, device=device), format)
        for width, format in ((68, "q8_0"), (54, "q4_0"))
    )
    table = torch.tensor([[4, 1], [2, 0]], device=device)
    cache = {"k_cache": k_cache, "v_cache": v_cache, "k_lengths": 5, "page_table": table}
    return cache | {"q": q, "k": k, "v": v}


def results_of(attend, given):
    return attend(given), given["k_cache"].data, given["v_cache"].data


def attend(given):
    return cattn.cache_attention(**given)


def append(given):
    return cattn.append(**{name: x for name, x in given.items() if name != "q"})


def append_and_attend(given):
    append(given)
    return attend(given | {"k": None, "v": None})


def attend_into(given):
    append(given)
    return attend(given | {"k": None, "v": None, "out": torch.empty(2, 3, 4, 96)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_an_append_writes_its_tokens_blocks_and_no_others(dtype):
    given = new_step(dtype)
    out = attend(given)
    held = {}
    for side in "kv":
        data, format = given[f"{side}_cache"]
        expected = torch.zeros_like(data)
        expected[given["page_table"][:, [0, 0, 1]], [2, 3, 0]] = quantize(given[side], format)
        assert torch.equal(data, expected)
        held[side] = dequantize(data, format)[given["page_table"]].flatten(1, 2)[:, :5]
    wanted = cattn.attention(given["q"].float(), **held, causal=True)
    torch.testing.assert_close(out, wanted.to(dtype))


def test_numpy_gives_the_same_bits():
    given = tree_map_only(torch.Tensor, torch.Tensor.numpy, new_step())
    expect_same_bits(
        [torch.from_numpy(x) for x in results_of(attend, given)], results_of(attend, new_step())
    )


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("run", [attend, append_and_attend, attend_into])
def test_compiled_code_gives_the_same_bits(run):
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    expect_same_bits(results_of(compiled, new_step()), results_of(attend, new_step()))


def test_meta_tensors_give_the_values_width():
    assert attend(new_step(device="meta")).shape == (2, 3, 4, 96)


def test_under_autocast_the_tokens_take_its_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        results = results_of(attend, new_step())
    expect_same_bits(results, results_of(attend, new_step(torch.bfloat16)))


def with_data(change):
    return lambda cache: cache._replace(data=change(cache.data))


def shifted(data):
    return data.new_zeros(data.numel() + 1)[1:].view(data.shape)


WRONG = [
    (TypeError, r"has dtype .*uint8; .* uint8 in a cattn.QuantBlocks", lambda cache: cache.data),
    (TypeError, "has dtype .*float32; it must be uint8", with_data(torch.Tensor.float)),
    (TypeError, "is a list", with_data(lambda _: [0])),
    (ValueError, "format is 'q5_0'", lambda cache: cache._replace(format="q5_0")),
    (ValueError, "format is None", lambda cache: cache._replace(format=None)),
    (ValueError, "is q4_0; .* multiples of 18 bytes", lambda cache: cache._replace(format="q4_0")),
    (ValueError, "multiples of 34", with_data(lambda x: x.repeat(1, 1, 1, 2)[..., ::2])),
    (ValueError, "multiples of 34", with_data(lambda x: x.new_zeros(5, 4, 2, 70)[..., :68])),
    (ValueError, "has shape", with_data(lambda x: x[0])),
    (ValueError, r"has shape \[5, 4, 2, 32\]", with_data(lambda x: x[..., :34])),
    (ValueError, "aligned to one q8_0 block's", with_data(shifted)),
]


@pytest.mark.parametrize(("error", "message", "spoil"), WRONG)
def test_a_wrong_cache_is_named_and_nothing_is_written(error, message, spoil):
    given = new_step()
    given["k_cache"] = spoil(given["k_cache"])
    for form in (given, tree_map_only(torch.Tensor, np.asarray, given)):
        with pytest.raises(error, match=f"^k_cache.*{message}"):
            attend(form)
    assert not given["v_cache"].data.any()


def test_blocks_take_no_scales():
    with pytest.raises(ValueError, match="k_cache is q8_0"):
        attend(new_step() | {"k_scale": 2.0})


@pytest.mark.gpu
@pytest.mark.parametrize("run", [attend, append])
def test_a_gpu_refuses_them_by_name(run):
    with pytest.raises(NotImplementedError, match=r"^k_cache is q8_0; only a CPU"):
        run(new_step(torch.bfloat16, "cuda"))
