"""`Route`, which deduplicates a batch's ids, groups them by owning rank, and pools their rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._arrays import Array


class Route:
    """The distinct keys of some ids, sorted by the rank that owns them.

    Rank r owns counts[r] of the `keys`, and id i is keys[key_index[i]].
    """

    def __init__(self, ids: Tensor, owners_of: Callable[[Array], Array], ranks: int) -> None:
        # On the CPU, NumPy sorts several times faster than PyTorch, and it radix-sorts 16-bit
        # values.
        distinct, inverse = np.unique(ids.cpu().numpy(), return_inverse=True)
        owners = owners_of(distinct)
        order = np.argsort(owners.astype(np.uint16), kind="stable")
        key_index = np.empty_like(order)
        key_index[order] = np.arange(len(order))
        self.keys = torch.from_numpy(distinct[order]).to(ids.device)
        self.key_index = torch.from_numpy(key_index[inverse]).to(ids.device)
        self.counts = np.bincount(owners, minlength=ranks)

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
        key_index = self.key_index.cpu().numpy()
        # Sorting (key index, position) pairs as single integers is a stable argsort.
        order = np.sort(key_index << 32 | np.arange(len(key_index))) & 0xFFFFFFFF
        ends = np.bincount(key_index + 1, minlength=1).cumsum()
        bags = order
        if offsets is not None:
            bags = np.arange(len(rows)).repeat(np.diff(offsets.cpu().numpy()))[order]
        if weights is not None:
            weights = weights[torch.from_numpy(order)]
        picks, edges = (torch.from_numpy(each).to(rows.device) for each in (bags, ends))
        return _sum(rows.contiguous(), picks, edges, weights)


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
