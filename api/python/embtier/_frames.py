"""Hands the columns of arrays and data frames to the trace reader of `tierbench`, for `plan`.

The values are only laid out, in the blocks that tools/workload/trace/blocks.c describes. What an id
is, and which are wrong, is decided there. This module recognizes pandas, Arrow and Polars by their
attributes, and imports none of them.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np

from ._arrays import Array

_BLOCK_CELLS = 1 << 16
_LISTS = (list, tuple, set, np.ndarray)
_TEXTS = str | bytes | Decimal | UUID


def _frame_names(ids: Any) -> list[Any] | None:
    """Return a data frame's column names, or None if `ids` is not a data frame."""
    if isinstance(ids, Mapping):
        return list(ids)
    names = getattr(ids, "column_names", getattr(ids, "columns", None))
    return list(names) if names is not None else getattr(getattr(ids, "dtype", None), "names", None)


def _as_column(values: Any) -> Any:
    return np.fromiter(values, object, len(values)) if isinstance(values, Sequence) else values


def _pick(part: Any, wanted: Sequence[Any] | None) -> dict[Any, Any]:
    """Return the wanted columns, by name."""
    names = _frame_names(part)
    if names is None:
        part = np.asarray(part, dtype=object) if isinstance(part, Sequence) else part
        if not hasattr(part, "__array__"):
            raise TypeError(f"ids must be an array or a data frame, not {type(part).__name__}")
        if getattr(part, "ndim", 1) == 1 and wanted is None:
            return {"ids": part}
        part = np.asanyarray(part)
        if wanted is None:
            return {"ids": part.ravel()}
        if part.ndim != 2:
            raise ValueError(f"columns= needs a data frame or a 2-D array, not {part.ndim}-D")
        names, part = list(range(part.shape[1])), part.T
    # Take all columns except a pandas index, which a Parquet file may hold as a column.
    if wanted is None:
        saved = getattr(getattr(part, "schema", None), "pandas_metadata", None) or {}
        wanted = [name for name in names if name not in saved.get("index_columns", ())]
    for name in wanted:
        if names.count(name) != 1:
            found = "several columns" if name in names else "no column"
            raise ValueError(f"ids has {found} {name!r}; it has {', '.join(map(repr, names))}")
    picked = {n: _as_column(part[n]) for n in wanted}
    if not all(isinstance(column, Sized) for column in picked.values()):
        raise TypeError("ids has a single value where a column belongs; make rows a data frame")
    if len({len(column) for column in picked.values()}) != 1:
        raise ValueError("ids needs one or more columns, all of one length")
    return picked


def parts_of(ids: Any, columns: Sequence[Any] | None) -> Iterator[dict[Any, Any]]:
    """Yield the columns of an array or a frame, or of each one that an iterable yields."""
    if isinstance(ids, str | bytes):
        raise TypeError("ids must be an array or a data frame; 'tierbench plan' reads files")
    whole = hasattr(ids, "__array__") or _frame_names(ids) is not None
    if isinstance(ids, Sequence):
        # A list of numbers, texts or rows is one array. A list of arrays or frames is many parts.
        whole = not ids or isinstance(ids[0], Sequence) or not isinstance(ids[0], Sized)
    for part in [ids] if whole or not isinstance(ids, Iterable) else ids:
        yield _pick(part, columns)


@dataclass
class _Column:
    kind: str
    values: Array  # Numbers, or where each text ends.
    text: bytes = b""
    ends: Array | None = None  # Where each row's values end, unless each row has one.
    is_list: bool = False


def _is_missing(value: object) -> bool:
    # pandas' NA is recognized by its type's name, because comparing it does not return a bool.
    return type(value).__name__ in ("NoneType", "NAType") or value != value  # noqa: PLR0124


def _of_numbers(array: Array) -> _Column:
    if array.dtype.kind == "f":
        return _Column(f"float{8 * min(array.itemsize, 8)}", array.astype(np.float64))
    return _Column("uint64" if array.dtype.kind == "u" else "int64", array.astype(np.int64))


def _of_scalars(values: list[Any]) -> _Column:
    types = set(map(type, values))
    for kind in types:
        if not issubclass(kind, _TEXTS | int | float | np.integer | np.floating):
            return _Column(kind.__name__, np.empty(0))
    if not any(issubclass(kind, _TEXTS) for kind in types):
        has_floats = any(issubclass(kind, float | np.floating) for kind in types)
        if has_floats or -(2**63) <= min(values, default=0) <= max(values, default=0) < 2**63:
            return _of_numbers(np.array(values, None if has_floats else np.int64))
    texts = [value if isinstance(value, bytes) else str(value).encode() for value in values]
    ends = np.cumsum(list(map(len, texts)), dtype=np.int64)
    return _Column("bytes" if types == {bytes} else "text", ends, b"".join(texts))


def _items(cell: Any) -> list[Any]:
    """Return the values in a cell that are not missing, with lists flattened."""
    if not isinstance(cell, _LISTS):
        return [] if _is_missing(cell) else [cell]
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "iu":
        return list(cell.ravel().tolist())
    return [value for item in cell for value in ((item,) if type(item) is int else _items(item))]


def _encode(column: Any) -> _Column:
    has_gaps = column.null_count if hasattr(column, "to_pylist") else np.ma.is_masked(column)
    is_arrow_list = hasattr(getattr(column, "type", None), "value_field")
    array = np.empty(0, object) if is_arrow_list else np.asarray(column)
    # NumPy turns integers with missing values into floats, so such a column is read as a list. That
    # would widen small floats, and hide that they may have been rounded.
    is_exact = array.dtype.kind in "iub" or (array.dtype.kind == "f" and array.itemsize < 8)
    if is_exact and array.ndim == 1 and not has_gaps:
        return _of_numbers(array)
    if array.dtype.kind in "mM":
        return _Column(str(array.dtype), np.empty(0))
    listing = next(filter(None, (getattr(column, n, None) for n in ("to_pylist", "to_list"))), None)
    cells = listing() if listing else column.tolist()
    if set(map(type, cells)) <= {int, str}:
        return _of_scalars(cells)
    rows = list(map(_items, cells))
    encoded = _of_scalars(list(itertools.chain.from_iterable(rows)))
    encoded.ends = np.cumsum(list(map(len, rows)), dtype=np.int64)
    encoded.is_list = any(isinstance(cell, _LISTS) for cell in cells)
    return encoded


def blocks_of(part: dict[Any, Any]) -> Iterator[bytes]:
    """Yield the blocks of one part, each with about _BLOCK_CELLS cells."""
    step, total = max(_BLOCK_CELLS // len(part), 1), len(next(iter(part.values())))
    for start in range(0, total, step):
        headers, pieces = [], []
        for name, whole in part.items():
            # Without iloc, pandas could read the slice as labels and not as positions.
            column = _encode(getattr(whole, "iloc", whole)[start : start + step])
            pieces += [b"" if column.ends is None else column.ends.tobytes()]
            pieces += [column.values.tobytes(), column.text, bytes(-len(column.text) % 8)]
            headers.append(
                {
                    "name": str(name),
                    "kind": column.kind,
                    "has_ends": column.ends is not None,
                    "is_list": column.is_list,
                    "values": len(column.values),
                    "text_bytes": len(column.text),
                }
            )
        rows, size = min(step, total - start), sum(map(len, pieces))
        header = json.dumps({"rows": rows, "bytes": size, "columns": headers}).encode()
        yield b"".join([b"\x93COLUMNS", header, b"\n", *pieces])
