"""Starts vLLM in this process, with cattn's plug-in as installing it would register it."""

import contextlib
import gc
import importlib.util
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import loopback
import tomllib
import without_binaries

os.environ |= loopback.ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}

os.environ["TRITON_F32_DEFAULT"] = "ieee"  # or vLLM's invariant products would round to TF32

_package = Path(importlib.util.find_spec("vllm").origin).parent
ON_GPU = any(_package.glob("_C*.so"))
_here = Path(__file__).parent
_settings = tomllib.loads((_here.parents[1] / "pyproject.toml").read_text())
_entry_points = _settings["project"]["entry-points"]
_entry_points["vllm.general_plugins"]["loopback"] = "loopback:meet_in_a_file"
if not ON_GPU:
    os.environ |= without_binaries.ENVIRONMENT
    _entry_points["vllm.platform_plugins"] = {"without_binaries": "without_binaries:activate"}

_site = tempfile.TemporaryDirectory()
(_record := Path(_site.name, "cattn_tests-0.dist-info")).mkdir()
(_record / "METADATA").write_text("Name: cattn_tests\nVersion: 0\n")
with (_record / "entry_points.txt").open("w") as _file:
    for _group, _entries in _entry_points.items():
        print(f"[{_group}]", *map(" = ".join, _entries.items()), sep="\n", file=_file)
sys.path.append(_site.name)
os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path, str(_here)])  # for a server's processes
os.environ["VLLM_CACHE_ROOT"] = _site.name

import torch  # noqa: E402
import vllm  # noqa: E402
from vllm.distributed import cleanup_dist_env_and_memory  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.v1.attention.backends import utils as layouts  # noqa: E402
from vllm.v1.attention.backends.mla.prefill import registry as prefills  # noqa: E402

import cattn  # noqa: E402

# vLLM would start another Python to inspect each kind of model, which takes longer than a test.
registry._run_in_subprocess = lambda function: function()

DEVICE = "cuda" if ON_GPU else "cpu"


@prefills.register_mla_prefill_backend(prefills.MLAPrefillBackendEnum.FLASH_ATTN)
class UnusedPrefill(types.SimpleNamespace):
    """vLLM builds one of its own for each latent layer, which cattn never calls. It has none for
    fp32, and 0.26 none for a CPU."""

    @staticmethod
    def validate_configuration(*_):
        return []


class Call(NamedTuple):
    name: str
    options: dict
    queries: list  # of each sequence; empty while a graph is captured
    cache_strides: tuple
    is_captured: bool


@contextlib.contextmanager
def recording():
    """Gives the list of cattn's calls, which grows."""
    calls = []

    def recorder(name, function):
        def record(*arguments, **options):
            is_captured = ON_GPU and torch.cuda.is_current_stream_capturing()
            offsets = arguments[3] if name == "packed_attention" else options.get("q_offsets")
            queries = [] if is_captured or offsets is None else offsets.diff().tolist()
            given = {key: value for key, value in options.items() if value is not None}
            strides = arguments[1].stride() if name == "cache_attention" else ()
            calls.append(Call(name, given, queries, strides, is_captured))
            return function(*arguments, **options)

        return record

    names = ("append", "cache_attention", "merge", "packed_attention")
    with mock.patch.multiple(cattn, **{x: recorder(x, getattr(cattn, x)) for x in names}):
        yield calls


def forget_settings():
    """vLLM reads its variables once, since it expects to be the process's only engine."""
    vllm.envs.disable_envs_cache()
    type(vllm.platforms.current_platform)._global_graph_pool = None  # it died with its graphs
    if hasattr(layouts, "get_kv_cache_layout"):  # 0.26
        layouts.set_kv_cache_layout(None)  # selecting its own back end sets this


@contextlib.contextmanager
def started(model, variables=(), graphs=ON_GPU, **options):
    """Gives the engine, and cattn's calls since it started. `graphs` are full CUDA graphs, for
    the steps of up to 16 tokens."""
    defaults = {
        "attention_backend": "CUSTOM",
        "attention_config": {"mla_prefill_backend": "FLASH_ATTN"},
        "block_size": 16,
        "disable_log_stats": False,
        "dtype": "float32",
        "enforce_eager": not graphs,
        "gpu_memory_utilization": 0.1,
        "kv_cache_memory_bytes": 2**26,
        "max_model_len": 512,
        "max_num_seqs": 16,
    }
    if graphs:
        full = {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 8, 16]}
        defaults["compilation_config"] = full
    elif not ON_GPU:
        defaults["compilation_config"] = {"custom_ops": ["none"]}
    llm = None
    try:
        with recording() as calls, mock.patch.dict(os.environ, variables):
            forget_settings()
            llm = vllm.LLM(str(model), **defaults | options)
            assert any(call.is_captured for call in calls) == graphs
            calls.clear()
            yield llm, calls
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
        cleanup_dist_env_and_memory()


def invariant_products():
    """vLLM's own take minutes in Triton's interpreter. These take a row at a time instead."""
    if ON_GPU:
        return contextlib.nullcontext()
    linear, bmm = torch.nn.functional.linear, torch.bmm

    def linear_by_rows(x, *weights):
        return torch.cat([linear(row.clone(), *weights) for row in x.split(1)])

    def bmm_by_rows(x, weights, *, out):
        return out.copy_(torch.cat([bmm(row.contiguous(), weights) for row in x.split(1, 1)], 1))

    home = (
        "layers"
        if (_package / "model_executor/layers/batch_invariant.py").exists()
        else "determinism"
    )
    stack = contextlib.ExitStack()
    stack.enter_context(
        mock.patch(f"vllm.model_executor.{home}.batch_invariant.init_batch_invariance")
    )
    stack.enter_context(mock.patch("torch.nn.functional.linear", linear_by_rows))
    stack.enter_context(mock.patch("torch.bmm", bmm_by_rows))
    return stack
