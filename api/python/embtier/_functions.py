"""The public functions that need no open store."""

import os
from collections.abc import Callable, Iterable
from ctypes import byref, c_char_p, c_int64, c_uint32, c_uint64, sizeof
from typing import Any, TypeAlias

import numpy as np

from . import _arrays, _c, _ids, _options, _values
from ._arrays import Array, ArrayLike, address
from ._errors import CorruptError, Damage, check
from ._handle import interruptibly
from ._optimizers import Optimizer
from ._texts import Texts
from ._values import Path, Size

# A partitioner takes an int64 array of keys and the number of shards, and returns each key's shard.
Partitioner: TypeAlias = Callable[[Array, int], ArrayLike]
# A progress callback takes the number of rows done so far, and the total.
Progress: TypeAlias = Callable[[int, int], object]


def parse_size(size: Size) -> int:
    """Return the number of bytes in a size such as 4096, "512MiB" or "1.5GB"."""
    return _values.size("size", size)


def hash_strings(texts: str | bytes | Iterable[Any]) -> Array:
    """Return the int64 key of each text, in the shape given: the XXH3-64 of its UTF-8 bytes."""
    if not isinstance(texts, str | bytes | list | tuple) and not hasattr(texts, "__array__"):
        texts = list(texts)
    if (found := _ids.texts_of("texts", texts)) is None:  # They are empty, or of a wrong type.
        array = np.asarray(texts, dtype=object)
        found = Texts.of(array.ravel().tolist(), "texts"), array.shape
    return _ids.as_hashes(found[0].keys().reshape(found[1]))


def dram_for_rows(
    rows: int,
    dim: int,
    optimizer: Optimizer | None = None,
    *,
    dtype: Any = None,
    max_batch: int | None = None,
    path: Path | None = ".",
    policy: str = "lfu",
    threads: int | None = None,
) -> int:
    """Return the `dram` that a store needs to cache that many rows and to accept `max_batch`.

    path: None sizes an in-memory store. Any other value sizes a store on disk, and is not opened.
    """
    store = _options.store_options(path, policy, threads)
    table = _options.table_options(dim, optimizer, None, None, dtype, max_batch, None)
    dram = c_uint64()
    check(_c.dram_for_rows(byref(store), byref(table), _values.integer("rows", rows), byref(dram)))
    return dram.value


def restore(snapshot: Path, path: Path) -> None:
    """Make a new store at `path` from a snapshot, or from any store's last commit."""
    paths = _values.path("snapshot", snapshot), _values.path("path", path)
    interruptibly(lambda: check(_c.restore(*paths)))


def _view(pointer: int, ctype: Any, count: int) -> Array:
    """Return an array over the memory that C passed to a callback."""
    return np.ctypeslib.as_array((ctype * count).from_address(pointer))


def _find_damage(call: Any, path: Path, options: Any, progress: Progress | None) -> list[Damage]:
    """Run verify or repair, and return its findings. A CorruptError carries them too."""
    encoded = _values.path("path", path)
    damage: list[Damage] = []
    failures: list[BaseException] = []

    def on_damage(_: int, pointer: int) -> None:
        found = _c.Damage.from_address(pointer)
        names = found.as_dict()
        keys = (
            tuple(_view(found.keys, c_int64, found.key_count).tolist()) if found.key_count else ()
        )
        damage.append(
            Damage(names["file"], names["table"], names["cause"], keys, found.unnamed_rows)
        )

    def on_progress(_: int, done: int, total: int) -> None:
        try:
            if progress and not failures:
                progress(done, total)
        except BaseException as failure:  # ctypes would swallow an exception from a callback.
            failures.append(failure)

    options.on_damage, options.on_progress = _c.OnDamage(on_damage), _c.OnProgress(on_progress)
    try:
        interruptibly(lambda: check(call(encoded, byref(options))), failures)
    except CorruptError as error:
        error.damage = damage
        raise
    return damage


def verify(path: Path, progress: Progress | None = None, *, version: str | None = None) -> None:
    """Check every row of the last commit, or raise a CorruptError whose `damage` lists the faults.

    It changes nothing, and may run beside a writer. progress(rows_done, rows_total) is called
    periodically, possibly on another thread. If it raises, the check stops and raises that error.
    With `version`, it checks that version's rows instead.
    """
    options = _c.VerifyOptions()
    _c.verify_options_init(byref(options), sizeof(options))
    if version is not None:
        options.version = _values.text("the version's name", version)
    _find_damage(_c.verify, path, options, progress)


