"""The ids and memory that the benchmarks share, as tensors."""

import mmap
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1]))
import turns

DIM, BATCH_IDS, EXPONENT = turns.DIM, turns.BATCH_IDS, turns.EXPONENT


class Zipf(turns.Zipf):
    def draw(self, *shape: int) -> Tensor:
        return torch.from_numpy(super().draw(*shape))


def keys_of(rows: Tensor) -> Tensor:
    return torch.from_numpy(turns.keys_of(rows.numpy()))


def on_huge_pages(*shape: int) -> Tensor:
    """Float32 zeros."""
    memory = mmap.mmap(-1, 4 * int(np.prod(shape)), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32).view(shape).zero_()
