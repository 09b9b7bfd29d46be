"""The hooks that make DistributedDataParallel (DDP) work with embtier layers.

Users wrap DDP around a whole model, or only around its dense part. Either way, DDP must not reduce
the anchors, must not block a rank whose rows another rank still needs, and must not train an
unsharded table, of which each rank has its own copy.
"""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel.distributed import DistributedDataParallel

from .. import RemoteTable
from . import _compat
from ._compat import uncompiled
from ._gradient import PendingGradient, all_pending_gradients
from ._layer import Layer, layers_of
from ._ranks import by_group
from ._shard import Shard, expect_gradients

# The DDP modules that have begun a forward pass since their last one that reduces gradients.
_accumulating: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
# The last backward pass in which each group had a rendezvous. There is only one in each pass,
# however many DDP modules the pass goes through.
_waited_in: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


def watch_ddp() -> None:
    """Hook every DDP module, whether it exists already or is created later."""
    register_module_module_registration_hook(_on_child)
    # embtier.torch is imported lazily, so DDP modules may exist already.
    if dist.is_available() and dist.is_initialized():
        for each in gc.get_objects():
            if issubclass(type(each), DistributedDataParallel):
                _add_hooks(each)


def _on_child(parent: Any, name: str, child: Any) -> None:
    """Exclude a model's anchors from DDP's reduction.

    PyTorch calls this when DDP sets its `module`, which is before DDP selects the parameters.
    """
    if not isinstance(parent, DistributedDataParallel) or name != "module":
        return
    if not hasattr(parent, "parameters_to_ignore"):
        return
    for path, layer in child.named_modules(remove_duplicate=False):
        if not isinstance(layer, Layer):
            continue
        for number, (pending, anchor) in enumerate(zip(layer._pending_gradients, layer._anchors())):  # noqa: B905
            if anchor.requires_grad and _would_diverge(parent, pending):
                pending.refuse_replicas("DistributedDataParallel")
            parent.parameters_to_ignore.add(f"{path}.anchor{number}")
    # DDP crashes if it has no parameter to reduce. Its own check for that counted the anchors.
    reduced = (p for name, p in child.named_parameters() if name not in parent.parameters_to_ignore)
    anchors = {anchor for layer in layers_of(child) for anchor in layer._anchors()}
    if anchors and not any(p.requires_grad and p not in anchors for p in reduced):
        raise RuntimeError(
            "this model has no dense parameter to train, so it needs no DistributedDataParallel; "
            "use it unwrapped, as sharded and remote tables are shared without it"
        )
    _add_hooks(parent)


def _add_hooks(ddp: DistributedDataParallel) -> None:
    if not _compat.has_forward_pre_hook(ddp, _before_forward):
        ddp.register_forward_pre_hook(_before_forward)
        ddp.register_forward_hook(_after_forward)


def _would_diverge(ddp: DistributedDataParallel, pending: PendingGradient) -> bool:
    is_shared = isinstance(pending, Shard) or isinstance(pending.table, RemoteTable)
    return ddp.process_group.size() > 1 and not is_shared


def _wait(ddp: Any, sync_point: str) -> None:
    """Serve other ranks' remaining lookups, before DDP blocks in a collective of its own."""
    ranks = by_group.get(ddp.process_group)
    if ranks and ranks.shards and not _compat.is_in_join(ddp):
        ranks.rendezvous(f"the {sync_point} pass of DistributedDataParallel")


def _has_tables_beside(ddp: DistributedDataParallel) -> bool:
    """Return whether the process group has sharded tables outside this DDP module."""
    ranks = by_group.get(ddp.process_group)
    inside = {pending for layer in layers_of(ddp) for pending in layer._pending_gradients}
    return ranks is not None and not inside.issuperset(ranks.shards.values())


@uncompiled
def _before_forward(ddp: DistributedDataParallel, arguments: object) -> None:
    # Under no_sync the ranks may run different numbers of passes. DDP communicates at the start of
    # the first pass, and whenever it synchronizes buffers.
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
    # Other ranks may still look up the tables outside this module before their backward pass.
    must_wait = will_reduce and _has_tables_beside(ddp)

    def finish(backward_pass: int) -> None:
        for pending in all_pending_gradients():
            if pending._last_pass != backward_pass:
                continue
            if isinstance(pending.table, RemoteTable):
                pending.workers = ddp.process_group.size()
            elif _would_diverge(ddp, pending):
                pending.clear()
                pending.refuse_replicas("DistributedDataParallel")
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