def repair(
    path: Path, progress: Progress | None = None, *, to_commit: int | None = None
) -> list[Damage]:
    """Rewrite a store's damaged files, remove the keys of lost rows, and return the findings.

    No writer may have the store open. `progress` is as for `verify`.
    to_commit: the commit to keep, if the newest is lost or the files of two stores are mixed. The
        files of all other commits are removed. Without it, such a store raises a CorruptError that
        lists the choices.
    """
    options = _c.RepairOptions()
    _c.repair_options_init(byref(options), sizeof(options))
    if to_commit is not None:
        options.to_commit = _values.integer("to_commit", to_commit)
    return _find_damage(_c.repair, path, options, progress)


def shard_keys(keys: ArrayLike, shards: int, partitioner: Partitioner | None = None) -> Array:
    """Return each key's shard, from 0 to shards - 1, in the shape given.

    The hash will never change, because stored shards depend on it. The keys of a text table are
    hash_strings(ids).
    partitioner: replaces the hash, as in `lambda keys, shards: keys % shards`.
    """
    shards = _values.integer("shards", shards, 1, 2**32 - 1)
    if _ids.texts_of("keys", keys) is not None:
        raise TypeError("keys must be integers; for a text table, pass embtier.hash_strings(ids)")
    wide = _arrays.keys(keys).astype(np.int64)  # This copies, so a partitioner may write to it.
    if partitioner is None or not wide.size:
        found = np.empty(wide.shape, np.uint32)
        check(_c.shard_keys(address(wide), wide.size, shards, address(found)))
        return found.astype(np.int64)
    given = np.asarray(partitioner(wide.ravel(), shards))
    if given.shape != (wide.size,) or given.dtype.kind not in "iub":
        raise TypeError(
            f"the partitioner gave {given.dtype} of shape {given.shape}, but must give an integer "
            f"for each of its {wide.size} keys"
        )
    if len(bad := np.flatnonzero((given < 0) | (given >= shards))):
        raise ValueError(
            f"the partitioner gave shard {given[bad[0]]} for key {wide.flat[bad[0]]}, but the "
            f"shards run from 0 to {shards - 1}"
        )
    return given.astype(np.int64).reshape(wide.shape)


def reshard(
    sources: Iterable[Path],
    into: Iterable[Path | None],
    partitioner: Partitioner | None = None,
    *,
    drop_meta: bool = False,
    partial: bool = False,
) -> None:
    """Redistribute the sources' last commits over new stores, with all their tables and state.

    into: a path for each new shard, in order of rank. A shard whose path is None is not made.
    partitioner: as for `shard_keys`. It may be called on another thread.
    drop_meta: leave the new stores without meta. Otherwise all sources that have meta must agree.
    partial: allow sources that are only some of the shards. Otherwise that is a MismatchError.
    """
    failures: list[BaseException] = []

    def paths(name: str, given: Iterable[Path | None]) -> Any:
        if isinstance(given, str | bytes | os.PathLike):
            raise TypeError(f"{name} must be a list of paths, not one path")
        encoded = [None if path is None else _values.path(name, path) for path in given]
        return (c_char_p * len(encoded))(*encoded), len(encoded)

    def partition(_: int, keys: int, count: int, shards: int, out: int) -> int:
        try:
            found = shard_keys(_view(keys, c_int64, count), shards, partitioner)
            _view(out, c_uint32, count)[:] = found
        except BaseException as failure:  # ctypes would swallow an exception from a callback.
            failures.append(failure)
        return bool(failures)

    options = _c.ReshardOptions()
    _c.reshard_options_init(byref(options), sizeof(options))
    options.drop_meta = _values.flag("drop_meta", drop_meta)
    options.partial = _values.flag("partial", partial)
    if partitioner is not None:
        options.partition = _c.Partition(partition)
    arguments = *paths("sources", sources), *paths("into", into), byref(options)
    interruptibly(lambda: check(_c.reshard(*arguments)), failures)
