"""`restore`, which gives a table the rows that a state dict's reference names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from .. import MismatchError, NotFoundError, RemoteTable, Table
from .. import open as open_store
from .._arrays import Array
from .._ids import Ids
from .._versions import id_of, options_digest
from ._gradient import PendingGradient
from ._reference import Reference, checksums, differences
from ._shard import Shard
from ._sharded_versions import own_version

Rows = Iterable[tuple[Ids, Array]]

# The cache of a store that is opened only to be scanned.
_SCAN_DRAM = "64MiB"
_BASE_SAMPLE_ROWS = 1024


def restore(pending: PendingGradient, reference: Reference, key_count: int | None) -> None:
    """Make the table hold the saved rows, or raise MismatchError.

    `key_count` is set if the layer was converted, so that its ids run from 0 to key_count - 1.
    """
    table, rank_and_size = pending.table, pending.rank_and_size
    assert isinstance(table, Table)
    store, saved = table.store, reference.metadata
    if saved["table"]["dim"] != table.dim:
        raise MismatchError(
            f"size mismatch: the saved rows have dim {saved['table']['dim']}, but table "
            f"'{table.name}' has {table.dim}"
        )
    with ExitStack() as opened:

        def source_in(path: str, version: str | None) -> Table | None:
            """Return the saved table, if the store at that path has it."""
            try:
                other = open_store(path, _SCAN_DRAM, readonly=True, max_batch=0, version=version)
                found = opened.enter_context(other)[saved["name"]]
            except NotFoundError:
                return None
            return None if differences(found, rank_and_size, reference) else found

        source = version = None
        if reference.version and store.path and reference.shards == rank_and_size[1]:
            version = own_version(store, reference.version)
        # A name that a person chose may stand for other rows by now.
        if version and not id_of(version) and source_in(str(store.path), version) is None:
            version = None
        if version and saved["options"] == options_digest(table):
            if not store.readonly:
                return store.rollback(version, [table.name])
            if store._version == version:
                return None
        is_whole = rank_and_size[1] == reference.shards == 1
        if version:
            source = source_in(str(store.path), version)
        elif is_whole and saved["store"] and "name" in saved and not saved.get("is_remote"):
            # Without a version, only the fingerprint can vouch for either table.
            needs_copy = reference.version or differences(table, rank_and_size, reference)
            if needs_copy:
                source = source_in(saved["store"], reference.version)
        if source is None and not (is_whole and saved["store"] is None):
            return check(pending, reference)
        _check_absent_keys(table, reference, key_count)
        if store.readonly:
            return _compare(table, _rows(source, reference, stored=False), reference, version)
        if source is not None and _has_same_base(table, source):
            return _copy_changes(table, source)
        stored = saved["table"]["dtype"] == table.dtype
        return _copy(table, _rows(source, reference, stored), reference, stored)


def restore_remote(table: RemoteTable, reference: Reference, is_rolled_back: bool) -> None:
    """Roll a table's servers back to the saved rows, or raise unless they hold those already."""
    store, version = table.store, reference.version
    is_same_table = reference.metadata.get("options") == options_digest(table)
    if is_same_table and is_rolled_back:
        return
    # A name that a person chose, or a local checkpoint's, may stand for other rows here.
    is_own = version and (id_of(version) or reference.metadata.get("is_remote"))
    if version and is_own and is_same_table and not store.readonly and version in store.versions:
        store.rollback(version, [table.name])
    elif found := differences(table, (0, 1), reference):
        raise MismatchError(
            f"table '{table.name}' does not hold the rows that were saved: it has "
            f"{'; '.join(found)}. They were in the version '{version}' of "
            f"{reference.metadata['store']}. Serve those stores with --writable, or split that "
            "version's rows with 'embtier reshard' and serve the shards"
        )


def check(pending: PendingGradient, reference: Reference) -> None:
    """Raise MismatchError unless the table matches the reference's fingerprint."""
    table, rank_and_size = pending.table, pending.rank_and_size
    found = differences(table, rank_and_size, reference)
    if not found and isinstance(pending, Shard) and len(reference.checksums):
        own = pending.owners(reference.sampled_keys) == rank_and_size[0]
        rows = table.lookup(Ids(reference.sampled_keys[own]))
        found = ["other weights"] if (checksums(rows) != reference.checksums[own]).any() else []
    if not found:
        return
    saved = reference.metadata
    if saved.get("is_remote"):
        remedy = (
            f"They are in the version '{reference.version}' of {saved['store']}. Snapshot that "
            "version of each server's store, and join the snapshots with embtier.reshard"
        )
    elif reference.version is None:
        remedy = (
            f"That state dict only refers to commit {saved['commit']} of {saved['store']}. Open "
            "that store, or a snapshot of it, at that commit"
        )
    elif reference.shards != rank_and_size[1] or reference.shards > 1:
        remedy = (
            f"They are in the version '{reference.version}' of the stores of {reference.shards} "
            f"ranks, such as {saved['store']}. Give each rank its own store, or snapshot that "
            "version of each and pass the snapshots to embtier.reshard"
        )
    else:
        remedy = (
            f"They were in the version '{reference.version}' of {saved['store']}, but neither that "
            "store nor this one has it. Where it exists, embtier.open(path, version=name)"
            ".snapshot(folder) writes a store to bring here"
        )
    raise MismatchError(
        f"table '{table.name}' does not hold the rows that were saved: it has {'; '.join(found)}. "
        + remedy
    )


