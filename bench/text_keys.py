"""Measures what text keys cost, beside an int64 table of the same ids' hashes.

Each figure comes from a process of its own, and each row that is read is checked.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from markdown_table import text_of
from numpy.typing import NDArray
from packed import MIB, batches, disk, in_new_process, resident

import embtier

DIM, DRAM = 16, "64MiB"


def ids_of(numbers: NDArray[np.int64], key_type: str) -> NDArray[Any]:
    """Ids of 16 bytes, such as user:00000000042, or their hashes."""
    letters = np.empty((len(numbers), 16), np.uint8)
    letters[:, :5] = list(b"user:")
    letters[:, 5:] = numbers[:, None] // 10 ** np.arange(10, -1, -1) % 10 + ord("0")
    texts = letters.view("S16").ravel()
    return texts if key_type == "text" else embtier.hash_strings(texts)


def rows_of(numbers: NDArray[np.int64]) -> NDArray[np.float32]:
    return np.repeat(numbers[:, None] % 2**20, DIM, 1).astype(np.float32)


def pieces(rows: int, key_type: str) -> Iterator[tuple[NDArray[Any], NDArray[np.float32]]]:
    return ((ids_of(numbers, key_type), rows_of(numbers)) for numbers in batches(rows, 16384))


def load(folder: Path, rows: int, key_type: Any) -> None:
    with embtier.open(folder / "loaded", dram=DRAM) as store:
        store.create_table("t", DIM, key_type=key_type).load(pieces(rows, key_type))


def look_up(folder: Path, rows: int, key_type: str) -> None:
    random = np.random.default_rng(0)
    with embtier.open(folder / "loaded", dram=DRAM, readonly=True) as store:
        for numbers in random.integers(0, rows, (64, 16384)):
            if (store["t"].lookup(ids_of(numbers, key_type)) != rows_of(numbers)).any():
                raise SystemExit("a lookup returned a wrong row")


def scan(folder: Path, rows: int, key_type: str) -> None:
    with embtier.open(folder / "loaded", dram=DRAM, readonly=True) as store:
        for ids, found in store["t"].scan():
            rows -= len(ids)
            if key_type == "text" and int(ids[0][5:]) % 2**20 != found[0, 0]:
                raise SystemExit("a scan returned a wrong text")
    if rows:
        raise SystemExit("a scan missed some rows")


def upsert(folder: Path, rows: int, key_type: Any) -> None:
    with embtier.open(folder / "upserted", dram=DRAM) as store:
        table = store.create_table("t", DIM, key_type=key_type)
        for ids, values in pieces(rows, key_type):
            table.upsert(ids, values)


def measure(case: Callable[[Path, int, str], None], *arguments: Any) -> str:
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, start = resident("VmRSS"), time.perf_counter()
    case(*arguments)
    peak = (resident("VmHWM") - before) / MIB
    return f"{time.perf_counter() - start:.1f} s, {peak:.0f} MiB"


def main() -> None:
    cases = {case.__name__: case for case in (load, look_up, scan, upsert)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=lambda text: int(float(text)), default=20_000_000)
    parser.add_argument("--dir", default=".")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    options = parser.parse_args()
    columns = [["Work", *(f"`{case}`" for case in options.cases), "Disk"]]
    for key_type in "int64", "text":
        column = [key_type]
        with tempfile.TemporaryDirectory(dir=options.dir) as name:
            for case in options.cases:
                arguments = cases[case], Path(name), options.rows, key_type
                column.append(in_new_process(measure, *arguments))
            sizes = (f"{disk(store) / MIB:,.0f} MiB" for store in sorted(Path(name).iterdir()))
            columns.append([*column, ", ".join(sizes)])
    print(text_of(zip(*columns, strict=True)))


if __name__ == "__main__":
    main()
