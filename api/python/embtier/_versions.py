"""The versions that state dicts name: how long they stay, and which of them some files still use.

Here a state dict is PyTorch's, or the weights of a Keras model. Its version is called
"state-dict-ID". In a store of sharded tables it is "state-dict-ID-N", as torch/_sharded_versions.py
explains.
"""

from __future__ import annotations

import bz2
import gzip
import hashlib
import json
import lzma
import os
import re
import secrets
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from ._client import RemoteStore
from ._errors import Error, NotFoundError
from ._remote_table import RemoteTable
from ._store import Store
from ._table import Table

PREFIX = "state-dict-"
NAME = re.compile(rf"({PREFIX}[0-9a-f]{{16}})(?:-(\d+))?")
# A file of a version's name and this suffix, in the store's directory, asks for its removal.
UNUSED_SUFFIX = ".unused"

_REFERENCE = re.compile(rb'\{"version": "([^"]{1,64})"')
_READ_BYTES = 1 << 22
# The function that reads a compressed file, by the file's first three bytes.
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}


def new_id() -> str:
    return PREFIX + secrets.token_hex(8)


def id_of(name: str) -> str | None:
    """Return the name without its number, or None if no state dict made that version."""
    match = NAME.fullmatch(name)
    return match[1] if match else None


def options_digest(table: Table | RemoteTable) -> str:
    """Return a digest of the table's name and of the options that it was created with.

    Saved models hold it, so it must never change. Options that are 0 are left out, so that a new
    one can be added. A table on servers differs from the local table that is one of its shards.
    """
    plain = "name", "dim", "dtype", "key_type", "seed", "admit_after", "max_rows", "expire_after"
    options = {name: getattr(table, name) for name in plain}
    options["is_remote"] = isinstance(table, RemoteTable)
    for name in "optimizer", "initializer":
        options[name] = type(settings := getattr(table, name)).__name__
        options |= {f"{name}.{key}": value for key, value in asdict(settings).items()}
    text = json.dumps({name: value for name, value in options.items() if value}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Hold:
    """A version that the entries of a state dict, and of its copies, keep alive."""

    def __init__(self, store: Store | RemoteStore, name: str) -> None:
        self.store, self.name = store, name
        holds.add(self)

    def save(self) -> None:
        """Keep the version until the user removes it."""
        raise NotImplementedError


holds: weakref.WeakSet[Hold] = weakref.WeakSet()


class LocalHold(Hold):
    """A temporary version of the store's present rows. Unless it is saved, it goes with this."""

    def __init__(self, store: Store) -> None:
        remove_unused(store)
        name = new_id()
        store.tag(name, commit=False, temporary=True)
        super().__init__(store, name)
        self._is_permanent = False
        self._finalizer = weakref.finalize(self, _release, store, name)
        store._before_close.add(_outlast_the_store)

    def save(self) -> None:
        self.make_permanent()
        self._finalizer.detach()

    def make_permanent(self) -> None:
        if not self._is_permanent:
            self.store.keep(self.name)
            self._is_permanent = True


class RemoteHold(Hold):
    """A temporary version on every server. Unless it is saved, it goes with this."""

    def __init__(self, store: RemoteStore) -> None:
        name = new_id()
        store.tag(name, commit=False, temporary=True)
        super().__init__(store, name)
        self._finalizer = weakref.finalize(self, _release_remote, store, name, os.getpid())

    def save(self) -> None:
        if self._finalizer.alive:
            self.store.keep(self.name)
            self._finalizer.detach()


def _release_remote(store: RemoteStore, name: str, process: int) -> None:
    with suppress(Error, OSError):  # A server that has stopped has dropped the version.
        if process == os.getpid():
            store.untag(name)


def _outlast_the_store(store: Store, _commits: bool) -> None:
    """Keep the versions of the state dicts that exist, since they may be saved after the close."""
    for hold in list(holds):
        if isinstance(hold, LocalHold) and hold.store is store:
            with suppress(Error):  # Saving that state dict will then raise.
                hold.make_permanent()


def _release(store: Store, name: str) -> None:
    if store._handle.inherited:
        return
    # The garbage collector may run in a callback from the engine, which then holds its locks.
    if store._handle.is_in_a_call():
        threading.Thread(target=_release, args=(store, name)).start()
        return
    try:
        store.untag(name)
    except NotFoundError:
        pass
    except Error:  # The store is closed. Opening it again could take minutes.
        with suppress(OSError):
            Path(str(store.path), name + UNUSED_SUFFIX).touch()


def remove_unused(store: Store | RemoteStore) -> None:
    """Remove the versions of state dicts that outlasted their store, and were never saved."""
    if store.path and not store.readonly:
        for note in Path(store.path).glob(f"{PREFIX}*{UNUSED_SUFFIX}"):
            with suppress(NotFoundError):
                store.untag(note.stem)
            note.unlink(missing_ok=True)


def saved_versions(
    store: Store | RemoteStore, path: str | os.PathLike[str], *more: str
) -> list[str]:
    """Return the store's versions that hold the rows of the checkpoints in some files or folders.

    It searches the files' bytes, so it reads those of torch.save, safetensors,
    torch.distributed.checkpoint and Keras alike, also inside zip, gzip, bzip2 and xz.
    """
    files = (file for each in (path, *more) for file in _files(Path(each), store))
    used = {id_of(name) or name for file in files for name in _names_in(file)}
    return [name for name in store.versions if (id_of(name) or name) in used]


def prune_versions(
    store: Store | RemoteStore, path: str | os.PathLike[str], *more: str
) -> list[str]:
    """Remove the versions of saved state dicts, except those that these files or folders use.

    Name every place that has a checkpoint to keep: the others will no longer load. It leaves the
    versions that you tagged, and those of state dicts in memory. It returns the removed names.
    """
    in_memory = [hold.name for hold in list(holds)]
    kept = {None, *map(id_of, in_memory)}
    # Before a trainer's first save there is nothing to remove, and its folder may not exist.
    if not kept.issuperset(map(id_of, store.versions)):
        kept.update(map(id_of, saved_versions(store, path, *more)))
    removed = [name for name in store.versions if id_of(name) not in kept]
    for name in removed:
        store.untag(name)
    return removed


def _names_in(file: Path) -> Iterator[str]:
    """Yield the versions that a file names, as it is and once it is decompressed."""
    with open(file, "rb") as opened:
        opener = _OPENERS.get(opened.read(3))
        opened.seek(0)
        yield from _search(opened)
    # A file may only look compressed, or be cut short. Then it has no more to give.
    with suppress(EOFError, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zlib.error):
        if opener:
            with opener(file) as opened:
                yield from _search(opened)
        elif zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    if member.compress_type != zipfile.ZIP_STORED:
                        with archive.open(member) as unpacked:
                            yield from _search(unpacked)


def _search(stream: IO[bytes]) -> Iterator[str]:
    data = b""
    while more := stream.read(_READ_BYTES):
        data = data[-128:] + more  # A name may span two reads.
        yield from (name.decode(errors="replace") for name in _REFERENCE.findall(data))


def _files(path: Path, store: Store | RemoteStore) -> Iterator[Path]:
    """Yield the files under a path, without the store's own. An absent or closed folder raises."""
    if not path.exists():
        raise FileNotFoundError(
            f"'{path}' does not exist, so it names no version; correct the path, or make the "
            "folder if there is no checkpoint to keep"
        )
    if not path.is_dir():
        yield path
    elif not (store.path and path.samefile(store.path)):
        for child in path.iterdir():
            if child.is_file() or child.is_dir():
                yield from _files(child, store)
