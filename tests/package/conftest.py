from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def prefix(build, execute, tmp_path_factory):
    """The package, installed and then moved: nothing in it may hold the first path."""
    folder = tmp_path_factory.mktemp("installed")
    execute("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="session")
def libraries(prefix):
    return next(prefix.rglob("libcattn.so")).parent


@pytest.fixture(scope="session")
def examples(repository, prefix, execute, tmp_path_factory):
    """The folder of the example programs, built by find_package."""
    folder = tmp_path_factory.mktemp("examples")
    flags = "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"
    source = repository / "examples"
    execute("cmake", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", flags)
    execute("cmake", "--build", folder)
    return folder


@pytest.fixture(params=["C", "CXX"])
def user(request, repository, execute, tmp_path):
    """A user's program in C or C++, and the check of its two builds in tmp_path."""
    language = request.param
    compiler, source, last_line = {
        "C": ("cc", "examples/attention_cpu.c", "token 3: 2.50 25.00"),
        "CXX": ("c++", "tests/package/user/mean.cpp", "15"),
    }[language]

    def build_with_cmake(*options):
        program = [f"-DLANGUAGE={language}", f"-DSOURCE={repository / source}"]
        project = repository / "tests/package/user"
        configured = execute("cmake", "-S", project, "-B", tmp_path, *program, *options)
        execute("cmake", "--build", tmp_path)
        return configured

    def check():
        for name in ("shared", "static"):
            assert execute(tmp_path / name).stdout.splitlines()[-1] == last_line
            assert (b"libcattn.so" in (tmp_path / name).read_bytes()) == (name == "shared")

    return SimpleNamespace(
        compiler=compiler, source=repository / source, build=build_with_cmake, check=check
    )
