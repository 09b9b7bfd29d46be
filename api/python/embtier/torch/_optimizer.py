"""`Optimizer`, which applies the pending gradients of a model's tables."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import filterfalse
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import RemoteTable
from . import _compat
from ._anchor import is_anchor
from ._batch import Step, apply
from ._compat import uncompiled
from ._gradient import PendingGradient
from ._layer import layers_of
from ._ranks import Ranks
from ._shard import Shard, sharded_step

# The key, in a dense optimizer's group, of the "lr" at which its tables step at their own rates.
REFERENCE_LR = "reference_lr"
# The keys by which a stock optimizer's group sets the update rule, which a table keeps to itself.
RULE_OPTIONS = frozenset({"betas", "eps", "lr_decay", "maximize", "momentum", "weight_decay"})


class Optimizer(torch.optim.Optimizer):
    """Applies the gradients of all the tables in a model, and can step its dense parameters too.

    Each table owns its update rule and optimizer state. `lr` overrides the tables' own rates.

    Without `dense`, there is a parameter group for each table, with the table's name under "table"
    and its rate under "lr".

    With `dense`, this is the one optimizer that a trainer expects. It has the parameter groups and
    the state of `dense`, and steps it after the tables. When a group's "lr" changes, the rates of
    its tables change by the same factor. A table belongs to the group that has its layer's
    parameters, or else to the first.
    """

    _steps_tables = True

    def __init__(
        self,
        model: torch.nn.Module,
        lr: float | None = None,
        *,
        dense: torch.optim.Optimizer | None = None,
    ) -> None:
        anchors = _anchors_by_table(model)
        if lr is not None and not 0 <= lr < float("inf"):
            raise ValueError(f"lr is {lr}, but must be finite and at least 0")
        self.dense: torch.optim.Optimizer | None = None
        self._pending_gradients: list[PendingGradient] = []
        self._rates = [pending.table.optimizer.lr if lr is None else lr for pending in anchors]
        groups = [
            {"params": anchors[pending], "table": pending.table.name, "lr": rate}
            for pending, rate in zip(anchors, self._rates, strict=True)
        ]
        super().__init__(groups, {"lr": self._rates[0]})
        self._pending_gradients, self._layers = list(anchors), layers_of(model)
        self._anchors = [anchor for own in anchors.values() for anchor in own]
        if dense is not None:
            self._adopt(dense, list(anchors.values()))
        # The first step looks for FSDP2, which may be applied after this.
        self._unchecked_model: torch.nn.Module | None = model
        self._is_replicated = False
        self._shards: dict[Ranks, list[Shard]] = {}
        for pending in self._pending_gradients:
            pending.optimizers.add(self)
            if isinstance(pending, Shard):
                pending.default_anchor = anchors[pending][0]
                self._shards.setdefault(pending.ranks, []).append(pending)

    def _adopt(self, dense: torch.optim.Optimizer, anchors: list[list[Tensor]]) -> None:
        """Take the dense optimizer's groups and state as this one's."""
        if not isinstance(dense, torch.optim.Optimizer) or isinstance(dense, Optimizer):
            raise TypeError(
                f"dense is {dense!r:.60}, but must be the optimizer of the dense parameters, such "
                "as torch.optim.Adam(model.parameters())"
            )
        groups = dense.param_groups
        if any(group.get("maximize") for group in groups):
            raise ValueError(
                "dense has maximize=True, but tables minimize; negate the loss instead"
            )
        numbers = {each: i for i, group in enumerate(groups) for each in group["params"]}
        # Trainers clip and unscale the gradients of an optimizer's parameters, so the groups must
        # have every anchor.
        groups[0]["params"] += [anchor for anchor in self._anchors if anchor not in numbers]
        self._group_numbers = [numbers.get(own[0], 0) for own in anchors]
        # A scheduler that the dense optimizer has already may have moved "lr".
        references = [_number(group.get("initial_lr", group.get("lr"))) for group in groups]
        for i, own in enumerate(anchors):
            if own[0] in numbers and references[numbers[own[0]]] == 0:  # A rate of 0 freezes.
                self._rates[i] = 0.0

        def share(_: object = None) -> None:
            self.param_groups, self.state = dense.param_groups, dense.state
            for group, reference in zip(self.param_groups, references):  # noqa: B905
                group.setdefault(REFERENCE_LR, reference)

        self.dense, self.defaults = dense, dense.defaults
        share()
        dense.register_load_state_dict_post_hook(share)  # Loading replaces the groups and state.
        for call in ("state_dict", "load_state_dict"):
            for name in (f"register_{call}_pre_hook", f"register_{call}_post_hook"):
                setattr(self, name, getattr(dense, name))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.dense is not None:
            self.dense.add_param_group(param_group)
        elif self._pending_gradients:
            raise TypeError(
                "this embtier.torch.Optimizer steps only the tables of the model that it was "
                "given; pass the optimizer of other parameters as Optimizer(model, dense=...)"
            )
        else:
            super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Return the rates and the dense state. The tables' optimizer state is in their rows."""
        saved = super().state_dict() if self.dense is None else self.dense.state_dict()
        # torch.distributed.checkpoint wants an entry for each parameter, even an empty one.
        anchors = set(self._anchors)
        for group, own in zip(saved["param_groups"], self.param_groups, strict=True):
            for number, parameter in zip(group["params"], own["params"], strict=True):
                if parameter in anchors:
                    saved["state"].setdefault(number, {})
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = [group["table"] for group in state_dict["param_groups"] if "table" in group]
        own = [group["table"] for group in self.param_groups if "table" in group]
        if saved != own:
            raise ValueError(
                f"the state is for the tables {saved}, but this optimizer has groups for {own}; "
                "make it as the saved one was made, with or without dense="
            )
        state = {key: each for key, each in state_dict["state"].items() if each}
        load = super().load_state_dict if self.dense is None else self.dense.load_state_dict
        load(state_dict | {"state": state})

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "embtier.torch.Optimizer cannot be copied or pickled, since it refers to open tables; "
            "save its state_dict()"
        )

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Make one apply on each table that has a gradient, clear that gradient, and step `dense`.

        A store's tables change atomically: if a gradient is not finite, none of them changes, nor
        does a dense parameter, and this raises. With sharded tables every rank must call it, and a
        gradient that is not finite stops the step on all ranks. With remote tables, each worker's
        step is its own, and waits for no other's.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._refuse_replicas()
        with ExitStack() as stack:
            for ranks, shards in self._shards.items():
                stack.enter_context(sharded_step(ranks, shards))
            self._apply()
        if self.dense is not None:
            self._step_dense(self.dense, closure)
        return loss

    def _refuse_replicas(self) -> None:
        if (model := self._unchecked_model) is not None:
            self._unchecked_model = None
            is_fsdp = any(_compat.is_fully_sharded(each) for each in model.modules())
            self._is_replicated = is_fsdp and dist.get_world_size() > 1
        for pending in self._pending_gradients if self._is_replicated else ():
            if not isinstance(pending, Shard) and pending.is_due():
                pending.refuse_replicas("FSDP")

    def _step_dense(self, dense: torch.optim.Optimizer, closure: Callable[[], Any] | None) -> None:
        def evaluate_again() -> Any:
            assert closure is not None
            loss = closure()
            self._drop_gradients()
            return loss

        self._drop_gradients()
        with _without_anchors(dense):
            # An optimizer such as L-BFGS evaluates the loss itself, many times. The tables have
            # taken their one step by then.
            if closure is not None and _needs_closure(type(dense)):
                dense.step(evaluate_again)
            else:
                dense.step()

    def _current_rates(self) -> list[float]:
        if self.dense is None:
            for group in self.param_groups:
                if not RULE_OPTIONS.isdisjoint(group):
                    raise ValueError(
                        f"table '{group['table']}': only its group's lr can change, and not "
                        f"{sorted(RULE_OPTIONS & group.keys())}; give those to its own optimizer, "
                        "in create_table"
                    )
            return [float(group["lr"]) for group in self.param_groups]
        factors = {i: _factor(self.param_groups[i]) for i in set(self._group_numbers)}
        return [rate * factors[i] for rate, i in zip(self._rates, self._group_numbers, strict=True)]

    def _apply(self) -> None:
        by_store: dict[int, list[Step]] = {}
        due: list[PendingGradient] = []
        for pending, rate in zip(self._pending_gradients, self._current_rates(), strict=True):
            if pending.is_due():
                due.append(pending)
                step = (pending.parts, rate, pending.scale / pending.workers, pending.texts)
                by_store.setdefault(id(pending.table.store), []).append(step)
        # One table is enough to notice a write to all parameters. All ranks pick the same shard.
        if due:
            next((each for each in due if isinstance(each, Shard)), due[0]).move_anchors()
        for layer in self._layers:
            if layer._rivals and layer._pending_gradients[0] in due:
                layer._displace_rivals()
        for store, steps in by_store.items():
            try:
                apply(steps)
            except BaseException:
                # Some servers may have taken the step, so another try must not repeat it.
                for pending in due:
                    if isinstance(pending.table, RemoteTable):
                        pending.clear()
                raise
            for pending in self._pending_gradients:
                if id(pending.table.store) == store:
                    pending.clear()
                    pending.passes = 0

    def _drop_gradients(self) -> None:
        for pending in self._pending_gradients:
            if pending.parts:
                pending.clear()
        for anchor in self._anchors:
            anchor.grad = None

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the tables' gradients, and clear those of `dense`."""
        self._drop_gradients()
        if self.dense is not None:
            self.dense.zero_grad(set_to_none)


