"""Checkpoints that save a store and the dense state atomically, and their layout on disk.

    directory/live/                       the store, with a version for each checkpoint
    directory/checkpoint-000007/state.pt  the dense state of the version checkpoint-000007
    directory/replaced-000005-1/          an earlier live store, kept for checkpoints up to 5
    directory/scratch/                    anything that is being created or deleted

A checkpoint's version is tagged first. It is then created or deleted by one rename of its folder,
so a crash leaves it complete or absent.

Resuming rolls the live store back. Only rows from elsewhere replace that store: those of another
number of ranks, and those of a checkpoint that has a store of its own in checkpoint-000007/store/,
as release 0.1 wrote them.

With several ranks, each has that layout under directory/rank-R/, which other hosts need not see.
One rank's part of a checkpoint is its *piece*. Saving is a two-phase commit: each piece is named
pending-000007 until all ranks have made theirs durable, so a checkpoint is complete as soon as any
rank has renamed its piece. A piece's facts.json holds the number of ranks, and an id that
distinguishes it from the pieces of a failed attempt.

With tables on servers there is no live store. The versions are on the servers, where rank 0 looks
after them, and their names end with the random id in directory/servers.id.
"""

from __future__ import annotations

import json
import os
import re
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from .. import (
    CorruptError,
    ExistsError,
    MismatchError,
    NotFoundError,
    RemoteStore,
    Store,
    UnsupportedError,
    connect,
    hash_strings,
)
from .. import open as open_store
from .._files import sync
from .._functions import Partitioner, reshard
from ._checkpoint_files import (
    METADATA_FILE,
    entries,
    locked,
    open_piece,
    read_metadata,
    read_state,
    remove,
    replaced_stores,
    retire,
    scratch_in,
    version_of,
    write_state,
)
from ._layer import Layer, layers_of
from ._ranks import Group, Ranks, ranks_of
from ._sharded import Sharded
from ._state import as_checkpoint

MARKER = "embtier-checkpoints"  # It is empty. A later layout will write its number there.
SERVERS_FILE = "servers.id"


