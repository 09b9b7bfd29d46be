"""Times a tag beside a commit, and a rollback beside an open, in turns on one large table."""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from markdown_table import text_of

import embtier

BATCH = 65536


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--dim", type=int, default=16)
    parser.add_argument("--changed", type=int, default=BATCH, help="rows trained before each call")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", default=".")
    options = parser.parse_args()
    random = np.random.default_rng(0)
    keys = random.integers(-(2**63), 2**63, options.rows)
    values = np.ones((max(BATCH, options.changed), options.dim), np.float32)
    seconds = defaultdict(list)

    @contextmanager
    def timed(call: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[call].append(time.perf_counter() - start)

    def train(table: embtier.Table) -> None:
        table.apply(random.choice(keys, options.changed), values[: options.changed])

    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        with embtier.open(folder, dram="256MiB") as store:
            table = store.create_table("t", options.dim)
            for batch in np.array_split(keys, -(-len(keys) // BATCH)):
                table.upsert(batch, values[: len(batch)])
        for _ in range(options.rounds):
            with timed("open"):
                store = embtier.open(folder, dram="256MiB")
            with store:
                table = store["t"]
                store.commit()  # A writer's first commit is a full one, which would flatter a tag.
                train(table)
                with timed("commit"):
                    store.commit()
                train(table)
                with timed("tag"):
                    store.tag("v")
                tagged = table.lookup(keys[:1_000_000])
                train(table)
                with timed("rollback"):
                    store.rollback("v")
                if (table.lookup(keys[:1_000_000]) != tagged).any():
                    raise SystemExit("the rollback left other rows than were tagged")
    calls = "commit", "tag", "open", "rollback"
    medians = [f"{statistics.median(seconds[call]):.3f} s" for call in calls]
    print(text_of([[call.capitalize() for call in calls], medians]))


if __name__ == "__main__":
    main()
