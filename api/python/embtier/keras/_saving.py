"""Whole models' saves and loads: `load_model`, and the changes that Keras's own calls need."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.saving import saving_lib

from .. import RemoteTable, _values
from .._conversion import taken_by_another_model
from .._versions import id_of, saved_versions
from . import _config, _record
from ._anchor import HOW_TO_WRITE, Anchor, TrainedTable, anchors_of, find_rivals, live_tables
from ._graph import AnyStore
from ._patch import around
from ._rows import RowsVariable


def load_model(filepath: _values.Path, store: AnyStore, **options: Any) -> Any:
    """Load a model as keras.saving.load_model does, with its tables in `store` and not in memory.

    A table that the store lacks is created. A table that it has gets the saved rows. Once
    either model changes the rows, by this load or later, the other model on that table raises until
    it is loaded again. If the load fails, the tables that it created are dropped.
    """
    if not isinstance(store, AnyStore):
        raise TypeError(
            f"store must come from embtier.open or embtier.connect, not be a {type(store).__name__}"
        )
    tables = set(store.tables.values())
    older = [each for each in live_tables if each.table in tables]
    with _displacing(older), _config.creating_tables_in(store):
        model = keras.saving.load_model(filepath, **options)
    find_rivals(anchors_of(model), older)
    return model


@contextmanager
def _displacing(others: Iterable[TrainedTable]) -> Iterator[None]:
    """Make those other layers raise whose rows the block changes."""
    stamps = {each: _record.stamp_of(each.table) for each in others}
    yield
    for each, stamp in stamps.items():
        if not _record.has_stamp(each.table, stamp):
            each.conflict = taken_by_another_model(each.table)


def _rivals_of(model: Any) -> set[TrainedTable]:
    own = {anchor.embtier_table for anchor in anchors_of(model)}
    return {rival for each in own for rival in each.rivals} - own


@around(keras.Model, "load_weights")
def _load_weights(load: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    with _displacing(_rivals_of(model)):
        return load(model, *arguments, **options)


@around(keras.Layer, "get_weights")
@around(saving_lib, "_save_state")
@around(saving_lib, "_load_state")
@around(tf.train.Checkpoint, "_write")
@around(tf.train.Checkpoint, "read")
def _with_tables_together(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with _record.together():
        return call(*arguments, **options)


@around(keras.Layer, "set_weights")
def _set_weights(set_weights: Callable[..., None], layer: Any, weights: Any) -> None:
    """Keras's own would assign the anchors, and expects a table's entry to have a fixed shape."""
    if not (anchors := anchors_of(layer)):
        return set_weights(layer, weights)
    pairs = list(zip(layer.weights, weights, strict=False))
    others = [pair for pair in pairs if not isinstance(pair[0], RowsVariable)]
    if len(weights) != len(layer.weights) or any(
        tuple(variable.shape) != tuple(np.shape(value)) for variable, value in others
    ):
        raise ValueError(
            f"'{layer.name}' takes {len(layer.weights)} weights as its get_weights gives them, but "
            f"got {len(weights)} with the shapes {[tuple(np.shape(each)) for each in weights]}. A "
            f"layer on a table takes no matrix: {HOW_TO_WRITE}, or set the weights before convert"
        )
    with _displacing(_rivals_of(layer)), _record.together():
        for variable, value in pairs:
            if isinstance(variable, RowsVariable):
                variable.assign(value)
    for variable, value in others:
        if not isinstance(variable, Anchor):
            variable.assign(value)
    for anchor in anchors:
        anchor.embtier_table.conflict = None
    return None


@around(saving_lib, "save_model")
@around(saving_lib, "save_weights_only")
def _keep_old_file(
    save: Callable[..., None], model: Any, filepath: Any, *arguments: Any, **options: Any
) -> None:
    """Make a save that fails leave the existing file intact.

    Keras truncates the file before it asks the layers for their state, and a table may then raise.
    So a model with tables is saved to a temporary directory, and renamed over the old file.
    """
    is_file = isinstance(filepath, str | os.PathLike) and os.path.isfile(filepath)
    if not is_file or not isinstance(model, keras.Layer) or not anchors_of(model):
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
    return None


@around(keras.callbacks.BackupAndRestore, "_save_model")
@around(keras.callbacks.BackupAndRestore, "on_train_end")
def _remove_old_backups(
    call: Callable[..., None], callback: Any, *arguments: Any, **options: Any
) -> None:
    """Remove the version of a backup that the callback replaces or deletes."""
    savers = [each.saver for each in callback.model.weights if isinstance(each, RowsVariable)]
    stores = {
        x.table.store for x in savers if not x.copies_rows or isinstance(x.table, RemoteTable)
    }

    def used() -> set[tuple[AnyStore, str]]:
        return {
            (store, name)
            for store in stores
            if _record.takes_versions(store) and os.path.isdir(callback.backup_dir)
            for name in saved_versions(store, callback.backup_dir)
            if id_of(name)
        }

    before = used()
    call(callback, *arguments, **options)
    for store, name in before - used():
        store.untag(name)
