"""Measures what a packed table costs.

costs   RAM, disk and reads for each key, and the rate of cold lookups beside the log's
train   the peak RAM of training a table from nothing to --rows keys
follow  the peak RAM of a reader's refresh, and of exporting and applying a delta
serve   imports --rows keys, and serves them to a Redis client
"""

import argparse
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import TypeVar

import numpy as np
from markdown_table import Rows, text_of
from numpy.typing import NDArray

import embtier

T = TypeVar("T")
Keys = NDArray[np.int64]
BATCH, MIB = 65536, 2**20
NEVER = 2**64 - 1


def keys_of(numbers: Keys) -> Keys:
    """A bijection, so that distinct random keys need not be kept."""
    x = numbers.astype(np.uint64) * np.uint64(0xBF58476D1CE4E5B9)
    return (x ^ x >> np.uint64(31)).view(np.int64)


def rows_of(keys: Keys, dim: int) -> NDArray[np.float32]:
    return (keys[:, None] >> 44).astype(np.float32) + np.arange(dim, dtype=np.float32)


def batches(rows: int, size: int = BATCH) -> Iterator[Keys]:
    return (np.arange(start, min(start + size, rows)) for start in range(0, rows, size))


def resident(field: str, process: int | str = "self") -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def disk(folder: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in folder.iterdir())


