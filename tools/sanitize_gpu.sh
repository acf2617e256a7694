#!/bin/sh
# Usage: tools/sanitize_gpu.sh BUILD JOBS TOOL...
# Runs each case of `cattn check` under each of these tools of compute-sanitizer. The logs of the
# runs that fail stay in BUILD/compute-sanitizer.
set -eu
program=$1/bin/cattn logs=$1/compute-sanitizer jobs=$2
shift 2
command -v compute-sanitizer >/dev/null || { echo "compute-sanitizer is not on PATH" >&2; exit 1; }
cases=$("$program" check --list)
rm -rf "$logs"
mkdir -p "$logs"

status=0
for tool in "$@"; do
    echo "== $tool"
    # shellcheck disable=SC2016
    echo "$cases" | program=$program logs=$logs tool=$tool xargs -P "$jobs" -n 1 sh -c '
        log=$logs/$tool-$0.txt
        timeout 300 compute-sanitizer --tool "$tool" --error-exitcode 1 \
            "$program" check --device cuda --case "$0" --rows 2 >"$log" 2>&1 && exec rm "$log"
        echo "FAILED with status $?: $log"
        exit 1' || status=1
done
exit $status
