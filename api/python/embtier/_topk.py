"""Exact top-k search by inner product, over the batches of a scan.

Products are summed in float64 and then rounded to the rows' type. In float32, a matrix product's
result depends on where a row lies in its batch, so the order of the scan would change the ranking.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from . import _arrays
from ._arrays import Array, Dtype

# These bound the memory: a batch of rows is scored against one group of queries at a time.
_BATCH_ROWS = 8192
_BATCH_VALUES = 1 << 20
_GROUP_QUERIES = 256


def batch_rows(dim: int) -> int:
    """Return the number of rows to scan at a time."""
    return min(_BATCH_ROWS, _BATCH_VALUES // dim)


class _Best:
    """The best keys so far for a group of queries, with their scores: a sorted row per query."""

    def __init__(self, queries: int, k: int, dtype: Dtype) -> None:
        self.k = k
        self.keys: Array = np.empty((queries, 0), np.int64)
        self.scores: Array = np.empty((queries, 0), dtype)

    def add(self, keys: Array, scores: Array) -> None:
        """Merge a batch of keys, given each query's score for each key."""
        queries, held = self.keys.shape
        width = min(self.k, held + len(keys))
        # Only a score that reaches the kth best can matter. NumPy sorts NaN last.
        if held == self.k:
            cutoff = self.scores[:, -1:]
        else:
            last = min(self.k, len(keys)) - 1
            cutoff = -np.partition(-scores, last, axis=1)[:, last, None]
        owners, columns = np.nonzero((scores >= cutoff) | np.isnan(cutoff))
        if width == held and not len(owners):
            return
        all_keys = np.concatenate([self.keys.ravel(), keys[columns]])
        all_scores = np.concatenate([self.scores.ravel(), scores[owners, columns]])
        owners = np.concatenate([np.repeat(np.arange(queries), held), owners])
        order = np.lexsort((all_keys, -all_scores, owners))
        starts = np.searchsorted(owners[order], np.arange(queries))
        chosen = order[starts[:, None] + np.arange(width)]
        self.keys, self.scores = all_keys[chosen], all_scores[chosen]


def search(
    batches: Iterable[tuple[Array, Array]], queries: Any, k: int, dim: int, dtype: Dtype
) -> tuple[Any, Any]:
    """Return the best k keys for each query, and their scores, as `BaseTable.topk` describes."""
    torch: Any = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(queries, torch.Tensor)
    shape = tuple(np.shape(queries))
    if shape[-1:] != (dim,):
        raise ValueError(f"queries has shape {shape}, but its last axis must be the dim, {dim}")
    if not is_tensor:
        matrix: Any = _arrays.values("queries", queries, shape, np.dtype(np.float64))
    elif queries.is_complex():
        raise TypeError(f"queries must be real numbers, not {queries.dtype}")
    else:
        matrix = queries.detach().double()
    matrix = matrix.reshape(-1, dim)
    groups = [matrix[i : i + _GROUP_QUERIES] for i in range(0, len(matrix) or 1, _GROUP_QUERIES)]
    bests = [_Best(len(group), k, dtype) for group in groups]
    with np.errstate(all="ignore"):  # A score may be infinite or NaN.
        for keys, rows in batches:
            wide: Any = rows.astype(np.float64, copy=False)
            columns = (torch.from_numpy(wide).to(matrix.device) if is_tensor else wide).T
            for group, best in zip(groups, bests, strict=True):
                scores = (group @ columns).cpu().numpy() if is_tensor else group @ columns
                best.add(keys, scores.astype(dtype, copy=False))
    result_shape = (*shape[:-1], bests[0].keys.shape[1])
    keys = np.concatenate([best.keys for best in bests]).reshape(result_shape)
    scores = np.concatenate([best.scores for best in bests]).reshape(result_shape)
    if is_tensor:
        return torch.from_numpy(keys).to(matrix.device), torch.from_numpy(scores).to(matrix.device)
    return keys, scores
