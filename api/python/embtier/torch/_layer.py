"""`Layer`, the base of all modules: its autograd function, compiled operators and state dict."""

from __future__ import annotations

import itertools
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import ExistsError, _c, _columns, _ids
from .._batch import Key
from .._conversion import taken_by_another_model
from .._versions import remove_unused
from . import _anchor, _by_name, _compat, _state
from ._batch import AnyTable, Batch, FeatureTexts, Gradients, Layout
from ._gradient import pending_gradient_of
from ._inputs import as_ids, has_lists, is_tracing, read_ids
from ._keep import copy_of, keep

_CPU = torch.device("cpu")


class Layer(torch.nn.Module):
    """Looks up each feature in its table, and returns the features' rows side by side."""

    def __init__(
        self,
        tables: Sequence[AnyTable],
        modes: Sequence[str],
        padding_idx: Key | None,
        max_norm: float | None,
    ) -> None:
        torch.nn.Module.__init__(self)  # The constructor of a stock base would make a weight.
        _check(tables, modes, max_norm)
        self._fsdp_copy: Tensor | None = None
        self._key_types = [table.key_type for table in tables]
        self._padding_idx, padding_key = padding_idx, _padding_key(padding_idx, self._key_types)
        # Lookups use _lookup_layout and gradients use _layout. Only Embedding._read_padding_row
        # makes them differ.
        self._lookup_layout = self._layout = Layout(tables, modes, padding_key, max_norm)
        self._width = self._layout.width
        self._gpu_device = self._layout.store.gpu_device
        distinct = list(dict.fromkeys(tables))
        self._pending_gradients = [pending_gradient_of(table) for table in distinct]
        self._table_numbers = [distinct.index(table) for table in tables]
        for number in range(len(distinct)):
            self.register_parameter(f"anchor{number}", _anchor.new_anchor())
        self._guard_anchors()
        self._has_looked_up = False
        # The layers of other models that convert has put on this one's table.
        self._rivals: weakref.WeakSet[Layer] = weakref.WeakSet()
        # Set while the table's rows are another model's, to the error's message. A load clears it.
        self._conflict: str | None = None
        # A compiled graph finds its layer by this id. It is random, so that a graph exported from
        # another process cannot find the wrong layer. It is in a tensor and not a constant, so that
        # one compiled graph serves every layer of this shape.
        layer_id = secrets.randbits(63)
        self._description = _by_name.describe(layer_id, self._lookup_layout)
        _layers[layer_id] = self
        remove_unused(self._layout.store)

    @property
    def padding_idx(self) -> Key | None:
        return self._padding_idx

    @property
    def max_norm(self) -> float | None:
        return self._layout.max_norm

    def prefetch(self, input: Any) -> None:
        """Start reading the rows of a later input into memory, and return at once."""
        if not isinstance(input, Tensor):
            flat = _columns.bags("input", input, None)[0] if has_lists(input) else input
            input, _ = read_ids("input", flat, self._layout.tables[0])
        keys = as_ids("input", input, self._device()).reshape(-1)
        self._prefetch(keys, None, keys.numel(), None)

    def reset_parameters(self) -> None:
        """Raise unless the tables are still empty, since a layer cannot draw its rows again."""
        for table in self._layout.tables:
            if table.step or len(table):
                raise RuntimeError(
                    f"reset_parameters cannot reset the {len(table):,} rows of table "
                    f"'{table.name}'; build the model again on a store opened with "
                    'mode="overwrite", or load a state dict from before the training'
                )

    def _prefetch(
        self, keys: Tensor, offsets: Tensor | None, bags: int, feature_order: list[int] | None
    ) -> None:
        _batch(self._layout, keys, offsets, None, bags, feature_order).prefetch()

    def _device(self) -> torch.device:
        """Return the device of the tensors that the engine gets.

        It is the store's GPU if it has one and this layer is on a GPU, and otherwise the CPU.
        """
        device = self._like().device
        if device.type != "cuda" or self._gpu_device is None:
            return _CPU
        if device.index != self._gpu_device:
            raise RuntimeError(
                f"the layer of table '{self._layout.tables[0].name}' is on {device}, but its "
                f"store's GPU tier is on cuda:{self._gpu_device}; open the store with "
                f"gpu_device={device.index}, or call torch.cuda.set_device({device.index}) first"
            )
        return device

    def _anchors(self) -> list[Tensor]:
        return [_compat.parameter(self, f"anchor{i}") for i in range(len(self._pending_gradients))]

    def _like(self) -> Tensor:
        """Return a tensor with the output's dtype and device."""
        return (
            self._fsdp_copy if self._fsdp_copy is not None else _compat.parameter(self, "anchor0")
        )

    def _guard_anchors(self) -> None:
        for anchor, pending in zip(self._anchors(), self._pending_gradients, strict=True):
            _anchor.guard(anchor, pending.table.name, pending.anchor_values[0])
            pending.layers.add(self)

    def _check_usable(self, anchors: Sequence[Tensor]) -> None:
        """Raise if the table's rows are not what a stock layer's would be by now."""
        if self._conflict:
            raise ExistsError(self._conflict)
        self._check_anchors(anchors)

    def _displace_rivals(self) -> None:
        """Tell the other models on the table that this one has changed its rows."""
        for rival in self._rivals:
            rival._conflict = rival._conflict or taken_by_another_model(self._layout.tables[0])

    def _check_anchors(self, anchors: Sequence[Tensor]) -> None:
        """Raise if an anchor was written to. A GPU's value is read only once, since that waits."""
        reads_value = anchors[0].is_cpu or not self._has_looked_up
        for anchor, pending in zip(anchors, self._pending_gradients, strict=True):
            _anchor.check(anchor, pending.table.name, pending.anchor_values, reads_value)
        vars(self)["_has_looked_up"] = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Module.to() and to_empty() come through here, and may replace or erase the anchors.
        self._check_anchors(self._anchors())
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._guard_anchors()
        self._has_looked_up = False
        return self

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"embtier.torch.{type(self).__name__} has no attribute 'weight', since its rows "
                "live in a table; use the table's lookup(keys), upsert(keys, rows), export() or "
                "topk(queries, k), or copy the model with embtier.torch.to_dense(model). Freeze "
                "it with layer.requires_grad_(False), and initialize it by its table's initializer"
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("norm_type", "scale_grad_by_freq") and value not in (2, False):
            raise AttributeError(f"an embtier layer has no {name}; keep this layer in torch.nn")
        if not _is_weight(self, name):
            super().__setattr__(name, value)
        elif name != "weight" and (name in vars(self) or hasattr(value, "device_mesh")):
            # FSDP2 replaces each parameter with a shard, and that with a gathered copy for each
            # pass. Those become plain attributes, where it finds them, and the anchor stays.
            vars(self)[name] = vars(self)["_fsdp_copy"] = value
        else:
            self.register_parameter(name, value)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if _is_weight(self, name):
            _anchor.refuse_write(self._layout.tables[0].name)
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if _is_weight(self, name):
            _anchor.refuse_write(self._layout.tables[0].name)
        super().register_buffer(name, tensor, persistent)

    def __delattr__(self, name: str) -> None:
        if _is_weight(self, name):
            raise AttributeError(
                f"an embtier layer's {name} cannot be removed; if FullyShardedDataParallel does "
                "so, use torch.distributed.fsdp.fully_shard in its place"
            )
        super().__delattr__(name)

    def _lookup(
        self,
        keys: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        bags: int,
        feature_order: list[int] | None = None,
        feature_count: int | None = None,
        texts: FeatureTexts = None,
    ) -> Tensor:
        """Return a batch's rows. The arguments are those of `Batch`, but need not be contiguous.

        `feature_count` is the number of features in the input, if it has more than the layer's.
        """
        if texts is not None and torch.compiler.is_compiling():  # A graph cannot hold strings.
            return self._lookup_outside_graph(keys, offsets, weights, bags, None, None, texts)
        anchors = self._anchors()
        if torch.compiler.is_compiling() or is_tracing() or _compat.is_transformed():
            given = keys, offsets, weights, feature_count or len(self._table_numbers), feature_order
            rows: Tensor = _lookup_op(self._description, anchors, *given, self._width)
            return rows.to(self._like())
        self._check_usable(anchors)
        if torch.is_grad_enabled():
            ids = keys, offsets, bags, feature_order, texts
            rows = _Lookup.apply(self, ids, weights, *anchors)
        else:
            batch = _batch(self._lookup_layout, keys, offsets, weights, bags, feature_order)
            rows = batch.lookup(texts)
        return rows.to(self._like())

    @_compat.uncompiled
    def _lookup_outside_graph(self, *arguments: Any) -> Tensor:
        return self._lookup(*arguments)

    def _reached(self, wanted: Sequence[bool]) -> Sequence[bool]:
        """Narrow `wanted` to the tables whose gradient the running backward pass asks for.

        autograd.grad() and backward(inputs=...) may leave out a table that requires a gradient.
        """
        if _compat.backward_reaches_all_leaves():
            return wanted
        return [want and _is_asked_for(a) for want, a in zip(wanted, self._anchors(), strict=True)]

    def _record(
        self, gradients: Gradients, wanted: Sequence[bool], texts: FeatureTexts = None
    ) -> None:
        """Keep a backward pass's gradients for the step, for the tables that want them."""
        anchors, wanted = self._anchors(), self._reached(wanted)
        backward_pass = _compat.current_backward_pass()
        for feature in self._layout.text_features:
            if wanted[self._table_numbers[feature]]:
                gradients.batch.check_hashes(feature, texts, "write")
        for feature, number in enumerate(self._table_numbers):
            if wanted[number]:
                pending = self._pending_gradients[number]
                pending.add((gradients, feature), anchors[number], backward_pass)
                if texts is not None:
                    pending.texts.append(texts[feature])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        _state.save(self, destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        _state.load(self, state_dict, prefix, missing_keys, unexpected_keys, error_msgs)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"embtier.torch.{type(self).__name__} cannot be copied or pickled, since the rows of "
            f"table '{self._layout.tables[0].name}' live in its store; copy or save "
            "model.state_dict(), or for a separate model, such as an average of the weights, use "
            "embtier.torch.to_dense(model)"
        )


