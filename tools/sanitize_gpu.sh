#!/bin/sh
# Usage: tools/sanitize_gpu.sh BUILD PYTHON JOBS TOOL
# Runs every kernel, and `cattn check`, under one of compute-sanitizer's tools.
# The logs stay in BUILD/TOOL-logs.
set -eu
build=$1 python=$2 jobs=$3 tool=$4 logs=$1/$4-logs
command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not on PATH" >&2; exit 1; }
rm -rf "$logs"
mkdir -p "$logs"

# sanitize NAME [OPTION...] COMMAND...
sanitize() {
    log=$logs/$1.txt
    shift
    timeout 600 compute-sanitizer --tool "$tool" --error-exitcode 1 --target-processes all "$@" \
        >"$log" 2>&1 || echo "FAILED: $log" | tee -a "$logs/failed"
    tail -n 2 "$log"
}

check() {
    sanitize "check$(printf %s "$@")" "$build/bin/cattn" check --device cuda --rows 2 "$@"
}

if [ "$tool" = racecheck ]; then
    # It is too slow for more, and fp16 changes no access.
    kernels='bf16|fp32'
    for case in packed bias all-modifiers cache-decode; do check --dtype bf16 --case $case & done
else
    kernels=.
    for dtype in bf16 fp16 fp32; do check --dtype $dtype & done
fi
# Without PyTorch's cache, each tensor is an allocation of its own.
export PYTHONPATH="$build/python" PYTORCH_NO_CUDA_MEMORY_CACHING=1
# That test's references launch kernels too, which the filter leaves out.
sanitize helpers --kernel-name 'regex=^([a-z_]+|sm.0_dbias_..)(16|32)?$' \
    "$python" -m pytest -q tests/python/test_every_variant.py::test_helpers &
sanitize kernels "$python" tests/python/visit_kernels.py "$jobs" "$kernels"
wait
[ ! -e "$logs/failed" ]
