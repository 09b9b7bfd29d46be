"""The calls on features, for tables on servers. Each takes one round trip to each server.

Only distinct keys travel. This process pools their rows and sums their gradients, with the engine's
own kernels, so the results have the bits of a local table's. It also finds a gradient that is not
finite before any server has changed.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _c, _errors
from ._arrays import Array, address
from ._batch import DEFAULT_OPTIONS
from ._servers import Servers
from ._texts import Texts

if TYPE_CHECKING:
    from ._remote_table import RemoteTable

# The fields of embtier_call_options that travel as "name value". The server has the same names.
_STEP_OPTIONS = ("lr", "gradient_scale", "clip_value", "clip_norm", "max_norm")


def shards_of(keys: Array, count: int) -> Array:
    shards = np.empty(keys.size, np.uint32)
    _errors.check(_c.shard_keys(address(keys), keys.size, count, address(shards)))
    return shards


def text_words(texts: Texts | None, count: int) -> list[list[Any]]:
    """Return, for each of that many servers, the options that carry its share of the texts."""
    if texts is None:
        return [[]] * count
    shards = shards_of(texts.keys(), count)
    shares = (texts.take(np.flatnonzero(shards == shard)) for shard in range(count))
    return [["TEXTS", each.data, "TEXT_OFFSETS", each.offsets] for each in shares]


def _options_of(feature: _c.Feature) -> Any:
    return _c.CallOptions.from_address(feature.options) if feature.options else DEFAULT_OPTIONS


def _texts_of(options: _c.CallOptions) -> Texts | None:
    if not options.text_count:
        return None
    offsets = np.frombuffer(
        ctypes.string_at(options.text_offsets, 8 * options.text_count + 8), "i8"
    )
    # ctypes would read the field as a C string, which ends at a NUL.
    start = ctypes.c_void_p.from_buffer(options, _c.CallOptions.texts.offset).value or 0
    return Texts(np.frombuffer(ctypes.string_at(start, int(offsets[-1])), np.uint8), offsets)


class Route:
    """Some features of one table, and their distinct keys in the order of their servers."""

    def __init__(self, table: RemoteTable, features: Sequence[_c.Feature], servers: int) -> None:
        self.table = table
        self.options = [_options_of(each) for each in features]
        self._features = (_c.Feature * len(features))(*features)
        total = sum(each.key_count for each in features)
        keys, self._places = np.empty(total, np.int64), np.empty(total, np.uint32)
        starts = (ctypes.c_uint64 * (servers + 1))()
        self._call(_c.route_keys, servers, address(keys), starts, address(self._places))
        self.keys = keys[: starts[servers]]
        self.shares = [slice(*edges) for edges in pairwise(starts)]

    def _call(self, function: Any, *arguments: object) -> None:
        if status := function(self._features, len(self._features), *arguments):
            try:
                _errors.check(status)
            except _errors.Error as error:
                raise type(error)(f"table {self.table.name!r}: {error}") from None

    def compute(self, function: Any, *arguments: object) -> None:
        table = self.table
        self._call(function, table.dim, table._row_type, address(self._places), *arguments)

    def sums(self) -> Array:
        sums = np.empty((len(self.keys), self.table.dim), np.float32)
        self.compute(_c.route_gradients, len(sums), address(sums))
        return sums

    def step_words(self) -> list[Any]:
        words: list[Any] = []
        for name in _STEP_OPTIONS:
            value, *others = {getattr(each, name) for each in self.options}
            if others and not math.isnan(value):
                raise _errors.InvalidError(
                    f"two features of table {self.table.name!r} have {name} {value} and "
                    f"{others[0]}, but a table takes one step; give them the same"
                )
            if value != getattr(DEFAULT_OPTIONS, name):
                words += name, value
        return words


def _ask(servers: Servers, name: str, routes: Sequence[Route], options: Sequence[Any]) -> Any:
    """Run a command on each route's keys. Return each route's replies, in the servers' order."""
    asked = [
        [i for i, route in enumerate(routes) if route.shares[s].stop > route.shares[s].start]
        for s in range(len(servers))
    ]
    requests: list[Any] = [
        [
            [name, *routes[i].table._words(routes[i].keys[routes[i].shares[s]], *options[i])]
            for i in own
        ]
        for s, own in enumerate(asked)
    ]
    replies: list[list[Any]] = [[] for _ in routes]
    for own, answers in zip(asked, servers.read(requests), strict=True):
        for i, answer in zip(own, answers, strict=True):
            replies[i].append(answer)
    return replies


def _look_up(servers: Servers, routes: Sequence[Route], of_weights: bool) -> None:
    options = [
        ["MISSING", _c.MISSING[route.options[0].missing]]
        + ["FOUND"] * (not of_weights and any(each.found for each in route.options))
        for route in routes
    ]
    replies = _ask(servers, "EMB.LOOKUP", routes, options)
    for route, words, parts in zip(routes, options, replies, strict=True):
        found = None
        if "FOUND" in words:
            parts, found = [rows for rows, _ in parts], b"".join(flags for _, flags in parts)
        rows = b"".join(parts)
        route.table._check_rows(rows, len(route.keys))
        if of_weights:
            route.compute(_c.route_weight_gradients, rows)
        else:
            route.compute(_c.route_rows, rows, found)


def _apply(servers: Servers, routes: Sequence[Route]) -> None:
    """Every server takes the step, even with no key, since Adam's updates depend on its number."""
    commands: list[list[Any]] = [["EMB.APPLY_MANY"] for _ in servers.all]
    for route in routes:
        options, sums = route.step_words(), route.sums()
        is_text = route.table.key_type == "text"
        texts = Texts.join([_texts_of(each) for each in route.options]) if is_text else None
        shares = zip(commands, route.shares, text_words(texts, len(servers)), strict=True)
        for command, share, own_texts in shares:
            words = route.table._words(route.keys[share], sums[share], *options, *own_texts)
            command += len(words), *words
    if routes:
        servers.write(commands)


def _gradient_norm(routes: Sequence[Route]) -> float:
    try:
        sums = [route.sums() for route in routes]
    except _errors.InvalidError as error:
        if "not finite" in str(error):
            return math.inf
        raise
    return math.sqrt(sum(np.einsum("ij,ij", each, each, dtype=np.float64) for each in sums))


def call_features(
    servers: Servers,
    tables: Mapping[int, RemoteTable],
    function: Any,
    features: int | bytes,
    count: int,
    *results: Any,
) -> None:
    """Do what a C function does with an array of embtier_feature. `tables` is by their `table`."""
    kind: Any = _c.Feature * count
    array = (
        kind.from_address(features)
        if isinstance(features, int)
        else kind.from_buffer_copy(features)
    )
    reads = function is _c.lookup_many or function is _c.weight_gradients
    groups: dict[tuple[int, int], list[_c.Feature]] = {}
    for feature in array:
        missing = _options_of(feature).missing if reads else 0
        groups.setdefault((feature.table, missing), []).append(feature)
    routes = [Route(tables[number], own, len(servers)) for (number, _), own in groups.items()]
    if reads:
        _look_up(servers, routes, function is _c.weight_gradients)
    elif function is _c.apply_many:
        _apply(servers, routes)
    elif function is _c.prefetch_many:
        _ask(servers, "EMB.PREFETCH", routes, [[]] * len(routes))
    else:
        assert function is _c.gradient_norm
        ctypes.cast(results[0], ctypes.POINTER(ctypes.c_double))[0] = _gradient_norm(routes)
