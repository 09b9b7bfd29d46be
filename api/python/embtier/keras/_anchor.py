"""A layer's *anchor*: its one trainable weight, a matrix with no rows that stands for its table.

The anchor's gradient is a tf.IndexedSlices whose indices are the keys, like the gradient of a
keras.layers.Embedding. So TensorFlow itself joins the gradients of several calls, and a gradient
that is never applied changes nothing. Whatever else is done to an anchor could not reach the rows,
and raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from .. import ExistsError
from .._arrays import Array
from .._conversion import taken_by_another_model
from .._texts import Texts
from ._graph import AnyTable, Tensor
from ._strategies import check_strategy, replica_number

HOW_TO_WRITE = "write rows with layer.table.upsert(keys, rows)"
HOW_TO_PENALIZE = (
    "set weight_decay on the table's optimizer, or give the layer an activity_regularizer"
)
HOW_TO_CONSTRAIN = "to bound the rows' norm, give the layer max_norm"


@dataclass(eq=False)
class TrainedTable:
    """The table behind an anchor, and the layer's training state for it."""

    table: AnyTable
    learning_rate: Any
    max_norm: float | None
    # The (keys, gradients) of earlier passes, kept until the last of gradient_accumulation_steps.
    accumulated: list[tuple[Array, Array]] = field(default_factory=list)
    # A gradient has only keys. So a text table's ids wait here, from the backward pass to the step.
    texts: set[bytes] = field(default_factory=set)
    # Each replica's keys, kept here while only a gradient's values pass a LossScaleOptimizer.
    keys: dict[int, Tensor] = field(default_factory=dict)
    # Set while the table's rows are another model's, to the error's message. A load clears it.
    conflict: str | None = None
    # The layers of other models that convert or load_model has put on the same table.
    rivals: weakref.WeakSet[TrainedTable] = field(default_factory=weakref.WeakSet)
    # Whether the integers that a text table gets have proved to be hashes.
    gets_hashes: bool = False

    def displace_rivals(self) -> None:
        """Tell the other models on the table that this one has changed its rows."""
        for rival in self.rivals:
            rival.conflict = rival.conflict or taken_by_another_model(self.table)

    def take_texts(self, keys: Array) -> Texts | None:
        """Remove and return the waiting texts that have these keys."""
        if not self.texts:
            return None
        waiting = list(self.texts)
        texts = Texts.of(waiting)
        is_wanted = np.isin(texts.keys(), keys)
        self.texts.difference_update(compress(waiting, is_wanted))
        return texts.take(np.flatnonzero(is_wanted))

    def check_rows_are_own(self) -> None:
        if self.conflict:
            raise ExistsError(self.conflict)

    def slices(self, gradient: Tensor) -> Tensor:
        """Return the anchor's gradient as a tf.IndexedSlices, or raise if it has lost its keys."""
        if (keys := self.keys.get(replica_number())) is not None:
            return tf.IndexedSlices(gradient, keys)
        if not isinstance(gradient, tf.IndexedSlices):
            _refuse_dense_gradient()
        return gradient


# The state of every layer that exists.
live_tables: weakref.WeakSet[TrainedTable] = weakref.WeakSet()


def find_rivals(anchors: list[Anchor], older: list[TrainedTable]) -> None:
    """Make a new model's layers the rivals of the older ones that have the same tables."""
    for new in (anchor.embtier_table for anchor in anchors):
        for old in older:
            if old.table is new.table:
                new.rivals.add(old)
                old.rivals.add(new)


class Anchor(keras.Variable):  # type: ignore[misc]
    embtier_table: TrainedTable

    def assign(self, value: Any) -> NoReturn:
        self._refuse(
            "take a value", f"{HOW_TO_WRITE}, or copy a model with set_weights(other.get_weights())"
        )

    assign_add = assign_sub = assign

    def _restore_from_tensors(self, restored_tensors: Any) -> Any:
        """tf.train.Checkpoint calls this. There is no value: `Rows` restores the table."""
        self.embtier_table.conflict = None
        return tf.no_op()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "regularizer" and value is not None:
            self._refuse("have a regularizer", HOW_TO_PENALIZE)
        if name == "constraint" and value is not None:
            self._refuse("have a constraint", HOW_TO_CONSTRAIN)
        super().__setattr__(name, value)

    def _refuse(self, what: str, remedy: str) -> NoReturn:
        raise TypeError(
            f"the anchor of table '{self.embtier_table.table.name}' holds no rows, so it cannot "
            f"{what}; {remedy}"
        )


class _EagerGradient(tf.IndexedSlices):  # type: ignore[misc]
    """An anchor's gradient, which refuses to be made dense, as adding a penalty's gradient would.

    In a graph nothing runs yet, so `TrainedTable.slices` is in time to report the same.
    """


def _refuse_dense_gradient(*_: object, **__: object) -> NoReturn:
    raise TypeError(
        "the gradient of an embtier table has been made dense, which loses its keys. Keep it a "
        "tf.IndexedSlices and change only its values, and call the layer outside tf.while_loop, "
        "tf.map_fn and rematerialization. Leave the layer's anchor out of any penalty on the "
        f"weights: {HOW_TO_PENALIZE}"
    )


tf.register_tensor_conversion_function(_EagerGradient, _refuse_dense_gradient, priority=0)


def add_anchor(layer: Any, trained: TrainedTable) -> Any:
    shape = 0, trained.table.dim
    anchor = layer.add_weight(
        name="anchor", shape=shape, initializer="zeros", dtype="float32", autocast=False
    )
    anchor.__class__ = Anchor  # add_weight cannot be told which class to make.
    anchor.embtier_table = trained
    live_tables.add(trained)
    return anchor


def anchors_of(layer: Any) -> list[Anchor]:
    """Return the anchors of a layer and of all the layers in it."""
    return [weight for weight in layer.weights if isinstance(weight, Anchor)]


def with_gradient(
    anchor: Any, rows: Callable[[], Tensor], by_key: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """Return rows(), with a gradient that flows to the anchor.

    `by_key` turns the gradient of those rows into (keys, the gradient of each key).
    """
    check_strategy(anchor.embtier_table.table)

    def forward(_: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def backward(gradient: Tensor) -> Tensor:
            keys, values = by_key(tf.convert_to_tensor(gradient))
            kind = _EagerGradient if tf.executing_eagerly() else tf.IndexedSlices
            # The backward graph of a tf.function cannot return a tensor of the forward graph.
            return kind(values, tf.identity(keys), tf.constant(list(anchor.shape)))

        return rows(), backward

    # tape.watched_variables() returns the underlying tf.Variable, so that needs the mark too. It
    # may not exist before the first call.
    anchor.value.embtier_table = anchor.embtier_table
    return tf.custom_gradient(forward)(tf.convert_to_tensor(anchor))