def layers_of(model: torch.nn.Module) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def dense_parameters(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Return the model's parameters, without the anchors that represent its tables."""
    anchors = {anchor for layer in layers_of(model) for anchor in layer._anchors()}
    return [parameter for parameter in model.parameters() if parameter not in anchors]


def _is_weight(layer: Layer, name: str) -> bool:
    """Return whether an attribute is one that a stock layer would keep its rows in."""
    return name == "weight" or (name.startswith("anchor") and _compat.has_parameter(layer, name))


def _padding_key(padding_idx: Key | None, key_types: Sequence[str]) -> int | None:
    if not isinstance(padding_idx, str | bytes):
        return padding_idx
    keys = {_ids.key_of("padding_idx", padding_idx, key_type) for key_type in set(key_types)}
    if len(keys) > 1:
        raise ValueError(
            f"padding_idx {padding_idx!r} is a number to an int64 table, but not to a text table; "
            "pad with another string, or use a collection for each key type"
        )
    return keys.pop()


def _check(tables: Sequence[AnyTable], modes: Sequence[str], max_norm: float | None) -> None:
    for table, mode in zip(tables, modes, strict=True):
        if not isinstance(table, AnyTable):
            raise TypeError(
                f"expected an embtier.Table, not {type(table).__name__}; "
                "make one with store.create_table(name, dim)"
            )
        if table._row_dtype != "float32":
            raise TypeError(f"table '{table.name}' holds plain {table.dtype} values, not weights")
        if table.store is not tables[0].store:
            raise ValueError(
                f"tables '{tables[0].name}' and '{table.name}' are in different stores; "
                "use a collection for each store"
            )
        if mode not in _c.COMBINERS:
            raise ValueError(f"mode is {mode!r}, but embtier pools by 'sum', 'mean' or 'sqrtn'")
    if max_norm is not None and not max_norm > 0:
        raise ValueError(f"max_norm is {max_norm}, but must be above 0")


def _is_asked_for(anchor: Tensor) -> bool:
    """Return whether the running backward pass computes the anchor's gradient."""
    node = _compat.gradient_accumulator(anchor)
    try:
        return _compat.will_execute(node)
    except RuntimeError:
        raise RuntimeError(
            "torch.autograd.grad cannot return the gradient of an embtier table; call backward(), "
            "or leave the layer's parameters out of the inputs"
        ) from None


def _batch(
    layout: Layout,
    keys: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    bags: int,
    feature_order: Sequence[int] | None,
    copy: bool = False,
) -> Batch:
    """Return a Batch of these tensors.

    With `copy` it owns its keys and weights, so the caller may overwrite them before the step. A
    Batch always copies the offsets.
    """
    own = copy_of if copy else Tensor.contiguous
    return Batch(
        layout,
        own(keys),
        None if offsets is None else offsets.contiguous(),
        None if weights is None else own(weights),
        bags,
        feature_order,
    )


class _Lookup(torch.autograd.Function):
    """The eager-mode lookup. The custom ops below would work too, but cost several times more."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, ids: Any, weights: Tensor | None, *_: Tensor) -> Tensor:
        keys, offsets, bags, feature_order, ctx.texts = ids
        ctx.layer = layer
        ctx.batch = batch = _batch(
            layer._layout, keys, offsets, weights, bags, feature_order, copy=True
        )
        if layer._lookup_layout is not layer._layout:
            batch = _batch(layer._lookup_layout, keys, offsets, weights, bags, feature_order)
        return batch.lookup(ctx.texts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: Tensor) -> tuple[Tensor | None, ...]:
        _, _, of_weights, *wanted = ctx.needs_input_grad
        gradients = keep(ctx.batch, rows)
        ctx.layer._record(gradients, wanted, ctx.texts)
        return None, None, gradients.of_weights() if of_weights else None, *[None] * len(wanted)


# The custom ops that compiled and traced graphs use. A lookup is declared pure, because only a step
# writes rows, and no graph contains a step. Recording a gradient is a side effect, and a compiler
# would drop or merge such calls. So that op returns the anchors' gradient, which is always used,
# and each call has its own serial number.

_layers: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()


def _live_layer(description: Tensor) -> Layer | None:
    layer = _layers.get(int(description[0]))
    return None if layer is None or layer._layout.store.closed else layer


def _bag_count(keys: Tensor, offsets: Tensor | None, feature_count: int) -> int:
    """Return the number of bags in each feature. As an argument, a trace would make it constant."""
    return (keys.numel() if offsets is None else offsets.numel() - 1) // feature_count


@torch.library.custom_op("embtier::lookup", mutates_args=())
def _lookup_op(
    description: Tensor,
    anchors: Sequence[Tensor],
    keys: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    feature_count: int,
    feature_order: Sequence[int] | None,
    width: int,
) -> Tensor:
    if (layer := _live_layer(description)) is not None:
        layer._check_usable(layer._anchors())
    layout = _by_name.find_layout(description) if layer is None else layer._lookup_layout
    bags = _bag_count(keys, offsets, feature_count)
    return _batch(layout, keys, offsets, weights, bags, feature_order).lookup()


@torch.library.custom_op("embtier::record", mutates_args=())
def _record_op(
    description: Tensor,
    rows: Tensor,
    keys: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    feature_order: Sequence[int] | None,
    wanted: Sequence[bool],
    of_weights: bool,
    serial: int,
) -> tuple[Tensor, Tensor]:
    if (layer := _live_layer(description)) is None:
        raise RuntimeError(
            "a graph can train its tables only beside the model that it was made from; train that "
            "model, or freeze this graph's anchors with requires_grad_(False)"
        )
    batch = _batch(layer._layout, keys, offsets, weights, len(rows), feature_order, copy=True)
    # A compiled graph reuses this memory once the operator returns, whoever holds it.
    gradients = Gradients(batch, copy_of(rows))
    layer._record(gradients, wanted)
    return rows.new_zeros(1, 1), gradients.of_weights() if of_weights else rows.new_empty(0)


@_lookup_op.register_fake
def _(description: Tensor, anchors: object, keys: Tensor, *arguments: Any) -> Tensor:
    offsets, _weights, feature_count, _feature_order, width = arguments
    return keys.new_empty((_bag_count(keys, offsets, feature_count), width), dtype=torch.float32)


@_record_op.register_fake
def _(description: Tensor, rows: Tensor, keys: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, of_weights, _serial = arguments
    return rows.new_empty(1, 1), rows.new_empty(keys.shape if of_weights else 0)


_serials = itertools.count()


def _prepare_backward(ctx: Any, inputs: Any, output: Tensor) -> None:
    description, anchors, keys, offsets, weights, _, ctx.feature_order, _ = inputs
    ctx.save_for_backward(description, keys, offsets, weights)
    ctx.wanted = [anchor.requires_grad for anchor in anchors]
    ctx.kinds = [(anchor.device, anchor.dtype) for anchor in anchors]
    ctx.of_weights = weights is not None and weights.requires_grad


def _backward(ctx: Any, rows: Tensor) -> tuple[Any, ...]:
    description, *ids = ctx.saved_tensors
    zero, of_weights = _record_op(
        description, rows, *ids, ctx.feature_order, ctx.wanted, ctx.of_weights, next(_serials)
    )
    anchors = [zero.to(*kind) for kind in ctx.kinds]
    return None, anchors, None, None, of_weights if ctx.of_weights else None, None, None, None


_lookup_op.register_autograd(_backward, setup_context=_prepare_backward)
