"""The race on FP8 inputs, and the table of their errors."""

from dataclasses import replace

import pytest
import torch

import cattn
from bench import fp8_error
from bench.cases import square
from bench.race import race

pytestmark = pytest.mark.usefixtures("one_round")

CASE = replace(square(2, 200, 2, 64, True), fp8="token")


def statuses(case=CASE):
    entries = race(case, ["quantizing", "plain"], "alternate", "cpu")
    return [(entry.status, len(entry.seconds)) for entry in entries.values()]


def test_fp8_is_timed_with_and_without_quantizing_beside_bf16():
    assert statuses() == statuses(replace(CASE, fp8="head")) == [("ok", 1)] * 3


def test_a_kernel_that_ignores_the_scales_of_keys_is_not_timed(monkeypatch):
    def careless(q, k, v, attention=cattn.attention, **options):
        if isinstance(k, cattn.Quantized):
            k = k._replace(scale=k.scale.mean().expand_as(k.scale))
        return attention(q, k, v, **options)

    monkeypatch.setattr(cattn, "attention", careless)
    assert statuses() == [("wrong", 0), ("wrong", 0), ("ok", 1)]


def test_the_errors_are_those_of_each_format(tmp_path, capsys):
    generator, threads = torch.Generator().manual_seed(0), torch.get_num_threads()
    torch.save({5: list(torch.randn(3, 1, 90, 2, 32, generator=generator))}, tmp_path / "layers")
    fp8_error.main(["--device", "cpu", "--keys", "130", "--activations", str(tmp_path / "layers")])
    torch.set_num_threads(threads)
    name, *cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    bf16, *fp8 = (float(cell.rstrip("%")) / 100 for cell in cells)
    assert name == "layer 5" and 0 < bf16 < 2**-8
    assert len(fp8) == 6 and all(2**-6 < error < 2**-4 for error in fp8)
