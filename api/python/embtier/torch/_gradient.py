"""A table's gradient between backward() and step().

PyTorch's tools reach gradients through ``parameter.grad``. A table has no dense weight, so a module
holds an *anchor* for it: a parameter of one element, made by `_anchor`. The real gradient
is kept in a `PendingGradient`. While there is one, the anchor's ``grad`` is a `GradProxy`, which
forwards operations to it. So zero_grad, clipping and GradScaler work unchanged, and no norm is
computed unless they ask for one.
"""

from __future__ import annotations

import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import RemoteTable
from .._texts import Texts
from . import _compat
from ._anchor import check, guard, is_anchor, values_for_ranks
from ._batch import AnyTable, FeatureGradient, coalesce, gradient_norm, table_norms
from ._compat import uncompiled

if TYPE_CHECKING:
    from ._layer import Layer

# The numbers of backward passes without a step after which a warning is raised.
PASSES_WITHOUT_OPTIMIZER = 3
PASSES_WITHOUT_STEP = 100

CLAMPS = ("clamp_", "clamp_min_", "clamp_max_", "nan_to_num_")

_ONLY_IN_PLACE = (
    "the gradient of an embtier table cannot be assigned to; change it in place, as in "
    "parameter.grad.mul_(0.5) or parameter.grad.clamp_(-1, 1)"
)

_table_numbers = itertools.count()


# The last CUDA tensor that `_as_float` read, its version, and its value.
_last_factor: tuple[weakref.ref[torch.Tensor], int, float] | None = None


def _as_float(factor: Any) -> float:
    """Read a factor. Clipping gives all tables the same tensor, and each read waits for its GPU."""
    global _last_factor
    if not isinstance(factor, torch.Tensor) or not factor.is_cuda or factor.is_inference():
        return float(factor)
    last, version = _last_factor, _compat.version_of(factor)
    if last is None or last[0]() is not factor or last[1] != version:
        _last_factor = last = weakref.ref(factor), version, float(factor)
    return last[2]


