#!/bin/sh
# Check and time embtier's GPU tier on this machine's first visible GPU. Stores go in the current
# directory. The steps' time limits add up to under 9 minutes.
#
# It exits with 0 if every step passed, with 77 if the machine has no card, and otherwise with 1.
# A step that cannot run fails, unless WITHOUT names its tool: WITHOUT="pytorch compute-sanitizer".
set -u
here=$(dirname "$(realpath "$0")")
python=${PYTHON:-python3}
export EMBTIER_SCRATCH="$PWD" EMBTIER_BUILD="$here" PYTHONPATH="$here/python" PYTHONDONTWRITEBYTECODE=1
export LD_LIBRARY_PATH="$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
with_cxx="LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$here/lib/c++"
tests=$here/bin/test_gpu_card
driver=$(cat "$here/driver" 2>/dev/null || echo "a driver for its CUDA version")
echo "This check needs $driver."

test_count=$(env "$with_cxx" "$tests" --list | awk '/^[^ ]+: [0-9]+ tests?$/ { n += $2 } END { print n + 0 }')
if [ "$test_count" = 0 ]; then
    echo "FAILED: $tests lists no tests."
    exit 1
fi

# CUDA gives the same error for an old driver as for no card, so this asks the system instead.
has_card() {
    nvidia-smi -L 2>/dev/null | grep -q '^GPU' && return
    ls /dev/nvidia[0-9]* >/dev/null 2>&1 && return
    # A card that has its driver but no device file belongs to another container or a guest.
    for device in /sys/bus/pci/devices/*; do
        grep -sqx 0x10de "$device/vendor" && grep -sq '^0x03' "$device/class" &&
            ! grep -sqxE 'DRIVER=(nvidia|vfio-pci)' "$device/uevent" && return
    done
    return 1
}

if ! message=$(timeout --kill-after 2 30 env "$with_cxx" "$here/bin/gpu_targets" 100 10 2>&1); then
    echo "$message" | grep -v "^Case\|^100 keys"
    case $message in
    *"there is no GPU"*)
        has_card || { echo "This machine has no card, so none of the $test_count tests ran." && exit 77; }
        echo "FAILED: this machine has a card, but CUDA cannot use it. It needs $driver."
        nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null
        ;;
    *) echo "FAILED: a first small run on the card failed, or was not done in 30 s." ;;
    esac
    exit 1
fi
nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>/dev/null

failed=0
summary=
log=$(mktemp)
trap 'rm -f "$log"' EXIT
note() {
    summary="$summary
  $1: $2"
    case $2 in FAILED*) failed=1 ;; esac
}

# Takes a name, a limit in seconds, and the command. Its output is shown, and kept in the log.
step() {
    name=$1 limit=$2
    shift 2
    echo "== $name"
    timeout --kill-after 2 "$limit" env "$@" >"$log" 2>&1
    status=$?
    cat "$log"
    case $status in
    0) note "$name" passed ;;
    124 | 137) note "$name" "FAILED: not done in $limit s" ;;
    *) note "$name" FAILED ;;
    esac
    return $status
}

# Takes a tool, and says whether the user left its steps out.
is_left_out() {
    case " ${WITHOUT:-} " in
    *" $1 "*) note "$1" "NOT RUN, as WITHOUT asks" ;;
    *) return 1 ;;
    esac
}

if step "Reference model" 110 "$with_cxx" "$tests" -j4 --color=never &&
    ! grep -q "Passing: $test_count " "$log"; then
    note "All $test_count tests" "FAILED: some were skipped"
fi
step "Benchmarks" 140 "$with_cxx" "$here/bin/gpu_targets"

if is_left_out pytorch; then
    :
elif step "Importing PyTorch" 40 "$python" -c 'import numpy, torch; torch.cuda.init()'; then
    step "PyTorch parity" 40 "$python" "$here/python/parity.py" cuda:0
    step "PyTorch gradients" 30 "$python" "$here/python/gradients.py" cuda:0
    step "PyTorch benchmarks" 70 "$python" "$here/python/gpu_train.py"
else
    note pytorch "FAILED: set PYTHON to one with NumPy and PyTorch for this card, or WITHOUT=pytorch"
fi

if is_left_out compute-sanitizer; then
    :
elif sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin && command -v compute-sanitizer); then
    for tool in memcheck racecheck; do
        step "compute-sanitizer $tool" 45 "$with_cxx" "$sanitizer" --tool $tool --target-processes all \
            --error-exitcode 1 "$tests" -j4 --filter 'gpu/@(each_optimizer|one_key|upsert|odd_widths|caches_keep)*'
    done
else
    note compute-sanitizer "FAILED: install it, or set WITHOUT=compute-sanitizer"
fi

echo "== Summary$summary"
exit $failed
