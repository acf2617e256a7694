"""Plants each fault of faults.txt in a copy of the code, and expects its test to fail.

Usage: plant.py FOLDER JOBS [PART OF A FAULT'S NAME]...
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[2]
COPIED = ["CMakeLists.txt", "cli", "cmake", "include", "src", "tests"]

# Kernels that are not forced inline compile in a tenth of the time.
OPTIONS = ["-DCATTN_CUDA=OFF", "-DCATTN_TESTS=ON", "-DCMAKE_BUILD_TYPE=None"]
OPTIONS += ["-DCMAKE_C_FLAGS=-O1 -DCATTN_SANITIZED"]


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    test: str


def read_faults() -> list[Fault]:
    paragraphs = Path(__file__).with_name("faults.txt").read_text().split("\n\n")[1:]
    return [Fault(*(line.strip() for line in text.splitlines())) for text in paragraphs]


def run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)


class Copy:
    def __init__(self, folder: Path, jobs: str) -> None:
        self.source, self.build, self.jobs = folder / "source", folder / "build", jobs
        shutil.rmtree(folder, ignore_errors=True)
        self.source.mkdir(parents=True)
        for name in COPIED:
            copy = shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy
            copy(REPOSITORY / name, self.source / name)
        run("cmake", "-S", self.source, "-B", self.build, *OPTIONS)

    def passes(self, test: str) -> bool:
        """A C test's program, and perhaps a part of the name of one of its tests."""
        program, _, only = test.partition(" ")
        run("cmake", "--build", self.build, "-j", self.jobs, "-t", program)
        command = ["ctest", "--test-dir", str(self.build), "-R", f"^{program}$", "--no-tests=error"]
        environment = os.environ | {"CATTN_ONLY": only}
        return subprocess.run(command, env=environment, capture_output=True).returncode == 0

    def verdict(self, fault: Fault) -> str:
        file = self.source / fault.file
        text = file.read_text()
        if text.count(fault.right) != 1:
            return "OUTDATED"
        file.write_text(text.replace(fault.right, fault.wrong))
        passes = self.passes(fault.test)
        file.write_text(text)
        return "SURVIVED" if passes else "caught"


def main() -> None:
    folder, jobs, *parts = sys.argv[1:]
    faults = [fault for fault in read_faults() if any(x in fault.name for x in parts or [""])]
    copy = Copy(Path(folder), jobs)
    for test in sorted({fault.test for fault in faults}):
        if not copy.passes(test):
            sys.exit(f"{test} fails without any fault")
    caught = 0
    for fault in faults:
        verdict = copy.verdict(fault)
        caught += verdict == "caught"
        print(f"{verdict:9}{fault.name} ({fault.test})", flush=True)
    print(f"{caught} of {len(faults)} faults were caught")
    sys.exit(not faults or caught < len(faults))


if __name__ == "__main__":
    main()