class PendingGradient:
    """The gradient that the next step will apply to one table, from all modules that use it."""

    def __init__(self, table: AnyTable) -> None:
        self.table = table
        self._value_number = next(_table_numbers)
        self.anchor_values: Sequence[float] = values_for_ranks(self._value_number)
        self.layers: weakref.WeakSet[Layer] = weakref.WeakSet()
        self.rank_and_size = (0, 1)  # The table's shard, and the number of shards.
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.passes = 0  # Backward passes since the last step.
        self._last_pass = -1
        # Only one of the table's anchors gets the proxy, so that a global norm counts the table
        # once.
        self._anchor: torch.Tensor | None = None
        self._proxy: GradProxy | None = None
        self._reset()

    def _reset(self) -> None:
        self.parts: list[FeatureGradient] = []
        # The texts of the keys in `parts`, which the step stores in a text table.
        self.texts: list[Texts | None] = []
        self.scale = 1.0
        # Under DDP, the ranks that each apply their own gradient to this remote table.
        self.workers = 1
        # The cached L2 norm of `parts`, before `scale`.
        self._norm: float | None = None
        self._zeroed = False
        self._unscaled = False
        # Set if GradScaler found an overflow. It then skips the step, so the next pass must clear
        # this gradient.
        self.overflowed = False
        self._dense_stepped = False  # Set once another optimizer has stepped the anchor.

    def clear(self) -> None:
        if self.parts and self._anchor is not None:
            self._anchor.grad = None
        self._reset()

    def move_anchors(self) -> None:
        """Give the anchors a new value, as a step gives a weight.

        Writing an older copy or an average of the parameters into them is then noticed.
        """
        anchors = {
            _compat.parameter(layer, f"anchor{layer._pending_gradients.index(self)}")
            for layer in self.layers
            if self in layer._pending_gradients
        }
        for anchor in anchors:
            check(anchor, self.table.name, self.anchor_values, reads_value=anchor.is_cpu)
        self.anchor_values = self._next_anchor_values()
        for anchor in anchors:
            guard(anchor, self.table.name, self.anchor_values[0])

    def _next_anchor_values(self) -> Sequence[float]:
        self._value_number += 1
        return values_for_ranks(self._value_number)

    def _was_cleared(self) -> bool:
        """Return whether a zero_grad has reached the anchor since the last backward pass."""
        assert self._anchor is not None
        gradient = self._anchor.grad
        if gradient is self._proxy:
            return self._zeroed
        if gradient is not None and gradient.any():
            raise RuntimeError(
                f"table '{self.table.name}': its anchor's grad was replaced, which cannot change "
                "the rows' gradients; change it in place, as in parameter.grad.mul_(0.5)"
            )
        return True

    def is_due(self) -> bool:
        """Return whether a step has something to apply.

        In ``dense.step(); dense.zero_grad(); sparse.step()``, a dense optimizer that was given all
        the model's parameters clears the anchor too. The gradient survives that.
        """
        return bool(self.parts) and (not self._was_cleared() or self._dense_stepped)

    def add(self, part: FeatureGradient, anchor: torch.Tensor, backward_pass: int) -> None:
        """Add one feature's gradient from a backward pass, and put the proxy on the anchor."""
        global _last_factor
        _last_factor = None  # A graph's replay rewrites a tensor, and leaves its version as it was.
        if self.parts and (self._was_cleared() or self.overflowed):
            self.clear()
        if not self.parts:
            if anchor is not self._anchor or self._proxy is None:
                self._anchor, self._proxy = anchor, GradProxy(self, anchor)
            try:
                anchor.grad = self._proxy
            except RuntimeError:  # The model has moved to another dtype or device.
                anchor.grad = self._proxy = GradProxy(self, anchor)
        else:
            self.check_max_norms(
                self.parts[0][0].batch.layout.max_norm, part[0].batch.layout.max_norm
            )
            if self.scale != 1:
                self._summed()
            self._norm = None
            self._unscaled = self._dense_stepped = False
        self.parts.append(part)
        if backward_pass != self._last_pass:
            self._last_pass = backward_pass
            self.passes += 1
            if self.passes in (PASSES_WITHOUT_OPTIMIZER, PASSES_WITHOUT_STEP):
                self._warn_if_forgotten()

    def check_max_norms(self, one: float | None, other: float | None) -> None:
        if one != other:
            raise ValueError(
                f"table '{self.table.name}' has layers with max_norm {one} and {other}, but a step "
                "clips its stored rows to one norm; give them the same max_norm"
            )

    def _warn_if_forgotten(self) -> None:
        if self.passes == PASSES_WITHOUT_STEP or not self.optimizers:
            warnings.warn(
                f"table '{self.table.name}' has had {self.passes} backward passes and no step, so "
                "it is not learning, and its gradients pile up in memory unless they are cleared; "
                "call step() on an embtier.torch.Optimizer(model), or freeze the layer with "
                "requires_grad_(False)",
                RuntimeWarning,
                stacklevel=2,
            )

    def _summed(self) -> torch.Tensor:
        """Coalesce the gradient into one scaled row for each distinct key, and return the rows."""
        summed = coalesce(self.parts)
        summed.rows.mul_(self.scale)
        self.parts, self.scale, self._norm = [(summed, 0)], 1.0, None
        return summed.rows

    # The operations that GradProxy forwards.

    def norm(self, order: float = 2) -> float:
        if not self.parts or self._zeroed:
            return 0.0
        if self.workers > 1:
            raise RuntimeError(
                f"table '{self.table.name}' is on servers, so each rank of DistributedDataParallel "
                "has its own gradient for it, and clipping or GradScaler would treat the ranks' "
                "dense weights differently; clip embtier.torch.dense_parameters(model) and train "
                "with no GradScaler, or use sharded layers"
            )
        if order != 2:
            rows = self._summed()
            return float(torch.linalg.vector_norm(rows, order)) if len(rows) else 0.0
        if self._norm is None:
            on_gpu = self.parts[0][0].batch.on_gpu
            self._norm = self._norm_with_others() if on_gpu else gradient_norm(self.parts)
        return self._norm * abs(self.scale)

    def _norm_with_others(self) -> float:
        """Return the L2 norm, and cache those of the other tables that step with this one.

        Clipping asks for each in turn, and every call to a GPU waits for it.
        """
        others = [
            (each, each.parts, each.parts.copy())
            for each in all_pending_gradients()
            if each.parts
            and each._norm is None
            and each.table is not self.table
            and each.table.store is self.table.store
            and not self.optimizers.isdisjoint(each.optimizers)
        ]
        own, *norms = table_norms([self.parts, *(parts for *_, parts in others)])
        for (each, listed, parts), norm in zip(others, norms, strict=True):
            if each.parts is listed and len(listed) == len(parts):  # Another thread may add to it.
                each._norm = norm
        return own

    def change(self, name: str, *arguments: Any, **options: Any) -> None:
        """Apply the in-place tensor operation of that name, such as "mul_", to the gradient."""
        if not self.parts:
            return
        if name == "zero_":
            self._zeroed = True
        elif name in ("mul_", "div_") and not options:
            factor = _as_float(arguments[0])
            self.scale *= factor if name == "mul_" else 1 / factor if factor else math.inf
            if not 0 < self.scale < math.inf:  # The engine accepts only a positive, finite scale.
                self._summed()
        elif name in CLAMPS:
            getattr(self._summed(), name)(*arguments, **options)
        else:
            raise NotImplementedError(
                f"table '{self.table.name}': its gradient can be scaled, clamped or zeroed, but "
                f"has no {name}(); leave its anchor out of the parameters that you change"
            )

    def unscale(self, factor: float) -> None:
        # GradScaler unscales once for each optimizer that holds the anchor, but only the first may
        # count. It passes a factor of 1 when it only checks for overflow.
        if factor != 1 and not self._unscaled:
            self._unscaled = True
            self.change("mul_", factor)

    def all_reduce(self, group: Any, factor: float | None) -> None:
        """Become the mean over the group, times `factor`. That is None for other reductions."""
        if group.size() > 1:
            self.refuse_replicas("an all_reduce of its gradient")

    def refuse_replicas(self, cause: str) -> NoReturn:
        if isinstance(self.table, RemoteTable):
            raise RuntimeError(
                f"table '{self.table.name}' is on servers, where each worker takes its own steps, "
                f"so it cannot train under {cause}; use DistributedDataParallel, or sharded layers "
                "on a store for each rank"
            )
        raise RuntimeError(
            f"table '{self.table.name}' is not sharded, so under {cause} each rank would train its "
            "own copy, and the copies would drift apart; use embtier.torch's ShardedEmbeddingBag, "
            "ShardedEmbedding, ShardedEmbeddingBagCollection or convert(sharded=True), or freeze it"
        )

    def note_dense_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Record that another optimizer, which cannot move the rows, is stepping the anchor."""
        if self.parts and not self._was_cleared():
            if not self.optimizers:
                raise RuntimeError(
                    f"table '{self.table.name}' has a gradient that {type(optimizer).__name__} "
                    "cannot apply; step embtier.torch.Optimizer(model, dense=optimizer) in its "
                    "place, or freeze the layer with requires_grad_(False)"
                )
            self._dense_stepped = True


class GradProxy(torch.Tensor):
    """An anchor's grad. It reads as the norm of the table's gradient, and forwards changes."""

    _pending: weakref.ref[PendingGradient]
    __torch_function__ = _compat.NO_TORCH_FUNCTION

    def __new__(cls, pending: PendingGradient, like: torch.Tensor) -> GradProxy:  # noqa: PYI034
        self: GradProxy = _compat.tensor_without_data(cls, like)
        # The reference is weak, since the garbage collector cannot follow a cycle through a grad.
        self._pending = weakref.ref(pending)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of an embtier table, of norm {self._value().item():g}>"

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:  # Module.to() assigns a gradient to itself, if it stays as it is.
            raise NotImplementedError(_ONLY_IN_PLACE)

    def _value(self, order: float = 2) -> torch.Tensor:
        pending = self._pending()
        value = pending.norm(order) if pending else 0.0
        # A copy to a GPU would wait for it, and a fill does not.
        device = self.device if self.is_cuda else None
        norm = torch.full(self.shape, value, dtype=torch.float64, device=device)
        return norm.to(self.device, self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        first, *rest = args
        # The proxy was passed as out=.
        if any(isinstance(each, GradProxy) for each in kwargs.values()):
            raise NotImplementedError(_ONLY_IN_PLACE)
        if name == _compat.UNSCALE_OP:
            return _unscale(func, first, *rest)
        if func.namespace in _compat.COLLECTIVES:
            return _collective(func, args, kwargs)
        changes_many = name.startswith(_compat.FOREACH_PREFIX) and name.endswith("_")
        if changes_many and any(isinstance(each, GradProxy) for each in first):
            for i, tensor in enumerate(first):
                own = [each[i] if isinstance(each, list) else each for each in rest]
                getattr(tensor, name.removeprefix(_compat.FOREACH_PREFIX))(*own, **kwargs)
            return None
        if isinstance(first, GradProxy) and (pending := first._pending()):
            if name in ("add", "add_") and _compat.current_backward_pass() != -1:
                return first  # Autograd is adding a compiled lookup's zeros.
            if func.is_view:
                plain = torch.empty(first.shape, dtype=first.dtype, device=first.device)
                return GradProxy(pending, func(plain, *rest, **kwargs))
            if name.endswith("_"):
                # Under FSDP2, clipping computes its factor as a DTensor.
                rest = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in rest]
                pending.change(name, *rest, **kwargs)
                return first
        is_norm = name.removeprefix(_compat.FOREACH_PREFIX) in ("linalg_vector_norm", "norm")
        order = rest[0] if is_norm and rest and rest[0] is not None else 2
        args, kwargs = _compat.map_instances(
            GradProxy, lambda each: each._value(order), (args, kwargs)
        )
        return func(*args, **kwargs)


def _collective(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator of torch.distributed whose arguments include proxies."""
    if func.overloadpacket.__name__ != "allreduce_":
        raise NotImplementedError(
            "the gradient of an embtier table takes no collective but dist.all_reduce; use sharded "
            "layers, which average their own gradients, and embtier.torch.dense_parameters(model)"
        )
    (proxy,), boxed_group, *rest = args
    group = _compat.process_group(boxed_group)
    # Reducing this in the gradient's place shows what the reduction does. A sum or an average
    # gives the mean over the ranks, times a factor.
    probe = torch.tensor([1, group.rank()], dtype=torch.float32, device=proxy.device)
    result = func([probe], boxed_group, *rest, **kwargs)
    if result[1] is not None:
        result[1].wait()
    factor, ranks = probe.tolist()
    if pending := proxy._pending():
        is_linear = math.isclose(ranks, factor * (group.size() - 1) / 2, rel_tol=1e-4)
        pending.all_reduce(group, factor if is_linear else None)
    return result


