#!/bin/sh
# Run ctest in a build. Unlike ctest alone, this fails if every test was skipped, and if a filter
# missed one of the tests that MUST_PASS names.
# Usage: [MUST_PASS="NAME..."] ctest.sh BUILD [FLAG...]
set -euf
cd "$1"
shift
log=$(mktemp)
trap 'rm -f "$log"' EXIT
ctest --output-on-failure --no-tests=error --output-log "$log" "$@"
for name in ${MUST_PASS:-.*}; do
    grep -qE "Test +#[0-9]+: $name \.* +Passed" "$log" && continue
    echo "No test that matches '$name' ran and passed." >&2
    exit 1
done
