#!/bin/sh
# Install the wheel given into a clean environment outside the checkout, and use it as a user would.
set -eu
wheel=$(realpath "$1")
work=$(realpath "$(mktemp -d)")
trap 'rm -rf "$work"' EXIT
for page in README.md docs/guide/python.md; do
    awk '/^```python$/ { inside = 1; next } inside && /^```$/ { exit } inside' $page \
        >"$work/$(basename $page .md)_example.py"
done
cd "$work"
unset PYTHONPATH EMBTIER_BUILD
${PYTHON:-python3} -m venv venv
PATH=$work/venv/bin:$PATH
pip install --quiet --disable-pip-version-check "$wheel"

package=$(python -c 'import embtier; print(embtier.__path__[0])')
test -f "$package/py.typed"
test -f "$package/torch/__init__.py"
if ldd "$package"/lib/*.so "$package"/bin/* | grep '=>' | grep -vF "$work/" |
    grep -vE '^\s*lib(c|m|z|dl|pthread)\.so'; then
    echo "the wheel leaves the libraries above to the system" >&2
    exit 1
fi
if nm -D --undefined-only "$package/lib/libembtier.so" | grep __assert_fail; then
    echo "the wheel's library was built with assertions, so it can abort" >&2
    exit 1
fi

for example in *_example.py; do
    test -s "$example" || { echo "$example: the page has no Python block" >&2; exit 1; }
    mkdir "${example%.py}"
    (cd "${example%.py}" && python -W error "../$example")
done
python -c 'import embtier
with embtier.open("store") as store: store.create_table("t", 1).upsert(7, [1])'
embtier verify store
tierbench run --keys 20000 --zipf 1.05 --batches 20 --dim 16 --batch 1024 --dram 1MiB --json |
    python -c 'import json, sys; assert json.load(sys.stdin)["ids"] == 20 * 1024'
if tierbench compare --peers libcuckoo 2>message || ! grep -q 'libcuckoo is missing' message; then
    echo "tierbench compare did not say that its peer is missing" >&2
    exit 1
fi
echo "The wheel works in a clean environment."
