"""`convert`, which replaces a model's torch.nn embedding layers with embtier's."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypeAlias, TypeVar

from torch import nn

from .. import Optimizer, Store, Table
from .._conversion import copy_rows, dropping_new_tables_on_failure, excluded_names, not_convertible
from . import _compat
from ._modules import Embedding, EmbeddingBag

Model = TypeVar("Model", bound=nn.Module)
Dense: TypeAlias = nn.Embedding | nn.EmbeddingBag


def convert(
    model: Model,
    store: Store,
    optimizer: Optimizer,
    *,
    exclude: Collection[str] = (),
    exist_ok: bool = False,
    **table_options: Any,
) -> Model:
    """Move the weights of the model's nn.Embedding and nn.EmbeddingBag layers into tables.

    The model changes in place, and is returned. Each table is named after its layer, as in
    named_modules(), and row i gets key i. Layers that share a weight share a table, and frozen
    layers stay frozen. If a layer cannot be converted, this raises and changes nothing.

    optimizer: the optimizer of the new tables, such as embtier.Adagrad(lr=0.05).
    exclude: the names of layers to leave as they are.
    exist_ok: a table that exists keeps its rows and ignores the layer's weights. Use it to resume.
    table_options: more arguments of `Store.create_table`.
    """
    layers = _find_layers(model, exclude)
    tables: dict[int, Table] = {}  # Keyed by id(weight).
    replacements: dict[int, nn.Module] = {}  # Keyed by id(layer).
    with dropping_new_tables_on_failure(store, layers) as existing:
        for name, layer in layers.items():
            weight = layer.weight
            if id(weight) not in tables:
                table = tables[id(weight)] = store.create_table(
                    name, weight.shape[1], optimizer, exist_ok=exist_ok, **table_options
                )
                if name not in existing:
                    copy_rows(weight, table, lambda rows: rows.detach().cpu().float())
            if id(layer) not in replacements:
                replacements[id(layer)] = _replacement(layer, tables[id(weight)])
    anchors: dict[int, Any] = {}
    for name, layer in layers.items():
        new = replacements[id(layer)]
        # Tied layers share an anchor too, so that freezing one later freezes both.
        new.anchor0 = anchors.setdefault(id(layer.weight), new.anchor0)
        parent, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(parent), attribute, new)
    return model


def _find_layers(model: nn.Module, exclude: Collection[str]) -> dict[str, Dense]:
    if isinstance(model, Dense):
        raise TypeError("convert replaces a model's children; wrap this layer in nn.Sequential")
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, Dense)}
    exclude = excluded_names(exclude, layers)
    layers = {name: layer for name, layer in layers.items() if name not in exclude}
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no nn.Embedding or nn.EmbeddingBag to convert"
        )
    converted = {f"{name}.weight" for name in layers}
    others = {
        id(parameter): name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name not in converted
    }
    for name, layer in layers.items():
        if obstacle := _find_obstacle(layer, others):
            raise not_convertible(name, obstacle)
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
    if layer.weight.is_meta:
        return "its weight is on the meta device"
    if id(layer.weight) in other_parameters:
        return f"its weight is tied to '{other_parameters[id(layer.weight)]}', which stays dense"
    if isinstance(layer, nn.EmbeddingBag) and layer.mode == "max":
        return "embtier has no mode 'max'"
    if layer.scale_grad_by_freq:
        return "embtier has no scale_grad_by_freq"
    if layer.max_norm is not None and layer.norm_type != 2:
        return f"its norm_type is {layer.norm_type}, and embtier's max_norm is an L2 norm"
    return None


def _replacement(layer: Dense, table: Table) -> nn.Module:
    new: Embedding | EmbeddingBag
    if isinstance(layer, nn.Embedding):
        new = Embedding(table, layer.padding_idx, layer.max_norm)
        if layer.padding_idx is not None:
            new._read_padding_row()
    else:
        new = EmbeddingBag(
            table,
            layer.mode,
            include_last_offset=layer.include_last_offset,
            padding_idx=layer.padding_idx,
            max_norm=layer.max_norm,
        )
    vars(new).update(num_embeddings=layer.num_embeddings, sparse=layer.sparse)
    return new.to(layer.weight).train(layer.training).requires_grad_(layer.weight.requires_grad)
