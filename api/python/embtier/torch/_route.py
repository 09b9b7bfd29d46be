"""`Route`, which deduplicates a batch's ids, groups them by owning rank, and pools their rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._arrays import Array
from .._functions import Partitioner, shard_keys


class Route:
    """The distinct keys of some ids, sorted by the rank that owns them.

    Rank r owns counts[r] of the `keys`, and id i is keys[key_index[i]].
    """

    def __init__(self, ids: Tensor, ranks: int, partitioner: Partitioner | None) -> None:
        group = _group_on_cpu if ids.is_cpu else _group_on_device
        self.keys, self.key_index, self.counts = group(ids, ranks, partitioner)

    def sum_by_bag(self, rows: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        """Pool a row for each key into a row for each bag. With no offsets, each id is a bag."""
        if rows.is_cpu and not (weights is not None and weights.requires_grad):
            return _SumByBag.apply(rows, self, offsets, weights)  # type: ignore[no-any-return]
        return _sum(rows, self.key_index, offsets, weights)

    def sum_by_key(
        self, rows: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """Turn a gradient for each bag into one for each key: the transpose of `sum_by_bag`.

        This is pooling too, in which each key is a bag of the rows that include it.
        """
        sort = _sort_on_cpu if self.key_index.is_cpu else _sort_on_device
        order, bags, ends = sort(self.key_index, len(self.keys), offsets)
        weights = None if weights is None else weights[order]
        return _sum(rows.contiguous(), bags.to(rows.device), ends.to(rows.device), weights)


# Each step has two forms with the same results. On the CPU, NumPy sorts several times faster than
# PyTorch. On a GPU, the ids never leave the device.


def _group_on_cpu(
    ids: Tensor, ranks: int, partitioner: Partitioner | None
) -> tuple[Tensor, Tensor, Array]:
    """Return a route's keys, key_index and counts."""
    distinct, inverse = np.unique(ids.numpy(), return_inverse=True)
    owners = shard_keys(distinct, ranks, partitioner)
    order = np.argsort(owners.astype(np.uint16), kind="stable")  # 16 bits take a radix sort.
    key_index = np.empty_like(order)
    key_index[order] = np.arange(len(order))
    keys, index = torch.from_numpy(distinct[order]), torch.from_numpy(key_index[inverse])
    return keys, index, np.bincount(owners, minlength=ranks)


def _group_on_device(
    ids: Tensor, ranks: int, partitioner: Partitioner | None
) -> tuple[Tensor, Tensor, Array]:
    distinct, inverse = torch.unique(ids, return_inverse=True)
    if partitioner is None:
        owners = _shard_keys_on_device(distinct, ranks)
    else:  # A partitioner takes NumPy's arrays.
        found = shard_keys(distinct.cpu().numpy(), ranks, partitioner)
        owners = torch.from_numpy(found).to(ids.device)
    order = torch.argsort(owners, stable=True)
    key_index = torch.empty_like(order)
    key_index[order] = torch.arange(len(order), device=ids.device)
    counts = torch.bincount(owners, minlength=ranks).cpu().numpy()
    return distinct[order], key_index[inverse], counts


def _shard_keys_on_device(keys: Tensor, shards: int) -> Tensor:
    """Do what `shard_keys` does: scale XXH3's hash of a key's 8 bytes to the number of shards."""

    def shifted(words: Tensor, bits: int) -> Tensor:  # PyTorch's own shift keeps the sign.
        return words >> bits & (1 << 64 - bits) - 1

    def rotated(words: Tensor, bits: int) -> Tensor:
        return words << bits | shifted(words, 64 - bits)

    secret, multiplier = 0xC73AB174C5ECD5A2 - 2**64, 0x9FB21C651E98DF25 - 2**64
    hashes = rotated(keys, 32) ^ secret
    hashes = (hashes ^ rotated(hashes, 49) ^ rotated(hashes, 24)) * multiplier
    hashes = (hashes ^ shifted(hashes, 35) + 8) * multiplier
    hashes ^= shifted(hashes, 28)
    return shifted(hashes, 32) * shards + ((hashes & 0xFFFFFFFF) * shards >> 32) >> 32


def _sort_on_cpu(
    key_index: Tensor, key_count: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ids' positions, sorted by key; the bag of each; and where each key's begin."""
    index = key_index.numpy()
    # Sorting (key index, position) pairs as single integers is a stable argsort.
    order = bags = np.sort(index << 32 | np.arange(len(index))) & 0xFFFFFFFF
    ends = np.bincount(index + 1, minlength=key_count + 1).cumsum()
    if offsets is not None:
        bags = np.arange(len(offsets) - 1).repeat(np.diff(offsets.cpu().numpy()))[order]
    return torch.from_numpy(order), torch.from_numpy(bags), torch.from_numpy(ends)


def _sort_on_device(
    key_index: Tensor, key_count: int, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    by_key, order = torch.sort(key_index, stable=True)
    ends = torch.searchsorted(by_key, torch.arange(key_count + 1, device=key_index.device))
    bags = order if offsets is None else torch.searchsorted(offsets, order, right=True) - 1
    return order, bags, ends


def _sum(rows: Tensor, picks: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
    if offsets is None:
        return rows.index_select(0, picks)
    return torch.nn.functional.embedding_bag(
        picks, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


class _SumByBag(torch.autograd.Function):
    """Pooling with a faster backward pass: on the CPU, PyTorch's takes many times its forward."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, route: Route, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        ctx.route = route
        ctx.save_for_backward(offsets, weights)
        return _sum(rows.detach(), route.key_index, offsets, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.route.sum_by_key(rows, *ctx.saved_tensors), None, None, None
