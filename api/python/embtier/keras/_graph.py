"""The bridge from a TensorFlow graph to the engine, and the conversion of ids to keys.

Calls of the engine are Python callbacks, so nothing is compiled against TensorFlow. TensorFlow
treats a callback as stateful: a graph runs every one, in program order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from .. import hash_strings
from .._arrays import Array, address

Tensor: TypeAlias = Any

_ALIGNMENT = 64


def _check_graph() -> None:
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    if replicas > 1:
        raise RuntimeError(
            f"embtier's layers run on one replica, but this tf.distribute strategy has {replicas}"
        )
    if not tf.inside_function():
        return
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise RuntimeError(
            "XLA cannot compile a call of an embtier table; use jit_compile=False, or compile only "
            "the part of the model that comes after the embedding layers"
        )
    # Without this mark an export would succeed, but the loading process would lack the callbacks.
    tf.compat.v1.get_default_graph().mark_as_unsaveable(
        "A SavedModel cannot hold an embtier table. Save the model as a .keras file; or export the "
        "layers after the embeddings, and give them rows from 'embtier serve'."
    )


def run_on_copies(function: Callable[..., Array], inputs: Sequence[Tensor], dtype: Any) -> Tensor:
    """Call a function from the graph, on NumPy copies of its inputs, and return its result."""
    _check_graph()
    return tf.numpy_function(function, inputs, dtype, name="embtier")


def run_on_views(function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
    """Call a function from the graph, on views of its inputs that last only for the call."""
    _check_graph()

    def on_views(*tensors: Tensor) -> None:
        function(*(np.asarray(memoryview(each)) for each in tensors))

    tf.py_function(on_views, inputs, [], name="embtier")


def empty_rows(count: int, dim: int) -> Array:
    """Return a float32 matrix that is aligned so that TensorFlow can adopt it with no copy."""
    size = 4 * count * dim
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -address(memory) % _ALIGNMENT
    return memory[start : start + size].view(np.float32).reshape(count, dim)


def keys_of(ids: Tensor) -> Tensor:
    """Return the int64 key of each id of a dense tensor."""
    if ids.dtype == tf.string:
        return tf.ensure_shape(run_on_copies(hash_strings, [ids], tf.int64), ids.shape)
    if ids.dtype == tf.uint64:
        return tf.bitcast(ids, tf.int64)
    if ids.dtype.is_integer:
        return tf.cast(ids, tf.int64)
    if not ids.dtype.is_floating:
        raise TypeError(f"ids must be integers or strings, not {ids.dtype.name}")
    # keras.Input casts to float32 unless told otherwise, which merges large ids.
    limit = 2.0 ** {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}[ids.dtype.name]
    message = (
        f"the ids arrived as {ids.dtype.name}, so they must be whole numbers below {limit:,.0f} in "
        'size; pass them as integers, through keras.Input(..., dtype="int64")'
    )
    exact = tf.reduce_all((tf.abs(ids) < limit) & (ids == tf.floor(ids)))
    with tf.control_dependencies([tf.debugging.Assert(exact, [message])]):
        return tf.cast(ids, tf.int64)
