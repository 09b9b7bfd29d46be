"""The saving and loading of a table's rows, for Keras files and for tf.train.Checkpoint.

A file holds either all the rows, or only a *stamp*: a fingerprint that shows whether a table still
has the rows that it had. A table is saved as these arrays:

    header   JSON, as bytes: the format, the table's options, and each chunk's CRC-32
    stamp    int64: the step, the row count, a digest of some sampled rows, and their keys
    chunk_N  bytes: some keys, then their records from scan(state=True, stored=True)

Saved models also hold the class name `Rows` and its attribute names, so those cannot change.
"""

from __future__ import annotations

import functools
import hashlib
import io
import json
import os
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf
from keras.src.saving import saving_lib

from .. import CorruptError, MismatchError, Table, UnsupportedError
from .._arrays import Array
from ._config import memory_bytes

FORMAT = 1
STAMP_SIZE, SAMPLE_ROWS = 64, 61


class Rows(keras.layers.Layer):  # type: ignore[misc]
    """A sublayer that all layers of a table share, so that Keras saves and loads the table once."""

    def __init__(self, table: Table, are_saved: bool) -> None:
        super().__init__(name="rows")
        self.table, self.are_saved = table, are_saved
        self.stamp = _Stamp(table)
        self.state = _CheckpointState(table, are_saved)
        self.built = True

    def save_own_variables(self, store: Any) -> None:
        if self.are_saved and hasattr(store, "h5_file") and store.h5_file.driver == "fileobj":
            _check_fits_memory(self.table, "Keras builds a .keras file")
        for name, array in _save(self.table, self.are_saved):
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        _load(self.table, store)


_shared: weakref.WeakValueDictionary[tuple[int, bool], Rows] = weakref.WeakValueDictionary()


def rows_of(table: Table, are_saved: bool) -> Rows:
    _wrap_savers()
    return _shared.setdefault((id(table), are_saved), Rows(table, are_saved))


@functools.cache
def _wrap_savers() -> None:
    for name in "save_model", "save_weights_only":
        setattr(saving_lib, name, _keeping_old_file(getattr(saving_lib, name)))


def _keeping_old_file(save: Callable[..., None]) -> Callable[..., None]:
    """Wrap a save function of Keras so that a failure leaves the existing file intact.

    Keras truncates the file before it asks the layers for their state, and a table may then raise.
    So a model with tables is saved to a temporary directory, and renamed over the old file.
    """

    @functools.wraps(save)
    def wrapper(model: Any, filepath: Any, *arguments: Any, **options: Any) -> None:
        is_file = isinstance(filepath, str | os.PathLike) and os.path.isfile(filepath)
        layers = model._flatten_layers() if isinstance(model, keras.Layer) else ()
        if not is_file or not any(isinstance(layer, Rows) for layer in layers):
            return save(model, filepath, *arguments, **options)
        path, real = Path(filepath), Path(filepath).resolve()
        with tempfile.TemporaryDirectory(prefix="embtier-partial-", dir=real.parent) as folder:
            save(model, os.path.join(folder, path.name), *arguments, **options)
            for new in sorted(Path(folder).iterdir()):  # Sharded weights are several files.
                old = real if new.name == path.name else path.with_name(new.name)
                with new.open("rb") as file:
                    os.fsync(file.fileno())
                if old.exists():
                    shutil.copymode(old, new)
                shutil.move(new, old)

    return wrapper


class _Stamp(keras.Variable):  # type: ignore[misc]
    """A variable that represents the rows in get_weights.

    It makes set_weights raise if the rows have changed, rather than restore only the dense weights.
    """

    def __init__(self, table: Table) -> None:
        super().__init__("zeros", (STAMP_SIZE,), "int64", trainable=False, name="stamp")
        self.table = table

    def numpy(self) -> Array:
        return _stamp(self.table)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"the rows of table '{self.table.name}' are not an array, and the legacy .h5 format "
            "cannot hold them; save as .keras or .weights.h5"
        )

    def assign(self, value: Any) -> None:
        _check_stamp(
            self.table,
            value.numpy() if isinstance(value, _Stamp) else np.asarray(value),
            "get_weights and set_weights carry no rows, so use save_weights and load_weights; in "
            "place of restore_best_weights, use ModelCheckpoint(save_best_only=True)",
        )


class _CheckpointState(tf.train.experimental.PythonState):  # type: ignore[misc]
    """A table's state in a tf.train.Checkpoint: its saved arrays, packed as an .npz file."""

    def __init__(self, table: Table, are_saved: bool) -> None:
        self.table, self.are_saved = table, are_saved

    def _serialize_to_tensors(self) -> Any:
        # A traced save would always write the rows that the table had during tracing.
        if tf.inside_function():
            raise RuntimeError(f"table '{self.table.name}' cannot be saved inside tf.function")
        return super()._serialize_to_tensors()

    def serialize(self) -> bytes:
        if self.are_saved:
            _check_fits_memory(self.table, "tf.train.Checkpoint builds its file")
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in _save(self.table, self.are_saved):
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, array)
        return file.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        with np.load(io.BytesIO(string_value)) as arrays:
            _load(self.table, arrays)


