#!/bin/sh
# The long run of the fault tests, several at a time. Run it in the directory that holds them.
# CRASHES and KILLS set its size, EVERY=N tries one fault in N, and SEED picks other cases.
set -u
every=${EVERY:-1} kills=${KILLS:-1000}

commands() {
    sweep="test_sweep every=$every"
    echo "$sweep fault=crash crashes=${CRASHES:-100000}"
    echo "test_kills kills=$kills io=uring"
    echo "test_kills kills=$(((kills + 3) / 4)) io=uring pmem=1"
    echo "test_server_kills kills=$kills"
    echo "test_damage every=$every"
    echo "test_damage every=$every packing=1"
    echo "test_full_disk seeds=$((24 / every + 1))"
    echo "$sweep fault=crash seeds=2 pmem=1"
    echo "$sweep fault=crash seeds=2 pmem=1 versions=1"
    for script in versions=0 versions=1 packing=1; do
        echo "test_sweep every=$((5 * every)) fault=crash gpu=1 $script"
    done
    for fault in memory enomem eio short crash sync full capacity emfile enospc; do
        echo "$sweep fault=$fault versions=1"
        echo "$sweep fault=$fault packing=1"
    done
    for fault in memory enomem eio short; do echo "$sweep fault=$fault"; done
    for fault in sync full capacity emfile enospc; do echo "$sweep fault=$fault seeds=2"; done
}

# The kills mostly wait for the disk, so more tests run at once than there are cores.
commands | xargs -P $(($(nproc) + 1)) -I COMMAND \
    sh -c "./COMMAND seed=${SEED:-1} || { echo 'FAILED: COMMAND'; exit 1; }"
