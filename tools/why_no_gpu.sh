#!/bin/sh
# Prints why this machine cannot both build and run the CUDA kernels, or nothing if it can.
because() {
    echo "$1"
    exit
}

gpus=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null) ||
    because "nvidia-smi finds no NVIDIA GPU"
driver=$(echo "$gpus" | awk -F ', *' '$1 + 0 >= 8 { print int($2); exit }')
[ -n "$driver" ] || because "no GPU here has compute capability 8.0 or later"
[ "$driver" -ge 580 ] || because "the GPU's driver is version $driver, and the kernels need 580"
release=$(nvcc --version 2>/dev/null | sed -n 's/.*release \([0-9]*\).*/\1/p')
[ "${release:-0}" -ge 13 ] || because "nvcc from CUDA 13.0 or later is not on PATH"
