"""The hooks that make every Keras optimizer step the tables of the layers that it trains.

Keras has no hook that sees a gradient together with its loss scale and learning rate. So this
module wraps `Optimizer.apply`, and the update step that it calls. A call with no anchor passes
through unchanged.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .. import Feature, RemoteTable, _arrays
from .._arrays import Array
from .._batch import Combiner
from .._ids import Ids
from ._anchor import TrainedTable
from ._graph import AnyStore, AnyTable, Tensor, run_on_views
from ._patch import around
from ._portable import portable, run_anywhere
from ._rates import BaseRate, base_rate, source_rate, table_rate
from ._strategies import is_asynchronous, once_for_all_replicas, replica_number


def attach_bag_gradients(
    values: Tensor, of_bags: Tensor, offsets: Tensor, combiner: Combiner
) -> None:
    """Attach to the per-key gradients `values` the per-bag gradients from which they derive.

    If `values` reaches the optimizer unchanged, the engine gets the smaller per-bag gradients, and
    a graph never computes `values`.
    """
    values.embtier_bags = of_bags, offsets, combiner


@around(keras.optimizers.Optimizer, "_backend_update_step")
def _skip_anchors(
    update: Callable[..., None], optimizer: Any, grads: Any, variables: Any, learning_rate: Any
) -> None:
    """Some releases' update formulas fail on an empty matrix."""
    pairs = zip(grads, variables, strict=False)
    if kept := [pair for pair in pairs if not hasattr(pair[1], "embtier_table")]:
        update(optimizer, *map(list, zip(*kept, strict=True)), learning_rate)


def _find_anchors(
    optimizer: Any, grads: Sequence[Tensor], given: list[Any] | None
) -> dict[int, Any]:
    """Return the anchors among the variables of a call of `apply`, by their positions."""
    variables = optimizer._trainable_variables if given is None else given
    if len(grads) != len(variables):  # Keras itself reports this.
        return {}
    return {i: each for i, each in enumerate(variables) if hasattr(each, "embtier_table")}


