"""A model's inputs, as the flat dict of dense tensors that a serving signature takes.

Ragged and sparse inputs are a list for each example, and become values and offsets.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .. import UnsupportedError
from .._bundle_writer import Names
from ._anchor import live_tables
from ._cut import current_cut
from ._graph import Tensor
from ._layers import EmbeddingBag
from ._patch import around


@dataclass(frozen=True)
class _Input:
    shape: tuple[int | None, ...]
    dtype: str
    is_ragged: bool
    is_sparse: bool
    name: str | None = None


# The arguments of each subclassed model's last call. Keras remembers their shapes, but not types.
_last_calls: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


@around(keras.Model, "_maybe_build")
def _note_call(build: Callable[..., Any], model: Any, call: Any) -> Any:
    if live_tables and not hasattr(model, "_inputs_struct") and not current_cut.get():
        with suppress(AttributeError, TypeError, ValueError):  # The call is not on tensors.
            _last_calls[model] = keras.tree.map_structure(_of_tensor, call.tensor_arguments_dict)
    return build(model, call)


def _of_tensor(tensor: Tensor) -> _Input | None:
    if tensor is None:
        return None
    kinds = isinstance(tensor, tf.RaggedTensor), isinstance(tensor, tf.SparseTensor)
    return _Input(tuple(tensor.shape.as_list()), tensor.dtype.name, *kinds)


def _of_declared(tensor: Any) -> _Input:
    source = tensor._keras_history.operation
    users = [node.operation for node in source._outbound_nodes]
    if tensor.sparse and not all(isinstance(each, EmbeddingBag | keras.Model) for each in users):
        raise UnsupportedError(
            f"the sparse input {source.name} goes to a layer that is not an EmbeddingBag, but a "
            "bundle takes it as lists, without its columns; make that input dense or ragged"
        )
    is_ragged = getattr(tensor, "ragged", False)
    return _Input(tensor.shape, tensor.dtype, is_ragged, tensor.sparse, source.name)


class Signature:
    def __init__(self, model: Any, names: Names) -> None:
        declared = getattr(getattr(model, "_functional", None) or model, "_inputs_struct", None)
        self.is_declared = declared is not None
        if declared is not None:
            self._nests = {"inputs": keras.tree.map_structure(_of_declared, declared)}
        elif _last_calls.get(model):
            self._nests = _last_calls[model]
        else:
            raise ValueError(
                f"the inputs of model '{model.name}' are not known, since it has no keras.Input "
                "and has not been called; pass example_inputs"
            )
        self._new_name = names.new
        self._sparse: set[str] = set()
        # The description's entries, and the shapes of the call that they come from.
        self.inputs: dict[str, dict[str, Any]] = {}
        self.shapes: dict[str, tuple[int | None, ...]] = {}
        self._names = {key: self._add(key, nest) for key, nest in self._nests.items()}
        self.arguments = list(self._names.values())

    def _add(self, wanted: str, nest: Any) -> Any:
        """Return the nest with a name in place of each input."""
        if isinstance(nest, Mapping):
            return {key: self._add(str(key), each) for key, each in nest.items()}
        if isinstance(nest, list | tuple):
            items = [self._add(f"{wanted}_{i}", each) for i, each in enumerate(nest)]
            return tuple(items) if isinstance(nest, tuple) else items
        if nest is None:
            return None
        name, shape = (
            self._new_name(nest.name or wanted),
            [None, *nest.shape[1:]][: len(nest.shape)],
        )
        self.shapes[name], facts = tuple(shape), {"dtype": nest.dtype, "shape": shape}
        if nest.is_ragged or nest.is_sparse:
            if len(shape) < 2 or None in shape[2:] or (nest.is_sparse and len(shape) > 2):
                raise UnsupportedError(
                    f"the input {name} has the shape {nest.shape}, but a bundle takes one list for "
                    "each example; pad the inner lists, and give the layer a padding_idx"
                )
            facts |= {"shape": [None, *shape[2:]], "offsets": self._new_name(f"{name}_offsets")}
            self.inputs[facts["offsets"]] = {"dtype": "int64", "shape": [None]}
            self._sparse |= {name} if nest.is_sparse else set()
        self.inputs[name] = facts
        return name

    def with_any_bag_length(self) -> dict[str, dict[str, Any]]:
        """Return `inputs`, with any size allowed on each axis that may be a bag's."""
        return {
            name: facts
            if tf.as_dtype(facts["dtype"]).is_floating and len(facts["shape"]) > 2
            else facts | {"shape": [None] * len(facts["shape"])}
            for name, facts in self.inputs.items()
        }

    def call(self, model: Any, tensors: Mapping[str, Tensor]) -> Any:
        """Call the model for inference, given the signature's inputs by name."""

        def build(name: str | None) -> Tensor:
            if name is None:
                return None
            values = tf.convert_to_tensor(tensors[name])
            if "offsets" not in self.inputs[name]:
                return values
            lists = tf.RaggedTensor.from_row_splits(values, tensors[self.inputs[name]["offsets"]])
            return lists.to_sparse() if name in self._sparse else lists

        (_, first), *others = (
            (k, keras.tree.map_structure(build, v)) for k, v in self._names.items()
        )
        options = {"training": False} if model._call_has_training_arg else {}
        return model(first, **dict(others), **options)


def as_tensors(example: Any) -> Any:
    """Return an example in the form that calling a model needs."""
    return keras.tree.map_structure(
        lambda each: tf.constant(each) if isinstance(each, np.ndarray) else each, example
    )


def as_array(value: Any) -> Any:
    """Return an example's input in the form that a bundle takes."""
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.reorder(value)
        value = tf.RaggedTensor.from_value_rowids(value.values, value.indices[:, 0], value.shape[0])
    if isinstance(value, tf.RaggedTensor):
        return np.fromiter(value.to_list(), object)
    return np.asarray(value)
