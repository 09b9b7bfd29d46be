#!/bin/sh
# Show that the NEON kernels give the bits of the scalar ones, and of this machine's.
set -eu
cd "$(dirname "$0")/../.."
sh cmake/packages.sh install compiler neon
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Takes a compiler, an optimization level and an output. The other flags are CMakeLists.txt's.
build() {
    "$1" "$2" -o "$3" -static -std=c11 -D_GNU_SOURCE -Wall -Wextra -Wshadow -Werror \
        -ffp-contract=off -fno-math-errno -I. -Iapi/c \
        ops/*.c base/error.c base/local.c tests/ops/exercise.c tests/ops/print_bits.c -lm
}

build cc -O1 "$work/native" &
native=$!
build aarch64-linux-gnu-gcc -O3 "$work/arm"
wait $native

"$work/native" >"$work/native.out"
qemu-aarch64 "$work/arm" >"$work/arm.out"
grep -qx 'ran neon' "$work/arm.out"
grep '^dim' "$work/native.out" >"$work/expected"
grep '^dim' "$work/arm.out" | diff "$work/expected" -
echo "NEON gives the bits of scalar and of $(uname -m) at $(wc -l <"$work/expected") dims"
