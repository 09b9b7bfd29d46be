"""The reading of a bundle's arguments as its graphs' inputs, with checks of their types and shapes.

A graph's runtime would round, wrap or broadcast some wrong inputs without a word.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import _bundle_shapes, _columns, _ids
from ._arrays import Array


def leaves(nest: Any) -> list[Any]:
    """Return the items of nested lists, tuples and dicts in order, without those that are None."""
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [leaf for each in nest for leaf in leaves(each)]
    return [] if nest is None else [nest]


def read(
    description: dict[str, Any], arrays: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Array]:
    """Return the graphs' inputs by name."""
    inputs = description["inputs"]
    given = by_name(description["arguments"], arrays, named)
    if unknown := [name for name in given if name not in inputs]:
        raise TypeError(f"the model has no input {unknown[0]!r}; it takes {list(inputs)}")
    if lost := [name for name in leaves(description["arguments"]) if name not in given]:
        raise TypeError(f"the inputs {lost} are missing; the model takes {list(inputs)}")
    lists = {name: facts["offsets"] for name, facts in inputs.items() if "offsets" in facts}
    for name, offsets_name in [(name, at) for name, at in lists.items() if at not in given]:
        given[name], offsets, _ = _columns.bags(name, given[name], None)
        if not np.array_equal(given.setdefault(offsets_name, offsets), offsets):
            raise ValueError(f"the lists of {name} must have the lengths of the ids' lists")
    feeds = {name: _typed(name, given[name], facts) for name, facts in inputs.items()}
    axes = {name: facts["shape"] for name, facts in inputs.items()}
    if description["runtime"] == "saved_model":  # Keras takes a vector for an Input of shape (1,).
        feeds |= {n: a[:, None] for n, a in feeds.items() if a.ndim == 1 and axes[n][1:] == [1]}
    shapes = {name: each.shape for name, each in feeds.items()}
    _bundle_shapes.check(axes, description["conditions"], shapes)
    for name, offsets_name in lists.items():
        ends, count = feeds[offsets_name], len(feeds[name])
        if not len(ends) or ends[0] != 0 or ends[-1] != count or (np.diff(ends) < 0).any():
            raise ValueError(
                f"{offsets_name} must start at 0, never fall, and end at the length of {name}, "
                f"{count}; but they are {np.array2string(ends, threshold=12)}"
            )
    return feeds


def by_name(arguments: list[Any], arrays: Sequence[Any], named: Mapping[str, Any]) -> Any:
    """Return a call's values by the names of their inputs, which `arguments` has in its nests."""
    names = leaves(arguments)
    given: dict[str, Any] = {}
    has_dict = any(isinstance(each, Mapping) for each in arrays)
    if _match(arguments, arrays, given) and all(hasattr(each, "shape") for each in given.values()):
        pass  # Even a list of one array is then a nest, and not a batch of one row.
    elif not has_dict and (named or len(arrays) == len(names)) and len(arrays) <= len(names):
        given = dict(zip(names, arrays, strict=False))
    elif has_dict and len(arrays) == 1 and set(names) <= set(arrays[0]):
        given = {name: arrays[0][name] for name in names}
    elif not _match(arguments, arrays, given):
        raise TypeError(
            f"the model takes the {len(names)} inputs {names}, one after another, by name, or "
            f"arranged as {arguments}; but this call's {len(arrays)} arguments are none of those"
        )
    if twice := given.keys() & named.keys():
        raise TypeError(f"the input {min(twice)!r} was given twice")
    return given | dict(named)


def _match(names: Any, value: Any, given: dict[str, Any]) -> bool:
    """Fill `given`, and return whether the value is arranged as the names are."""
    if isinstance(names, dict):
        by_text = {str(key): value[key] for key in value} if isinstance(value, Mapping) else {}
        return all(_match(each, by_text.get(key), given) for key, each in names.items())
    if isinstance(names, list | tuple):
        if not isinstance(value, list | tuple) or len(value) > len(names):
            return False
        padded = [*value, *[None] * (len(names) - len(value))]
        return all(_match(name, each, given) for name, each in zip(names, padded, strict=True))
    if names is not None:
        given[names] = value
    return (names is None) == (value is None)


def _typed(name: str, value: Any, facts: dict[str, Any]) -> Array:
    if (
        isinstance(value, list | tuple)
        and value
        and isinstance(value[0], list | tuple | np.ndarray)
    ):
        lengths = {len(each) for each in value if isinstance(each, list | tuple) or np.ndim(each)}
        if len(lengths) > 1:
            raise ValueError(
                f"{name} has lists of {min(lengths)} to {max(lengths)} items, but the model takes "
                "an array; pad them as in training, or export a model that takes ragged lists"
            )
    found = _ids.texts_of(name, value)
    if found is not None and "key_type" in facts:
        return found[0].keys(facts["key_type"]).reshape(found[1])
    if found is not None and facts["dtype"] == "string":
        strings = np.empty(len(found[0]), object)
        strings[:] = [each.encode(errors="surrogateescape") for each in found[0].strings()]
        return strings.reshape(found[1])
    array = np.asarray(value)
    dtype = np.dtype(object if facts["dtype"] == "string" else facts["dtype"])
    allowed = {"f": "biuf", "i": "biu", "u": "biu", "b": "b"}.get(dtype.kind, "")
    if array.size and array.dtype.kind not in allowed:
        has = "strings" if found else array.dtype.name
        raise TypeError(f"{name} holds {has}, but the model takes {facts['dtype']}; convert it")
    typed = array.astype(dtype, order="C", copy=False)
    # An id of 64 bits keeps its bits, signed or not.
    if dtype.kind in "iu" and dtype.itemsize < 8 and len(lost := array[typed != array]):
        raise ValueError(
            f"{name} holds {lost[0]}, which does not fit the model's {dtype.name}; export a model "
            "that takes int64"
        )
    return typed
