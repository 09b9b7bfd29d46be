#!/bin/sh
# Run the PMEM tests in a QEMU guest that has an NVDIMM and no network. guest.sh is its init.
# Usage: pmem.sh TEST_BUILD DIRECTORY
set -eu
tests=$(realpath "$1")/tests
work=$(realpath -m "$2")
root=$work/root

if [ ! -e "$root/complete" ]; then
    echo "Unpacking Debian's kernel and tools into $root"
    UNPACK_FOR=amd64 sh cmake/unpack.sh "$root" linux-image-amd64 busybox-static kmod ndctl daxctl \
        e2fsprogs
    touch "$root/complete"
fi

run=$work/run
trap 'rm -rf "$run"' EXIT
rm -rf "$run"
guest=$run/guest
mkdir -p "$guest/bin" "$guest/lib" "$guest/lib64"
cp tests/platforms/guest.sh "$guest/init"
chmod +x "$guest/init"
for name in bin/busybox bin/kmod usr/bin/ndctl usr/bin/daxctl sbin/mke2fs; do
    cp "$root/$name" "$guest/bin"
done
ln -s busybox "$guest/bin/sh"
for name in depmod modprobe; do ln -s kmod "$guest/bin/$name"; done
cp "$tests/test_nvdimm" "$tests/test_engine_tiers" "$tests/test_kills" "$guest/bin"

# The PMEM libraries are loaded by name, so ldd does not list them. It takes each other library from
# this machine, or else from the unpacked packages.
for name in libmemkind.so.0 libpmem.so.1; do cp "$(${CC:-cc} -print-file-name=$name)" "$guest/lib"; done
triplet=x86_64-linux-gnu
LD_LIBRARY_PATH=/usr/lib/$triplet:/lib/$triplet:$root/usr/lib/$triplet:$root/lib/$triplet \
    ldd "$guest"/bin/* "$guest"/lib/* 2>/dev/null | sed -n 's/.* => \(.*\) (0x.*/\1/p' | sort -u |
    while read -r library; do cp "$library" "$guest/lib"; done
cp /lib64/ld-linux-x86-64.so.2 "$guest/lib64"

for name in crypto/crc32c_generic.ko lib/crc16.ko fs/mbcache.ko fs/jbd2 fs/ext4 drivers/virtio \
    drivers/block/virtio_blk.ko drivers/nvdimm drivers/dax drivers/acpi/nfit; do
    (cd "$root" && cp -r --parents lib/modules/*/kernel/$name "$guest")
done
(cd "$root" && cp --parents lib/modules/*/modules.* "$guest")
(cd "$guest" && find . | bin/busybox cpio -o -H newc 2>/dev/null) >"$run/initramfs"
truncate -s 1G "$run/nvdimm" "$run/disk"

# Takes the argument of the guest's init, and the line that it prints if all went well. QEMU exits when
# the guest resets or panics, so only the NVDIMM and the disk reach the second boot.
boot() {
    qemu-system-x86_64 -accel tcg -cpu max -nodefaults -nic none -display none -serial stdio \
        -no-reboot -machine pc,nvdimm=on -m 1G,slots=2,maxmem=4G \
        -object memory-backend-ram,id=ram,size=1G -numa node,nodeid=0,cpus=0,memdev=ram \
        -object memory-backend-file,id=pmem,share=on,mem-path="$run/nvdimm",size=1G,align=128M \
        -numa node,nodeid=1 -device nvdimm,memdev=pmem,node=1 \
        -drive file="$run/disk",format=raw,if=virtio,cache=unsafe \
        -kernel "$root"/boot/vmlinuz-* -initrd "$run/initramfs" \
        -append "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off -- $1" </dev/null |
        tee "$run/console"
    grep -q "$2" "$run/console" || { echo "The PMEM check failed in the $1 boot." >&2 && exit 1; }
}
boot first 'reboot: Restarting system'
boot second 'All the PMEM checks passed'
