"""Callbacks that also run in the workers of a ParameterServerStrategy.

An ordinary callback is a closure, which exists only in the process that traced the graph. A
portable one is a dataclass, and the graph holds its fields as JSON. Every process that imports this
module has the one entry point that reads that JSON, and connects to the servers that it names.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import script_ops

from .. import RemoteStore, RemoteTable, connect
from .._arrays import Array
from ._anchor import TrainedTable
from ._graph import Tensor, check_graph
from ._rates import BaseRate

Kind = TypeVar("Kind", bound=type)

# A worker that lacks the entry point reports its name, so the name is the remedy.
_ENTRY_POINT = "embtier (run 'import embtier.keras' in each worker before it starts its server)"
_THIS_PROCESS = secrets.token_hex(8)

_kinds: dict[str, type] = {}
# Some objects have state. So the JSON names them, and this process uses the originals.
_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_originals: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def portable(kind: Kind) -> Kind:
    """Allow a dataclass to be a portable callback, or one of its fields."""
    _kinds[kind.__name__] = kind
    return kind


def run_anywhere(
    callback: Callable[..., Any], inputs: Sequence[Tensor], dtype: Any = None, stateful: bool = True
) -> Tensor:
    """Call a portable callback from the graph, on NumPy arrays. With a dtype, return its result."""
    check_graph()
    dtypes = [] if dtype is None else [dtype]
    if tf.executing_eagerly():
        result = callback(*(np.asarray(each.numpy()) for each in inputs))
        return None if dtype is None else tf.convert_to_tensor(result, dtype)
    operation = tf.raw_ops.PyFunc if stateful else tf.raw_ops.PyFuncStateless
    name = "embtier" + type(callback).__name__
    inputs = [describe(callback), *inputs]
    results = operation(input=inputs, token=_ENTRY_POINT, Tout=dtypes, name=name)
    return None if dtype is None else results[0]


def describe(callback: object) -> Tensor:
    return tf.constant(json.dumps(callback, default=_encode))


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, RemoteTable):
        return {"kind": "table", "fields": [value.store, value.name]}
    if isinstance(value, RemoteStore):
        return {"kind": "store", "fields": [value._arguments]} | _identity(value)
    if isinstance(value, TrainedTable):
        # The graph computes the rate. A step asks only whether the layer was given one.
        rate = None if value.learning_rate is None else "given"
        table = value.table if isinstance(value.table, RemoteTable) else None
        return {"kind": "layer", "fields": [table, rate, value.max_norm]} | _identity(value)
    if isinstance(value, BaseRate):
        return {"kind": "rate", "fields": [value.value]} | _identity(value)
    fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return {"kind": type(value).__name__, "fields": fields}


def _identity(value: object) -> dict[str, str]:
    name = _names.setdefault(value, secrets.token_hex(8))
    _originals[name] = value
    return {"name": name, "process": _THIS_PROCESS}


@functools.lru_cache(maxsize=1)
def _copies_for(process: str) -> dict[str, Any]:
    """Return this worker's copies of a coordinator's objects. A new coordinator ends the old."""
    return {}


def _decode(entry: dict[str, Any]) -> Any:
    kind, fields = entry.get("kind"), entry.get("fields", ())
    if kind is None:
        return entry
    if kind == "table":
        return fields[0]._table(fields[1])
    if "name" not in entry:
        return _kinds[kind](*fields)
    if (original := _originals.get(entry["name"])) is not None:
        return original
    with _lock:
        copies = _copies_for(entry["process"])
        if entry["name"] not in copies:
            create: Any = {"store": _connect, "layer": TrainedTable, "rate": BaseRate}[kind]
            copies[entry["name"]] = create(*fields)
        return copies[entry["name"]]


def _connect(arguments: dict[str, Any]) -> RemoteStore:
    try:
        store = connect(**arguments)
    except PermissionError as error:
        raise PermissionError(
            f"{error}; a graph holds no password, so set EMBTIER_PASSWORD on each worker"
        ) from None
    # TensorFlow does not wait for the steps that it cancels after a failure. One that waited for
    # the server's restart would then train on top of the checkpoint that the job has just restored.
    store._servers.waits = False
    return store


def _run(description: Array, *arrays: Array) -> Any:
    result = json.loads(np.asarray(description).item(), object_hook=_decode)(*arrays)
    return [] if result is None else result


# TensorFlow has no public way to choose the name of a callback.
script_ops._py_funcs._funcs[_ENTRY_POINT] = _run