def _check_fits_memory(table: Table, what: str) -> None:
    size = len(table) * (8 + table.state_dtype(stored=True).itemsize)
    if size > memory_bytes() // 4:  # Saving makes several copies of the data in memory.
        raise MemoryError(
            f"table '{table.name}' takes {size:,} bytes, and {what} in memory, of which there are "
            f"{memory_bytes():,}; use save_weights, or give the layer save_rows=False"
        )


def _options(table: Table) -> dict[str, Any]:
    """Return the options that must match for saved rows, and absent keys, to read the same."""
    return {
        "dim": table.dim,
        "dtype": table.dtype,
        "initializer": repr(table.initializer),
        "seed": table.seed,
        "optimizer": type(table.optimizer).__name__,
        "slot_floats": table.info()["slot_floats"],
    }


def _save(table: Table, with_rows: bool) -> Iterator[tuple[str, Array]]:
    store, checksums = table.store, []
    if with_rows:
        for i, (keys, records) in enumerate(table.scan(state=True, stored=True)):
            chunk = np.concatenate([keys.view(np.uint8), records.view(np.uint8)])
            checksums.append(zlib.crc32(chunk.data))
            yield f"chunk_{i}", chunk
    elif store.path is None:
        raise RuntimeError(
            f"table '{table.name}' is in a store with no path, so with save_rows=False nothing "
            "could bring its rows back; give embtier.open a directory"
        )
    elif not store.readonly:
        store.commit(store.meta)
    header = {"format": FORMAT, "options": _options(table), "store": store.path}
    if with_rows:
        header["checksums"] = checksums
    yield "header", np.frombuffer(json.dumps(header).encode(), np.uint8)
    yield "stamp", _stamp(table)


def _load(table: Table, saved: Any) -> None:
    if "header" not in set(saved.keys()):
        raise MismatchError(
            f"the file has nothing for table '{table.name}'; it is of another model, or of this "
            "one before convert"
        )
    header, stamp = json.loads(np.array(saved["header"]).tobytes()), np.array(saved["stamp"])
    if header["format"] != FORMAT:
        raise UnsupportedError(f"the rows are in format {header['format']}; upgrade embtier")
    now = _options(table)
    if differences := [
        f"{name} {now[name]}, not {value}"
        for name, value in header["options"].items()
        if now[name] != value
    ]:
        raise MismatchError(
            f"table '{table.name}' is not like the one that was saved: it has "
            f"{'; '.join(differences)}. Create it with the saved options"
        )
    if "checksums" not in header:
        remedy = (
            f"with save_rows=False they stayed in {header['store']}. Build the model on that store "
            "as it was then, or on a snapshot; or pass it to embtier.keras.load_model"
        )
        _check_stamp(table, stamp, remedy)
    elif table.store.readonly:
        _check_stamp(table, stamp, "its store is read-only, so it cannot take them")
    else:
        _replace_rows(table, saved, header["checksums"])
        table.step = int(stamp[0])


def _replace_rows(table: Table, saved: Any, checksums: list[int]) -> None:
    names = set(saved.keys())
    for i, checksum in enumerate(checksums):  # Check every chunk before any row changes.
        if f"chunk_{i}" not in names or zlib.crc32(np.array(saved[f"chunk_{i}"]).data) != checksum:
            raise CorruptError(f"the saved rows of table '{table.name}' are damaged, in chunk {i}")
    record = table.state_dtype(stored=True)
    table.restrict(0)
    for i in range(len(checksums)):
        chunk = np.array(saved[f"chunk_{i}"])
        keys, records = np.split(chunk, [len(chunk) // (8 + record.itemsize) * 8])
        table.upsert(keys.view(np.int64), records.view(record), state=True, stored=True)


def _stamp(table: Table, keys: Array | None = None) -> Array:
    """Return a table's stamp. `keys` are the keys to sample, by default the first of a scan."""
    if keys is None:
        sample = next(table.scan(SAMPLE_ROWS), [np.zeros(1, np.int64)])[0]
        keys = np.resize(sample, SAMPLE_ROWS)
    digest = hashlib.sha256(table.lookup(keys).tobytes()).digest()
    return np.concatenate([[table.step, len(table)], np.frombuffer(digest, "<i8", 1), keys])


def _check_stamp(table: Table, stamp: Array, remedy: str) -> None:
    now = _stamp(table, stamp[-SAMPLE_ROWS:])
    if not np.array_equal(now, stamp):
        raise MismatchError(
            f"table '{table.name}' does not hold the rows that were saved (it has {now[1]} at step "
            f"{now[0]}, and they were {stamp[1]} at step {stamp[0]}); {remedy}"
        )
