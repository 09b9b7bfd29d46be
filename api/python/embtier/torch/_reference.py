"""The *reference* that a state dict holds in place of a table's rows.

It names a commit, and has enough of a fingerprint to check that a table holds the same rows. It is
a uint8 tensor, so anything that can save or move a state dict can carry it. Its bytes are MAGIC, a
line of JSON, and the keys of the sampled rows. Saved models hold this format.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from .. import Table

MAGIC = b"embtier rows 1\n"
SAMPLE_ROWS = 16384
SAMPLE_FLOATS = 1 << 22


def save(
    table: Table, rank_and_size: tuple[int, int], state_dict: MutableMapping[str, Any], key: str
) -> None:
    """Commit the table's store if necessary, and put a reference to it in state_dict[key].

    `rank_and_size` is the table's shard, and the number of shards.
    """
    store = table.store
    if store.path is None:
        raise RuntimeError(
            f"table '{table.name}' is in a store with no path, so a state dict could not bring its "
            "rows back; give embtier.open a directory, or save table.export() yourself"
        )
    commit = store.stats()["commit"]
    if not store.readonly and not _has_commit(state_dict, store.path, commit):
        commit = store.commit(store.meta)
    keys, rows = _sample(table)
    metadata = {
        "store": store.path,
        "commit": commit,
        "place": rank_and_size,
        "table": _describe(table, rows),
    }
    data = MAGIC + json.dumps(metadata).encode() + b"\n" + keys.astype("<i8").tobytes()
    state_dict[key] = torch.frombuffer(bytearray(data), dtype=torch.uint8)


def find_mismatch(table: Table, rank_and_size: tuple[int, int], reference: object) -> str | None:
    """Return how the table differs from the one that the reference describes, or None."""
    if (parsed := _parse(reference)) is None:
        return "this is not a reference to the rows of an embtier table"
    metadata, keys = parsed
    now = _describe(table, table.lookup(keys))
    # Under another sharding the row count differs. The sampled rows can still be checked if this
    # table is unsharded, since it then has them all.
    if metadata["place"] != list(rank_and_size):
        del metadata["table"]["rows"]
        if rank_and_size[1] > 1:
            del metadata["table"]["digest"]
    differences = [
        "other weights" if name == "digest" else f"{name} {now[name]}, not {saved}"
        for name, saved in metadata["table"].items()
        if now[name] != saved
    ]
    if not differences:
        return None
    return (
        f"table '{table.name}' does not hold the rows that were saved: it has "
        f"{'; '.join(differences)}. A state dict only refers to rows, here to commit "
        f"{metadata['commit']} of {metadata['store']}. Open that store, or a snapshot of it, at "
        "that commit; embtier.torch.Checkpoints keeps such snapshots"
    )


def _has_commit(state_dict: Mapping[str, Any], path: str, commit: int) -> bool:
    """Return whether an earlier layer has just committed this store for the same state dict."""
    for key in reversed(list(state_dict)):
        if key.rpartition(".")[2].startswith("rows") and (parsed := _parse(state_dict[key])):
            return (parsed[0]["store"], parsed[0]["commit"]) == (path, commit)
    return False


def _sample(table: Table) -> tuple[Any, Any]:
    wanted = min(SAMPLE_ROWS, SAMPLE_FLOATS // table.dim)
    keys, rows = np.empty(0, np.int64), np.empty((0, table.dim), np.float32)
    for more_keys, more_rows in table.scan(wanted):
        keys, rows = np.concatenate([keys, more_keys]), np.concatenate([rows, more_rows])
        if len(keys) >= wanted:
            break
    order = np.argsort(keys[:wanted])
    return keys[order], rows[order]


def _describe(table: Table, sampled_rows: Any) -> dict[str, Any]:
    return {
        "dim": table.dim,
        "dtype": table.dtype,
        # The initializer and the seed decide what absent keys read as.
        "initializer": repr(table.initializer),
        "seed": table.seed,
        "step": table.step,
        "rows": len(table),
        "digest": hashlib.sha256(sampled_rows.tobytes()).hexdigest(),
    }


def _parse(reference: object) -> tuple[dict[str, Any], Any] | None:
    if not isinstance(reference, torch.Tensor) or reference.dtype != torch.uint8:
        return None
    data = reference.cpu().numpy().tobytes()
    if not data.startswith(MAGIC):
        return None
    line, _, keys = data[len(MAGIC) :].partition(b"\n")
    try:
        return json.loads(line), np.frombuffer(keys, "<i8")
    except ValueError:
        return None
