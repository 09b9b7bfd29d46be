"""The client of `embtier serve`: it encodes table calls as Redis commands, and decodes replies."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from . import _arrays, _c, _errors, _optimizers, _values
from ._arrays import Array, ArrayLike, Shape
from ._base_table import SCAN_BATCH_BYTES, BaseTable
from ._batch import DEFAULT_OPTIONS, Batch, Combiner, Key, Missing
from ._optimizers import Initializer, Optimizer
from ._texts import Texts

_BY_CODE: dict[str, type[_errors.Error]] = {
    "NOTFOUND": _errors.NotFoundError,
    "COLLISION": _errors.ExistsError,
    "CORRUPT": _errors.CorruptError,
    "IOERR": _errors.DiskError,
    "UNSAVED": _errors.UnsavedError,
    "FULL": _errors.FullError,
}

# The fields of embtier_call_options that travel as "name value". The server has the same names.
_NUMERIC_OPTIONS = ("max_norm", "lr", "gradient_scale", "clip_value", "clip_norm")

# The commands that store the texts of a text table's keys.
_ADDING_ROWS = ("APPLY", "APPLY_POOLED", "UPSERT", "INSERT")

FilePath = str | os.PathLike[str]


def connect(
    host: str = "127.0.0.1",
    port: int = 6379,
    password: str | None = None,
    *,
    timeout: float | None = None,
    unix_socket_path: FilePath | None = None,
    ssl: bool = False,
    ssl_ca_certs: FilePath | None = None,
    ssl_certfile: FilePath | None = None,
    ssl_keyfile: FilePath | None = None,
) -> RemoteStore:
    """Connect to `embtier serve`. It needs redis-py: pip install 'embtier[client]'.

    password: by default the value of EMBTIER_PASSWORD, if that is set.
    timeout: the seconds to wait for a reply. By default there is no limit.
    unix_socket_path: the server's `--unixsocket`, to use in place of the host and port.
    ssl: use TLS, and check that the server's certificate is trusted and names the host. Any of the
        next three arguments turns it on too.
    ssl_ca_certs: a PEM file of the authorities to trust, beside the system's.
    ssl_certfile, ssl_keyfile: the client's certificate and key, if the server requires them.
    """
    files = {"ssl_ca_certs": ssl_ca_certs, "ssl_certfile": ssl_certfile, "ssl_keyfile": ssl_keyfile}
    tls: dict[str, Any] = {name: os.fspath(path) for name, path in files.items() if path}
    for path in tls.values():
        os.stat(path)  # The ssl module does not say which file is missing.
    if ssl or tls:
        tls |= {"ssl": True, "ssl_check_hostname": True}
    if unix_socket_path is None:
        place, options = f"{host}:{port}", {"host": host, "port": port, **tls}
    elif tls:
        raise ValueError("a Unix socket has no TLS; give either unix_socket_path or ssl")
    else:
        place = os.fspath(unix_socket_path)
        options = {"unix_socket_path": place}
    if password := password or os.environ.get("EMBTIER_PASSWORD"):
        options |= {"username": "default", "password": password}
    return RemoteStore(place, options | {"socket_timeout": timeout})


class RemoteStore:
    """A connection to a server, from `embtier.connect`. Threads and forked children may share it.

    A lost connection raises ConnectionError. The request is never retried, because it may have run.
    """

    def __init__(self, place: str, options: dict[str, Any]) -> None:
        try:
            import redis.backoff
            import redis.retry
        except ImportError as error:
            raise ImportError("embtier.connect needs redis-py: pip install redis") from error
        self._label = f"the server at {place}"
        self._failures = redis.exceptions
        self._tables: dict[str, RemoteTable] = {}
        never = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
        self._redis: Any = redis.Redis(retry=never, **options)
        self._call("PING")

    def _translated(self, error: Exception) -> Exception:
        """Return the exception that a caller should see for one of redis-py's."""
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
        """Return a table without a round trip, if it has been opened before."""
        return self._tables[name] if name in self._tables else self[name]

    def lookup_many(
        self, features: Mapping[str, ArrayLike], missing: Missing = "initial"
    ) -> dict[str, Array]:
        """Look up several tables in one round trip, at one commit."""
        tables = {self._known(name): keys for name, keys in features.items()}
        batches = {table: Batch(keys, table.key_type) for table, keys in tables.items()}
        transaction = self._redis.pipeline(transaction=True)
        for table, b in batches.items():
            b.set_lookup_options(missing, None)
            transaction.execute_command("EMB.LOOKUP", table._name, *_words(b))
        try:
            replies = transaction.execute(raise_on_error=False)
        except self._failures.RedisError as error:
            raise self._translated(error) from None
        for reply in replies:
            if isinstance(reply, Exception):
                raise self._translated(reply)
        return {
            table.name: table._rows(reply, b.row_shape)
            for (table, b), reply in zip(batches.items(), replies, strict=True)
        }

    def commit(self) -> None:
        """Make every client's writes durable. Only a server with `--commit-every` needs this."""
        self._call("SAVE")

    def close(self) -> None:
        self._redis.close()

    def __enter__(self) -> RemoteStore:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<embtier.RemoteStore of {self._label}>"


