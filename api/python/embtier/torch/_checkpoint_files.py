"""The file operations of `_checkpoints`, which describes the layout and its terms."""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from .. import CorruptError, LockedError, NotFoundError, Store
from .. import open as open_store
from .._files import sync

METADATA_FILE = "facts.json"


def version_of(piece: Path) -> str:
    return piece.name.replace("pending", "checkpoint")


def open_piece(piece: Path, options: dict[str, Any]) -> Store:
    """Open a piece's rows for reading, from whichever store has them."""
    if (piece / "store").exists():
        return open_store(piece / "store", **options)
    replaced = [path for _, path in reversed(replaced_stores(piece.parent))]
    for path in piece.parent / "live", *replaced:
        with suppress(NotFoundError):
            return open_store(path, version=version_of(piece), **options)
    raise NotFoundError(
        f"the rows of {piece} are gone: {piece.parent / 'live'} has no version "
        f"'{version_of(piece)}'; copy that store here too, or pass another number to open_store()"
    )


def replaced_stores(rank_dir: Path) -> list[tuple[tuple[int, int], Path]]:
    """Return the earlier live stores, oldest first, each with the two numbers of its name."""
    matches = ((re.fullmatch(r"replaced-(\d+)-(\d+)", x.name), x) for x in entries(rank_dir))
    return sorted(((int(match[1]), int(match[2])), path) for match, path in matches if match)


def retire(rank_dir: Path, newest: int) -> None:
    """Set a live store aside, until all checkpoints up to the number `newest` have been removed."""
    count = max((count for (_, count), _ in replaced_stores(rank_dir)), default=0) + 1
    (rank_dir / "live").rename(rank_dir / f"replaced-{newest:06}-{count}")
    sync(rank_dir)


@contextmanager
def locked(rank_dir: Path) -> Iterator[None]:
    """Lock a rank's directory, to keep other processes out until the live store is open."""
    descriptor = os.open(rank_dir, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LockedError(
                f"another process is opening {rank_dir}; the ranks of one run need "
                "ShardedCheckpoints"
            ) from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch_in(rank_dir: Path) -> Iterator[Path]:
    scratch = rank_dir / "scratch"
    if scratch.exists():
        shutil.rmtree(scratch)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch)


def entries(directory: Path) -> list[Path]:
    """List a directory, which may be absent.

    Path.glob would treat an unreadable directory as empty, and the run would restart from nothing.
    """
    try:
        return list(directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(rank_dir: Path, paths: list[Path]) -> None:
    with scratch_in(rank_dir) as scratch:
        for path in paths:
            path.rename(scratch / path.name)
        sync(rank_dir)


def read_metadata(piece: Path) -> dict[str, Any]:
    """Return a piece's facts.json, or {} if there is none, as in an unsharded checkpoint."""
    try:
        return dict(json.loads((piece / METADATA_FILE).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise CorruptError(
            f"{piece / METADATA_FILE} is damaged: {error}; copy another rank's"
        ) from None


def write_state(state: dict[str, Any], path: Path) -> None:
    torch.save(state, path)
    sync(path)
    try:  # Find out now whether the file loads, and not when a run must resume from it.
        torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except UnpicklingError as error:
        raise TypeError(
            "the state holds an object that torch.load would refuse, as it does NumPy's; save only "
            "Python numbers, strings, tensors, and lists and dicts of them, or see "
            "torch.serialization.add_safe_globals"
        ) from error


def read_state(path: Path) -> Any:
    # torch.load does not check the archive's checksums.
    try:
        with zipfile.ZipFile(path) as archive:
            fault = archive.testzip() and "it fails its checksum"
    except (zipfile.BadZipFile, FileNotFoundError) as error:
        fault = str(error)
    if fault:
        raise CorruptError(f"{path} is damaged: {fault}; pass an earlier number to open_store()")
    return torch.load(path, map_location="cpu", weights_only=True)
