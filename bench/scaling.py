"""Times the calls that touch a whole table, at two sizes and with keys in the indexes' own orders.

Each figure is CPU time. It should be about ten times as much for ten times the rows.
"""

import argparse
import ctypes
import resource
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from markdown_table import text_of
from numpy.typing import NDArray

import embtier

Keys = NDArray[np.int64]
Hashes = NDArray[np.uint64]

DIM, BATCH, CACHE_BYTES_PER_ROW = 4, 65536, 128
DRAM, RANDOM, LOG_ORDER, CACHE_ORDER = CASES = "DRAM", "libpmem", "Log's order", "Cache's order"


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def mix(x: Hashes) -> Hashes:
    """As in base/bits.h."""
    for factor in 0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93:
        x = x * np.uint64(factor)
        x ^= x >> np.uint64(32)
    return x


def hashes_of(keys: Keys, folder: Path) -> Hashes:
    """The hashes that the store in the folder gives these keys.

    A packed table is scanned in the order of its hashes, which picks the seed out of its manifest.
    """
    with embtier.open(folder / "packed") as store:
        store.pack()
        scanned = np.concatenate([part for part, _ in store["t"].scan()]).view(np.uint64)
    manifest = next((folder / "base").glob("*.manifest")).read_bytes()
    # The first frame is an LZ4 block, or else raw: see docs/internals/format.md.
    raw_bytes, packed_bytes = struct.unpack_from("<II", manifest, 24)
    raw = ctypes.create_string_buffer(manifest[32 : 32 + packed_bytes], raw_bytes)
    if packed_bytes < raw_bytes:
        ctypes.CDLL("liblz4.so.1").LZ4_decompress_safe(manifest[32:], raw, packed_bytes, raw_bytes)
    seeds = np.ndarray(raw_bytes - 7, np.uint64, raw.raw, strides=(1,))
    hashes = mix(scanned[:64, None] ^ seeds)
    for seed in seeds[np.all(hashes[:-1] < hashes[1:], axis=0)]:
        return mix(keys.view(np.uint64) ^ seed)
    raise SystemExit("no seed in the manifest gives the order of a scan; update hashes_of")


def in_order(keys: Keys, case: str, folder: Path) -> Keys:
    if case in (DRAM, RANDOM):
        return keys
    hashes = hashes_of(keys, folder)
    # The log's index is sorted by the whole hash, and the cache's pages by its low half.
    return keys[np.argsort(hashes if case == LOG_ORDER else hashes.astype(np.uint32))]


def batches(keys: Keys) -> Iterator[Keys]:
    return (keys[start : start + BATCH] for start in range(0, len(keys), BATCH))


def require(what: str, actual: int, low: float, high: float) -> None:
    if not low <= actual <= high:
        raise SystemExit(f"{what} left {actual:,} rows, not {low:,.0f} to {high:,.0f}")


def measure(program: str, folder: Path, rows: int, case: str) -> dict[str, float]:
    seconds: dict[str, float] = {}

    @contextmanager
    def timed(step: str) -> Iterator[None]:
        start = cpu_seconds()
        yield
        seconds[step] = cpu_seconds() - start

    def run(*words: object) -> None:
        subprocess.run([program, *map(str, words)], check=True, capture_output=True)

    # The cache has room for every row. A PMEM file serves one store at a time.
    cache_bytes = max(rows * CACHE_BYTES_PER_ROW, 32 << 20)
    plain = cached = partial(embtier.open, dram=cache_bytes, threads=1, background=False)
    if case != DRAM:
        (folder / "pmem").mkdir()
        pmem = {"pmem": cache_bytes, "pmem_path": folder / "pmem", "pmem_kind": "libpmem"}
        cached = partial(plain, dram=cache_bytes // 16, **pmem)
    ours, hot, delta = folder / "store", folder / "hot", folder / "delta"
    base, copy, followed = folder / "base", folder / "copy", folder / "followed"
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, rows)
    values = np.ones((BATCH, DIM), np.float32)

    with cached(ours, hot_set=hot) as store:
        store.create_table("t", DIM).upsert(keys[:1000], values[:1000])
        for path in base, copy, followed, folder / "packed":
            store.snapshot(path)
    keys = in_order(keys, case, folder)

    with cached(ours, hot_set=hot) as store:
        with timed("Upsert and commit"):
            for batch in batches(keys):
                store["t"].upsert(batch, values[: len(batch)])
            store.commit()
        with timed("Look up"):
            for batch in batches(keys):
                store["t"].lookup(batch)
        with timed("Export a delta"):
            store.export_delta(delta, since=base)

    with cached(copy) as store:
        with timed("Apply it"):
            store.apply_delta(delta)
        require("the delta", len(store["t"]), rows, rows)
        with timed("Remove half"):
            for batch in batches(keys[: rows // 2]):
                store["t"].remove(batch)
        with timed("Restrict to a tenth"):
            store["t"].restrict(rows // 10)
        require("restrict", len(store["t"]), rows // 10, rows // 10)

    # PMEM now holds the copy's rows, so the hot set has to be read from the SSD.
    with timed("Open, with a hot set"):
        store = cached(ours, hot_set=hot, readonly=True)
    require("the reload", store.stats()["reloaded_rows"], 0.9 * rows, rows)
    store.abandon()

    with plain(followed) as writer, cached(followed, readonly=True) as reader:
        writer.apply_delta(delta)
        with timed("Refresh: all rows new"):
            reader.refresh()
        require("the refresh", len(reader["t"]), rows, rows)
        writer["t"].restrict(rows // 10)
        writer.commit()
        with timed("Refresh: a tenth left"):
            reader.refresh()
        require("the refresh", len(reader["t"]), rows // 10, rows // 10)

    with timed("`embtier export`"):
        run("export", ours, "t", folder / "t.safetensors")
    with timed("`embtier import`"):
        run("import", folder / "imported", "t", folder / "t.safetensors")
    with timed("Reshard into two"):
        embtier.reshard([ours], [folder / "shard0", folder / "shard1"])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of the embtier program")
    parser.add_argument("--rows", type=int, default=300_000, help="of the smaller table")
    parser.add_argument("--rounds", type=int, default=3, help="of which the least time counts")
    parser.add_argument("--dir", default=".", help="where to make scratch files")
    arguments = parser.parse_args()
    if arguments.rows < 1000 or arguments.rounds < 1:
        parser.error("--rows must be at least 1000, and --rounds at least 1")

    def least_seconds(rows: int, case: str) -> dict[str, float]:
        rounds = []
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
                rounds.append(measure(arguments.program, Path(folder), rows, case))
        return {step: min(seconds[step] for seconds in rounds) for step in rounds[0]}

    cells: dict[str, list[str]] = {}
    for case in CASES:
        small, large = (least_seconds(times * arguments.rows, case) for times in (1, 10))
        for step, seconds in large.items():
            cells.setdefault(step, []).append(f"{seconds:.2f} s, {seconds / small[step]:.1f}×")
    print(f"CPU time for {10 * arguments.rows:,} rows, and over that for {arguments.rows:,}\n")
    print(text_of([("Call", *CASES), *((step, *row) for step, row in cells.items())]))


if __name__ == "__main__":
    main()
