"""The Keras layers Embedding and EmbeddingBag.

Saved models hold this module's name, its class names, and the names of the attributes that Keras or
TensorFlow tracks, such as `rows` and `anchor`. Renaming any of them breaks loading.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from .. import RemoteTable, _c, _values, hash_strings
from .._arrays import Array
from .._batch import Combiner
from .._ids import Ids, check_hashes
from .._texts import Texts
from . import _config
from ._anchor import (
    HOW_TO_CONSTRAIN,
    HOW_TO_PENALIZE,
    HOW_TO_WRITE,
    TrainedTable,
    add_anchor,
    with_gradient,
)
from ._cut import current_cut, differ
from ._graph import AnyTable, Tensor, empty_rows, run_on_copies, run_on_views
from ._ids import flat_values, keys_of
from ._portable import portable, run_anywhere
from ._rates import FOLLOW_OPTIMIZER, Schedule
from ._remote import Lookup, look_up
from ._rows import rows_of
from ._strategies import check_strategy, unpartitioned
from ._training import attach_bag_gradients

# The options of keras.layers.Embedding that act on its whole matrix, and what replaces each.
_MATRIX_OPTIONS = {
    "embeddings_initializer": "give store.create_table an initializer",
    "embeddings_regularizer": HOW_TO_PENALIZE,
    "embeddings_constraint": HOW_TO_CONSTRAIN,
    "weights": HOW_TO_WRITE,
}


class _Layer(keras.layers.Layer):  # type: ignore[misc]
    """The base of both layers: a table, its anchor (see _anchor.py), and its saved state."""

    def __init__(
        self,
        table: AnyTable,
        *,
        padding_idx: int | str | None = None,
        max_norm: float | None = None,
        learning_rate: Any = None,
        save_rows: bool = True,
        **layer_options: Any,
    ) -> None:
        _check(table, learning_rate)
        check_strategy(table)
        for name, remedy in _MATRIX_OPTIONS.items():
            if layer_options.pop(name, None) is not None:
                raise TypeError(f"a layer on a table takes no {name}; {remedy}")
        super().__init__(**layer_options | {"autocast": False})
        self.supports_jit = False
        self._padding_idx = padding_idx
        self._padding_key = (
            int(hash_strings(padding_idx)) if isinstance(padding_idx, str) else padding_idx
        )
        self._reading: dict[str, Any] = {"padding_key": self._padding_key, "max_norm": max_norm}
        # This reports a bad option now, and not later inside a graph.
        table.lookup([], **self._reading)
        self._trained = TrainedTable(table, learning_rate, max_norm)
        with unpartitioned():
            self.anchor = add_anchor(self, self._trained)
            self.rows = rows_of(table, _values.flag("save_rows", save_rows))
        self.built = True

    @property
    def table(self) -> AnyTable:
        return self._trained.table

    @property
    def embeddings(self) -> NoReturn:
        """Raise, since there is no matrix. `table` has the rows."""
        raise AttributeError(
            f"layer '{self.name}' has no matrix, since its rows are in table '{self.table.name}'. "
            "Read some with layer.table.lookup(keys) or all with layer.table.export(), rank them "
            f"with layer.table.topk(queries, k), and {HOW_TO_WRITE}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        remedy = HOW_TO_WRITE if name in ("embeddings", "_embeddings") else None
        if value is not None and (remedy := remedy or _MATRIX_OPTIONS.get(name)):
            raise AttributeError(f"a layer on a table has no {name} to set; {remedy}")
        super().__setattr__(name, value)

    @property
    def output_dim(self) -> int:
        return self.table.dim

    @property
    def compute_dtype(self) -> str:
        """The dtype to which a Sequential with no Input casts the ids.

        The output's dtype follows `dtype_policy` instead.
        """
        return "int64"

    variable_dtype = compute_dtype  # Keras assumes mixed precision if the two dtypes differ.

    def build(self, input_shape: object = None) -> None:
        """Do nothing, since no weight depends on the input's shape."""

    def compute_output_spec(self, inputs: Tensor, weights: Tensor = None) -> Tensor:
        shape = self.compute_output_shape(inputs.shape)
        is_ragged = getattr(inputs, "ragged", False) and len(shape) > 2  # Keras 3.9 added `ragged`.
        options = {"ragged": True} if is_ragged else {}
        return keras.KerasTensor(shape, self.dtype_policy.compute_dtype, **options)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def prefetch(self, ids: Any) -> None:
        """Start reading the rows of a later input into memory. It may be called in tf.data."""
        if isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
            ids = flat_values(ids)
        run = run_anywhere if isinstance(self.table, RemoteTable) else run_on_views
        run(_Prefetch(self.table), [keys_of(tf.convert_to_tensor(ids))])

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "activity_regularizer": keras.saving.serialize_keras_object(self.activity_regularizer),
            "table": _config.describe(self.table),
            "padding_idx": self._padding_idx,
            "max_norm": self._reading["max_norm"],
            "learning_rate": keras.saving.serialize_keras_object(self._trained.learning_rate),
            "save_rows": self.rows.saver.copies_rows,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> _Layer:
        rate = keras.saving.deserialize_keras_object(config["learning_rate"])
        options = config | {"learning_rate": rate}
        return cls(_config.create(options.pop("table")), **options)

    def save_own_variables(self, store: Any) -> None:
        """Save the gradients that are being accumulated, as the optimizer saves its own."""
        for i, (keys, gradients) in enumerate(self._trained.accumulated):
            store[f"keys_{i}"], store[f"gradients_{i}"] = keys, gradients
        if self._trained.accumulated and self._trained.texts:
            store["texts"] = Texts.of(sorted(self._trained.texts)).pack()

    def load_own_variables(self, store: Any) -> None:
        self._trained.conflict = None
        self._trained.accumulated = [
            (np.array(store[f"keys_{i}"]), np.array(store[f"gradients_{i}"]))
            for i in range(len(store.keys()) // 2)
        ]
        if "texts" in set(store.keys()):
            texts = Texts.unpack(np.array(store["texts"])).strings()
            self._trained.texts = {text.encode(errors="surrogateescape") for text in texts}

    def _noting_texts(self, keys: Tensor, ids: Tensor) -> Tensor:
        """Return a gradient's keys. Computing them leaves the ids of a text table for the step."""
        if self.table.key_type != "text":
            return keys
        run = run_anywhere if isinstance(self.table, RemoteTable) else run_on_copies
        note = _NoteTexts(self._trained, self._padding_key)
        return tf.ensure_shape(run(note, [keys, ids], tf.int64), keys.shape)

    def _lookup(self, keys: Tensor, ids: Tensor) -> Tensor:
        """Return a differentiable float32 row for each key of a vector. They come from `ids`."""
        if cut := current_cut.get():
            return cut.look_up(self.table, keys, **self._reading)
        table, reading, padding_key = self.table, dict(self._reading), self._padding_key
        trained, wrap = self._trained, _wrapper(ids)

        def read(keys: Array) -> Array:
            trained.check_rows_are_own()
            return table.lookup(wrap(keys), out=empty_rows(len(keys), table.dim), **reading)

        def rows() -> Tensor:
            if isinstance(table, RemoteTable):
                found = look_up(Lookup(trained, padding_key, ids.dtype == tf.string), keys)
            else:
                found = run_on_copies(read, [keys], tf.float32)
            return tf.ensure_shape(found, (keys.shape[0], table.dim))

        def by_key(gradient: Tensor) -> tuple[Tensor, Tensor]:
            noted = self._noting_texts(keys, ids)
            if padding_key is None:
                return noted, gradient
            kept = keys != padding_key
            return tf.boolean_mask(noted, kept), tf.boolean_mask(gradient, kept)

        return with_gradient(self.anchor, rows, by_key)

    def _output(self, rows: Tensor, shape: Tensor, static_shape: Any) -> Tensor:
        """Reshape a matrix of rows to shape + (dim,), and cast it to the layer's dtype."""
        rows = tf.reshape(rows, tf.concat([tf.cast(shape, tf.int64), [self.output_dim]], 0))
        rows.set_shape(static_shape.concatenate([self.output_dim]))
        return tf.cast(rows, self.dtype_policy.compute_dtype)


@keras.saving.register_keras_serializable("embtier")
class Mask(keras.Operation):  # type: ignore[misc]
    """An operation that returns False for the ids with these keys, and True for all others.

    It is a class of its own because a functional model saves it as a node of its graph.
    """

    def __init__(self, keys: list[int], name: str | None = None) -> None:
        super().__init__(name=name)
        self.keys = keys

    def call(self, ids: Tensor) -> Tensor:
        keys = keys_of(ids)
        return tf.reduce_all([differ(keys, key) for key in self.keys], 0)

    def compute_output_spec(self, ids: Tensor) -> Tensor:
        return keras.KerasTensor(ids.shape, "bool")

    def get_config(self) -> dict[str, Any]:
        return {"keys": self.keys, "name": self.name}


@keras.saving.register_keras_serializable("embtier")
class Embedding(_Layer):
    """Returns each id's row, as keras.layers.Embedding does. Ids are integers or strings.

    For strings, create the table with key_type="text", which stores them.

    mask_zero: later layers skip the id 0. As in Keras, it still has a row.
    padding_idx: that id reads as zeros, takes no gradient, and is masked.
    max_norm: a row with a larger L2 norm is scaled down to it. The stored row changes
        in a training step that names it.
    learning_rate: by default, the rate of the table's optimizer is scaled by the same factor as a
        schedule or a callback scales the Keras optimizer's. This replaces that with a number, a
        LearningRateSchedule, or "optimizer" for the current rate of the Keras optimizer.
    save_rows: if False, a saved model names a version of the store, and holds no rows.
    """

    def __init__(self, table: AnyTable, mask_zero: bool = False, **options: Any) -> None:
        super().__init__(table, **options)
        self.mask_zero = _values.flag("mask_zero", mask_zero)
        self.supports_masking = mask_zero or self._padding_key is not None

    def call(self, inputs: Tensor) -> Tensor:
        if isinstance(inputs, tf.SparseTensor):
            raise TypeError(
                "sparse ids need an embtier.keras.EmbeddingBag, or tf.RaggedTensor.from_sparse"
            )
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self.call(inputs.flat_values))
        ids = flat_values(inputs)
        rows = self._lookup(keys_of(ids, self.table), ids)
        return self._output(rows, tf.shape(inputs), inputs.shape)

    def compute_mask(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        is_ragged = isinstance(inputs, tf.RaggedTensor) or getattr(inputs, "ragged", False)
        if not self.supports_masking or is_ragged:
            return None
        if self.mask_zero and inputs.dtype == "string":
            raise TypeError('mask_zero is for integer ids; for strings, use padding_idx=""')
        padding = [] if self._padding_key is None else [int(self._padding_key)]
        return Mask([0] * self.mask_zero + padding)(inputs)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape, self.output_dim)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"mask_zero": self.mask_zero}


