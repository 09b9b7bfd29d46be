#!/bin/sh
# Show that check.sh passes only if all its steps ran. Scripts stand in for the card and the tools.
set -eu
work=$(mktemp -d "$PWD/verdicts-XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir "$work/bin"
cp "$(dirname "$0")/check.sh" "$work/run"
cd "$work"

# Takes a program's name and its text.
stand_in() { printf '#!/bin/sh\n%s\n' "$2" >"bin/$1" && chmod +x "bin/$1"; }
# shellcheck disable=SC2016 # The stand-ins expand these.
{
    stand_in nvidia-smi 'echo "GPU 0: a card"'
    stand_in test_gpu_card '[ "$1" = --list ] && echo "gpu: ${LISTED:-3} tests" ||
        echo "Tested: ${PASSING:-3} | Passing: ${PASSING:-3} | Failing: 0"'
    stand_in gpu_targets '[ -z "${CUDA_ERROR:-}" ] || { echo "$CUDA_ERROR" && exit 1; }'
    stand_in python 'exit "${PYTHON_STATUS:-0}"'
    stand_in compute-sanitizer 'exit "${SANITIZER_STATUS:-0}"'
}

# Takes the exit status and the words to expect, then variables for the run.
expect() {
    expected=$1 words=$2 status=0
    shift 2
    env PATH="$work/bin:$PATH" PYTHON=python WITHOUT= "$@" sh run >out 2>&1 || status=$?
    [ $status = "$expected" ] && grep -qF "$words" out && return
    cat out
    echo "FAILED: with $*, the status is $status. It should be $expected, with '$words'."
    exit 1
}

expect 0 "racecheck: passed"
expect 1 "lists no tests" LISTED=0
expect 1 "some were skipped" PASSING=0
expect 1 "some were skipped" PASSING=2
expect 1 "CUDA cannot use it" CUDA_ERROR="there is no GPU to use (the driver is too old)"
expect 1 "a first small run" CUDA_ERROR="an illegal address"
expect 1 "PyTorch: FAILED: not done" PYTHON_STATUS=124
expect 1 "WITHOUT=pytorch" PYTHON=absent-python
expect 0 "pytorch: NOT RUN" PYTHON=absent-python WITHOUT=pytorch
expect 1 "memcheck: FAILED" SANITIZER_STATUS=1
rm bin/compute-sanitizer
command -v compute-sanitizer || expect 1 "WITHOUT=compute-sanitizer" CUDA_HOME="$work"
