"""A batch's ids as the distinct keys that travel, and the way between their rows and its bags."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._arrays import Array


class Route:
    """Some ids as distinct `keys` in order of owner, `counts` for each. Id i is keys[places[i]]."""

    def __init__(self, ids: Tensor, owners_of: Callable[[Array], Array], ranks: int) -> None:
        # NumPy sorts several times faster than PyTorch does on the CPU, and 16 bits by radix.
        distinct, inverse = np.unique(ids.cpu().numpy(), return_inverse=True)
        owners = owners_of(distinct)
        order = np.argsort(owners.astype(np.uint16), kind="stable")
        key_index = np.empty_like(order)
        key_index[order] = np.arange(len(order))
        self.keys = torch.from_numpy(distinct[order]).to(ids.device)
        self.key_index = torch.from_numpy(key_index[inverse]).to(ids.device)
        self.counts = np.bincount(owners, minlength=ranks)

    def sum_by_bag(self, rows: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        """From a row for each key. With no offsets, each id is a bag."""
        if rows.is_cpu and not (weights is not None and weights.requires_grad):
            return _SumByBag.apply(rows, self, offsets, weights)  # type: ignore[no-any-return]
        return _sum(rows, self.key_index, offsets, weights)

    def sum_by_key(
        self, rows: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        """From a row for each bag. It pools too: each key is a bag of the rows that name it."""
        key_index = self.key_index.cpu().numpy()
        order = (
            np.sort(key_index << 32 | np.arange(len(key_index))) & 0xFFFFFFFF
        )  # A stable argsort.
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
    """On the CPU, PyTorch's own backward pass takes many times as long as its forward pass."""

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