@keras.saving.register_keras_serializable("embtier")
class EmbeddingBag(_Layer):
    """Pools the rows along the last axis of dense, ragged or sparse ids.

    mode: "sum" is Σ w·row; "mean" divides that by Σw, and "sqrtn" by √Σw². An empty bag yields
        zeros. The weights w are an optional second input with the layout of the ids, and default to
        1.

    The other options are those of `Embedding`. The padding id is left out of its bag.
    """

    def __init__(self, table: AnyTable, mode: Combiner = "mean", **options: Any) -> None:
        _values.choice("mode", mode, _c.COMBINERS)
        super().__init__(table, **options)
        self.mode = mode

    def call(self, inputs: Tensor, weights: Tensor = None) -> Tensor:
        if isinstance(inputs, tf.RaggedTensor) and inputs.shape.rank > 2:
            return inputs.with_values(self.call(inputs.values, _inner(weights, inputs)))
        bags, shape = _bags(inputs)
        count = tf.reduce_prod(shape)
        ids = flat_values(inputs)
        keys = keys_of(ids, self.table)
        if weights is not None:
            with tf.control_dependencies(_check_layout(weights, inputs)):
                weights = tf.cast(tf.identity(flat_values(weights)), tf.float32)
        # The engine wants the keys bag by bag, and a SparseTensor may be in any order.
        if isinstance(inputs, tf.SparseTensor):
            keys, bags, weights = _take(tf.argsort(bags, stable=True), keys, bags, weights)
        if self._padding_key is not None:
            keys, bags, weights = _take(
                tf.where(differ(keys, self._padding_key))[:, 0], keys, bags, weights
            )
        if weights is None and current_cut.get():  # A SavedModel takes a row for each id.
            weights = tf.ones_like(bags, tf.float32)
        if weights is None:
            rows = self._pool(keys, ids, bags, count)
        else:  # The weights' gradient needs each row, so TensorFlow does the pooling.
            factors = self._pooling_factors(weights, bags, count)
            rows = tf.math.unsorted_segment_sum(self._lookup(keys, ids) * factors, bags, count)
        return self._output(rows, shape, inputs.shape[:-1])

    def _pooling_factors(self, weights: Tensor, bags: Tensor, count: Tensor) -> Tensor:
        """Return, as a column, the factor by which each row is multiplied in its bag's sum."""
        if self.mode != "sum":
            terms = weights if self.mode == "mean" else tf.square(weights)
            sums = tf.gather(tf.math.unsorted_segment_sum(terms, bags, count), bags)
            # A division by 0 would make the gradient NaN, even in the branch that is not taken.
            safe = tf.where(sums == 0, 1.0, sums)
            weights = tf.where(
                sums == 0, 0.0, weights / (safe if self.mode == "mean" else tf.sqrt(safe))
            )
        return weights[:, None]

    def _pool(self, keys: Tensor, ids: Tensor, bags: Tensor, count: Tensor) -> Tensor:
        """Pool unweighted bags in the engine. `bags` has each key's bag number, and is sorted."""
        table, trained, mode, reading = self.table, self._trained, self.mode, dict(self._reading)
        offsets = tf.searchsorted(bags, tf.range(count + 1), out_type=tf.int64)
        wrap = _wrapper(ids)

        def read(keys: Array, offsets: Array) -> Array:
            trained.check_rows_are_own()
            out = empty_rows(len(offsets) - 1, table.dim)
            return table.lookup_pooled(wrap(keys), offsets, mode, out=out, **reading)

        def rows() -> Tensor:
            if isinstance(table, RemoteTable):
                lookup = Lookup(trained, reading["padding_key"], ids.dtype == tf.string, mode)
                return look_up(lookup, keys, offsets)
            return tf.ensure_shape(
                run_on_copies(read, [keys, offsets], tf.float32), (None, table.dim)
            )

        def by_key(gradient: Tensor) -> tuple[Tensor, Tensor]:
            values = tf.gather(gradient, bags)
            if mode != "sum":
                values *= self._pooling_factors(tf.ones_like(keys, tf.float32), bags, count)
            attach_bag_gradients(values, gradient, offsets, mode)
            return self._noting_texts(keys, ids), values

        return with_gradient(self.anchor, rows, by_key)

    def compute_output_shape(self, inputs_shape: Any) -> tuple[int | None, ...]:
        return (*inputs_shape[:-1], self.output_dim)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"mode": self.mode}


