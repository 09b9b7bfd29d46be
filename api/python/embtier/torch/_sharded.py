"""The sharded public modules. Each fetches rows from the ranks that own them, and pools locally."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._functions import Partitioner
from .._texts import Texts
from . import _compat
from ._batch import FeatureTexts, check_edges
from ._compat import is_transformed, uncompiled
from ._inputs import is_tracing
from ._layer import Layer
from ._modules import Embedding, EmbeddingBag, EmbeddingBagCollection
from ._ranks import Group, ranks_of
from ._route import Route
from ._shard import Lookup, expect_gradients, shard_of

# A feature as (ids without padding, offsets, weights). The offsets are None if each id is a bag.
Feature = tuple[Tensor, Tensor | None, Tensor | None]


class Sharded(Layer):
    """A mixin that replaces a module's local lookup with an exchange between ranks."""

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
        self._direct = None  # The rows are on other ranks too.
        self._ranks, self._partitioner = ranks_of(group), partitioner
        self._shards = [
            shard_of(pending.table, self._ranks, partitioner, anchor, self.max_norm)
            for pending, anchor in zip(self._pending_gradients, self._anchors(), strict=True)
        ]
        self._pending_gradients = list(self._shards)
        self._guard_anchors()
        # The numbers of the features that use each table.
        self._features_of: list[list[int]] = [[] for _ in self._shards]
        for feature, number in enumerate(self._table_numbers):
            self._features_of[number].append(feature)

    @uncompiled
    def forward(self, *arguments: Any, **options: Any) -> Any:
        with self._ranks.reporting_failure():
            return super().forward(*arguments, **options)

    def prefetch(self, input: Any) -> None:
        """Have the owning ranks start reading the rows of a later input into memory."""
        with self._ranks.reporting_failure():
            super().prefetch(input)

    def _device(self) -> torch.device:
        super()._device()  # This raises if the store's GPU tier is on another card.
        return self._like().device

    def _prefetch(
        self, keys: Tensor, offsets: Tensor | None, bags: int, feature_order: list[int] | None
    ) -> None:
        joined = self._by_table(self._split(keys, offsets, None, bags, feature_order))
        self._ask(self._routes(joined), only_prefetch=True)

    def _lookup(
        self,
        keys: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        bags: int,
        feature_order: list[int] | None = None,
        feature_count: int | None = None,
        texts: FeatureTexts = None,
    ) -> Tensor:
        if is_tracing() or (not torch.compiler.is_compiling() and is_transformed()):
            raise RuntimeError(
                "a sharded layer cannot be traced, since its exchanges depend on the ids; use "
                "torch.compile, or trace embtier.torch.to_dense(model)"
            )
        self._check_usable(self._anchors())
        features = self._split(keys, offsets, weights, bags, feature_order)
        # This rank sees only its own rows, and so cannot tell that a read would miss none.
        for i in self._layout.text_features:
            self._layout.check_hashes(i, features[i][0], texts, "write")
        joined = self._by_table(features)
        routes = self._routes(joined)
        by_table = [[texts[i] for i in own] if texts else [] for own in self._features_of]
        fetched = _Fetch.apply(self, (routes, by_table), *self._anchors())
        # All features of a table pool in one call. Otherwise each would produce a gradient with a
        # row for every key of the table's batch.
        parts: dict[int, Tensor] = {}
        for route, rows, (_, *bagging), own in zip(
            routes, fetched, joined, self._features_of, strict=True
        ):
            sums = route.sum_by_bag(rows, *bagging)
            split = sums.split_with_sizes([bags] * len(own)) if len(own) > 1 else [sums]
            parts.update(zip(own, split, strict=True))
        columns = [
            _divide(parts[i], mode, *features[i][1:]) for i, mode in enumerate(self._layout.modes)
        ]
        pooled = torch.cat(columns, 1) if len(columns) > 1 else columns[0]
        if self._lookup_layout is not self._layout:  # The padding id reads a row, but trains none.
            assert self._layout.padding_key is not None
            pooled = torch.where(keys[:, None] == self._layout.padding_key, pooled.detach(), pooled)
        return pooled.to(self._like())

    def _split(
        self,
        keys: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        bags: int,
        feature_order: list[int] | None,
    ) -> list[Feature]:
        """Split a jagged batch into the layout's features, and remove the padding ids."""
        if offsets is not None and not _are_valid(offsets, len(keys)):
            check_edges(offsets.cpu().numpy(), offsets, len(keys))
        if (padding_key := self._lookup_layout.padding_key) is not None:
            kept = keys != padding_key
            ends = torch.cat([keys.new_zeros(1), kept.cumsum(0)])
            keys, offsets = keys[kept], ends if offsets is None else ends[offsets]
            weights = None if weights is None else weights[kept]
        features: list[Feature] = []
        # Each read waits for a GPU, so all the features' edges are read at once.
        edges = [] if offsets is None else offsets[:: bags or 1].tolist()
        for position in feature_order or range(len(self._table_numbers)):
            start, end, own = position * bags, (position + 1) * bags, None
            if offsets is not None:
                own = offsets[start : end + 1] - offsets[start]
                start, end = edges[position : position + 2] if bags else (0, 0)
            features.append((keys[start:end], own, None if weights is None else weights[start:end]))
        return features

    def _by_table(self, features: Sequence[Feature]) -> list[Feature]:
        return [_join([features[i] for i in own]) for own in self._features_of]

    def _routes(self, joined: Sequence[Feature]) -> list[Route]:
        return [shard.route(ids) for shard, (ids, _, _) in zip(self._shards, joined, strict=True)]

    def _ask(self, routes: Sequence[Route], only_prefetch: bool = False) -> list[Tensor]:
        lookup = Lookup(tuple(shard.id for shard in self._shards), self.max_norm, only_prefetch)
        return lookup.ask(self._ranks, routes)


