"""`convert`, which replaces a model's keras.layers.Embedding layers with embtier's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from .. import Constant, Initializer, Normal, Optimizer, Store, TruncatedNormal, Uniform
from .._conversion import copy_rows, dropping_new_tables_on_failure, excluded_names, not_convertible
from ._layers import Embedding

Model = TypeVar("Model")


def convert(
    model: Model,
    store: Store,
    optimizer: Optimizer,
    *,
    exclude: Collection[str] = (),
    exist_ok: bool = False,
    learning_rate: Any = None,
    save_rows: bool = True,
    **table_options: Any,
) -> Model:
    """Move the weights of the model's keras.layers.Embedding layers into tables.

    The model changes in place, and is returned; compile it afterwards. Each table is named after
    its layer, and row i gets key i. A layer that is not built yet becomes an empty table. If a
    layer cannot be converted, this raises and changes nothing.

    optimizer: the optimizer of the new tables, such as embtier.Adagrad(lr=0.05).
    exclude: the names of layers to leave as they are.
    exist_ok: a table that exists keeps its rows, and the layer's weights are ignored. Use it to
        resume.
    learning_rate, save_rows: as for `Embedding`.
    table_options: more arguments of `Store.create_table`.
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"convert takes a Keras 3 model, not a {type(model).__name__}")
    everything = model._flatten_layers()
    layers = _find_layers(everything, exclude)
    replacements = []
    with dropping_new_tables_on_failure(store, [layer.name for layer in layers]) as existing:
        for layer in layers:
            options: dict[str, Any] = {"initializer": _initializer(layer)} | table_options
            table = store.create_table(
                layer.name, layer.output_dim, optimizer, exist_ok=exist_ok, **options
            )
            if layer.name not in existing:
                # embtier has no such initializer, so Keras computes the rows to copy.
                if options["initializer"] is None:
                    layer.build()
                if layer.built:
                    copy_rows(layer.embeddings, table, _to_float32)
            replacements.append(
                Embedding(
                    table,
                    bool(layer.mask_zero),
                    learning_rate=learning_rate,
                    save_rows=save_rows,
                    name=layer.name,
                    trainable=layer.trainable and all(each.trainable for each in layer.weights),
                    dtype=layer.dtype_policy,
                    activity_regularizer=layer.activity_regularizer,
                )
            )
    for old, new in zip(layers, replacements, strict=True):
        _replace_in_place(old, new)
    for each in everything:
        # A model's traced graphs would keep using the old weights.
        if isinstance(each, keras.Model):
            each.train_function = each.test_function = each.predict_function = None
            each.jit_compile = False
    return model


def _replace_in_place(old: Any, new: Any) -> None:
    """Turn the object `old` into the layer `new`.

    Keras has no way to replace a layer in the graphs, lists and attributes that refer to it.
    """
    # A graph that is already traced, such as an outer model's, would keep training the old matrix
    # and never the table. Emptying the matrix makes that graph raise, and frees the memory.
    for weight in old.weights:
        empty = tf.zeros((0, old.output_dim), weight.dtype)
        tf.raw_ops.AssignVariableOp(resource=weight.value.handle, value=empty)
    kept = {name: vars(old)[name] for name in ("input_dim", "_inbound_nodes", "_outbound_nodes")}
    vars(new).update(kept)
    object.__setattr__(old, "__class__", Embedding)
    object.__setattr__(old, "__dict__", vars(new))


def _find_layers(everything: list[Any], exclude: Collection[str]) -> list[Any]:
    layers = [each for each in everything if isinstance(each, keras.layers.Embedding)]
    names = Counter(layer.name for layer in layers)
    exclude = excluded_names(exclude, names)
    layers = [layer for layer in layers if layer.name not in exclude]
    if not layers:
        raise ValueError("the model has no keras.layers.Embedding to convert")
    owners = Counter(id(weight) for each in everything for weight in each._trainable_variables)
    for layer in layers:
        if names[layer.name] > 1:
            raise ValueError(f"two embedding layers are named '{layer.name}'; rename one")
        if obstacle := _find_obstacle(layer, owners):
            raise not_convertible(layer.name, obstacle)
    return layers


def _find_obstacle(layer: Any, owners: Counter[int]) -> str | None:
    """Return why a layer cannot be converted, or None if it can."""
    if type(layer) is not keras.layers.Embedding:
        return f"{type(layer).__name__} is a subclass, whose behaviour would be lost"
    if layer.embeddings_regularizer is not None:
        return "it has a regularizer, where a table has its optimizer's weight_decay"
    if layer.embeddings_constraint is not None:
        return "it has a constraint"
    if layer.lora_rank or layer.quantization_mode:
        return "it uses LoRA or is quantized"
    if any(owners[id(weight)] > 1 for weight in layer.weights):
        return "its weight is tied to another layer"
    return None


def _initializer(layer: Any) -> Initializer | None:
    """Return embtier's initializer for the layer's distribution, or None if there is none."""
    given, kinds = layer.embeddings_initializer, keras.initializers
    if isinstance(given, kinds.RandomUniform):
        return Uniform(given.minval, given.maxval)
    if isinstance(given, kinds.RandomNormal):
        return Normal(given.mean, given.stddev)
    if isinstance(given, kinds.TruncatedNormal):
        return TruncatedNormal(given.mean, given.stddev)
    if isinstance(given, kinds.Zeros):
        return Constant(0)
    if isinstance(given, kinds.Constant) and np.ndim(given.value) == 0:
        return Constant(float(given.value))
    return None


def _to_float32(rows: Any) -> Any:
    return keras.ops.cast(rows, "float32").numpy()
