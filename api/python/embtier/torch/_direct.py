"""The short way from a layer to the engine, for a lookup in one table on the CPU.

A `Batch` serves many features, devices and servers. Making one takes several times as long as
looking up a few hundred ids, so here it is left to the backward pass, if there is one.
"""

from __future__ import annotations

from ctypes import addressof, c_int64
from functools import partial
from typing import Any

import torch
from torch import Tensor, float32, int64, is_grad_enabled
from torch.compiler import is_compiling

from .. import Table, _c, _lookups
from .._errors import check
from .._texts import Texts
from ._anchor import was_written
from ._batch import Batch, Layout
from ._compat import is_tracing, is_transformed, parameter
from ._inputs import as_ids, tensor_bags
from ._layer import Layer, _Lookup

_CPU = torch.device("cpu")
# The fastest way to allocate an output is from a tensor that is like it.
_new_floats = torch.zeros(0, dtype=float32, device=_CPU).new_empty


def anchor_if_direct(layer: Layer, ids: Any) -> Tensor | None:
    """Return the layer's anchor, unless `Layer._lookup` has more to do, or a reason to raise."""
    if is_compiling() or type(ids) is not Tensor or is_tracing() or is_transformed():
        return None
    anchor, value = parameter(layer, "anchor0"), layer._pending_gradients[0].anchor_values[0]
    is_plain = ids.is_cpu and anchor.is_cpu and layer._fsdp_copy is None and not layer._conflict
    is_usable = is_plain and anchor.numel() == 1 and anchor.item() == value
    return anchor if is_usable and not was_written(anchor) else None


class Direct:
    """Looks up the one feature of a layout, in a store of this process that has no GPU tier.

    A method returns None for input that is unusual or wrong, for integers that have yet to prove to
    be a text table's hashes, and for a closed store. The layer then goes through `Layer._lookup`,
    which either serves the input or says what is wrong.
    """

    __slots__ = ("_gate", "_layout", "_options", "_options_address", "_table", "_width")

    def __init__(self, layout: Layout, table: Table) -> None:
        self._layout, self._width = layout, layout.width
        self._gate, self._table = table._gate, table._pointer
        self._options = _c.CallOptions.from_buffer_copy(layout.options[0].tobytes())
        self._options_address = addressof(self._options)

    @staticmethod
    def of(layout: Layout) -> Direct | None:
        (table,) = layout.tables
        if isinstance(table, Table) and table.store.gpu_device is None:
            return Direct(layout, table)
        return None

    def rows(self, layer: Layer, ids: Tensor, texts: Texts | None) -> Tensor | None:
        """Return the result of Embedding.forward."""
        if (anchor := anchor_if_direct(layer, ids)) is None:
            return None
        if texts is None and self._layout.text_features:
            return None
        keys = (ids if ids.dtype is int64 else as_ids("input", ids, _CPU)).contiguous()
        count, width, is_flat = keys.numel(), self._width, keys.ndim == 1
        records = is_grad_enabled() and anchor.requires_grad
        rows = _new_floats(count, width) if is_flat or records else _new_floats(*keys.shape, width)
        if status := _lookups.lookup(
            self._gate, self._table, keys.data_ptr(), count, rows.data_ptr(), self._options_address
        ):
            return _raise_if_failed(status)
        if records:
            own = keys.clone() if is_flat else keys.view(-1).clone()
            make_batch = partial(Batch, layer._layout, own, None, None, count, None)
            made = rows, make_batch, None if texts is None else [texts]
            rows = _Made.apply(layer, made, None, anchor)
            rows = rows if is_flat else rows.view(*keys.shape, width)
        return rows if anchor.dtype is float32 else rows.to(anchor)

    def bags(
        self, layer: Layer, ids: Tensor, offsets: Any, weights: Any, has_last_offset: bool
    ) -> Tensor | None:
        """Return the result of EmbeddingBag.forward."""
        if (anchor := anchor_if_direct(layer, ids)) is None or self._layout.text_features:
            return None
        keys = (ids if ids.dtype is int64 else as_ids("input", ids, _CPU)).contiguous()
        count = keys.numel()
        if offsets is None and keys.ndim == 2:
            starts, bags = 0, keys.shape[0]
        elif type(offsets) is Tensor and offsets.is_cpu and keys.ndim == offsets.ndim == 1:
            offsets = offsets if offsets.dtype is int64 else as_ids("offsets", offsets, _CPU)
            offsets = offsets.contiguous()
            starts, bags = offsets.data_ptr(), offsets.numel()
            if has_last_offset:
                bags -= 1
                if bags < 0 or c_int64.from_address(starts + 8 * bags).value != count:
                    return None
        else:
            return None
        if weights is not None:
            if not _are_plain_weights(weights, keys):
                return None
            weights = weights.contiguous()
        rows = _new_floats(bags, self._width)
        if status := _lookups.lookup_bags(
            self._gate,
            self._table,
            keys.data_ptr(),
            count,
            rows.data_ptr(),
            self._options_address,
            starts,
            bags,
            0 if weights is None else weights.data_ptr(),
        ):
            return _raise_if_failed(status)
        if is_grad_enabled() and anchor.requires_grad:
            # The caller may overwrite its tensors before the backward pass.
            offsets = None if offsets is None else offsets.clone()
            weights = None if weights is None else weights.clone()
            given = keys.clone(), offsets, weights, has_last_offset
            made = rows, partial(_batch_of_bags, layer._layout, *given), None
            rows = _Made.apply(layer, made, None, anchor)
        return rows if anchor.dtype is float32 else rows.to(anchor)


def _are_plain_weights(weights: Any, keys: Tensor) -> bool:
    return (
        type(weights) is Tensor
        and weights.is_cpu
        and weights.dtype is float32
        and weights.shape == keys.shape
        and not weights.is_neg()
        and not (weights.requires_grad and is_grad_enabled())
        and torch.autograd.forward_ad.unpack_dual(weights).tangent is None  # type: ignore[no-untyped-call]
    )


def _raise_if_failed(status: int) -> Tensor | None:
    """Raise unless the lookup was declined or invalid, in which case nothing was read."""
    if status not in (_lookups.DECLINED, _c.INVALID):
        check(status)
    return None


def _batch_of_bags(
    layout: Layout, keys: Tensor, offsets: Any, weights: Any, has_last_offset: bool
) -> Batch:
    return Batch(layout, *tensor_bags("input", keys, offsets, weights, has_last_offset, _CPU), None)


class _Made(_Lookup):
    """Gives rows that have been looked up already the backward pass of a lookup."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, made: Any, *_: Any) -> Tensor:
        rows: Tensor = made[0]
        ctx.layer, ctx.make_batch, ctx.texts = layer, made[1], made[2]
        return rows

    @staticmethod
    def backward(ctx: Any, rows: Tensor) -> Any:
        ctx.batch = ctx.make_batch()
        return _Lookup.backward(ctx, rows)
