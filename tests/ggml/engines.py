"""Unmodified llama.cpp and whisper.cpp with the back end. `make test-ggml` runs these.

Each test counts cattn's calls, since a program that failed to load it gives the right text too.
"""

import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from transformers import WhisperFeatureExtractor

LAYERS = 30  # of SmolLM2
TAKEN_TYPES = {"f32", "f16", "bf16", "q8_0", "q4_0"}
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "def fibonacci(n):",
    "The first five prime numbers are",
]


def download(model):
    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])


@pytest.fixture(scope="module")
def loading(backend_for):
    """The environment in which a program with this version of ggml loads the back end."""

    def loading(version):
        backend = backend_for(version, targets=["ggml-cattn"]) / "libggml-cattn.so"
        return {"GGML_BACKEND_PATH": str(backend), "CATTN_GGML_REPORT": "1"}

    return loading


# ---- llama.cpp ----------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def llama(source_of, compile_in):
    options = ["-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF"]  # no downloads, no more needs
    targets = ["test-backend-ops", "llama-completion", "llama-perplexity", "llama-server"]
    return compile_in("llama", source_of("1.0"), *options, targets=targets) / "bin"


@pytest.fixture(scope="module")
def smollm(source_of, store, execute):
    file = store / "smollm2.gguf"
    if not file.exists():
        script = source_of("1.0") / "convert_hf_to_gguf.py"
        model = download("HuggingFaceTB/SmolLM2-135M-Instruct")
        execute(sys.executable, script, model, "--outtype", "f16", "--outfile", file)
    return file


@pytest.fixture(scope="module")
def with_and_without(llama, smollm, loading, execute):
    """Runs a program with cattn, and with ggml's own flash attention."""

    def with_and_without(program, *options):
        command = [llama / program, "-m", smollm, *options]
        ours = execute(*command, "--device", "cattn", **loading("1.0"))
        return ours, execute(*command, "-fa", "on")

    return with_and_without


def test_backend_ops(llama, loading, calls_in):
    command = [llama / "test-backend-ops", "-b", "cattn", "-o", "FLASH_ATTN_EXT", "--output", "csv"]
    run = subprocess.run(command, env=os.environ | loading("1.0"), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    cases = list(csv.DictReader(run.stdout.splitlines()))
    taken = [case for case in cases if case["supported"] == "1"]
    assert not [case for case in taken if case["error_message"]]
    for case in cases:
        types = set(re.findall(r"type_\w+=(\w+)", case["op_params"]))
        assert case["supported"] == "1" or not types <= TAKEN_TYPES, case["op_params"]
    assert calls_in(run.stderr) >= len(taken) > 3000


@pytest.mark.parametrize("prompt", PROMPTS)
def test_greedy_text(with_and_without, calls_in, prompt):
    options = ["-p", prompt, "-n", 32, "--temp", 0, "--ignore-eos", "-no-cnv", "-c", 512]
    ours, theirs = with_and_without("llama-completion", *options)
    assert ours.stdout == theirs.stdout
    assert len(ours.stdout) > len(prompt) + 32
    assert calls_in(ours.stderr) >= 32 * LAYERS


@pytest.mark.parametrize("cache", ["f16", "bf16", "q8_0"])
def test_perplexity(with_and_without, calls_in, source_of, cache):
    text = source_of("1.0") / "docs/build.md"
    options = ["-f", text, "-c", 1024, "--chunks", 2, "-ctk", cache, "-ctv", cache]
    ours, theirs = with_and_without("llama-perplexity", *options)
    found, expected = (float(re.findall(r"PPL = (\S+)", run.stderr)[0]) for run in (ours, theirs))
    print(f"{cache}: {found} with cattn, {expected} without")
    assert found == pytest.approx(expected, rel=0.005)
    assert calls_in(ours.stderr) >= 4 * LAYERS


def serve(command, environment, log):
    """The server's answers to all the prompts at once."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt):
        body = {"prompt": prompt, "n_predict": 24, "temperature": 0, "ignore_eos": True}
        address = f"http://127.0.0.1:{port}/completion"
        with direct.open(address, json.dumps(body).encode(), timeout=300) as reply:
            return json.load(reply)["content"]

    command = [*command, "--host", "127.0.0.1", "--port", str(port), "-lv", "4"]
    with log.open("w") as file:
        server = subprocess.Popen(command, env=os.environ | environment, stderr=file)
    try:
        while "listening on" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.1)
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            return list(pool.map(complete, PROMPTS))
    finally:
        server.send_signal(signal.SIGINT)
        server.wait()


@pytest.mark.parametrize("cache", ["rows", "one mask", "streams"])
def test_server(llama, smollm, loading, calls_in, tmp_path, cache):
    unified = "--no-kv-unified" if cache == "streams" else "--kv-unified"
    command = [llama / "llama-server", "-m", smollm, "-c", "2048", "-np", "4", unified]
    without_rows = {"LLAMA_KV_ROWS_DISABLE": "1"} if cache == "one mask" else {}
    log = tmp_path / "log"
    expected = serve([*command, "-fa", "on"], {}, log)
    assert serve([*command, "--device", "cattn"], loading("1.0") | without_rows, log) == expected
    assert bool(re.search(r"rows\)? enabled", log.read_text(), re.I)) == (cache == "rows")

    # Requests that took turns would need 24 steps each.
    assert 24 * LAYERS <= calls_in(log.read_text()) < 24 * LAYERS * len(PROMPTS)


# ---- whisper.cpp --------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def whisper(source_of, compile_in, store, execute):
    """The command that transcribes whisper.cpp's own sample."""
    source, model = source_of("0.13"), store / "ggml-model.bin"
    if not model.exists():
        assets = store / "whisper/assets"
        assets.mkdir(parents=True, exist_ok=True)
        filters = WhisperFeatureExtractor().mel_filters.T.astype(np.float32)
        np.savez(assets / "mel_filters.npz", mel_80=filters)
        script = source / "models/convert-h5-to-ggml.py"
        execute(sys.executable, script, download("openai/whisper-tiny"), store, store)
    folder = compile_in("whisper.cpp", source, targets=["whisper-cli"])
    return [folder / "bin/whisper-cli", "-m", model, "-f", source / "samples/jfk.wav", "-nt"]


def test_whisper(whisper, loading, execute, calls_in):
    ours = execute(*whisper, **loading("0.13"))
    assert "ask not what your country can do for you" in ours.stdout
    assert ours.stdout == execute(*whisper).stdout
    assert calls_in(ours.stderr) > 100


def test_a_backend_for_another_ggml_is_refused(whisper, loading, execute, calls_in):
    """These two share the version of the interface, so ggml itself would accept it."""
    run = execute(*whisper, **loading("0.25"))
    assert "built for another ggml (0.25.3) than this program's (0.13.1)" in run.stderr
    assert calls_in(run.stderr) == 0
