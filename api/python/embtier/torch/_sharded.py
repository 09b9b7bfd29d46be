"""The sharded modules. Each fetches its distinct ids' rows from their owners, and pools them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._functions import Partitioner
from ._batch import check_edges
from ._gradient import after_backward, uncompiled
from ._layer import Layer
from ._modules import Embedding, EmbeddingBag, EmbeddingBagCollection
from ._ranks import Group, ranks_of
from ._shard import Lookup, Route, expect_gradients, shard_of

# Its ids without the padding; the offsets of its bags, or None if each id is one; and its weights.
Feature = tuple[Tensor, Tensor | None, Tensor | None]


class Sharded(Layer):
    def __init__(
        self,
        *arguments: Any,
        group: Group = None,
        partitioner: Partitioner | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        if partitioner is not None and not callable(partitioner):
            raise TypeError("partitioner must be a function such as lambda keys, n: keys % n")
        self._ranks, self._partitioner = ranks_of(group), partitioner
        self._shards = [
            shard_of(ledger.table, self._ranks, partitioner, anchor)
            for ledger, anchor in zip(self._ledgers, self._anchors(), strict=True)
        ]
        self._ledgers = list(self._shards)

    @uncompiled
    def forward(self, *arguments: Any, **options: Any) -> Any:
        with self._ranks.telling():
            return super().forward(*arguments, **options)

    def prefetch(self, input: Any) -> None:
        """Have the owners start bringing the rows of a coming input into memory."""
        with self._ranks.telling():
            super().prefetch(input)

    def _device(self) -> torch.device:
        return self._anchors()[0].device

    def _prefetch(
        self, keys: Tensor, offsets: Tensor | None, bags: int, places: list[int] | None
    ) -> None:
        self._ask(self._routes(self._split(keys, offsets, None, bags, places)), only_prefetch=True)

    def _lookup(
        self,
        keys: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        bags: int,
        places: list[int] | None = None,
    ) -> Tensor:
        features = self._split(keys, offsets, weights, bags, places)
        routes = self._routes(features)
        rows = _Fetch.apply(self, routes, *self._anchors())
        taken, columns = [0] * len(routes), []
        for (ids, *bagging), number, mode in zip(
            features, self._table_numbers, self._layout.modes, strict=True
        ):
            own = routes[number].places.narrow(0, taken[number], len(ids))
            taken[number] += len(ids)
            columns.append(_pool(rows[number], own, mode, *bagging))
        pooled = torch.cat(columns, 1) if len(columns) > 1 else columns[0]
        return pooled.to(self._anchors()[0])

    def _split(
        self,
        keys: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        bags: int,
        places: list[int] | None,
    ) -> list[Feature]:
        if offsets is not None:
            check_edges(offsets.cpu().numpy(), offsets, len(keys))
        if self.padding_idx is not None:
            kept = keys != self.padding_idx
            ends = torch.cat([keys.new_zeros(1), kept.cumsum(0)])
            keys, offsets = keys[kept], ends if offsets is None else ends[offsets]
            weights = None if weights is None else weights[kept]
        features: list[Feature] = []
        for place in places or range(len(self._table_numbers)):
            start, end, own = place * bags, (place + 1) * bags, None
            if offsets is not None:
                own = offsets[start : end + 1] - offsets[start]
                start, end = int(offsets[start]), int(offsets[end])
            features.append((keys[start:end], own, None if weights is None else weights[start:end]))
        return features

    def _routes(self, features: Sequence[Feature]) -> list[Route]:
        ids: list[list[Tensor]] = [[] for _ in self._shards]
        for feature, number in zip(features, self._table_numbers, strict=True):
            ids[number].append(feature[0])
        return [Route(shard, torch.cat(own)) for shard, own in zip(self._shards, ids, strict=True)]

    def _ask(self, routes: Sequence[Route], only_prefetch: bool = False) -> list[Tensor]:
        lookup = Lookup(tuple(shard.id for shard in self._shards), self.max_norm, only_prefetch)
        self._ranks.meet(lookup)
        return lookup.serve(self._ranks, routes)


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Sharded, routes: list[Route], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.layer, ctx.routes = layer, routes
        return tuple(rows.to(layer._device()) for rows in layer._ask(routes))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        layer: Sharded = ctx.layer
        wanted, anchors = layer._reached(ctx.needs_input_grad[2:]), layer._anchors()
        backward_pass = torch._C._current_graph_task_id()
        for t, shard in enumerate(layer._shards):
            if wanted[t]:
                shard.record(ctx.routes[t], gradients[t], anchors[t], backward_pass)
        after_backward(lambda: expect_gradients(layer._ranks))
        return (None,) * len(ctx.needs_input_grad)


def _pool(
    rows: Tensor, places: Tensor, mode: str, offsets: Any = None, weights: Any = None
) -> Tensor:
    if offsets is None:
        return rows.index_select(0, places)
    sums = torch.nn.functional.embedding_bag(
        places, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
    if mode == "sum":
        return sums
    totals = offsets.diff().double()
    if weights is not None:
        terms = weights.double() ** (1 if mode == "mean" else 2)
        bags = torch.repeat_interleave(offsets.diff())
        totals = torch.zeros_like(totals).index_add(0, bags, terms)
    is_zero = (totals == 0)[:, None]
    divisors = totals[:, None].masked_fill(is_zero, 1) ** (1 if mode == "mean" else 0.5)
    pooled: Tensor = sums / divisors.float()
    return pooled.masked_fill(is_zero, 0)


class ShardedEmbedding(Sharded, Embedding):
    """`Embedding` over a table that the ranks share out. See `ShardedEmbeddingBag`."""


class ShardedEmbeddingBag(Sharded, EmbeddingBag):
    """`EmbeddingBag` over a table that the ranks share out. `table` is this rank's shard.

    Gradients are averaged over the ranks, as in DistributedDataParallel. It takes two more options:

    group: the process group. By default all ranks.
    partitioner: gives each key's rank, as in `lambda keys, ranks: keys % ranks`. It gets a NumPy
        array. By default the frozen hash of `embtier.shard_keys`.
    """


class ShardedEmbeddingBagCollection(Sharded, EmbeddingBagCollection):
    """`EmbeddingBagCollection` over sharded tables, with one exchange for all its features.

    The rest is as in `ShardedEmbeddingBag`.
    """
