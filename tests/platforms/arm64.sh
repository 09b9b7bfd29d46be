#!/bin/sh
# Build the C tests for arm64 and run them under qemu-user. Then pass stores between this machine's
# test build and that one, in both directions.
# Usage: arm64.sh TEST_BUILD ARM64_BUILD [CTEST_FLAG...]
set -euf
native=$(realpath "$1")
build=$(realpath -m "$2")
shift 2
root=$build/root

if [ ! -e "$root/complete" ]; then
    echo "Unpacking Debian's arm64 libraries into $root"
    UNPACK_FOR=arm64 sh cmake/unpack.sh "$root" liburing-dev libisal-dev liblz4-dev libxxhash-dev \
        libjansson-dev libcriterion-dev libmemkind0 libpmem1
    touch "$root/complete"
fi

programs="base ops tiers exchange fixture kills"
for name in sequences calls training cache files tiers packed texts attached scale limits race \
    race_load race_maintenance race_texts race_versions; do
    programs="$programs engine_$name"
done
PKG_CONFIG_SYSROOT_DIR=$root \
    PKG_CONFIG_LIBDIR=$root/usr/lib/aarch64-linux-gnu/pkgconfig:$root/usr/share/pkgconfig \
    cmake -S . -B "$build" --log-level=WARNING --no-warn-unused-cli -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
    -DCMAKE_SYSROOT="$root" -DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=NEVER \
    -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 -DEMBTIER_TESTS=ON \
    -DEMBTIER_WERROR=ON -DEMBTIER_PROGRAMS=OFF -DEMBTIER_CUDA=OFF >/dev/null
# shellcheck disable=SC2046,SC2086 # The list is split into names on purpose.
cmake --build "$build" --parallel "$(nproc)" --target $(printf 'test_%s ' $programs)

export QEMU_LD_PREFIX="$root"
# An ordinary arm64 server core. The default CPU has pointer authentication, which is slow to emulate.
export QEMU_CPU=neoverse-n1

native() { program=$1 && shift && "$native/tests/$program" "$@"; }
arm64() { program=$1 && shift && qemu-aarch64 "$build/tests/$program" "$@"; }
# Takes the side that writes, and the side that reads.
exchange() {
    echo "== The $1 build writes, and the $2 build reads"
    export EMBTIER_EXCHANGE="$build/exchange"
    rm -rf "$EMBTIER_EXCHANGE"
    mkdir "$EMBTIER_EXCHANGE"
    $1 test_exchange --filter exchange/write
    $2 test_exchange --filter exchange/read
    $1 test_fixture to="$EMBTIER_EXCHANGE/fixture"
    $2 test_fixture from="$EMBTIER_EXCHANGE/fixture"
}
exchange native arm64
exchange arm64 native

# qemu-user 7.2 aborts when the forked child of a threaded process starts a thread. It also lays a
# file's mapping over anonymous memory, so it cannot map a file as large as the disk.
export CRITERION_TEST_PATTERN='!(processes/*|pmem/a_file_system_without_the_room_*)'
sh tests/ctest.sh "$build" --parallel "$(nproc)" \
    -R '^(base|ops|tiers|engine_.*|faults_(kills|fixture_.*))$' "$@"
