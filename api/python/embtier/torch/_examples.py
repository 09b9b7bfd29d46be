"""An export's example inputs, as the flat list of tensors that a graph takes.

Strings become their keys, a list for each bag becomes values and offsets, and a KeyedJaggedTensor
becomes its values, lengths and weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import UnsupportedError, _columns, _ids
from .._arrays import Array
from .._bundle_writer import Lookup, Names
from ._inputs import StandIn, has_lists
from ._layer import layers_of
from ._modules import EmbeddingBag, EmbeddingBagCollection

# Builds an argument, given a function that returns an input by its name.
Builder = Callable[[Callable[[str], Any]], Any]


@contextmanager
def watching_lists(model: nn.Module) -> Iterator[dict[int, Any]]:
    """Collect the objects that the layers read as a list for each bag.

    The dict maps each one's id() to the ids whose lengths it has, which are itself unless it holds
    weights.
    """
    lists: dict[int, Any] = {}

    def note(ids: Any, offsets: Any = None, weights: Any = None) -> None:
        if offsets is None and getattr(ids, "ndim", 1) == 1 and has_lists(ids):
            lists[id(ids)] = ids
            if weights is not None and getattr(weights, "ndim", 1) == 1 and has_lists(weights):
                lists[id(weights)] = ids

    def on_call(layer: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        if isinstance(layer, EmbeddingBag):
            given = dict(zip(("input", "offsets", "per_sample_weights"), arguments, strict=False))
            given |= options
            note(given.get("input"), given.get("offsets"), given.get("per_sample_weights"))
        elif isinstance(features := next(iter([*arguments, *options.values()]), None), Mapping):
            for entry in features.values():
                note(*entry[:3]) if isinstance(entry, tuple) and entry else note(entry)

    with ExitStack() as hooks:
        for layer in layers_of(model):
            if isinstance(layer, EmbeddingBag | EmbeddingBagCollection):
                hooks.enter_context(layer.register_forward_pre_hook(on_call, with_kwargs=True))
        yield lists


class Examples:
    def __init__(self, arguments: Mapping[str, Any], lists: dict[int, Any], names: Names) -> None:
        self._lists, self._new_name = lists, names.new
        self._offset_names: dict[int, str] = {}
        # For each of the graph's inputs, its entry in the description and its tensor.
        self.facts: dict[str, dict[str, Any]] = {}
        self.tensors: dict[str, Tensor] = {}
        # The inputs as the bundle takes them. One that has lists has a list as each item.
        self.arrays: dict[str, Array] = {}
        self._python_values: set[str] = set()
        self._devices: dict[str, torch.device] = {}
        # The arguments with a name in place of each input.
        self.names, self._build = self._add_all(list(arguments), list(arguments.values()))

    def _add_all(self, wanted: Sequence[str], values: Sequence[Any]) -> tuple[list[Any], Builder]:
        added = [self._add(name, value) for name, value in zip(wanted, values, strict=True)]
        return [names for names, _ in added], lambda get: [build(get) for _, build in added]

    def _add(self, wanted: str, value: Any) -> tuple[Any, Builder]:
        if value is None:
            return None, lambda _: None
        if isinstance(value, Mapping):
            names, build = self._add_all(list(map(str, value)), list(value.values()))
            by_key = dict(zip(map(str, value), names, strict=True))
            return by_key, lambda get: dict(zip(value, build(get), strict=True))
        if hasattr(value, "weights_or_none") and hasattr(value, "keys"):
            parts = [value.values(), value.lengths(), value.weights_or_none()]
            wanted_parts = [f"{wanted}_{part}" for part in ("values", "lengths", "weights")]
            names, build = self._add_all(wanted_parts, parts)
            return names, lambda get: _keyed_jagged_tensor(value, *build(get))
        if isinstance(value, list | tuple) and id(value) not in self._lists and self._nests(value):
            names, build = self._add_all([f"{wanted}_{i}" for i in range(len(value))], value)
            kind = getattr(value, "_make", type(value))  # A named tuple has _make.
            return names, lambda get: kind(build(get))
        name = self._new_name(wanted)
        self._add_input(name, value)
        return name, lambda get: get(name)

    def _nests(self, items: Sequence[Any]) -> bool:
        """Return whether a list or tuple holds inputs, and is not itself an array of values."""
        return any(
            id(each) in self._lists
            or isinstance(each, Tensor | np.ndarray | Mapping)
            or (isinstance(each, list | tuple) and self._nests(each))
            for each in items
        )

    def _add_input(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            self._devices[name], value = value.device, value.detach().cpu().numpy()
        if not hasattr(value, "dtype"):
            self._python_values.add(name)
        facts: dict[str, Any] = {}
        if (ids := self._lists.get(id(value))) is not None:
            rows = value.to_pylist() if hasattr(value, "to_pylist") else value
            self.arrays[name] = np.fromiter(rows, object)
            value, offsets, _ = _columns.bags(name, value, None)
            if not len(value):
                raise ValueError(f"the lists of {name} are empty; give the example some ids")
            if id(ids) not in self._offset_names:
                self._offset_names[id(ids)] = self._new_name(f"{name}_offsets")
                self._add_tensor(self._offset_names[id(ids)], offsets, {})
            facts["offsets"] = self._offset_names[id(ids)]
        if (found := _ids.texts_of(name, value)) is not None:
            self.arrays.setdefault(name, found[0].strings().reshape(found[1]))
            value, facts["is_text"] = found[0].keys().reshape(found[1]), True
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise UnsupportedError(
                f"the example's {name} is a {type(value).__name__}, but a bundle takes arrays; "
                "export a module around the model that takes tensors or strings"
            )
        if array.dtype == np.float64 and (name in self._python_values or "offsets" in facts):
            array = array.astype(np.float32)
        self.arrays.setdefault(name, array)
        self._add_tensor(name, array, facts)

    def _add_tensor(self, name: str, array: Array, facts: dict[str, Any]) -> None:
        self.facts[name] = {"dtype": array.dtype.name, **facts}
        self.tensors[name] = torch.tensor(
            np.array(array, order="C"), device=self._devices.get(name)
        )

    def like(self, arrays: Mapping[str, Array]) -> Any:
        """Return the model's arguments with other values, in the types that the example has."""

        def get(name: str) -> Any:
            if name in self._devices:
                return torch.tensor(arrays[name], device=self._devices[name])
            return arrays[name].tolist() if name in self._python_values else arrays[name]

        return self._build(get)

    def for_tracing(self, tensors: Sequence[Tensor]) -> Any:
        """Return the model's arguments, given a tensor for each of the graph's inputs."""
        by_name = dict(zip(self.facts, tensors, strict=True))

        def get(name: str) -> Any:
            facts = self.facts[name]
            if "offsets" in facts or "is_text" in facts:
                return StandIn(name, by_name[name], by_name.get(facts.get("offsets", "")))
            return by_name[name]

        return self._build(get)

    def describe(self, axes: Mapping[str, Any], lookups: Sequence[Lookup]) -> dict[str, Any]:
        """Return the description's inputs. One that takes strings says how they become keys."""
        for name, facts in self.facts.items():
            facts["shape"] = axes[name]
            kinds = {each.table.key_type for each in lookups if name in each.sources}
            if "is_text" in facts and len(kinds) > 1:
                raise UnsupportedError(
                    f"the strings of {name} go to a text table and to an int64 table, which read "
                    "digits differently; give the model a separate input for each"
                )
            if "is_text" in facts or (kinds == {"text"} and facts["dtype"] == "int64"):
                facts["key_type"] = min(kinds, default="text")
        return self.facts


def _keyed_jagged_tensor(like: Any, values: Tensor, lengths: Tensor, weights: Tensor | None) -> Any:
    # TorchRec would compute the offsets with an operator that ONNX lacks.
    offsets = torch.cat([lengths.new_zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    return type(like)(like.keys(), values, weights, lengths, offsets)
