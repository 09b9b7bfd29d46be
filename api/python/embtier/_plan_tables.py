"""Hands the `tables` argument of `plan` to `tierbench`, which checks it."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import _optimizers, _values
from ._values import Path

# A dict of tables by name, or the path of a JSON file or of a store.
Tables: TypeAlias = Mapping[str, Mapping[str, Any]] | Path
_Source: TypeAlias = dict[str, dict[str, Any]] | str


def _source(tables: Any) -> _Source:
    if not isinstance(tables, Mapping):
        return os.fsdecode(_values.path("tables", tables))
    if not all(isinstance(n, str) and isinstance(t, Mapping) for n, t in tables.items()):
        raise TypeError("tables must map each name to a dict, as in {'item': {'dim': 64}}")
    copy = {name: {str(k).lower(): v for k, v in table.items()} for name, table in tables.items()}
    for table in copy.values():
        if "columns" in table:
            given = table["columns"]
            table["columns"] = (
                list(given) if np.iterable(given) and type(given) is not str else [given]
            )
    return copy


def sources_of(tables: Tables | Sequence[Tables] | None) -> list[_Source]:
    if tables is None:
        return []
    return list(map(_source, tables if isinstance(tables, list | tuple) else [tables]))


def columns_of(sources: list[_Source]) -> list[Any] | None:
    """Return the columns that the tables read, or None if only `tierbench` will know."""
    columns: dict[str, list[Any]] = {}
    for source in sources:
        if isinstance(source, str):
            return None
        for name, table in source.items():
            columns[name] = table.get("columns", columns.get(name, [name]))
    return list(dict.fromkeys(column for each in columns.values() for column in each)) or None


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, _optimizers.Optimizer):
        return _optimizers.as_json(value)
    raise TypeError(f"tables holds a {type(value).__name__}; its values are names and numbers")


def flags_of(sources: list[_Source], names: list[Any], folder: str) -> list[str]:
    """Write each dict to a file in folder, with its columns by number, and return the flags."""
    numbers = {name: number for number, name in enumerate(names, 1)}
    flags = []
    for index, source in enumerate(sources):
        path = source if isinstance(source, str) else os.path.join(folder, f"{index}.json")
        flags.append(f"--tables={path}")
        if isinstance(source, str):
            continue
        for table in source.values():
            if "columns" in table:
                table["columns"] = [numbers.get(column, column) for column in table["columns"]]
        with open(path, "w") as file:
            json.dump(source, file, default=_plain)
    return flags
