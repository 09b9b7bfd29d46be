"""The hooks that make every Keras optimizer step the tables of the layers that it trains.

A layer's one trainable weight is its *anchor*, a matrix with no rows. The anchor's gradient is a
tf.IndexedSlices whose indices are the keys, like the gradient of a keras.layers.Embedding. So
TensorFlow itself joins the gradients of several calls, and a gradient that is never applied changes
nothing.

Keras has no hook that sees a gradient together with its loss scale and learning rate. So this
module wraps `Optimizer.apply`, and the update step that it calls. A call with no anchor passes
through unchanged.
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
    """The table behind an anchor, and the layer's training state for it."""

    table: Table
    learning_rate: Any
    # The (keys, gradients) of earlier passes, kept until the last of gradient_accumulation_steps.
    accumulated: list[tuple[Array, Array]] = field(default_factory=list)
    # The gradient's keys, kept here while only its values pass through a LossScaleOptimizer.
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
        """Return the anchor's gradient as a tf.IndexedSlices, or raise if it has lost its keys."""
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
    """Return rows(), with a gradient that flows to the anchor.

    `by_key` turns the gradient of those rows into (keys, the gradient of each key).
    """

    def forward(_: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def backward(gradient: Tensor) -> Tensor:
            keys, values = by_key(tf.convert_to_tensor(gradient))
            # The backward graph of a tf.function cannot return a tensor of the forward graph.
            return tf.IndexedSlices(values, tf.identity(keys), tf.constant(list(anchor.shape)))

        return rows(), backward

    # tape.watched_variables() returns the underlying tf.Variable, so that needs the mark too. It
    # may not exist before the first call.
    anchor.value.embtier_table = anchor.embtier_table
    return tf.custom_gradient(forward)(tf.convert_to_tensor(anchor))


def attach_bag_gradients(
    values: Tensor, of_bags: Tensor, offsets: Tensor, combiner: Combiner
) -> None:
    """Attach to the per-key gradients `values` the per-bag gradients from which they derive.

    If `values` reaches the optimizer unchanged, the engine gets the smaller per-bag gradients, and
    a graph never computes `values`.
    """
    values.embtier_bags = of_bags, offsets, combiner


@functools.cache
def _wrap_optimizers() -> None:
    _wrap(keras.optimizers.Optimizer, _apply)
    _wrap(keras.optimizers.LossScaleOptimizer, _apply_scaled)
    original = keras.optimizers.Optimizer._backend_update_step

    def update(self: Any, grads: Any, trainable_variables: Any, learning_rate: Any) -> None:
        """Skip the anchors, since some releases' update formulas fail on an empty matrix."""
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
        # Keras itself reports lists of different lengths.
        if not anchors or len(grads) != len(variables):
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
    """Run LossScaleOptimizer.apply with only the values of the anchors' gradients.

    Its overflow check would make a tf.IndexedSlices dense. `TrainedTable.slices` restores the keys
    when the inner optimizer runs.
    """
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
    """Run Optimizer.apply on the dense gradients, and step the tables with the anchors'."""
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
    # Clip all gradients together here. Keras's own clipping of the dense ones then does nothing.
    if optimizer.global_clipnorm:
        grads, _ = tf.clip_by_global_norm(grads, optimizer.global_clipnorm * loss_scale)
    # variables[0] counts the calls of apply. `iterations` counts only completed accumulations.
    inputs, updates = [tf.convert_to_tensor(optimizer.variables[0])], []
    nothing = tf.zeros(0, tf.int64)
    for i, trained in anchors.items():
        if grads[i] is None:  # The table may still have accumulated gradients from earlier passes.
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
    apply_dense(grads)  # This goes before the tables' step, since it may raise.
    # Keras clips each occurrence of an id, but with accumulation it clips their sum.
    clip_sums = optimizer.clipvalue if passes > 1 else None
    run_on_views(_Step(updates, passes, 1 / (loss_scale * passes), clip_sums).run, inputs)


@dataclass
class _AnchorUpdate:
    """One anchor's part in a call of Optimizer.apply."""

    trained: TrainedTable
    combiner: Combiner | None = None  # Set if the gradients are per bag, and not per key.
    has_gradient: bool = True


@dataclass
class _Step:
    """The callback that accumulates or applies the tables' gradients when the graph runs."""

    updates: list[_AnchorUpdate]
    passes: int
    gradient_scale: float
    clip_value: float | None

    def run(self, calls: Array, *arrays: Array) -> None:
        """`arrays` holds the keys, gradients, offsets and learning rate of each update, in turn."""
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
