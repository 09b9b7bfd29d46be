"""The bridge from a TensorFlow graph to the engine.

Calls of the engine are Python callbacks, so nothing is compiled against TensorFlow. TensorFlow
treats a callback as stateful: a graph runs every one, in program order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from .. import RemoteStore, RemoteTable, Store, Table
from .._arrays import Array, address

Tensor: TypeAlias = Any
AnyTable: TypeAlias = Table | RemoteTable
AnyStore: TypeAlias = Store | RemoteStore

_ALIGNMENT = 64


def check_graph() -> None:
    if not tf.inside_function():
        return
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise RuntimeError(
            "XLA cannot compile a call of an embtier table; use jit_compile=False, or compile only "
            "the part of the model that comes after the embedding layers"
        )
    # Without this mark an export would succeed, but the loading process would lack the callbacks.
    tf.compat.v1.get_default_graph().mark_as_unsaveable(
        "A SavedModel cannot hold an embtier table. Save the model as a .keras file; or deploy it "
        "with embtier.keras.export(model, folder), which writes a SavedModel beside its tables."
    )


def run_on_copies(function: Callable[..., Array], inputs: Sequence[Tensor], dtype: Any) -> Tensor:
    """Call a function from the graph, on NumPy copies of its inputs, and return its result."""
    check_graph()
    return tf.numpy_function(function, inputs, dtype, name="embtier")


def run_on_views(function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
    """Call a function from the graph, on views of its inputs that last only for the call."""
    check_graph()

    def on_views(*tensors: Tensor) -> None:
        function(*(np.asarray(memoryview(each)) for each in tensors))

    tf.py_function(on_views, inputs, [], name="embtier")


def empty_rows(count: int, dim: int) -> Array:
    """Return a float32 matrix that is aligned so that TensorFlow can adopt it with no copy."""
    size = 4 * count * dim
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -address(memory) % _ALIGNMENT
    return memory[start : start + size].view(np.float32).reshape(count, dim)
