#!/bin/sh
# Make a Python environment, and install what it lacks of some dependency groups of pyproject.toml.
# Usage: venv.sh DIRECTORY GROUP...
set -eu
venv=$1
shift
if [ ! -x "$venv/bin/uv" ]; then
    ${PYTHON:-python3} -m venv "$venv"
    # uv unpacks while it downloads, which matters with PyTorch's gigabytes.
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "uv>=0.9.8"
fi
for group; do
    if [ "$group" = torch ] && ! ls -d "$venv"/lib/*/site-packages/torch >/dev/null 2>&1; then
        echo "Installing PyTorch into $venv: about 5 GB. TORCH=no leaves it out."
    fi
    set -- "$@" --group "$group"
    shift
done
"$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "$@"
