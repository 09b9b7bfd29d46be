"""Measures what a packed table costs.

costs   RAM, disk and reads for each key, and the rate of cold lookups beside the log's
train   the peak RAM of training a table from nothing to --rows keys
follow  the peak RAM of a reader's refresh, and of exporting and applying a delta
serve   imports --rows keys, and serves them to a Redis client
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import embtier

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


def costs(folder: Path, rows: int, dim: int) -> None:
    log, packed, dense = folder / "log", folder / "packed", folder / "dense"
    for path, make_keys in (log, keys_of), (dense, np.asarray):
        with embtier.open(path, dram="64MiB", pack_above_rows=NEVER) as store:
            table = store.create_table("t", dim)
            for keys in map(make_keys, batches(rows, 8192)):
                table.upsert(keys, rows_of(keys, dim))
            if path == log:
                store.snapshot(packed)
    for name, path in ("log", log), ("packed", packed), ("dense", dense):
        if path != log:
            with embtier.open(path, dram="64MiB") as store:
                store.pack()
        with embtier.open(path, readonly=True, dram="1MiB") as store:
            index_bytes = store.stats()["ssd_index_bytes"]
        payload = rows * (4 * dim + (0 if path == dense else 8))
        print(f"{name}: {index_bytes / rows:.2f} B of RAM a key, disk {disk(path) / payload:.3f}x")

    random = np.random.default_rng(0)
    ratios = []
    for _ in range(7):
        keys = keys_of(random.integers(0, rows, 65536))
        (rate, reads), (log_rate, _) = cold_lookups(packed, keys, dim), cold_lookups(log, keys, dim)
        ratios.append(rate / log_rate)
    _, absent = cold_lookups(packed, keys_of(random.integers(rows, 2**62, 2**18)), None)
    print(f"reads for a row {reads:.3f}, for an absent key {absent:.4f}")
    print(f"cold lookups, packed / log: {statistics.median(ratios):.2f}")


def train(folder: Path, rows: int, dim: int) -> None:
    """Each step has new keys, and an eighth as many old ones."""
    dram, random = 256 * MIB, np.random.default_rng(0)
    gradients = np.ones((BATCH + BATCH // 8, dim), np.float32)
    before, start, worst, report_at = resident("VmRSS"), time.perf_counter(), 0.0, 16_000_000
    with embtier.open(folder, dram=dram) as store:
        table = store.create_table("t", dim, embtier.SGD(lr=1), embtier.Constant(0))
        for step, new in enumerate(batches(rows), 1):
            old = new[0] - random.zipf(1.2, BATCH // 8).clip(max=new[0])
            table.apply(keys_of(np.concatenate([new, old])), gradients[: len(new) + len(old)])
            if step % 128 == 0:
                store.commit()
            if len(table) >= 16_000_000:
                per_key = (resident("VmRSS") - before - dram - 128 * MIB) / len(table)
                worst = max(worst, per_key)
            if len(table) >= min(report_at, rows):
                report_at *= 2
                peak = resident("VmHWM") - before
                print(
                    f"{len(table):,} keys in {time.perf_counter() - start:.0f} s: "
                    f"peak {peak / MIB:,.0f} MiB, or {(peak - dram) / len(table):.1f} B a key "
                    f"beside dram; disk {disk(folder) / len(table):.0f} B a key",
                    flush=True,
                )
        present = table.lookup(keys_of(random.integers(0, rows, 100_000)))
        if len(table) != rows or (present > -1).any():
            raise SystemExit("an update was lost")
        reads = store.stats()["ssd_rows_read"]
        table.lookup(keys_of(np.arange(rows, rows + 100_000)))
        reads = store.stats()["ssd_rows_read"] - reads
        print(f"reads for an absent key {reads / 100_000:.4f}")
    print(f"at any step from 16M keys, at most {worst:.1f} B a key beside dram and 128 MiB")


def peak_of(folder: Path, readonly: bool, call: Callable[[embtier.Store], object]) -> None:
    """Prints the peak RAM, in a new process, of an open, some lookups and a call."""
    if child := os.fork():
        if os.waitpid(child, 0)[1]:
            raise SystemExit("the call failed")
        return
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = resident("VmRSS")
    with embtier.open(folder, readonly=readonly, dram="16MiB") as store:
        rows = len(store["t"])
        store["t"].lookup(keys_of(np.arange(-300_000, 0)))  # These touch the whole mapped index.
        call(store)
        peak = resident("VmHWM") - before - 16 * MIB
    print(f"{peak / MIB:.0f} MiB, or {peak / rows:.1f} B a key, beside dram", flush=True)
    os._exit(0)


def follow(folder: Path, rows: int, dim: int) -> None:
    live, base, replica, delta = (folder / name for name in ("live", "base", "replica", "delta"))
    with embtier.open(live) as store:
        pieces = ((keys, rows_of(keys, dim)) for keys in map(keys_of, batches(rows)))
        store.create_table("t", dim).load(pieces)
        store.snapshot(replica)

    def change(writer: embtier.Store, count: int) -> None:
        for keys in map(keys_of, batches(count)):
            writer["t"].upsert(keys, rows_of(keys, dim) + count)
        writer["t"].remove(keys_of(np.arange(count // 100)))

    def refresh(count: int, reader: embtier.Store) -> None:
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            with embtier.open(live, dram="64MiB") as writer:
                change(writer, count)
            os._exit(0)
        reader.refresh()
        last = keys_of(np.array([count - 1]))
        if (reader["t"].lookup(last) != rows_of(last, dim) + count).any():
            raise SystemExit("the reader has an old row")

    for count in rows // 12, rows // 2:
        shutil.rmtree(base, ignore_errors=True)
        embtier.restore(live, base)
        for what, path, call in (
            ("refresh", live, partial(refresh, count)),
            ("export", live, lambda store: store.export_delta(delta, since=base)),
            ("apply", replica, lambda store: store.apply_delta(delta)),
        ):
            print(f"{what}, with {count:,} rows changed: ", end="", flush=True)
            peak_of(path, path == live, call)


def write_input(folder: Path, rows: int, dim: int) -> None:
    for name, dtype, shape in ("keys", "<i8", (rows,)), ("rows", "<f4", (rows, dim)):
        with open(folder / f"{name}.npy", "wb") as file:
            header = {"descr": dtype, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for keys in map(keys_of, batches(rows)):
                file.write((keys if name == "keys" else rows_of(keys, dim)).tobytes())


def serve(folder: Path, rows: int, dim: int, program: str, seconds: float) -> None:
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
    print(
        f"import: {time.perf_counter() - start:.0f} s, peak {peak / MIB:.0f} MiB, "
        f"disk {disk(store) / (rows * (8 + 4 * dim)):.3f}x",
        flush=True,
    )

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
                    print(f"first reply {time.perf_counter() - start:.2f} s after the start")
                checked += len(keys)
            peak = resident("VmHWM", process.pid)
            print(f"{checked:,} keys checked; the server's peak is {peak / MIB:,.0f} MiB")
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
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        if options.case == "serve":
            serve(Path(folder), options.rows, options.dim, options.program, options.seconds)
        else:
            cases = {"costs": costs, "train": train, "follow": follow}
            cases[options.case](Path(folder), options.rows, options.dim)


if __name__ == "__main__":
    main()
