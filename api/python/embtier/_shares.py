"""Telling whether a store has only one server's or one rank's share of a table's keys.

A model that read such a store alone would take the other keys for untrained.
"""

from __future__ import annotations

import json
import os
from pathlib import Path

from ._errors import MismatchError
from ._files import sync
from ._functions import shard_keys
from ._table import Table

SERVER_FILE = "shard"  # It is EMBTIER_SHARD_FILE.
# Names the tables that a sharded PyTorch layer has used, as a JSON string on each line.
RANK_FILE = "sharded-tables"
SLICES = 1 << 16  # It is EMBTIER_MAX_SHARDS.


def note_rank_share(table: Table) -> None:
    """Record that the table is one of several ranks' shards, if its store can be written to."""
    store = table.store
    if store.path is not None and not store.readonly and not _is_noted(table):
        with Path(store.path, RANK_FILE).open("a") as file:
            print(json.dumps(table.name), file=file)
        sync(file.name)
        sync(store.path)


def _is_noted(table: Table) -> bool:
    try:
        lines = Path(table.store.path or "", RANK_FILE).read_bytes().splitlines()
    except FileNotFoundError:
        return False
    return json.dumps(table.name).encode() in lines


def check_is_whole(table: Table, reads_keys: bool) -> None:
    """Raise if the store's directory says that the table is a shard.

    reads_keys: also raise if its keys do. A snapshot and the output of a reshard have no note.
    """
    if (path := table.store.path) is None:
        return
    notes = SERVER_FILE if os.path.isfile(os.path.join(path, SERVER_FILE)) else None
    if notes := notes or (RANK_FILE if _is_noted(table) else None):
        sign = f"its file '{notes}' says; remove that file if it is out of date"
    elif reads_keys and _has_narrow_hashes(table):
        sign = "the hashes of its keys show"
    else:
        return
    raise MismatchError(
        f"the store {path!r} has only one server's or one rank's share of table '{table.name}', as "
        f"{sign}. Join all the stores with 'embtier reshard', or export from the tables of "
        "embtier.connect"
    )


def _has_narrow_hashes(table: Table) -> bool:
    """Return whether the keys' hashes lie too close together for chance, as a shard's do.

    A shard spans at most half of the hashes, so a whole table usually shows in the first batch.
    """
    low, high, count = SLICES, 0, 0
    for keys in table._scan_only_keys():
        slices = shard_keys(keys, SLICES)
        low, high = min(low, int(slices.min())), max(high, int(slices.max()))
        count += len(keys)
        if high - low >= SLICES // 2:
            return False
    return count > 0 and count * ((high - low + 1) / SLICES) ** (count - 1) < 1e-9
