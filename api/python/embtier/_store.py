"""`embtier.open` and `Store`: the tables of a store, calls on several of them, and commits."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from ctypes import (
    addressof,
    byref,
    c_char_p,
    c_size_t,
    c_uint64,
    c_void_p,
    create_string_buffer,
    sizeof,
)
from datetime import datetime, timezone
from typing import Any, Literal, NoReturn

import numpy as np

from . import _c, _exits, _options, _values
from ._arrays import Array, address
from ._base_store import BaseStore, Version, table_names, version_name
from ._batch import KeyType
from ._errors import Error, NotFoundError
from ._handle import Handle, interruptibly
from ._optimizers import Initializer, Optimizer
from ._table import Definition, Table, read_definition
from ._values import Path, Size

# The stores that this process has opened, and still refers to. Saved graphs find tables in them.
open_stores: weakref.WeakSet[Store] = weakref.WeakSet()


def open(
    path: Path | None,
    dram: Size | None = None,
    policy: str = "lfu",
    threads: int | None = None,
    *,
    readonly: bool = False,
    create: bool = True,
    mode: Literal["resume", "new", "overwrite"] = "resume",
    version: str | None = None,
    max_batch: int | None = None,
    background: bool = True,
    io_path: Literal["auto", "io_uring", "pread"] = "auto",
    simd_path: Literal["auto", "scalar", "avx2", "avx512", "neon"] = "auto",
    segment_bytes: Size | None = None,
    pack_above_rows: int | None = None,
    moved: bool = False,
    gpu: Size | None = None,
    gpu_device: int | None = None,
    pmem: Size | None = None,
    pmem_path: Path | None = None,
    pmem_kind: Literal["memkind", "libpmem"] | None = None,
    hot_set: Path | None = None,
) -> Store:
    """Open the store in a directory at its last commit, or create it.

    path: the directory. None makes an in-memory store.
    dram: the budget for all tables' cached rows, in bytes or as text such as "512MiB". The
        default is 1 GiB, or half of the memory that the machine or container allows if less.
    policy: the eviction policy, as listed in embtier.h. It changes speed, never a result.
    threads: how many threads work on one call. The default is the number of CPUs that the
        machine or container allows, up to 8.
    readonly: open as a reader, beside the writer if there is one.
    create: if False, an absent store raises NotFoundError.
    mode: what to do with a store that exists: "resume" it; "new" raises ExistsError; "overwrite"
        drops its tables and commits, but keeps its versions.
    version: the name of a version to open, read-only, in place of the last commit.
    max_batch: overrides every stored table's max_batch during this open; 0 skips the check.
    moved: accept copies of the attached files, at the same paths, for this open.
    pmem: the size of a tier between DRAM and the SSD, in the directory pmem_path.
    pmem_kind: "memkind", the default, which uses a KMEM or CXL node if there is no pmem_path; or
        "libpmem", whose rows persist until the next open.
    hot_set: a file to which `close` writes the cached keys, for the next open to reload.
    gpu: the size of a cache above the other tiers, on the CUDA device gpu_device. By default
        that is this thread's current device, which torch.cuda.set_device sets.

    The other arguments are fields of embtier_store_options in embtier.h.
    """
    options = _options.store_options(path, policy, threads, segment_bytes)
    if dram is not None:
        options.dram_bytes = _values.size("dram", dram)
    options.readonly = _values.flag("readonly", readonly) or version is not None
    options.mode = _values.choice("mode", mode, ("resume", "new", "overwrite"))
    if version is not None:
        options.version = version_name(version)
    if pack_above_rows is not None:
        options.pack_above_rows = _values.integer("pack_above_rows", pack_above_rows)
    options.moved = _values.flag("moved", moved)
    options.create = _values.flag("create", create)
    options.background = _values.flag("background", background)
    options.io_path = _values.choice("io_path", io_path, _c.IO_PATHS)
    options.simd_path = _values.choice("simd_path", simd_path, _c.SIMD_PATHS)
    if max_batch is not None:
        options.max_batch = _values.integer("max_batch", max_batch)
    if gpu is not None:
        options.gpu_bytes = _values.size("gpu", gpu)
    if gpu_device is not None:
        options.gpu_device = _values.integer("gpu_device", gpu_device, 0, 2**31 - 2)
    elif options.gpu_bytes:
        options.gpu_device = _c.current_gpu()
    if pmem is not None:
        options.pmem_bytes = _values.size("pmem", pmem)
    if pmem_path is not None:
        options.pmem_path = _values.path("pmem_path", pmem_path)
    if pmem_kind is not None:
        options.pmem_kind = _values.choice("pmem_kind", pmem_kind, _c.PMEM_KINDS)
    if hot_set is not None:
        options.hot_set_path = _values.path("hot_set", hot_set)
    caller = sys._getframe(1)
    return Store(options, (caller.f_code.co_filename, caller.f_lineno))


class Store(BaseStore):
    """A set of tables that commit together, from `embtier.open`.

    Threads may share a store, but a forked child may not use it. As a context manager it closes on
    a clean exit, which includes sys.exit(0). After an exception it abandons the store, with an
    AbandonedWarning if that discards changes.
    """

    def __init__(self, options: _c.StoreOptions, opened_at: tuple[str, int]) -> None:
        self._path = None if options.path is None else os.fsdecode(options.path)
        self._readonly = bool(options.readonly)
        self._version = None if options.version is None else _c.text(options.version)
        # Each gets the store while it is still open, and whether the close will commit.
        self._before_close: set[Callable[[Store, bool], None]] = set()
        self._gpu_device: int | None = options.gpu_device if options.gpu_bytes else None
        self._definitions: dict[int, Definition] = {}
        self._definition_limit = 0
        # A table refers to its store, so a strong reference here would form a cycle, and a
        # forgotten store would stay locked until the next garbage collection.
        self._tables: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()
        label = f"the store {self._path!r}" if self._path else "the store in memory"
        self._handle = handle = Handle(label, bool(self._path) and not self._readonly, opened_at)
        self._pointer = handle.pointer
        try:
            handle.call_long(_c.open, byref(options), byref(self._pointer))
        except BaseException:
            self.abandon()  # The open may have succeeded just before a Ctrl-C.
            raise
        open_stores.add(self)

    @property
    def path(self) -> str | None:
        """The directory, as an absolute path."""
        return self._path

    @property
    def readonly(self) -> bool:
        return self._readonly

    @property
    def gpu_device(self) -> int | None:
        """The number of the CUDA device that holds the GPU tier, if there is one."""
        return self._gpu_device

    @property
    def closed(self) -> bool:
        return self._handle.closed

    def close(self) -> None:
        """Commit any changes, keeping the last meta, and free the store even if the commit fails.

        It first waits for the calls of other threads. Closing again does nothing.
        """
        self._free(commits=True)

    def abandon(self) -> None:
        """Free the store, discarding all changes since the last commit."""
        self._free(commits=False)

    def _free(self, commits: bool) -> None:
        try:
            while self._before_close and not self._handle.inherited:
                self._before_close.pop()(self, commits)
        finally:
            self._handle.free(_c.close if commits else _c.abandon)

    def __enter__(self) -> Store:
        self._handle.check_open()
        return self

    def __exit__(self, _kind: object, cause: BaseException | None, _traceback: object) -> None:
        if _exits.is_clean(cause):
            try:
                self.close()
            except Error as error:
                if isinstance(cause, GeneratorExit):
                    _exits.fail_process_if_ignored(error)
                raise
            return
        try:
            # stats() raises if the store is closed, or belongs to the parent process.
            with suppress(Error):
                if self.stats()["uncommitted"]:
                    self._handle.warn_of_failure(_exits.describe(cause))
        finally:
            self.abandon()

    def __repr__(self) -> str:
        where = repr(self._path) if self._path else "in memory"
        return f"<embtier.Store {where}{', closed' if self.closed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a store cannot be pickled or copied; pass its path and open it there, with "
            "readonly=True beside a writer, or leave it out, as with Lightning's "
            "save_hyperparameters(ignore='store')"
        )

    def create_table(
        self,
        name: str,
        dim: int | None = None,
        optimizer: Optimizer | None = None,
        initializer: Initializer | None = None,
        *,
        seed: int | None = None,
        dtype: Any = None,
        key_type: KeyType | None = None,
        max_batch: int | None = None,
        admit_after: int | None = None,
        max_rows: int | None = None,
        expire_after: int | None = None,
        exist_ok: bool = False,
        source: Table | None = None,
    ) -> Table:
        """Add a table. Like any change, it becomes durable at the next commit.

        optimizer, initializer: by default SGD() and Normal().
        seed: by default the hash of the name.
        dtype: "float32" (the default), "float16", "bfloat16" or "int8", which all read as float32;
            or "int32", "int64" or "float64" for plain values, which cannot be trained.
        key_type: "int64" (the default), "uint64", or "text" for strings. A text table stores
            its ids, and tells "007" from "7".
        max_batch: the most keys in one step. The store checks that they fit its fastest tier.
        admit_after: an absent key gets a row only once this many applies have included it.
        max_rows: a write that leaves more rows than this removes the least recently written, down
            to nine tenths of it. 0 means no limit.
        expire_after: a row that this many steps have not written is removed, within a further
            eighth of that many steps. 0 means never.
        exist_ok: return the table of that name, if it exists and has these options.
        source: a table of any store, whose rows are copied. Options that are not given default to
            the source's.
        """
        if source is not None:
            if not isinstance(source, Table):
                raise TypeError(f"source must be a Table, not {type(source).__name__}")
            dtype = source.dtype if dtype is None else dtype
            if key_type == "int64" != source.key_type:  # C takes 0 as "not given".
                raise ValueError(
                    f"table {source.name!r} has {source.key_type} keys, and so has its copy; "
                    "leave key_type out"
                )
            key_type = source.key_type if key_type is None else key_type
            max_batch = source.max_batch if max_batch is None else max_batch
            admit_after = source.admit_after if admit_after is None else admit_after
            max_rows = source.max_rows if max_rows is None else max_rows
            if expire_after is None and _options.is_trained(dtype):
                expire_after = source.expire_after
        elif dim is None:
            raise TypeError("create_table needs a dim, or a source table")
        limits = max_batch, admit_after, max_rows, expire_after
        options = _options.table_options(
            dim, optimizer, initializer, seed, dtype, *limits, key_type
        )
        options.exist_ok = _values.flag("exist_ok", exist_ok)
        arguments = self._pointer, _values.text("the table's name", name), byref(options)
        table = c_void_p()

        def warm_start(source: Table) -> None:
            self._handle.call(_c.table_create_from, *arguments, source._pointer, byref(table))

        if source is None:
            self._handle.call(_c.table_create, *arguments, byref(table))
        else:
            # The call goes through both stores' handles, so that neither is freed during it.
            interruptibly(lambda: source._call(warm_start, source))
        return self._table_at(table.value or 0)

    def attach(
        self,
        name: str,
        path: Path,
        tensor: str | None = None,
        optimizer: Optimizer | None = None,
        *,
        scales: str | None = None,
        block: tuple[int, int] | None = None,
        max_batch: int | None = None,
        exist_ok: bool = False,
        moved: bool = False,
    ) -> Table:
        """Add a table whose rows stay in a model's files, which are never written. Key i is row i.

        A row that is trained or upserted goes to the store as float32, and hides the file's.

        path: a .safetensors, .npy or .gguf file, or a model's folder or index.
        tensor: its name, or an ending of that. X.weight also names the table that is split into
            X.shard_0.weight and so on. For other splits, put a * for the number of each part. By
            default it is the only matrix, or else the token embeddings if none has more rows.
        scales: the name of a float8 tensor's scales, or "none". By default they are looked for,
            and a float8 tensor that has none is refused.
        block: the rows and columns that share a scale, where the files leave that open.
        exist_ok: return the table of that name, if it has this tensor and these options. It then
            reads from `path`.
        moved: as exist_ok, for files that were copied, and so have a new time of modification. Only
            samples are compared, so a checkpoint that differs in a few rows would pass too.
        """
        options = _c.AttachOptions()
        _c.attach_options_init(byref(options), sizeof(options))
        if tensor is not None:
            options.tensor = _values.text("tensor", tensor)
        if scales is not None:
            options.scales = _values.text("scales", scales)
        if block is not None:
            options.block_rows, options.block_columns = (
                _values.integer("block", size, 1) for size in block
            )
        table_options = _options.table_options(None, optimizer, None, None, None, max_batch, None)
        table_options.exist_ok = _values.flag("exist_ok", exist_ok)
        options.table, options.moved = addressof(table_options), _values.flag("moved", moved)
        names = _values.text("the table's name", name), _values.path("path", path)
        table = c_void_p()
        self._handle.call(_c.attach, self._pointer, *names, byref(options), byref(table))
        return self._table_at(table.value or 0)

    def _check_unattached(self, path: Path) -> None:
        """Raise if a table is attached to the file at `path`, or to one in that folder."""
        self._handle.call(_c.check_unattached, self._pointer, _values.path("path", path))

    def __getitem__(self, name: str) -> Table:
        table = c_void_p()
        encoded = _values.text("the table's name", name)
        self._handle.call(_c.table_open, self._pointer, encoded, byref(table))
        return self._table_at(table.value or 0)

    def __contains__(self, name: str) -> bool:
        return name in self.tables

    def __iter__(self) -> Iterator[str]:
        return iter(self.tables)

    @property
    def tables(self) -> dict[str, Table]:
        """The tables by name, oldest first."""
        tables = {}
        for pointer in self._table_pointers():
            try:
                table = self._table_at(pointer)
            except NotFoundError:  # Another thread dropped it meanwhile.
                continue
            tables[table.name] = table
        return tables

    def drop_table(self, name: str) -> None:
        """Remove a table and its rows. Calls on it then raise NotFoundError."""
        self._handle.call(_c.table_drop, self._pointer, _values.text("the table's name", name))

    def _table_pointers(self) -> list[int]:
        count = c_size_t(64)
        while True:
            pointers = (c_void_p * count.value)()
            self._handle.call(_c.table_list, self._pointer, pointers, len(pointers), byref(count))
            if count.value <= len(pointers):
                return [pointer or 0 for pointer in pointers[: count.value]]

    def _forget_dropped_tables(self) -> None:
        """Prune the cache of definitions, which would grow as tables are created and dropped."""
        known = self._definitions
        self._definitions = {at: known[at] for at in self._table_pointers() if at in known}
        self._definition_limit = 2 * len(self._definitions) + 16

    def _table_at(self, pointer: int) -> Table:
        """Return the one live Table object for a C table, creating it if there is none."""
        table = self._tables.get(pointer)
        if table is not None:
            return table
        definition = self._definitions.get(pointer)
        if definition is None:
            if len(self._definitions) >= self._definition_limit:
                self._forget_dropped_tables()
            definition = self._handle.pinned(lambda: read_definition(self, pointer))
            self._definitions[pointer] = definition
        return self._tables.setdefault(pointer, Table(self, pointer, definition))

    def _call_features(
        self, function: Any, features: int | bytes, count: int, *results: object
    ) -> None:
        self._handle.call(function, self._pointer, features, count, *results)

    def commit(self, meta: bytes | bytearray | memoryview = b"") -> int:
        """Make all tables and `meta` durable atomically, and return the commit's number."""
        number, view = c_uint64(), _meta_array(meta)
        self._handle.call(_c.commit, self._pointer, address(view), len(view), byref(number))
        return number.value

    @property
    def meta(self) -> bytes:
        """The bytes that were passed to the last commit."""
        size = c_size_t()
        while True:
            buffer = create_string_buffer(size.value)
            self._handle.call(_c.get_meta, self._pointer, buffer, len(buffer), byref(size))
            if size.value <= len(buffer):
                return buffer.raw[: size.value]

    def tag(
        self,
        name: str,
        *,
        meta: bytes | bytearray | memoryview | None = None,
        commit: bool = True,
        temporary: bool = False,
    ) -> None:
        """Commit, and keep that commit by name. It replaces any version that has the name.

        No row is copied, but the version's files stay until `untag`.

        meta: the commit's meta. By default it keeps the last.
        commit: if False, the version holds the tables as they are now, durably, but a crash still
            reopens the last commit. The version then has only the meta that is given here.
        temporary: the version goes when this store closes, unless `keep` is called first.
        """
        options = _c.TagOptions()
        _c.tag_options_init(byref(options), sizeof(options))
        options.commit = _values.flag("commit", commit)
        options.temporary = _values.flag("temporary", temporary)
        if meta is not None:
            buffer = create_string_buffer(_meta_array(meta).tobytes())
            options.meta, options.meta_bytes = addressof(buffer), len(buffer) - 1
        self._handle.call(_c.tag, self._pointer, version_name(name), byref(options))

    def keep(self, name: str) -> None:
        """Make a temporary version permanent."""
        self._handle.call(_c.keep_version, self._pointer, version_name(name))

    def untag(self, name: str) -> None:
        """Remove a version, and free the disk that only it held."""
        self._handle.call(_c.untag, self._pointer, version_name(name))

    @property
    def versions(self) -> dict[str, Version]:
        """The versions by name, oldest first."""
        versions = {}

        def add(_context: object, pointer: Any) -> None:
            info = _c.VersionInfo.from_address(pointer)
            time = datetime.fromtimestamp(info.time_ns / 1e9, timezone.utc)
            versions[_c.text(info.name)] = Version(
                info.commit, time, info.bytes_held, info.temporary
            )

        self._handle.call(_c.list_versions, self._pointer, _c.OnVersion(add), None)
        return versions

    def rollback(self, name: str = "previous", tables: Iterable[str | Table] | None = None) -> None:
        """Make a new commit in which `tables` have a version's rows, optimizer state and steps.

        By default the whole store returns, with its meta, and tables that the version lacks are
        dropped. Tables are matched by name; a Table stays valid if it has the version's options.
        Every version stays, so a rollback can go forward again to a later one. With no name, it
        undoes the last `publish`.
        """
        names = table_names(tables)
        array = (c_char_p * len(names))(*names) if names else None
        self._handle.call_long(_c.rollback, self._pointer, version_name(name), array, len(names))

    def publish(self, build: Path, *, force: bool = False, pack: bool = True) -> None:
        """Make a new commit in which the tables of the store at `build` replace their namesakes.

        The last commit is kept as the version "previous". Unless `force` is set, it raises
        MismatchError for a table that is empty, has NaN or infinity, or has another dim, key type
        or type of value. With `pack`, a build with many keys in its log is published as a packed
        copy. The build is not changed, and may be deleted afterwards.
        """
        options = _c.PublishOptions()
        _c.publish_options_init(byref(options), sizeof(options))
        options.force = _values.flag("force", force)
        if not _values.flag("pack", pack):
            options.pack_above_rows = 2**64 - 1
        path = _values.path("build", build)
        self._handle.call_long(_c.publish, self._pointer, path, byref(options))

    def pack(self) -> None:
        """Move every row into packed files, whose keys take little RAM, and commit.

        It keeps the last meta. The tables then work as before, and open at once.
        """
        self._handle.call_long(_c.pack, self._pointer)

    def compact(self) -> None:
        """Reclaim the disk space of dead rows, and commit, keeping the last meta."""
        self._handle.call_long(_c.compact, self._pointer)

    def refresh(self) -> None:
        """Move a reader to the newest commit. For a writer it does nothing."""
        self._handle.call_long(_c.refresh, self._pointer)

    def reopen(self) -> None:
        """Refresh, even if the path now leads to another store. Then get its tables by name."""
        self._handle.call_long(_c.reopen, self._pointer)

    def snapshot(self, path: Path) -> None:
        """Commit, keeping the last meta, and make `path` a store of its own with that commit."""
        self._handle.call_long(_c.snapshot, self._pointer, _values.path("path", path))

    def export_delta(self, file: Path, since: Path) -> None:
        """Commit, keeping the last meta, and write the changes since the snapshot `since`."""
        paths = _values.path("file", file), _values.path("since", since)
        self._handle.call_long(_c.export_delta, self._pointer, *paths)

    def apply_delta(self, file: Path) -> None:
        """Apply a file from `export_delta`, and commit. The store must be at the delta's base."""
        self._handle.call_long(_c.apply_delta, self._pointer, _values.path("file", file))

    def check_health(self) -> None:
        """Raise if writes are paused or refused, damage is known, or background work is failing."""
        self._handle.call(_c.check_health, self._pointer)

    def stats(self) -> dict[str, Any]:
        """Return the fields of embtier_stats, and under "tiers" those of embtier_tier_stats."""
        stats, tier, tiers = _c.Stats(), _c.TierStats(), {}
        self._handle.call(_c.get_stats, self._pointer, byref(stats), sizeof(stats))
        for name in ("gpu", "dram", "pmem", "ssd"):
            number = _c.TIERS.index(name)
            try:
                self._handle.call(
                    _c.get_tier_stats, self._pointer, number, byref(tier), sizeof(tier)
                )
            except NotFoundError:
                continue
            tiers[name] = tier.as_dict()
        return {**stats.as_dict(), "tiers": tiers}


def _meta_array(meta: bytes | bytearray | memoryview) -> Array:
    try:
        return np.frombuffer(
            meta if isinstance(meta, bytes) else memoryview(meta).tobytes(), np.uint8
        )
    except TypeError:
        raise TypeError(f"meta must be bytes, not {type(meta).__name__}") from None
