#!/bin/sh
# The init of pmem.sh's guest. The first boot tests a DAX file system, and ends in a reset. The second
# tests what survived, and then makes the NVDIMM a KMEM node.
set -eu -o pipefail
export PATH=/bin
/bin/busybox --install -s /bin
trap 'poweroff -f' EXIT
mkdir -p /proc /sys /dev /tmp /dax /disk
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm
/bin/depmod
/bin/modprobe -a crc32c_generic ext4 virtio_pci virtio_blk nd_pmem dax_pmem device_dax kmem nfit

# Takes a Criterion program and a filter. The program itself fails if no test ran.
check() {
    echo "== $*"
    "$1" --filter "$2" -j1 --verbose --color=never 2>&1 | grep -v 'Test is disabled' | tee /tmp/log
    if grep -q SKIP /tmp/log; then echo "A test was skipped." && exit 1; fi
}

format() { /bin/mke2fs -q -F -t ext4 -b 4096 "$1"; }

if [ "$1" = first ]; then
    format /dev/vda
    mount -t ext4 /dev/vda /disk
    ndctl create-namespace -f -e namespace0.0 -m fsdax >/dev/null
    format /dev/pmem0
    mount -t ext4 -o dax /dev/pmem0 /dax
    export EMBTIER_SCRATCH=/dax
    check /bin/test_nvdimm 'dax/*'
    # Hot sets use no PMEM, and the comparison of hit rates would double the time.
    check /bin/test_engine_tiers '!(*hot_set*|*reload*|pmem/two_tiers_*)'
    echo "== /bin/test_kills"
    (cd /dax && test_kills kills=5 pmem=1)
    check /bin/test_nvdimm reset/before
    exit 1
fi

export EMBTIER_SCRATCH=/disk
mount -t ext4 /dev/vda /disk
mount -t ext4 -o dax /dev/pmem0 /dax
check /bin/test_nvdimm reset/after
umount /dax
ndctl create-namespace -f -e namespace0.0 -m devdax >/dev/null
daxctl reconfigure-device --mode=system-ram dax0.0 >/dev/null
check /bin/test_nvdimm 'kmem/*'
# The others that are left out here are about a directory, or about a machine with no node.
export EMBTIER_KMEM=1
check /bin/test_engine_tiers 'pmem/!(two_tiers_*|every_move_*|a_tier_that_cannot_*|an_absent_*|a_file_system_*)'
echo "All the PMEM checks passed."
