"""Hit rates of embtier's policies, beside libcachesim's at the same number of rows.

Both sides start cold and get the same requests: each batch's distinct ids. The real traces are
looked for in --data. It needs libcachesim, and matplotlib for --plot.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import libcachesim
import numpy as np
from performance_page import save_chart
from traces import Ids, real_traces, zipf_ids

import embtier

PEERS = ("LRU", "LFU", "S3FIFO", "WTinyLFU")
SHARES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
EXPONENTS = (0.8, 1.05, 1.2)
BATCH = 64
ZIPF_KEYS, ZIPF_IDS = 200_000, 4_000_000


@dataclass
class Trace:
    name: str
    ids: Ids

    def __post_init__(self) -> None:
        cuts = range(0, len(self.ids), BATCH)
        self.batches = [
            np.array(list(dict.fromkeys(self.ids[i : i + BATCH].tolist()))) for i in cuts
        ]
        self.requests = np.concatenate(self.batches)
        self.keys = np.unique(self.ids)


class Ours:
    """A cold store of some keys, which caches about that many rows."""

    def __init__(
        self,
        keys: Ids,
        rows: int,
        policy: Literal["lfu", "lru"],
        path: str,
        dim: int = 0,
        batch: int = BATCH,
    ) -> None:
        dim = dim or max(16, 2**19 // rows)  # Wide enough to need twice the least budget.
        with embtier.open(path, "64MiB") as store:
            table = store.create_table("t", dim, max_batch=batch)
            for some in np.array_split(keys, len(keys) // 4096 + 1):
                table.upsert(some, np.zeros((len(some), dim), np.float32))
        dram = embtier.dram_for_rows(rows, dim, path=path, policy=policy, threads=1)
        self.store = embtier.open(path, dram, policy, threads=1, readonly=True)

    def hit_rate(self, batches: list[Ids]) -> float:
        table, before = self.store["t"], self.store.stats()["misses"]
        for batch in batches:
            table.lookup(batch)
        return float(1 - (self.store.stats()["misses"] - before) / sum(map(len, batches)))

    def rows(self) -> int:
        return int(self.store.stats()["tiers"]["dram"]["rows"])


def peer_hit_rate(name: str, rows: int, requests: Ids) -> float:
    cache, request = getattr(libcachesim, name)(cache_size=rows), libcachesim.Request()
    request.obj_size, hits = 1, 0
    for id in requests.tolist():
        request.obj_id = id
        hits += cache.get(request)
    return hits / len(requests)


def compare(trace: Trace, share: float, directory: str | Path) -> dict[str, float]:
    """In percent. Each peer holds as many rows as the policy of ours that it is compared with."""
    rates = {}
    policies: dict[Literal["lfu", "lru"], tuple[str, ...]] = {"lru": PEERS[:1], "lfu": PEERS[1:]}
    for policy, peers in policies.items():
        with tempfile.TemporaryDirectory(dir=directory) as path:
            ours = Ours(trace.keys, int(share * len(trace.keys)), policy, path)
            with ours.store:
                rates[f"embtier {policy}"] = 100 * ours.hit_rate(trace.batches)
                rates |= {p: 100 * peer_hit_rate(p, ours.rows(), trace.requests) for p in peers}
    return rates


def lead(rates: dict[str, float]) -> float:
    """Of the default policy over the best of its peers, in points."""
    return rates["embtier lfu"] - max(rates[peer] for peer in PEERS[1:])


def after_a_move(exponent: float, keys: int, directory: str | Path) -> Iterator[tuple[int, float]]:
    """Points behind the best fixed tenth of the rows: at the end of a steady run, then at so many
    cachefuls of ids after every rank has gone to another key."""
    rows = keys // 10
    with tempfile.TemporaryDirectory(dir=directory) as path:
        ours = Ours(np.arange(keys), rows, "lfu", path)
        with ours.store:
            ours.hit_rate(Trace("", zipf_ids(exponent, keys, 150 * rows)).batches)
            moved, done = np.random.default_rng(0).permutation(keys), 0
            for end in (0, 10, 20, 40, 80):
                ranks = Trace("", zipf_ids(exponent, keys, (end - done or 5) * rows, seed=2 + end))
                batches = [moved[batch] if end else batch for batch in ranks.batches]
                last = len(batches) - 5 * rows // BATCH
                if last > 0:
                    ours.hit_rate(batches[:last])
                rate = ours.hit_rate(batches[max(last, 0) :])
                best = np.mean(np.concatenate(ranks.batches[max(last, 0) :]) < ours.rows())
                yield end, 100 * (float(best) - rate)
                done = end


def after_a_move_in_large_batches(dim: int, directory: str | Path) -> float:
    """Points behind the best fixed choice of 33,000 rows of 400,000, from 300 to 400 batches of
    4,096 ids after every rank of Zipf 0.95 has gone to another key."""
    keys, batch, steady = 400_000, 4096, 1200
    ids = zipf_ids(0.95, keys, (steady + 400) * batch).reshape(-1, batch)
    ranks, moved = [np.unique(each) for each in ids], np.random.default_rng(0).permutation(keys)
    with tempfile.TemporaryDirectory(dir=directory) as path:
        ours = Ours(np.arange(keys), 33_000, "lfu", path, dim, batch)
        with ours.store:
            ours.hit_rate(ranks[:steady] + [moved[each] for each in ranks[steady:-100]])
            rate = ours.hit_rate([moved[each] for each in ranks[-100:]])
            return 100 * (float(np.mean(np.concatenate(ranks[-100:]) < ours.rows())) - rate)


def plot(results: dict[str, list[dict[str, float]]], file: str) -> None:
    from matplotlib import pyplot

    figure, grid = pyplot.subplots(2, 3, figsize=(10, 6), layout="constrained")
    for axes, (name, points) in zip(grid.flat, results.items(), strict=False):
        for policy in points[0]:
            style = {"lw": 2.5, "alpha": 0.7} if "embtier" in policy else {"lw": 1, "ls": "--"}
            axes.plot([100 * s for s in SHARES], [p[policy] for p in points], label=policy, **style)
        axes.set_title(name)
    figure.supxlabel("Rows cached, % of distinct ids")
    figure.supylabel("Hit rate, %")
    figure.legend(*grid.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    save_chart(figure, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the directory of the real traces")
    parser.add_argument("--dir", default=".", help="where to make scratch stores")
    parser.add_argument("--plot", help="an SVG or PNG file to write")
    options = parser.parse_args()
    traces = [Trace(*each) for each in real_traces(options.data).items()] if options.data else []
    traces += [Trace(f"Zipf {s}", zipf_ids(s, ZIPF_KEYS, ZIPF_IDS)) for s in EXPONENTS]
    results = {t.name: [compare(t, share, options.dir) for share in SHARES] for t in traces}
    leads = {name: dict(zip(SHARES, map(lead, p), strict=True)) for name, p in results.items()}
    moves = {f"Zipf {s}": dict(after_a_move(s, ZIPF_KEYS, options.dir)) for s in EXPONENTS}
    large = {f"dim {dim}": after_a_move_in_large_batches(dim, options.dir) for dim in (16, 64)}
    report = {"hit_rates": results, "leads": leads, "moves": moves, "large_batch_moves": large}
    print(json.dumps(report, indent=2))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