def _unscale(
    func: Callable[..., None],
    gradients: list[torch.Tensor],
    found_inf: torch.Tensor,
    factor: torch.Tensor,
) -> None:
    """Run GradScaler's unscale operator on a list of dense gradients and proxies."""
    if dense := [each for each in gradients if not isinstance(each, GradProxy)]:
        func(dense, found_inf, factor)
    for each in gradients:
        if isinstance(each, GradProxy) and (pending := each._pending()):
            if not math.isfinite(pending.norm()):
                found_inf.fill_(1)
                pending.overflowed = True
            pending.unscale(_as_float(factor))


# Every live pending gradient. The key is id(table), or for a Shard the id of the Shard itself.
_pending_gradients: weakref.WeakValueDictionary[int, PendingGradient] = (
    weakref.WeakValueDictionary()
)


# The gradients that each running step of a dense optimizer has taken off its anchors.
_hidden: weakref.WeakKeyDictionary[torch.optim.Optimizer, dict[torch.Tensor, torch.Tensor]] = (
    weakref.WeakKeyDictionary()
)


def pending_gradient_of(table: AnyTable) -> PendingGradient:
    """Return the one PendingGradient that all unsharded layers of a table share."""
    _watch_other_optimizers()
    return _pending_gradients.setdefault(id(table), PendingGradient(table))


