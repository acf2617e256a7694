#!/bin/sh
# Prints ON if this machine can both build and run the CUDA kernels. Otherwise it prints OFF, and
# the reason on standard error.
without() {
    echo "Building for the CPU alone: $1." >&2
    echo OFF
    exit
}

gpus=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null) ||
    without "nvidia-smi finds no NVIDIA GPU"
driver=$(echo "$gpus" | sed -n 's/^9\.0, *\([0-9]*\).*/\1/p' | head -n 1)
[ -n "$driver" ] || without "no GPU here has compute capability 9.0, as the H100 has"
[ "$driver" -ge 580 ] || without "the GPU's driver is version $driver, and the kernels need 580"
release=$(nvcc --version 2>/dev/null | sed -n 's/.*release \([0-9]*\).*/\1/p')
[ "${release:-0}" -ge 13 ] || without "nvcc from CUDA 13.0 or later is not on PATH"
echo ON
