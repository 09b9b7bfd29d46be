"""Train a table far larger than memory through PyTorch, and report the peak resident size.

The size is that of the weights, and every row is stored before training. Row-wise Adagrad adds one
float to a row. The files take somewhat more, and are deleted at the end.
"""

import argparse
import json
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from match import positive
from torch import Tensor, nn
from workload import BATCH_IDS, EXPONENT, keys_of

import embtier

GIB, BAG_LENGTH, LOAD_BYTES, LIMIT_BYTES = 1 << 30, 8, 16 << 20, 3 << 30


def first_rows(rows: Tensor, pattern: Tensor) -> Tensor:
    """Each row's weights before training, which differ from row to row."""
    return pattern[rows % len(pattern)] + (rows // len(pattern) * 1e-6)[:, None]


def batches(rows: int, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield row numbers and labels. A table of Zipf's odds would itself take too much memory."""
    random = np.random.default_rng(1)
    for _ in range(steps):
        ranks = np.empty(0, np.int64)
        while len(ranks) < BATCH_IDS:
            drawn = random.zipf(EXPONENT, BATCH_IDS)
            ranks = np.concatenate([ranks, drawn[drawn <= rows]])
        # A prime above any number of rows, so that hot rows are spread all over the files.
        bags = torch.from_numpy(ranks[:BATCH_IDS] * 2654435761 % rows).view(-1, BAG_LENGTH)
        yield bags, ((bags % 2).sum(1) > BAG_LENGTH // 2).float()


def run(store: embtier.Store, rows: int, dim: int, steps: int) -> dict[str, Any]:
    torch.manual_seed(1)
    table = store.create_table("big", dim, embtier.RowWiseAdagrad(lr=0.01), max_batch=BATCH_IDS)
    pattern = torch.randn(max(LOAD_BYTES // (4 * dim), 1), dim) * 0.01
    start = time.perf_counter()
    for first in range(0, rows, len(pattern)):
        numbers = torch.arange(first, min(first + len(pattern), rows))
        table.upsert(keys_of(numbers), first_rows(numbers, pattern))
    store.commit()
    loaded = time.perf_counter()

    bag = embtier.torch.EmbeddingBag(table, mode="sum")
    model = nn.Sequential(bag, nn.Linear(dim, 1))
    dense, sparse = torch.optim.Adam(model.parameters(), lr=0.01), embtier.torch.Optimizer(model)
    losses, touched = [], torch.zeros(rows, dtype=torch.bool)
    loader = ((numbers, keys_of(numbers), labels) for numbers, labels in batches(rows, steps))
    for numbers, keys, labels in embtier.torch.Prefetcher(loader, lambda batch: {bag: batch[1]}):
        model.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(keys).squeeze(1), labels)
        loss.backward()  # type: ignore[no-untyped-call]
        dense.step()
        sparse.step()
        losses.append(loss.item())
        touched[numbers] = True
    store.commit()
    trained = time.perf_counter()

    sample = torch.cat([torch.randint(rows, (BATCH_IDS,)), numbers.view(-1)])
    moved = (torch.from_numpy(table.lookup(keys_of(sample))) != first_rows(sample, pattern)).any(1)
    if len(table) != rows or not torch.equal(moved, touched[sample]):
        sys.exit("the rows that changed are not those that were trained")
    stats = store.stats()
    return {
        "rows": rows,
        "dim": dim,
        "table_bytes": 4 * rows * dim,
        "disk_bytes": stats["tiers"]["ssd"]["bytes"],
        "dram_bytes": stats["dram_budget_bytes"],
        "cached_bytes": stats["tiers"]["dram"]["bytes"],
        "peak_rss_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "load_s": loaded - start,
        "train_s": trained - loaded,
        "steps": steps,
        "ids_per_s": steps * BATCH_IDS / (trained - loaded),
        "trained_rows": int(touched.count_nonzero()),
        "ssd_rows_read": stats["ssd_rows_read"],
        "first_loss": losses[0],
        "last_loss": losses[-1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=embtier.parse_size, default="20GiB")
    parser.add_argument("--dim", type=positive, default=64)
    parser.add_argument("--dram", type=embtier.parse_size, default="512MiB")
    parser.add_argument("--steps", type=positive, default=500)
    parser.add_argument("--dir", default=".", help="on the SSD; not in memory, as /tmp may be")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    rows, needed = max(-(-arguments.size // (4 * arguments.dim)), 1), 1.3 * arguments.size
    try:
        if (free := shutil.disk_usage(arguments.dir).free) < needed:
            sys.exit(f"{arguments.dir} has {free / GIB:.1f} GiB free, not {needed / GIB:.1f}")
        with (
            tempfile.TemporaryDirectory(prefix="embtier-", dir=arguments.dir) as path,
            embtier.open(path, dram=arguments.dram) as store,
        ):
            result = run(store, rows, arguments.dim, arguments.steps)
    except (OSError, embtier.Error) as error:
        sys.exit(str(error))
    if arguments.json:
        print(json.dumps(result))
        return
    verdict = "met" if result["peak_rss_bytes"] < LIMIT_BYTES else "MISSED"
    print(
        f"{rows:,} rows, {result['table_bytes'] / GIB:.1f} GiB: "
        f"loaded in {result['load_s']:.0f} s, trained at {result['ids_per_s']:,.0f} ids/s, "
        f"loss {result['first_loss']:.3f} to {result['last_loss']:.3f}\n"
        f"peak resident size {result['peak_rss_bytes'] / GIB:.2f} GiB; limit 3 GiB, {verdict}"
    )


if __name__ == "__main__":
    main()
