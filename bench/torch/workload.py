"""The ids and memory that the benchmarks share."""

import mmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

DIM, BATCH_IDS, EXPONENT = 64, 16384, 1.05


class Zipf:
    """Draws row numbers. How hot a row is has nothing to do with where it lies."""

    def __init__(self, rows: int, seed: int = 1) -> None:
        self._random = np.random.default_rng(seed)
        self._odds = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -EXPONENT)
        self._rows = self._random.permutation(rows)

    def draw(self, *shape: int) -> Tensor:
        points = self._random.random(shape) * self._odds[-1]
        return torch.from_numpy(self._rows[np.searchsorted(self._odds, points)])


def keys_of(rows: Tensor) -> Tensor:
    """A random int64 for each row number, and no two the same: SplitMix64's output function."""
    x: Any = (rows.numpy().astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((x ^ x >> np.uint64(31)).view(np.int64))


def on_huge_pages(*shape: int) -> Tensor:
    """Float32 zeros."""
    memory = mmap.mmap(-1, 4 * int(np.prod(shape)), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).view(shape).zero_()
