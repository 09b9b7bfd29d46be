"""The communication between the ranks of a process group, and the protocol that prevents hangs.

A collective hangs if one rank never calls it, as happens when a rank skips a layer or fails a
check. So every exchange begins with a *rendezvous*, in which each rank states its purpose: a
`Request`, a named synchronization point, or a failure. If the purposes differ, the ranks first
serve one of the requests together, and then try again. A failure makes every rank raise.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import Error, Store, hash_strings
from .._arrays import Array
from ._compat import uncompiled

if TYPE_CHECKING:
    from ._shard import Shard

Group: TypeAlias = "dist.ProcessGroup | None"
# A table's id is its store's number and its name, which are the same on every rank.
TableId: TypeAlias = tuple[int, str]
Value = TypeVar("Value")

# The int64 words that a rendezvous can carry to each rank beside its purpose. They save the next
# exchange a round trip. The limit is low because every rendezvous must send the same size.
PAYLOAD_WORDS = 31

_COMMON_ERRORS = (ValueError, TypeError, KeyError, FileExistsError, OSError, MemoryError)


@dataclass(frozen=True)
class Request:
    """Collective work on some tables, which one rank can ask of all ranks at any rendezvous."""

    tables: tuple[TableId, ...]
    # Whether the work needs every rank to have finished its forward and backward passes. Requests
    # that do not are served first.
    needs_all_passes: ClassVar[bool] = True

    def serve(self, ranks: Ranks) -> object:
        """Take part in the work, with no ids of this rank's own to look up."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Failure:
    kind: type[Exception]
    message: str


