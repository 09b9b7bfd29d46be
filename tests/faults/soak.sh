#!/bin/sh
# The long run of the fault tests, two at a time. Run it in the directory that holds them.
# CRASHES and KILLS set its size, EVERY=N tries one fault in N, and SEED picks other cases.
set -u
seed=${SEED:-1} every=${EVERY:-1}

./test_sweep fault=crash seed="$seed" every="$every" crashes="${CRASHES:-100000}" &
crashes=$!

status=0
./test_kills kills="${KILLS:-1000}" seed="$seed" io=uring || status=1
./test_kills kills=$(((${KILLS:-1000} + 3) / 4)) seed="$seed" io=uring pmem=1 || status=1
./test_server_kills kills="${KILLS:-1000}" seed="$seed" || status=1
./test_sweep fault=crash seed="$seed" every="$every" seeds=2 pmem=1 || status=1
./test_damage seed="$seed" every="$every" || status=1
./test_damage seed="$seed" every="$every" packing=1 || status=1
./test_full_disk seed="$seed" seeds=$((24 / every + 1)) || status=1
./test_sweep fault=crash seed="$seed" every="$every" seeds=2 pmem=1 versions=1 || status=1
for script in versions=0 versions=1 packing=1; do
    ./test_sweep fault=crash seed="$seed" every=$((5 * every)) gpu=1 $script || status=1
done
for fault in crash sync full capacity emfile enospc short eio enomem memory; do
    ./test_sweep fault=$fault seed="$seed" every="$every" versions=1 || status=1
    ./test_sweep fault=$fault seed="$seed" every="$every" packing=1 || status=1
done
for fault in sync full capacity emfile enospc; do
    ./test_sweep fault=$fault seed="$seed" every="$every" seeds=2 || status=1
done
for fault in short eio enomem memory; do
    ./test_sweep fault=$fault seed="$seed" every="$every" || status=1
done
wait $crashes || status=1
exit $status