@portable
@dataclass
class _Prefetch:
    table: AnyTable

    def __call__(self, keys: Array) -> None:
        self.table.prefetch(Ids(keys))


@portable
@dataclass
class _NoteTexts:
    trained: TrainedTable
    padding_key: int | None

    def __call__(self, keys: Array, ids: Array) -> Array:
        trained = self.trained
        if ids.dtype.kind in "OS":
            trained.texts.update(ids.tolist())
        elif not trained.gets_hashes:
            trained.gets_hashes = check_hashes(trained.table, keys, self.padding_key, "write")
        return keys


def _wrapper(ids: Tensor) -> Callable[[Array], Any]:
    """Return what a lookup wraps its keys in: those that come from strings need no check."""
    return Ids if ids.dtype == tf.string else np.asarray


def _check(table: AnyTable, learning_rate: Any) -> None:
    if not isinstance(table, AnyTable):
        raise TypeError(
            f"the layer takes a table, not {table!r}; make one with store.create_table(name, dim)"
        )
    if table._row_dtype != "float32":
        raise TypeError(
            f"table '{table.name}' holds plain {table.dtype} values, but a layer needs weights "
            "that read as float32"
        )
    if isinstance(learning_rate, Real):
        if not 0 <= float(learning_rate) < math.inf:
            raise ValueError(f"learning_rate is {learning_rate}, but must be finite and at least 0")
    elif not isinstance(learning_rate, Schedule) and learning_rate not in (None, FOLLOW_OPTIMIZER):
        raise TypeError(
            f'learning_rate must be a number, a LearningRateSchedule or "{FOLLOW_OPTIMIZER}", '
            f"not {learning_rate!r}"
        )


