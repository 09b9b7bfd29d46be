#!/bin/sh
# Fetch Debian packages through apt, and unpack them into a directory. It needs no root, and changes
# nothing outside that directory. The shared libraries that came with them go to runtime/.
# With UNPACK_FOR set to a Debian architecture, the directory is the root of another system: it gets
# every dependency, and not just those that this machine lacks.
# Usage: [UNPACK_FOR=arm64] unpack.sh DIRECTORY PACKAGE...
set -eu
root=$1
shift
mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial" "$root/runtime"

# The system's lists may be absent or stale, and its hooks would act on its own directories.
cat >"$root/apt/conf" <<END
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Dir::State::Lists "$root/apt/lists";
Dir::Cache "$root/apt";
Dir::Cache::Archives "$root/apt/archives";
Debug::NoLocking "true";
Acquire::Languages "none";
END
[ -z "${UNPACK_FOR:-}" ] || cat >>"$root/apt/conf" <<END
APT::Architecture "$UNPACK_FOR";
APT::Architectures "$UNPACK_FOR";
Dir::State::status "/dev/null";
END
apt-get -c "$root/apt/conf" -qq update || true
apt-get -c "$root/apt/conf" -qq install --download-only --no-install-recommends "$@"
for package in "$root"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
rm -rf "$root/apt"

# A -dev package links libx.so to a file of another package, which the system may have already.
for link in "$root"/usr/lib/*/lib*.so; do
    [ -L "$link" ] || continue
    target=$(basename "$(dirname "$link")")/$(basename "$(readlink "$link")")
    for directory in "$root/usr/lib" "$root/lib" /usr/lib /lib; do
        [ ! -e "$directory/$target" ] || break
    done
    ln -sf "$directory/$target" "$link"
    case $directory in
    "$root"/*) cp "$link" "$root/runtime/$(objdump -p "$link" | sed -n 's/^ *SONAME *//p')" ;;
    esac
done
