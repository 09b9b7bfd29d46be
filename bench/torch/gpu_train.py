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
CASES: dict[str, tuple[int, Any, Any]] = {
    "lookup, dim 32": (32, embtier.SGD(), None),
    "Adam, dim 128": (128, embtier.Adam(), torch.optim.SparseAdam),
    "SGD, dim 128": (128, embtier.SGD(), torch.optim.SGD),
}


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
        "gpu": 3 * keys * row_bytes + 2**20,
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
        zipf = (torch.arange(1, keys + 1, device=device, dtype=torch.float64) ** -1.05).cumsum(0)
        gradient = torch.full((batch, dim), 0.01, device=device)
        times = []
        for _ in range(WARM_STEPS + STEPS):
            ids = torch.searchsorted(
                zipf, torch.rand(batch, device=device, dtype=zipf.dtype) * zipf[-1]
            )
            times.append([side(ids, gradient) for side in sides])
    ours, peer = (statistics.median(side) for side in zip(*times[WARM_STEPS:], strict=True))
    print(f"{name:16} embtier {ours:8.3f} ms, nn.Embedding {peer:8.3f} ms: {peer / ours:.2f}x")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=4_000_000)
    parser.add_argument("--batch", type=int, default=1_000_000)
    parser.add_argument("--device", default="cuda:0")
    flags = parser.parse_args(arguments)
    print(f"{flags.keys} keys, all on the GPU, Zipf 1.05, {flags.batch} fresh ids a call; medians.")
    for name in CASES:
        measure(name, flags.keys, flags.batch, flags.device)


if __name__ == "__main__":
    main()
