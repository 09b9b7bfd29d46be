"""Opening, tables, commits and copies."""

import dataclasses
import os
import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import embtier


def contents(path):
    with embtier.open(path, readonly=True) as store:
        return {name: [part.tolist() for part in store[name].export()] for name in store}


def test_with_commits_and_an_exception_abandons(tmp_path):
    with embtier.open(tmp_path) as store:
        table = store.create_table("t", 1)
        assert (store.meta, store.commit(b"a\0b"), store.commit(memoryview(b"x\0y"))) == (b"", 1, 2)
        table.upsert([1], [[1]])
    with pytest.raises(ZeroDivisionError), embtier.open(tmp_path) as store:
        assert store.meta == b"x\0y"
        store["t"].upsert([2], [[2]])
        raise ZeroDivisionError
    assert store.closed and contents(tmp_path) == {"t": [[1], [[1]]]}


def test_a_reader_follows_the_writer(store):
    table = store.create_table("t", 1)
    store.commit()
    with pytest.raises(embtier.LockedError):
        embtier.open(store.path)
    with embtier.open(store.path, readonly=True) as reader:
        seen = reader["t"]
        table.upsert([1], [[5]])
        store.commit(b"new")
        assert len(seen) == 0
        reader.refresh()
        assert (seen.lookup(1).tolist(), reader.meta) == ([5], b"new")
        with pytest.raises(embtier.ReadOnlyError):
            seen.remove([1])


def test_open_passes_its_options(tmp_path):
    options = {"io_path": "pread", "simd_path": "scalar", "policy": "lru", "threads": 3}
    with embtier.open(tmp_path, "1.5MB", segment_bytes="64KiB", background=False, **options) as s:
        stats = s.stats()
    assert stats.items() >= (options | {"dram_budget_bytes": 1_500_000}).items()
    assert list(stats["tiers"]) == ["dram", "ssd"]
    with embtier.open(None, 2e6) as store:
        store.create_table("t", 1).upsert([1], [[1]])
        store["t"].lookup([1, 1, 2])
        assert store.path is None and list(store.stats()["tiers"]) == ["dram"]
        assert store.stats()["tiers"]["dram"].items() >= {"rows": 1, "hits": 2}.items()


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"gpu": "1GiB", "gpu_device": 99}, embtier.UnsupportedError, "no GPU"),
        ({"pmem": "4MiB", "pmem_path": "absent"}, embtier.NotFoundError, "not a directory"),
        ({"pmem_kind": "libpmem"}, ValueError, "need a size"),
        ({"pmem": "4MiB", "pmem_kind": "optane"}, ValueError, "'memkind', 'libpmem'"),
        ({"dram": "lots"}, ValueError, "not a size"),
        ({"dram": -1}, ValueError, "dram is -1"),
        ({"dram": 2**64 + 2**30}, ValueError, "at most"),
        ({"dram": 1000}, ValueError, "1 MiB"),
        ({"threads": 2**32 + 1}, ValueError, "threads"),
        ({"policy": "LRU!"}, ValueError, "'lfu', 'lru', 'timestamp'"),
        ({"readonly": "no"}, TypeError, "readonly"),
        ({"readonly": True}, embtier.NotFoundError, "new"),
        ({"create": False}, embtier.NotFoundError, "new"),
        ({"path": "new\0x"}, ValueError, "NUL"),
        ({"path": ""}, ValueError, "empty"),
        ({"path": 3}, TypeError, "path"),
    ],
    ids=repr,
)
def test_a_refused_open_makes_nothing(tmp_path, monkeypatch, options, error, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=words):
        embtier.open(**{"path": "new"} | options)
    assert os.listdir() == []


def test_paths_need_not_be_utf8_and_survive_a_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with embtier.open(b"caf\xe9") as store:
        monkeypatch.chdir("/")
        store.create_table("naïve \udcff", 1).upsert([1], [[2]])
        with pytest.raises(embtier.LockedError, match=r"caf\\xe9"):
            embtier.open(store.path)
    assert os.listdir(bytes(tmp_path)) == [b"caf\xe9"]
    assert contents(store.path) == {"naïve \udcff": [[1], [[2]]]}


