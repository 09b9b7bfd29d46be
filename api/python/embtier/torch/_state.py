"""What state_dict() and load_state_dict() do for a layer.

Each table's entry is a reference to a version of its store. It has the name of the table's anchor,
because tools expect a state dict to have the names of the parameters.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .. import ExistsError, MismatchError, RemoteStore, RemoteTable, Store
from .._conversion import taken_by_another_model
from .._versions import Hold, LocalHold, RemoteHold
from . import _reference, _restore
from ._entry import Entry
from ._gradient import PendingGradient
from ._ranks import Ranks
from ._shard import Shard
from ._sharded_versions import ShardedHold, settle

if TYPE_CHECKING:
    from ._layer import Layer

# The largest table, as float32, that save_pretrained writes out for a stock layer to load.
PRETRAINED_BYTES = 1 << 30

_checkpoint: ContextVar[tuple[Store | RemoteStore, str] | None] = ContextVar(
    "checkpoint", default=None
)


@contextmanager
def as_checkpoint(store: Store | RemoteStore, version: str) -> Iterator[None]:
    """Declare that the store's rows are those of a version that the caller looks after.

    A state dict then names that version, and loading one only checks it.
    """
    token = _checkpoint.set((store, version))
    try:
        yield
    finally:
        _checkpoint.reset(token)


def _checkpoint_version(store: Store | RemoteStore) -> str | None:
    checkpoint = _checkpoint.get()
    return checkpoint[1] if checkpoint and checkpoint[0] is store else None


def _ranks_of(layer: Layer) -> Ranks | None:
    """Return the ranks that share the layer's tables, if there are several."""
    pending = layer._pending_gradients[0]
    return pending.ranks if isinstance(pending, Shard) and pending.ranks.size > 1 else None


@dataclass(eq=False)
class _OnSave:
    """What happens when one of a layer's entries is saved."""

    table: str
    hold: Hold | None
    layer: weakref.ref[Layer]
    has_stock_weight: bool
    conflict: str | None  # Set if another model had changed the rows.

    def __call__(self) -> None:
        callers = _callers()
        # The Trainer's checkpoints go through save_pretrained too, but return by load_state_dict.
        is_export = "save_pretrained" in callers and "_save_checkpoint" not in callers
        if is_export and not self.has_stock_weight:
            raise RuntimeError(
                f"save_pretrained cannot write the rows of table '{self.table}', so "
                "from_pretrained would not find them; save embtier.torch.to_dense(model) instead, "
                "or save model.state_dict() and keep the store; for a model with attached tables, "
                "use embtier.torch.save_merged(model, folder)"
            )
        # safetensors' load_model takes the addresses of a fresh state dict, to find tied weights.
        if callers >= {"load_model", "_remove_duplicate_names"}:
            return
        if self.conflict:
            raise ExistsError(self.conflict)
        if self.hold:
            self.hold.save()


def _callers() -> set[str]:
    """Return the names of the running functions. save_pretrained gives a layer no other sign."""
    names, frame = set(), sys._getframe().f_back
    while frame:
        names.add(frame.f_code.co_name)
        frame = frame.f_back
    return names


