"""The reading of a caller's ids, which are integers or strings, as the keys of a table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

import numpy as np

from . import _arrays, _columns, _values
from ._arrays import Array, Shape
from ._texts import Texts

if TYPE_CHECKING:
    from ._base_table import BaseTable

# What a call does with its ids. A "write" may create rows, and a "hint" changes no result.
Use: TypeAlias = Literal["read", "write", "hint"]

_PLAIN = list, tuple, str, bytes, int


@dataclass(frozen=True, slots=True, eq=False)
class Ids:
    """Ids that have been read already. A call takes them as they are.

    `keys` is contiguous. `texts` are those of some or all of the keys, in any order.
    """

    keys: Array
    texts: Texts | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.keys, dtype)


class _Hashes(np.ndarray[Any, Any]):
    """The memory behind a result of `hash_strings`, by which it and its views are known as hashes.

    The result itself is a plain array, since other libraries treat a subclass differently.
    """


def as_hashes(keys: Array) -> Array:
    owner = _Hashes(keys.shape, np.int64)
    owner[...] = keys
    return owner.view(np.ndarray)


def are_hashes(value: object) -> bool:
    while type(value) is np.ndarray:
        value = value.base
    return type(value) is _Hashes


def read(
    value: Any, table: BaseTable | None, padding_key: int | None, use: Use
) -> tuple[Array, Texts | None]:
    """Return the ids' keys, in the shape given, and their texts if the table stores those."""
    key_type = "int64" if table is None else table._key_type
    if type(value) is not np.ndarray or value.dtype.kind != "i":
        if type(value) is Ids:
            return value.keys, value.texts
        if (found := texts_of("keys", value)) is not None:
            texts, shape = found
            return texts.keys(key_type).reshape(shape), texts if key_type == "text" else None
    keys = _arrays.keys(value)
    if key_type == "text" and table is not None and use != "hint" and not are_hashes(value):
        check_hashes(table, keys, padding_key, use)
    return keys, None


def texts_of(name: str, value: Any) -> tuple[Texts, Shape] | None:
    """Return ids that are strings, and their shape. Return None if they are not strings."""
    if isinstance(value, _PLAIN):
        first = value
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if type(first) is int or not _is_text(first):
            return None
        if isinstance(value, list | tuple) and first is value[0] and isinstance(first, str | bytes):
            return Texts.of(value, name), (len(value),)
        array = np.asarray(value, dtype=object)
    elif _arrays.is_tensor(value):
        return None
    elif _columns.is_list_column(value):
        raise TypeError(f"{name} is a column of lists, which only a pooled call takes, as its bags")
    elif (texts := _columns.texts(name, value)) is not None:
        return texts, (len(texts),)
    elif not _is_text(array := _arrays.as_array(name, value)):
        return None
    return Texts.of(array.ravel().tolist(), name), array.shape


def _is_text(item: object) -> bool:
    if isinstance(item, np.ndarray) and item.dtype.kind == "O":
        return any(isinstance(each, str | bytes) for each in item.flat)
    return (
        item.dtype.kind in "SUT" if isinstance(item, np.ndarray) else isinstance(item, str | bytes)
    )


def check_hashes(table: BaseTable, keys: Array, padding_key: int | None, use: Use) -> bool:
    """Check the integers that a text table was given. Return whether they proved to be hashes.

    An id such as 1234567890123456789 looks like a hash, but only a hash can have a row. So one key
    with a row vouches for the rest. Without one, a write is refused, and so is a read that would
    miss a row, or that has only numbers such as positions in a vocabulary.
    """
    keys = keys.ravel() if padding_key is None else keys[keys != padding_key]
    keys, start = keys.astype(np.int64, copy=False), 0
    if not keys.size:
        return False
    while start < keys.size:  # Each probe may read the SSD, so the first ones are few.
        end = 16 * start + 1
        if table.contains(Ids(keys[start:end])).any():
            return True
        start = end
    if use == "write" or (keys.min() > -(2**32) and keys.max() < 2**32):
        _refuse_number(table, keys[0])
    digits = np.concatenate([keys.astype("S"), keys[keys < 0].view(np.uint64).astype("S")])
    if len(missed := digits[table.contains(digits)]):
        _refuse_number(table, int(missed[0]))
    return False


def _refuse_number(table: BaseTable, number: int) -> NoReturn:
    raise ValueError(
        f"table '{table.name}' has text keys, so plain numbers such as {number} would miss the row "
        f"'{number}'; pass the ids as strings, as with ids.astype(str). Integers count as hashes "
        "only if one of them has a row, or in the array that embtier.hash_strings returns"
    )


def key_of(name: str, value: Any, key_type: str) -> int:
    """Return the key of a single id."""
    if isinstance(value, str | bytes):
        return int(Texts.of([value]).keys(key_type)[0])
    return _values.key(name, value)
