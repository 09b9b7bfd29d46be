"""A table's *record*: the arrays that stand for it in any saved model, and in `get_weights`.

A record holds the rows themselves, or names the version of the store that has them:

    header   JSON, as bytes: the version, the format, the table's options, and each chunk's CRC-32
    stamp    int64: the step, the row count, a digest of some sampled rows, and their keys
    chunk_N  bytes: some keys, then their records from scan(state=True, stored=True)
    texts_N  bytes: in a text table, the texts of that chunk's keys, from Texts.pack

The stamp shows whether a table that cannot be written has the saved rows already. It is all that a
record has if a reader saved it without rows, or if release 0.1 did.
"""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import (
    Constant,
    CorruptError,
    MismatchError,
    NotFoundError,
    RemoteStore,
    RemoteTable,
    Table,
    UnsupportedError,
)
from .. import open as open_store
from .._arrays import Array
from .._ids import Ids
from .._texts import Texts
from .._versions import Hold, LocalHold, RemoteHold, options_digest
from ._graph import AnyStore, AnyTable

FORMAT = 1
STAMP_SIZE, SAMPLE_ROWS = 64, 61
_SCAN_DRAM = "64MiB"  # The cache of a store that is opened only to be scanned.


@dataclass
class _Group:
    """What the tables of one save or load share."""

    holds: dict[AnyStore, Hold] = field(default_factory=dict)
    rollbacks: dict[tuple[AnyStore, str], set[str]] = field(default_factory=dict)


_group: ContextVar[_Group | None] = ContextVar("group", default=None)


@contextmanager
def together() -> Iterator[_Group]:
    """Make the tables in this block share one version of their store, or one rollback to it."""
    if (outer := _group.get()) is not None:
        yield outer
        return
    token = _group.set(group := _Group())
    try:
        yield group
    finally:
        _group.reset(token)
    for (store, version), names in group.rollbacks.items():
        store.rollback(version, sorted(names))


def takes_versions(store: AnyStore) -> bool:
    return not store.readonly and (isinstance(store, RemoteStore) or bool(store.path))


def hold(store: AnyStore) -> Hold:
    """Return a version with the store's present rows. It lasts as long as the result does."""
    with together() as group:
        if store not in group.holds:
            new = RemoteHold(store) if isinstance(store, RemoteStore) else LocalHold(store)
            group.holds[store] = new
        return group.holds[store]


def write(
    table: AnyTable, with_rows: bool, version: str | None = None
) -> Iterator[tuple[str, Array]]:
    """Yield the names and arrays of a table's record."""
    # saved_versions finds a version in any file by the first bytes of this JSON.
    header: dict[str, Any] = {
        "version": version,
        "format": FORMAT,
        "options": _options(table),
        "store": table.store.path,
        "name": table.name,
        "definition": options_digest(table),
    }
    if isinstance(table, RemoteTable):
        header["servers"] = table.store.servers
    elif with_rows:
        header["checksums"] = []
        for i, (ids, records) in enumerate(table._scan_ids(stored=True)):
            parts = {
                f"chunk_{i}": np.concatenate([ids.keys.view(np.uint8), records.view(np.uint8)])
            }
            if ids.texts is not None:
                parts[f"texts_{i}"] = ids.texts.pack()
            header["checksums"].append(_checksum(parts.values()))
            yield from parts.items()
    yield "header", np.frombuffer(json.dumps(header).encode(), np.uint8)
    yield "stamp", stamp_of(table)


