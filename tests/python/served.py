"""`python -m cattn.transformers serve` answers as `generate` does. It needs transformers' extra
"serving", and runs on request."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import tokenizers

from harness.models import VOCABULARY, small_model, switch, transformers

CHAT, STEPS = [{"role": "user", "content": "w5 w17 w60 w2 w33"}], 6


def save(folder):
    """Gives the answer of eager attention."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    tokenizer.chat_template = "{{ messages[0].content }}"
    model = small_model("llama", "cpu")
    tokenizer.save_pretrained(folder), model.save_pretrained(folder)
    switch(model, "eager")
    ids = tokenizer(CHAT[0]["content"], return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(ids, max_new_tokens=STEPS, do_sample=False)[0, -STEPS:])


def ask(server, port, body):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        assert server.poll() is None
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.5)
    return json.load(direct.open(request, timeout=300))["choices"][0]["message"]["content"]


@pytest.mark.parametrize("batching", [False, True])
def test_a_chat_is_served(batching, tmp_path):
    wanted, log = save(tmp_path), tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "cattn.transformers", "serve", tmp_path, "--device", "cpu"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    if batching:
        command += ["--continuous-batching", "--cb-num-blocks", "16", "--cb-max-batch-tokens", "64"]
    environment = os.environ | {"CATTN_LOG": "1", "HF_HUB_OFFLINE": "1"}
    body = {"model": str(tmp_path), "messages": CHAT, "max_tokens": STEPS, "temperature": 0}
    with log.open("w") as file, subprocess.Popen(command, env=environment, stderr=file) as server:
        try:
            assert ask(server, port, body).split() == wanted.split()
        finally:
            server.kill()
            print(log.read_text())
    assert "cattn: forward on cpu" in log.read_text()
    assert ("page_table=" in log.read_text()) == batching
