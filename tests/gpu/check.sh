#!/bin/sh
# Check and time embtier's GPU tier on this machine's first visible GPU. Stores go in the current
# directory. It exits with 77 if there is no GPU. The steps' time limits add up to under 8 minutes.
set -u
here=$(dirname "$(realpath "$0")")
python=${PYTHON:-python3}
export EMBTIER_SCRATCH="$PWD" EMBTIER_BUILD="$here" PYTHONPATH="$here/python" PYTHONDONTWRITEBYTECODE=1
export LD_LIBRARY_PATH="$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
with_cxx="LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$here/lib/c++"

if ! message=$(env "$with_cxx" "$here/bin/gpu_targets" 100 10 2>&1); then
    echo "$message" | grep -v "^Case\|^100 keys"
    case $message in *"there is no GPU"*) exit 77 ;; *) exit 1 ;; esac
fi
nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>/dev/null

failed=0
summary=
note() { summary="$summary
  $1: $2"; }

# Takes a name, a limit in seconds, and the command.
step() {
    name=$1 limit=$2
    shift 2
    echo "== $name"
    timeout --kill-after 2 "$limit" env "$@"
    case $? in
    0) note "$name" passed ;;
    124 | 137) note "$name" "FAILED: not done in $limit s" && failed=1 ;;
    *) note "$name" FAILED && failed=1 ;;
    esac
}

tests=$here/bin/test_gpu_card
step "Reference model" 110 "$with_cxx" "$tests" -j4
step "Benchmarks" 130 "$with_cxx" "$here/bin/gpu_targets"

if timeout 20 "$python" -c 'import numpy, torch; assert torch.cuda.is_available()' 2>/dev/null; then
    step "PyTorch parity" 40 "$python" "$here/python/parity.py" cuda:0
    step "PyTorch benchmarks" 60 "$python" "$here/python/gpu_train.py"
else
    note PyTorch "skipped: $python has no NumPy, or no PyTorch for this GPU"
fi

if sanitizer=$(PATH=$PATH:/usr/local/cuda/bin && command -v compute-sanitizer); then
    for tool in memcheck racecheck; do
        step "compute-sanitizer $tool" 45 "$with_cxx" "$sanitizer" --tool $tool --target-processes all \
            --error-exitcode 1 "$tests" -j4 --filter 'gpu/@(each_optimizer|one_key|upsert|odd_widths)*'
    done
else
    note compute-sanitizer "skipped: it is not installed"
fi

echo "== Summary$summary"
exit $failed