def _checksum(parts: Iterable[Array]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    return checksum


def pack(record: Iterable[tuple[str, Array]]) -> bytes:
    """Return a record as the bytes of an .npz file."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in record:
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    return file.getvalue()


def restore(table: AnyTable, record: Any, key_count: int | None) -> None:
    """Give a table the rows, optimizer state and step of a record.

    `key_count` is set if the table came from `convert`, so that its ids are 0 to key_count - 1.
    """
    if "header" not in set(record.keys()):
        raise MismatchError(
            f"the file has nothing for table '{table.name}'; it is of another model, or of this "
            "one before convert"
        )
    header, stamp = json.loads(np.array(record["header"]).tobytes()), np.array(record["stamp"])
    if header["format"] != FORMAT:
        raise UnsupportedError(f"the rows are in format {header['format']}; upgrade embtier")
    _check_options(table, header["options"], key_count is not None and stamp[1] >= key_count)
    if isinstance(table, RemoteTable):
        return _restore_remote(table, header, stamp)
    store, version = table.store, header.get("version")
    if "servers" in header:
        raise MismatchError(
            f"the rows of table '{table.name}' stayed on servers; build the model on "
            f"embtier.connect({header['servers']}), or pass that to embtier.keras.load_model"
        )
    if store.readonly:
        there = f", or on embtier.open({header['store']!r}, version={version!r})" if version else ""
        remedy = f"its store is read-only. Build the model on a writable store{there}"
        check_stamp(table, stamp, remedy)
    elif "checksums" in header:
        _replace_rows(table, _checked_chunks(table, record, header["checksums"]), int(stamp[0]))
    elif version is None:
        remedy = (
            f"they stayed in {header['store']}. Build the model on that store as it was then, or "
            "on a snapshot; or pass it to embtier.keras.load_model"
        )
        check_stamp(table, stamp, remedy)
    elif not store.path or version not in store.versions:
        _copy_version(table, header, header["store"])
    elif header["definition"] != options_digest(table):
        # The saved table had another name, or other options, which a rollback would bring back.
        _copy_version(table, header, store.path)
    else:
        _roll_back(table, version)
    return None


def _roll_back(table: AnyTable, version: str) -> None:
    with together() as group:
        group.rollbacks.setdefault((table.store, version), set()).add(table.name)


def _restore_remote(table: RemoteTable, header: dict[str, Any], stamp: Array) -> None:
    """No optimizer state travels to a server, so the servers must have the rows already."""
    store, version = table.store, header.get("version")
    if store.readonly:
        check_stamp(table, stamp, "its servers are read-only. Start them with --writable")
    elif "servers" not in header:
        if not has_stamp(table, stamp):
            raise UnsupportedError(
                f"table '{table.name}' was saved from a local store, and its rows cannot be loaded "
                "into servers; load it into a local store, split that with 'embtier reshard', and "
                "serve the shards"
            )
    elif version is None:
        check_stamp(table, stamp, f"they were on the read-only servers {header['servers']}")
    elif version not in store.versions:
        raise MismatchError(
            f"the rows of table '{table.name}' were in the version '{version}' of "
            f"{header['servers']}, but not all of {store.servers} have that version; connect to "
            "the servers that have, or load another checkpoint"
        )
    elif header["definition"] != options_digest(table):
        raise MismatchError(
            f"table '{table.name}' has another name, or other options, than the saved table "
            f"'{header['name']}', and servers restore only the same table; to use that one, call "
            f"store.rollback({version!r}, [name]), and build the model on store[name]"
        )
    else:
        _roll_back(table, version)


def _options(table: AnyTable) -> dict[str, Any]:
    """Return the options that must match for saved rows, and absent keys, to read the same."""
    return {
        "dim": table.dim,
        "dtype": table.dtype,
        "key_type": table._key_type,
        "initializer": repr(table.initializer),
        "seed": table.seed,
        "optimizer": type(table.optimizer).__name__,
    } | ({"slot_floats": table.info()["slot_floats"]} if isinstance(table, Table) else {})


def _check_options(table: AnyTable, saved: dict[str, Any], has_every_id: bool) -> None:
    now, saved = _options(table), {"key_type": "int64"} | saved  # Release 0.1 had no other type.
    unused = {"seed"} if isinstance(table.initializer, Constant) else set()
    if has_every_id:
        unused = {"seed", "initializer"}
    if differences := [
        f"{name} {now[name]}, not {value}"
        for name, value in saved.items()
        if now.get(name, value) != value and name not in unused
    ]:
        raise MismatchError(
            f"table '{table.name}' is not like the one that was saved: it has "
            f"{'; '.join(differences)}. Create it with the saved options"
        )


def _checked_chunks(table: Table, record: Any, checksums: list[int]) -> Iterator[tuple[Ids, Array]]:
    """Check every chunk now, before any row changes, and return an iterator over their rows."""
    names, dtype = set(record.keys()), table.state_dtype(stored=True)
    has_texts = table.key_type == "text"
    for i, checksum in enumerate(checksums):
        own = [f"chunk_{i}", f"texts_{i}"][: 1 + has_texts]
        if not names.issuperset(own) or _checksum(np.array(record[x]) for x in own) != checksum:
            raise CorruptError(f"the saved rows of table '{table.name}' are damaged, in chunk {i}")

    def rows(i: int) -> tuple[Ids, Array]:
        chunk = np.array(record[f"chunk_{i}"])
        keys, records = np.split(chunk, [len(chunk) // (8 + dtype.itemsize) * 8])
        texts = Texts.unpack(np.array(record[f"texts_{i}"])) if has_texts else None
        return Ids(keys.view(np.int64), texts), records.view(dtype)

    return map(rows, range(len(checksums)))


def _copy_version(table: Table, header: dict[str, Any], path: str) -> None:
    version = header["version"]
    try:
        other = open_store(path, _SCAN_DRAM, readonly=True, max_batch=0, version=version)
    except NotFoundError:
        raise MismatchError(
            f"the rows of table '{table.name}' were in the version '{version}' of {path}, but "
            "neither that store nor this one has it. Where it exists, embtier.open(path, "
            "version=name).snapshot(folder) writes a store to bring here: build the model on that, "
            "or pass it to embtier.keras.load_model"
        ) from None
    with other:
        source = other[header["name"]]
        _replace_rows(table, source._scan_ids(stored=True), source.step)


def _replace_rows(table: Table, rows: Iterable[tuple[Ids, Array]], step: int) -> None:
    table.restrict(0)
    table.step = step  # A bounded table prunes by the step, so that comes before the rows.
    for keys, records in rows:
        table.upsert(keys, records, state=True, stored=True)


def stamp_of(table: AnyTable, keys: Array | None = None) -> Array:
    """Return a table's stamp. `keys` are the keys to sample, by default the first of a scan."""
    if keys is None:
        sample = next(table._scan_keys(SAMPLE_ROWS), [np.zeros(1, np.int64)])[0]
        keys = np.resize(sample, SAMPLE_ROWS)
    digest = hashlib.sha256(table.lookup(Ids(keys)).tobytes()).digest()
    return np.concatenate([[table.step, len(table)], np.frombuffer(digest, "<i8", 1), keys])


def has_stamp(table: AnyTable, stamp: Array) -> bool:
    return np.array_equal(stamp_of(table, stamp[-SAMPLE_ROWS:]), stamp)


def check_stamp(table: AnyTable, stamp: Array, remedy: str) -> None:
    if not has_stamp(table, stamp):
        raise MismatchError(
            f"table '{table.name}' does not hold the rows that were saved (it has {len(table)} at "
            f"step {table.step}, and they were {stamp[1]} at step {stamp[0]}); {remedy}"
        )
