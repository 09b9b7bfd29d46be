"""`convert`, which replaces a model's keras.layers.Embedding layers with embtier's."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state, stateless_scope, variables

from .. import Constant, ExistsError, Initializer, Normal, TruncatedNormal, Uniform
from .._conversion import (
    Optimizers,
    belongs_to_another_model,
    copy_rows,
    dropping_new_tables_on_failure,
    excluded_names,
    large_enough,
    not_convertible,
    optimizers_by_layer,
    taken_names,
)
from ._anchor import find_rivals, live_tables
from ._graph import AnyStore, AnyTable
from ._layers import Embedding

Model = TypeVar("Model")


def convert(
    model: Model,
    store: AnyStore,
    optimizer: Optimizers,
    *,
    prefix: str = "",
    min_rows: int = 0,
    exclude: Collection[str] = (),
    exist_ok: bool = False,
    learning_rate: Any = None,
    save_rows: bool = True,
    **table_options: Any,
) -> Model:
    """Move the weights of the model's keras.layers.Embedding layers into tables.

    The model changes in place, and is returned; compile it afterwards. Each table is named after
    its layer, and row i gets key i. If a layer cannot be converted, this raises and changes
    nothing.

    A layer with no matrix yet becomes an empty table: one that is not built, or one that was built
    inside keras.StatelessScope(initialize_variables=False).

    optimizer: the optimizer of the new tables, such as embtier.Adagrad(lr=0.05). For one for each
        layer, pass a dict by the layer's name, or a function of that name.
    prefix: goes before each table's name, so that several models can share a store.
    min_rows: a layer with fewer rows stays as it is.
    exclude: the names of layers to leave as they are.
    exist_ok: a table that exists keeps its rows, and the layer's weights are ignored. Use it to
        resume.
    learning_rate, save_rows: as for `Embedding`.
    table_options: more arguments of `Store.create_table`.
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"convert takes a Keras 3 model, not a {type(model).__name__}")
    everything = model._flatten_layers()
    layers = _find_layers(everything, exclude, min_rows)
    optimizers = optimizers_by_layer(optimizer, {layer.name: layer for layer in layers})
    names, taken, replacements = [prefix + layer.name for layer in layers], taken_names(store), []
    older = list(live_tables)
    strategy = getattr(model, "_distribute_strategy", None)
    scope = strategy.scope() if strategy else nullcontext()
    with scope, dropping_new_tables_on_failure(store, names) as existing:
        for layer, name in zip(layers, names, strict=True):
            initializer = store[name].initializer if name in existing else _initializer(layer)
            options: dict[str, Any] = {"initializer": initializer} | table_options
            table = store.create_table(
                name, layer.output_dim, optimizers[layer.name], exist_ok=exist_ok, **options
            )
            if name not in existing:
                _fill(table, layer, has_initializer=options["initializer"] is not None)
            new = Embedding(
                table,
                bool(layer.mask_zero),
                learning_rate=learning_rate,
                save_rows=save_rows,
                name=layer.name,
                trainable=layer.trainable and all(each.trainable for each in layer.weights),
                dtype=layer.dtype_policy,
                activity_regularizer=layer.activity_regularizer,
            )
            new.rows.saver.key_count = layer.input_dim
            if name in taken:
                if table.step == 0:  # There is no run to resume.
                    raise ExistsError(belongs_to_another_model(table))
                new.anchor.embtier_table.conflict = belongs_to_another_model(table)
            replacements.append(new)
    find_rivals([new.anchor for new in replacements if new.table.name in taken], older)
    taken.update(names)
    for old, new in zip(layers, replacements, strict=True):
        _replace_in_place(old, new)
    if not stateless_scope.in_stateless_scope():
        variables.initialize_all_variables()  # These are the dense ones that a scope put off.
    for each in everything:
        # A model's traced graphs would keep using the old weights.
        if isinstance(each, keras.Model):
            each.train_function = each.test_function = each.predict_function = None
            each.jit_compile = False
    return model


def _has_matrix(layer: Any) -> bool:
    return bool(layer.built and layer.embeddings._value is not None)


def _fill(table: AnyTable, layer: Any, has_initializer: bool) -> None:
    if _has_matrix(layer):
        copy_rows(layer.embeddings, table, _to_float32)
    elif not has_initializer:  # embtier has no such initializer, so Keras computes the rows.
        shape = layer.input_dim, layer.output_dim
        copy_rows(layer.embeddings_initializer(shape, dtype="float32"), table, _to_float32)


def _replace_in_place(old: Any, new: Any) -> None:
    """Turn the object `old` into the layer `new`.

    Keras has no way to replace a layer in the graphs, lists and attributes that refer to it.
    """
    # A graph that is already traced, such as an outer model's, would keep training the old matrix
    # and never the table. Emptying the matrix makes that graph raise, and frees the memory.
    if _has_matrix(old):
        empty = tf.zeros((0, old.output_dim), old.embeddings.dtype)
        matrix = old.embeddings.value
        for copy in getattr(matrix, "values", [matrix]):  # Each replica has one.
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=empty)
    elif old.built:  # Keras must never allocate the matrix that it put off.
        waiting = global_state.get_global_attribute("uninitialized_variables") or []
        waiting[:] = [each for each in waiting if each is not old.embeddings]
    kept = {name: vars(old)[name] for name in ("input_dim", "_inbound_nodes", "_outbound_nodes")}
    vars(new).update(kept)
    object.__setattr__(old, "__class__", Embedding)
    object.__setattr__(old, "__dict__", vars(new))


def _find_layers(everything: list[Any], exclude: Collection[str], min_rows: int) -> list[Any]:
    layers = [each for each in everything if isinstance(each, keras.layers.Embedding)]
    names = Counter(layer.name for layer in layers)
    exclude = excluded_names(exclude, names)
    layers = [layer for layer in layers if layer.name not in exclude]
    if not layers:
        raise ValueError(
            "the model has no keras.layers.Embedding to convert; if it makes its layers in build, "
            "first build it inside keras.StatelessScope(initialize_variables=False)"
        )
    layers = large_enough(layers, lambda layer: layer.input_dim, min_rows)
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
    if layer.embeddings_regularizer or any(each.regularizer for each in layer.weights):
        return "it has a regularizer, where a table has its optimizer's weight_decay"
    if layer.embeddings_constraint or any(each.constraint for each in layer.weights):
        return "it has a constraint, where a layer on a table has only max_norm"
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
    if isinstance(given, kinds.Ones):
        return Constant(1)
    if not isinstance(given, kinds.VarianceScaling):  # Glorot's, He's and LeCun's are these.
        return None
    fans = {"fan_in": layer.input_dim, "fan_out": layer.output_dim}
    deviation = math.sqrt(given.scale / fans.get(given.mode, sum(fans.values()) / 2))
    if given.distribution == "uniform":
        return Uniform(-math.sqrt(3) * deviation, math.sqrt(3) * deviation)
    if given.distribution == "untruncated_normal":
        return Normal(0, deviation)
    # A standard normal that is cut off at ±2 has this deviation.
    return TruncatedNormal(0, deviation / 0.87962566103423978)


def _to_float32(rows: Any) -> Any:
    return keras.ops.cast(rows, "float32").numpy()
