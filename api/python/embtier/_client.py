"""A client of `embtier serve`, whose tables have the methods of local ones."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from . import _arrays, _c, _errors, _optimizers, _values
from ._arrays import Array, ArrayLike, Shape
from ._batch import Combiner, Missing
from ._optimizers import Initializer, Optimizer
from ._table import PLAIN_TYPES, SCAN_BATCH_BYTES

_BY_CODE: dict[str, type[_errors.Error]] = {
    "NOTFOUND": _errors.NotFoundError,
    "CORRUPT": _errors.CorruptError,
    "IOERR": _errors.DiskError,
    "UNSAVED": _errors.UnsavedError,
    "FULL": _errors.FullError,
}


def connect(
    host: str = "127.0.0.1",
    port: int = 6379,
    password: str | None = None,
    *,
    timeout: float | None = None,
) -> RemoteStore:
    """Connect to `embtier serve`. It needs redis-py: pip install 'embtier[client]'.

    password: by default that in EMBTIER_PASSWORD, if any.
    timeout: the seconds to wait for a reply; by default, for ever.
    """
    return RemoteStore(host, port, password or os.environ.get("EMBTIER_PASSWORD") or None, timeout)


class RemoteStore:
    """Get one from `embtier.connect`. Threads and forked children may share it.

    A lost connection is a ConnectionError. The request is never sent again, for it may have run.
    """

    def __init__(self, host: str, port: int, password: str | None, timeout: float | None) -> None:
        try:
            import redis.backoff
            import redis.retry
        except ImportError as error:
            raise ImportError("embtier.connect needs redis-py: pip install redis") from error
        self._label = f"the server at {host}:{port}"
        self._failures = redis.exceptions
        self._tables: dict[str, RemoteTable] = {}
        self._redis: Any = redis.Redis(
            host,
            port,
            username="default" if password else None,
            password=password,
            socket_timeout=timeout,
            retry=redis.retry.Retry(redis.backoff.NoBackoff(), 0),
        )
        self._call("PING")

    def _translated(self, error: Exception) -> Exception:
        failures = self._failures
        if isinstance(error, failures.AuthenticationError):
            return PermissionError(f"{self._label} needs the right password")
        if isinstance(error, failures.TimeoutError):
            return TimeoutError(f"{self._label} did not answer in time")
        if isinstance(error, failures.ReadOnlyError):
            return _errors.ReadOnlyError(f"{self._label} was started without --writable")
        if isinstance(error, failures.OutOfMemoryError):
            return _errors.NoMemoryError(str(error))
        if not isinstance(error, failures.ResponseError):
            return ConnectionError(f"{self._label}: {error}")
        code, _, message = str(error).partition(" ")
        return _BY_CODE[code](message) if code in _BY_CODE else _errors.InvalidError(str(error))

    def _call(self, *words: object) -> Any:
        try:
            return self._redis.execute_command(*words)
        except self._failures.RedisError as error:
            raise self._translated(error) from None

    def __iter__(self) -> Iterator[str]:
        return (_c.text(name) for name in self._call("EMB.TABLES"))

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __getitem__(self, name: str) -> RemoteTable:
        table = self._tables[name] = RemoteTable(self, name)
        return table

    def _known(self, name: str) -> RemoteTable:
        return self._tables[name] if name in self._tables else self[name]

    def lookup_many(
        self, features: Mapping[str, ArrayLike], missing: Missing = "initial"
    ) -> dict[str, Array]:
        """Look up several tables in one round trip, at one commit."""
        arrays = {self._known(name): _keys(keys) for name, keys in features.items()}
        transaction = self._redis.pipeline(transaction=True)
        for table, array in arrays.items():
            options = _options(missing=missing)
            transaction.execute_command("EMB.LOOKUP", table._name, _packed(array), *options)
        try:
            replies = transaction.execute(raise_on_error=False)
        except self._failures.RedisError as error:
            raise self._translated(error) from None
        for reply in replies:
            if isinstance(reply, Exception):
                raise self._translated(reply)
        return {
            table.name: table._rows(reply, array.shape)
            for (table, array), reply in zip(arrays.items(), replies, strict=True)
        }

    def commit(self) -> None:
        """Make all that any client has written durable. Only `--commit-every` leaves any."""
        self._call("SAVE")

    def close(self) -> None:
        self._redis.close()

    def __enter__(self) -> RemoteStore:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<embtier.RemoteStore of {self._label}>"


def _keys(keys: ArrayLike) -> Array:
    return _arrays.keys(keys).astype(np.int64, copy=False)


def _packed(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _options(**options: Any) -> list[object]:
    """The server has Python's names for them."""
    words: list[object] = []
    for name, value in options.items():
        if value is None:
            continue
        if name == "padding_key":
            value = _values.integer(name, value, -(2**63), 2**63 - 1)
        elif name in ("missing", "combiner"):
            _values.choice(name, value, _c.MISSING if name == "missing" else _c.COMBINERS)
        else:
            value = _values.real(name, value)
        words += name, value
    return words


