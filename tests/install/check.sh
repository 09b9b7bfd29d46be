#!/bin/sh
# Install from the build directory given, move the tree, and use it in each way that a user can.
set -eu
work=$(mktemp -d "$(realpath "$1")/install-XXXXXX")
trap 'rm -rf "$work"' EXIT
make install BUILD="$1" PREFIX="$work/first" >/dev/null
prefix=$work/moved
mv "$work/first" "$prefix"

for program in embtier tierbench; do
    "$prefix/bin/$program" --help >/dev/null
    ldd "$prefix/bin/$program" | grep -qF "$prefix/"
done
nm -D --defined-only "$prefix/lib/libembtier.so" >"$work/exported"
if grep -v ' embtier_' "$work/exported"; then
    echo "the library exports the names above, which lack its prefix" >&2
    exit 1
fi
for file in "$prefix/lib/libembtier.so" "$prefix"/bin/*; do
    nm -D --undefined-only "$file" >"$work/imported"
    if grep __assert_fail "$work/imported"; then
        echo "$file was built with assertions, so it can abort" >&2
        exit 1
    fi
done

# Neither way may fall back on a copy that the system has.
flags=$(PKG_CONFIG_PATH='' PKG_CONFIG_LIBDIR="$prefix/lib/pkgconfig" pkg-config --cflags --libs embtier)
# shellcheck disable=SC2086 # The flags are split into words on purpose.
cc -std=c11 -Wall -Wextra -Wpedantic -Werror tests/install/user.c -o "$work/user" $flags
LD_LIBRARY_PATH="$prefix/lib" "$work/user"

cmake -S tests/install -B "$work/build" -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build "$work/build" >/dev/null
ldd "$work/build/user" | grep -qF "$prefix/"
"$work/build/user"
echo "The installed tree works through pkg-config and find_package."
