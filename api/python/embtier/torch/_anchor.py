"""The *anchor*: the parameter that stands for a table in `model.parameters()`.

`_gradient` makes its grad work. Nothing that is done to its value can reach the rows, so this file
turns each such attempt into an error. An anchor stays a plain Parameter, because torch.compile does
not handle subclasses well. So its in-place methods are replaced on the instance, and writes that
avoid them, as torch.clamp_ does, are noticed later by its changed version or value.

Ranks broadcast and average their parameters through `data`, which is harmless. So in a process
group, even of one rank, a write through `data` counts only if it changes the value or is a clamp.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import _compat

_WRITES = [
    name
    for name in dir(Tensor)
    if name.endswith("_")
    and not name.startswith("_")
    and name not in ("requires_grad_", "share_memory_")
]
_CLAMPS = [
    name + end
    for name in ("clamp", "clamp_max", "clamp_min", "clip", "renorm")
    for end in ("", "_")
]
_PLAIN_DATA: Any = Tensor.data
_HOOKS = ["register_hook", "register_post_accumulate_grad_hook"]


def value_for(number: int) -> float:
    """Return an anchor's value, which is exact in half precision and too small to affect a norm.

    It is below zero, so a penalty has a gradient and a clamp at zero changes it. It varies with
    `number`, so a copy from one table's anchor to another's is noticed.
    """
    return -(128 + number % 128) * 2.0**-21


def values_for_ranks(number: int) -> tuple[float, float]:
    """Return an unsharded table's value on this rank, and another that a broadcast may bring.

    Rank 0's differs from the others', so averaging the ranks' parameters is noticed.
    """
    first, rest = value_for(number), value_for(number + 64)
    is_first = not (dist.is_available() and dist.is_initialized() and dist.get_rank() > 0)
    return (first, rest) if is_first else (rest, first)


def values_for_shards(number: int) -> tuple[float, ...]:
    """Return a sharded table's value on every rank, and those to which their mean may round."""
    value = value_for(number)
    return value, *(value + half_ulps * 2.0**-38 for half_ulps in range(-8, 9))


def new_anchor() -> nn.Parameter:
    """Return an anchor. Like a weight it is 2-D, so code that picks weights by shape picks it."""
    device = torch.get_default_device()
    with torch.inference_mode(False):
        return nn.Parameter(torch.empty(1, 1, device="cpu" if device.type == "meta" else device))


def is_anchor(parameter: Tensor) -> bool:
    return "_embtier_table" in parameter.__dict__


def guard(anchor: Tensor, table_name: str, value: float) -> None:
    """Give an anchor its value, and make it refuse writes, hooks and penalties."""
    with torch.inference_mode(anchor.is_inference()):
        _PLAIN_DATA.__get__(anchor).fill_(value)
    vars(anchor)["_embtier_version"] = _version(anchor)
    if is_anchor(anchor):
        return
    _guard_data()
    required = anchor.requires_grad
    anchor.requires_grad_().register_hook(partial(_refuse_penalty, table_name))  # type: ignore[no-untyped-call]
    anchor.requires_grad_(required)
    vars(anchor).update(dict.fromkeys(_WRITES, partial(refuse_write, table_name)))
    vars(anchor).update(dict.fromkeys(_HOOKS, partial(_refuse_hook, table_name)))
    vars(anchor)["_embtier_table"] = table_name


def _version(anchor: Tensor) -> int:
    return 0 if anchor.is_inference() else _compat.version_of(anchor)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@cache
def _guard_data() -> None:
    """Make writes through an anchor's `data` count. An instance cannot override that attribute."""

    def data_of(parameter: Tensor) -> Tensor:
        data: Tensor = _PLAIN_DATA.__get__(parameter)
        if (table_name := parameter.__dict__.get("_embtier_table")) is not None:
            data = data if _is_distributed() else parameter.detach()  # That shares the version.
            vars(data).update(dict.fromkeys(_CLAMPS, partial(refuse_write, table_name)))
        return data

    def set_data(parameter: Tensor, data: Tensor) -> None:
        if is_anchor(parameter) and not _is_distributed() and not _is_move(parameter, data):
            vars(parameter)["_embtier_version"] = None
        _PLAIN_DATA.__set__(parameter, data)

    nn.Parameter.data = property(data_of, set_data)  # type: ignore[assignment]


def _is_move(anchor: Tensor, data: Tensor) -> bool:
    """Return whether `data` may be the anchor itself, or the same in another type or memory."""
    if (data.dtype, data.device) != (anchor.dtype, anchor.device):
        return True
    return data.data_ptr() == anchor.data_ptr() or data.is_pinned()


def was_written(anchor: Tensor) -> bool:
    """Return whether a write has reached the anchor. This does not wait for a GPU."""
    version = _version(anchor)
    return bool(anchor.__dict__.get("_embtier_version", version) != version)


def check(anchor: Tensor, table_name: str, values: Sequence[float], reads_value: bool) -> None:
    """Raise if the anchor was written to, or if it `reads_value` and that is none of `values`.

    Afterwards it has its own value again, the first of `values`.
    """
    is_written = was_written(anchor)
    found: float = values[0]
    if reads_value and not anchor.is_meta:
        found = anchor.numel() == 1 and anchor.item()
    if is_written or found != values[0]:
        _PLAIN_DATA.__set__(anchor, anchor.new_full((1, 1), values[0]))
        vars(anchor)["_embtier_version"] = _version(anchor)
        if is_written or found not in values:
            refuse_write(table_name)


def refuse_write(table_name: str, *_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        f"table '{table_name}': a write to a layer's weight or parameters cannot reach its rows. "
        "Set rows with layer.table.upsert(keys, rows) or create_table(initializer=...), train them "
        "with embtier.torch.Optimizer(model), and loop over embtier.torch.dense_parameters(model) "
        "in place of model.parameters()"
    )


def _refuse_hook(table_name: str, _: object) -> NoReturn:
    raise RuntimeError(
        f"table '{table_name}': a hook on a layer's parameter would never see the rows' gradient; "
        "hook the layer's output, and loop over embtier.torch.dense_parameters(model)"
    )


def _refuse_penalty(table_name: str, gradient: Tensor | None) -> None:
    # A lookup gives its anchor no gradient, or zeros if it is compiled.
    if gradient is not None and gradient.any():
        raise RuntimeError(
            f"table '{table_name}': the loss has a term in its layer's parameter, such as a "
            "penalty on model.parameters(), which cannot reach the rows; sum over "
            "embtier.torch.dense_parameters(model), and give the table's optimizer a weight_decay "
            "or penalize the layer's output"
        )