@around(keras.optimizers.LossScaleOptimizer, "apply")
def _apply_scaled(
    apply: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    """Run LossScaleOptimizer.apply with only the values of the anchors' gradients.

    Its overflow check would make a tf.IndexedSlices dense. `TrainedTable.slices` restores the keys
    when the inner optimizer runs.
    """
    variables = None if trainable_variables is None else list(trainable_variables)
    anchors, grads = _find_anchors(optimizer, grads, variables), list(grads)
    try:
        for i, anchor in anchors.items():
            if grads[i] is not None:
                slices = anchor.embtier_table.slices(grads[i])
                grads[i] = slices.values
                anchor.embtier_table.keys[replica_number()] = slices.indices
        return apply(optimizer, grads, variables)
    finally:
        for anchor in anchors.values():
            anchor.embtier_table.keys.pop(replica_number(), None)


@around(keras.optimizers.Optimizer, "apply")
def _apply(
    apply: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    """Run Optimizer.apply on the dense gradients, and step the tables with the anchors'."""
    variables = None if trainable_variables is None else list(trainable_variables)
    if not (found := _find_anchors(optimizer, grads, variables)):
        return apply(optimizer, grads, variables)
    if not optimizer.built:  # Keras decides here which variables it decays.
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
        optimizer.built = True
    for anchor in found.values():
        _check_options(optimizer, anchor)
    anchors, grads = {i: anchor.embtier_table for i, anchor in found.items()}, list(grads)
    for i, trained in anchors.items():
        if grads[i] is not None:
            grads[i] = trained.slices(grads[i])
    passes = optimizer.gradient_accumulation_steps or 1
    loss_scale = optimizer.loss_scale_factor or 1
    # Clip all gradients together here. Keras's own clipping of the dense ones then does nothing.
    if optimizer.global_clipnorm:
        grads, _ = tf.clip_by_global_norm(grads, optimizer.global_clipnorm * loss_scale)
    if optimizer.clipnorm:
        _clip_each_table(grads, anchors, optimizer.clipnorm * loss_scale)
    # variables[0] counts the calls of apply. `iterations` counts only completed accumulations.
    calls, inputs, updates = tf.convert_to_tensor(optimizer.variables[0]), [], []
    nothing = tf.zeros(0, tf.int64)
    for i, trained in anchors.items():
        if grads[i] is None:  # The table may still have accumulated gradients from earlier passes.
            inputs += [nothing, nothing, nothing, source_rate(trained, optimizer)]
            updates.append(_AnchorUpdate(trained, has_gradient=False))
            continue
        values, offsets, combiner = grads[i].values, nothing, None
        if optimizer.clipvalue and passes == 1:
            limit = optimizer.clipvalue * loss_scale
            values = tf.clip_by_value(values, -limit, limit)
        if passes == 1 and hasattr(values, "embtier_bags"):
            values, offsets, combiner = values.embtier_bags
        inputs += [grads[i].indices, values, offsets, source_rate(trained, optimizer)]
        updates.append(_AnchorUpdate(trained, combiner))
        grads[i] = tf.zeros((0, trained.table.dim))
    apply(optimizer, grads, variables)  # This goes before the tables' step, since it may raise.
    # Keras clips each occurrence of an id, but with accumulation it clips their sum.
    clip_sums = optimizer.clipvalue if passes > 1 else None

    def step_tables(replicas: list[_ReplicaGradients]) -> None:
        """The engine sums the gradients of each key, as Keras sums the replicas' dense ones."""
        joined = [update for replica in replicas for update in replica.updates]
        arrays = [each for replica in replicas for each in replica.inputs]
        is_remote = any(isinstance(update.trained.table, RemoteTable) for update in joined)
        run = run_anywhere if is_remote else run_on_views
        step = _Step(joined, base_rate(optimizer), passes, 1 / (loss_scale * passes), clip_sums)
        run(step, [calls, *arrays])

    once_for_all_replicas(step_tables, _ReplicaGradients(updates, inputs))
    return None


def _check_options(optimizer: Any, anchor: Any) -> None:
    """Raise if an option of the optimizer would affect a stock embedding, but not this table."""
    optimizer._check_variables_are_known([anchor])
    table = anchor.embtier_table.table
    if optimizer.use_ema:
        raise ValueError(
            f"table '{table.name}' keeps no moving average of its rows; leave out use_ema, or "
            "train the layer's anchor with a second optimizer that lacks it"
        )
    if optimizer.gradient_accumulation_steps and (optimizer.clipnorm or optimizer.global_clipnorm):
        raise ValueError(
            "embtier tables cannot be clipped by norm over gradient_accumulation_steps; "
            "use clipvalue, or a larger batch"
        )
    if optimizer.gradient_accumulation_steps and is_asynchronous():
        raise ValueError(
            "the workers of a ParameterServerStrategy would each keep their own gradients of table "
            f"'{table.name}'; leave out gradient_accumulation_steps, and use a larger batch"
        )
    decay = optimizer.weight_decay or getattr(optimizer, "adam_weight_decay", None)  # Muon's.
    has_own_decay = getattr(table.optimizer, "weight_decay", 0)
    if decay and not has_own_decay and optimizer._use_weight_decay(anchor):
        raise ValueError(
            f"the Keras optimizer's weight_decay of {decay} would change every row of table "
            f"'{table.name}' at every step. Set weight_decay on the table's optimizer, which "
            "decays the rows of each batch; or, for no decay, call "
            'optimizer.exclude_from_weight_decay(var_names=["anchor"]) on a new optimizer'
        )


def _clip_each_table(grads: list[Tensor], anchors: dict[int, TrainedTable], limit: float) -> None:
    """Clip the anchors' gradients in place. Layers that share a table count as one variable."""
    by_table: dict[AnyTable, list[int]] = {}
    for i, trained in anchors.items():
        if grads[i] is not None:
            by_table.setdefault(trained.table, []).append(i)
    for positions in by_table.values():
        clipped, _ = tf.clip_by_global_norm([grads[i] for i in positions], limit)
        for i, gradient in zip(positions, clipped, strict=True):
            grads[i] = gradient


@portable
@dataclass
class _AnchorUpdate:
    """One anchor's part in a call of Optimizer.apply."""

    trained: TrainedTable
    combiner: Combiner | None = None  # Set if the gradients are per bag, and not per key.
    has_gradient: bool = True


@dataclass
class _ReplicaGradients:
    updates: list[_AnchorUpdate]
    inputs: list[Tensor]  # The tensors that become the `arrays` of _Step.


@portable
@dataclass
class _Step:
    """The callback that accumulates or applies the tables' gradients when the graph runs."""

    updates: list[_AnchorUpdate]
    base_rate: BaseRate
    passes: int
    gradient_scale: float
    clip_value: float | None

    def __call__(self, calls: Array, *arrays: Array) -> None:
        """`arrays` holds the keys, gradients, offsets and learning rate of each update, in turn."""
        this_pass = int(calls) % self.passes
        by_store: dict[AnyStore, list[Feature]] = {}
        if this_pass == 0:
            for update in self.updates:
                update.trained.accumulated = []
        for i, update in enumerate(self.updates):
            keys, gradients, offsets, rate = arrays[4 * i : 4 * i + 4]
            trained, given = update.trained, [(keys, gradients)] if update.has_gradient else []
            if this_pass < self.passes - 1:
                trained.accumulated += [(np.array(ids), np.array(values)) for ids, values in given]
                continue
            parts, trained.accumulated = trained.accumulated + given, []
            if parts:
                trained.displace_rivals()
            for keys, gradients in parts:
                lr = table_rate(trained, float(rate), self.base_rate.value)
                ids = Ids(_arrays.keys(keys), trained.take_texts(keys))
                feature = Feature(trained.table, ids, grads=gradients, lr=lr)
                feature.max_norm = trained.max_norm
                if update.combiner:
                    feature.offsets, feature.combiner = offsets, update.combiner
                by_store.setdefault(trained.table.store, []).append(feature)
        for store, features in by_store.items():
            store.apply_many(
                features, gradient_scale=self.gradient_scale, clip_value=self.clip_value or None
            )
