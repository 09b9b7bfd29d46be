"""The reading of Arrow, pandas and Polars columns: of strings, and of lists.

None of those packages is imported here. A caller who passes a column has imported its package.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np

from ._arrays import Array, is_tensor, offsets_of
from ._texts import Texts

_VIEWS = "string_view", "binary_view"


def _arrow(value: Any) -> Any:
    """Return an Arrow column, or a pandas column that Arrow holds, as one Array. Otherwise None."""
    if (pyarrow := sys.modules.get("pyarrow")) is None:
        return None
    if pandas := sys.modules.get("pandas"):
        array = value.array if isinstance(value, pandas.Series | pandas.Index) else value
        if isinstance(array, pandas.arrays.ArrowExtensionArray):
            value = array.__arrow_array__()
    if isinstance(value, pyarrow.ChunkedArray):
        value = value.chunk(0) if value.num_chunks == 1 else value.combine_chunks()
    if isinstance(value, pyarrow.DictionaryArray):
        return _arrow(value.dictionary).take(value.indices)
    if not isinstance(value, pyarrow.Array):
        return None
    # pyarrow can neither filter nor take from views, which Polars exports.
    return value.cast("large_binary") if str(value.type) in _VIEWS else value


def _polars_type(value: Any) -> str | None:
    """Return the name of a Polars Series's type, such as "List". Otherwise None."""
    polars = sys.modules.get("polars")
    return type(value.dtype).__name__ if polars and isinstance(value, polars.Series) else None


def texts(name: str, value: Any) -> Texts | None:
    """Return the texts of an Arrow or Polars column of strings, and None for anything else.

    Arrow's bytes are not copied, unless they are in several chunks, in views or in a dictionary.
    """
    if (array := _arrow(value)) is not None:
        _refuse_nulls(name, array.null_count)
        if not str(array.type).removeprefix("large_").startswith(("string", "binary")):
            return None
        if not len(array):
            return Texts.of([])
        array = array.cast("large_binary")
        _, offset_buffer, data = array.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, 8 * array.offset)
        own = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
        return Texts(own, offsets - offsets[0])
    if (kind := _polars_type(value)) is not None:
        _refuse_nulls(name, value.null_count())
        if kind in ("String", "Categorical", "Enum"):
            strings = value.cast(str).str
            data = np.frombuffer(strings.join("").cast(bytes).item(), np.uint8)
            return Texts(data, offsets_of(strings.len_bytes().to_numpy()))
    return None


def _refuse_nulls(name: str, count: int) -> None:
    if count:
        raise ValueError(f"{name} has {count:,} nulls, which name no row; drop or fill them first")


def is_list_column(value: Any) -> bool:
    """Return whether this is a column with a list in each row. Nested Python lists are not."""
    if type(value) is np.ndarray:
        if value.dtype != object:
            return False
    elif isinstance(value, list | tuple) or is_tensor(value):
        return False
    elif (array := _arrow(value)) is not None:
        return _holds_lists(array)
    elif (kind := _polars_type(value)) is not None:
        return kind in ("List", "Array")
    return (
        getattr(value, "dtype", None) == np.object_ and value.ndim == 1 and begins_with_list(value)
    )


def _holds_lists(array: Any) -> bool:
    return "list" in str(array.type).partition("<")[0]


def begins_with_list(rows: Iterable[Any]) -> bool:
    """Return whether the first row that is not missing is a list or an array."""
    return next((_is_list(row) for row in rows if not _is_missing(row)), False)


def _is_list(item: object) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _is_missing(item: object) -> bool:
    if isinstance(item, float):
        return math.isnan(item)
    return item is None or item is getattr(sys.modules.get("pandas"), "NA", None)


def _flatten(name: str, value: Any) -> tuple[Any, Array, Array]:
    """Return the items of all lists as one column, each list's length, and which items are there.

    A missing list has no items.
    """
    if (array := _arrow(value)) is not None and _holds_lists(array):
        items = _arrow(array.flatten())
        return items, np.asarray(array.value_lengths().fill_null(0)), np.asarray(items.is_valid())
    if (kind := _polars_type(value)) in ("List", "Array"):
        lists = value.arr.to_list() if kind == "Array" else value
        lengths = lists.list.len().fill_null(0)
        items = lists.filter(lengths > 0).explode()
        return items, lengths.to_numpy(), items.is_not_null().to_numpy()
    items, sizes = [], []
    for index, row in enumerate([value] if isinstance(value, str | bytes) else value):
        if _is_list(row):
            items += row.tolist() if hasattr(row, "tolist") else row
            sizes.append(len(row))
        elif _is_missing(row):
            sizes.append(0)
        else:
            raise TypeError(
                f"with no offsets, {name} must have a list for each bag, but item {index} is of "
                f"type {type(row).__name__}; pass offsets, or a column of lists"
            )
    if set(map(type, items)) <= {int, str, bytes}:
        return items, np.array(sizes, np.int64), np.ones(len(items), np.bool_)
    return items, np.array(sizes, np.int64), np.array([not _is_missing(x) for x in items])


def _kept(items: Any, kept: Array) -> Any:
    if not kept.any():  # A column with no items may have any type.
        return []
    if kept.all():
        return items
    return list(compress(items, kept)) if isinstance(items, list) else items.filter(kept)


def bags(name: str, lists: Any, weights: Any) -> tuple[Any, Array, Any]:
    """Turn a list for each bag into (ids, offsets, weights), with the ids as one flat column.

    A missing list is an empty bag. A missing id is left out of its bag, and so is its weight.
    Weights that are flat already are returned as they are.
    """
    ids, lengths, kept = _flatten(name, lists)
    offsets = offsets_of(lengths)
    if not kept.all():
        offsets = offsets_of(kept)[offsets]
    if weights is not None and (is_list_column(weights) or begins_with_list(weights)):
        weights, counts, has_weight = _flatten("weights", weights)
        if len(counts) != len(lengths):
            raise ValueError(f"{name} has {len(lengths):,} bags, but weights has {len(counts):,}")
        if len(odd := np.flatnonzero(counts != lengths)):
            bag = odd[0]
            raise ValueError(f"bag {bag} has {lengths[bag]} ids, but {counts[bag]} weights")
        if lost := np.count_nonzero(kept & ~has_weight):
            raise ValueError(f"weights has {lost:,} nulls beside ids; fill them first")
        weights = _kept(weights, kept)
    return _kept(ids, kept), offsets, weights
