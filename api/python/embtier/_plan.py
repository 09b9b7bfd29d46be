"""`embtier.plan`, which runs `tierbench plan` and streams the ids to it through a pipe."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from . import _c, _frames, _plan_tables, _values
from ._errors import Error, InvalidError
from ._plan_tables import Tables
from ._values import Path, Size

_USAGE_STATUS = 2


def _sizes(name: str, sizes: Size | Iterable[Size] | None) -> str | None:
    if sizes is None:
        return None
    listed = sizes if isinstance(sizes, Iterable) and not isinstance(sizes, str) else [sizes]
    return ",".join(str(_values.size(name, size)) for size in listed)


def _path(name: str, path: Path | None) -> str | None:
    return None if path is None else os.fsdecode(_values.path(name, path))


def _with_python_names(message: str, names: Sequence[Any]) -> str:
    """Rewrite a message of the program so that it names arguments and columns as Python does."""
    message = re.sub(
        r"--list-separator '(.*?)=(space|none|.)'", r"list_separator={'\1': '\2'}", message
    )
    message = message.replace("--ids text", "key_type='text'")
    message = re.sub(r"(?<![\w/-])--([a-z][a-z-]*)", lambda m: m[1].replace("-", "_"), message)
    return re.sub(r"(?<=sorted by column )\d+", lambda m: repr(names[int(m[0]) - 1]), message)


def _groups(columns: str | int | Iterable[Any] | None) -> list[list[Any]]:
    """Return `columns` as lists of the columns that hold the same ids."""
    listed = [columns] if isinstance(columns, str | int) else () if columns is None else columns
    return [each if isinstance(each, list) else [each] for each in listed]


def _column_flags(
    names: list[Any], groups: list[list[Any]] | None, separators: str | Mapping[Any, str] | None
) -> list[str]:
    """Return the flags that describe the columns, by number because a name may hold a comma."""
    numbers = {str(name): str(number) for number, name in enumerate(names, 1)}
    joined = ",".join("+".join(numbers[str(name)] for name in group) for group in groups or ())
    picks = groups is not None and names != ["ids"]
    flags = [f"--columns={joined or f'1-{len(names)}'}"] if picks else []
    if not isinstance(separators, Mapping):
        return flags + [f"--list-separator={separators}"] * (separators is not None)
    return flags + [f"--list-separator={numbers.get(str(n), n)}={s}" for n, s in separators.items()]


def _feed(pipe: IO[bytes], parts: Iterable[dict[Any, Any]], names: list[Any]) -> None:
    # If the program exits early, its own message says why.
    with contextlib.suppress(BrokenPipeError):
        for part in parts:
            if set(part) != set(names):
                raise ValueError(f"the first part has {names}, but a later one has {list(part)}")
            pipe.writelines(_frames.blocks_of({name: part[name] for name in names}))
        pipe.close()


@contextlib.contextmanager
def _run_planner(flags: list[str], errors: IO[bytes]) -> Iterator["subprocess.Popen[bytes]"]:
    command = [_c.installed_file("bin/tierbench"), "plan", "--trace=-", "--json", *flags]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors)
    try:
        yield process
    finally:
        process.terminate()  # On SIGTERM a planner that is still running removes its scratch files.
        # Leaving the block closes the pipes, and waits for the process.
        with contextlib.suppress(BrokenPipeError), process:
            pass


def plan(
    ids: Any,
    *,
    dim: int | None = None,
    batch: int,
    tables: Tables | Sequence[Tables] | None = None,
    columns: str | int | Iterable[Any] | None = None,
    list_separator: str | Mapping[Any, str] | None = None,
    key_type: str = "int64",
    padding: int | None = None,
    mode: str = "lookup",
    optimizer: str = "sgd",
    dram: Size | Iterable[Size] | None = None,
    pmem: Size | Iterable[Size] | None = None,
    gpu: Size | Iterable[Size] | None = None,
    pmem_kind: str | None = None,
    policy: str | None = None,
    threads: int | None = None,
    target_hit_rate: float | None = None,
    target_ids_per_s: float | str | None = None,
    serve: bool = False,
    table_rows: int | None = None,
    commit_every: float | None = None,
    profile: Path | None = None,
    prices: Mapping[str, float] | str | None = None,
    currency: str | None = None,
    html: Path | None = None,
    verify: bool = False,
    dir: Path | None = None,
) -> dict[str, Any]:
    """Predict hit rate, speed, memory and cost at many sizes, as `tierbench plan --json` does.

    `ids` is an array, a data frame (pandas, Arrow, Polars or a dict of columns), or an iterable of
    those, in order of access. `columns` selects a frame's id columns by name, or a 2-D array's by
    index from 0, and a list within it holds columns of the same ids. A cell is an integer, text or
    a list of those, and missing values are skipped. `tables` describes several tables: it is a
    dict of them by name, the path of a JSON file or of a store, or a list of those. The other
    arguments are the flags of `tierbench plan`: see docs/guide/planning.md.
    """
    if key_type not in ("int64", "text"):
        raise ValueError(f"key_type is 'int64' or 'text', not {key_type!r}")
    groups, sources = _groups(columns), _plan_tables.sources_of(tables)
    if dim is None and not sources:
        raise TypeError("plan() needs dim, or tables that have theirs")
    if groups and sources:
        raise ValueError("with tables, each table names its own 'columns'; leave out columns")
    wanted = _plan_tables.columns_of(sources) if columns is None else [*itertools.chain(*groups)]
    parts = _frames.parts_of(ids, wanted)
    first = next(parts, {"ids": np.empty(0)})
    names = list(first)
    if isinstance(prices, Mapping):
        prices = ",".join(f"{tier}={price}" for tier, price in prices.items())
    options = {
        "ids": "text" if key_type == "text" else None,
        "padding": None if padding is None else _values.key("padding", padding),
        "dim": None if dim is None else _values.integer("dim", dim),
        "batch": _values.integer("batch", batch),
        "mode": mode,
        "optimizer": optimizer,
        "dram": _sizes("dram", dram),
        "pmem": _sizes("pmem", pmem),
        "gpu": _sizes("gpu", gpu),
        "pmem-kind": pmem_kind,
        "policy": policy,
        "threads": threads,
        "target-hit-rate": target_hit_rate,
        "target-ids-per-s": round(rate) if isinstance(rate := target_ids_per_s, float) else rate,
        "table-rows": table_rows,
        "commit-every": commit_every,
        "profile": _path("profile", profile),
        "prices": prices or None,
        "currency": currency,
        "html": _path("html", html),
        "dir": _path("dir", dir),
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    flags += ["--serve"] * _values.flag("serve", serve)
    flags += _column_flags(names, None if sources else groups, list_separator)
    flags += ["--verify"] * _values.flag("verify", verify)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        flags += _plan_tables.flags_of(sources, names, folder)
        errors = stack.enter_context(tempfile.TemporaryFile())
        process = stack.enter_context(_run_planner(flags, errors))
        assert process.stdin and process.stdout
        _feed(process.stdin, itertools.chain([first], parts), names)
        output, status = process.stdout.read(), process.wait()
        errors.seek(0)
        messages = re.findall(
            r"^tierbench[ a-z]*: (.*)", errors.read().decode(errors="replace"), re.M
        )

    messages = [re.sub(re.escape(folder) + r"/\d+\.json", "tables", line) for line in messages]
    notes = [_with_python_names(line.replace("standard input", "ids"), names) for line in messages]
    result: dict[str, Any] = json.loads(output) if output and status >= 0 else {}
    if "points" not in result:
        is_about_ids = bool(messages) and messages[-1].startswith("standard input")
        kind = InvalidError if status == _USAGE_STATUS or is_about_ids else Error
        raise kind(notes[-1] if status > 0 and notes else f"tierbench ended with status {status}")
    result["advice"] = _with_python_names(result["advice"], names)
    for warning in result["warnings"]:
        warning["message"] = _with_python_names(warning["message"], names)
    for message in notes + [warning["message"] for warning in result["warnings"]]:
        warnings.warn(message, stacklevel=2)
    return result
