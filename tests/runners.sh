#!/bin/sh
# Show that the runners of the C tests fail when nothing ran. Usage: runners.sh CRITERION_PROGRAM
set -eu
here=$(dirname "$(realpath "$0")")
work=$(mktemp -d "$PWD/runners-XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"

# Takes the words to expect, then a command that must fail.
fails() {
    words=$1
    shift
    ! "$@" >out 2>&1 && grep -qF "$words" out && return
    cat out
    echo "FAILED: $* should fail with '$words'."
    exit 1
}

fails "No test ran" "$1" --filter 'absent/*'

cat >CTestTestfile.cmake <<'END'
add_test(passes true)
add_test(skips sh -c "exit 77")
set_tests_properties(skips PROPERTIES SKIP_RETURN_CODE 77)
END
unset MUST_PASS
MUST_PASS=passes sh "$here/ctest.sh" . >out
fails "No tests were found" sh "$here/ctest.sh" . -R absent
fails "No test that matches" sh "$here/ctest.sh" . -R skips
fails "matches 'absent'" env MUST_PASS="passes absent" sh "$here/ctest.sh" .
