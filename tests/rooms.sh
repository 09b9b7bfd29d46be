#!/bin/sh
# Check that includes point down the rooms of docs/internals/architecture.md.
# Any room may use embtier.h.
cd "$(dirname "$0")/.." || exit
status=0

# Takes a pattern of what may not be included, and the rooms where that holds.
forbid() {
    pattern="^ *# *include *[\"<](\.\./|$1)"
    shift
    grep -rnIE "$pattern" "$@"
    case $? in
    0) status=1 ;;
    2) exit 2 ;; # A room that is gone must not pass for a clean one.
    esac
}

top='api/|tools/|planner/|bench/|examples/|tests/|options\.h'
forbid "$top|engine/|tiers/|policy/|ops/" base
forbid "$top|engine/|tiers/|ops/" policy
forbid "$top|engine/|tiers/|policy/" ops
forbid "$top|engine/" tiers
forbid "$top" engine
forbid 'tools/|planner/|bench/|examples/|tests/' api/c
forbid 'api/|tests/|options\.h|engine/|tiers/|policy/|ops/|base/' tools planner bench examples

test $status = 0 || echo "These includes point up, or past embtier.h into the library." >&2
exit $status
