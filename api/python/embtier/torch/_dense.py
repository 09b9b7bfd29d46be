"""`to_dense`, which copies a model onto torch.nn layers: the reverse of `convert`."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._conversion import COPY_FLOATS
from . import _compat
from ._gradient import PendingGradient
from ._inputs import feature_bags
from ._layer import Layer, layers_of
from ._modules import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    PooledRows,
    jagged_weights,
)
from ._shard import Lookup, Shard
from ._sharded import Sharded

Model = TypeVar("Model", bound=nn.Module)

_FORWARDS = [each.forward for each in (Embedding, EmbeddingBag, EmbeddingBagCollection, Sharded)]


def to_dense(model: Model, num_embeddings: int | Mapping[str, int] | None = None) -> Model:
    """Return a copy of the model that has torch.nn layers in place of embtier's, and no store.

    Row i of each weight is what key i reads as. Layers that share a table share a weight. With
    sharded layers every rank must call it, and each gets the whole model.

    num_embeddings: the least number of rows in each weight, or a dict of those by table name. A
        weight always has room for its table's largest key, and for the ids of a converted layer.
    """
    layers = layers_of(model)
    users: dict[PendingGradient, list[tuple[Layer, Tensor]]] = {}
    for layer in layers:
        _check(layer)
        for pending, anchor in zip(layer._pending_gradients, layer._anchors(), strict=True):
            users.setdefault(pending, []).append((layer, anchor))
    names = [pending.table.name for pending in users]
    if not isinstance(num_embeddings, Mapping):
        num_embeddings = dict.fromkeys(names, num_embeddings or 0)
    if unknown := [name for name in num_embeddings if name not in names]:
        raise ValueError(f"num_embeddings names {unknown}, but the tables are {names}")
    weights = {
        pending: _weight(pending, own, num_embeddings.get(pending.table.name, 0))
        for pending, own in users.items()
    }
    # deepcopy takes an object's copy from this dict, if it finds one there.
    copies: dict[int, Any] = {id(layer): _replacement(layer, weights) for layer in layers}
    # A model may keep its store or tables as attributes. The copy has None there.
    copies |= {id(each): None for used in users for each in (used.table, used.table.store)}
    return copy.deepcopy(model, copies)


def _check(layer: Layer) -> None:
    layer._check_usable(layer._anchors())
    if type(layer).forward not in _FORWARDS or _compat.module_has_hooks(layer):
        obstacle = "has hooks or a forward of its own; move that code into a module around it"
    elif "sqrtn" in layer._layout.modes:
        obstacle = "has mode 'sqrtn', which torch.nn lacks; read the rows with table.export()"
    elif "text" in layer._key_types:
        obstacle = (
            "has text keys, which torch.nn lacks; table.export() gives a vocabulary, and its rows "
            "for nn.Embedding.from_pretrained"
        )
    elif (layer._layout.padding_key or 0) < 0:
        obstacle = "has a negative padding_idx, which is not a row in torch.nn; pad with another id"
    else:
        return
    raise ValueError(f"to_dense: a layer of table '{layer._layout.tables[0].name}' {obstacle}")


def _row_count(pending: PendingGradient, least: int) -> int:
    table = pending.table
    ends = [int(end) for keys, _ in table.scan() for end in (keys.min(), keys.max())]
    if isinstance(pending, Shard):
        pending.ranks.rendezvous("embtier.torch.to_dense()")
        ends = [end for own in pending.ranks.gather_objects(ends) for end in own]
    lowest, count = min(ends, default=0), max(least, max(ends, default=0) + 1)
    size, memory = 4 * count * table.dim, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if lowest < 0 or size > memory:
        problem = f"has key {lowest}" if lowest < 0 else f"needs {count:,} rows, or {size:,} bytes"
        raise ValueError(
            f"to_dense: table '{table.name}' {problem}, but a torch.nn layer has ids from 0 and "
            "must fit in RAM; read the rows with table.scan(), and number them yourself"
        )
    return count


def _weight(pending: PendingGradient, users: list[tuple[Layer, Tensor]], least: int) -> Tensor:
    """Read a table into a parameter, given the layers that use it and their anchors."""
    for layer, _ in users:
        padding_key = layer._layout.padding_key or 0
        least = max(least, getattr(layer, "num_embeddings", 0), padding_key + 1)
        for config in getattr(layer, "_configs", ()):
            least = max(least, config.num_embeddings if config.name == pending.table.name else 0)
    table, count = pending.table, _row_count(pending, least)
    weight = users[0][1].new_empty(count, table.dim)
    for start in range(0, count, step := COPY_FLOATS // table.dim):
        keys = torch.arange(start, min(start + step, count))
        if isinstance(pending, Shard):
            route = pending.route(keys)
            (rows,) = Lookup((pending.id,), None, False).ask(pending.ranks, [route])
            weight[start : start + step] = rows[route.key_index]
        else:
            weight[start : start + step] = torch.from_numpy(table.lookup(keys))
    # nn.Embedding reads its padding id from the weight, so that row must hold the zeros.
    for layer, _ in users:
        if isinstance(layer, Embedding) and (key := layer._lookup_layout.padding_key) is not None:
            if weight[key].any() and any(o._lookup_layout.padding_key != key for o, _ in users):
                raise ValueError(
                    f"to_dense: key {key} of table '{table.name}' is padding in one layer but not "
                    "in another, which one weight cannot express; give them the same padding_idx"
                )
            weight[key] = 0
    return nn.Parameter(weight, any(anchor.requires_grad for _, anchor in users))


def _replacement(layer: Layer, weights: Mapping[PendingGradient, Tensor]) -> nn.Module:
    def stock(kind: type[nn.Module], feature: int, **options: Any) -> nn.Module:
        weight = weights[layer._pending_gradients[layer._table_numbers[feature]]]
        options |= {"padding_idx": layer._layout.padding_key, "max_norm": layer.max_norm}
        new = kind(*weight.shape, sparse=getattr(layer, "sparse", False), device="meta", **options)
        new.weight = weight
        return new

    new: nn.Module
    if isinstance(layer, EmbeddingBagCollection):
        bags = [
            stock(nn.EmbeddingBag, i, mode=mode, include_last_offset=True)
            for i, mode in enumerate(layer._layout.modes)
        ]
        new = DenseCollection(layer, bags)
    elif isinstance(layer, EmbeddingBag):
        new = stock(
            nn.EmbeddingBag, 0, mode=layer.mode, include_last_offset=layer.include_last_offset
        )
    else:
        new = stock(nn.Embedding, 0)
    return new.train(layer.training)


class DenseCollection(nn.Module):
    """A collection's inputs and output, over an nn.EmbeddingBag for each feature."""

    def __init__(self, like: EmbeddingBagCollection, bags: list[nn.Module]) -> None:
        super().__init__()
        self.bags = nn.ModuleList(bags)
        self.is_weighted, self.include_last_offset = like._is_weighted, like.include_last_offset
        self._features, self._dims = like._features, like._dims

    def forward(self, features: Any) -> PooledRows:
        columns = []
        bag: Any
        for name, bag in zip(self._features, self.bags, strict=True):
            entry, has_last_offset = features[name], self.include_last_offset
            if not isinstance(features, Mapping):
                weights = jagged_weights(entry, self.is_weighted)
                entry, has_last_offset = (entry.values(), entry.offsets(), weights), True
            bags, _ = feature_bags(name, entry, has_last_offset, bag.weight.device, None)
            ids, offsets, weights, _ = bags
            if offsets is None:
                offsets = torch.arange(len(ids) + 1, device=ids.device)
            columns.append(bag(ids, offsets, None if weights is None else weights.to(bag.weight)))
        return PooledRows(self._features, self._dims, torch.cat(columns, 1))
