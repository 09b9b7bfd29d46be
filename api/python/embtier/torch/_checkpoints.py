"""Checkpoints that hold a store and the dense state together.

    directory/live/                       the store that training works on
    directory/checkpoint-000007/store/    a snapshot of it, made of hard links
    directory/checkpoint-000007/state.pt  the rest, for torch.load
    directory/scratch/                    whatever is half made or half deleted

A checkpoint comes and goes by one rename, so a crash leaves it whole or absent.
"""

from __future__ import annotations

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

from .. import CorruptError, ExistsError, NotFoundError, Store, restore
from .. import open as open_store
from ._layer import layers_of

MARKER = "embtier-checkpoints"


class Checkpoints:
    """Saves tables and dense state as one, and keeps the last `keep` checkpoints (None: all).

    A run starts and resumes by the same lines::

        checkpoints = Checkpoints("run")
        with checkpoints.open_store(dram="4GiB") as store:
            model = Model(store)  # With create_table(..., exist_ok=True).
            step = checkpoints.load(model=model).get("step", 0)
            ...
            checkpoints.save(model=model, step=step)
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int | None = 3) -> None:
        if keep is not None and (not isinstance(keep, int) or keep < 1):
            raise ValueError(f"keep is {keep!r}, but must be at least 1, or None to keep all")
        self.directory = Path(directory).absolute()
        self.keep = keep
        self._store: Store | None = None
        self._opened: int | None = None
        self._needs_load = False
        self._passed_over: set[str] = (
            set()
        )  # Objects of the opened checkpoint that were not loaded.

    @property
    def numbers(self) -> list[int]:
        """Those of the checkpoints that exist, oldest first. The first ever is 1."""
        names = (path.name for path in self.directory.glob("checkpoint-*"))
        matches = (re.fullmatch(r"checkpoint-(\d{6,})", name) for name in names)
        return sorted(int(match[1]) for match in matches if match)

    def open_store(self, number: int | None = None, **options: Any) -> Store:
        """Open the store as it was at a checkpoint: by default the newest, or empty if none exists.

        Whatever an earlier run did after its last `save` is discarded, as its dense weights were.
        The options are those of `embtier.open`. With readonly=True nothing changes, so that works
        beside a run.
        """
        numbers = self.numbers
        if number is None and numbers:
            number = numbers[-1]
        elif number not in numbers and (number is not None or options.get("readonly")):
            raise NotFoundError(
                f"{self.directory} has no checkpoint {number or 'yet'}; it has {numbers}"
            )
        if options.get("readonly"):
            assert number is not None
            store = open_store(self._path(number) / "store", **options)
        else:
            store = open_store(self._rewind(number, options), **options)
        self._store, self._opened, self._needs_load = store, number, number is not None
        self._passed_over = set()
        return store

    def load(self, **objects: Any) -> dict[str, Any]:
        """Load the opened checkpoint into objects with a load_state_dict, by the names they had.

        It gives the plain values that were saved beside them, or {} if there was no checkpoint.
        It also sets PyTorch's CPU random generator to where it stood.
        """
        self._check(objects)
        for name, each in objects.items():
            if not hasattr(each, "load_state_dict"):
                raise TypeError(f"{name} has no load_state_dict; load() returns the plain values")
        if self._opened is None:
            return {}
        if self._opened not in self.numbers:
            raise NotFoundError(
                f"checkpoint {self._opened} has been removed since it was opened; call "
                f"open_store() again for one of {self.numbers}, or have the run keep more"
            )
        state = _read(self._path(self._opened) / "state.pt")
        if unknown := [name for name in objects if name not in state["objects"]]:
            raise KeyError(
                f"checkpoint {self._opened} has no {unknown}; it has {list(state['objects'])}"
            )
        for name, each in objects.items():
            each.load_state_dict(state["objects"][name])
        torch.set_rng_state(state["random"])
        if self._needs_load:
            self._needs_load, self._passed_over = False, set(state["objects"])
        self._passed_over -= objects.keys()
        return dict(state["values"])

    def save(self, **things: Any) -> int:
        """Make a checkpoint of the store and these things, between steps, and give its number.

        A thing with a state_dict is saved by that. Any other is a plain value, such as a number, a
        tensor or a list of them.
        """
        store = self._check(things)
        if store.readonly:
            raise RuntimeError("the store was opened with readonly=True, so nothing can be saved")
        models = {name for name, each in things.items() if isinstance(each, torch.nn.Module)}
        if self._needs_load or models & self._passed_over:
            raise RuntimeError(
                f"the rows are those of checkpoint {self._opened}, but its dense state was never "
                "loaded; pass the model to load() after building it"
            )
        state: dict[str, Any] = {"objects": {}, "values": {}, "random": torch.get_rng_state()}
        for name, each in things.items():
            if hasattr(each, "state_dict"):
                state["objects"][name] = each.state_dict()
            else:
                state["values"][name] = each

        number = max(self.numbers, default=0) + 1
        with self._scratch() as scratch:
            (new := scratch / "new").mkdir()
            _write(state, new / "state.pt")
            store.snapshot(new / "store")
            _sync(new)
            new.rename(self._path(number))
            _sync(self.directory)
            for old in self.numbers[: -self.keep] if self.keep else ():
                self._path(old).rename(scratch / str(old))
            _sync(self.directory)
        self._opened = number
        return number

    def _path(self, number: int) -> Path:
        return self.directory / f"checkpoint-{number:06}"

    def _check(self, things: dict[str, Any]) -> Store:
        if self._store is None:
            raise RuntimeError("call open_store() first, and build the model on that store")
        for name, each in things.items():
            for layer in layers_of(each) if isinstance(each, torch.nn.Module) else ():
                if layer._layout.store is not self._store:
                    raise ValueError(
                        f"table '{layer._layout.tables[0].name}' of {name} is not in the store "
                        "that open_store() gave, so no checkpoint would hold its rows"
                    )
        return self._store

    def _rewind(self, number: int | None, options: dict[str, Any]) -> Path:
        """Put the live store back to a checkpoint, or to nothing."""
        self.directory.mkdir(parents=True, exist_ok=True)
        if not (self.directory / MARKER).exists():
            if any(self.directory.iterdir()):
                raise FileExistsError(
                    f"{self.directory} holds other files; give Checkpoints a directory of its own"
                )
            (self.directory / MARKER).touch()
            _sync(self.directory)
            _sync(self.directory.parent)
        live = self.directory / "live"
        # Raises if an option is bad or a run has it open. A damaged one is replaced like any other.
        trial: dict[str, Any] = options | {"create": False, "max_batch": 0}
        with suppress(NotFoundError, CorruptError, ExistsError):
            open_store(live, **trial).abandon()
        with self._scratch() as scratch:
            if number is not None:
                restore(self._path(number) / "store", scratch / "new")
            if live.exists():
                live.rename(scratch / "old")
            if number is not None:
                (scratch / "new").rename(live)
        return live

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        scratch = self.directory / "scratch"
        if scratch.exists():
            shutil.rmtree(scratch)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch)


def _write(state: dict[str, Any], path: Path) -> None:
    torch.save(state, path)
    _sync(path)
    try:  # Now, and not when the run depends on it.
        torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except UnpicklingError as error:
        raise TypeError(
            "the state holds an object that torch.load would refuse, as it does NumPy's; save only "
            "Python numbers, strings, tensors, and lists and dicts of them, or see "
            "torch.serialization.add_safe_globals"
        ) from error


def _read(path: Path) -> Any:
    # torch.load does not check the archive's checksums.
    try:
        with zipfile.ZipFile(path) as archive:
            fault = archive.testzip() and "it fails its checksum"
    except (zipfile.BadZipFile, FileNotFoundError) as error:
        fault = str(error)
    if fault:
        raise CorruptError(f"{path} is damaged: {fault}; pass an earlier number to open_store()")
    return torch.load(path, map_location="cpu", weights_only=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
