"""The trace of an export, and the sizes of the inputs for which that trace holds."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import _patches
from torch.fx.experimental import _config as fx_config
from torch.utils._sympy.functions import FloorDiv

from .. import UnsupportedError, _bundle_shapes

GROWTH = 4


@dataclass
class Trace:
    """An ExportedProgram, and the axes and conditions that `_bundle_shapes` checks."""

    program: Any
    axes: dict[str, list[int | str]]
    conditions: dict[str, Any]


def trace(model: nn.Module, call: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Trace:
    """Trace a call of the model. An axis is dynamic unless the model fixes its size.

    PyTorch takes shortcuts for an axis of size 1, which hold for no other size. A trace reads no
    values, so such an example is first tried with longer axes.
    """
    shapes = {name: tuple(each.shape) for name, each in inputs.items()}
    has_one_row = any(shape[:1] == (1,) for shape in shapes.values())

    def grown(tensor: Tensor, kinds: str) -> Tensor:
        has_bags = ("floats" if tensor.is_floating_point() else "integers") in kinds
        shape = list(tensor.shape)
        for axis, size in enumerate(shape):
            is_batch = axis == 0 and has_one_row and size <= 2  # One bag may have two offsets.
            if is_batch or (axis > 0 and has_bags and size <= 1):
                shape[axis] += GROWTH
        return tensor.new_zeros(shape)

    tried = [list(shapes.values())]
    # An inner axis of size 1 may be a bag's, or a width that the model fixes.
    for kinds in "integers and floats", "integers", "none":
        larger = {name: grown(each, kinds) for name, each in inputs.items()}
        if (new := [tuple(each.shape) for each in larger.values()]) not in tried:
            tried.append(new)
            with suppress(UnsupportedError, ValueError):
                result = _trace(model, call, larger)
                _bundle_shapes.check(result.axes, result.conditions, shapes)
                return result
    return _trace(model, call, inputs)


@contextmanager
def exporting() -> Iterator[None]:
    """Keep a GRU's or LSTM's length dynamic, as torch.onnx.export does when it traces by itself."""
    with (
        _patches.register_gru_while_loop_decomposition(),
        _patches.register_lstm_while_loop_decomposition(),
        warnings.catch_warnings(),
    ):
        # These are about PyTorch's own code.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "The tensor attributes .*_flat_weights")
        yield


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call, self.training = model, call, False

    def forward(self, tensors: list[Tensor]) -> Any:
        return self.call(*tensors)


def _trace(model: nn.Module, call: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Trace:
    tensors = list(inputs.values())
    free = [dict.fromkeys(range(each.dim()), torch.export.Dim.AUTO) for each in tensors]
    # With this setting, the graph also holds for sizes 0 and 1, but cannot broadcast an axis of 1.
    is_oblivious = all(size > 1 for each in tensors for size in each.shape)
    try:
        with fx_config.patch(backed_size_oblivious=is_oblivious), exporting():  # type: ignore[attr-defined]
            flat = _Flat(model, call)
            program = torch.export.export(flat, (tensors,), dynamic_shapes=(free,), strict=False)
    except UnsupportedError:
        raise
    except Exception as error:
        raise untraceable(error) from error
    return Trace(program, *_sizes(program, list(inputs)))


def untraceable(error: BaseException) -> UnsupportedError:
    while error.__cause__:
        error = error.__cause__
    cause = str(error).strip().partition("\n")[0]
    return UnsupportedError(
        f"the model cannot become an ONNX graph ({type(error).__name__}: {cause}). A graph holds "
        "only operations on tensors, with no branch on their values; do work in Python or NumPy, "
        "such as hashing, before the model, and pass the result as an input"
    )


def _sizes(program: Any, names: list[str]) -> tuple[dict[str, list[int | str]], dict[str, Any]]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    signature = program.graph_signature
    inputs = [values[each] for each in signature.user_inputs]
    outputs = [values[each] for each in signature.user_outputs if each in values]
    environment = inputs[0].fake_mode.shape_env
    guards = [environment.replace(guard.expr) for guard in environment.guards]
    fixed = {g.lhs: g.rhs for g in guards if g.is_Equality and g.lhs.is_Symbol and g.rhs.is_Integer}

    def expression(size: Any) -> Any:
        return sympy.sympify(size if type(size) is int else size.node.expr).xreplace(fixed)

    if not any(each.dim() and expression(each.shape[0]).free_symbols for each in inputs + outputs):
        raise UnsupportedError(
            "the model's code fixes the batch size, so the bundle would take no other; use "
            "x.shape[0] or -1 in place of len(x), int(...) or a constant, loop over no examples, "
            "and give an example of several rows"
        )
    # Each size is named after the first axis that has it.
    labels: dict[Any, Any] = {}
    axes: dict[str, list[int | str]] = {name: [] for name in names}
    for name, tensor in zip(names, inputs, strict=True):
        for number, size in enumerate(map(expression, tensor.shape)):
            label = sympy.Symbol(f"{name}.shape[{number}]", integer=True)
            axes[name].append(int(size) if size.is_Integer else str(labels.setdefault(size, label)))
    symbols = {size: label for size, label in labels.items() if size.is_Symbol}
    guards += [sympy.Eq(label, size) for size, label in labels.items() if not size.is_Symbol]
    known = {*symbols, *labels.values()}
    kept = [each.xreplace(fixed) for each in guards]
    kept = [each for each in kept if each.free_symbols and each.free_symbols <= known]
    kept = [each.xreplace(symbols) for each in kept if not _only_excludes_small_sizes(each)]
    return axes, {str(each): _tree(each) for each in kept}


def _only_excludes_small_sizes(guard: Any) -> bool:
    """Return whether a guard holds for all sizes from 3 on, and for all such quotients of sizes.

    PyTorch adds many of those for its shortcuts. The export's check tries the small sizes instead.
    """
    sizes = guard.free_symbols | guard.atoms(FloorDiv)
    large = {size: sympy.Dummy(integer=True, positive=True) + 2 for size in sizes}
    return guard.xreplace(large) is sympy.true


def _tree(expression: Any) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return str(expression)
    if (kind := type(expression).__name__) not in _bundle_shapes.OPERATORS:
        raise UnsupportedError(
            f"the model's code branches on {expression}, which a bundle cannot check; use only "
            "whole numbers with +, -, *, // and % in a condition on a size"
        )
    return [kind, *map(_tree, expression.args)]