def _rows(source: Table | None, reference: Reference, stored: bool) -> Rows:
    """Return the saved rows with their state: the source's, or those that the reference carries."""
    if source is not None:
        return source._scan_ids(stored)
    keys, records = reference.carried_rows()
    if stored:
        return [(keys, records)]
    saved = reference.metadata["table"]
    with open_store(None, (64 << 20) + 2 * len(reference.carried)) as scratch:
        table = scratch.create_table("decoded", saved["dim"], dtype=saved["dtype"])
        table.upsert(keys.keys, records["weights"], stored=True)
        return [(keys, table.export(state=True)[1])]  # Both are sorted by key.


def _check_absent_keys(table: Table, reference: Reference, key_count: int | None) -> None:
    """Raise if the ids that have no row would read otherwise than they did in the saved table."""
    saved = reference.metadata["table"]
    if key_count is not None and saved["rows"] >= key_count:
        return
    initializer = repr(table.initializer)
    uses_seed = not initializer.startswith(("Constant", "Zeros"))
    if initializer != saved["initializer"] or (uses_seed and table.seed != saved["seed"]):
        raise MismatchError(
            f"table '{table.name}' has {initializer} and seed {table.seed}, so its untrained ids "
            f"would not read as they did; create it with initializer=embtier."
            f"{saved['initializer']}, seed={saved['seed']}"
        )


def _copy(table: Table, rows: Rows, reference: Reference, stored: bool) -> None:
    saved = reference.metadata
    if reference.key_type != table._key_type:
        raise MismatchError(
            f"the saved rows have {reference.key_type} keys, but table '{table.name}' has "
            f"{table.key_type} keys; create it with key_type={reference.key_type!r}"
        )
    if saved["waiting_keys"] or table.info()["waiting_keys"]:
        raise MismatchError(
            f"table '{table.name}' cannot take a copy of the saved rows, since the keys that wait "
            f"for admission cannot be copied; create the table with its saved options, in a store "
            f"from embtier.open({saved['store']!r}, version={reference.version!r}).snapshot(folder)"
        )
    record = table.state_dtype(stored=stored)
    has_same_slots = saved["optimizer"] == type(table.optimizer).__name__
    for present, _ in table._scan_keys():
        table.remove(Ids(present))
    table.step = saved["table"]["step"] if has_same_slots else 0
    for keys, records in rows:
        if has_same_slots and records.dtype == record:
            table.upsert(keys, records, state=True, stored=stored)
        else:
            table.upsert(keys, records["weights"], stored=stored)


def _has_same_base(table: Table, source: Table) -> bool:
    """Return whether both are attached to one tensor, and differ only in their changed rows."""
    attached = table.attached
    if not attached or attached != source.attached or table.optimizer != source.optimizer:
        return False
    keys = np.unique(np.linspace(0, attached["rows"] - 1, _BASE_SAMPLE_ROWS).astype(np.int64))
    for each in table, source:
        own_rows = 0
        for changed, _ in each.scan(only_changed=True):
            own_rows += int(((changed < 0) | (changed >= attached["rows"])).sum())
            keys = np.setdiff1d(keys, changed, assume_unique=True)
        if own_rows or len(each) != attached["rows"]:  # Keys were added or removed.
            return False
    # One file may hold several tensors of the same shape.
    return len(keys) > 0 and table.lookup(keys).tobytes() == source.lookup(keys).tobytes()


def _copy_changes(table: Table, source: Table) -> None:
    table.step = source.step
    for keys, _ in table.scan(only_changed=True):
        table.upsert(keys, source.lookup(keys))
    for keys, records in source.scan(state=True, only_changed=True):
        table.upsert(keys, records, state=True)


def _compare(table: Table, rows: Rows, reference: Reference, version: str | None) -> None:
    def agreements() -> Iterator[bool]:
        yield len(table) == reference.metadata["table"]["rows"]
        for keys, records in rows:
            yield np.array_equal(table.lookup(keys), records["weights"], equal_nan=True)

    if not all(agreements()):
        path = table.store.path if version else reference.metadata["store"]
        remedy = f"embtier.open({path!r}, version={version or reference.version!r})"
        raise MismatchError(
            f"table '{table.name}' does not hold the rows that were saved, and its store is "
            f"read-only; build the model on {remedy if reference.version else 'a writable store'}"
        )
