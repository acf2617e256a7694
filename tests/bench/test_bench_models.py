"""python -m bench.models, on a tiny model."""

import json
from dataclasses import replace

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

from bench.models import __main__ as command  # noqa: E402
from bench.models import cases, race, report, startup  # noqa: E402

TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
SMALL_CASES = [replace(x, batch=3, tokens=32, rounds=1, steps=2) for x in cases.CASES["cuda"]]


def tiny_model(dtype):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **cases.GPU_MODEL | TINY)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.setitem(cases.CASES, "cpu", SMALL_CASES)
    monkeypatch.setitem(startup.STARTS, "cpu", {"import": (startup.IMPORT, 1, 0.1)})
    monkeypatch.setattr(command, "load_model", lambda _: tiny_model(torch.bfloat16))
    threads = torch.get_num_threads()
    yield lambda *more: command.main(["--device", "cpu", "--out", str(tmp_path), *more])
    torch.set_num_threads(threads)


def test_every_case_is_checked_and_timed(run, tmp_path):
    assert run() == 0
    saved = json.loads((tmp_path / "cpu-models.json").read_text())
    assert len(saved["outcomes"]) == 6 and saved["starts"][0]["seconds"][0] > 0
    for outcome in saved["outcomes"]:
        for name in race.CONTENDERS:
            assert 0 < max(outcome["errors"][name]) < 0.1 and outcome["seconds"][name][0] > 0
    assert "decode/padded" in (tmp_path / "cpu-models.md").read_text()


@pytest.mark.parametrize("work", ["prefill", "decode"])
def test_attention_that_ignores_the_padding_fails(run, monkeypatch, work, capsys):
    masks = transformers.AttentionMaskInterface._global_mapping
    make = masks["cattn"]
    monkeypatch.setitem(masks, "cattn", lambda **named: make(**named | {"attention_mask": None}))
    assert run("--case", f"{work}/padded") == 1
    assert "the check fails" in capsys.readouterr().out


def test_attention_that_sees_the_future_fails_in_fp32(monkeypatch):
    from cattn._transformers_mask import CompactMask

    masks = transformers.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, "cattn", lambda **_: CompactMask((3, 1, 32, 32), {}))
    assert "the check fails" in race.race(tiny_model(torch.float32), SMALL_CASES[0]).failure


def test_the_padded_training_step_has_its_lengths_and_its_target():
    case = cases.CASES["cuda"][1]
    assert case.lengths().tolist() == [2048, 4096, 6144, 8192]
    errors = {"cattn": [0], "sdpa": [0]}
    for theirs, verdict in ((1.29, "missed"), (1.31, "met")):
        outcome = race.Outcome(case, errors, {"cattn": [1], "sdpa": [theirs]})
        assert report.race_cells(outcome)[-1] == verdict


def test_a_name_that_matches_nothing_is_an_error(run, capsys):
    with pytest.raises(SystemExit):
        run("--case", "sampling")
    assert "matches none of import, training/even" in capsys.readouterr().err
