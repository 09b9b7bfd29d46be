"""The *reference* that a state dict holds in place of a table's rows.

It names the version of the store that has the rows. It also has a fingerprint, which can tell
whether a table holds those rows when there is no version to be had. It is a uint8 tensor, so
anything that can save or move a state dict can carry it.

Its bytes are MAGIC, a line of JSON, the keys of the sampled rows, and the CRC-32 of each such row.
Zeros pad it to SIZE, because torch.distributed.checkpoint loads into the tensors of a fresh state
dict. If the store has no path, all the keys and rows follow, and then a text table's texts. Saved
models hold this format. Those of release 0.1 name no version, and end after the keys.
"""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .. import RemoteTable, Table, UnsupportedError
from .._arrays import Array
from .._ids import Ids
from .._scan import join_sorted
from .._texts import Texts
from .._versions import options_digest
from ._batch import AnyTable

MAGIC = b"embtier rows 1\n"
SIZE = 1 << 16
SAMPLE_ROWS = 4096  # They take three quarters of SIZE, which leaves the JSON room for any path.
SAMPLE_FLOATS = 1 << 20


@dataclass(frozen=True)
class Reference:
    """A parsed reference."""

    metadata: dict[str, Any]
    sampled_keys: Array
    checksums: Array  # Of the sampled rows. A rank can check its own rows by these.
    carried: memoryview  # The keys and rows of a table whose store has no path.

    @property
    def version(self) -> str | None:
        return self.metadata.get("version")

    @property
    def shards(self) -> int:
        return int(self.metadata["place"][1])

    @property
    def key_type(self) -> str:
        return str(self.metadata.get("key_type", "int64"))

    def carried_rows(self) -> tuple[Ids, Array]:
        """Return the ids that it carries, and their stored rows with their state."""
        record = np.dtype([tuple(field) for field in self.metadata["record"]])
        keys = np.frombuffer(self.carried, "<i8", self.metadata["table"]["rows"])
        records = np.frombuffer(self.carried[keys.nbytes :], record, len(keys))
        rest = np.frombuffer(self.carried[keys.nbytes + records.nbytes :], np.uint8)
        texts = Texts.unpack(rest) if self.key_type == "text" else None
        return Ids(keys.copy(), texts), records


def describe(table: AnyTable, rank_and_size: tuple[int, int], version: str | None) -> torch.Tensor:
    """Return a reference to a table, which is that shard of that many."""
    keys, rows = _sample(table)
    metadata = {
        "version": version,
        **_origin(table),
        "name": table.name,
        "key_type": table._key_type,
        "options": options_digest(table),
        "optimizer": type(table.optimizer).__name__,
        "waiting_keys": table.info()["waiting_keys"],
        "place": rank_and_size,
        "sampled": len(keys),
        "table": _fingerprint(table, rows),
    }
    data = bytearray(MAGIC + json.dumps(metadata).encode() + b"\n" + keys.astype("<i8").tobytes())
    data = (data + checksums(rows).tobytes()).ljust(SIZE, b"\0")
    if isinstance(table, Table) and table.store.path is None:
        parts = list(table._scan_ids(stored=True))
        batches = ((ids.keys, rows) for ids, rows in parts)
        keys, records = join_sorted(table, batches, state=True, stored=True)
        data += keys.tobytes() + records.tobytes()
        if table.key_type == "text":
            texts = Texts.join([ids.texts for ids, _ in parts]) or Texts.of([])
            data += texts.take(np.argsort(texts.keys())).pack().tobytes()
    return torch.frombuffer(data, dtype=torch.uint8)


def _origin(table: AnyTable) -> dict[str, Any]:
    if isinstance(table, RemoteTable):
        first, *others = table.store.servers
        return {"store": f"the {1 + len(others)} servers from {first} on", "is_remote": True}
    record = table.state_dtype(stored=True).descr
    return {"store": table.store.path, "commit": table.store.stats()["commit"], "record": record}


def parse(entry: object) -> Reference | None:
    """Return the reference in a state dict's entry, or None if it holds none."""
    if not isinstance(entry, torch.Tensor) or entry.is_meta:
        return None
    # Every float type holds a byte exactly, so a reference survives a cast of the whole dict.
    whole = entry.to("cpu", torch.uint8)
    data = whole.numpy().tobytes()
    is_average = entry.is_floating_point() and not torch.equal(whole.to(entry), entry)
    if is_average or not (magic := re.match(rb"embtier rows (\d+)\n", data)):
        return None
    if magic[0] != MAGIC:
        raise UnsupportedError(
            f"the state dict has format {int(magic[1])}, but this embtier reads 1; upgrade embtier"
        )
    try:
        end = data.index(b"\n", len(MAGIC))
        metadata = json.loads(data[len(MAGIC) : end])
        keys = np.frombuffer(data, "<i8", metadata.get("sampled", -1), end + 1)
        sums = np.frombuffer(data, "<u4", metadata.get("sampled", 0), end + 1 + keys.nbytes)
    except ValueError:
        return None
    return Reference(metadata, keys, sums, memoryview(data)[SIZE:])


def checksums(rows: Array) -> Array:
    return np.array([zlib.crc32(row) for row in rows], "<u4")


def differences(table: AnyTable, rank_and_size: tuple[int, int], reference: Reference) -> list[str]:
    """Return the ways in which the table does not match the reference's fingerprint."""
    now = _fingerprint(table, table.lookup(Ids(reference.sampled_keys.copy())))
    saved = dict(reference.metadata["table"])
    # Under another sharding the row count differs. The sampled rows can still be checked if this
    # table is unsharded, since it then has them all.
    if reference.metadata["place"] != list(rank_and_size):
        del saved["rows"]
        if rank_and_size[1] > 1:
            del saved["digest"]
    return [
        "other weights" if name == "digest" else f"{name} {now[name]}, not {value}"
        for name, value in saved.items()
        if now[name] != value
    ]


def _sample(table: AnyTable) -> tuple[Array, Array]:
    wanted = max(1, min(SAMPLE_ROWS, SAMPLE_FLOATS // table.dim))
    keys, rows = np.empty(0, np.int64), np.empty((0, table.dim), np.float32)
    for more_keys, more_rows in table._scan_keys(wanted):
        keys, rows = np.concatenate([keys, more_keys]), np.concatenate([rows, more_rows])
        if len(keys) >= wanted:
            break
    order = np.argsort(keys[:wanted])
    return keys[order], rows[order]


def _fingerprint(table: AnyTable, sampled_rows: Array) -> dict[str, Any]:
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
