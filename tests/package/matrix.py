"""Every way to install, each into a clean environment outside the checkout.

These download gigabytes and build six times, so only `make test-install` runs them. The builds are
for CPUs, and only the wheel's is optimised. CATTN_TEST_PYTHONS names two interpreters: one for the
oldest PyTorch, and one for the newest.
"""

import json
import os
import platform
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

USER = Path(__file__).with_name("user")
UNOPTIMISED = {"CATTN_CUDA": "OFF", "SKBUILD_CMAKE_BUILD_TYPE": "None"}
PIP = [sys.executable, "-m", "pip"]
UV = [sys.executable, "-m", "uv"]  # unpacks PyTorch in a fraction of pip's time


@pytest.fixture(autouse=True)
def outside_the_checkout(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def environment(execute, tmp_path):
    """Makes an environment that has only the named packages, and returns its interpreter."""

    def environment(*packages, base=sys.executable):
        execute(base, "-m", "venv", "--without-pip", tmp_path / "environment")
        python = tmp_path / "environment/bin/python"
        execute(*UV, "pip", "install", "--python", python, *packages)
        return python

    yield environment
    shutil.rmtree(tmp_path / "environment")


@pytest.fixture
def install_and_use(execute):
    def install_and_use(python, source, **variables):
        execute(*PIP, "--python", python, "install", "--no-cache-dir", source, **variables)
        location = Path(execute(python, USER / "with_numpy.py").stdout.strip())
        assert location.is_relative_to(python.parents[1])
        execute(python.with_name("cattn"), "check", "--device", "cpu", "--case", "sinks")

    return install_and_use


@pytest.fixture(scope="module")
def sdist(repository, execute, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    execute(*UV, "build", "--python", sys.executable, "--sdist", "--out-dir", folder, repository)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, execute, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    execute(*PIP, "wheel", "--no-cache-dir", "--wheel-dir", folder, sdist, CATTN_CUDA="OFF")
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_package_and_nothing_else(repository, wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if not name.endswith("/")}
    package = repository / "python/cattn"
    sources = [*package.rglob("*.py"), *package.rglob("*.pyi"), package / "py.typed"]
    expected = {str(path.relative_to(package.parent)) for path in sources}
    expected |= {"cattn/_native.abi3.so", "cattn/cattn", "cattn/libcattn.so.0"}
    assert {name for name in names if ".dist-info/" not in name} == expected


def test_the_tag_is_true_of_the_binaries(wheel, execute, tmp_path):
    tag = re.search(rf"-cp310-abi3-.*manylinux_2_(\d+)_{platform.machine()}", wheel.name)
    assert tag, wheel.name
    zipfile.ZipFile(wheel).extractall(tmp_path)
    binaries = [tmp_path / "cattn" / name for name in ("_native.abi3.so", "cattn", "libcattn.so.0")]
    needs = execute("readelf", "--dynamic", "--version-info", *binaries).stdout
    libraries = set(re.findall(r"\(NEEDED\).*\[(ld-linux|\w+)", needs))
    assert libraries <= {"libcattn", "libc", "libm", "libpthread", "libdl", "ld-linux"}
    newest = max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs)))
    print(f"{wheel.name} needs glibc 2.{newest}")
    assert newest <= int(tag[1])


@pytest.mark.parametrize(("index", "torch"), [(0, "torch==2.4.0"), (1, "torch")])
def test_one_wheel_serves(wheel, environment, install_and_use, execute, index, torch):
    base = os.environ["CATTN_TEST_PYTHONS"].split()[index]
    python = environment("numpy", torch, base=base)
    install_and_use(python, wheel)
    version = execute(python, USER / "with_torch.py").stdout.strip()
    print(f"{execute(python, '--version').stdout.strip()} with PyTorch {version}")


def test_a_type_checker_sees_the_types(wheel, environment, install_and_use, execute, tmp_path):
    python = environment("numpy")
    install_and_use(python, wheel)
    mistaken = (USER / "with_numpy.py").read_text() + "cattn.attention(q, k, v, causal='yes')\n"
    (tmp_path / "user.py").write_text(mistaken)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "user.py"]
    faulted = re.findall(r"^user.py:(\d+): error", execute(*mypy, status=1).stdout, re.M)
    assert faulted == [str(mistaken.count("\n"))]


def test_from_the_sdist(sdist, environment, install_and_use):
    install_and_use(environment("numpy"), sdist, **UNOPTIMISED)


def test_from_a_git_url(repository, environment, install_and_use):
    """This is the last commit, without any later edits."""
    install_and_use(environment("numpy"), f"git+{repository.as_uri()}", **UNOPTIMISED)


def test_add_subdirectory(user, repository, tmp_path):
    """SKBUILD is set as if the user's project were itself being built into a wheel."""
    configured = user.build(f"-DCHECKOUT={repository}", "-DCATTN_CUDA=OFF", "-DSKBUILD=2")
    user.check()
    assert "CMAKE_BUILD_TYPE is not set" in " ".join(configured.stderr.split())
    assert not (tmp_path / "cattn/python").exists()
    assert not (tmp_path / "compile_commands.json").exists()


def without_toolkits():
    """A prefix for commands, to which every CUDA toolkit's folder then looks empty."""
    compilers = filter(None, [shutil.which("nvcc"), *Path("/usr/local").glob("cuda*/bin/nvcc")])
    toolkits = {Path(nvcc).resolve().parents[1] for nvcc in compilers}
    hide = "".join(f"mount -t tmpfs none '{toolkit}' && " for toolkit in toolkits)
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", hide + 'exec "$@"', "sh"]


def test_the_compiler_comes_from_pypi(repository, execute, tmp_path):
    """All kernels would take ten minutes, so this compiles two, and the host's code for them."""
    hidden = without_toolkits() if shutil.which("nvcc") else []
    build = tmp_path / "build"
    kernels = ["src/cuda/merge.fatbin", "src/cuda/sm90_dbias_bf16.fatbin"]
    settings = [f"build-dir={build}", "cmake.define.CATTN_STRICT=ON", "install.components=none"]
    settings += [f"build.targets={kernel}" for kernel in kernels]
    options = ["--no-clean", *(f"--config-settings={setting}" for setting in settings)]
    execute(*hidden, *PIP, "wheel", *options, repository, TMPDIR=tmp_path, CATTN_CUDA="")

    cache = (build / "CMakeCache.txt").read_text()
    nvcc = re.search(r"^CATTN_NVCC:\w+=(.*)", cache, re.M)[1]
    assert nvcc.startswith(str(tmp_path)) and "release 13.0" in execute(nvcc, "--version").stdout
    assert all((build / kernel).stat().st_size for kernel in kernels)

    entries = json.loads((build / "compile_commands.json").read_text())
    host = [entry for entry in entries if "/src/cuda/host/" in entry["file"]]
    assert len(host) == len(list(repository.glob("src/cuda/host/*.c"))) - 1  # but absent.c
    for entry in host:
        embeds_kernels = entry["file"].endswith("/kernels.c")
        command = entry["command"] + " -fsyntax-only" * embeds_kernels
        execute(*hidden, "sh", "-c", command, cwd=entry["directory"])
