"""Living with DistributedDataParallel, which users wrap around a whole model or beside its tables.

DDP must leave the anchors alone, must not block a rank whose rows another still needs, and must not
train a table of which each rank has a copy.
"""

from __future__ import annotations

import gc
import weakref
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel.distributed import DistributedDataParallel

from . import _compat
from ._compat import uncompiled
from ._gradient import PendingGradient, all_pending_gradients
from ._layer import Layer, layers_of
from ._ranks import by_group
from ._shard import Shard, expect_gradients

_accumulating: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
# The ranks meet once in a backward pass, however many DDP modules it goes through.
_waited_in: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


def watch_ddp() -> None:
    register_module_module_registration_hook(_on_child)
    if dist.is_available() and dist.is_initialized():  # This package is imported on first use.
        for each in gc.get_objects():
            if issubclass(type(each), DistributedDataParallel):
                _add_hooks(each)


def _on_child(parent: Any, name: str, child: Any) -> None:
    """DDP adopts the model before it chooses the parameters to reduce."""
    if not isinstance(parent, DistributedDataParallel) or name != "module":
        return
    if not hasattr(parent, "parameters_to_ignore"):
        return
    for path, layer in child.named_modules(remove_duplicate=False):
        if not isinstance(layer, Layer):
            continue
        for number, (pending, anchor) in enumerate(zip(layer._pending_gradients, layer._anchors())):  # noqa: B905
            if anchor.requires_grad and _would_diverge(parent, pending):
                _refuse(pending)
            parent.parameters_to_ignore.add(f"{path}.anchor{number}")
    # DDP has checked this already, but it counted the anchors. It crashes on no parameters.
    reduced = (p for name, p in child.named_parameters() if name not in parent.parameters_to_ignore)
    anchors = {anchor for layer in layers_of(child) for anchor in layer._anchors()}
    if anchors and not any(p.requires_grad and p not in anchors for p in reduced):
        raise RuntimeError(
            "this model has no dense parameter to train, so it needs no DistributedDataParallel; "
            "use it unwrapped, as sharded layers average their own gradients"
        )
    _add_hooks(parent)


def _add_hooks(ddp: DistributedDataParallel) -> None:
    if not _compat.has_forward_pre_hook(ddp, _before_forward):
        ddp.register_forward_pre_hook(_before_forward)
        ddp.register_forward_hook(_after_forward)


def _would_diverge(ddp: DistributedDataParallel, pending: PendingGradient) -> bool:
    return ddp.process_group.size() > 1 and not isinstance(pending, Shard)


def _refuse(pending: PendingGradient) -> NoReturn:
    raise RuntimeError(
        f"table '{pending.table.name}' is not sharded, so under DistributedDataParallel each rank "
        "would train its own copy, and the copies would drift apart; use embtier.torch's "
        "ShardedEmbeddingBag, ShardedEmbedding or ShardedEmbeddingBagCollection, or freeze it"
    )


def _wait(ddp: Any, sync_point: str) -> None:
    """Serve the ranks that have lookups left, before DDP blocks in a collective of its own."""
    ranks = by_group.get(ddp.process_group)
    if ranks and ranks.shards and not _compat.is_in_join(ddp):
        ranks.rendezvous(f"the {sync_point} pass of DistributedDataParallel")


def _has_tables_beside(ddp: DistributedDataParallel) -> bool:
    ranks = by_group.get(ddp.process_group)
    inside = {pending for layer in layers_of(ddp) for pending in layer._pending_gradients}
    return ranks is not None and not inside.issuperset(ranks.shards.values())


@uncompiled
def _before_forward(ddp: DistributedDataParallel, arguments: object) -> None:
    # Under no_sync the ranks may differ in their passes. DDP talks at the start of the first.
    is_first = torch.is_grad_enabled() and ddp not in _accumulating
    if is_first or ddp.will_sync_module_buffers():  # type: ignore[no-untyped-call]
        _wait(ddp, "start of a forward")
    if is_first:
        _accumulating.add(ddp)


@uncompiled
def _after_forward(ddp: DistributedDataParallel, arguments: object, output: object) -> None:
    will_reduce = torch.is_grad_enabled() and ddp.require_backward_grad_sync
    if will_reduce:
        _wait(ddp, "end of a forward")
        _accumulating.discard(ddp)
    if not all_pending_gradients():
        return
    must_wait = will_reduce and _has_tables_beside(ddp)  # Other ranks may yet look them up.

    def finish(backward_pass: int) -> None:
        for pending in all_pending_gradients():
            if pending._last_pass == backward_pass and _would_diverge(ddp, pending):
                pending.clear()
                _refuse(pending)
        if ranks := by_group.get(ddp.process_group):
            expect_gradients(ranks)

    def on_gradient(_: object) -> None:
        nonlocal must_wait
        backward_pass = _compat.current_backward_pass()
        if must_wait and _waited_in.get(ddp.process_group) != backward_pass:
            _waited_in[ddp.process_group] = backward_pass
            _wait(ddp, "start of a backward")
        must_wait = False
        _compat.after_backward(lambda: finish(backward_pass))

    for tensor in _compat.find_tensors(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(on_gradient)
