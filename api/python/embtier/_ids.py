"""The reading of a caller's ids, which are integers or strings, as the keys of a table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from . import _arrays, _columns, _values
from ._arrays import Array, Shape
from ._texts import Texts

# One hash in eight million is smaller than this, and nearly every id that is a plain number is.
SMALL = 2**40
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


def read(
    value: Any, key_type: str, padding_key: int | None = None, name: str = "keys"
) -> tuple[Array, Texts | None]:
    """Return the ids' keys, in the shape given, and their texts if the table stores those."""
    if type(value) is not np.ndarray or value.dtype.kind != "i":
        if type(value) is Ids:
            return value.keys, value.texts
        if (found := texts_of(name, value)) is not None:
            texts, shape = found
            return texts.keys(key_type).reshape(shape), texts if key_type == "text" else None
    keys = _arrays.keys(value)
    if key_type == "text":
        check_hashes(name, keys, padding_key)
        # `hash_strings` gives int64, so an id from 2**63 up is a plain number too.
        if keys is not value and keys.size and keys.min() < 0:
            given = _arrays.as_array(name, value)
            if given.dtype.kind != "i" and (largest := given.max()) >= 2**63:
                _refuse_number(name, int(largest))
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


def check_hashes(name: str, keys: Array, padding_key: int | None) -> None:
    """Raise if a text table's keys are plain numbers, which would miss rows such as "7"."""
    if not keys.size or (not -SMALL < (first := keys.item(0)) < SMALL and first != padding_key):
        return
    keys = keys.ravel() if padding_key is None else keys[keys != padding_key]
    if len(keys) and keys.min() > -SMALL and keys.max() < SMALL:
        _refuse_number(name, keys[0])


def _refuse_number(name: str, number: int) -> NoReturn:
    raise ValueError(
        f"{name} holds plain numbers, such as {number}, but the table has text keys, so "
        f"they would miss the row '{number}'; pass the ids as strings, as with "
        "ids.astype(str). An integer stands only for a key from embtier.hash_strings"
    )


def key_of(name: str, value: Any, key_type: str) -> int:
    """Return the key of a single id."""
    if isinstance(value, str | bytes):
        return int(Texts.of([value]).keys(key_type)[0])
    return _values.key(name, value)
