"""How a saved graph finds its tables in a process that does not have its layer.

A graph holds each layer's *description*: an int64 tensor with a random id, and then JSON that names
the tables. Saved graphs hold this format.
"""

from __future__ import annotations

import atexit
import functools
import json
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import NotFoundError, RemoteStore, Store
from .._store import open as open_store
from .._store import open_stores
from ._batch import Layout

# Descriptions are padded to a multiple of this, so that one compiled graph serves similar layers.
PADDED_BYTES = 4096

# The layout that each id resolved to, and the ids of the stores that were open then.
_found: dict[int, tuple[set[int], Layout]] = {}


def describe(layer_id: int, layout: Layout) -> Tensor:
    facts = {
        "path": _path(layout.store),
        "tables": [(table.name, table.dim) for table in layout.tables],
        "options": (list(layout.modes), layout.padding_key, layout.max_norm),
    }
    data = layer_id.to_bytes(8, "little") + json.dumps(facts, default=_plain).encode()
    data += b" " * (-len(data) % PADDED_BYTES)
    return torch.from_numpy(np.frombuffer(data, "<i8").copy())


def find_layout(description: Tensor) -> Layout:
    """Return the layout of a described layer, on the open store that has its tables.

    The store at the layer's path is preferred. If no open store has the tables, that path is opened
    read-only.
    """
    layer_id, stores = int(description[0]), [each for each in open_stores if not each.closed]
    opened = {id(each) for each in stores}
    if (found := _found.get(layer_id)) and found[0] == opened and not found[1].store.closed:
        return found[1]
    facts = json.loads(description[1:].cpu().numpy().tobytes())
    store = _choose(stores, facts["path"], facts["tables"])
    layout = Layout([store[name] for name, _ in facts["tables"]], *facts["options"])
    _found[layer_id] = opened, layout
    return layout


def _choose(stores: list[Store], path: str | None, tables: list[tuple[str, int]]) -> Store:
    def has_tables(store: Store) -> bool:
        own = store.tables
        return all(name in own and own[name].dim == dim for name, dim in tables)

    matches = [store for store in stores if has_tables(store)]
    matches = [store for store in matches if path and _path(store) == path] or matches
    if not matches and path and os.path.isdir(path) and has_tables(reader := _reader(path)):
        return reader
    if len(matches) != 1:
        raise NotFoundError(
            f"this graph reads tables with the names and dims {dict(tables)}, which it had from "
            f"{path or 'a store in memory'}, but {len(matches)} open stores have them; open "
            "exactly one with embtier.open(path)"
        )
    return matches[0]


@functools.cache
def _reader(path: str) -> Store:
    store = open_store(path, readonly=True)
    open_stores.discard(store)  # A store that the program opens later takes its place.
    atexit.register(store.close)
    return store


def _path(store: Store | RemoteStore) -> str | None:
    return store.path and os.path.realpath(store.path)


def _plain(number: Any) -> Any:
    """Return a NumPy scalar, or a tensor of one element, as a Python number."""
    return number.item()
