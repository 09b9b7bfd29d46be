"""Tables in Keras configs: how their options are saved, and in which store a load creates them."""

from __future__ import annotations

import dataclasses
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

from .. import Store
from .. import open as open_store
from .._conversion import dropping_new_tables_on_failure
from .._optimizers import INITIALIZERS, OPTIMIZERS
from ._graph import AnyStore, AnyTable

_SETTINGS = {kind.__name__: kind for kind in (*OPTIMIZERS.values(), *INITIALIZERS.values())}

# A random id for each store, so that a saved config shows which tables shared a store.
_store_ids: weakref.WeakKeyDictionary[AnyStore, str] = weakref.WeakKeyDictionary()
# Set during load_model to its store, and a map from each table's name to its saved store id.
_loading: ContextVar[tuple[AnyStore, dict[str, str]] | None] = ContextVar("loading", default=None)


@contextmanager
def creating_tables_in(store: AnyStore) -> Iterator[None]:
    """Make `create` use this store. If the block fails, the tables that it created are dropped."""
    origins: dict[str, str] = {}
    token = _loading.set((store, origins))
    try:
        with dropping_new_tables_on_failure(store, origins):
            yield
    finally:
        _loading.reset(token)


def describe(table: AnyTable) -> dict[str, Any]:
    """Return a table's options for a layer's config. Saved models hold these keys."""
    plain = "name", "dim", "dtype", "key_type", "seed", "admit_after", "max_rows", "expire_after"
    config = {name: getattr(table, name) for name in plain}
    for name in "optimizer", "initializer":
        settings = getattr(table, name)
        config[name] = {"kind": type(settings).__name__} | dataclasses.asdict(settings)
    return config | {"store": _store_ids.setdefault(table.store, secrets.token_hex(8))}


def create(config: dict[str, Any]) -> AnyTable:
    """Return the table for a config from `describe`, creating it if necessary."""
    options = keras.saving.deserialize_keras_object(config)
    origin, name = options.pop("store"), options["name"]
    for key in "optimizer", "initializer":
        options[key] = _SETTINGS[options[key].pop("kind")](**options[key])
    if (loading := _loading.get()) is None:
        return _Memory.shared_by(origin).create_table(**options, exist_ok=True)
    store, origins = loading
    if origins.setdefault(name, origin) != origin:
        raise ValueError(
            f"the model has tables named '{name}' in two stores, so one store cannot take both; "
            "build the model, and call its load_weights"
        )
    return store[name] if name in store else store.create_table(**options)


class _Memory:
    """An in-memory store for the tables of a model that Keras builds from its config."""

    def __init__(self) -> None:
        # A large budget costs nothing, since memory is touched only as rows fill it.
        self.store = open_store(None, dram=memory_bytes() // 2)
        # The store is freed with its model, so it needs no warning that it was not closed.
        self.store._handle._warned = True

    @classmethod
    def from_config(cls, _: object) -> _Memory:
        return cls()

    @classmethod
    def shared_by(cls, origin: str) -> Store:
        """Return one store for all tables that were saved from the store with id `origin`.

        Within one load, Keras returns the same object for the same shared_object_id.
        """
        config = {"class_name": "Memory", "config": {}, "shared_object_id": origin}
        memory: _Memory = keras.saving.deserialize_keras_object(config, {"Memory": cls})
        return memory.store


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
