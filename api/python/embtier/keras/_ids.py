"""The conversion of ids to keys, and the checks that Keras has not changed an id on its way.

Keras casts a model's inputs to the dtypes of its `Input`s without a word, and `fit` first rounds
float64 to float32. A layer cannot see either, so this module checks the casts where they are made.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.models.functional import Functional

from .. import Table, _ids, hash_strings
from .._arrays import Array
from ._anchor import anchors_of
from ._cut import current_cut
from ._graph import AnyTable, Tensor, run_on_copies
from ._patch import around
from ._portable import portable, run_anywhere

_PRECISION_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_REMEDY = 'pass them as integers, through keras.Input(..., dtype="int64")'


def keys_of(ids: Tensor, table: AnyTable | None = None) -> Tensor:
    """Return the int64 key of each id of a dense tensor. With a table, check that they suit it."""
    if ids.dtype == tf.string and current_cut.get():
        return ids
    if ids.dtype == tf.string:
        if isinstance(table, Table):
            keys = run_on_copies(_Hashing(table), [ids], tf.int64)
        else:  # With no state, it can run before the lookups of earlier layers.
            keys = run_anywhere(_Hashing(table), [ids], tf.int64, stateful=False)
        return tf.ensure_shape(keys, ids.shape)
    if ids.dtype == tf.uint64:
        return tf.bitcast(ids, tf.int64)
    if ids.dtype.is_integer:
        return tf.cast(ids, tf.int64)
    if not ids.dtype.is_floating:
        raise TypeError(f"ids must be integers or strings, not {ids.dtype.name}")
    with tf.control_dependencies([_assert_not_rounded(ids, must_be_whole=True)]):
        return tf.cast(ids, tf.int64)


@portable
@dataclass
class _Hashing:
    table: AnyTable | None

    def __call__(self, strings: Array) -> Array:
        if self.table is None:
            return np.asarray(hash_strings(strings))
        return _ids.keras_keys(self.table, strings)


def flat_values(tensor: Tensor) -> Tensor:
    """Return the values of a dense, ragged or sparse tensor, as a vector."""
    if isinstance(tensor, tf.SparseTensor):
        return tensor.values
    return tf.reshape(tensor.flat_values if isinstance(tensor, tf.RaggedTensor) else tensor, [-1])


def _assert_not_rounded(ids: Tensor, must_be_whole: bool) -> Any:
    limit = 2.0 ** _PRECISION_BITS[ids.dtype.name]
    exact = tf.abs(ids) < limit
    if must_be_whole:
        exact &= ids == tf.floor(ids)
    message = (
        f"the ids arrived as {ids.dtype.name}, so they must be whole numbers below {limit:,.0f} in "
        f"size; {_REMEDY}"
    )
    return tf.debugging.Assert(tf.reduce_all(exact), [message])


@around(keras.Sequential, "__call__")
def _call_sequential(call: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """Leave the cast of a Sequential's inputs to its functional model, where it is checked."""
    if model.autocast and anchors_of(model):
        model.autocast = False
    return call(model, *arguments, **options)


@around(keras.Model, "fit")
@around(keras.Model, "evaluate")
@around(keras.Model, "predict")
def _with_string_tensors(
    call: Callable[..., Any], model: Any, *arguments: Any, **options: Any
) -> Any:
    """Turn NumPy arrays of strings, which Keras refuses as an "invalid dtype", into tensors."""

    def converted(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(converted, value))
        if type(value) is dict:
            return {key: converted(each) for key, each in value.items()}
        is_text = isinstance(value, np.ndarray) and isinstance(next(value.flat, None), str | bytes)
        return tf.constant(value) if is_text else value

    if anchors_of(model):
        arguments = (*map(converted, arguments[:1]), *arguments[1:])
        options |= {
            key: converted(options[key]) for key in options.keys() & {"x", "validation_data"}
        }
    return call(model, *arguments, **options)


@around(Functional, "_convert_inputs_to_tensors")
def _convert_inputs(convert: Callable[..., Any], model: Any, inputs: list[Any]) -> Any:
    checks = []
    for given, declared in zip(inputs, model._inputs, strict=False):
        if given is None or getattr(given, "dtype", None) == declared.dtype:
            continue
        if not isinstance(given, keras.KerasTensor) and _leads_to_table(model, declared):
            checks += _check_cast(flat_values(given), tf.as_dtype(declared.dtype))
    converted = convert(model, inputs)
    if not checks:
        return converted
    with tf.control_dependencies(checks):
        return [each if each is None else tf.identity(each) for each in converted]


def _leads_to_table(model: Any, source: Any) -> bool:
    """Return whether an input of a functional model flows into a layer that has a table."""
    reached = {id(source)}
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in model._nodes_by_depth[depth]:
            if reached.isdisjoint(map(id, node.input_tensors)):
                continue
            if isinstance(node.operation, keras.Layer) and anchors_of(node.operation):
                return True
            reached.update(map(id, node.outputs))
    return False


def _check_cast(ids: Tensor, dtype: Any) -> list[Any]:
    """Return the assertions that a cast changes no id, and hides no earlier rounding."""
    if ids.dtype == tf.string and dtype != tf.string:
        raise TypeError(
            f"the ids are strings, but the model takes {dtype.name}; begin it with "
            'keras.Input(..., dtype="string")'
        )
    checks = []
    # After any other cast the ids are floats of no greater precision, which `keys_of` checks.
    if ids.dtype.is_floating and (dtype.is_integer or dtype.size > ids.dtype.size):
        checks.append(_assert_not_rounded(ids, must_be_whole=dtype.is_integer))
    if dtype.is_integer and dtype.size < 8 and ids.dtype not in (dtype, tf.bool):
        wide = tf.cast(ids, tf.float64)
        fits = tf.reduce_all((wide >= dtype.min) & (wide <= dtype.max))
        checks.append(tf.debugging.Assert(fits, [f"an id does not fit {dtype.name}; {_REMEDY}"]))
    return checks
