"""The suites `models` and `startup`, on a tiny model."""

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

from bench.contenders import models  # noqa: E402
from bench.problem import Problem  # noqa: E402

TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


@pytest.mark.parametrize("work", ["training", "prefill", "decode"])
def test_a_model_is_timed_only_if_its_attention_is_right(statuses, monkeypatch, work):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **models.GPU_MODEL | TINY)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    monkeypatch.setattr(models, "load_model", lambda _: model)
    problem = Problem(3, 32, 32, 4, 2, 16, k_lengths=(8, 20, 32), causal=True, work=work)
    assert statuses(problem, "cattn", "pytorch", method="model") == ["ok", "ok"]

    functions = transformers.AttentionInterface._global_mapping
    right = functions["cattn"]
    monkeypatch.setitem(
        functions, "cattn", lambda m, q, k, *x, **y: right(m, q, k.flip(2), *x, **y)
    )
    assert statuses(problem, "cattn", "pytorch", method="model") == ["wrong", "ok"]


def test_an_import_is_timed_in_a_new_process(statuses):
    assert statuses(Problem(1, 1, 1, 1, 1, 1, work="import"), method="process") == ["ok"]
    assert statuses.entries["cattn"].seconds[0] > 0
