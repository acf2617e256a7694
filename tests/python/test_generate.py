"""The example that generates text gives the tokens of transformers' greedy decoding."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import gpt2

example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples/generate.py"))


def greedy(model, prompt, tokens):
    options = {"do_sample": False, "pad_token_id": model.config.eos_token_id}
    mask = prompt.new_ones(1, len(prompt))
    return model.generate(prompt[None], attention_mask=mask, max_new_tokens=tokens, **options)[0]


@pytest.mark.parametrize("tokens", [8, pytest.param(100, marks=pytest.mark.sweep)])
def test_the_tokens_are_those_of_transformers(tokens):
    """The last prompt is still being read in chunks while the others decode."""
    model, (text,) = gpt2.load_with("eager")
    prompts = [text[100:105], text[300:314], text[:40]]
    ours = example.generate(model, [x.tolist() for x in prompts], tokens, page_size=3, chunk=16)
    assert ours == [greedy(model, prompt, tokens).tolist() for prompt in prompts]
    assert [len(x) for x in ours] == [len(prompt) + tokens for prompt in prompts]


def test_the_command_prints_each_prompt_and_what_follows(capsys):
    gpt2.load()
    source, _ = gpt2.find_model()
    prompts = ["one, two, three,", "The United States of"]
    example.main([*prompts, "--model", str(source), "--device", "cpu", "--tokens", "1"])
    printed = capsys.readouterr().out.split("\n\n")
    assert printed == ["one, two, three, four", "The United States of America", ""]
