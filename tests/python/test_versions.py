"""Versions and open modes, as a Python user meets them. The oracle is a copy of the rows."""

import os
import shutil
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

import embtier

DIM, KEYS = 16, 40_000


def make(store, name="t", **options):
    return store.create_table(name, DIM, embtier.Adam(lr=0.1), **options)


def train(table, seed, steps=3):
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        keys = rng.integers(0, KEYS, 8000)
        table.apply(keys, rng.standard_normal((len(keys), DIM), np.float32))


def state(table):
    """Everything that a later step depends on, in the order of the keys."""
    arrays = table.export(state=True)
    order = np.argsort(arrays[0])
    return table.step, len(table), [array[order].tobytes() for array in arrays]


def disk(path):
    return sum(file.stat().st_size for file in path.glob("*.segment"))


def open_small(path, **options):
    return embtier.open(path, dram="1MiB", segment_bytes="256KiB", **options)


@pytest.mark.parametrize("commit", [True, False])
def test_a_rollback_goes_back_and_forward_and_training_repeats(tmp_path, commit):
    with open_small(tmp_path) as store:
        table = make(store, admit_after=2)
        train(table, 1)
        store.tag("early", meta=b"one", commit=commit)
        early = state(table)
        train(table, 2)
        table.remove(np.arange(500))
        store.tag("late", commit=commit)
        late = state(table)
        store.compact()

        store.rollback("early")
        assert state(table) == early and store.meta == b"one"
        train(table, 2)
        table.remove(np.arange(500))
        assert state(table) == late
        store.rollback("early")
        store.rollback("late")
        assert state(table) == late
    with open_small(tmp_path) as store:
        assert state(store["t"]) == late
        store.rollback("early")
        assert state(store["t"]) == early
    embtier.verify(tmp_path)
    embtier.verify(tmp_path, version="late")


def test_a_rollback_of_some_tables_commits_the_others(tmp_path):
    store = open_small(tmp_path)
    a, b = make(store, "a"), make(store, "b")
    train(a, 1), train(b, 2)
    store.tag("v", meta=b"old")
    old_a = state(a)
    store.commit(b"new")
    train(a, 3), train(b, 4)
    new_b = state(b)
    store.rollback("v", [a])
    store.abandon()
    with open_small(tmp_path) as store:
        assert (state(store["a"]), state(store["b"]), store.meta) == (old_a, new_b, b"new")


def test_tables_are_matched_by_name_and_options(tmp_path):
    with open_small(tmp_path) as store:
        tables = [make(store, name) for name in ("dropped", "remade", "reshaped")]
        for seed, table in enumerate(tables):
            train(table, seed, 1)
        before = {table.name: state(table) for table in tables}
        store.tag("v")
        for name in before:
            store.drop_table(name)
        remade, added = make(store, "remade"), make(store, "added")
        reshaped = store.create_table("reshaped", 3)
        store.rollback("v")
        assert {name: state(table) for name, table in store.tables.items()} == before
        assert state(remade) == before["remade"]
        for gone in (added, reshaped):
            with pytest.raises(embtier.NotFoundError):
                len(gone)


def test_a_version_that_is_no_commit_leaves_the_last_commit_alone(tmp_path):
    store = open_small(tmp_path)
    table = make(store)
    train(table, 1)
    store.commit(b"line 1000")
    committed = state(table)
    train(table, 2)
    for name in ("kept", "forgotten"):
        store.tag(name, commit=False, temporary=True)
    tagged = state(table)
    store.keep("kept")
    assert [version.temporary for version in store.versions.values()] == [False, True]
    store.abandon()
    with open_small(tmp_path) as store:
        assert (state(store["t"]), store.meta) == (committed, b"line 1000")
        assert list(store.versions) == ["kept"]
        store.rollback("kept")
        assert state(store["t"]) == tagged


def test_readers_and_replicas_follow_a_rollback(tmp_path):
    with open_small(tmp_path / "s") as store:
        table = make(store)
        train(table, 1)
        store.tag("v")
        tagged = state(table)
        train(table, 2)
        store.snapshot(tmp_path / "base")
        embtier.restore(tmp_path / "base", tmp_path / "replica")
        with embtier.open(tmp_path / "s", readonly=True) as reader:
            followed, keys = reader["t"], np.arange(KEYS)
            followed.lookup(keys)  # The newer rows are now cached.
            store.rollback("v")
            reader.refresh()
            assert state(followed) == tagged
            assert np.array_equal(followed.lookup(keys), table.lookup(keys))
            train(table, 3)
            store.export_delta(tmp_path / "delta", since=tmp_path / "base")
            reader.refresh()
            assert state(followed) == state(table)
        with open_small(tmp_path / "replica") as replica:
            replica.apply_delta(tmp_path / "delta")
            assert state(replica["t"]) == state(table)


def test_an_open_version_outlasts_its_tag_and_its_disk_then_returns(tmp_path):
    with open_small(tmp_path) as store:
        table = make(store)
        train(table, 1)
        store.tag("v")
        tagged = state(table)
        version = store.versions["v"]
        assert version.commit == store.stats()["commit"] and version.bytes_held < 100_000
        assert abs(datetime.now(timezone.utc) - version.time) < timedelta(minutes=5)
        store.drop_table("t")
        store.commit()
        held = store.versions["v"].bytes_held
        assert held == pytest.approx(disk(tmp_path), rel=0.05) and held > 1_000_000
        with embtier.open(tmp_path, version="v") as old:
            assert old.readonly and old.versions == store.versions
            store.untag("v")
            old.refresh()
            assert state(old["t"]) == tagged and not old.versions
        store.commit()
        assert disk(tmp_path) == 0


