"""What the PyTorch and Keras benchmarks share: the ids, and timing two sides in turns."""

import ctypes
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

DIM, BATCH_IDS, EXPONENT = 64, 16384, 1.05
TOLERANCE = 1e-4

# Takes an input and its output's gradient; gives the output.
Step = Callable[[Any, Any], Any]


class Zipf:
    """Draws row numbers. How hot a row is has nothing to do with where it lies."""

    def __init__(self, rows: int, seed: int = 1) -> None:
        self._random = np.random.default_rng(seed)
        self._odds = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -EXPONENT)
        self.hottest_first = self._random.permutation(rows)

    def draw(self, *shape: int) -> Any:
        points = self._random.random(shape) * self._odds[-1]
        return self.hottest_first[np.searchsorted(self._odds, points)]


def keys_of(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """A random int64 for each row number, and no two the same: SplitMix64's output function."""
    x = (rows.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (x ^ x >> np.uint64(31)).view(np.int64)


def turn(step: Step, inputs: Sequence[Any], gradient: Any) -> tuple[float, Any]:
    """Give the seconds for a step, and the last output."""
    time.sleep(0.05)  # The other side's threads stop spinning.
    start = time.perf_counter()
    for input in inputs:
        output = step(input, gradient)
    return (time.perf_counter() - start) / len(inputs), output


def summarize(times: Sequence[tuple[float, float]], peer_setting: str) -> dict[str, Any]:
    """times holds embtier's seconds and the peer's, for each round."""
    ours, theirs = (statistics.median(side) for side in zip(*times, strict=True))
    return {
        "embtier_ms": 1000 * ours,
        "peer_ms": 1000 * theirs,
        "peer_setting": peer_setting,
        "ratio": theirs / ours,
        "round_ratios": [peer / own for own, peer in times],
    }


def check(what: str, ours: ArrayLike, theirs: ArrayLike, tolerance: float) -> None:
    if not (error := _distance(ours, theirs)) <= tolerance:
        sys.exit(f"the two sides' {what} differ by {error:g}, which is more than {tolerance:g}")


def check_trained(ours: ArrayLike, theirs: ArrayLike, first: ArrayLike) -> None:
    check("trained rows", ours, theirs, TOLERANCE)
    if _distance(ours, first) < 10 * TOLERANCE:
        sys.exit("the rows hardly moved, so their agreement shows nothing")


def _distance(a: ArrayLike, b: ArrayLike) -> float:
    return float(np.abs(np.asarray(a) - np.asarray(b)).max())


def keep_freed_memory() -> None:
    """By default glibc returns large blocks, so the peers' temporaries fault on every step."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError(text)
    return value