def _packed(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _words(b: Batch) -> list[object]:
    """Encode a batch as a command's arguments: its arrays, then the options that were set."""
    arrays, options = b.arrays, b.options
    words: list[object] = [_packed(arrays["keys"].astype(np.int64, copy=False))]
    words += (_packed(arrays[name]) for name in ("offsets", "grads", "rows") if name in arrays)
    if options.combiner != DEFAULT_OPTIONS.combiner:
        words += "combiner", _c.COMBINERS[options.combiner]
    if "weights" in arrays:
        words += "weights", _packed(arrays["weights"])
    if options.missing != DEFAULT_OPTIONS.missing:
        words += "missing", _c.MISSING[options.missing]
    if options.has_padding_key:
        words += "padding_key", options.padding_key
    for name in _NUMERIC_OPTIONS:
        if getattr(options, name) != getattr(DEFAULT_OPTIONS, name):
            words += name, getattr(options, name)
    if "found" in arrays:
        words.append("found")
    return words


def _unpacked(data: bytes, offsets: bytes) -> Texts:
    return Texts(np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64))


def _settings(struct: _c.Struct, kinds: tuple[str, ...], fields: dict[str, Any]) -> Any:
    """Return the Optimizer or Initializer that EMB.INFO describes, by way of its C struct."""
    for name, value in (fields | {"kind": kinds.index(fields["kind"])}).items():
        setattr(struct, name, value)
    return _optimizers.from_c(struct)


