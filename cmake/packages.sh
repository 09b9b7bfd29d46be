#!/bin/sh
# Find which system packages some groups lack, and name them, install them, or unpack them without
# root into a directory.
# Usage: packages.sh check|install|unpack=DIRECTORY GROUP...
# It looks for the tools and headers themselves, so one that came from elsewhere counts.
set -eu

missing=
command_in() { command -v "${1%% *}" >/dev/null || missing="$missing $2"; }
# Takes a header, its package, and optionally a compiler.
header_in() {
    echo "#if !__has_include(<$1>)
#error
#endif" | ${3:-${CC:-cc}} -E - >/dev/null 2>&1 || missing="$missing $2"
}

action=$1
shift
for group; do
    case $group in
    compiler)
        command_in "${CC:-cc}" gcc
        header_in stdio.h libc6-dev
        ;;
    cmake)
        command_in make make
        command_in cmake cmake
        ;;
    speed)
        command_in ninja ninja-build
        command_in ccache ccache
        ;;
    library)
        command_in pkg-config pkg-config
        header_in liburing.h liburing-dev
        header_in isa-l/crc.h libisal-dev
        header_in lz4.h liblz4-dev
        header_in xxhash.h libxxhash-dev
        header_in jansson.h libjansson-dev
        ;;
    programs)
        header_in zlib.h zlib1g-dev
        header_in csv.h libcsv-dev
        header_in event2/event.h libevent-dev
        header_in openssl/ssl.h libssl-dev
        ;;
    tests)
        command_in "${CXX:-c++}" g++
        command_in python3 python3
        header_in criterion/criterion.h libcriterion-dev
        header_in memkind.h libmemkind-dev
        header_in libpmem.h libpmem-dev
        ;;
    peers)
        command_in "${CXX:-c++}" g++
        command_in fio fio
        header_in libcuckoo/cuckoohash_map.hh libcuckoo-dev
        header_in rocksdb/c.h librocksdb-dev
        ;;
    redis)
        command -v redis-server >/dev/null || command_in redis-check-rdb redis-tools
        command_in openssl openssl
        ;;
    python) ${PYTHON:-python3} -c 'import ensurepip' 2>/dev/null || missing="$missing python3-venv" ;;
    lint)
        command_in clang-format clang-format
        command_in clang-tidy clang-tidy
        ;;
    fuzz)
        command_in clang clang
        runtime=$(clang --print-runtime-dir 2>/dev/null || true)
        ls "$runtime"/libclang_rt.fuzzer*.a >/dev/null 2>&1 || missing="$missing libclang-rt-dev"
        ;;
    abi) command_in abidiff abigail-tools ;;
    neon)
        command_in aarch64-linux-gnu-gcc gcc-aarch64-linux-gnu
        header_in stdio.h libc6-dev-arm64-cross aarch64-linux-gnu-gcc
        command_in qemu-aarch64 qemu-user
        ;;
    text) test -d /usr/share/doc/linux-doc/Documentation || missing="$missing linux-doc" ;;
    guest) command_in qemu-system-x86_64 qemu-system-x86 ;;
    *)
        echo "packages.sh: there is no group '$group'" >&2
        exit 2
        ;;
    esac
done
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "Please install these, then try again. The names are Debian's; yours may differ:" >&2
    echo " $missing" >&2
    exit 1
fi
case $action in
unpack=*)
    echo "Unpacking$missing"
    # shellcheck disable=SC2086 # The list is split into names on purpose.
    if sh "$(dirname "$0")/unpack.sh" "${action#unpack=}" $missing 2>&1; then exit 0; fi
    action=check
    ;;
esac
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
if [ "$action" = check ] || ! command -v ${sudo:-env} >/dev/null; then
    echo "Some packages are missing. As root, run:" >&2
    echo "  apt-get install$missing" >&2
    exit 1
fi

echo "Installing$missing"
apt() { $sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120 "$@"; }
# One broken source fails the update, but the others may still have what is needed.
apt update || true
# shellcheck disable=SC2086 # The list is split into names on purpose.
apt install --no-install-recommends $missing >/dev/null
