"""Has every Keras optimizer step the tables whose anchors it is given.

A layer's one trainable weight is its *anchor*, a matrix with no rows. Its gradient is a
tf.IndexedSlices, as that of a keras.layers.Embedding is, whose indices are the keys. So TensorFlow
itself joins the gradients of several calls, and a gradient that is never applied changes nothing.

Keras has no hook that sees a gradient together with its loss scale and learning rate. So this wraps
`Optimizer.apply`, and the update that it leads to. A call with no anchor goes through untouched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .. import Feature, Store, Table
from .._arrays import Array
from .._batch import Combiner
from ._graph import Tensor, run_on_views

FOLLOW_OPTIMIZER = "optimizer"


@dataclass(eq=False)
class TrainedTable:
    """What an anchor stands for."""

    table: Table
    learning_rate: Any
    # The (keys, gradients) that wait for the last of gradient_accumulation_steps.
    accumulated: list[tuple[Array, Array]] = field(default_factory=list)
    # Set while the gradient passes through a LossScaleOptimizer without them.
    keys: Tensor = None

    def rate(self, optimizer: Any) -> Tensor:
        rate = self.learning_rate
        if rate is None:
            rate = self.table.optimizer.lr
        elif rate == FOLLOW_OPTIMIZER:
            rate = optimizer.learning_rate
        elif callable(rate):
            rate = rate(optimizer.iterations)
        return tf.cast(tf.convert_to_tensor(rate, dtype_hint=tf.float64), tf.float64)

    def slices(self, gradient: Tensor) -> Tensor:
        if self.keys is not None:
            return tf.IndexedSlices(gradient, self.keys)
        if not isinstance(gradient, tf.IndexedSlices):
            raise TypeError(
                f"the gradient of table '{self.table.name}' has been made dense, which loses its "
                "keys; keep it a tf.IndexedSlices and change only its values, leave the layer's "
                "anchor out of any penalty on the weights, and call the layer outside "
                "tf.while_loop, tf.map_fn and rematerialization"
            )
        return gradient


def add_anchor(layer: Any, trained: TrainedTable) -> Any:
    _wrap_optimizers()
    shape = 0, trained.table.dim
    anchor = layer.add_weight(
        name="anchor", shape=shape, initializer="zeros", dtype="float32", autocast=False
    )
    anchor.embtier_table = trained
    return anchor


def with_gradient(
    anchor: Any, rows: Callable[[], Tensor], by_key: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """Give rows(). by_key makes (keys, their gradients) of the gradient of those rows."""

    def forward(_: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def backward(gradient: Tensor) -> Tensor:
            keys, values = by_key(tf.convert_to_tensor(gradient))
            # The backward graph of a tf.function cannot return a tensor of the forward graph.
            return tf.IndexedSlices(values, tf.identity(keys), tf.constant(list(anchor.shape)))

        return rows(), backward

    # tape.watched_variables gives this tf.Variable, which may not exist before the first call.
    anchor.value.embtier_table = anchor.embtier_table
    return tf.custom_gradient(forward)(tf.convert_to_tensor(anchor))


def attach_bag_gradients(
    values: Tensor, of_bags: Tensor, offsets: Tensor, combiner: Combiner
) -> None:
    """Record that the keys' gradients are only those of their bags, spread out.

    If they reach the optimizer unchanged, the engine takes the bags', and a graph never makes them.
    """
    values.embtier_bags = of_bags, offsets, combiner


@functools.cache
def _wrap_optimizers() -> None:
    _wrap(keras.optimizers.Optimizer, _apply)
    _wrap(keras.optimizers.LossScaleOptimizer, _apply_scaled)
    original = keras.optimizers.Optimizer._backend_update_step

    def update(self: Any, grads: Any, trainable_variables: Any, learning_rate: Any) -> None:
        """Spares the anchors the formula, which in some releases fails on an empty matrix."""
        pairs = zip(grads, trainable_variables, strict=False)
        if kept := [pair for pair in pairs if not hasattr(pair[1], "embtier_table")]:
            original(self, *map(list, zip(*kept, strict=True)), learning_rate)

    keras.optimizers.Optimizer._backend_update_step = update


def _wrap(kind: Any, wrapper: Callable[..., None]) -> None:
    original = kind.apply

    @functools.wraps(original)
    def apply(self: Any, grads: Sequence[Tensor], trainable_variables: Any = None) -> Any:
        if trainable_variables is None:
            variables = self._trainable_variables
        else:
            variables = trainable_variables = list(trainable_variables)
        anchors = {
            i: variable.embtier_table
            for i, variable in enumerate(variables)
            if hasattr(variable, "embtier_table")
        }
        if not anchors or len(grads) != len(variables):  # Keras refuses the second.
            return original(self, grads, trainable_variables)
        return wrapper(
            self, list(grads), anchors, lambda rest: original(self, rest, trainable_variables)
        )

    kind.apply = tf.autograph.experimental.do_not_convert(apply)


def _apply_scaled(
    _: Any,
    grads: list[Tensor],
    anchors: dict[int, TrainedTable],
    apply_dense: Callable[[list[Tensor]], None],
) -> None:
    """Its check for overflow would make the slices dense, so it is shown only their values."""
    try:
        for i, trained in anchors.items():
            if grads[i] is not None:
                slices = trained.slices(grads[i])
                grads[i], trained.keys = slices.values, slices.indices
        apply_dense(grads)
    finally:
        for trained in anchors.values():
            trained.keys = None


def _apply(
    optimizer: Any,
    grads: list[Tensor],
    anchors: dict[int, TrainedTable],
    apply_dense: Callable[[list[Tensor]], None],
) -> None:
    for i, trained in anchors.items():
        if grads[i] is not None:
            grads[i] = trained.slices(grads[i])
    passes = optimizer.gradient_accumulation_steps or 1
    loss_scale = optimizer.loss_scale_factor or 1
    if passes > 1 and (optimizer.clipnorm or optimizer.global_clipnorm):
        raise ValueError(
            "embtier tables cannot be clipped by norm over gradient_accumulation_steps; "
            "use clipvalue, or a larger batch"
        )
    if optimizer.global_clipnorm:  # Keras then finds nothing left to clip in the dense gradients.
        grads, _ = tf.clip_by_global_norm(grads, optimizer.global_clipnorm * loss_scale)
    # The first variable counts the calls, where `iterations` counts the steps.
    inputs, updates = [tf.convert_to_tensor(optimizer.variables[0])], []
    nothing = tf.zeros(0, tf.int64)
    for i, trained in anchors.items():
        if grads[i] is None:  # The gradients of earlier passes may still be waiting.
            inputs += [nothing, nothing, nothing, trained.rate(optimizer)]
            updates.append(_AnchorUpdate(trained, has_gradient=False))
            continue
        values, offsets, combiner = grads[i].values, nothing, None
        if optimizer.clipnorm:
            values = tf.clip_by_norm(values, optimizer.clipnorm * loss_scale)
        if optimizer.clipvalue and passes == 1:
            limit = optimizer.clipvalue * loss_scale
            values = tf.clip_by_value(values, -limit, limit)
        if passes == 1 and hasattr(values, "embtier_bags"):
            values, offsets, combiner = values.embtier_bags
        inputs += [grads[i].indices, values, offsets, trained.rate(optimizer)]
        updates.append(_AnchorUpdate(trained, combiner))
        grads[i] = tf.zeros((0, trained.table.dim))
    apply_dense(grads)  # First, since it may refuse the call.
    # Keras clips each occurrence of an id, but when it accumulates, their sum.
    clip_sums = optimizer.clipvalue if passes > 1 else None
    run_on_views(_Step(updates, passes, 1 / (loss_scale * passes), clip_sums).run, inputs)


@dataclass
class _AnchorUpdate:
    """One anchor's part in a call of the optimizer."""

    trained: TrainedTable
    combiner: Combiner | None = None  # Where the gradients are those of bags.
    has_gradient: bool = True


@dataclass
class _Step:
    updates: list[_AnchorUpdate]
    passes: int
    gradient_scale: float
    clip_value: float | None

    def run(self, calls: Array, *arrays: Array) -> None:
        """arrays holds the keys, gradients, offsets and learning rate of each share."""
        this_pass = int(calls) % self.passes
        by_store: dict[Store, list[Feature]] = {}
        for i, update in enumerate(self.updates):
            keys, gradients, offsets, rate = arrays[4 * i : 4 * i + 4]
            trained, given = update.trained, [(keys, gradients)] if update.has_gradient else []
            if this_pass == 0:
                trained.accumulated = []
            if this_pass < self.passes - 1:
                trained.accumulated += [(np.array(ids), np.array(values)) for ids, values in given]
                continue
            parts, trained.accumulated = trained.accumulated + given, []
            for keys, gradients in parts:
                feature = Feature(trained.table, keys, grads=gradients, lr=float(rate))
                if update.combiner:
                    feature.offsets, feature.combiner = offsets, update.combiner
                by_store.setdefault(trained.table.store, []).append(feature)
        for store, features in by_store.items():
            store.apply_many(
                features, gradient_scale=self.gradient_scale, clip_value=self.clip_value or None
            )
