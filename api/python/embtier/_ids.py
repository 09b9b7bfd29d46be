"""The reading of a caller's ids, which are integers or strings, as the keys of a table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

import numpy as np

from . import _arrays, _columns, _values
from ._arrays import Array, Shape
from ._errors import CorruptError, MismatchError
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
            keys = texts.keys(key_type)
            if key_type != "text" and table is not None and use != "hint":
                missed = missed_digits(table, keys, hashes := texts.keys())
                missed = missed[keys[missed] != padding_key]
                keys[missed] = hashes[missed]
            return keys.reshape(shape), texts if key_type == "text" else None
    keys = _arrays.keys(value)
    if key_type == "text" and table is not None and use != "hint" and not are_hashes(value):
        check_hashes(table, keys, padding_key, use)
    return keys, None


def missed_digits(table: BaseTable, keys: Array, others: Array) -> Array:
    """Return the positions at which the key has no row in the table, but the other key has.

    A string of digits has two keys in an int64 table: its number, and the hash that Keras layers
    and `hash_strings` give it.
    """
    digits = np.flatnonzero(keys != others)
    try:
        absent = digits[~table.contains(Ids(keys[digits]))] if len(digits) else digits
    except (CorruptError, MismatchError):  # The call itself reports those, or writes over damage.
        return digits[:0]
    return absent[table.contains(Ids(others[absent]))] if len(absent) else absent


def keras_keys(table: BaseTable, strings: Array) -> Array:
    """Return the keys of a Keras layer's array of strings: their hashes, also for digits."""
    if (found := texts_of("ids", strings)) is None:  # There is no id.
        return np.empty(strings.shape, np.int64)
    return layer_keys(table, found[0], hashes_digits=True).reshape(found[1])


def layer_keys(table: BaseTable, texts: Texts, hashes_digits: bool) -> Array:
    """Return the keys that a layer gives strings, and raise if one would miss its id's row.

    A layer's keys cannot depend on the rows, since its masks and its exported graph use them too.
    """
    hashes = texts.keys()
    if table._key_type == "text":
        return hashes
    numbers = texts.keys("int64")
    keys, others = (hashes, numbers) if hashes_digits else (numbers, hashes)
    if not len(missed := missed_digits(table, keys, others)):
        return keys
    number = numbers[missed[0]]
    if hashes_digits:
        raise ValueError(
            f"table '{table.name}' has a row for the number {number}, but a Keras layer hashes "
            "every string, and would miss it; pass the ids as integers, as with "
            'tf.strings.to_number(ids, tf.int64), or create the table with key_type="text"'
        )
    raise ValueError(
        f"table '{table.name}' has a row for the hash of the digits {number}, but this layer reads "
        "them as a number, and would miss it; pass embtier.hash_strings(ids)"
    )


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