class Checkpoints:
    """Saves tables and dense state atomically, and keeps the last `keep` checkpoints (None: all).

    The same lines start a run and resume it::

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
        if os.path.isfile(marker := self.directory / MARKER) and marker.stat().st_size:
            raise UnsupportedError(f"{self.directory} has a newer layout; upgrade embtier")
        self.keep = keep
        self._ranks, self._rank_dir = Ranks(), self.directory
        self._partitioner: Partitioner | None = None
        self._store: Store | RemoteStore | None = None
        self._suffix = ""  # What follows the number in the names of the versions.
        # The piece of the opened checkpoint from which this rank loads its dense state.
        self._piece = self.directory
        self._is_resharded = False
        self._opened: int | None = None
        self._needs_load = False
        # The names of the opened checkpoint's objects that load() has not been given.
        self._not_loaded: set[str] = set()

    @property
    def numbers(self) -> list[int]:
        """The numbers of the checkpoints that exist, oldest first. Numbering starts at 1."""
        return sorted({number for number, _ in self._list(self._rank_dirs(), "checkpoint")})

    def open_store(self, number: int | None = None, **options: Any) -> Store:
        """Open the store as it was at a checkpoint: by default the newest, or empty if none exists.

        The rows must match the saved dense weights, so what an earlier run committed after its last
        `save` is set aside, as the version "unsaved-COMMIT". The last `keep` of those stay.

        The options are those of `embtier.open`. With readonly=True nothing on disk changes, so that
        is safe while another process trains.
        """
        if "mode" in options or "version" in options:
            raise TypeError("open_store() takes no mode or version; give it a checkpoint's number")
        with ExitStack() as held:
            with self._ranks.failing_together("open_store()"):
                if not options.get("readonly"):
                    self._prepare_and_lock(held)
            return self._open(number, options)

    def connect(
        self, servers: Sequence[str], number: int | None = None, **options: Any
    ) -> RemoteStore:
        """Connect to parameter servers, and return them to a checkpoint: by default the newest.

        If there is none, they return to what they held when this directory first connected. What
        they hold now is set aside first, as the version "unsaved-ID". This affects all their
        clients, so one job should call it, before its other workers start.

        The options are those of `embtier.connect`.
        """
        ranks = self._ranks
        with ExitStack() as held:
            with ranks.failing_together("connect()"):
                self._prepare_and_lock(held)
                store = connect(servers, **options)
            number, _, pieces, _ = self._choose(number, readonly=False)
            with ranks.failing_together():
                suffix = self._roll_back_servers(store, number) if ranks.rank == 0 else ""
        self._adopt(store, number, pieces, ranks.gather_objects(suffix)[0])
        return store

    def _roll_back_servers(self, store: RemoteStore, number: int | None) -> str:
        """Return the suffix of this directory's versions."""
        file = self.directory / SERVERS_FILE
        if not file.exists():
            if number is not None:
                raise MismatchError(
                    f"the checkpoints in {self.directory} are not of servers; open them with "
                    "open_store(), or use another directory"
                )
            suffix = f"-{secrets.token_hex(4)}"
            store.tag(f"start{suffix}")
            with scratch_in(self._rank_dir) as scratch:
                (scratch / SERVERS_FILE).write_text(suffix)
                sync(scratch / SERVERS_FILE)
                (scratch / SERVERS_FILE).rename(file)
            sync(self.directory)
            return suffix
        suffix = file.read_text()
        version = f"start{suffix}" if number is None else f"checkpoint-{number:06}{suffix}"
        if version not in store.versions:
            raise NotFoundError(
                f"the rows of {self.directory} are in the version '{version}', which not all of "
                f"{store.servers} have; start the servers on the stores that this run used, or "
                "begin a new run in another directory"
            )
        store.tag(f"unsaved{suffix}")
        store.rollback(version)
        return suffix

    def _choose(
        self, number: int | None, readonly: bool
    ) -> tuple[int | None, dict[str, Any], list[Path], int]:
        """Return the number, metadata and pieces of the checkpoint to open, and the last number."""
        ranks = self._ranks
        finished = self._finished()
        if number is None and finished:
            number = max(finished)
        elif number not in finished and (number is not None or readonly):
            raise NotFoundError(
                f"{self.directory} has no checkpoint {number or 'yet'}; it has {sorted(finished)}"
            )
        metadata = {} if number is None else finished[number]
        with ranks.failing_together():
            if not readonly:
                self._finish_renames(finished)
        with ranks.failing_together():
            pieces = [] if number is None else self._pieces(number, metadata)
        self._is_resharded = metadata.get("ranks", 1) != ranks.size
        return number, metadata, pieces, max(finished, default=0)

    def _adopt(
        self, store: Store | RemoteStore, number: int | None, pieces: list[Path], suffix: str = ""
    ) -> None:
        self._piece, self._suffix = pieces[0] if pieces else self.directory, suffix
        self._store, self._opened, self._needs_load = store, number, number is not None
        self._not_loaded = set()

    def _open(self, number: int | None, options: dict[str, Any]) -> Store:
        readonly, ranks = bool(options.get("readonly")), self._ranks
        if (self.directory / SERVERS_FILE).exists():
            raise MismatchError(
                f"the rows of {self.directory} are on servers; call connect() in place of "
                "open_store()"
            )
        number, metadata, pieces, newest = self._choose(number, readonly)
        if readonly and self._is_resharded:
            raise MismatchError(
                f"checkpoint {number} is of {len(pieces)} ranks, so {ranks.size} cannot read it in "
                "place; open it without readonly=True, or join its stores with 'embtier reshard'"
            )
        with ExitStack() as on_failure:
            if readonly:
                with ranks.failing_together():
                    store = on_failure.enter_context(open_piece(pieces[0], options))
            else:
                store = self._resume(pieces, metadata, newest, options, on_failure)
            on_failure.pop_all()
        self._adopt(store, number, pieces)
        return store

    def load(self, **objects: Any) -> dict[str, Any]:
        """Call load_state_dict on each object, with the state that was saved under its name.

        It returns the plain values that were saved with them, or {} if there was no checkpoint. It
        also restores PyTorch's CPU random number generator.
        """
        with self._ranks.failing_together("load()"):
            return self._load(objects)

    def _load(self, objects: dict[str, Any]) -> dict[str, Any]:
        store = self._check(objects)
        for name, each in objects.items():
            if not hasattr(each, "load_state_dict"):
                raise TypeError(f"{name} has no load_state_dict; load() returns the plain values")
        if self._opened is None:
            return {}
        if not self._piece.exists():
            raise NotFoundError(
                f"checkpoint {self._opened} has been removed since it was opened; call "
                f"open_store() again for one of {self.numbers}, or have the run keep more"
            )
        state = read_state(self._piece / "state.pt")
        if unknown := [name for name in objects if name not in state["objects"]]:
            raise KeyError(
                f"checkpoint {self._opened} has no {unknown}; it has {list(state['objects'])}"
            )
        # open_store() has brought the rows back already.
        is_fresh = self._needs_load or self._not_loaded >= objects.keys()
        with as_checkpoint(store, self._piece.name) if is_fresh else nullcontext():
            for name, each in objects.items():
                each.load_state_dict(state["objects"][name])
        # After a reshard all ranks read rank 0's state, and would draw the same random numbers.
        if not self._is_resharded:
            torch.set_rng_state(state["random"])
        if self._needs_load:
            self._needs_load, self._not_loaded = False, set(state["objects"])
        self._not_loaded -= objects.keys()
        return dict(state["values"])

    def save(self, **things: Any) -> int:
        """Save the store and the arguments as a checkpoint, and return its number.

        Call it between steps. An argument that has a state_dict method is saved through that. Any
        other must be a plain value, such as a number, a tensor or a list of them.
        """
        ranks = self._ranks
        with ranks.failing_together("save()"):
            store = self._check(things)
        numbers = sorted(self._finished())
        number = max(numbers, default=0) + 1
        name = f"checkpoint-{number:06}"
        with ranks.failing_together(), as_checkpoint(store, name + self._suffix):
            state = self._state(store, things)
        meta = store.meta if isinstance(store, Store) else b""
        ids, metas = zip(
            *ranks.gather_objects((secrets.token_hex(8), int(hash_strings(meta)))),
            strict=True,
        )
        metadata = {"ranks": ranks.size, "id": ids[0], "same_meta": len(set(metas)) == 1}
        pending = self._rank_dir / f"pending-{number:06}"
        with ranks.failing_together(), scratch_in(self._rank_dir) as scratch:
            (new := scratch / "new").mkdir()
            write_state(state, new / "state.pt")
            if self._rank_dir != self.directory:
                (new / METADATA_FILE).write_text(json.dumps(metadata))
                sync(new / METADATA_FILE)
            if self._keeps_versions:
                store.tag(name + self._suffix)
            sync(new)
            if pending.exists():
                pending.rename(scratch / "failed")
            new.rename(pending)
            sync(self._rank_dir)
        with ranks.failing_together():
            piece = pending.rename(self._rank_dir / name)
            sync(self._rank_dir)
        self._opened, self._piece, self._is_resharded = number, piece, False
        with ranks.failing_together():
            self._keep_only(store, [*numbers, number][-self.keep if self.keep else 0 :])
        return number

    @property
    def _keeps_versions(self) -> bool:
        return isinstance(self._store, Store) or self._ranks.rank == 0

    def _state(self, store: Store | RemoteStore, things: dict[str, Any]) -> dict[str, Any]:
        if store.readonly:
            raise RuntimeError("the store was opened with readonly=True, so nothing can be saved")
        models = {name for name, each in things.items() if isinstance(each, torch.nn.Module)}
        if self._needs_load or models & self._not_loaded:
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
        return state

    def _check(self, things: dict[str, Any]) -> Store | RemoteStore:
        if self._store is None:
            raise RuntimeError("call open_store() first, and build the model on that store")
        for name, each in things.items():
            for layer in layers_of(each) if isinstance(each, torch.nn.Module) else ():
                if layer._layout.store is not self._store:
                    raise ValueError(
                        f"table '{layer._layout.tables[0].name}' of {name} is not in the store "
                        "that open_store() gave, so no checkpoint would hold its rows"
                    )
                if isinstance(self._store, Store):
                    self._check_layer(layer)
        return self._store

    def _check_layer(self, layer: Layer) -> None:
        ranks, partitioner = Ranks(), None
        if isinstance(layer, Sharded):
            ranks, partitioner = layer._ranks, layer._partitioner
        is_alone = ranks.size == self._ranks.size == 1
        if not is_alone and (ranks is not self._ranks or partitioner != self._partitioner):
            raise ValueError(
                f"table '{layer._layout.tables[0].name}' is not sharded as these checkpoints are; "
                "use ShardedCheckpoints with sharded layers, and give them all the same group and "
                "partitioner"
            )

    def _rank_dirs(self) -> list[Path]:
        """Return every directory that may hold pieces. An unsharded run uses the top directory."""
        ranks = (path for path in entries(self.directory) if path.name.startswith("rank-"))
        return [self.directory, *ranks]

    def _own_rank_dirs(self) -> list[Path]:
        """Return the directories that this rank maintains.

        Rank 0 also maintains those that an earlier run with other ranks left behind.
        """
        if self._ranks.rank > 0:
            return [self._rank_dir]
        others = {f"rank-{rank}" for rank in range(1, self._ranks.size)}
        return [
            rank_dir
            for rank_dir in self._rank_dirs()
            if rank_dir == self.directory or rank_dir.name not in others
        ]

    @staticmethod
    def _list(rank_dirs: list[Path], kinds: str) -> list[tuple[int, Path]]:
        paths = (path for rank_dir in rank_dirs for path in entries(rank_dir))
        matches = ((re.fullmatch(rf"(?:{kinds})-(\d{{6,}})", path.name), path) for path in paths)
        return [(int(match[1]), path) for match, path in matches if match]

    def _finished(self) -> dict[int, dict[str, Any]]:
        """Return the metadata of each complete checkpoint that any rank can see, by number."""
        with self._ranks.failing_together():
            seen = {
                n: read_metadata(path) for n, path in self._list(self._rank_dirs(), "checkpoint")
            }
        return {
            n: metadata for each in self._ranks.gather_objects(seen) for n, metadata in each.items()
        }

    def _finish_renames(self, finished: dict[int, dict[str, Any]]) -> None:
        """Rename the pieces of complete checkpoints that a crashed rank left as pending.

        Otherwise `numbers`, and a glob in a shell, would miss them.
        """
        for number, path in self._list(self._own_rank_dirs(), "pending"):
            if (metadata := finished.get(number)) and read_metadata(path) == metadata:
                path.rename(path.with_name(f"checkpoint-{number:06}"))
                sync(path.parent)

    def _pieces(self, number: int, metadata: dict[str, Any]) -> list[Path]:
        """Return this rank's piece, or every piece if the number of ranks has changed."""
        if not metadata:
            return [self.directory / f"checkpoint-{number:06}"]
        pieces = []
        is_same = metadata["ranks"] == self._ranks.size
        for rank in [self._ranks.rank] if is_same else range(metadata["ranks"]):
            rank_dir = self.directory / f"rank-{rank}"
            paths = (rank_dir / f"{kind}-{number:06}" for kind in ("checkpoint", "pending"))
            if (
                piece := next((path for path in paths if read_metadata(path) == metadata), None)
            ) is None:
                raise NotFoundError(
                    f"checkpoint {number} is of {metadata['ranks']} ranks, but {rank_dir} lacks "
                    "its piece; start each rank on the host that it had, or copy or mount that "
                    "directory here"
                )
            pieces.append(piece)
        return pieces

    def _prepare_and_lock(self, held: ExitStack) -> None:
        """Create or check the directory, and lock this rank's part of it until `held` closes."""
        self.directory.mkdir(parents=True, exist_ok=True)
        if not (self.directory / MARKER).exists():
            # The marker is tested again, because another rank may have just created it and then its
            # own files.
            if any(self.directory.iterdir()) and not (self.directory / MARKER).exists():
                raise FileExistsError(
                    f"{self.directory} holds other files; give Checkpoints a directory of its own"
                )
            (self.directory / MARKER).touch()
            sync(self.directory)
            sync(self.directory.parent)
        self._rank_dir.mkdir(exist_ok=True)
        sync(self.directory)
        held.enter_context(locked(self._rank_dir))
        # A run with another number of ranks may still have one of these stores open.
        for rank_dir in self._own_rank_dirs():
            if rank_dir != self._rank_dir:
                with suppress(NotFoundError, CorruptError, ExistsError):
                    open_store(rank_dir / "live", create=False, max_batch=0).abandon()

    def _resume(
        self,
        pieces: list[Path],
        metadata: dict[str, Any],
        newest: int,
        options: dict[str, Any],
        on_failure: ExitStack,
    ) -> Store:
        """Return the live store with the rows of a checkpoint, or empty if there are no pieces."""
        ranks, live = self._ranks, self._rank_dir / "live"
        version = version_of(pieces[0]) if pieces else None
        options = options | {"create": True}
        store, is_blank = None, False
        # A live store too damaged to open is replaced, if there is a checkpoint to replace it with.
        damage = (CorruptError, ExistsError) if pieces else ()
        with ExitStack() as cleanup:
            with ranks.failing_together():
                with suppress(*damage):
                    store = on_failure.enter_context(open_store(live, **options))
                scratch = cleanup.enter_context(scratch_in(self._rank_dir))
            with ranks.failing_together():
                is_own = not pieces or (
                    pieces[0].parent == self._rank_dir and not self._is_resharded
                )
                if store and is_own and version in (None, *store.versions):
                    self._roll_back(store, version)
                else:
                    if store:
                        is_blank = not store.tables and not store.versions
                        store.abandon()
                    self._gather(pieces, metadata, scratch)
            # No rank reads another's stores from here on.
            with ranks.failing_together():
                for rank_dir in self._own_rank_dirs():
                    if rank_dir != self._rank_dir and (rank_dir / "live").exists():
                        retire(rank_dir, newest)
                if store is None or store.closed:
                    if is_blank:
                        live.rename(scratch / "blank")
                    else:
                        retire(self._rank_dir, newest)
                    (scratch / "new").rename(live)
                    sync(self._rank_dir)
                    store = on_failure.enter_context(open_store(live, **options))
        return store

    def _roll_back(self, store: Store, version: str | None) -> None:
        """Return the store to a version, or empty it. Tag the last commit if it has no version."""
        commit = store.stats()["commit"]
        same = [
            name
            for name, each in store.versions.items()
            if each.commit == commit and name.startswith(("checkpoint-", "unsaved-"))
        ]
        if version in same or not (version or store.tables or store.meta):
            return
        if not same and (store.tables or store.meta):
            store.tag(f"unsaved-{commit}")
        if version:
            store.rollback(version)
            store.tag(version)  # The next open can then see that nothing has changed.
        else:
            for name in store.tables:
                store.drop_table(name)
            store.commit()
        unsaved = [name for name in store.versions if re.fullmatch(r"unsaved-\d+", name)]
        for name in unsaved[: -self.keep] if self.keep else ():
            store.untag(name)

    def _gather(self, pieces: list[Path], metadata: dict[str, Any], scratch: Path) -> None:
        """Make scratch/new a store of this rank's rows, from pieces that the live store lacks."""
        stores = [scratch / str(rank) for rank in range(len(pieces))]
        for piece, path in zip(pieces, stores, strict=True):
            with open_piece(piece, {"readonly": True, "dram": "64MiB", "max_batch": 0}) as source:
                source.snapshot(path)
        if not self._is_resharded:
            stores[0].rename(scratch / "new")
            return
        into = [scratch / "new" if r == self._ranks.rank else None for r in range(self._ranks.size)]
        drop_meta = not metadata.get("same_meta", True)
        # All pieces are present, so a gap in the hash range only means that a rank had no keys.
        # That is why `partial` is safe.
        reshard(stores, into, self._partitioner, drop_meta=drop_meta, partial=True)

    def _keep_only(self, store: Store | RemoteStore, numbers: list[int]) -> None:
        for rank_dir in self._own_rank_dirs():
            pieces = self._list([rank_dir], "checkpoint|pending")
            old = [path for number, path in pieces if number not in numbers]
            old += [path for (number, _), path in replaced_stores(rank_dir) if number < numbers[0]]
            if old:
                remove(rank_dir, old)
        for name in store.versions if self._keeps_versions else ():
            match = re.fullmatch(rf"checkpoint-(\d{{6,}}){self._suffix}", name)
            is_start = self._suffix and name == f"start{self._suffix}"
            if is_start or (match and int(match[1]) not in numbers):
                store.untag(name)


class ShardedCheckpoints(Checkpoints):
    """`Checkpoints` for sharded tables. Every rank makes the same calls, with the same directory.

    A checkpoint is complete only when all ranks have saved it, and it opens on any number of ranks.
    `group` and `partitioner` must be the same as the layers'.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep: int | None = 3,
        *,
        group: Group = None,
        partitioner: Partitioner | None = None,
    ) -> None:
        super().__init__(directory, keep)
        self._ranks, self._partitioner = ranks_of(group), partitioner
        self._rank_dir = self.directory / f"rank-{self._ranks.rank}"
