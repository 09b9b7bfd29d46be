"""A lookup and a training step on a GPU, against PyTorch's dense nn.Embedding on the same card."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import embtier

STEPS, WARM_STEPS, LOAD_KEYS = 11, 3, 1 << 16
TABLES, BAG_IDS = 26, 4
CASES: dict[str, tuple[int, Any, Any]] = {
    "lookup, dim 32": (32, embtier.SGD(), None),
    "Adam, dim 128": (128, embtier.Adam(), torch.optim.SparseAdam),
    "SGD, dim 128": (128, embtier.SGD(), torch.optim.SGD),
}


def zipf_ids(keys: int, count: int, device: str) -> Tensor:
    zipf = (torch.arange(1, keys + 1, device=device, dtype=torch.float64) ** -1.05).cumsum(0)
    return torch.searchsorted(zipf, torch.rand(count, device=device, dtype=zipf.dtype) * zipf[-1])


def timer(layer: torch.nn.Module, optimizer: Any) -> Callable[[Tensor, Tensor], float]:
    def milliseconds(ids: Tensor, gradient: Tensor) -> float:
        gradient.sum().item()  # Waits for the device.
        start = time.perf_counter()
        with torch.set_grad_enabled(optimizer is not None):
            rows = layer(ids)
        if optimizer is not None:
            rows.backward(gradient)
            optimizer.step()
            optimizer.zero_grad()
        rows[0, 0].item()
        return 1e3 * (time.perf_counter() - start)

    return milliseconds


def measure(name: str, keys: int, batch: int, device: str) -> None:
    dim, optimizer, make_peer = CASES[name]
    dense = torch.nn.Embedding(keys, dim, sparse=True, device=device)
    row_bytes = 4 * dim * (3 if isinstance(optimizer, embtier.Adam) else 1) + 64
    sizes: dict[str, Any] = {
        "dram": 2 * keys * row_bytes + 2**20,
        "gpu": 4 * keys * row_bytes + 2**20,
    }
    with embtier.open(None, **sizes) as store:
        table = store.create_table("t", dim, optimizer)
        layer = embtier.torch.Embedding(table).to(device)
        parts = torch.arange(keys, device=device).split(LOAD_KEYS)
        with torch.no_grad():
            for part in parts:
                table.upsert(part.cpu(), dense(part).cpu())
            if not all(torch.equal(layer(part), dense(part)) for part in parts):
                raise SystemExit("a lookup gave a wrong row")
        sides = (
            timer(layer, make_peer and embtier.torch.Optimizer(layer)),
            timer(dense, make_peer and make_peer(dense.parameters(), lr=optimizer.lr)),
        )
        gradient = torch.full((batch, dim), 0.01, device=device)
        times = []
        for _ in range(WARM_STEPS + STEPS):
            ids = zipf_ids(keys, batch, device)
            times.append([side(ids, gradient) for side in sides])
    ours, peer = (statistics.median(side) for side in zip(*times[WARM_STEPS:], strict=True))
    print(f"{name:16} embtier {ours:8.3f} ms, nn.Embedding {peer:8.3f} ms: {peer / ours:.2f}x")


def measure_tables(keys: int, batch: int, device: str) -> None:
    """Time a clipped step of a pooled model, whose tables share the keys and the batch."""
    rows, bags, dim = keys // TABLES, max(batch // (TABLES * BAG_IDS), 1), 64
    names = [f"t{number}" for number in range(TABLES)]
    dense = torch.nn.ModuleDict(
        {name: torch.nn.EmbeddingBag(rows, dim, mode="sum", device=device) for name in names}
    )
    table_bytes = keys * (4 * dim + 64) + 2**21
    with embtier.open(None, dram=2 * table_bytes, gpu=4 * table_bytes) as store:
        tables = {name: store.create_table(name, dim, embtier.SGD()) for name in names}
        layer = embtier.torch.EmbeddingBagCollection(tables).to(device)
        for name, table in tables.items():
            table.upsert(torch.arange(rows), dense[name].weight.detach().cpu())
        with torch.no_grad():
            layer(dict.fromkeys(names, torch.arange(rows, device=device)[:, None]))

        def peer(ids: dict[str, Tensor]) -> Tensor:
            return torch.cat([dense[name](ids[name]) for name in names], 1)

        sides: list[tuple[Callable[[Any], Tensor], torch.nn.Module, Any]] = [
            (lambda ids: layer(ids).values(), layer, embtier.torch.Optimizer(layer)),
            (peer, dense, torch.optim.SGD(dense.parameters(), lr=0.001)),
        ]
        times: list[list[float]] = [[], []]
        for _ in range(WARM_STEPS + STEPS):
            ids = {name: zipf_ids(rows, bags * BAG_IDS, device).view(bags, -1) for name in names}
            for own, (forward, model, optimizer) in zip(times, sides, strict=True):
                ids[names[-1]][0, 0].item()  # Waits for the device.
                start = time.perf_counter()
                loss = forward(ids).square().mean()
                torch.autograd.backward(loss)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                loss.item()
                own.append(1e3 * (time.perf_counter() - start))
    ours, theirs = (statistics.median(own[WARM_STEPS:]) for own in times)
    print(
        f"{TABLES} tables, clipped embtier {ours:8.3f} ms, nn.EmbeddingBag {theirs:8.3f} ms: "
        f"{theirs / ours:.2f}x"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=4_000_000)
    parser.add_argument("--batch", type=int, default=1_000_000)
    parser.add_argument("--device", default="cuda:0")
    flags = parser.parse_args(arguments)
    print(f"{flags.keys} keys, all on the GPU, Zipf 1.05, {flags.batch} fresh ids a call; medians.")
    for name in CASES:
        measure(name, flags.keys, flags.batch, flags.device)
    measure_tables(flags.keys, flags.batch, flags.device)


if __name__ == "__main__":
    main()
