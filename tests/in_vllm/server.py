"""`vllm serve`, as docs/vllm.md starts it, in processes that find cattn by its entry point."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from engine import ON_GPU
from models import GROUPED, make, predict, prompts_of

OPTIONS = """--attention-backend CUSTOM --served-model-name tiny --dtype float32 --enforce-eager
    --gpu-memory-utilization 0.1 --kv-cache-memory-bytes 16M --max-model-len 128 --max-num-seqs 4"""


def wait_until_healthy(client, server, log):
    for _ in range(600):
        assert server.poll() is None, log.read_text()
        try:
            return client.get("/health").raise_for_status()
        except httpx.TransportError:
            time.sleep(1)
    raise TimeoutError(log.read_text())


def test_vllm_serve_answers_concurrent_requests(tmp_path):
    model, prompts = make(tmp_path, "llama", **GROUPED), prompts_of(5, 70, 33)
    socket, log = str(tmp_path / "socket"), tmp_path / "log"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tmp_path]
    command += ["--uds", socket, "--host", "127.0.0.1", *OPTIONS.split()]
    if not ON_GPU:
        command += ["--compilation-config", '{"custom_ops": ["none"]}']
    transport = httpx.HTTPTransport(uds=socket)
    client = httpx.Client(transport=transport, base_url="http://localhost", timeout=300)

    def complete(prompt):
        request = {"model": "tiny", "prompt": prompt, "max_tokens": 8, "temperature": 0}
        request |= {"ignore_eos": True, "return_token_ids": True}
        answer = client.post("/v1/completions", json=request).raise_for_status()
        return answer.json()["choices"][0]["token_ids"]

    with log.open("w") as file:
        variables = os.environ | {"CATTN_LOG": "1"}
        server = subprocess.Popen(
            command, env=variables, stdout=file, stderr=file, start_new_session=True
        )
    try:
        wait_until_healthy(client, server, log)
        before = len(log.read_text())
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(complete, prompts))
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    for prompt, tokens in zip(prompts, answers, strict=True):
        assert len(tokens) == 8
        assert tokens == predict(model, prompt, tokens).argmax(-1).tolist()
    assert "cattn: forward on" in log.read_text()[before:]