class _Fetch(torch.autograd.Function):
    """Fetches a row for each distinct key. Its backward pass only records the gradients locally."""

    @staticmethod
    def forward(
        ctx: Any, layer: Sharded, ids: tuple[list[Route], list[list[Texts | None]]], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.layer, (ctx.routes, ctx.texts) = layer, ids
        return tuple(rows.to(layer._device()) for rows in layer._ask(ctx.routes))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        layer: Sharded = ctx.layer
        wanted, anchors = layer._reached(ctx.needs_input_grad[2:]), layer._anchors()
        backward_pass = _compat.current_backward_pass()
        for t, shard in enumerate(layer._shards):
            if wanted[t]:
                shard.record(ctx.routes[t], gradients[t], anchors[t], backward_pass)
                shard.unsent_texts += [each for each in ctx.texts[t] if each]
        _compat.after_backward(lambda: expect_gradients(layer._ranks))
        return (None,) * len(ctx.needs_input_grad)


def _are_valid(offsets: Tensor, key_count: int) -> bool:
    """Return whether offsets rise from 0 to key_count, without copying them to the host."""
    return bool((offsets[0] == 0) & (offsets[-1] == key_count) & (offsets.diff() >= 0).all())


def _join(features: Sequence[Feature]) -> Feature:
    if len(features) == 1:
        return features[0]
    ids, offsets, weights = zip(*features, strict=True)
    edges = None
    if offsets[0] is not None:
        edges = torch.cat([offsets[0][:1], *(each.diff() for each in offsets)]).cumsum(0)
    return torch.cat(ids), edges, None if weights[0] is None else torch.cat(weights)


def _divide(sums: Tensor, mode: str, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
    """Turn each bag's sum into its mean or sqrtn, as `mode` requires."""
    if mode == "sum" or offsets is None:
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


class ShardedEmbedding(Sharded, Embedding):  # type: ignore[misc, override]
    """`Embedding` over a table that is sharded across ranks. See `ShardedEmbeddingBag`."""


class ShardedEmbeddingBag(Sharded, EmbeddingBag):  # type: ignore[misc, override]
    """`EmbeddingBag` over a table that is sharded across ranks. `table` is this rank's shard.

    Gradients are averaged over the ranks, as in DistributedDataParallel. It takes two more options:

    group: the process group. By default all ranks.
    partitioner: returns each key's rank, as in `lambda keys, ranks: keys % ranks`. It gets a NumPy
        array. The default is the hash of `embtier.shard_keys`.
    """


class ShardedEmbeddingBagCollection(Sharded, EmbeddingBagCollection):
    """`EmbeddingBagCollection` over sharded tables, with one exchange for all its features.

    `group` and `partitioner` are as in `ShardedEmbeddingBag`.
    """
