"""PMEM and hot sets, through Python."""

import time

import numpy as np
import pytest

import embtier


def train(store):
    table = store.create_table("t", 32, embtier.Adagrad(lr=0.1), seed=1, exist_ok=True)
    for step in range(40):
        keys = np.random.default_rng(step).zipf(1.05, 2000) % 50_000
        table.apply(keys, table.lookup(keys) - 1)
    return table.lookup(np.arange(50_000))


@pytest.mark.parametrize("kind", ["memkind", "libpmem"])
def test_three_tiers_give_the_bits_of_one(tmp_path, kind):
    with embtier.open(None, "64MiB") as store:
        expected = train(store)
    # A store's own directory will do.
    with embtier.open(tmp_path, "1MiB", pmem="2MiB", pmem_path=tmp_path, pmem_kind=kind) as store:
        assert train(store).tobytes() == expected.tobytes()
        tiers = store.stats()["tiers"]
    assert list(tiers) == ["dram", "pmem", "ssd"]
    assert all(tier["hits"] > 0 and tier["seconds"] > 0 for tier in tiers.values())
    assert tiers["pmem"]["emulated"] and tiers["pmem"]["promotions"] > 0


@pytest.mark.parametrize("kind", ["memkind", "libpmem"])
def test_a_forked_child_that_exits_leaves_pmem_alone(run_script, kind):
    run_script(f"""
        import os, sys
        store = embtier.open(None, dram=0, pmem="32MiB", pmem_path=".", pmem_kind="{kind}")
        table, keys = store.create_table("t", 64), np.arange(50_000)
        rows = np.random.default_rng(0).random((len(keys), 64), np.float32)
        table.upsert(keys, rows)
        if os.fork() == 0:
            for size in (1, 8, 32) * ("{kind}" == "memkind"):  # Some land where the parent's was.
                embtier.open(None, dram=0, pmem=size << 20, pmem_path=".").close()
            sys.exit()
        assert os.wait()[1] == 0
        assert (table.lookup(keys) == rows).all()
    """)


def test_a_hot_set_comes_back(tmp_path):
    options = {"path": tmp_path / "store", "dram": "2MiB", "hot_set": tmp_path / "hot"}
    with embtier.open(**options) as store:
        train(store)
    with embtier.open(**options, readonly=True) as store:
        while store.stats()["reloading"]:
            time.sleep(0.001)
        store["t"].lookup(np.arange(1, 100))
        assert store.stats()["misses"] == 0
