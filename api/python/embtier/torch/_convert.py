"""`convert`, which replaces a model's torch.nn embedding layers with embtier's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .. import ExistsError, Normal, RemoteStore, Store, shard_keys
from .._conversion import (
    Optimizers,
    belongs_to_another_model,
    check_room,
    dropping_new_tables_on_failure,
    excluded_names,
    large_enough,
    not_convertible,
    optimizers_by_layer,
    slices,
    taken_names,
)
from . import _compat, _torchrec
from ._batch import AnyTable
from ._layer import Layer
from ._modules import Embedding, EmbeddingBag
from ._ranks import ranks_of
from ._sharded import ShardedEmbedding, ShardedEmbeddingBag

Model = TypeVar("Model", bound=nn.Module)
Dense: TypeAlias = nn.Embedding | nn.EmbeddingBag


def convert(
    model: Model,
    store: Store | RemoteStore,
    optimizer: Optimizers,
    *,
    prefix: str = "",
    min_rows: int = 0,
    exclude: Collection[str] = (),
    exist_ok: bool = False,
    sharded: bool = False,
    **table_options: Any,
) -> Model:
    """Move the weights of the model's nn.Embedding and nn.EmbeddingBag layers into tables.

    The model changes in place, and is returned. Each table is named after its layer, as in
    named_modules(), and row i gets key i. Layers that share a weight share a table, and frozen
    layers stay frozen. If a layer cannot be converted, this raises and changes nothing.

    A layer on the meta device gets an empty table, whose rows start as the stock layer's would:
    from a standard normal, or as its TorchRec config says. Pass `initializer` for another start.

    optimizer: the optimizer of the new tables, such as embtier.Adagrad(lr=0.05). For one for each
        layer, pass a dict by the layer's name, or a function of that name.
    prefix: goes before each table's name, so that several models can share a store.
    min_rows: a layer with fewer rows stays as it is.
    exclude: the names of layers to leave as they are.
    exist_ok: a table that exists keeps its rows and ignores the layer's weights. Use it to resume.
    sharded: make sharded layers over all ranks. `store` is this rank's, and gets only its own rows.
    table_options: more arguments of `Store.create_table`.
    """
    layers = _find_layers(model, exclude, min_rows)
    optimizers = optimizers_by_layer(
        optimizer, {name: each.weight for name, each in layers.items()}
    )
    tables: dict[int, AnyTable] = {}  # Keyed by id(weight).
    replacements: dict[int, Layer] = {}  # Keyed by id(layer).
    taken = taken_names(store)
    with dropping_new_tables_on_failure(store, [prefix + name for name in layers]) as existing:
        for name, layer in layers.items():
            weight = layer.weight
            if id(weight) not in tables:
                options = (
                    _meta_options(model, name, table_options) if weight.is_meta else table_options
                )
                table = tables[id(weight)] = store.create_table(
                    prefix + name, weight.shape[1], optimizers[name], exist_ok=exist_ok, **options
                )
                if table.name not in existing:
                    _fill(table, layer, sharded)
            table = tables[id(weight)]
            if id(layer) not in replacements:
                replacements[id(layer)] = _replacement(layer, table, sharded)
        for new in replacements.values():
            if new._layout.tables[0].name in taken:
                _allow_only_loading(new, replacements.values())
    taken.update(table.name for table in tables.values())
    anchors: dict[int, Any] = {}
    for name, layer in layers.items():
        new = replacements[id(layer)]
        # Tied layers share an anchor too, so that freezing one later freezes both.
        _compat.set_parameter(new, "anchor0", anchors.setdefault(id(layer.weight), new.anchor0))
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, new)
    return model


def _meta_options(model: nn.Module, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the table options for a layer that has no weights yet."""
    if (config := _torchrec.config_of(model, name)) is not None:
        return _torchrec.table_options(config, given)
    return {"initializer": Normal(std=1), **given}