def save(layer: Layer, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    # This is how jit.trace, and torch.export in PyTorch 2.5, ask for the parameters themselves.
    if keep_vars and not _callers().isdisjoint(
        ("_export", "_export_for_training", "_unique_state_dict")
    ):
        destination.update((f"{prefix}anchor{i}", each) for i, each in enumerate(layer._anchors()))
        return
    layer._check_anchors(layer._anchors())
    is_displaced = layer._conflict == taken_by_another_model(layer._layout.tables[0])
    conflict = layer._conflict if is_displaced else None
    store, hold = layer._layout.store, None
    version = _checkpoint_version(store) or store._version
    if store.path is None and not isinstance(store, RemoteStore):
        _check_can_carry(layer)
    elif version is None and not store.readonly:
        hold = _hold_for(layer, destination)
        version = hold.name
    has_stock_weight = False
    if "save_pretrained" in _callers():
        weight = _stock_weight(layer)
        has_stock_weight = weight is not None
        # A weight of the wrong shape makes from_pretrained raise, where none would leave it random.
        destination[prefix + "weight"] = torch.zeros(1) if weight is None else weight
    for number, pending in enumerate(layer._pending_gradients):
        reference = _reference.describe(pending.table, pending.rank_and_size, version)
        on_save = _OnSave(pending.table.name, hold, weakref.ref(layer), has_stock_weight, conflict)
        destination[f"{prefix}anchor{number}"] = Entry.of(reference, on_save)


def _check_can_carry(layer: Layer) -> None:
    """Raise unless a state dict can carry all of the layer's tables."""
    for table in layer._layout.tables:
        if _ranks_of(layer) or table.info()["waiting_keys"]:
            raise RuntimeError(
                f"table '{table.name}' is in a store with no path, and a state dict cannot carry "
                "other ranks' rows, or keys that wait for admission; give embtier.open a directory"
            )


def _hold_for(layer: Layer, destination: dict[str, Any]) -> Hold:
    """Return a version of the layer's store: that of an earlier layer in this call, if any."""
    store, ranks = layer._layout.store, _ranks_of(layer)
    earlier = [
        (entry.on_save.hold, entry.on_save.layer())
        for entry in destination.values()
        if isinstance(entry, Entry) and isinstance(entry.on_save, _OnSave)
    ]
    # A version that this layer has had already may be from an earlier call with this destination.
    own = [hold for hold, other in earlier if other is layer]
    for hold, other in reversed(earlier):
        if hold and other and hold.store is store and _ranks_of(other) is ranks:
            if hold in own:
                break
            return hold
    if isinstance(store, RemoteStore):
        return RemoteHold(store)
    return ShardedHold(store, ranks) if ranks else LocalHold(store)


def _stock_weight(layer: Layer) -> torch.Tensor | None:
    """Return the weight of the torch.nn layer that this one replaced, if that is small."""
    table, count = layer._layout.tables[0], getattr(layer, "num_embeddings", None)
    if table.key_type == "text":
        return None
    if count is None or _ranks_of(layer) or 4 * count * table.dim > PRETRAINED_BYTES:
        return None
    if getattr(layer, "_stock_is_quantized", False):
        return None
    return torch.from_numpy(table.lookup(torch.arange(count))).to(layer._anchors()[0].dtype)


def load(
    layer: Layer,
    state_dict: dict[str, Any],
    prefix: str,
    missing_keys: list[str],
    unexpected_keys: list[str],
    errors: list[str],
) -> None:
    # Release 0.1 called the entries "rows0", "rows1" and so on.
    stem = prefix + ("rows" if prefix + "rows0" in state_dict else "anchor")
    tables = {f"{stem}{i}": pending for i, pending in enumerate(layer._pending_gradients)}
    ranks = _ranks_of(layer) or Ranks()
    for key, pending in tables.items():
        if key not in state_dict:
            missing_keys.append(key)
            continue
        settle(ranks)
        try:
            with ranks.failing_together(f"the load of table '{pending.table.name}'"):
                _load_table(layer, pending, state_dict[key])
        except MismatchError as error:
            errors.append(f"{key}: {error}")
    # This is an error even with strict=False, which would silently drop the weights.
    if prefix + "weight" in state_dict and stem + "0" not in state_dict:
        errors.append(
            f"{prefix}weight: an embtier layer cannot load dense weights; load them into the "
            "torch.nn model, and then call embtier.torch.convert"
        )
    known = {*tables, prefix + "weight"}
    unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in known]


def _load_table(layer: Layer, pending: PendingGradient, entry: object) -> None:
    reference = _reference.parse(entry.plain if isinstance(entry, Entry) else entry)
    if reference is None:
        raise MismatchError(
            "this is not a reference to the rows of an embtier table; to average or edit state "
            "dicts, take them from embtier.torch.to_dense(model)"
        )
    table = pending.table
    is_change = layer._rivals and _reference.differences(table, pending.rank_and_size, reference)
    if isinstance(table, RemoteTable):
        _restore.restore_remote(table, reference, bool(_checkpoint_version(table.store)))
    elif _checkpoint_version(table.store):
        _restore.check(pending, reference)
    else:
        key_count = getattr(layer, "num_embeddings", None)
        _restore.restore(pending, reference, key_count)
    layer._conflict = None
    if is_change:
        layer._displace_rivals()
