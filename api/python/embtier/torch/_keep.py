"""Keeping a lookup's gradient from the backward pass until the step, if possible without a copy.

A copy would take about a third of a step. But the tensor is not ours, and whoever else holds its
memory may write to it before the step.

On the CPU, a copy-on-write clone protects it. On a GPU that is unsafe: PyTorch makes the deferred
copy on the default stream, where it races with others, and a graph's replay does not trigger it. So
there the tensor is only *borrowed* while the pass runs, and any write to it is an error. When the
pass ends, it is kept if nobody else holds its memory any more, and otherwise copied.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

from . import _compat
from ._batch import Batch, Gradients

MAX_ROW_STRIDE = 1 << 28  # As in embtier.h.
# Slices keep their whole tensor alive. They are copied if it is over this many times their size.
MAX_EXCESS = 4


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def keep(batch: Batch, rows: Tensor) -> Gradients:
    """Return a batch's gradient, as the running backward pass has it now, for a later step."""
    storage = rows.untyped_storage()
    # Memory that cannot be resized is another library's, such as NumPy's.
    if not storage.resizable() or not _engine_can_read(rows):
        return Gradients(batch, copy_of(rows))
    is_slice = rows.nbytes < storage.nbytes()
    if batch.on_gpu:
        # A kernel that reuses a shared gradient for its own result need not tell PyTorch. The other
        # slices of a torch.cat hold the same storage, but not the same values.
        is_shared = _compat.has_other_holder(rows) or (not is_slice and _compat.has_alias(rows))
        if not is_shared and not _compat.compiler_replays_graphs(rows):
            return _until_end_of_pass(Gradients(batch, rows.detach(), is_borrowed=True))
    elif not storage.is_shared():
        with suppress(RuntimeError):  # Some allocators do not support copy-on-write.
            gradients = Gradients(batch, _compat.lazy_clone(rows))
            return _until_end_of_pass(gradients) if is_slice else gradients
    return Gradients(batch, copy_of(rows))


def _engine_can_read(rows: Tensor) -> bool:
    """Return whether the rows lie apart at one stride, each with its values side by side."""
    (count, width), (stride, step) = rows.shape, rows.stride()
    lie_apart = count == 1 or (count > 1 and width <= stride <= MAX_ROW_STRIDE)
    return lie_apart and (step == 1 or width == 1) and not rows.is_neg()


class _Pass:
    """The gradients of one backward pass that may still need a copy at its end."""

    def __init__(self) -> None:
        self.gradients: list[Gradients] = []

    def end(self) -> None:
        by_storage = defaultdict(list)
        for each in self.gradients:
            by_storage[_compat.storage_address(each.rows)].append(each)
        for group in by_storage.values():
            first = group[0].rows
            used = sum(each.rows.nbytes for each in group)
            is_held = group[0].batch.on_gpu and _compat.storage_holders(first) != len(group)
            if is_held or first.untyped_storage().nbytes() > MAX_EXCESS * used:
                for each in group:
                    each.use_current_stream()
                    each.replace(copy_of(each.rows))


# Only autograd's callback keeps a _Pass alive, so one that fails leaves nothing here.
_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


def _until_end_of_pass(gradients: Gradients) -> Gradients:
    number = _compat.current_backward_pass()
    if (running := _passes.get(number)) is None:
        running = _passes[number] = _Pass()
        _compat.after_backward(running.end)
    running.gradients.append(gradients)
    return gradients
