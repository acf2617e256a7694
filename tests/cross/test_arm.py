"""The Arm levels under qemu. It is slow, so these are small cases; ports.py has more."""

CHECKS = [
    ("neon", "fp32", "dim-7"),
    ("neon", "fp16", "one-token"),
    ("neon", "bf16", "one-token"),
    ("neon", "fp16", "cache-q4_0"),
    ("neon-bf16", "bf16", "cache-q8_0"),
    ("neon-bf16", "bf16", "one-token"),
    ("neon-bf16", "bf16", "dim-7"),
    ("neon-bf16", "bf16", "all-modifiers"),
]
C_TESTS = ["a_cap_", "scores_and_scales", "float_mode"]


def test_the_arm_levels(compile_for_arm, on_arm):
    """One test, so that one process builds."""
    folder = compile_for_arm("test_cpu_levels")
    for level, dtype, case in CHECKS:
        options = [f"--dtype={dtype}", f"--case={case}", "--rows=8"]
        output = on_arm(level, folder / "bin/cattn", "check", *options).stdout
        assert f", {level}, " in output
        assert output.endswith("1 passed, 0 failed\n")
    for name in C_TESTS:
        on_arm("neon-bf16", folder / "tests/c/test_cpu_levels", CATTN_ONLY=name)
