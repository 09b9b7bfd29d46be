"""The reader of ids for `plan`: it turns arrays and data frames into int64 matrices, in chunks.

It recognizes pandas, Arrow and Polars by their attributes, and imports none of them.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from ._arrays import Array
from ._functions import hash_strings

_CHUNK_IDS = 1 << 20
# These rules are those of a trace file: text that spells an integer is that integer, and a numeral
# with an exponent is refused.
_NUMERAL = re.compile(
    r"\s*(?:([+-]?[0-9]{1,20})(?:\.0*)?|[+-]?[0-9]+(?:[.,][0-9]+)?[eE]\+[0-9]+)\s*"
)


def _is_missing(value: object) -> bool:
    # pandas' NA is recognized by its type's name, because comparing it does not return a bool.
    return type(value).__name__ in ("NoneType", "NAType") or value != value or value == ""  # noqa: PLR0124


def _number(name: str, value: Any) -> int:
    """Return a numeric id as a key. Values from 2^63 up wrap around, keeping their bits."""
    if isinstance(value, float | np.floating):
        exact = 2 ** (np.finfo(type(value)).nmant + 1)
        if not value.is_integer() or abs(value) >= exact:
            raise ValueError(
                f"{name} holds {value}, which is a fraction or may have been rounded; load ids as "
                "integers or text, and pick the id columns with columns="
            )
    elif not -(2**63) <= value < 2**64:
        raise ValueError(f"{name} holds {value}, which is over 64 bits; give such ids as text")
    return (int(value) + 2**63) % 2**64 - 2**63


def _read_text(name: str, text: str) -> int | str:
    numeral = _NUMERAL.fullmatch(text)
    if numeral and not numeral[1]:
        raise ValueError(
            f"{name} holds {text!r}, which has an exponent, so ids may have been rounded; export "
            "them again as whole numbers"
        )
    return int(numeral[1]) if numeral and -(2**63) <= int(numeral[1]) < 2**64 else text


def _keys_of_objects(name: str, values: list[Any], padding: int) -> Array:
    keys = np.full(len(values), padding, np.int64)
    places, texts = [], []
    for place, given in enumerate(values):
        value = _read_text(name, given) if isinstance(given, str) else given
        if isinstance(value, str | bytes) and value:
            places.append(place)
            texts.append(value)
        elif isinstance(value, list | tuple | np.ndarray):
            raise TypeError(f"{name} holds lists; give each id a row of its own, as explode() does")
        elif not _is_missing(value):
            if not isinstance(value, int | float | np.integer | np.floating):
                raise TypeError(f"{name} holds a {type(value).__name__}; ids are integers or text")
            keys[place] = _number(name, value)
    keys[places] = hash_strings(texts)
    return keys


def _keys(name: str, column: Any, padding: int) -> Array:
    """Return a column as int64 keys, with `padding` for each missing value."""
    array = np.asarray(column)
    has_gaps = column.null_count if hasattr(column, "to_pylist") else np.ma.is_masked(column)
    if array.dtype.kind in "iu" and not has_gaps:
        return array.astype(np.int64)
    # tolist() would widen these floats, and hide that they may have been rounded.
    if array.dtype.kind == "f" and array.itemsize < 8:
        return _keys_of_objects(name, list(array), padding)
    # NumPy turns integers with missing values into floats, so the column is read as a list.
    listing = next(filter(None, (getattr(column, n, None) for n in ("to_pylist", "to_list"))), None)
    return _keys_of_objects(name, listing() if listing else column.tolist(), padding)


def _frame_names(ids: Any) -> list[Any] | None:
    """Return a data frame's column names, or None if `ids` is not a data frame."""
    if isinstance(ids, Mapping):
        return list(ids)
    names = getattr(ids, "column_names", getattr(ids, "columns", None))
    return list(names) if names is not None else getattr(getattr(ids, "dtype", None), "names", None)


def _as_column(values: Any) -> Any:
    return np.asarray(values, dtype=object) if isinstance(values, Sequence) else values


def _pick(part: Any, wanted: Sequence[Any] | None) -> dict[str, Any]:
    """Return the wanted columns, each under the name that error messages use for it."""
    names = _frame_names(part)
    if names is None:
        part = _as_column(part)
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
    picked = {f"column {n!r}": _as_column(part[n]) for n in wanted}
    if not all(isinstance(column, Sized) for column in picked.values()):
        raise TypeError("ids has a single value where a column belongs; make rows a data frame")
    if len({len(column) for column in picked.values()}) != 1:
        raise ValueError("ids needs one or more columns, all of one length")
    return picked


def parts_of(ids: Any, columns: Sequence[Any] | None) -> Iterator[dict[str, Any]]:
    """Yield the columns of an array or a frame, or of each one that an iterable yields."""
    if isinstance(ids, str | bytes):
        raise TypeError("ids must be an array or a data frame; 'tierbench plan' reads files")
    whole = hasattr(ids, "__array__") or _frame_names(ids) is not None
    if isinstance(ids, Sequence):
        # A list of numbers, texts or rows is one array. A list of arrays or frames is many parts.
        whole = not ids or isinstance(ids[0], Sequence) or not isinstance(ids[0], Sized)
    for part in [ids] if whole or not isinstance(ids, Iterable) else ids:
        yield _pick(part, columns)


def matrices_of(part: dict[str, Any], padding: int) -> Iterator[Array]:
    """Yield the keys of one part as matrices of about _CHUNK_IDS ids, one column per id column."""
    step = max(_CHUNK_IDS // len(part), 1)
    for start in range(0, len(next(iter(part.values()))), step):
        # Without iloc, pandas could read the slice as labels and not as positions.
        slices = {n: getattr(c, "iloc", c)[start : start + step] for n, c in part.items()}
        yield np.stack([_keys(name, column, padding) for name, column in slices.items()], axis=1)
