"""The installed package, as a C programmer meets it."""

import re

import pytest

LOOK_UP = "token 0: 1.00 10.00\ntoken 1: 2.00 20.00\ntoken 2: 1.00 10.00\ntoken 3: 2.50 25.00\n"


def test_the_cpu_example_by_find_package(examples, execute):
    assert execute(examples / "attention_cpu").stdout == LOOK_UP


def test_the_example_of_functions(examples, execute):
    expected = "out: 4.00 5.00 7.00 8.00 9.00\nthe table's gradient: 1.50 -1.50\n"
    assert execute(examples / "score_mod").stdout == expected


def test_find_package(user, prefix, tool):
    tool(user.compiler)
    user.build(f"-DCMAKE_PREFIX_PATH={prefix}")
    user.check()


def test_pkg_config(user, libraries, execute, tool, tmp_path):
    for name, options in {"shared": [], "static": ["--static"]}.items():
        query = [tool("pkg-config"), "--cflags", "--libs", *options, "cattn"]
        flags = execute(*query, PKG_CONFIG_PATH=libraries / "pkgconfig").stdout.split()
        if name == "static":
            flags[flags.index("-lcattn")] = "-l:libcattn.a"
        flags.append(f"-Wl,-rpath,{libraries}")
        execute(tool(user.compiler), user.source, *flags, "-o", tmp_path / name)
    user.check()


@pytest.mark.parametrize("name", ["attention_gpu", "paged_decode"])
def test_a_gpu_example_builds_and_says_when_there_is_no_gpu(examples, execute, tool, name):
    tool("nvcc")
    assert "CUDA" in execute(examples / name, CUDA_VISIBLE_DEVICES="", status=1).stderr


@pytest.mark.gpu
def test_the_gpu_example(examples, execute, has_usable_gpu):
    if not has_usable_gpu:
        pytest.skip("needs a usable GPU")
    output = execute(examples / "attention_gpu").stdout
    assert output.endswith("token 2: 1\ntoken 16: 8\ntoken 128: 64\ntoken 1024: 512\n")


@pytest.mark.gpu
def test_the_paged_decode_example(examples, execute, has_usable_gpu):
    if not has_usable_gpu:
        pytest.skip("needs a usable GPU")
    output = execute(examples / "paged_decode").stdout
    assert output.endswith("40 steps agree with the reference; lengths: 41 55 340 1040\n")


def test_the_program_is_installed(prefix, libraries, execute):
    version = re.search(r"Version: (.*)", (libraries / "pkgconfig/cattn.pc").read_text())[1]
    assert execute(prefix / "bin/cattn", "--version").stdout == f"cattn {version}\n"


@pytest.mark.parametrize(
    ("compiler", "name", "standard"), [("cc", "a.c", "c11"), ("c++", "a.cpp", "c++17")]
)
def test_the_header_stands_alone(
    prefix, libraries, execute, tool, tmp_path, compiler, name, standard
):
    source = tmp_path / name
    source.write_text(
        "#include <cattn.h>\nint main(void) { return (int)cattn_dtype_bytes(CATTN_F32); }\n"
    )
    strict = [f"-std={standard}", "-Wall", "-Wextra", "-Wpedantic", "-Wpadded", "-Werror"]
    paths = [f"-I{prefix}/include", f"-L{libraries}", "-lcattn"]
    execute(tool(compiler), *strict, source, *paths, "-o", tmp_path / "user")
    execute(tmp_path / "user", LD_LIBRARY_PATH=libraries, status=4)


def defined_symbols(execute, *arguments):
    listing = execute("nm", "--defined-only", *arguments).stdout
    return set(re.findall(r"^\w+ \w (\S+)$", listing, re.M))


def test_the_shared_library_exports_the_header_and_no_more(prefix, libraries, execute):
    header = (prefix / "include/cattn.h").read_text()
    declared = set(re.findall(r"^CATTN_API [^(]*?(\w+)\(", header, re.M))
    assert "cattn_forward" in declared
    assert defined_symbols(execute, "--dynamic", libraries / "libcattn.so") == declared


def test_the_static_library_keeps_to_its_prefix(libraries, execute):
    symbols = defined_symbols(execute, "--extern-only", libraries / "libcattn.a")
    assert "cattn_forward" in symbols
    assert [symbol for symbol in symbols if not symbol.startswith("cattn_")] == []


@pytest.mark.parametrize("name", ["libcattn.so", "bin/cattn"])
def test_only_the_c_library_is_needed(prefix, execute, name):
    section = execute("readelf", "--dynamic", next(prefix.rglob(name))).stdout
    needed = set(re.findall(r"\(NEEDED\).*\[(ld-linux|\w+)", section))
    assert {"libc"} <= needed <= {"libc", "libm", "libpthread", "libdl", "ld-linux"}


def test_the_soname_has_the_major_version(libraries, execute):
    assert "[libcattn.so.0]" in execute("readelf", "--dynamic", libraries / "libcattn.so").stdout
