#!/bin/sh
# Usage: tools/sanitize.sh BUILD PYTHON JOBS quick|full|fuzz [FIRST ROUNDS]
# Builds the CPU code under the sanitizers, in folders inside BUILD, and runs tests there. Each
# sanitizer must also catch a misuse of the library. One that cannot start is skipped, except in CI.
set -eu
build=$1 python=$2 jobs=$3 extent=$4
export MAKEFLAGS=--no-print-directory UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1

# The sanitizers need certain addresses, which a kernel that randomises many bits may have taken.
fixed="setarch $(uname -m) -R"
$fixed true 2>/dev/null || fixed=

# The quick run is mostly compiling, and the others mostly running.
[ "$extent" = quick ] && optimization=-Og || optimization=-O2

# quietly COMMAND...: shows the output only if the command fails.
quietly() {
    $fixed "$@" >"$folder/log" 2>&1 || { cat "$folder/log"; echo "FAILED: $*"; exit 1; }
}

starts() {
    $fixed timeout 20 "$folder/probe" >"$folder/log" 2>&1
}

# enter NAME SANITIZERS: makes that build the current one, if a program can start under them.
enter() {
    folder=$build/$1$optimization sanitizers=$2
    mkdir -p "$folder"
    echo "== -fsanitize=$2"
    if echo 'int main(void) { return 0; }' |
        "${CC:-cc}" -fsanitize="$2" -x c - -o "$folder/probe" >"$folder/log" 2>&1; then
        starts && return
        if grep -q LeakSanitizer "$folder/log"; then
            echo "SKIPPED: the search for leaks, which this system does not allow"
            export ASAN_OPTIONS=detect_leaks=0
            starts && return
        fi
    fi
    head -n 5 "$folder/log"
    echo "SKIPPED: an empty program cannot be built or started with -fsanitize=$2"
    [ -z "${CI:-}" ] && [ "$extent" = quick ] || exit 1
    return 1
}

compile() {
    quietly cmake -S . -B "$folder" -DCATTN_CUDA=OFF -DCATTN_TESTS=ON -DCMAKE_BUILD_TYPE=None \
        -DCATTN_SANITIZE="$sanitizers" -DCMAKE_C_FLAGS=$optimization
    quietly cmake --build "$folder" -j "$jobs" -t misuse fuzz cattn_cli "$@"
}

# catches KIND REPORT: the misuse must fail with that report.
catches() {
    if $fixed "$folder/tests/fuzz/misuse" "$1" >"$folder/log" 2>&1 || ! grep -q "$2" "$folder/log"; then
        cat "$folder/log"
        echo "FAILED: the $1 sanitizer missed a misuse"
        exit 1
    fi
}

run_c_tests() {
    for name in "$@"; do quietly "$folder/tests/c/$name"; done
}

fuzz() {
    $fixed "$folder/tests/fuzz/fuzz" "$@"
}

check_cases() {
    for name in "$@"; do
        quietly "$folder/bin/cattn" check --device=cpu --dtype=bf16 --rows=1 --case="$name"
    done
}

fuzz_arguments() {
    quietly env CATTN_BUILD="$folder" CATTN_TEST_SWEEP="$1" \
        "$python" -m pytest -p no:cacheprovider tests/cli/test_fuzzed_arguments.py
}

address_quick() {
    tests="test_cache_errors test_descriptor test_modifier_errors test_overlap test_workspace"
    # shellcheck disable=SC2086
    compile $tests
    # shellcheck disable=SC2086
    run_c_tests $tests
    fuzz 100000 400
    check_cases all-modifiers cache-invariant
}

address_full() {
    compile all
    quietly ctest --test-dir "$folder" -j "$jobs" --output-on-failure
    quietly "$folder/bin/cattn" check --device=cpu --rows=16
    fuzz_arguments 2
}

address_fuzz() {
    compile
    fuzz "$@"
    fuzz_arguments $(($2 / 1000 + 1))
}

thread_quick() {
    compile test_cpu_threads
    for name in wake share_the_pool; do
        quietly env CATTN_ONLY=$name "$folder/tests/c/test_cpu_threads"
        grep -q ' OK ]' "$folder/log" || { echo "FAILED: no test has $name in its name"; exit 1; }
    done
    fuzz 200000 100
    check_cases all-modifiers cache-decode merge
}

thread_full() {
    compile test_cpu_threads
    run_c_tests test_cpu_threads
    fuzz 200000 1500
    quietly "$folder/bin/cattn" check --device=cpu --dtype=bf16 --rows=1
}

shift 4
if enter address address,undefined,float-cast-overflow; then
    "address_$extent" "$@"
    catches address "ERROR: AddressSanitizer"
    catches undefined "runtime error: load of value 2"
fi
if [ "$extent" != fuzz ] && enter thread thread; then
    "thread_$extent"
    catches thread "ThreadSanitizer: data race"
fi