def _anchors_by_table(model: torch.nn.Module) -> dict[PendingGradient, list[Tensor]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"embtier.torch.Optimizer takes the model itself, not a {type(model).__name__}: "
            "write Optimizer(model) in place of Optimizer(model.parameters())"
        )
    # The inner dict is an ordered set, because tied layers share an anchor.
    anchors: dict[PendingGradient, dict[Tensor, None]] = {}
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
    return {pending: list(own) for pending, own in anchors.items()}


@contextmanager
def _without_anchors(dense: torch.optim.Optimizer) -> Iterator[None]:
    """Take the anchors out of the groups, as some optimizers write to every parameter."""
    lists = [(group["params"], group["params"].copy()) for group in dense.param_groups]
    try:
        for parameters, whole in lists:
            parameters[:] = filterfalse(is_anchor, whole)
        yield
    finally:
        for parameters, whole in lists:
            parameters[:] = whole


def _number(lr: Any) -> float | None:
    """Return a group's rate as a float. It may be a tensor, or None if the optimizer picks it."""
    return None if lr is None else float(lr)


def _factor(group: dict[str, Any]) -> float:
    """Return the factor by which a dense group's rate has changed."""
    lr, reference = _number(group.get("lr")), group[REFERENCE_LR]
    if lr == reference:
        return 1.0
    if lr is None or not reference:
        raise ValueError(
            f"the dense optimizer's lr went from {reference} to {lr}, which gives no factor for "
            "the tables' rates; create it with its full lr, and let a scheduler lower that"
        )
    return lr / float(reference)


def _needs_closure(kind: type[torch.optim.Optimizer]) -> bool:
    closure = inspect.signature(kind.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