def _bags(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the number of each id's bag, and the shape of the array of bags."""
    if isinstance(ids, tf.RaggedTensor):
        return tf.cast(ids.value_rowids(), tf.int64), ids.nrows(tf.int64)[None]
    if ids.shape.rank is not None and ids.shape.rank < 2:
        raise ValueError(
            f"the ids have shape {ids.shape}, but need an axis of bags and an axis to pool; for "
            "one id in each example, use embtier.keras.Embedding"
        )
    if isinstance(ids, tf.SparseTensor):
        shape = ids.dense_shape[:-1]
        strides = tf.math.cumprod(shape, exclusive=True, reverse=True)
        return tf.reduce_sum(ids.indices[:, :-1] * strides, 1), shape
    shape = tf.shape(ids, tf.int64)
    bags = tf.range(tf.reduce_prod(shape[:-1]))
    return tf.reshape(tf.tile(bags[:, None], [1, shape[-1]]), [-1]), shape[:-1]


def _layout(tensor: Tensor) -> list[Tensor]:
    if isinstance(tensor, tf.RaggedTensor):
        return [*tensor.nested_row_splits, tf.shape(tensor.flat_values)]
    return [tensor.indices] if isinstance(tensor, tf.SparseTensor) else [tf.shape(tensor)]


def _check_layout(weights: Tensor, ids: Tensor) -> list[Any]:
    """Return the operations that assert that the weights have the layout of the ids."""
    message = "the weights must be laid out as the ids are: both dense, ragged or sparse, and alike"
    kinds = tf.RaggedTensor, tf.SparseTensor
    if any(isinstance(weights, kind) != isinstance(ids, kind) for kind in kinds):
        raise TypeError(message)
    ours, theirs = (
        tf.concat([tf.reshape(tf.cast(part, tf.int64), [-1]) for part in _layout(each)], 0)
        for each in (weights, ids)
    )
    same = tf.reduce_all(tf.raw_ops.Equal(x=ours, y=theirs, incompatible_shape_error=False))
    return [tf.debugging.Assert(same & (tf.size(ours) == tf.size(theirs)), [message])]


def _inner(weights: Tensor, ids: Tensor) -> Tensor:
    """Return the weights for `ids.values`, which has one ragged dimension less than `ids`."""
    if weights is None:
        return None
    with tf.control_dependencies(_check_layout(weights, ids)):
        return tf.identity(weights.values)


def _take(indices: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [None if each is None else tf.gather(each, indices) for each in vectors]