OPTIMIZERS = [
    embtier.SGD(0.1, 0.2, True, weight_decay=0.3),
    embtier.Adagrad(0.1, 0.2, 0.3, 0.4, 0.5),
    embtier.RowWiseAdagrad(0.1, eps=0.2, weight_decay=0.3, initial_accumulator_value=0.4),
    embtier.Adam(0.1, (0.2, 0.3), 0.4, True, weight_decay=0.5),
    embtier.AdamW(0.1, [0.2, 0.3], 0.4, True, weight_decay=0.5),
    embtier.RMSprop(0.1, 0.2, 0.3, 0.4, 0.5, True),
    embtier.Ftrl(0.1, 0, 0.2, 0.3, 0.4, 0.5, 0.6),
]
INITIALIZERS = [
    embtier.Constant(3),
    embtier.Uniform(1, 2),
    embtier.Normal(1, 2),
    embtier.TruncatedNormal(1, 2),
]


def test_tables_keep_their_options(tmp_path):
    tables = {
        f"t{99 - i}": {
            "dim": i + 1,
            "optimizer": OPTIMIZERS[i % len(OPTIMIZERS)],
            "initializer": INITIALIZERS[i % 4],
            "seed": i * 2**57,
            "dtype": ["float32", "bfloat16"][i % 2],
            "max_batch": i,
            "admit_after": i + 1,
            "max_rows": i * 2**56,
            "expire_after": 3 * i,
        }
        for i in range(70)
    }
    with embtier.open(tmp_path) as store:
        for name, options in pickle.loads(pickle.dumps(tables)).items():
            store.create_table(name, **options)
    with embtier.open(tmp_path) as store:
        assert list(store) == list(tables) and "t99" in store and "t" not in store
        for name, options in tables.items():
            table = store[name]
            assert {option: getattr(table, option) for option in options} == options
            assert table.info().items() >= options.items()
            assert store.create_table(name, **options, exist_ok=True) is table
        for changes in {}, {"exist_ok": True, "seed": 1}:
            with pytest.raises(embtier.ExistsError):
                store.create_table("t99", **tables["t99"] | changes)
    assert embtier.Ftrl(learning_rate=0.5) == dataclasses.replace(embtier.Ftrl(), lr=0.5)


def test_a_warm_start_takes_the_sources_options_unless_given(store):
    with embtier.open(None) as other:
        source = other.create_table("s", 2, embtier.Adagrad(0.5), dtype="float16", max_batch=9)
        source.apply([1, 2], [[1, 2], [3, 4]])
        same = store.create_table("same", source=source)
        wider = store.create_table("wider", optimizer=embtier.SGD(), dtype="float32", source=source)
        assert same.info() == source.info() | {"name": "same"}
        assert_array_equal(same.export(state=True)[1], source.export(state=True)[1])
        assert (wider.dtype, wider.optimizer, wider.step) == ("float32", embtier.SGD(), 0)
        assert_array_equal(wider.export()[1], source.export()[1])
    with pytest.raises(embtier.ClosedError):
        store.create_table("late", source=source)
    with pytest.raises(ValueError, match="another store"):
        store.lookup_many([embtier.Feature(source, [1])])


def test_snapshots_and_deltas_carry_a_store(store, tmp_path):
    table = store.create_table("t", 1)
    table.upsert([1, 2], [[1], [2]])
    store.snapshot(tmp_path / "base")
    table.remove([1])
    table.upsert([3], [[3]])
    store.compact()
    store.export_delta(tmp_path / "delta", since=tmp_path / "base")
    embtier.restore(tmp_path / "base", tmp_path / "copy")
    with embtier.open(tmp_path / "copy") as copy:
        copy.apply_delta(tmp_path / "delta")
        with pytest.raises(embtier.MismatchError):
            copy.apply_delta(tmp_path / "delta")
    assert contents(tmp_path / "base") == {"t": [[1, 2], [[1], [2]]]}
    assert contents(tmp_path / "copy") == {"t": [[2, 3], [[2], [3]]]}


