"""Packed tables. The oracle is a store with no path, which has only a cache."""

import shutil

import numpy as np
import pytest

import embtier

SMALL = {"dram": "1MiB", "segment_bytes": "64KiB", "threads": 2}


def state(table):
    """Every row with its state, by key."""
    keys, *fields = table.export(state=True)
    order = np.argsort(keys)
    return [len(table), keys[order].tobytes(), *(field[order].tobytes() for field in fields)]


def disk(path):
    return sum(file.stat().st_size for file in path.glob("*.segment"))


def random_call(random, universe):
    keys = random.choice(universe, random.integers(1, 3000))
    rows = random.standard_normal((len(keys), 16), np.float32)
    share = random.random()
    return random.choice(
        [
            lambda table: table.apply(keys, rows),
            lambda table: table.upsert(keys, rows),
            lambda table: table.insert(keys, rows),
            lambda table: table.remove(keys[:500]),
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
    universe = random.integers(-(2**63), 2**63, 40_000) if seed < 2 else np.arange(-100, 39_900)
    options = {**SMALL, "pack_above_rows": 2000, "background": background}
    definition = {"dim": 16, "optimizer": embtier.Adagrad(lr=0.1), "admit_after": admit_after}
    store, oracle = embtier.open(tmp_path / "s", **options), embtier.open(None)
    for each in store, oracle:
        each.create_table("t", **definition).upsert(universe, np.ones((40_000, 16), np.float32))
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
