"""The suites: each one's problems, whom cattn races in it, how they are timed, and the targets."""

from . import cpu, functions, gpu, gpu_serving, gpu_training

SUITES = {
    "cuda": [*gpu.SUITES, *gpu_training.SUITES, *gpu_serving.SUITES, *functions.GPU_SUITES],
    "cpu": [*cpu.SUITES, *functions.CPU_SUITES],
}
