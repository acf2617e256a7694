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
