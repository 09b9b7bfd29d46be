"""`Texts`, many ids as text, in the layout that C takes."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_uint8, c_void_p, cast, string_at
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from . import _c
from ._arrays import Array, address, offsets_of
from ._errors import check


# It is not frozen, because the compiler of PyTorch 2.5 would then fail on its read-only arrays.
@dataclass(slots=True, eq=False)
class Texts:
    """Text i is data[offsets[i]:offsets[i + 1]]. The int64 offsets run from 0 to len(data)."""

    data: Array
    offsets: Array

    @staticmethod
    def of(items: Sequence[Any], name: str = "keys") -> Texts:
        """Lay out str and bytes items. A str stands for its UTF-8, with surrogateescape."""
        try:
            joined = "".join(items)
        except TypeError:
            joined = None
        if joined is not None and joined.isascii():  # Then each length is also a size in bytes.
            data = joined.encode()
        else:
            items = [_encoded(name, index, item) for index, item in enumerate(items)]
            data = b"".join(items)
        sizes = np.fromiter(map(len, items), np.int64, len(items))
        return Texts(np.frombuffer(data, np.uint8), offsets_of(sizes))

    @staticmethod
    def copy_of(data: c_void_p, offsets: c_void_p, count: int) -> Texts:
        """Copy that many texts from C's memory."""
        if not count:
            return Texts.of([])
        ends = np.frombuffer(string_at(offsets, 8 * (count + 1)), np.int64)
        return Texts(np.ctypeslib.as_array(cast(data, POINTER(c_uint8)), (ends[-1],)).copy(), ends)

    @staticmethod
    def join(parts: Sequence[Texts | None]) -> Texts | None:
        """Concatenate the parts that are not None. If there is none, return None."""
        given = [part for part in parts if part is not None]
        if len(given) < 2:
            return given[0] if given else None
        sizes = np.concatenate([part.sizes() for part in given])
        return Texts(np.concatenate([part.data for part in given]), offsets_of(sizes))

    @staticmethod
    def unpack(packed: Array) -> Texts:
        """Return the texts that `pack` turned into these bytes."""
        start = 4 + 4 * int(packed[:4].view("<u4")[0])
        return Texts(packed[start:], offsets_of(packed[4:start].view("<u4")))

    def pack(self) -> Array:
        """Return the bytes that a saved model holds: uint32 count and sizes, then the texts."""
        numbers = np.append(len(self), self.sizes()).astype("<u4")
        return np.concatenate([numbers.view(np.uint8), self.data])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def sizes(self) -> Array:
        return np.diff(self.offsets)

    def take(self, indices: Array) -> Texts:
        """Return the texts at these indices, in that order."""
        sizes = self.sizes()[indices]
        offsets = offsets_of(sizes)
        shifts = np.repeat(self.offsets[indices] - offsets[:-1], sizes)
        return Texts(self.data[shifts + np.arange(len(shifts))], offsets)

    def keys(self, key_type: str = "text") -> Array:
        """Return the key that each text has in a table of that type."""
        keys = np.empty(len(self), np.int64)
        ids = c_char_p(address(self.data)), address(self.offsets), len(keys)
        check(_c.keys_of_ids(_c.KEY_TYPES.index(key_type), *ids, address(keys)))
        return keys

    def strings(self) -> Array:
        """Return an array of str objects. NumPy's own string types would cut a trailing NUL."""
        data = self.data.tobytes()
        strings = np.empty(len(self), object)
        strings[:] = [_c.text(data[start:end]) for start, end in pairwise(self.offsets.tolist())]
        return strings


def _encoded(name: str, index: int, item: object) -> bytes:
    if isinstance(item, str):
        return item.encode(errors="surrogateescape")
    if isinstance(item, bytes):
        return item
    raise TypeError(
        f"item {index} of {name} must be a str or bytes, not {type(item).__name__}; drop or fill "
        "the missing ids, and write numbers as strings"
    )
