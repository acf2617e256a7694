#!/bin/sh
# Installs those of the named Debian packages whose tools are missing. Where it cannot, it says
# which they are, and what needs them fails or skips later.
set -eu

have() {
    case $1 in
    gcc) command -v "${CC:-cc}" ;;
    g++) command -v c++ ;;
    qemu-user) command -v qemu-x86_64 ;;
    gcc-aarch64-linux-gnu) command -v aarch64-linux-gnu-gcc ;;
    libc6-dev-arm64-cross) test -f /usr/aarch64-linux-gnu/include/stdio.h ;;
    util-linux) command -v setarch ;;
    libcmocka-dev) echo '#include <cmocka.h>' | "${CC:-cc}" -E - ;;
    python3-venv) python3 -c 'import ensurepip' ;;
    python3-dev) test -f "$(python3 -c 'import sysconfig as s; print(s.get_path("include"))')/Python.h" ;;
    *) command -v "$1" ;;
    esac >/dev/null 2>&1
}

missing=
for package in "$@"; do
    have "$package" || missing="$missing $package"
done
[ -n "$missing" ] || exit 0
case "$missing " in *" gcc "*) missing="$missing libc6-dev" ;; esac # which gcc only recommends

sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
if have apt-get && have "${sudo:-env}"; then
    echo "Installing$missing"
    # shellcheck disable=SC2086
    $sudo apt-get update -qq && $sudo env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qqy --no-install-recommends $missing && exit 0
fi
echo "Could not install these (named as in Debian):$missing" >&2
