#!/bin/sh
# Usage: tools/lint.sh BUILD PYTHON JOBS
# Runs every static check, then fails if any did. A missing tool is skipped, except in CI.
build=$1 python=$2 jobs=$3
status=0

# step NAME PROBE COMMAND...: runs the command if the probe, a shell line, succeeds.
step() {
    name=$1 probe=$2
    shift 2
    if eval "$probe" >/dev/null 2>&1; then
        echo "== $name"
        "$@" || { echo "FAILED: $name"; status=1; }
    else
        echo "SKIPPED: $name, since \`$probe\` fails"
        [ -z "${CI:-}" ] || status=1
    fi
}

sources() {
    find bench cli examples include integrations python src tests tools -type f \( "$@" \) | sort
}

format() {
    sources -name '*.[ch]' -o -name '*.c.in' -o -name '*.cu' -o -name '*.cuh' |
        xargs clang-format --dry-run --Werror
}

# tidy_each OPTION...: checks the files on standard input, and drops the count of hidden warnings.
tidy_each() {
    findings=$(xargs -r -P "$jobs" -I {} clang-tidy --quiet {} "$@" 2>&1)
    result=$?
    printf '%s\n' "$findings" | grep -v -e 'generated\.$' -e '^$'
    return $result
}

# compiled yes|no: the C files that this build compiles, or the others.
compiled() {
    for file in $(sources -name '*.c'); do
        grep -q "\"file\": \".*/$file\"" "$build/compile_commands.json" && found=yes || found=no
        [ $found != "$1" ] || echo "$file"
    done
}

tidy_built() {
    compiled yes | tidy_each -p "$build"
}

# tests/ggml checks the files that need ggml's headers.
tidy_others() {
    cuda=$(dirname "$(realpath "$(command -v nvcc)")")/../include
    compiled no | grep -v -e kernels/neon -e /ggml/ |
        tidy_each -- -std=gnu11 -Wall -Wextra -Iinclude -Isrc -isystem "$cuda"
}

tidy_arm() {
    compiled no | grep kernels/neon |
        tidy_each -- -std=gnu11 -Wall -Wextra -Iinclude -Isrc \
            --target=aarch64-linux-gnu -march=armv8.2-a+bf16
}

step "includes" true "$python" tools/check_includes.py
step "clang-format" "clang-format --version" format
step "ruff check" "$python -m ruff --version" "$python" -m ruff check .
step "ruff format" "$python -m ruff --version" "$python" -m ruff format --check .
step "mypy" "$python -m mypy --version" "$python" -m mypy
step "clang-tidy" "clang-tidy --version" tidy_built
step "clang-tidy on the files outside this build" \
    "clang-tidy --version && nvcc --version && test -d $build/tests/c" tidy_others
step "clang-tidy on the kernels for Arm" \
    "clang-tidy --version && aarch64-linux-gnu-gcc --version" tidy_arm
exit $status