def _fill(table: AnyTable, layer: Dense, sharded: bool) -> None:
    count = 0

    def upsert(keys: Any, rows: Tensor) -> None:
        nonlocal count
        if sharded:
            ranks = ranks_of(None)
            own = np.flatnonzero(shard_keys(keys, ranks.size) == ranks.rank)
            keys, rows = keys[own], rows[own]
        count += len(keys)
        check_room(table, count)
        table.upsert(keys, rows.detach().cpu().float())

    if not layer.weight.is_meta:
        for keys, rows in slices(layer.weight):
            upsert(keys, rows)
    elif layer.padding_idx is not None:
        upsert(np.array([layer.padding_idx]), torch.zeros(1, table.dim, device="cpu"))


def _allow_only_loading(layer: Layer, own_layers: Collection[Layer]) -> None:
    """Stop a second model from using another's table, unless it is built to load a state dict."""
    (pending,) = layer._pending_gradients
    layer._conflict = belongs_to_another_model(pending.table)
    if pending.table.step == 0:  # There is no run to resume.
        raise ExistsError(layer._conflict)
    for other in set(pending.layers) - set(own_layers):
        layer._rivals.add(other)
        other._rivals.add(layer)


def _is_stock(module: nn.Module) -> TypeGuard[Dense]:
    return isinstance(module, Dense) and not isinstance(module, Layer)


def _find_layers(model: nn.Module, exclude: Collection[str], min_rows: int) -> dict[str, Dense]:
    if _is_stock(model):
        raise TypeError("convert replaces a model's children; wrap this layer in nn.Sequential")
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if _is_stock(module)}
    exclude = excluded_names(exclude, layers)
    layers = {name: layer for name, layer in layers.items() if name not in exclude}
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no nn.Embedding or nn.EmbeddingBag to convert"
        )
    layers = dict(large_enough(list(layers.items()), lambda pair: pair[1].num_embeddings, min_rows))
    max_norms = {id(layer.weight): layer.max_norm for layer in layers.values()}
    converted = {f"{name}.weight" for name in layers}
    others = {
        id(parameter): name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name not in converted
    }
    for name, layer in layers.items():
        if obstacle := _find_obstacle(layer, others):
            raise not_convertible(name, obstacle)
        if layer.max_norm != max_norms[id(layer.weight)]:
            raise not_convertible(name, "it shares its weight with a layer of another max_norm")
    return layers


def _find_obstacle(layer: Dense, other_parameters: dict[int, str]) -> str | None:
    """Return why a layer cannot be converted, or None if it can."""
    if type(layer).forward not in (nn.Embedding.forward, nn.EmbeddingBag.forward):
        return f"{type(layer).__name__} has a forward of its own"
    if list(layer.state_dict(keep_vars=True)) != ["weight"]:
        return "it has state besides a plain weight"
    if _compat.module_has_hooks(layer):
        return "it has hooks"
    if _compat.tensor_has_hooks(layer.weight):
        return "its weight has hooks"
    if hasattr(layer.weight, "device_mesh"):
        return "its weight is already distributed; convert the model before fully_shard"
    if id(layer.weight) in other_parameters:
        return f"its weight is tied to '{other_parameters[id(layer.weight)]}', which stays dense"
    if isinstance(layer, nn.EmbeddingBag) and layer.mode == "max":
        return "embtier has no mode 'max'"
    if layer.scale_grad_by_freq:
        return "embtier has no scale_grad_by_freq"
    if layer.max_norm is not None and layer.norm_type != 2:
        return f"its norm_type is {layer.norm_type}, and embtier's max_norm is an L2 norm"
    return None


def _replacement(layer: Dense, table: AnyTable, sharded: bool) -> Layer:
    new: Embedding | EmbeddingBag
    if isinstance(layer, nn.Embedding):
        new = (ShardedEmbedding if sharded else Embedding)(table, layer.padding_idx, layer.max_norm)
        if layer.padding_idx is not None:
            new._read_padding_row()
    else:
        new = (ShardedEmbeddingBag if sharded else EmbeddingBag)(
            table,
            layer.mode,
            include_last_offset=layer.include_last_offset,
            padding_idx=layer.padding_idx,
            max_norm=layer.max_norm,
        )
    vars(new).update(num_embeddings=layer.num_embeddings, sparse=layer.sparse)
    weight = layer.weight
    new.to("cpu" if weight.is_meta else weight.device, weight.dtype)
    return new.train(layer.training).requires_grad_(weight.requires_grad)
