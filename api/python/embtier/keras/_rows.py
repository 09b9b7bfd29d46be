"""`Rows`, the sublayer through which Keras and tf.train.Checkpoint reach a table's record.

Saved models hold the class name `Rows` and its attribute names, so those cannot change.
"""

from __future__ import annotations

import io
import weakref
import zipfile
from collections.abc import Iterator
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf
from numpy.lib.mixins import NDArrayOperatorsMixin

from .. import MismatchError, RemoteTable, Table
from .._arrays import Array
from .._versions import Hold, remove_unused
from . import _record
from ._config import memory_bytes
from ._graph import AnyTable

_NOT_WEIGHTS = (
    "only stands for its rows, so it cannot be averaged or edited; use table.export() and "
    "table.upsert(keys, rows)"
)


class Rows(keras.layers.Layer):  # type: ignore[misc]
    """A sublayer that all layers of a table share, so that Keras saves and loads the table once."""

    def __init__(self, table: AnyTable, are_saved: bool) -> None:
        super().__init__(name="rows")
        self.saver = saver = Saver(table, are_saved)
        self.stamp = RowsVariable(saver)
        self.state = _CheckpointState(saver)
        self.built = True

    def save_own_variables(self, store: Any) -> None:
        is_in_memory = hasattr(store, "h5_file") and store.h5_file.driver == "fileobj"
        for name, array in self.saver.for_file(is_in_memory):
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        self.saver.restore(store)


_shared: weakref.WeakValueDictionary[tuple[int, bool], Rows] = weakref.WeakValueDictionary()


def rows_of(table: AnyTable, are_saved: bool) -> Rows:
    remove_unused(table.store)
    return _shared.setdefault((id(table), are_saved), Rows(table, are_saved))


class Saver:
    """Chooses whether a table's record holds its rows, or names a version."""

    def __init__(self, table: AnyTable, copies_rows: bool) -> None:
        self.table, self.copies_rows = table, copies_rows
        self.key_count: int | None = None  # As for _record.restore.

    def for_file(self, is_built_in_memory: bool) -> Iterator[tuple[str, Array]]:
        table = self.table
        if isinstance(table, Table):
            if self.copies_rows and (not is_built_in_memory or _fits_memory(table)):
                return _record.write(table, with_rows=True)
            if table.store.path is None:
                self._refuse_for_lack_of_path()
        if table.store.readonly:
            return _record.write(table, with_rows=False, version=table.store._version)
        hold = _record.hold(table.store)
        hold.save()
        return _record.write(table, with_rows=False, version=hold.name)

    def for_get_weights(self) -> Any:
        table = self.table
        if _record.takes_versions(table.store):
            hold = _record.hold(table.store)
            return Reference(_as_array(_record.write(table, False, hold.name)), hold)
        if isinstance(table, RemoteTable):
            return _as_array(_record.write(table, with_rows=False))
        store = table.store
        with_rows = _fits_memory(table) and (self.copies_rows or not store.path)
        if not with_rows and not store.path:
            self._refuse_for_lack_of_path()
        return _as_array(_record.write(table, with_rows, None if with_rows else store._version))

    def restore(self, record: Any) -> None:
        _record.restore(self.table, record, self.key_count)

    def restore_packed(self, data: bytes) -> None:
        with np.load(io.BytesIO(data)) as record:
            self.restore(record)

    def _refuse_for_lack_of_path(self) -> NoReturn:
        reason = "are too many to copy in memory" if self.copies_rows else "have save_rows=False"
        raise RuntimeError(
            f"the {len(self.table):,} rows of table '{self.table.name}' {reason}, and a store with "
            "no path has no versions; give embtier.open a directory, or use save_weights with "
            "save_rows=True"
        )


def _fits_memory(table: Table) -> bool:
    size = len(table) * (8 + table.state_dtype(stored=True).itemsize)
    return size <= memory_bytes() // 4  # Saving makes several copies of the data in memory.


def _as_array(record: Iterator[tuple[str, Array]]) -> Array:
    return np.frombuffer(_record.pack(record), np.uint8)


class Reference(NDArrayOperatorsMixin):
    """What `get_weights` returns for a table: a packed record that keeps its version alive.

    It acts as a uint8 array but is none, since nothing tells when an array is written to a file.
    Whatever reads its bytes makes the version permanent. Otherwise the version goes with it.
    """

    def __init__(self, packed: Array, hold: Hold) -> None:
        self.packed, self._hold = packed, hold
        self.shape, self.dtype, self.ndim = packed.shape, packed.dtype, packed.ndim
        self.size, self.nbytes = packed.size, packed.nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self._hold.save()
        return np.array(self.packed, dtype)

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __len__(self) -> int:
        return len(self.packed)

    def copy(self, *_: object) -> Reference:
        return self

    __copy__ = __deepcopy__ = copy

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """Allow a comparison or a test such as isfinite, and refuse arithmetic."""
        if not all(each.endswith("?") or "O" in each for each in function.types):
            raise TypeError(f"a table's entry in get_weights {_NOT_WEIGHTS}")
        arrays = (each.packed if isinstance(each, Reference) else each for each in inputs)
        return getattr(function, method)(*arrays, **options)

    def __repr__(self) -> str:
        return f"<the rows of an embtier table, in the version {self._hold.name!r}>"


class RowsVariable(keras.Variable):  # type: ignore[misc]
    """The variable that stands for the rows in `get_weights` and `set_weights`.

    Its own value is never used. Saved checkpoints hold its name, dtype and shape.
    """

    def __init__(self, saver: Saver) -> None:
        super().__init__("zeros", (_record.STAMP_SIZE,), "int64", trainable=False, name="stamp")
        self.saver = saver

    def numpy(self) -> Any:
        return self.saver.for_get_weights()

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"the rows of table '{self.saver.table.name}' are not an array, and the legacy .h5 "
            "format cannot hold them; save as .keras or .weights.h5"
        )

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        """Under a strategy, Keras would `assign` the unused value. `_CheckpointState` restores."""
        return tf.no_op()

    def assign(self, value: Any) -> None:
        table = self.saver.table
        value = value.numpy() if isinstance(value, RowsVariable) else value
        array = value.packed if isinstance(value, Reference) else np.asarray(value)
        if array.shape == self.shape:  # Release 0.1 gave only a stamp.
            return _record.check_stamp(table, array, "those weights have no rows, and no version")
        try:
            return self.saver.restore_packed(_zip_bytes(array))
        except zipfile.BadZipFile:
            raise MismatchError(
                f"this is not what get_weights gave for table '{table.name}'. That {_NOT_WEIGHTS}"
            ) from None


def _zip_bytes(array: Array) -> bytes:
    """Return the bytes of a packed record, also after a cast or a trip through a list."""
    data = array.astype(np.uint8, copy=False)
    if not np.array_equal(data, array) or data.flat[:2].tobytes() != b"PK":
        raise zipfile.BadZipFile
    return data.tobytes()


class _CheckpointState(tf.train.experimental.PythonState):  # type: ignore[misc]
    """A table's packed record in a tf.train.Checkpoint."""

    def __init__(self, saver: Saver) -> None:
        self.saver = saver

    def _serialize_to_tensors(self) -> Any:
        # A traced save would always write the rows that the table had during tracing.
        if tf.inside_function():
            name = self.saver.table.name
            raise RuntimeError(f"table '{name}' cannot be saved inside tf.function")
        return super()._serialize_to_tensors()

    def serialize(self) -> bytes:
        return _record.pack(self.saver.for_file(is_built_in_memory=True))

    def deserialize(self, string_value: bytes) -> None:
        self.saver.restore_packed(string_value)
