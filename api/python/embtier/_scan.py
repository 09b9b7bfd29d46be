"""Reading all of a local table's rows, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np

from . import _c
from ._arrays import Array, Dtype, address
from ._batch import Batch
from ._errors import ClosedError
from ._ids import Ids
from ._texts import Texts

if TYPE_CHECKING:
    from ._table import Table

# A key with no stored text reads as 8 bytes that hash to it. A copy that stored those would refuse
# the key's real text later, so it scans only the "stored" texts.
WhichTexts: TypeAlias = Literal["none", "stored", "all"]

# Maps each state field of state_dtype() to the field of embtier_call_options that points to it.
STATE_OPTIONS = {"slots": "slots", "count": "counts", "timestamp": "timestamps"}


@dataclass(frozen=True)
class Scan:
    """What a scan returns. `record` is a `state_dtype()`, and the flags are those of `export`."""

    table: Table
    record: Dtype
    state: bool = False
    stored: bool = False
    skip_damaged: bool = False
    only_changed: bool = False
    texts: WhichTexts = "none"

    def batches(self, capacity: int) -> Iterator[tuple[Ids, Array]]:
        table, scan = self.table, c_void_p()
        try:
            table._call(_c.scan_open, table._pointer, byref(scan))
            capacity = min(capacity, len(table) + 1)
            while len((part := self._next(scan, capacity))[1]):
                yield part
        finally:
            if not table._store._handle.inherited:
                with suppress(ClosedError):  # Closing the store has already closed its scans.
                    table._call(_c.scan_close, scan)

    def _next(self, scan: c_void_p, capacity: int) -> tuple[Ids, Array]:
        record = self.record
        keys, count = np.empty(capacity, np.int64), c_size_t()
        b = Batch(Ids(keys))
        b.options.stored_rows, b.options.only_changed = self.stored, self.only_changed
        damaged_rows = np.zeros(1, np.uint64)
        b.options.damaged_rows = address(damaged_rows) if self.skip_damaged else None
        columns = {"weights": np.empty(capacity, record["weights"])}
        for field, option in STATE_OPTIONS.items() if self.state else ():
            columns[field] = np.empty((capacity, *record[field].shape), record[field].base)
            setattr(b.options, option, address(columns[field]))
        weights = address(columns["weights"]) if record.itemsize else None
        given = scan, capacity, b.keys, weights
        if self.texts == "none":
            self.table._call(_c.scan_next, *given, byref(count), b.options_address)
            ids = Ids(keys[: count.value])
        else:
            data, offsets, named = c_void_p(), c_void_p(), np.empty(capacity, np.bool_)
            b.options.found = address(named)

            def read() -> Texts:
                outputs = byref(data), byref(offsets), byref(count)
                self.table._call(_c.scan_next_texts, *given, *outputs, b.options_address)
                return Texts.copy_of(data, offsets, count.value)

            # Closing the store would free the texts before they are copied.
            texts, named = self.table._store._handle.pinned(read), named[: count.value]
            if self.texts == "stored" and not named.all():
                texts = texts.take(np.flatnonzero(named))
            ids = Ids(keys[: count.value], texts)
        if not self.state:
            return ids, columns["weights"][: count.value]
        records = np.empty(count.value, record)
        for field, column in columns.items():
            records[field] = column[: count.value]
        return ids, records


def join_sorted(
    table: Table, batches: Iterable[tuple[Array, Array]], *, state: bool, stored: bool
) -> tuple[Array, Array]:
    """Join the batches of a scan, in the order of their keys."""
    parts = list(batches)
    keys = np.concatenate([part[0] for part in parts] or [np.empty(0, table._id_dtype)])
    order = np.argsort(keys)
    places = np.empty_like(order)
    places[order] = np.arange(len(keys))
    record = table.state_dtype(stored=stored)
    rows = np.empty(len(keys), record if state else record["weights"])
    end = len(keys)
    while parts:
        part = parts.pop()[1]
        rows[places[end - len(part) : end]] = part
        end -= len(part)
    return keys[order], rows
