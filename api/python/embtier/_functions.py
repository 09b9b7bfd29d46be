"""The calls that need no open store."""

from collections.abc import Callable, Iterable
from ctypes import byref, c_uint64, sizeof
from typing import Any

import numpy as np

from . import _c, _options, _values
from ._arrays import Array, address
from ._errors import CorruptError, Damage, check
from ._handle import interruptibly
from ._optimizers import Optimizer
from ._store import Policy
from ._values import Path, Size


def parse_size(size: Size) -> int:
    """The bytes in a size such as 4096, "512MiB" or "1.5GB"."""
    return _values.size("size", size)


def hash_strings(texts: str | bytes | Iterable[Any]) -> Array:
    """The int64 key of each text, in the shape given: XXH3-64 of its UTF-8 bytes."""
    if not isinstance(texts, str | bytes | list | tuple) and not hasattr(texts, "__array__"):
        texts = list(texts)
    array = np.asarray(texts, dtype=object)
    encoded = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
    for index, item in enumerate(encoded):
        if not isinstance(item, bytes):
            raise TypeError(f"text {index} must be a str or bytes, not {type(item).__name__}")
    offsets = np.zeros(len(encoded) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)), out=offsets[1:])
    keys = np.empty(array.shape, np.int64)
    check(_c.hash_texts(b"".join(encoded), address(offsets), keys.size, address(keys)))
    return keys


def dram_for_rows(
    rows: int,
    dim: int,
    optimizer: Optimizer | None = None,
    *,
    dtype: Any = None,
    max_batch: int | None = None,
    path: Path | None = ".",
    policy: Policy = "lfu",
    threads: int | None = None,
) -> int:
    """The `dram` at which a store caches that many rows of such a table, and takes its batches.

    path: None sizes a store in memory alone. Any other is not opened, and they all give the same.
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


def verify(path: Path, progress: Callable[[int, int], object] | None = None) -> None:
    """Check every row of the last commit, or raise a CorruptError whose `damage` lists the faults.

    It changes nothing, and may run beside a writer. progress(rows_done, rows_total) is called now
    and then, perhaps on another thread. What it raises stops the check, and is raised here.
    """
    encoded = _values.path("path", path)
    damage: list[Damage] = []
    failures: list[BaseException] = []

    def on_damage(_: int, pointer: Any) -> None:
        found = pointer.contents
        names = found.as_dict()
        keys = tuple(found.keys[: found.key_count])
        damage.append(
            Damage(names["file"], names["table"], names["cause"], keys, found.unnamed_rows)
        )

    def on_progress(_: int, done: int, total: int) -> None:
        try:
            if progress and not failures:
                progress(done, total)
        except BaseException as failure:  # ctypes would swallow it.
            failures.append(failure)

    options = _c.VerifyOptions()
    _c.verify_options_init(byref(options), sizeof(options))
    options.on_damage, options.on_progress = _c.OnDamage(on_damage), _c.OnProgress(on_progress)
    try:
        interruptibly(lambda: check(_c.verify(encoded, byref(options))), failures)
    except CorruptError as error:
        error.damage = damage
        raise
