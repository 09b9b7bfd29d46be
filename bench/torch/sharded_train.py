"""The bytes and time of a sharded training step, as the ids repeat more and more.

    torchrun --standalone --nproc-per-node 2 bench/torch/sharded_train.py

Bytes are those that the kernel saw a rank write. The stores are in memory, so all go to sockets.
Beside it, each rank times the same ids on an unsharded table of its own. The two take turns, and
each one's best round counts, since whichever comes first pays for the process's fresh memory.
"""

import argparse
import json
import re
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # If imported after init_process_group, it keeps gloo's threads alive.
from torch import Tensor
from workload import BATCH_IDS, DIM, Zipf, keys_of

import embtier

BAG_IDS, WARM_STEPS, ROUNDS = 8, 3, 4


def bytes_written() -> int:
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])


def train(layer: torch.nn.Module, batches: Sequence[Tensor]) -> tuple[float, float]:
    """The median bytes and milliseconds of a step."""
    sparse, sizes, times = embtier.torch.Optimizer(layer), [], []
    gradient = torch.randn(len(batches[0]), DIM)
    dist.barrier()
    for ids in batches:
        before, start = bytes_written(), time.perf_counter()
        layer(ids).backward(gradient)
        sparse.step()
        times.append(1000 * (time.perf_counter() - start))
        sizes.append(bytes_written() - before)
    return statistics.median(sizes[WARM_STEPS:]), statistics.median(times[WARM_STEPS:])


def measure(name: str, rows: Tensor) -> dict[str, object]:
    batches, ranks = list(keys_of(rows)), dist.get_world_size()
    results = []
    for kind in (embtier.torch.ShardedEmbeddingBag, embtier.torch.EmbeddingBag) * ROUNDS:
        with embtier.open(None, threads=1) as store:
            table = store.create_table("t", DIM, embtier.Adagrad(lr=0.05))
            results.append(train(kind(table, mode="sum"), batches))
    sent = results[0][0]
    sharded_ms, unsharded_ms = (min(ms for _, ms in results[kind::2]) for kind in (0, 1))
    distinct = statistics.median(len(ids.unique()) for ids in batches[WARM_STEPS:])
    return {
        "ids_from": name,
        "ids": batches[0].numel(),
        "distinct_ids": round(distinct),
        "bytes": round(sent),
        "formula_bytes": round(distinct * 2 * (8 + 4 * DIM) * (ranks - 1) / ranks),
        "ms": round(sharded_ms, 2),
        "unsharded_ms": round(unsharded_ms, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--keys", type=int, default=10_000_000, help="that the ids are drawn from")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun, as --help shows")
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    torch.manual_seed(dist.get_rank())
    shape = WARM_STEPS + arguments.steps, BATCH_IDS // BAG_IDS, BAG_IDS
    zipf = Zipf(arguments.keys).draw(dist.get_world_size(), *shape)[dist.get_rank()]
    cases = [
        measure("uniform", torch.randint(arguments.keys, shape)),
        measure("zipf", zipf),
        measure("zipf, 4 times over", zipf.repeat(1, 4, 1)),
        measure("100 keys", torch.randint(100, shape)),
    ]
    if dist.get_rank() == 0 and arguments.json:
        print(json.dumps({"ranks": dist.get_world_size(), "cases": cases}))
    elif dist.get_rank() == 0:
        for row in list(cases[0]), *(case.values() for case in cases):
            print("".join(f"{value!s:>20}" for value in row))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
