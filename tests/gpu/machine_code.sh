#!/bin/sh
# Check what nvcc makes of the kernels: none keeps values in local memory, and those that move rows
# use wide loads. Usage: machine_code.sh SOURCE_DIR NVCC
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$2" -std=c++17 -O2 -fmad=false -DNDEBUG -I"$1" -I"$1/api/c" -arch=sm_90 -Xptxas=-v -w -cubin \
    --keep --keep-dir "$work" -x cu "$1/tiers/gpu/kernels/entries.cuh" -o "$work/kernels" 2>"$work/log"

if grep -B1 'stack frame' "$work/log" | grep -B1 -E '(^| )[1-9][0-9]* bytes'; then
    echo "These kernels spill registers, or have arrays in local memory."
    exit 1
fi

# A float4 is v4.f32, or v4.b32. Four 16-bit weights are v2.u32 or v4.u16, and one is u16.
awk '
    /\.entry / { kernel = $0; sub(/.*\.entry _Z[0-9]+/, "", kernel); sub(/_entry.*/, "", kernel); seen[kernel] }
    /ld(\.global)?(\.nc)?\.v4\.[fb]32/ { floats[kernel]++ }
    /st(\.global)?(\.wb)?\.v4\.[fb]32/ { stores[kernel]++ }
    /ld(\.global)?(\.nc)?\.v4\.[ub]16|ld(\.global)?(\.nc)?\.v2\.[ub]32/ { halves[kernel]++ }
    /ld(\.global)?(\.nc)?\.[ub]16/ { single[kernel]++ }
    function need(kernel, what, count, least) {
        if (count >= least) return
        printf "%s has %d %s, but needs %d.\n", kernel, count, what, least
        failed = 1
    }
    END {
        need("gather", "128-bit loads", floats["gather"], 1)
        need("pool", "128-bit loads", floats["pool"], 4)
        need("pool", "64-bit loads", halves["pool"], 4)
        need("sum_runs", "128-bit loads", floats["sum_runs"], 4)
        need("sum_long_runs", "128-bit loads", floats["sum_long_runs"], 16)
        for (kernel in seen) {
            if (kernel !~ /_step$/) continue
            optimizers++
            need(kernel, "128-bit loads", floats[kernel], 5)
            need(kernel, "128-bit stores", stores[kernel], 4)
            need(kernel, "16-bit loads", single[kernel], 1)
        }
        need("the PTX", "optimizers", optimizers, 7)
        exit failed
    }' "$work"/*.ptx
echo "$(grep -c 'stack frame' "$work/log") kernels have no spills, and the wide loads are there."
