"""How many SSD reads it would save to choose which rows share a page.

The first half of a trace decides an order for all its rows, and they are stored in that order: more
than eviction or compaction could do, as those see few rows at a time. The second half is then
looked up, with a tenth of the rows cached. "As trained" is the order that embtier leaves by itself,
after training on the first half. The real traces are looked for in --data.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from traces import Ids, real_traces, zipf_ids

import embtier

DIM, PAGE_ROWS = 64, 14
REAL_BATCH, ZIPF_BATCH, ZIPF_KEYS = 64, 16384, 2_000_000


def orders(keys: Ids, past: Ids, batch: int) -> dict[str, Ids]:
    """A row's head has its count and the step of its last write, and nothing else to go by."""
    places = np.searchsorted(keys, past)
    steps = np.zeros(len(keys), np.int64)
    np.maximum.at(steps, places, 1 + np.arange(len(past)) // batch)
    counts = np.bincount(places, minlength=len(keys))
    chance = np.random.default_rng(1).random(len(keys))
    return {
        "random": keys[np.argsort(chance)],
        "by warmth": keys[np.lexsort((chance, counts))],
        "by last step": keys[np.lexsort((chance, steps))],
    }


def reads(order: Ids, ids: Ids, batch: int, trains: bool, directory: str | Path) -> int:
    batches = [ids[start : start + batch] for start in range(0, len(ids), batch)]
    rows = np.zeros((batch, DIM), np.float32)
    with tempfile.TemporaryDirectory(dir=directory) as path:
        with embtier.open(path, "1MiB") as store:
            table = store.create_table("t", DIM, optimizer=embtier.SGD(lr=1))
            for keys in np.array_split(order, len(order) // PAGE_ROWS + 1):
                table.upsert(keys, rows[: len(keys)])
        dram = embtier.dram_for_rows(len(order) // 10, DIM, path=path, threads=1)
        with embtier.open(path, dram, threads=1) as store:
            for keys in batches[: len(batches) // 2]:
                store["t"].lookup(keys)
                if trains:
                    store["t"].apply(keys, rows)
            store.compact()
            before = store.stats()["ssd_reads"]
            for keys in batches[len(batches) // 2 :]:
                store["t"].lookup(keys)
            return int(store.stats()["ssd_reads"] - before)


def compare(keys: Ids, ids: Ids, batch: int, directory: str | Path) -> dict[str, int]:
    placed = orders(keys, ids[: len(ids) // 2], batch)
    results = {name: reads(order, ids, batch, False, directory) for name, order in placed.items()}
    return results | {"as trained": reads(placed["random"], ids, batch, True, directory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory of the real traces")
    parser.add_argument("--dir", default=".", help="where to make scratch stores")
    options = parser.parse_args()
    results = {}
    for name, ids in real_traces(options.data).items() if options.data else ():
        results[name] = compare(np.unique(ids), ids, REAL_BATCH, options.dir)
    for exponent in (0.8, 1.05):
        ids = zipf_ids(exponent, ZIPF_KEYS, ZIPF_KEYS)
        results[f"Zipf {exponent}"] = compare(np.arange(ZIPF_KEYS), ids, ZIPF_BATCH, options.dir)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
