"""A table's options in a layer's config, and the store in which a loaded model gets its tables."""

from __future__ import annotations

import dataclasses
import os
import secrets
import weakref
from contextvars import ContextVar
from typing import Any

import keras

from .. import Store, Table
from .. import open as open_store
from .._conversion import dropping_new_tables_on_failure
from .._optimizers import INITIALIZERS, OPTIMIZERS
from .._values import Path

_SETTINGS = {kind.__name__: kind for kind in (*OPTIMIZERS.values(), *INITIALIZERS.values())}

_store_ids: weakref.WeakKeyDictionary[Store, str] = weakref.WeakKeyDictionary()
# During load_model: its store, and the id of the store that each table was saved from.
_loading: ContextVar[tuple[Store, dict[str, str]] | None] = ContextVar("loading", default=None)


def load_model(filepath: Path, store: Store, **options: Any) -> Any:
    """keras.saving.load_model, with the tables in `store` and not in memory.

    A table that the store lacks is created. One that it has gets the saved rows in place of its
    own. If the load fails, the tables that it created are dropped.
    """
    if not isinstance(store, Store):
        raise TypeError(f"store must be an embtier.Store, not {type(store).__name__}")
    origins: dict[str, str] = {}
    token = _loading.set((store, origins))
    try:
        with dropping_new_tables_on_failure(store, origins):
            return keras.saving.load_model(filepath, **options)
    finally:
        _loading.reset(token)


def describe(table: Table) -> dict[str, Any]:
    plain = "name", "dim", "dtype", "seed", "admit_after"
    config = {name: getattr(table, name) for name in plain}
    for name in "optimizer", "initializer":
        settings = getattr(table, name)
        config[name] = {"kind": type(settings).__name__} | dataclasses.asdict(settings)
    return config | {"store": _store_ids.setdefault(table.store, secrets.token_hex(8))}


def create(config: dict[str, Any]) -> Table:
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
    """A store in memory, for the tables of a model that Keras builds from its config."""

    def __init__(self) -> None:
        # The budget is touched only as it fills.
        self.store = open_store(None, dram=memory_bytes() // 2)
        self.store._handle._warned = True  # It goes with its model, and nobody has to close it.

    @classmethod
    def from_config(cls, _: object) -> _Memory:
        return cls()

    @classmethod
    def shared_by(cls, origin: str) -> Store:
        """Within one load, Keras gives the same object for the same shared_object_id."""
        config = {"class_name": "Memory", "config": {}, "shared_object_id": origin}
        memory: _Memory = keras.saving.deserialize_keras_object(config, {"Memory": cls})
        return memory.store


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