class Ranks:
    """A process group and its sharded tables. With no group, it is this process alone."""

    def __init__(self, group: Group = None) -> None:
        # The reference is weak, so that destroy_process_group can free the group.
        self._group = None if group is None else weakref.ref(group)
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._uses_nccl = group is not None and "nccl" in dist.get_backend(group)
        self._rendezvous_count = 0
        # Shards are held strongly until their stores close. All ranks must agree on the set, and
        # the garbage collector runs at a different time on each.
        self._shards: dict[TableId, Shard] = {}
        self._store_numbers: weakref.WeakKeyDictionary[Store, int] = weakref.WeakKeyDictionary()
        self._store_count = 0

    @property
    def group(self) -> dist.ProcessGroup:
        if self._group is None or (group := self._group()) is None:
            raise RuntimeError("the process group of these sharded tables has been destroyed")
        return group

    @property
    def device(self) -> torch.device:
        """The device on which the backend's collectives need their tensors."""
        if self._uses_nccl:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    @property
    def shards(self) -> dict[TableId, Shard]:
        self._shards = {i: each for i, each in self._shards.items() if not each.table.store.closed}
        return self._shards

    def number_of(self, store: Store) -> int:
        """Return a store's number. Ranks agree on it if they use their stores in the same order."""
        if store not in self._store_numbers:
            self._store_numbers[store] = self._store_count
            self._store_count += 1
        return self._store_numbers[store]

    def all_to_all(self, rows: Array) -> Array:
        """Send row r to rank r, and return the received rows in order of rank."""
        sent = torch.from_numpy(np.ascontiguousarray(rows)).to(self.device)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return received.cpu().numpy()

    def gather(self, values: Any) -> Array:
        """Return a matrix with each rank's `values` as a row."""
        return self.all_to_all(np.tile(values, (self.size, 1)))

    def gather_objects(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def exchange_rows(self, parts: Sequence[Tensor], sent: Array, received: Array) -> list[Tensor]:
        """Exchange the rows of many tables in one all-to-all, and return each table's new rows.

        sent[r, t] rows of parts[t] go to rank r, and received[r, t] rows come from rank r. Both the
        sent and the returned rows are in order of rank.
        """
        device, widths = self.device, [math.prod(part.shape[1:]) for part in parts]
        sent, received = sent * widths, received * widths
        chunks = [
            part.to(device).reshape(-1).split_with_sizes(sizes)
            for part, sizes in zip(parts, sent.T.tolist(), strict=True)
        ]
        by_rank = [chunk for of_rank in zip(*chunks, strict=True) for chunk in of_rank]
        going = torch.cat(by_rank) if len(parts) > 1 else parts[0].to(device).reshape(-1)
        coming = going.new_empty(int(received.sum()))
        splits = received.sum(1).tolist(), sent.sum(1).tolist()
        dist.all_to_all_single(coming, going, *splits, group=self.group)
        if len(parts) == 1:
            return [coming.view(-1, *parts[0].shape[1:])]
        pieces = coming.split_with_sizes([size for row in received.tolist() for size in row])
        return [
            torch.cat(pieces[t :: len(parts)]).view(-1, *part.shape[1:])
            for t, part in enumerate(parts)
        ]

    def rendezvous(
        self, purpose: Request | str | _Failure, payload: Callable[[], Array] | None = None
    ) -> Array | None:
        """Return when all ranks are about to serve this request, or have reached this named point.

        It returns all_to_all(payload()) if the payload could travel with the rendezvous, and
        otherwise None on every rank. `payload` is called again after each request that this rank
        serves for others, since serving may change it.
        """
        self._rendezvous_count += 1
        while self.size > 1:
            message = np.zeros((self.size, 1 + PAYLOAD_WORDS), np.int64)
            message[:, 0] = digest = _digest(purpose)
            own = payload() if payload else message[:, :0]
            if fits := own.shape[1] <= PAYLOAD_WORDS:
                message[:, 1 : 1 + own.shape[1]] = own
            received = self.all_to_all(message)
            if (received[:, 0] == digest).all():
                return received[:, 1 : 1 + own.shape[1]] if fits else None
            purposes, known = zip(*self.gather_objects((purpose, set(self.shards))), strict=True)
            if isinstance(purpose, _Failure) or (request := _choose(purposes, known)) == purpose:
                break
            request.serve(self)
        return None

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """If the block fails before a rendezvous, make the other ranks raise at their next one."""
        count_before = self._rendezvous_count
        try:
            yield
        except Exception as error:
            if count_before == self._rendezvous_count:
                self.rendezvous(_Failure(_error_type(error), str(error)))
            raise

    @contextmanager
    def failing_together(self, sync_point: str = "the end of some shared work") -> Iterator[None]:
        """Run a block on every rank. If it fails on one rank, it raises on all."""
        with self.reporting_failure():
            yield
        self.rendezvous(sync_point)


@functools.lru_cache
def _digest(purpose: Request | str | _Failure) -> int:
    """Hash a purpose, so that ranks can compare purposes in one fixed-size message."""
    return int(hash_strings(repr(purpose)))


def _choose(purposes: Sequence[object], known: Sequence[set[TableId]]) -> Request:
    """Return the request to serve first when purposes differ. Every rank gets the same answer."""
    for rank, purpose in enumerate(purposes):
        if isinstance(purpose, _Failure):
            raise purpose.kind(f"rank {rank} failed: {purpose.message}")
    requests = (each for each in purposes if isinstance(each, Request))
    request = min(requests, key=lambda each: each.needs_all_passes, default=None)
    if request is None:
        other = next(rank for rank, each in enumerate(purposes) if each != purposes[0])
        raise RuntimeError(
            f"rank 0 is at {purposes[0]}, but rank {other} is at {purposes[other]}; every rank "
            "must take the same steps, with an empty batch if it has run out of data"
        )
    for rank, tables in enumerate(known):
        if lacking := [table[1] for table in request.tables if table not in tables]:
            raise RuntimeError(
                f"rank {rank} has no sharded layer on the tables {lacking}; build the same layers "
                "on every rank, in the same order, and close no store while a rank needs it"
            )
    return request


def _error_type(error: Exception) -> type[Exception]:
    """Return the type that the other ranks raise, so that the same `except` works on all."""
    if isinstance(error, Error):
        return type(error)
    return next((kind for kind in _COMMON_ERRORS if isinstance(error, kind)), RuntimeError)


by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, Ranks] = weakref.WeakKeyDictionary()


def ranks_of(group: Group) -> Ranks:
    if not dist.is_initialized():
        raise RuntimeError(
            "sharding needs a process group: start the program with torchrun, and call "
            "torch.distributed.init_process_group('gloo') first"
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}, but must be a process group that this rank is in")
    if group not in by_group:
        by_group[group] = Ranks(group)
    return by_group[group]


@uncompiled
def barrier(group: Group = None) -> None:
    """Wait for all ranks, and serve their lookups meanwhile.

    Call it after work whose amount differs between ranks, such as an evaluation, and before any
    collective of your own.
    """
    ranks_of(group).rendezvous("embtier.torch.barrier()")
