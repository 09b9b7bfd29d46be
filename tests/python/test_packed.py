"""Packed tables. The oracle is a store with no path, which has only a cache."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from test_formats_tools import assert_same, rows_of, run

import embtier

SMALL = {"dram": "1MiB", "segment_bytes": "256KiB", "threads": 2}
# The table is a few times the size of the cache, and of a segment.
KEYS, DIM = 6000, 48


def state(table):
    """Every row with its state, by key."""
    keys, *fields = table.export(state=True)
    order = np.argsort(keys)
    return [len(table), keys[order].tobytes(), *(field[order].tobytes() for field in fields)]


def random_call(random, universe):
    keys = random.choice(universe, random.integers(1, 800))
    rows = random.standard_normal((len(keys), DIM), np.float32)
    share = random.random()
    return random.choice(
        [
            lambda table: table.apply(keys, rows),
            lambda table: table.upsert(keys, rows),
            lambda table: table.insert(keys, rows),
            lambda table: table.remove(keys[:100]),
            lambda table: table.lookup(keys).tobytes(),
            lambda table: table.contains(keys).tobytes(),
            lambda table: table.restrict(int(len(table) * (0.6 + 0.4 * share))),
        ],
        p=[0.35, 0.15, 0.1, 0.1, 0.15, 0.12, 0.03],
    )


@pytest.mark.parametrize(
    "seed, admit_after, background", [(0, 1, True), (1, 2, False), (2, 1, False)]
)
def test_a_table_that_packs_itself_is_an_ordinary_table(tmp_path, seed, admit_after, background):
    random = np.random.default_rng(seed)
    universe = random.integers(-(2**63), 2**63, KEYS) if seed < 2 else np.arange(KEYS) - 100
    options = {**SMALL, "pack_above_rows": 300, "background": background}
    definition = {"dim": DIM, "optimizer": embtier.Adagrad(lr=0.1), "admit_after": admit_after}
    store, oracle = embtier.open(tmp_path / "s", **options), embtier.open(None)
    for each in store, oracle:
        each.create_table("t", **definition).upsert(universe, np.ones((KEYS, DIM), np.float32))
    store.pack()
    store.snapshot(tmp_path / "base")
    store.snapshot(tmp_path / "replica")
    reader = embtier.open(tmp_path / "s", readonly=True, dram="16MiB")
    replica = embtier.open(tmp_path / "replica", **{**options, "dram": "16MiB"})
    for _ in range(25):
        for _ in range(random.integers(1, 12)):
            call = random_call(random, universe)
            assert np.all(call(store["t"]) == call(oracle["t"]))
        assert store.stats()["packed_rows"] > len(store["t"]) / 4
        random.choice([store.commit, store.commit, store.compact, store.pack])()
        store.export_delta(tmp_path / "delta", since=tmp_path / "base")
        shutil.rmtree(tmp_path / "base")
        store.snapshot(tmp_path / "base")
        replica.apply_delta(tmp_path / "delta")
        reader.refresh()
        expected = state(oracle["t"]), oracle["t"].lookup(universe)
        for each in store, reader, replica:
            assert state(each["t"]) == expected[0]
            assert (each["t"].lookup(universe) == expected[1]).all()
        if random.random() < 0.3:
            store.close()
            store = embtier.open(tmp_path / "s", **options)
    for each in store, oracle, reader, replica:
        each.close()
    embtier.verify(tmp_path / "s")
    embtier.verify(tmp_path / "replica")


def random_rows(count, dim=4):
    random = np.random.default_rng(count)
    return random.integers(-(2**63), 2**63, count), random.standard_normal((count, dim), np.float32)


def in_batches(keys, rows, size=1000):
    return ((keys[i : i + size], rows[i : i + size]) for i in range(0, len(keys), size))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("consecutive", [0, 4000, 9000])
def test_a_load_gives_what_upserts_into_an_empty_table_give(tmp_path, dtype, consecutive):
    keys, rows = random_rows(9000)
    keys[:consecutive] = np.arange(consecutive)
    if consecutive < 9000:
        keys[-2000:] = keys[3000:5000]
    with embtier.open(tmp_path / "s", **SMALL) as store, embtier.open(None) as oracle:
        table, expected = (each.create_table("t", 4, dtype=dtype) for each in (store, oracle))
        table.upsert([-5], [[1, 2, 3, 4]])
        table.load(in_batches(keys, rows))
        expected.upsert(keys, rows)
        assert state(table) == state(expected)
        assert store.stats()["packed_rows"] == len(expected)
        table.load([])
        assert len(table) == 0


def test_a_load_takes_state_from_a_scan_of_its_own_table_on_any_thread(tmp_path):
    keys, rows = random_rows(3000)
    with embtier.open(tmp_path / "s", **SMALL) as store:
        table = store.create_table("t", 4, embtier.Adam())
        table.apply(keys, rows)
        table.apply(keys[::3], rows[::3])
        expected, threads = state(table), []

        def batches():
            threads.append(threading.get_ident())
            yield from table.scan(500, state=True, stored=True)

        table.load(batches(), state=True, stored=True)
        assert (state(table), threads) == (expected, [threading.get_ident()])
        with ThreadPoolExecutor() as pool:
            pool.submit(table.load, batches(), state=True, stored=True).result()
        assert state(table) == expected


def test_a_load_that_fails_or_is_interrupted_leaves_the_old_rows(tmp_path):
    keys, rows = random_rows(20_000)
    with embtier.open(tmp_path / "s", **SMALL) as store:
        table = store.create_table("t", 4, dtype="float16")
        table.upsert([1], [[1, 2, 3, 4]])
        expected = state(table)

        def ending_in(last):
            yield from in_batches(keys, rows)
            yield last()

        for error, message, last in [
            (ZeroDivisionError, "zero", lambda: 1 / 0),
            (KeyboardInterrupt, None, lambda: signal.raise_signal(signal.SIGINT)),
            (ValueError, "shape", lambda: ([1], [[1, 2]])),
            (ValueError, "float16 cannot hold", lambda: ([1], [[1e9] * 4])),
            (embtier.Error, "its own calls", store.close),
        ]:
            with pytest.raises(error, match=message):
                table.load(ending_in(last))
            with pytest.raises(error, match=message):
                table.load(last() for _ in range(1))
            assert state(table) == expected
    assert sum(file.stat().st_size for file in (tmp_path / "s").glob("*.segment")) < 20_000
    with embtier.open(None) as store, pytest.raises(ValueError, match="a load"):
        store.create_table("t", 4).load([])


@pytest.mark.parametrize("dense, most_bytes", [(False, 1.5), (True, 0.126)])
def test_an_import_and_its_export_take_little_ram_for_a_key(tmp_path, dense, most_bytes):
    """The table fills several packed files, whose order must not be lost."""
    keys, rows = random_rows(100_000, 16)
    keys = np.arange(len(keys)) if dense else keys
    np.savez(tmp_path / "t.npz", keys=keys, rows=rows)
    run("import", tmp_path / "s", "t", tmp_path / "t.npz")
    run("export", tmp_path / "s", "t", tmp_path / "copy", "--format", "embtier")
    for name in "s", "copy":
        info = run("info", tmp_path / name)
        assert info["packed_rows"] == len(keys) and info["segments"] > 5
        assert info["ssd_index_bytes"] <= most_bytes * len(keys)
    assert_same(rows_of(tmp_path / "copy"), keys, rows)


def test_a_table_in_training_takes_under_eight_bytes_for_a_key(tmp_path):
    keys, rows = random_rows(400_000, 1)
    options = {"dram": "1MiB", "pack_above_rows": 50_000, "background": False}
    with embtier.open(tmp_path / "s", **options) as store:
        table = store.create_table("t", 1)
        for batch in in_batches(keys, rows, 20_000):
            table.apply(*batch)
            assert len(table) < 200_000 or store.stats()["ssd_index_bytes"] < 8 * len(table)


def test_the_first_row_of_a_word_stays_however_often_it_repeats(tmp_path):
    """The repeats outgrow the memory of the sort, and follow a run of consecutive keys."""
    dim, run_rows = 1024, 600
    words = [*range(run_rows), *[-7] * 9000, 3]
    rows = np.zeros((len(words), dim), np.float16)
    rows[:, 0] = np.arange(len(words)) % 2000
    np.save(tmp_path / "rows.npy", rows)
    (tmp_path / "words").write_text("".join(f"{word}\n" for word in words))
    flags = "--words", tmp_path / "words", "--integer-words", "--dtype", "float32"
    assert run("import", tmp_path / "s", "t", tmp_path / "rows.npy", *flags)["duplicates"] == 9000
    kept = slice(run_rows + 1)
    assert_same(rows_of(tmp_path / "s"), np.array(words[kept]), rows[kept].astype(np.float32))


def test_a_reshard_of_packed_stores_is_packed(tmp_path):
    whole, again, *shards = (tmp_path / name for name in ["whole", "again", "0", "1"])
    keys, rows = np.arange(5000), random_rows(5000)[1]
    with embtier.open(whole, **SMALL) as store:
        store.create_table("t", 4, max_rows=6000).load([(keys, rows)])
        store.commit(b"meta")
        expected = state(store["t"])
    embtier.reshard([whole], shards)
    embtier.reshard(shards, [again])
    for path in [*shards, again]:
        with embtier.open(path, readonly=True, **SMALL) as store:
            assert store.stats()["packed_rows"] == len(store["t"]) and store.meta == b"meta"
            assert path != again or state(store["t"]) == expected


@pytest.mark.parametrize("damage", ["cut", "key"])
def test_errors_from_a_packed_file_that_has_lost_keys_name_a_remedy_that_works(tmp_path, damage):
    keys, rows = random_rows(2000)
    with embtier.open(tmp_path, dram="1MiB") as store:
        store.create_table("t", 4).load([(keys[1:], rows[1:])])
    (file,) = tmp_path.glob("*.segment")
    data = bytearray(file.read_bytes())
    data[data.index(keys[1].tobytes())] ^= 1
    file.write_bytes(data if damage == "key" else b"")
    with embtier.open(tmp_path, dram="1MiB") as store:
        if damage == "cut":
            with pytest.raises(embtier.CorruptError, match=r"cannot read key.*embtier repair") as e:
                store["t"].upsert(keys[1:2], rows[1:2])
            assert "upsert or remove" not in str(e.value)
        else:
            store["t"].upsert(keys[:1], rows[:1])
            for rewrite in [store.pack, store.compact]:
                with pytest.raises(embtier.CorruptError, match="embtier repair"):
                    rewrite()
    embtier.repair(tmp_path)
    with embtier.open(tmp_path, dram="1MiB") as store:
        store["t"].upsert(keys, rows)
        store.pack()
        assert (store["t"].lookup(keys) == rows).all()


@pytest.mark.parametrize("count", [2, 3])
def test_a_load_of_a_bare_pair_says_to_put_it_in_a_list(tmp_path, count):
    with embtier.open(tmp_path, **SMALL) as store:
        table = store.create_table("t", 4)
        with pytest.raises(TypeError, match=r"\[\(keys, rows\)\]"):
            table.load(random_rows(count))


def test_a_pack_leaves_no_row_that_the_background_would_compact_meanwhile(tmp_path):
    # This store has so much dead space that the background starts to compact it at once.
    wasteful = Path(__file__).parents[1] / "faults/fixtures/format-1/store"
    for attempt in range(6):
        with embtier.open(
            shutil.copytree(wasteful, tmp_path / str(attempt)), dram="16MiB"
        ) as store:
            store.pack()
            assert store.stats()["packed_rows"] == store.stats()["rows"] > 0


def test_a_pack_makes_consecutive_keys_dense_in_whatever_order_they_were_loaded(tmp_path):
    keys = np.random.default_rng(0).permutation(50_000)
    with embtier.open(tmp_path) as store:
        table = store.create_table("t", 1)
        table.load([(keys, keys[:, None].astype(np.float32))])
        store.pack()
        assert store.stats()["ssd_index_bytes"] < len(keys) / 4
        assert (table.lookup(keys)[:, 0] == keys).all()
