"""`Table`: the calls on one table of a store that is open in this process."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from ctypes import addressof, byref, c_size_t, c_uint64, sizeof
from dataclasses import dataclass
from threading import get_ident
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast, overload

import numpy as np
from numpy import empty, ndarray  # Python finds these faster than attributes of np.

from . import _arrays, _c, _lookups, _optimizers, _values
from ._arrays import INT64, Array, ArrayLike, Dtype, Shape, address
from ._base_table import SCAN_BATCH_BYTES, BaseTable
from ._batch import Batch, Combiner, Key, KeyType, Missing
from ._errors import check
from ._handle import interruptibly
from ._ids import Ids
from ._optimizers import Initializer, Optimizer
from ._scan import STATE_OPTIONS, Scan, WhichTexts, join_sorted
from ._texts import Texts

if TYPE_CHECKING:
    from ._store import Store

Out = TypeVar("Out")


@dataclass(frozen=True)
class Definition:
    """The options of a table that are fixed when it is created."""

    name: str
    dim: int
    dtype: str
    optimizer: Optimizer
    initializer: Initializer
    seed: int
    admit_after: int
    max_rows: int
    expire_after: int
    slot_floats: int
    stored_bytes: int
    key_type: KeyType


def _info(store: Store, pointer: int) -> _c.TableInfo:
    info = _c.TableInfo()
    store._handle.call(_c.get_table_info, pointer, byref(info), sizeof(info))
    return info


def read_definition(store: Store, pointer: int) -> Definition:
    info = _info(store, pointer)
    return Definition(
        _c.text(info.name),
        info.dim,
        _c.ROW_TYPES[info.row_type],
        _optimizers.from_c(_c.Optimizer.from_address(info.optimizer)),
        _optimizers.from_c(_c.Initializer.from_address(info.initializer)),
        info.seed,
        info.admit_after,
        info.max_rows,
        info.expire_after,
        info.slot_floats,
        info.stored_bytes,
        cast(KeyType, _c.KEY_TYPES[info.key_type]),
    )


class Table(BaseTable):
    """A map from ids to rows, from `Store.create_table` or `store[name]`.

    A table keeps its store alive. Arrays may be NumPy arrays, CPU tensors or lists. Keys are
    integers or strings, of any shape, or an Arrow, pandas or Polars column, and may repeat. Rows
    and gradients have the keys' shape + (dim,).

    An int64 table reads a string of digits as that number, unless only its hash has a row, and
    hashes any other string. A text table hashes every string and stores it, and also takes the keys
    from `hash_strings`.
    """

    __slots__ = ("__weakref__", "_call", "_definition", "_gate", "_pointer", "_row_shape", "_store")

    def __init__(self, store: Store, pointer: int, definition: Definition) -> None:
        super().__init__(definition.dim, definition.dtype, definition.key_type)
        self._store = store
        self._call = store._handle.call
        self._gate = addressof(store._handle.gate)
        self._pointer = pointer
        self._row_shape = (definition.dim,)
        self._definition = definition

    @property
    def store(self) -> Store:
        return self._store

    @property
    def name(self) -> str:
        return self._definition.name

    @property
    def dim(self) -> int:
        return self._dim

    @property
    def dtype(self) -> str:
        """The type in which the weights are stored."""
        return self._definition.dtype

    @property
    def optimizer(self) -> Optimizer:
        return self._definition.optimizer

    @property
    def initializer(self) -> Initializer:
        return self._definition.initializer

    @property
    def seed(self) -> int:
        return self._definition.seed

    @property
    def admit_after(self) -> int:
        return self._definition.admit_after

    @property
    def max_rows(self) -> int:
        """The most rows that a write leaves in the table, or 0 if there is no limit."""
        return self._definition.max_rows

    @property
    def expire_after(self) -> int:
        """The steps without a write after which a row is removed, or 0 if rows never expire."""
        return self._definition.expire_after

    @property
    def attached(self) -> dict[str, Any] | None:
        """For a table from `Store.attach`, its tensor's `rows`, `encoding` and first `file`."""
        info = _info(self._store, self._pointer)
        if info.encoding == _c.ENCODING_NONE:
            return None
        file, encoding = os.fsdecode(info.attached_path), _c.ENCODINGS[info.encoding]
        return {"file": file, "rows": info.attached_rows, "encoding": encoding}

    @property
    def max_batch(self) -> int:
        return int(_info(self._store, self._pointer).max_batch)

    @property
    def step(self) -> int:
        """The number of applies so far. Set it to finish restoring an exported table."""
        return int(_info(self._store, self._pointer).step)

    @step.setter
    def step(self, step: int) -> None:
        self._call(_c.set_step, self._pointer, _values.integer("step", step))

    def info(self) -> dict[str, Any]:
        """Return the table's options, with its `rows`, `step` and `waiting_keys`."""
        now = _info(self._store, self._pointer)
        changing = ("max_batch", "rows", "step", "waiting_keys")
        return vars(self._definition) | {name: getattr(now, name) for name in changing}

    def __len__(self) -> int:
        return int(_info(self._store, self._pointer).rows)

    def __repr__(self) -> str:
        return f"<embtier.Table {self.name!r}, dim {self.dim}, {self.dtype}, in {self._store!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"table {self.name!r} cannot be pickled or copied, as its rows live in its store; "
            "pass the store's path and open it there, or take a snapshot"
        )

    @overload
    def lookup(
        self,
        keys: ArrayLike,
        missing: Missing = ...,
        *,
        out: None = ...,
        found: Any = ...,
        padding_key: Key | None = ...,
        max_norm: float | None = ...,
    ) -> Array: ...
    @overload
    def lookup(
        self,
        keys: ArrayLike,
        missing: Missing = ...,
        *,
        out: Out,
        found: Any = ...,
        padding_key: Key | None = ...,
        max_norm: float | None = ...,
    ) -> Out: ...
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
        """Return each key's row. An absent key reads as its initial value, and stays absent.

        missing: with "zeros", an absent key reads as zeros instead.
        out: the array or tensor to fill and return. A bfloat16 one gets the rows rounded.
        found: a bool array of the keys' shape, which is set to whether each key is present.
        padding_key: a key that always reads as zeros.
        max_norm: a row with a larger L2 norm is scaled down to it. The stored row does not change.
        """
        status = _lookups.DECLINED
        # The usual call has nothing to convert, and a Batch would take most of its time.
        if (
            type(keys) is ndarray
            and keys.dtype is INT64
            and out is found is padding_key is max_norm is None
            and missing == "initial"
            and self._key_type == "int64"
        ):
            rows = empty(keys.shape + self._row_shape, self._row_dtype)
            if not (status := _lookups.lookup_arrays(self._gate, self._pointer, keys, rows)):
                return rows
        if status == _lookups.DECLINED:
            b = Batch(keys, self, padding_key)
            b.set_lookup_options(missing, max_norm)
            b.set_found(found)
            out = b.set_output(self, out)
            arrays = b.keys or 0, b.key_count, b.rows or 0, b.options_address or 0
            status = _lookups.lookup(self._gate, self._pointer, *arrays)
        if status == _lookups.DECLINED:
            self._store._handle.check_open()
        check(status)
        return out

    @overload
    def lookup_pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None = ...,
        combiner: Combiner = ...,
        weights: ArrayLike | None = ...,
        *,
        missing: Missing = ...,
        out: None = ...,
        found: Any = ...,
        padding_key: Key | None = ...,
        max_norm: float | None = ...,
    ) -> Array: ...
    @overload
    def lookup_pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None = ...,
        combiner: Combiner = ...,
        weights: ArrayLike | None = ...,
        *,
        missing: Missing = ...,
        out: Out,
        found: Any = ...,
        padding_key: Key | None = ...,
        max_norm: float | None = ...,
    ) -> Out: ...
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
        """Return one pooled row for each bag. Bag b is keys[offsets[b]:offsets[b + 1]].

        With no offsets, `keys` has a list for each bag, as an Arrow, pandas or Polars list column
        does, and so may `weights`. A missing list is an empty bag, and a missing id is left out.

        "sum" is Σ w·row; "mean" divides that by Σw, and "sqrtn" by √Σw². An empty bag, or a divisor
        of 0, yields zeros. The other arguments are those of `lookup`.
        """
        b = Batch.of_bags(keys, offsets, combiner, weights, self, padding_key)
        b.set_lookup_options(missing, max_norm)
        b.set_found(found)
        out = b.set_output(self, out)
        bags = b.keys, b.key_count, b.offsets, b.bag_count
        self._call(_c.lookup_pooled, self._pointer, *bags, b.rows, b.options_address)
        return out

    def _apply(self, b: Batch) -> None:
        if b.offsets is None:
            self._call(_c.apply, self._pointer, b.keys, b.key_count, b.rows, b.options_address)
        else:
            bags = b.keys, b.key_count, b.offsets, b.bag_count
            self._call(_c.apply_pooled, self._pointer, *bags, b.rows, b.options_address)

    def _weight_gradients(self, b: Batch) -> Array:
        out = np.empty(b.key_shape, np.float32)
        bags = b.keys, b.key_count, b.offsets, b.bag_count
        self._call(
            _c.weight_gradients, self._pointer, *bags, b.rows, address(out), b.options_address
        )
        return out

    def upsert(
        self, keys: ArrayLike, rows: ArrayLike, *, state: bool = False, stored: bool = False
    ) -> None:
        """Set each key's row, and reset its optimizer slots and count. The last duplicate wins.

        With `state` or `stored`, pass rows in the form that `export` returns for those arguments.
        """
        b = self._batch_of_rows(keys, rows, state, stored)
        self._call(_c.upsert, self._pointer, b.keys, b.key_count, b.rows, b.options_address)

    def insert(
        self,
        keys: ArrayLike,
        rows: ArrayLike,
        *,
        state: bool = False,
        stored: bool = False,
        found: Any = None,
    ) -> int:
        """Upsert only the absent keys, and return their number. The first duplicate wins."""
        b, count = self._batch_of_rows(keys, rows, state, stored), c_size_t()
        b.set_found(found)
        self._call(
            _c.insert, self._pointer, b.keys, b.key_count, b.rows, byref(count), b.options_address
        )
        return count.value

    def load(
        self,
        batches: Iterable[tuple[ArrayLike, ArrayLike]],
        *,
        state: bool = False,
        stored: bool = False,
    ) -> None:
        """Replace all rows with those of the batches, and write them straight to packed files.

        Each batch is (keys, rows), as `upsert` takes them. The last duplicate wins. It needs about
        50 MiB for any number of rows. Calls see the old rows until the end, and after an exception
        the table still has them. Nothing is committed. The iterable may read the store, but must
        not change it.
        """
        if isinstance(batches, tuple) and any(hasattr(batch, "shape") for batch in batches):
            raise TypeError("load takes an iterable of batches; for one batch, pass [(keys, rows)]")
        remaining, caller = iter(batches), get_ident()
        _values.flag("stored", stored)
        failures: list[BaseException] = []
        errands: list[Callable[[], object]] = []

        def add_all(loader: int) -> None:
            for keys, rows in remaining:
                b = self._batch_of_rows(keys, rows, state, stored)
                self._call(_c.loader_add, loader, b.keys, b.key_count, b.rows, b.options_address)

        def produce(_: int, loader: int) -> int:
            # The iterable runs on the caller's thread, which has its thread-local state and Ctrl-C.
            try:
                errands.append(lambda: self._store._handle.pinned(lambda: add_all(loader)))
                if get_ident() == caller:
                    errands.pop()()
                while errands and not failures:
                    time.sleep(0.005)
            except BaseException as failure:  # ctypes would swallow an exception from a callback.
                failures.append(failure)
            return int(_c.INTERRUPTED if failures else _c.OK)

        options = _c.LoadOptions()
        _c.load_options_init(byref(options), sizeof(options))
        options.takes_slots = options.takes_counts_and_timestamps = _values.flag("state", state)
        options.produce = _c.Produce(produce)
        interruptibly(lambda: self._call(_c.load, self._pointer, byref(options)), failures, errands)

    def remove(self, keys: ArrayLike) -> int:
        """Remove the keys that are present, and return how many there were."""
        b, count = Batch(keys, self), c_size_t()
        self._call(_c.remove, self._pointer, b.keys, b.key_count, byref(count), b.options_address)
        return count.value

    def contains(self, keys: ArrayLike) -> Array:
        """Return whether each key is present. Only an uncached packed key costs an SSD read."""
        b = Batch(keys, self)
        out = np.empty(b.key_shape, np.bool_)
        self._call(_c.contains, self._pointer, b.keys, b.key_count, address(out), b.options_address)
        return out

    def prefetch(self, keys: ArrayLike) -> None:
        """Start bringing these rows into memory, and return at once. It changes no result."""
        b = Batch(keys, self, use="hint")
        self._call(_c.prefetch, self._pointer, b.keys, b.key_count, b.options_address)

    def scan(
        self,
        batch_size: int | None = None,
        *,
        state: bool = False,
        stored: bool = False,
        skip_damaged: bool = False,
        only_changed: bool = False,
    ) -> Iterator[tuple[Array, Array]]:
        """Yield (keys, rows) in any order, at most `batch_size` at a time: by default about 4 MiB.

        Each key that is present throughout the scan appears once. The options are as for `export`.
        """
        parts = self._scan_parts(batch_size, state, stored, skip_damaged, only_changed, "all")
        return (
            (ids.keys.view(self._id_dtype) if ids.texts is None else ids.texts.strings(), rows)
            for ids, rows in parts
        )

    def _scan_keys(self, batch_size: int | None = None) -> Iterator[tuple[Array, Array]]:
        return ((ids.keys, rows) for ids, rows in self._scan_parts(batch_size, texts="none"))

    def _scan_parts(
        self,
        batch_size: int | None = None,
        state: bool = False,
        stored: bool = False,
        skip_damaged: bool = False,
        only_changed: bool = False,
        texts: WhichTexts = "stored",
    ) -> Iterator[tuple[Ids, Array]]:
        """Scan as `scan` does, but yield the keys with their texts, as a write takes them."""
        record = self.state_dtype(stored=stored)
        if batch_size is None:
            batch_size = max(1, SCAN_BATCH_BYTES // record.itemsize)
        capacity = _values.integer("batch_size", batch_size, 1)
        self._store._handle.check_open()
        skips = _values.flag("skip_damaged", skip_damaged)
        changed = _values.flag("only_changed", only_changed)
        texts = texts if self._key_type == "text" else "none"
        scan = Scan(self, record, _values.flag("state", state), stored, skips, changed, texts)
        return scan.batches(capacity)

    def _scan_only_keys(self) -> Iterator[Array]:
        """Yield the keys that the store itself holds, without their rows."""
        no_rows = np.dtype([("weights", np.uint8, (0,))])
        parts = Scan(self, no_rows, skip_damaged=True, only_changed=True).batches(4096)
        return (np.asarray(ids) for ids, _ in parts)

    def _scan_ids(self, stored: bool) -> Iterator[tuple[Ids, Array]]:
        """Yield the rows with their state, and with their keys and texts, for an exact copy."""
        return self._scan_parts(state=True, stored=stored)

    def _texts(self, keys: Array) -> Texts:
        """Return the stored texts of a contiguous array of a text table's keys."""
        offsets = np.empty(keys.size + 1, np.int64)
        data = np.empty(32 * keys.size, np.uint8)
        while True:
            out = address(data), len(data), address(offsets)
            self._call(_c.get_texts, self._pointer, address(keys), keys.size, *out, None)
            if offsets[-1] <= len(data):
                return Texts(data[: offsets[-1]], offsets)
            data = np.empty(offsets[-1], np.uint8)

    def export(
        self,
        *,
        state: bool = False,
        stored: bool = False,
        skip_damaged: bool = False,
        only_changed: bool = False,
    ) -> tuple[Array, Array]:
        """Return all keys, sorted, and their rows. This needs memory for twice the result.

        A text table's keys are an array of str.

        state: the rows are records of `state_dtype()`, which `upsert(..., state=True)` takes.
        stored: the weights are the table's stored bytes, as uint8, with no conversion.
        skip_damaged: omit the rows that are damaged, or whose texts are, and do not raise.
        only_changed: omit the rows that an attached table still reads from its files.
        """
        batches = self.scan(
            state=state, stored=stored, skip_damaged=skip_damaged, only_changed=only_changed
        )
        return join_sorted(self, batches, state=state, stored=stored)

    def state_dtype(self, *, stored: bool = False) -> Dtype:
        """Return the record type of a row with its state.

        Its fields are `weights`, the optimizer's `slots`, `count` and `timestamp`.
        """
        dtype, width = self._weights_layout(stored)
        slots = ("slots", np.float32, (self._definition.slot_floats,))
        return np.dtype(
            [("weights", dtype, (width,)), slots, ("count", np.uint32), ("timestamp", np.uint64)]
        )

    def _prune(self, call: str, limit: float, by: str | None = None) -> int:
        arguments = (limit,) if by is None else (limit, _c.RANKINGS.index(by))
        removed = c_uint64()
        self._store._handle.call_long(getattr(_c, call), self._pointer, *arguments, byref(removed))
        return removed.value

    def _weights_layout(self, stored: bool) -> tuple[Dtype, int]:
        """Return the type and number of the values in a row, as a call passes it."""
        if _values.flag("stored", stored):
            return _arrays.UINT8, self._definition.stored_bytes
        return self._row_dtype, self._dim

    def _batch_of_rows(self, keys: ArrayLike, rows: ArrayLike, state: bool, stored: bool) -> Batch:
        b = Batch(keys, self, use="write")
        if _values.flag("state", state):
            record = self.state_dtype(stored=stored)
            if not isinstance(rows, np.ndarray) or rows.dtype.names != record.names:
                raise TypeError(
                    "with state=True, rows must be records as export(state=True) gives them, of "
                    f"dtype {record}"
                )
            for field, option in STATE_OPTIONS.items():
                shape: Shape = b.key_shape + record[field].shape
                column = _arrays.values(f"rows[{field!r}]", rows[field], shape, record[field].base)
                setattr(b.options, option, b.hold(field, column))
            rows = rows["weights"]
        elif isinstance(rows, np.ndarray) and rows.dtype.names:
            raise TypeError("rows are records with state; pass state=True, or rows['weights']")
        dtype, width = self._weights_layout(stored)
        b.rows = b.hold("rows", _arrays.values("rows", rows, (*b.key_shape, width), dtype))
        if stored:
            b.options.stored_rows = True
        return b
