"""Holds the includes of the tree in the current folder to one direction."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The part of src/base that both compilers read: this header, and those that include it.
FREESTANDING = "src/base/freestanding.h"

BASE = ["src/base", FREESTANDING, "include"]

# What each layer may include besides itself.
LAYERS = {
    "include": [],
    "bench": ["include"],
    "cli": ["include"],
    "examples": ["include"],
    "integrations": ["include"],
    "python": ["include"],
    "src/api": ["src/cpu", "src/cuda/host", "src/ref", *BASE],
    "src/cpu": BASE,
    "src/ref": BASE,
    "src/cuda/host": ["src/cuda/abi", *BASE],
    "src/cuda/kernels": ["src/cuda/abi", "src/cuda/ptx", FREESTANDING],
    "src/cuda/abi": [FREESTANDING],
    "src/cuda/ptx": [FREESTANDING],
    "src/base": BASE,
}


def includes(file: Path) -> Iterator[Path]:
    """The project's own files that a file includes."""
    for name in re.findall(r'^\s*#\s*include\s*["<](.*?)[">]', file.read_text(), re.M):
        folders = [file.parent, Path("include"), Path("src"), Path("src/cuda")]
        found = [folder / name for folder in folders if (folder / name).is_file()]
        if found:
            yield Path(os.path.normpath(found[0]))


def layer_of(file: Path) -> str | None:
    return next((layer for layer in LAYERS if file.is_relative_to(layer)), None)


def is_freestanding(file: Path) -> bool:
    return layer_of(file) == "src/base" and Path(FREESTANDING) in [file, *includes(file)]


def violations(file: Path) -> Iterator[str]:
    layer = layer_of(file)
    if layer is None:
        yield f"{file} is in no layer; add its folder to tools/check_includes.py"
        return
    for header in includes(file):
        allowed = layer_of(header) in [layer, *LAYERS[layer]]
        if not allowed and not (FREESTANDING in LAYERS[layer] and is_freestanding(header)):
            yield f"{file} includes {header}, which {layer} may not"


def main() -> None:
    tops = {Path(layer).parts[0] for layer in LAYERS}
    files = [file for top in tops for file in Path(top).rglob("*")]
    sources = sorted(file for file in files if file.suffix in {".c", ".h", ".cu", ".cuh"})
    found = [violation for file in sources for violation in violations(file)]
    if found:
        sys.exit("\n".join(found))
    print(f"The includes of {len(sources)} files run one way.")


if __name__ == "__main__":
    main()
