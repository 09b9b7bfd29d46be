"""Lookups in remote tables, joined so that a pass takes one round trip to each server.

Keras calls one layer at a time. So the first lookup of a graph adds an operation, and each later
one adds its keys to that operation's input, and takes its rows from the end of its output.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from .. import Feature
from .._arrays import Array
from .._batch import Combiner
from .._ids import Ids
from ._anchor import TrainedTable
from ._graph import Tensor
from ._portable import describe, portable, run_anywhere

# The operations that may run Python, and so change a table.
_MAY_WRITE = {"PyFunc", "EagerPyFunc", "StatefulPartitionedCall", "If", "Case", "While"}
_NAMES_THAT_DO_NOT = "AssertGuard", "embtier_NoteTexts"


@portable
@dataclass
class Lookup:
    """What is fixed about one call of a layer."""

    trained: TrainedTable
    padding_key: int | None
    is_hashed: bool  # Keys that come from strings need no check.
    combiner: Combiner | None = None


@portable
@dataclass
class _Lookups:
    lookups: list[Lookup]

    def __call__(self, numbers: Array) -> Array:
        """`numbers` has each lookup's key count, offset count, keys and offsets, in turn."""
        features = []
        for lookup in self.lookups:
            trained = lookup.trained
            trained.check_rows_are_own()
            keys, offsets, numbers = np.split(numbers[2:], np.cumsum(numbers[:2]))
            feature = Feature(trained.table, Ids(keys) if lookup.is_hashed else keys)
            feature.padding_key, feature.max_norm = lookup.padding_key, trained.max_norm
            if lookup.combiner:
                feature.offsets, feature.combiner = offsets, lookup.combiner
            features.append(feature)
        rows: dict[Feature, Array] = {}
        for store in {feature.table.store for feature in features}:
            own = [feature for feature in features if feature.table.store is store]
            rows.update(zip(own, store.lookup_many(own), strict=True))
        return np.concatenate([rows[feature].ravel() for feature in features])


@dataclass
class _Trip:
    """The latest lookup operation of a graph."""

    lookups: list[Lookup]
    floats: Tensor  # Its output, which has the rows of all lookups.
    float_count: Tensor

    def join(self, lookup: Lookup, numbers: Tensor) -> bool:
        """Add a lookup, and return True, unless it has to run later than this operation."""
        operation = self.floats.op
        joined = tf.concat([operation.inputs[1], numbers], 0)
        operations = operation.graph.get_operations()
        since = operations[operations.index(operation) :]
        if any(map(_may_write, since[1:])) or _waits_for_state(joined.op, set(since)):
            return False
        self.lookups.append(lookup)
        operation._update_input(0, describe(_Lookups(self.lookups)))
        operation._update_input(1, joined)
        return True


def _may_write(operation: Any) -> bool:
    return operation.type in _MAY_WRITE and not any(x in operation.name for x in _NAMES_THAT_DO_NOT)


def _waits_for_state(operation: Any, candidates: set[Any]) -> bool:
    """Return whether it depends on a stateful one of the candidates, which run in program order."""
    waiting = [operation]
    while waiting:
        if (each := waiting.pop()) in candidates:
            if each.op_def.is_stateful:
                return True
            candidates.remove(each)
            waiting += [tensor.op for tensor in each.inputs] + each.control_inputs
    return False


def look_up(lookup: Lookup, keys: Tensor, offsets: Tensor = None) -> Tensor:
    """Return the float32 row of each key or, given offsets, of each bag."""
    dim = lookup.trained.table.dim
    count = tf.size(keys, tf.int64) if offsets is None else tf.size(offsets, tf.int64) - 1
    parts = [keys, tf.zeros(0, tf.int64) if offsets is None else offsets]
    numbers = tf.concat([[tf.size(part, tf.int64) for part in parts], *parts], 0)
    if tf.executing_eagerly():
        return tf.reshape(run_anywhere(_Lookups([lookup]), [numbers], tf.float32), [-1, dim])
    graph = tf.compat.v1.get_default_graph()
    trip = getattr(graph, "embtier_trip", None)
    if trip is None or not trip.join(lookup, numbers):
        # TensorFlow replaces an input only with one whose shape fits, so this has any length.
        numbers = tf.raw_ops.PlaceholderWithDefault(input=numbers, shape=[None])
        floats = run_anywhere(_Lookups([lookup]), [numbers], tf.float32)
        floats.set_shape([None])
        trip = graph.embtier_trip = _Trip([lookup], floats, tf.zeros((), tf.int64))
    start, trip.float_count = trip.float_count, trip.float_count + count * dim
    return tf.reshape(trip.floats[start : trip.float_count], [-1, dim])