class RemoteTable(BaseTable):
    """A table on a server, from `client[name]`.

    Its methods return the same results as those of `Table`, but have no `out`, `state` or `stored`
    argument.
    """

    name: str
    dim: int
    dtype: str
    seed: int
    admit_after: int
    max_rows: int
    expire_after: int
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
        self.max_rows = info.get("max_rows", 0)  # A server of version 0.1.0 lacks such options.
        self.expire_after = info.get("expire_after", 0)
        self.max_batch = info["max_batch"]
        self.optimizer = info["optimizer"]
        self.initializer = info["initializer"]
        super().__init__(self.dim, self.dtype, info.get("key_type", "int64"))

    def _call(self, command: str, *words: object) -> Any:
        return self._client._call(f"EMB.{command}", self._name, *words)

    def _rows(self, reply: bytes, shape: Shape) -> Array:
        if len(reply) != math.prod(shape) * self.dim * self._row_dtype.itemsize:
            self._client._tables.pop(self.name, None)
            raise _errors.MismatchError(
                f"table {self.name!r} was replaced by one of another dim; ask for it again"
            )
        return np.frombuffer(reply, self._row_dtype).reshape(*shape, self.dim).copy()

    def _send(self, command: str, b: Batch) -> Any:
        """Run a command on a batch, fill its `found` if it has one, and return the reply."""
        words = _words(b)
        if b.texts is not None and command in _ADDING_ROWS:
            words += "texts", _packed(b.texts.data), "text_offsets", _packed(b.texts.offsets)
        reply = self._call(command, *words)
        if "found" in b.arrays:
            reply, present = reply
            b.arrays["found"][...] = np.frombuffer(present, np.bool_).reshape(b.key_shape)
        return reply

    def _batch_of_rows(self, keys: ArrayLike, rows: ArrayLike) -> Batch:
        b = Batch(keys, self._key_type)
        b.hold("rows", _arrays.values("rows", rows, (*b.key_shape, self.dim), self._row_dtype))
        return b

    def info(self) -> dict[str, Any]:
        info: dict[str, Any] = json.loads(self._call("INFO"))
        info.pop("attached", None)  # It describes a file on the server's machine.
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

    def __repr__(self) -> str:
        return f"<embtier.RemoteTable {self.name!r}, dim {self.dim}, on {self._client._label}>"

    def lookup(
        self,
        keys: ArrayLike,
        missing: Missing = "initial",
        *,
        found: Any = None,
        padding_key: Key | None = None,
        max_norm: float | None = None,
    ) -> Array:
        b = Batch(keys, self._key_type, padding_key)
        b.set_lookup_options(missing, max_norm)
        b.set_found(found)
        return self._rows(self._send("LOOKUP", b), b.row_shape)

    def lookup_pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None = None,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
        *,
        missing: Missing = "initial",
        found: Any = None,
        padding_key: Key | None = None,
        max_norm: float | None = None,
    ) -> Array:
        b = Batch.of_bags(keys, offsets, combiner, weights, self._key_type, padding_key)
        b.set_lookup_options(missing, max_norm)
        b.set_found(found)
        return self._rows(self._send("LOOKUP_POOLED", b), b.row_shape)

    def _apply(self, b: Batch) -> None:
        self._send("APPLY" if b.offsets is None else "APPLY_POOLED", b)

    def _weight_gradients(self, b: Batch) -> Array:
        return np.frombuffer(self._send("WEIGHT_GRADIENTS", b), np.float32).copy()

    def upsert(self, keys: ArrayLike, rows: ArrayLike) -> None:
        self._send("UPSERT", self._batch_of_rows(keys, rows))

    def insert(self, keys: ArrayLike, rows: ArrayLike, *, found: Any = None) -> int:
        b = self._batch_of_rows(keys, rows)
        b.set_found(found)
        return int(self._send("INSERT", b))

    def remove(self, keys: ArrayLike) -> int:
        return int(self._send("REMOVE", Batch(keys, self._key_type)))

    def contains(self, keys: ArrayLike) -> Array:
        b = Batch(keys, self._key_type)
        return np.frombuffer(self._send("CONTAINS", b), np.bool_).reshape(b.key_shape).copy()

    def prefetch(self, keys: ArrayLike) -> None:
        self._send("PREFETCH", Batch(keys, self._key_type))

    def scan(self, batch_size: int | None = None) -> Iterator[tuple[Array, Array]]:
        return self._scan(batch_size, self._key_type == "text")

    def _scan(self, batch_size: int | None, with_texts: bool) -> Iterator[tuple[Array, Array]]:
        if batch_size is None:
            batch_size = max(1, SCAN_BATCH_BYTES // (self.dim * self._row_dtype.itemsize))
        count, cursor = _values.integer("batch_size", batch_size, 1, 2**63 - 1), b"0"
        option = ["TEXTS"] if with_texts else []
        while True:
            cursor, keys, rows, *texts = self._call("SCAN", cursor, count, *option)
            if keys:
                ids = _unpacked(*texts).strings() if texts else np.frombuffer(keys, np.int64).copy()
                yield ids, self._rows(rows, (len(ids),))
            if cursor == b"0":
                return

    def _scan_keys(self, batch_size: int | None = None) -> Iterator[tuple[Array, Array]]:
        return self._scan(batch_size, False)

    def _texts(self, keys: Array) -> Texts:
        return _unpacked(*self._call("TEXTS", _packed(keys)))

    def export(self) -> tuple[Array, Array]:
        no_keys = np.empty(0, np.int64 if self._key_type == "int64" else object)
        parts = [(no_keys, self._rows(b"", (0,))), *self.scan()]
        keys, rows = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.argsort(keys)
        return keys[order], rows[order]

    def _prune(self, call: str, limit: float, by: str | None = None) -> int:
        return int(self._call(call.upper(), *((limit,) if by is None else (limit, by))))
