"""The stand-ins as pip installs them, and transformers on top."""

import os
import shutil
import sys
from importlib.metadata import distributions

import pytest
from packaging.specifiers import SpecifierSet

from harness.process import run_python
from harness.stand_ins import FOLDER, PROJECTS


@pytest.fixture(scope="module")
def site(execute, need, tmp_path_factory):
    need(any(distributions(name="pip")), "pip")
    folder = tmp_path_factory.mktemp("compat")
    source = shutil.copytree(FOLDER, folder / "source")  # setuptools builds beside the source
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    command = [sys.executable, "-m", "pip", "install", "--target", folder / "site", *offline]
    execute(*command, *(source / name for name in PROJECTS))
    return folder / "site"


@pytest.fixture
def on_path(site, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def test_the_distributions_are_whole_and_labelled(site):
    found = {x.name: x for x in distributions(path=[str(site)])}
    assert set(found) == {"cattn-compat", "flash-attn", "flash-attn-3"}
    for distribution in found.values():
        assert distribution.version.endswith("+cattn")
        assert "cattn's stand-in" in distribution.metadata["Summary"]
    for name in ("flash-attn", "flash-attn-3"):
        assert f"cattn-compat=={found['cattn-compat'].version}" in found[name].requires
    assert found["flash-attn"].version in SpecifierSet("==2.8.3")

    def modules(folder):
        files = (x.relative_to(folder) for x in folder.rglob("*") if x.suffix in (".py", ".typed"))
        return {x for x in files if x.parts[0] != "build"}

    assert modules(site) == {x for name in PROJECTS for x in modules(FOLDER / name)}


# All that transformers asks of a machine is that it has a GPU.
PRETEND_A_GPU = """
    from transformers.utils import import_utils
    import_utils.is_torch_cuda_available = lambda: True
"""


def test_transformers_detects_them(on_path, site, need):
    need(any(distributions(name="transformers")), "transformers")
    run_python(
        PRETEND_A_GPU,
        f"""
        assert import_utils.is_flash_attn_2_available() and import_utils.is_flash_attn_3_available()
        assert import_utils.is_flash_attn_greater_or_equal("2.8.3")
        import flash_attn, flash_attn_2_cuda, flash_attn_interface
        for module in (flash_attn, flash_attn_2_cuda, flash_attn_interface):
            assert module.__file__.startswith({str(site)!r})
        """,
    )


# Mistral has grouped heads and a window. The error of a model in bf16 is measured from the same in
# fp32, and may be twice that of eager attention.
MODELS = """
    import torch, cattn
    from transformers import AutoModelForCausalLM, MistralConfig

    calls = []
    for name in ("attention", "packed_attention"):
        def counted(*arguments, name=name, call=getattr(cattn, name), **options):
            calls.append(name)
            return call(*arguments, **options)
        setattr(cattn, name, counted)

    def build(implementation, dtype):
        config = MistralConfig(
            vocab_size=100, hidden_size=256, intermediate_size=128, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2, sliding_window=16, initializer_range=0.05,
        )
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=torch.bfloat16
        )
        assert model.config._attn_implementation == implementation
        return model.to(device) if dtype == torch.bfloat16 else model.to(device, dtype)

    tokens = torch.randint(100, (2, 40), generator=torch.Generator().manual_seed(1)).to(device)
    index = torch.arange(40, device=device)
    mask = torch.stack((index >= 0, index >= 29)).long()  # some padding stays in the last window

    def results(model):
        dense = model(tokens).logits
        padded = model(tokens, attention_mask=mask).logits[mask.bool()]
        packed = model(tokens[:1], position_ids=index[None] % 25, use_cache=False).logits
        loss = sum(x.float().square().mean() for x in (dense, padded, packed))
        gradient, = torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)
        with torch.no_grad():
            cache = model(tokens[:, :-1], attention_mask=mask[:, :-1]).past_key_values
            decoded = model(tokens[:, -1:], attention_mask=mask, past_key_values=cache).logits
        return [x.detach().float() for x in (dense, padded, packed, gradient, decoded)]

    exact, eager = (results(build("eager", dtype)) for dtype in (torch.float32, torch.bfloat16))
    assert not calls
    for implementation in ("flash_attention_2", "flash_attention_3"):
        ours = results(build(implementation, torch.bfloat16))
        assert calls == ["attention"] * 2 + ["packed_attention"] * 8, calls
        calls.clear()
        for which, (got, theirs, wanted) in enumerate(zip(ours, eager, exact)):
            errors = [(x - wanted).norm().item() for x in (got, theirs)]
            assert errors[0] <= 2 * errors[1], (implementation, which, errors)
"""


@pytest.mark.sweep
@pytest.mark.patience(300)
def test_transformers_runs_on_them(on_path, device, need):
    need(any(distributions(name="transformers")), "transformers")
    run_python(PRETEND_A_GPU if device == "cpu" else "", f"device = {device!r}", MODELS)
