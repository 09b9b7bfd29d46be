"""`Cut`, through which the layers get their rows while a model is traced for an export.

A SavedModel cannot hash a string as embtier does. So in such a trace, strings stand for their keys.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from .. import UnsupportedError
from .._bundle_writer import Lookup
from ._graph import Tensor

current_cut: ContextVar[Cut | None] = ContextVar("current_cut", default=None)


class Cut:
    """The lookups of one trace, in the order of the calls, each with its ids and rows."""

    def __init__(self, inputs: Mapping[str, Tensor], paddings: Mapping[int, str]) -> None:
        """`inputs` has the rows that are known, and `paddings` each padding string by its key."""
        self._inputs, self._paddings = inputs, paddings
        self._graph = tf.compat.v1.get_default_graph()
        self.lookups: list[Lookup] = []
        self.ids: list[Tensor] = []
        self.rows: list[Tensor] = []

    def look_up(self, table: Any, ids: Tensor, padding_key: Any, max_norm: Any) -> Tensor:
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise UnsupportedError(
                f"the model reads table '{table.name}' inside a tf.function, tf.cond or loop, "
                "where an export cannot cut it; call the layer outside of that"
            )
        lookup = Lookup(table, padding_key, max_norm, number=len(self.lookups))
        shape, given = [tf.size(ids), table.dim], self._inputs.get(lookup.name("rows"))
        rows = tf.zeros(shape) if given is None else tf.reshape(given, shape)
        self.lookups.append(lookup)
        self.ids.append(ids)
        self.rows.append(rows)
        return rows

    def strings_differ(self, strings: Tensor, key: int) -> Tensor:
        if key not in self._paddings:
            raise UnsupportedError(
                f"a layer on strings has the padding_idx {key}, but a SavedModel cannot hash them; "
                "give the layer the padding string itself"
            )
        return strings != self._paddings[key]


def differ(keys: Tensor, key: int) -> Tensor:
    """Return whether each of the keys is not this one."""
    if (cut := current_cut.get()) and keys.dtype == tf.string:
        return cut.strings_differ(keys, key)
    return keys != key
