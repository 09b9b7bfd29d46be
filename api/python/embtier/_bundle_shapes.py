"""The check that a bundle's inputs have sizes for which its graphs do what the model does.

An axis of an input has a fixed size, or a name, or None for any size. Axes with one name must have
one size. A trace keeps only the branch that the example took, so a model that branches on a size
also leaves a *condition*: a tree such as ["LessThan", "ids.shape[1]", 50], with SymPy's names.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._arrays import Shape

OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "And": lambda *terms: all(terms),
    "CleanDiv": operator.floordiv,
    "Equality": operator.eq,
    "FloorDiv": operator.floordiv,
    "GreaterThan": operator.ge,
    "LessThan": operator.le,
    "Max": max,
    "Min": min,
    "Mod": operator.mod,
    "Mul": lambda *factors: math.prod(factors),
    "Not": operator.not_,
    "Or": lambda *terms: any(terms),
    "Pow": operator.pow,
    "PythonMod": operator.mod,
    "StrictGreaterThan": operator.gt,
    "StrictLessThan": operator.lt,
    "Unequality": operator.ne,
}


def check(
    axes: Mapping[str, Sequence[Any]], conditions: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> None:
    """Raise ValueError unless the shapes fit. `conditions` maps each one's text to its tree."""
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        pairs = list(zip(axes[name], shape, strict=False))
        if len(shape) != len(axes[name]) or any(type(a) is int and a != size for a, size in pairs):
            wanted = ", ".join(str(axis) if type(axis) is int else "any" for axis in axes[name])
            raise ValueError(f"{name} has shape {shape}, but the model takes ({wanted})")
        for number, (axis, size) in enumerate(pairs):
            if type(axis) is str and sizes.setdefault(axis, size) != size:
                raise ValueError(
                    f"{name}.shape[{number}] is {size}, but must equal {axis}, {sizes[axis]}"
                )
    for text, tree in conditions.items():
        if not _value(tree, sizes):
            found = ", ".join(f"{axis} is {size}" for axis, size in sizes.items() if axis in text)
            raise ValueError(
                f"the bundle needs {text}, but {found}. If the model takes these sizes too, its "
                "code branches on them, and the export kept only the example's branch; remove that "
                "branch, or export an example of these sizes"
            )


def _value(tree: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(tree, list):
        return OPERATORS[tree[0]](*(_value(each, sizes) for each in tree[1:]))
    return sizes[tree] if isinstance(tree, str) else tree
