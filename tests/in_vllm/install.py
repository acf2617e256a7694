"""install.py FOLDER VERSION...: puts the Python of each vLLM into FOLDER/VERSION, and what that
imports into FOLDER/packages. PyTorch and transformers remain the environment's own."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# Triton's interpreter fails with NumPy 2.4.
PACKAGES = """
    aiohttp anthropic blake3 cachetools cbor2 cloudpickle fastapi<0.137 ijson jsonschema lark
    llguidance<1.8 loguru meteorjson<4 mistral_common model-hosting-container-standards msgspec
    numba==0.65.0 numpy<2.4 openai openai-harmony partial-json-parser prometheus_client protobuf
    prometheus-fastapi-instrumentator py-cpuinfo pybase64 python-json-logger python-multipart pyzmq
    requests sentencepiece setproctitle setuptools<81 tiktoken uvicorn uvloop watchfiles
"""
WOULD_BRING_PYTORCH = "compressed-tensors==0.17.0 torchvision==0.26.0 xgrammar==0.2.9"


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def install_packages(target):
    pip("install", "--no-compile", "--target", target, *PACKAGES.split())
    pip("install", "--no-compile", "--target", target, "--no-deps", *WOULD_BRING_PYTORCH.split())


def unpack_vllm(target):
    downloads = target.parent
    pip("download", "--no-deps", "--only-binary=:all:", "-d", downloads, f"vllm=={target.name}")
    with zipfile.ZipFile(next(downloads.glob("*.whl"))) as wheel:
        binaries = (".so", ".cubin", "/vllm-rs")
        wheel.extractall(target, [x for x in wheel.namelist() if not x.endswith(binaries)])


def main(folder, *versions):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, fill in {
        "packages": install_packages,
        **dict.fromkeys(versions, unpack_vllm),
    }.items():
        if not Path(folder, name).exists():
            with tempfile.TemporaryDirectory(dir=folder) as unfinished:
                fill(Path(unfinished, name))
                Path(unfinished, name).rename(Path(folder, name))


if __name__ == "__main__":
    main(*sys.argv[1:])