def _bags(
    keys: Array, offsets: ArrayLike, combiner: Combiner, weights: ArrayLike | None
) -> tuple[Array, list[object]]:
    if keys.ndim != 1:
        raise ValueError(f"keys has shape {keys.shape}, but bags need it one-dimensional")
    words = _options(combiner=combiner)
    if weights is not None:
        words += "weights", _packed(_arrays.values("weights", weights, keys.shape, _arrays.FLOAT32))
    return _arrays.offsets(offsets), words


def _settings(struct: _c.Struct, kinds: tuple[str, ...], fields: dict[str, Any]) -> Any:
    for name, value in (fields | {"kind": kinds.index(fields["kind"])}).items():
        setattr(struct, name, value)
    return _optimizers.from_c(struct)


class RemoteTable:
    """Get one from `client[name]`. Its methods are those of `Table`, less `out`, `state` and
    `stored`, and give the same results."""

    name: str
    dim: int
    dtype: str
    seed: int
    admit_after: int
    max_batch: int
    optimizer: Optimizer
    initializer: Initializer

    def __init__(self, client: RemoteStore, name: str) -> None:
        self._client = client
        self._name = _values.text("name", name)
        info = self.info()
        self.name = name
        self.dim = info["dim"]
        self.dtype = info["dtype"]
        self.seed = info["seed"]
        self.admit_after = info["admit_after"]
        self.max_batch = info["max_batch"]
        self.optimizer = info["optimizer"]
        self.initializer = info["initializer"]
        self._row_dtype = np.dtype(self.dtype if self.dtype in PLAIN_TYPES else "float32")

    def _call(self, command: str, *words: object) -> Any:
        return self._client._call(f"EMB.{command}", self._name, *words)

    def _rows(self, reply: bytes, shape: Shape) -> Array:
        if len(reply) != math.prod(shape) * self.dim * self._row_dtype.itemsize:
            self._client._tables.pop(self.name, None)
            raise _errors.MismatchError(
                f"table {self.name!r} was replaced by one of another dim; ask for it again"
            )
        return np.frombuffer(reply, self._row_dtype).reshape(*shape, self.dim).copy()

    def _sent(self, name: str, rows: ArrayLike, shape: Shape) -> memoryview:
        return _packed(_arrays.values(name, rows, (*shape, self.dim), self._row_dtype))

    def _finding(self, found: Any, keys: Array, command: str, *words: object) -> Any:
        if found is None:
            return self._call(command, _packed(keys), *words)
        mask = _arrays.output("found", found, keys.shape, _arrays.BOOL)
        reply, present = self._call(command, _packed(keys), *words, "found")
        mask[...] = np.frombuffer(present, np.bool_).reshape(keys.shape)
        return reply

    def info(self) -> dict[str, Any]:
        info: dict[str, Any] = json.loads(self._call("INFO"))
        return info | {
            "seed": int(info["seed"]),
            "optimizer": _settings(_c.Optimizer(), _c.OPTIMIZERS, info["optimizer"]),
            "initializer": _settings(_c.Initializer(), _c.INITIALIZERS, info["initializer"]),
        }

    @property
    def step(self) -> int:
        return int(self.info()["step"])

    def __len__(self) -> int:
        return int(self.info()["rows"])

    def __contains__(self, key: int) -> bool:
        return bool(self.contains(_values.integer("key", key, -(2**63), 2**63 - 1)))

    def __repr__(self) -> str:
        return f"<embtier.RemoteTable {self.name!r}, dim {self.dim}, on {self._client._label}>"

    def lookup(
        self,
        keys: ArrayLike,
        missing: Missing = "initial",
        *,
        found: Any = None,
        padding_key: int | None = None,
        max_norm: float | None = None,
    ) -> Array:
        array = _keys(keys)
        options = _options(missing=missing, padding_key=padding_key, max_norm=max_norm)
        return self._rows(self._finding(found, array, "LOOKUP", *options), array.shape)

    def lookup_pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
        *,
        missing: Missing = "initial",
        found: Any = None,
        padding_key: int | None = None,
        max_norm: float | None = None,
    ) -> Array:
        array = _keys(keys)
        starts, options = _bags(array, offsets, combiner, weights)
        options += _options(missing=missing, padding_key=padding_key, max_norm=max_norm)
        reply = self._finding(found, array, "LOOKUP_POOLED", _packed(starts), *options)
        return self._rows(reply, (len(starts) - 1,))

    def apply(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        lr: float | None = None,
        *,
        padding_key: int | None = None,
        gradient_scale: float | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
    ) -> None:
        array = _keys(keys)
        sent = self._sent("grads", grads, array.shape)
        options = _options(lr=lr, padding_key=padding_key, gradient_scale=gradient_scale)
        options += _options(clip_value=clip_value, clip_norm=clip_norm)
        self._call("APPLY", _packed(array), sent, *options)

    def _with_bag_gradients(
        self,
        command: str,
        keys: ArrayLike,
        offsets: ArrayLike,
        grads: ArrayLike,
        combiner: Combiner,
        weights: ArrayLike | None,
        options: list[object],
    ) -> Any:
        array = _keys(keys)
        starts, words = _bags(array, offsets, combiner, weights)
        sent = self._sent("grads", grads, (len(starts) - 1,))
        return self._call(command, _packed(array), _packed(starts), sent, *words, *options)

    def apply_pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        grads: ArrayLike,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
        lr: float | None = None,
        *,
        padding_key: int | None = None,
        gradient_scale: float | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
    ) -> None:
        options = _options(lr=lr, padding_key=padding_key, gradient_scale=gradient_scale)
        options += _options(clip_value=clip_value, clip_norm=clip_norm)
        self._with_bag_gradients("APPLY_POOLED", keys, offsets, grads, combiner, weights, options)

    def weight_gradients(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        grads: ArrayLike,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
        *,
        missing: Missing = "initial",
        padding_key: int | None = None,
        max_norm: float | None = None,
    ) -> Array:
        options = _options(missing=missing, padding_key=padding_key, max_norm=max_norm)
        bags = keys, offsets, grads, combiner, weights
        reply = self._with_bag_gradients("WEIGHT_GRADIENTS", *bags, options)
        return np.frombuffer(reply, np.float32).copy()

    def upsert(self, keys: ArrayLike, rows: ArrayLike) -> None:
        array = _keys(keys)
        self._call("UPSERT", _packed(array), self._sent("rows", rows, array.shape))

    def insert(self, keys: ArrayLike, rows: ArrayLike, *, found: Any = None) -> int:
        array = _keys(keys)
        return int(self._finding(found, array, "INSERT", self._sent("rows", rows, array.shape)))

    def remove(self, keys: ArrayLike) -> int:
        return int(self._call("REMOVE", _packed(_keys(keys))))

    def contains(self, keys: ArrayLike) -> Array:
        array = _keys(keys)
        reply = self._call("CONTAINS", _packed(array))
        return np.frombuffer(reply, np.bool_).reshape(array.shape).copy()

    def prefetch(self, keys: ArrayLike) -> None:
        self._call("PREFETCH", _packed(_keys(keys)))

    def scan(self, batch_size: int | None = None) -> Iterator[tuple[Array, Array]]:
        if batch_size is None:
            batch_size = max(1, SCAN_BATCH_BYTES // (self.dim * self._row_dtype.itemsize))
        count, cursor = _values.integer("batch_size", batch_size, 1, 2**63 - 1), b"0"
        while True:
            cursor, keys, rows = self._call("SCAN", cursor, count)
            if keys:
                yield np.frombuffer(keys, np.int64).copy(), self._rows(rows, (len(keys) // 8,))
            if cursor == b"0":
                return

    def export(self) -> tuple[Array, Array]:
        parts = [(np.empty(0, np.int64), self._rows(b"", (0,))), *self.scan()]
        keys, rows = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.argsort(keys)
        return keys[order], rows[order]

    def restrict(self, rows: int, by: Literal["frequency", "timestamp"] = "frequency") -> int:
        _values.choice("by", by, _c.RANKINGS)
        return int(self._call("RESTRICT", _values.integer("rows", rows), by))

    def expire(self, older_than: int) -> int:
        return int(self._call("EXPIRE", _values.integer("older_than", older_than)))

    def remove_small(self, min_norm: float) -> int:
        return int(self._call("REMOVE_SMALL", _values.real("min_norm", min_norm)))
