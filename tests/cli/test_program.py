"""The cattn program's arguments and output."""

import os
import platform
import pty
import re
import subprocess

import pytest

COMMANDS = ["info", "check", "bench", "traffic"]


def test_help_lists_the_commands(program):
    usage = program("--help").stdout
    assert re.findall(r"^  (\w+) ", usage, re.M) == COMMANDS
    assert program("", status=2).stderr == usage


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_option(program, repository, command):
    usage = program(f"{command} --help").stdout
    assert usage.startswith(f"Usage: cattn {command} ")
    manual = (repository / "docs/cli.md").read_text()
    options = re.findall(r"^  (--[\w-]+)", usage, re.M)
    assert options
    assert [option for option in options if option not in manual] == []


def test_the_manuals_commands_run_at_a_short_length(program, repository):
    manual = (repository / "docs/cli.md").read_text()
    lines = re.findall(r"^cattn (.*--length) \d+(.*)", manual, re.M)
    assert len(lines) == len(re.findall(r"^cattn ", manual, re.M)) > 0
    for before, after in lines:
        assert "FLOP" in program(f"{before} 100 {after}").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate", "'frobnicate' is not a command"),
        ("info --length 4", "'--length' is not an option of 'info'"),
        ("bench --len 4", "'--len' is not an option"),
        ("bench 4096", "'4096' is not an option"),
        ("bench --length", "--length needs a value"),
        ("bench --length=", "--length is ''"),
        ("bench --length 0", "--length is '0'; it must be a whole number from 1 to 1000000000"),
        ("bench --length 4k", "--length is '4k'"),
        ("bench --dim 577", "--dim is '577'"),
        ("bench --window-left -1", "--window-left is '-1'"),
        ("bench --heads 6 --kv-heads 4", "--kv-heads is 4; it must divide --heads, which is 6"),
        ("bench --dtype fp8", "--dtype is 'fp8'; it must be fp32, bf16 or fp16"),
        ("bench --causal=no", "--causal takes no value"),
        ("bench --deterministic", "--deterministic needs --backward"),
        ("traffic --tile 0", "--tile is '0'"),
        ("traffic --bandwidth -3", "--bandwidth is '-3'"),
        ("traffic --peak nan", "--peak is 'nan'"),
        ("traffic --kv-heads 3", "--kv-heads is 3"),
        ("check --device tpu", "--device is 'tpu'"),
        ("check --device cuda:-1", "--device is 'cuda:-1'"),
        ("check --case none", "--case is 'none'"),
        ("check --seed 99999999999999999999", "--seed is '99999999999999999999'"),
    ],
)
def test_an_error_names_the_bad_argument(program, line, message):
    result = program(line, status=2)
    assert message in result.stderr
    assert result.stdout == ""


def test_a_missing_device_is_an_error(program):
    assert "cannot use cuda:4096: " in program("bench --device cuda:4096", status=1).stderr


def test_a_shape_beyond_the_memory_is_refused(program):
    line = "bench --device cpu --length 1000000000 --batch 1000000000 --heads 1000000000"
    assert "the tensors need" in program(line, status=1).stderr


def test_lost_output_is_a_failure(build):
    with open("/dev/full", "w") as full:
        assert subprocess.run([build / "bin/cattn", "info"], stdout=full).returncode == 1


def test_info_says_why_there_is_no_gpu(program):
    output = program("info", CUDA_VISIBLE_DEVICES="").stdout
    assert output.startswith(program("--version").stdout)
    assert re.search(r"^  cpu +\S.*\d+ thread", output, re.M)
    assert re.search(r"^  no GPU: \S+", output, re.M)
    assert re.search(r"^CPU kernels:\n  \S", output, re.M)


@pytest.mark.parametrize(
    ("options", "dtypes"), [("--dtype bf16", 1), pytest.param("", 3, marks=pytest.mark.sweep)]
)
def test_check_passes_and_keeps_a_log_plain(program, options, dtypes):
    cases = program("check --list").stdout.split()
    output = program(f"check --device cpu {options}").stdout
    assert output.endswith(f"\n{dtypes * len(cases)} passed, 0 failed\n")
    assert "\033" not in output
    assert len(output.splitlines()) == 2 + dtypes


def test_check_shows_progress_on_a_terminal(build):
    reader, terminal = pty.openpty()
    command = [build / "bin/cattn", "check", "--device=cpu", "--case=one-token"]
    subprocess.run(command, stdout=terminal, check=True)
    assert re.search(rb"\r\033\[K  fp32: 1/\d+ one-token\r", os.read(reader, 4096))
    os.close(terminal)
    os.close(reader)


@pytest.mark.parametrize(
    ("mask", "pairs"),
    [("", 64 * 64), ("--causal", 64 * 65 // 2), ("--causal --window-left 0", 64)],
)
def test_bench_counts_visible_pairs(program, mask, pairs):
    output = program(f"bench --device cpu --length 64 --heads 2 --dim 32 {mask}").stdout
    assert f"({2 * pairs * 4 * 32:,} FLOP on visible pairs)" in output


def test_bench_reports_kernel_error_and_memory(program):
    line = "bench --length 256 --heads 4 --kv-heads 2 --dim 64 --dtype fp32 --threads 1 --rounds 3"
    output = program(line, CUDA_VISIBLE_DEVICES="").stdout
    assert re.match(r"Using the CPU: \S+", output)
    assert re.search(r"^kernel +(\S+),", output, re.M)[1] in program("info").stdout.split()
    assert 0 < float(re.search(r"^error +(\S+) relative L2, on 1,024 rows", output, re.M)[1]) < 2e-6
    assert "median of 3" in output
    assert "768 KiB of inputs and output" in output
    assert "standard attention  1 MiB of scores" in output


def test_bench_reports_the_backward(program):
    output = program("bench --device cpu --length 256 --heads 2 --dim 64 --backward").stdout
    assert re.search(r"^kernel +\w+_backward,", output, re.M)
    assert re.findall(r"^error (\w+) \S+ largest, on 512 rows", output, re.M) == ["dq", "dk", "dv"]
    assert f"({2 * 256 * 256 * 10 * 64:,} FLOP on visible pairs)" in output
    assert "512 KiB of inputs, output and gradients" in output


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the levels are those of x86-64")
@pytest.mark.parametrize(("processor", "level"), [("Haswell", "avx2"), ("Nehalem", "portable")])
def test_an_older_processor_gets_its_own_level(build, execute, tool, monkeypatch, processor, level):
    monkeypatch.delenv("CATTN_CPU_LEVEL", raising=False)
    emulated = [tool("qemu-x86_64"), "-cpu", processor, build / "bin/cattn"]
    output = execute(*emulated, "check", "--device=cpu", "--case=one-token").stdout
    assert f", {level}, " in output
    assert output.endswith("3 passed, 0 failed\n")


@pytest.mark.gpu
def test_bench_runs_on_the_gpu(program, has_usable_gpu):
    if not has_usable_gpu:
        pytest.skip("needs a usable GPU")
    output = program("bench --length 1000 --causal --rows 64").stdout
    assert output.startswith("device   cuda:")
    assert re.search(r"^kernel +sm\d+_forward_bf16", output, re.M)
    assert re.search(r"^speed +[\d.]+ TFLOP/s", output, re.M)