def register(pending: PendingGradient) -> None:
    _pending_gradients[id(pending)] = pending


def all_pending_gradients() -> list[PendingGradient]:
    return list(_pending_gradients.values())


@functools.cache
def _watch_other_optimizers() -> None:
    """Hide the anchors' gradients from dense optimizers, which would only move the anchors."""

    def hide(optimizer: Any) -> None:
        hidden = _hidden.setdefault(optimizer, {})
        for group in optimizer.param_groups:
            for anchor in filter(is_anchor, group["params"]):
                if (gradient := anchor.grad) is not None:
                    if isinstance(gradient, GradProxy) and (pending := gradient._pending()):
                        pending.note_dense_step(optimizer)
                    hidden[anchor], anchor.grad = gradient, None

    def show(optimizer: Any, *_: object) -> None:
        for anchor, gradient in _hidden.pop(optimizer, {}).items():
            if anchor.grad is None:
                anchor.grad = gradient

    def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(optimizer, "_steps_tables", False) or not _pending_gradients:
            return None
        hide(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return None

        def with_gradients() -> Any:
            show(optimizer)
            loss = closure()
            hide(optimizer)
            return loss

        if len(args) > 1:
            return (optimizer, with_gradients, *args[2:]), kwargs
        return args, kwargs | {"closure": with_gradients}

    register_optimizer_step_pre_hook(uncompiled(before))
    register_optimizer_step_post_hook(uncompiled(show))