def cold_lookups(folder: Path, keys: Keys, dim: int | None) -> tuple[float, float]:
    """Returns the keys a second, and the reads for each. With a dim, it checks the rows."""
    with embtier.open(folder, readonly=True, dram="1MiB") as store:
        start = time.perf_counter()
        rows = [store["t"].lookup(batch) for batch in np.split(keys, len(keys) // 4096)]
        seconds = time.perf_counter() - start
        if dim and (np.concatenate(rows) != rows_of(keys, dim)).any():
            raise SystemExit("a lookup returned a wrong row")
        stats = store.stats()
        return len(keys) / seconds, stats["ssd_rows_read"] / stats["misses"]


def costs(folder: Path, rows: int, dim: int) -> Rows:
    log, packed, dense = folder / "log", folder / "packed", folder / "dense"
    for path, make_keys in (log, keys_of), (dense, np.asarray):
        with embtier.open(path, dram="64MiB", pack_above_rows=NEVER) as store:
            table = store.create_table("t", dim)
            for keys in map(make_keys, batches(rows, 8192)):
                table.upsert(keys, rows_of(keys, dim))
            if path == log:
                store.snapshot(packed)
    rams, disks = [], []
    for path in log, packed, dense:
        if path != log:
            with embtier.open(path, dram="64MiB") as store:
                store.pack()
        with embtier.open(path, readonly=True, dram="1MiB") as store:
            index_bytes = store.stats()["ssd_index_bytes"]
        payload = rows * (4 * dim + (0 if path == dense else 8))
        rams.append(f"{index_bytes / rows:.2f}")
        disks.append(f"{disk(path) / payload:.2f}")

    random = np.random.default_rng(0)
    ratios = []
    for _ in range(7):
        keys = keys_of(random.integers(0, rows, 65536))
        (rate, reads), (log_rate, _) = cold_lookups(packed, keys, dim), cold_lookups(log, keys, dim)
        ratios.append(rate / log_rate)
    _, absent = cold_lookups(packed, keys_of(random.integers(rows, 2**62, 2**18)), None)
    yield "Cost", f"Dim {dim}, {rows / 1e6:g}M rows"
    yield "RAM per key: log, packed, packed with consecutive keys", ", ".join(rams) + " B"
    yield "Disk, in the same order", ", ".join(disks) + "×"
    yield "Reads per packed row, and per absent key", f"{reads:.3f}, {absent:.3f}"
    yield "Lookup throughput, packed / log", f"{statistics.median(ratios):.2f}"


def train(folder: Path, rows: int, dim: int) -> Rows:
    """Each step has new keys, and an eighth as many old ones."""
    dram, random = 256 * MIB, np.random.default_rng(0)
    gradients = np.ones((BATCH + BATCH // 8, dim), np.float32)
    before, report_at = resident("VmRSS"), 16_000_000
    yield "Keys", "Peak resident MiB", "Of that, beside `dram`, per key", "Disk per key"
    with embtier.open(folder, dram=dram) as store:
        table = store.create_table("t", dim, embtier.SGD(lr=1), embtier.Constant(0))
        for step, new in enumerate(batches(rows), 1):
            old = new[0] - random.zipf(1.2, BATCH // 8).clip(max=new[0])
            table.apply(keys_of(np.concatenate([new, old])), gradients[: len(new) + len(old)])
            if step % 128 == 0:
                store.commit()
            if len(table) >= min(report_at, rows):
                report_at *= 2
                peak = resident("VmHWM") - before
                sizes = (f"{size / len(table):.1f} B" for size in (peak - dram, disk(folder)))
                yield f"{len(table) / 1e6:.0f}M", f"{peak / MIB:,.0f}", *sizes
        present = table.lookup(keys_of(random.integers(0, rows, 100_000)))
        if len(table) != rows or (present > -1).any():
            raise SystemExit("an update was lost")


def peak_of(folder: Path, readonly: bool, call: Callable[[embtier.Store], object]) -> str:
    """Returns the peak RAM, beside dram, of an open, some lookups and a call."""
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = resident("VmRSS")
    with embtier.open(folder, readonly=readonly, dram="16MiB") as store:
        store["t"].lookup(keys_of(np.arange(-300_000, 0)))  # These touch the whole mapped index.
        call(store)
        return f"{(resident('VmHWM') - before) / MIB - 16:.0f} MiB"


def in_new_process(call: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1) as process:
        return process.submit(call, *arguments).result()


def change(live: Path, count: int, dim: int) -> None:
    with embtier.open(live, dram="64MiB") as writer:
        for keys in map(keys_of, batches(count)):
            writer["t"].upsert(keys, rows_of(keys, dim) + count)
        writer["t"].remove(keys_of(np.arange(count // 100)))


def refresh(live: Path, count: int, dim: int, reader: embtier.Store) -> None:
    in_new_process(change, live, count, dim)
    reader.refresh()
    last = keys_of(np.array([count - 1]))
    if (reader["t"].lookup(last) != rows_of(last, dim) + count).any():
        raise SystemExit("the reader has an old row")


def follow(folder: Path, rows: int, dim: int) -> Rows:
    live, base, replica, delta = (folder / name for name in ("live", "base", "replica", "delta"))
    with embtier.open(live) as store:
        pieces = ((keys, rows_of(keys, dim)) for keys in map(keys_of, batches(rows)))
        store.create_table("t", dim).load(pieces)
        store.snapshot(replica)
    yield "Rows changed", "A reader's refresh", "Exporting a delta", "Applying it"
    for count in rows // 12, rows // 2:
        shutil.rmtree(base, ignore_errors=True)
        embtier.restore(live, base)
        calls = (
            (live, True, partial(refresh, live, count, dim)),
            (live, True, methodcaller("export_delta", delta, since=base)),
            (replica, False, methodcaller("apply_delta", delta)),
        )
        yield f"{count / 1e6:g}M", *(in_new_process(peak_of, *each) for each in calls)


def write_input(folder: Path, rows: int, dim: int) -> None:
    for name, dtype, shape in ("keys", "<i8", (rows,)), ("rows", "<f4", (rows, dim)):
        with open(folder / f"{name}.npy", "wb") as file:
            header = {"descr": dtype, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for keys in map(keys_of, batches(rows)):
                file.write((keys if name == "keys" else rows_of(keys, dim)).tobytes())


def serve(folder: Path, rows: int, dim: int, program: str, seconds: float) -> Rows:
    import redis

    write_input(folder, rows, dim)
    store, start = folder / "store", time.perf_counter()
    command = [program, "import", store, "t", folder / "rows.npy", "--keys", folder / "keys.npy"]
    with subprocess.Popen(list(map(str, command))) as process:
        peak = 0
        while process.poll() is None:
            try:
                peak = resident("VmHWM", process.pid)
            except (OSError, StopIteration):
                break
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit("the import failed")
    yield f"{rows:,} keys of dim {dim}", "Measured"
    yield "`embtier import`", f"{time.perf_counter() - start:.0f} s, in {peak / MIB:.0f} MiB of RAM"
    yield "Disk, over the bytes of the keys and rows", f"{disk(store) / rows / (8 + 4 * dim):.2f}×"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    random, checked, start = np.random.default_rng(0), 0, time.perf_counter()
    command = [program, "serve", store, "--port", port, "--dram", "128MiB"]
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            while True:
                try:
                    socket.create_connection(("127.0.0.1", port)).close()
                    break
                except ConnectionError:
                    if process.poll() is not None:
                        raise SystemExit("the server failed") from None
                    time.sleep(0.005)
            client = redis.Redis("127.0.0.1", port)
            while not checked or time.perf_counter() - start < seconds:
                numbers = random.integers(0, rows + rows // 16, 256)
                keys = keys_of(numbers)
                replies = client.mget([f"t:{key}" for key in keys])
                pairs = zip(numbers, rows_of(keys, dim), strict=True)
                if replies != [row.tobytes() if n < rows else None for n, row in pairs]:
                    raise SystemExit("the server returned a wrong row")
                if not checked:
                    yield (
                        "The server's start, to its first reply",
                        f"{time.perf_counter() - start:.2f} s",
                    )
                checked += len(keys)
            peak = resident("VmHWM", process.pid)
            yield "The server's peak resident size", f"{peak / MIB:,.0f} MiB"
            yield "Keys checked", f"{checked / 1e6:.1f}M"
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=["costs", "train", "follow", "serve"])
    parser.add_argument("--rows", type=lambda text: int(float(text)), default=20_000_000)
    parser.add_argument("--dim", type=int, default=4)
    parser.add_argument("--dir", default=".")
    parser.add_argument("--program", default="embtier")
    parser.add_argument("--seconds", type=float, default=60, help="how long to serve")
    options = parser.parse_args()
    served = partial(serve, program=options.program, seconds=options.seconds)
    case = {"costs": costs, "train": train, "follow": follow, "serve": served}[options.case]
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        print(text_of(case(Path(folder), options.rows, options.dim)))


if __name__ == "__main__":
    main()
