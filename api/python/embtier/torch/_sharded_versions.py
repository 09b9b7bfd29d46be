"""The versions behind the state dicts of sharded tables, on which all ranks must agree.

Programs take a state dict on every rank or on rank 0 alone, save one rank's, and load that on all.
So state_dict() cannot wait for other ranks, and yet its version must exist in every rank's store.

The ranks share an id for the present rows. A rank's Nth state dict under that id tags the version
"state-dict-ID-N", permanently, because another rank may save its own. The ranks then *settle*,
before the next step or load changes a row: those with no version of that id tag one, versions
that no rank has saved or still holds are removed, and a new id is drawn.

A rank that closes its store with no version of the present id tags number 0, in case another rank
saves the final rows. The next run removes that if none did.
"""

from __future__ import annotations

import functools
import hashlib
import os
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from .. import Store
from .._versions import NAME, PREFIX, Hold, holds, id_of, new_id
from . import _compat
from ._ranks import Ranks, Request


@dataclass
class _Ledger:
    """What one rank knows of the versions of a process group's stores."""

    seed: str  # The same on every rank, and new at each settlement.
    counts: Counter[int] = field(default_factory=Counter)  # Its state dicts since, by store.
    is_settled: bool = False
    undecided: set[str] = field(default_factory=set)  # The ids not yet known to be saved.
    saved: set[str] = field(default_factory=set)

    def present_id(self, store_number: int) -> str:
        """Return the id of a store's present rows. A store that is reopened has a new number."""
        return PREFIX + hashlib.sha256(f"{self.seed} {store_number}".encode()).hexdigest()[:16]


_ledgers: weakref.WeakKeyDictionary[Ranks, _Ledger] = weakref.WeakKeyDictionary()


def enroll(store: Store, ranks: Ranks) -> None:
    """Prepare a store that has a sharded layer. This waits for no other rank."""
    if ranks.size == 1:
        return
    if ranks not in _ledgers:
        # The first rank to propose a seed sets it. torchrun's restarts share the key-value store.
        key = f"embtier/state-dict/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        first = _compat.key_value_store(ranks.group).compare_set(key, "", new_id())
        _ledgers[ranks] = _Ledger(first.decode())
    if _can_tag(store) and store not in _enrolled:
        _enrolled.add(store)
        _ledgers[ranks].is_settled = False
        final = functools.partial(_tag_final_rows, _ledgers[ranks], ranks.number_of(store))
        store._before_close.add(final)


_enrolled: weakref.WeakSet[Store] = weakref.WeakSet()


def _can_tag(store: Store) -> bool:
    return store.path is not None and not store.readonly


def _tag_final_rows(ledger: _Ledger, number: int, store: Store, commits: bool) -> None:
    present = ledger.present_id(number)
    if commits and present not in map(id_of, store.versions):
        store.tag(f"{present}-0", commit=False)


class ShardedHold(Hold):
    """A version of this rank's present rows. The ranks decide together when it goes."""

    def __init__(self, store: Store, ranks: Ranks) -> None:
        self._ledger = ledger = _ledgers[ranks]
        number = ranks.number_of(store)
        ledger.counts[number] += 1
        self._id = ledger.present_id(number)
        name = f"{self._id}-{ledger.counts[number]}"
        store.tag(name, commit=False)
        super().__init__(store, name)
        ledger.undecided.add(self._id)
        ledger.is_settled = False
        weakref.finalize(self, setattr, ledger, "is_settled", False)

    def save(self) -> None:
        self._ledger.saved.add(self._id)


def own_version(store: Store, name: str) -> str | None:
    """Return the version of this rank's store that goes with a version of any rank's."""
    versions, wanted = store.versions, NAME.fullmatch(name)
    if name in versions:
        return name
    if wanted is None or wanted[2] is None:
        return None
    earlier = (f"{wanted[1]}-{number}" for number in range(int(wanted[2]), -1, -1))
    return next((each for each in earlier if each in versions), None)


def settle(ranks: Ranks) -> None:
    """Have all ranks settle, if this one has taken or dropped a state dict since they last did."""
    if ranks.size > 1 and not _ledgers[ranks].is_settled:
        request = _Settlement(())
        ranks.rendezvous(request)
        request.serve(ranks)


@dataclass(frozen=True)
class _Settlement(Request):
    def serve(self, ranks: Ranks) -> None:
        ledger = _ledgers[ranks]
        ledger.is_settled = True
        # An entry is saved only while it is held, so reading in this order misses none.
        held = {id_of(hold.name) for hold in list(holds)}
        saved = set(ledger.saved)
        stores = {number: shard.table.store for (number, _), shard in ranks.shards.items()}
        with ranks.failing_together():
            names = {n: _numbered(store) for n, store in stores.items() if _can_tag(store)}
        reports = ranks.gather_objects((new_id(), held, saved, ledger.undecided, names))
        seeds, all_held, all_saved, all_undecided, all_names = zip(*reports, strict=True)
        undecided = _union(all_undecided) - _union(all_saved)
        dropped = undecided - _union(all_held)
        present = {number: ledger.present_id(number) for number in names}
        ledger.seed, ledger.counts = seeds[0], Counter()
        ledger.undecided, ledger.saved = undecided - dropped, ledger.saved - saved
        with ranks.failing_together():
            for number, own in names.items():
                anywhere = _union(each.get(number, ()) for each in all_names)
                wanted = {id_of(name) for name in anywhere if not name.endswith("-0")} - dropped
                if present[number] in wanted - set(map(id_of, own)):
                    stores[number].tag(f"{present[number]}-1", commit=False)
                for name in own:
                    if id_of(name) not in wanted:
                        stores[number].untag(name)


def _numbered(store: Store) -> list[str]:
    return [name for name in store.versions if id_of(name) not in (None, name)]


def _union(sets: Iterable[Iterable[str]]) -> set[str]:
    return set().union(*sets)
