"""`Optimizer`, which applies the pending gradients of a model's tables."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ._batch import Step, apply
from ._compat import uncompiled
from ._gradient import PendingGradient
from ._layer import layers_of
from ._ranks import Ranks
from ._shard import Shard, sharded_step


class Optimizer(torch.optim.Optimizer):
    """Applies the gradients of all the tables in a model.

    Each table owns its update rule and optimizer state. This class holds only the learning rates:
    it has a parameter group for each table, with the table's name under "table". `lr` overrides the
    tables' own rates.
    """

    _steps_tables = True

    def __init__(self, model: torch.nn.Module, lr: float | None = None) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"embtier.torch.Optimizer takes the model itself, not a {type(model).__name__}: "
                "write Optimizer(model) in place of Optimizer(model.parameters())"
            )
        if lr is not None and not 0 <= lr < float("inf"):
            raise ValueError(f"lr is {lr}, but must be finite and at least 0")
        # The inner dict is an ordered set, because tied layers share an anchor.
        anchors: dict[PendingGradient, dict[torch.Tensor, None]] = {}
        for layer in layers_of(model):
            for pending, anchor in zip(layer._pending_gradients, layer._anchors(), strict=True):
                anchors.setdefault(pending, {})[anchor] = None
        if not anchors:
            raise ValueError(
                f"{type(model).__name__} has no embtier layer; build it with embtier.torch's "
                "modules, or call embtier.torch.convert on it first"
            )
        if len({id(pending.table) for pending in anchors}) < len(anchors):
            raise ValueError(
                "a table has both sharded and unsharded layers, or layers of different process "
                "groups; shard all its layers alike"
            )
        self._pending_gradients: list[PendingGradient] = []
        groups = [
            {
                "params": list(parameters),
                "table": pending.table.name,
                "lr": pending.table.optimizer.lr if lr is None else lr,
            }
            for pending, parameters in anchors.items()
        ]
        super().__init__(groups, {"lr": groups[0]["lr"]})
        self._pending_gradients = list(anchors)
        self._shards: dict[Ranks, list[Shard]] = {}
        for pending in self._pending_gradients:
            pending.optimizers.add(self)
            if isinstance(pending, Shard):
                pending.default_anchor = next(iter(anchors[pending]))
                self._shards.setdefault(pending.ranks, []).append(pending)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._pending_gradients:
            raise TypeError(
                "embtier.torch.Optimizer steps only the tables of the model that it was given; "
                "make another optimizer for other parameters"
            )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = [group.get("table") for group in state_dict["param_groups"]]
        own = [group["table"] for group in self.param_groups]
        if saved != own:
            raise ValueError(f"the state is for the tables {saved}, but this optimizer has {own}")
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "embtier.torch.Optimizer cannot be copied or pickled, since it refers to open tables; "
            "save its state_dict()"
        )

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Make one apply on each table that has a gradient, and clear that gradient.

        A store's tables change atomically: if a gradient is not finite, none of them changes, and
        this raises. With sharded tables every rank must call it, and a gradient that is not finite
        stops the step on all ranks.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with ExitStack() as stack:
            for ranks, shards in self._shards.items():
                stack.enter_context(sharded_step(ranks, shards))
            self._apply()
        return loss

    def _apply(self) -> None:
        by_store: dict[int, list[Step]] = {}
        for pending, group in zip(self._pending_gradients, self.param_groups, strict=True):
            if pending.is_due():
                step = (pending.parts, float(group["lr"]), pending.scale)
                by_store.setdefault(id(pending.table.store), []).append(step)
        for store, steps in by_store.items():
            apply(steps)
            for pending in self._pending_gradients:
                if id(pending.table.store) == store:
                    pending.clear()
                    pending.passes = 0

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the tables' gradients."""
        for pending in self._pending_gradients:
            if pending.parts:
                pending.clear()