def test_versions_that_come_and_go_leave_the_disk_level(tmp_path):
    with open_small(tmp_path) as store:
        table, sizes = make(store), []
        for step in range(60):
            train(table, step, 1)
            store.tag("last", commit=False, temporary=True)
            sizes.append(disk(tmp_path))
        assert max(sizes[40:]) < 1.5 * max(sizes[15:30])
    assert not [name for name in os.listdir(tmp_path) if name.endswith(("temporary", "untagged"))]


def test_a_snapshot_of_a_version_moves_it_alone(tmp_path):
    with open_small(tmp_path / "s") as store:
        table = make(store)
        train(table, 1)
        store.tag("v", commit=False)
        tagged = state(table)
        train(table, 2)
        with embtier.open(tmp_path / "s", version="v") as version:
            version.snapshot(tmp_path / "moved")
        # That state was never a commit, so the stamps of later rows say nothing about it.
        with pytest.raises(embtier.MismatchError):
            store.export_delta(tmp_path / "delta", since=tmp_path / "moved")
    shutil.rmtree(tmp_path / "s")
    with open_small(tmp_path / "moved") as store:
        assert state(store["t"]) == tagged
        train(store["t"], 3)
        store.rollback("v")
        assert state(store["t"]) == tagged


def test_modes_refuse_or_empty_a_store_and_keep_its_versions(tmp_path):
    with open_small(tmp_path, mode="new") as store:
        train(make(store), 1)
        store.tag("v", meta=b"m")
        tagged = state(store["t"])
    with pytest.raises(embtier.ExistsError, match="mode is new"):
        open_small(tmp_path, mode="new")
    open_small(tmp_path, mode="overwrite").abandon()
    with open_small(tmp_path) as store:
        assert (store.tables, store.meta) == ({}, b"")
        table = make(store)
        store.rollback("v", ["t"])
        assert state(table) == tagged


@pytest.mark.parametrize("copies", [1, 2])
def test_a_damaged_version_is_reported_and_costs_only_itself(tmp_path, copies):
    with open_small(tmp_path) as store:
        table = make(store)
        train(table, 1)
        store.tag("v")
        tagged = state(table)
        store.drop_table("t")
    [file] = tmp_path.glob("*.version")
    sound = file.read_bytes()
    data = bytearray(sound)
    for copy in range(copies):
        data[40 + copy * -(-len(data) // 8192) * 4096] ^= 1
    file.write_bytes(data)
    with pytest.raises(embtier.CorruptError, match=file.name):
        embtier.verify(tmp_path)
    with open_small(tmp_path) as store:
        store.commit()
        assert store.stats()["damaged_files"] == 1 and disk(tmp_path) > 0
        if copies == 2:
            with pytest.raises(embtier.CorruptError, match="put back a copy"):
                store.rollback("v")
    embtier.repair(tmp_path)
    embtier.verify(tmp_path)
    if copies == 1:
        with embtier.open(tmp_path, version="v") as version:
            assert state(version["t"]) == tagged
    else:
        assert disk(tmp_path) == 0


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda s: s.rollback("w"), embtier.NotFoundError, "no version 'w'.*newest is 'v'"),
        (lambda s: s.untag("w"), embtier.NotFoundError, "no version 'w'"),
        (lambda s: s.keep("w"), embtier.NotFoundError, "no version 'w'"),
        (lambda s: embtier.open(s.path, version="w"), embtier.NotFoundError, "no version 'w'"),
        (lambda s: s.rollback("v", ["u"]), embtier.NotFoundError, "has no table 'u'"),
        (lambda s: s.rollback("v", "t"), TypeError, "list of tables"),
        (lambda s: s.rollback("v", []), ValueError, "empty"),
        (lambda s: s.tag(""), ValueError, "version's name is empty"),
        (lambda s: s.tag("v", temporary=True), embtier.ExistsError, "permanent"),
        (lambda s: embtier.open(None).tag("v"), ValueError, "needs a store with a directory"),
        (lambda s: embtier.open(s.path, readonly=True).tag("v"), embtier.ReadOnlyError, "readonly"),
        (lambda s: embtier.open(s.path, version="v", mode="new"), ValueError, "reader"),
    ],
)
def test_a_bad_call_gets_a_clear_error_and_changes_nothing(tmp_path, call, error, words):
    with open_small(tmp_path) as store:
        make(store)
        store.tag("v")
        before = store.versions, store.stats()["commit"]
        with pytest.raises(error, match=words):
            call(store)
        assert (store.versions, store.stats()["commit"]) == before


def test_a_scan_of_an_attached_table_goes_on_after_a_rollback_to_its_file(tmp_path):
    stored = np.arange(800, dtype=np.float16).reshape(100, 8)
    np.save(tmp_path / "rows.npy", stored)
    with embtier.open(tmp_path / "store") as store:
        table = store.attach("t", tmp_path / "rows.npy", optimizer=embtier.Adagrad())
        store.tag("untrained")
        table.apply(np.arange(100), np.zeros((100, 8)))
        scan = table.scan(10, state=True)
        batches = [next(scan)]
        store.rollback("untrained")
        table.lookup(np.arange(50))
        keys, rows = (np.concatenate(part) for part in zip(*batches, *scan, strict=True))
    assert sorted(keys) == list(range(100))
    assert (rows["weights"] == stored[keys]).all() and not rows["slots"].any()