def test_verify_names_a_damaged_row(tmp_path):
    rows = np.random.default_rng(7).normal(size=(100, 16)).astype(np.float32)
    with embtier.open(tmp_path) as store:
        store.create_table("t", 16).upsert(range(100), rows)
    reports = []
    embtier.verify(tmp_path, lambda *report: reports.append(report))
    assert reports[-1] == (100, 100)
    with pytest.raises(ZeroDivisionError):
        embtier.verify(tmp_path, lambda done, total: 1 / 0)

    (segment,) = tmp_path.glob("*.segment")
    segment.write_bytes(segment.read_bytes().replace(rows[42].tobytes(), rows[41].tobytes()))
    with pytest.raises(embtier.CorruptError) as caught:
        embtier.verify(tmp_path)
    (damage,) = pickle.loads(pickle.dumps(caught.value)).damage
    assert (damage.file, damage.table, damage.keys) == (segment.name, "t", (42,))
    with embtier.open(tmp_path) as store, pytest.raises(embtier.CorruptError):
        store["t"].lookup([42])


def test_the_other_rows_of_a_damaged_table_are_exported_and_a_repair_names_the_lost(tmp_path):
    rows = np.random.default_rng(7).normal(size=(100, 16)).astype(np.float32)
    with embtier.open(tmp_path) as store:
        store.create_table("t", 16).upsert(range(100), rows)
    (segment,) = tmp_path.glob("*.segment")
    segment.write_bytes(segment.read_bytes().replace(rows[42].tobytes(), rows[41].tobytes()))
    others = np.delete(np.arange(100), 42)

    with embtier.open(tmp_path, readonly=True) as store:
        store.check_health()
        keys, found = store["t"].export(skip_damaged=True)
        assert (keys == others).all() and (found == rows[others]).all()
        assert store.stats()["damaged_rows"] == 1
        for call in store["t"].export, store.check_health:
            with pytest.raises(embtier.CorruptError):
                call()

    assert [damage.keys for damage in embtier.repair(tmp_path)] == [(42,)]
    assert embtier.repair(tmp_path) == []
    with embtier.open(tmp_path) as store:
        keys, found = store["t"].export()
        assert (keys == others).all() and (found == rows[others]).all()


def test_deltas_apply_in_turn_beside_a_training_thread(tmp_path):
    stop = threading.Event()

    def train(table):
        random = np.random.default_rng(0)
        while not stop.is_set():
            table.apply(random.integers(0, 2000, 64), np.ones((64, 4)))
            table.remove(random.integers(0, 2000, 2))

    with embtier.open(tmp_path / "trainer") as store:
        trainer = threading.Thread(target=train, args=[store.create_table("t", 4)])
        store.snapshot(tmp_path / "0")
        trainer.start()
        for day in range(1, 11):
            if day == 10:
                stop.set()
                trainer.join()
            store.export_delta(tmp_path / f"{day}.delta", since=tmp_path / f"{day - 1}")
            store.snapshot(tmp_path / f"{day}")
        expected = store["t"].export(state=True)
    with embtier.open(tmp_path / "0") as replica:
        for day in range(1, 11):
            replica.apply_delta(tmp_path / f"{day}.delta")
        keys, rows = replica["t"].export(state=True)
    assert len(keys) and np.array_equal(keys, expected[0]) and np.array_equal(rows, expected[1])


def test_dram_for_rows_holds_that_many():
    dram = embtier.dram_for_rows(50_000, 16, embtier.Adam(), path=None)
    with embtier.open(None, dram) as store:
        table = store.create_table("t", 16, embtier.Adam())
        table.upsert(range(50_000), np.zeros((50_000, 16)))
        with pytest.raises(embtier.FullError):
            table.upsert(range(100_000), np.zeros((100_000, 16)))
        assert len(table) == 50_000


def test_programs_start_through_their_entry_points(run_script):
    result = run_script("""
        import sys, embtier._programs
        assert "torch" not in sys.modules
        with embtier.open("store") as store:
            store.create_table("users", 3)
        sys.argv[1:] = ["info", "store"]
        embtier._programs.embtier()
    """)
    assert "users" in result.stdout
