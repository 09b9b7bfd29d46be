"""`RemoteTable`: the calls on one table that is spread over servers."""

from __future__ import annotations

import json
from collections.abc import Iterator
from ctypes import addressof
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from . import _arrays, _c, _errors, _optimizers, _values
from ._arrays import Array, ArrayLike
from ._base_table import SCAN_BATCH_BYTES, BaseTable
from ._batch import Batch, Combiner, Key, Missing
from ._optimizers import Initializer, Optimizer
from ._routes import shards_of, text_words
from ._servers import Servers
from ._texts import Texts

if TYPE_CHECKING:
    from ._client import RemoteStore

# The fields of a table's info that are not fixed when it is created.
CHANGING = ("rows", "step", "waiting_keys", "max_batch")


def _settings(struct: _c.Struct, kinds: tuple[str, ...], fields: dict[str, Any]) -> Any:
    """Return the Optimizer or Initializer that EMB.INFO describes, by way of its C struct."""
    for name, value in (fields | {"kind": kinds.index(fields["kind"])}).items():
        setattr(struct, name, value)
    return _optimizers.from_c(struct)


def _infos(servers: Servers, name: bytes) -> list[dict[str, Any]]:
    return [json.loads(reply) for (reply,) in servers.read([[["EMB.INFO", name]]] * len(servers))]


def read_info(servers: Servers, name: bytes) -> dict[str, Any]:
    """Return the info of a table, from those of its shards."""
    infos = _infos(servers, name)
    first = infos[0]
    for server, info in zip(servers.all, infos, strict=True):
        info.pop("attached")  # It describes a file on the server's machine.
        for field in info.keys() - CHANGING:
            if info[field] != first[field]:
                raise _errors.MismatchError(
                    f"table {first['name']!r} has {field} {first[field]} on {servers.all[0]}, but "
                    f"{info[field]} on {server}; list the servers of one job"
                )
    return first | {
        **{
            each: sum(info[each] for info in infos) for each in ("rows", "waiting_keys", "max_rows")
        },
        "step": max(info["step"] for info in infos),
        "seed": int(first["seed"]),
        "optimizer": _settings(_c.Optimizer(), _c.OPTIMIZERS, first["optimizer"]),
        "initializer": _settings(_c.Initializer(), _c.INITIALIZERS, first["initializer"]),
    }


def _unpacked(data: bytes, offsets: bytes) -> Texts:
    return Texts(np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64))


