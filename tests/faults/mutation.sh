#!/bin/sh
# A mutation test of the fault tests. Each sync in the library's source, and each check for a read
# that raced with a write, is removed in turn, and a test must then fail.
#
#   mutation.sh SOURCE_DIRECTORY MUTANT_SWEEP MUTANT_RACES
set -eu
cd "$1"
sweep=$2 races=$3
check_failed=3 race_checks=3

sites=$(find api/c base engine tiers -name '*.c' | sort | while read -r name; do
    awk -v list=1 -v name="$name" -f tests/faults/mutate.awk "$name"
done)
if [ "$(echo "$sites" | grep -c '^race')" != $race_checks ] || ! echo "$sites" | grep -q '^sync'; then
    echo "The patterns in mutate.awk no longer match the source. They find: $sites"
    exit 1
fi

# Seed 2 has a disk without links, so snapshots copy. A sample of the crashes is enough for most.
try() {
    case $1 in
    sync) MUTANT=$2 "$sweep" fault=crash seed=2 every=16 &&
        MUTANT=$2 "$sweep" fault=crash seed=2 every=16 versions=1 &&
        MUTANT=$2 "$sweep" fault=crash seed=2 ;;
    race) MUTANT=$2 "$races" ;;
    esac
}

# With nothing removed the mutants must pass, or their failures would show nothing.
MUTANT=none "$sweep" fault=crash seed=2 every=16
MUTANT=none "$sweep" fault=crash seed=2 every=16 versions=1
MUTANT=none "$races"

echo "$sites" | {
    missed=0
    while read -r kind site; do
        status=0
        output=$(try "$kind" "$site" 2>&1) || status=$?
        if [ $status = $check_failed ]; then
            echo "caught $site: $(echo "$output" | tail -n 2 | sed -n '1s/^[^ ]* //p')"
        elif echo "$output" | grep -q 'Assertion .* failed'; then
            # The library's own assertion may see the fault before the test's check does.
            echo "caught $site: $(echo "$output" | grep -o 'Assertion .* failed')"
        else
            echo "MISSED $site, with exit status $status: $output"
            missed=1
        fi
    done
    exit $missed
}
