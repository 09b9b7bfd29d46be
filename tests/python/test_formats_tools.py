"""What the tests of import and export share."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import embtier
from embtier._c import installed_file

PROGRAM = installed_file("bin/embtier")


def attempt(arguments, **options):
    command = [PROGRAM, *map(str, arguments), "--json"]
    return subprocess.run(command, capture_output=True, timeout=100, **options)


def run(*arguments, **options):
    """Return the report, with standard error as its notes."""
    result = attempt(arguments, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"notes": result.stderr.decode()}


def write(path, content):
    """Write text, bytes or an array's bytes, and return the path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = content.tobytes()
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def refused(cause, *arguments, status=1, **options):
    """The command must fail for that cause, and change no file in the current folder."""
    before = files_in(".")
    result = attempt(arguments, **options)
    assert result.returncode == status, result.stderr
    assert cause in (json.loads(result.stdout)["error"] if status == 1 else result.stderr.decode())
    assert files_in(".") == before


def read(path, name="t"):
    with embtier.open(path, readonly=True) as store:
        keys, state = store[name].export(state=True)
    (options,) = [table for table in run("info", path)["tables"] if table["name"] == name]
    return SimpleNamespace(keys=keys, state=state, options=options)


def rows_of(path, name="t"):
    with embtier.open(path, readonly=True) as store:
        return store[name].export()


def assert_same(actual, keys, rows):
    """Compare two tables: equal keys in any order, with rows of the same type and bits."""
    ours, theirs = np.argsort(actual[0]), np.argsort(keys)
    np.testing.assert_array_equal(actual[0][ours], keys[theirs])
    assert (actual[1].dtype, actual[1].shape) == (rows.dtype, rows.shape)
    assert actual[1][ours].tobytes() == rows[theirs].tobytes()