class RemoteTable(BaseTable):
    """A table on one or more servers, from `client[name]` or `client.create_table`.

    Its methods return the same results as those of `Table`, but have no `state` or `stored`
    argument.
    """

    dim: int
    dtype: str
    seed: int
    admit_after: int
    max_rows: int
    expire_after: int
    max_batch: int
    optimizer: Optimizer
    initializer: Initializer

    def __init__(self, store: RemoteStore, name: str, info: dict[str, Any]) -> None:
        self._store, self._servers, self._pointer = store, store._servers, id(self)
        self._name = _values.text("the table's name", name)
        self._definition = {field: info[field] for field in sorted(info.keys() - CHANGING)}
        self.dim = info["dim"]
        self.dtype = info["dtype"]
        self.seed = info["seed"]
        self.admit_after = info["admit_after"]
        self.max_rows = info["max_rows"]
        self.expire_after = info["expire_after"]
        self.max_batch = info["max_batch"]
        self.optimizer = info["optimizer"]
        self.initializer = info["initializer"]
        self._row_type = _c.ROW_TYPES.index(self.dtype)
        super().__init__(self.dim, self.dtype, info["key_type"])
        self._layout = f"{self._key_type},{self._row_dtype.name},{self.dim}".encode()

    @property
    def name(self) -> str:
        return _c.text(self._name)

    @property
    def store(self) -> RemoteStore:
        return self._store

    def info(self) -> dict[str, Any]:
        """Return the table's options, with its `rows`, `step` and `waiting_keys` on all servers."""
        return read_info(self._servers, self._name)

    @property
    def step(self) -> int:
        """The number of applies so far, by all clients."""
        return int(self.info()["step"])

    def __len__(self) -> int:
        return int(self.info()["rows"])

    def __repr__(self) -> str:
        return f"<embtier.RemoteTable {self.name!r}, dim {self.dim}, in {self._store!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"table {self.name!r} cannot be pickled or copied, as its rows live on servers; pass "
            "their addresses, and connect there"
        )

    def _words(self, keys: Array, *others: Any) -> list[Any]:
        """Return a packed command's arguments, which a table of another layout refuses."""
        return [self._name, keys, *others, b"LAYOUT", self._layout]

    def _check_rows(self, reply: bytes, count: int) -> None:
        if len(reply) != (size := count * self.dim * self._row_dtype.itemsize):
            raise ConnectionError(
                f"the servers sent {len(reply):,} bytes for {count:,} rows of table {self.name!r}, "
                f"which have {size:,}; check that they are 'embtier serve' of this release"
            )

    def _call_on(self, function: Any, b: Batch, out: Array | None = None) -> None:
        feature = _c.Feature(*self._store._struct_of(b, self))
        if out is not None:
            feature.rows_out = _arrays.address(out)
        self._store._call_features(function, addressof(feature), 1)

    def _look_up(
        self, b: Batch, missing: Missing, out: Any, found: Any, max_norm: float | None
    ) -> Any:
        b.set_lookup_options(missing, max_norm)
        b.set_found(found)
        out = b.set_output(self, out)
        self._call_on(_c.lookup_many, b)
        return out

    def lookup(
        self,
        keys: ArrayLike,
        missing: Missing = "initial",
        *,
        out: Any = None,
        found: Any = None,
        padding_key: Key | None = None,
        max_norm: float | None = None,
    ) -> Any:
        b = Batch(keys, self, padding_key)
        return self._look_up(b, missing, out, found, max_norm)

    def lookup_pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None = None,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
        *,
        missing: Missing = "initial",
        out: Any = None,
        found: Any = None,
        padding_key: Key | None = None,
        max_norm: float | None = None,
    ) -> Any:
        b = Batch.of_bags(keys, offsets, combiner, weights, self, padding_key)
        return self._look_up(b, missing, out, found, max_norm)

    def _apply(self, b: Batch) -> None:
        self._call_on(_c.apply_many, b)

    def _weight_gradients(self, b: Batch) -> Array:
        out = np.empty(b.key_shape, np.float32)
        self._call_on(_c.weight_gradients, b, out)
        return out

    def prefetch(self, keys: ArrayLike) -> None:
        self._call_on(_c.prefetch_many, Batch(keys, self, use="hint"))

    def _shares(self, b: Batch) -> tuple[Array, list[Array]]:
        """Return the flat keys, and the positions of each server's, in order."""
        b.widen_keys()
        keys = b.arrays["keys"].reshape(-1)
        shards = shards_of(keys, len(self._servers))
        return keys, [np.flatnonzero(shards == shard) for shard in range(len(self._servers))]

    def _set_rows(self, command: str, b: Batch, rows: ArrayLike, *options: str) -> Any:
        """Send each server its keys and rows. Return the positions of its keys, and its reply."""
        array = _arrays.values("rows", rows, (*b.key_shape, self.dim), self._row_dtype)
        array = array.reshape(-1, self.dim)
        keys, shares = self._shares(b)
        commands: list[Any] = [
            [command, *self._words(keys[share], array[share], *options, *texts)]
            for share, texts in zip(shares, text_words(b.texts, len(shares)), strict=True)
        ]
        return zip(shares, self._servers.write(commands), strict=True)

    def upsert(self, keys: ArrayLike, rows: ArrayLike) -> None:
        self._set_rows("EMB.UPSERT", Batch(keys, self, use="write"), rows)

    def insert(self, keys: ArrayLike, rows: ArrayLike, *, found: Any = None) -> int:
        b = Batch(keys, self, use="write")
        if found is None:
            return sum(int(count) for _, count in self._set_rows("EMB.INSERT", b, rows))
        b.set_found(found)
        total = 0
        for share, (count, flags) in self._set_rows("EMB.INSERT", b, rows, "FOUND"):
            b.arrays["found"].flat[share] = np.frombuffer(flags, np.bool_)
            total += count
        return total

    def remove(self, keys: ArrayLike) -> int:
        flat, shares = self._shares(Batch(keys, self))
        commands = [["EMB.REMOVE", *self._words(flat[x])] for x in shares]
        return int(sum(self._servers.write(commands)))

    def contains(self, keys: ArrayLike) -> Array:
        b = Batch(keys, self)
        flat, shares = self._shares(b)
        replies = self._servers.read([[["EMB.CONTAINS", *self._words(flat[x])]] for x in shares])
        present = np.empty(len(flat), np.bool_)
        for share, (flags,) in zip(shares, replies, strict=True):
            present[share] = np.frombuffer(flags, np.bool_)
        return present.reshape(b.key_shape)

    def _texts(self, keys: Array) -> Texts:
        flat, shares = self._shares(Batch(keys))
        replies = self._servers.read([[["EMB.TEXTS", *self._words(flat[x])]] for x in shares])
        texts = Texts.join([_unpacked(*reply) for (reply,) in replies])
        assert texts is not None
        return texts.take(np.argsort(np.concatenate(shares)))

    def scan(self, batch_size: int | None = None) -> Iterator[tuple[Array, Array]]:
        return self._scan(batch_size, self._id_dtype)

    def _scan_keys(self, batch_size: int | None = None) -> Iterator[tuple[Array, Array]]:
        return self._scan(batch_size, np.dtype(np.int64))

    def _scan(
        self, batch_size: int | None, id_dtype: np.dtype[Any]
    ) -> Iterator[tuple[Array, Array]]:
        with_texts = id_dtype.hasobject
        if batch_size is None:
            batch_size = max(1, SCAN_BATCH_BYTES // (self.dim * self._row_dtype.itemsize))
        count = _values.integer("batch_size", batch_size, 1, 2**63 - 1)
        for shard in range(len(self._servers)):
            cursor = None
            while cursor != b"0":
                requests: list[Any] = [[]] * len(self._servers)
                command = ["EMB.SCAN", self._name, cursor or 0, count] + ["TEXTS"] * with_texts
                requests[shard] = [command]
                cursor, keys, rows, *texts = self._servers.read(requests)[shard][0]
                # EMB.SCAN takes no layout, so a command on no keys checks it.
                requests[shard] = [["EMB.CONTAINS", *self._words(np.empty(0, np.int64))]]
                self._servers.read(requests)
                if keys:
                    ids = _unpacked(*texts).strings() if texts else np.frombuffer(keys, id_dtype)
                    self._check_rows(rows, len(ids))
                    array = np.frombuffer(rows, self._row_dtype).reshape(-1, self.dim)
                    yield ids.copy(), array.copy()

    def export(self) -> tuple[Array, Array]:
        no_keys = np.empty(0, self._id_dtype)
        parts = [(no_keys, np.empty((0, self.dim), self._row_dtype)), *self.scan()]
        keys, rows = (np.concatenate(column) for column in zip(*parts, strict=True))
        order = np.argsort(keys)
        return keys[order], rows[order]

    def _prune(self, call: str, limit: float, by: str | None = None) -> int:
        name = f"EMB.{call.upper()}"
        commands: list[Any] = [[name, self._name, limit]] * len(self._servers)
        if by is not None:  # Each server keeps the same share of its rows.
            sizes = [info["rows"] for info in _infos(self._servers, self._name)]
            total, before = sum(sizes), 0
            for shard, size in enumerate(sizes):
                kept = limit
                if limit < total:
                    kept = limit * (before + size) // total - limit * before // total
                commands[shard], before = [name, self._name, kept, by], before + size
        return int(sum(self._servers.write(commands)))
