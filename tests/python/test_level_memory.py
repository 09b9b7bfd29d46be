"""Loops that run for ever keep nothing, in Python's heap or in the library's."""

import contextlib
import ctypes
import gc
import shutil
import tracemalloc

import numpy as np
import pytest

import embtier

KEYS, ROWS = np.arange(10), np.ones((10, 2), np.float32)


class Mallinfo(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def heap_bytes():
    """What malloc has given out, and what Python has. Large objects count in both."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    fields = mallinfo().fields
    return fields[4] + fields[7] + tracemalloc.get_traced_memory()[0]


def growth(round, rounds):
    tracemalloc.start()
    try:
        for i in range(20):
            round(i)
        before = heap_bytes()
        for i in range(20, 20 + rounds):
            round(i)
        return heap_bytes() - before
    finally:
        tracemalloc.stop()


# For the free blocks that malloc caches, and the tables of tracemalloc itself.
SLACK = 100_000


@pytest.mark.parametrize("name", ["t", "t{}"])
def test_dropped_tables(store, name):
    def round(i):
        store.create_table(name.format(i), dim=2).upsert(KEYS, ROWS)
        assert len(store[name.format(i)]) == len(KEYS) and len(store.tables) == 1
        store.drop_table(name.format(i))

    assert growth(round, 1000) < 1000 * 20 + SLACK


def test_a_table_that_is_kept_outlasts_many_that_are_dropped(store):
    kept, first = store.create_table("kept", dim=3), store.create_table("t", dim=1)
    for dim in range(2, 200):
        store.drop_table("t")
        assert store.create_table("t", dim=dim).dim == store["t"].dim == dim
    assert store["kept"] is kept and (first.name, first.dim) == ("t", 1)
    with pytest.raises(embtier.NotFoundError, match="dropped"):
        first.lookup(KEYS)


def test_failed_calls_and_unfinished_scans(store, tmp_path):
    table = store.create_table("t", dim=2)
    table.upsert(KEYS, ROWS)
    (tmp_path / "junk").write_bytes(bytes(100))
    calls = [
        lambda: embtier.open(store.path),
        lambda: embtier.open(tmp_path / "absent", readonly=True),
        lambda: store.apply_delta(tmp_path / "junk"),
        lambda: store.export_delta(tmp_path / "delta", since=tmp_path / "absent"),
        lambda: store.snapshot(tmp_path),
        lambda: store.create_table("huge", dim=2, max_batch=10**9),
        lambda: store["absent"],
    ]

    def round(_):
        next(table.scan(1))
        for call in calls:
            with contextlib.suppress(embtier.Error):
                call()
                pytest.fail("it succeeded")

    assert growth(round, 200) < SLACK


def test_readers_of_snapshots(store, tmp_path):
    store.create_table("t", dim=2).upsert(KEYS, ROWS)

    def round(_):
        store.snapshot(tmp_path / "copy")
        with embtier.open(tmp_path / "copy", dram="1MiB", readonly=True) as reader:
            reader.refresh()
            assert reader["t"].lookup(KEYS).all()
        shutil.rmtree(tmp_path / "copy")

    assert growth(round, 50) < SLACK
