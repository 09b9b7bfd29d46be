"""Checks a module's public names and signatures against those of the last release.

    names.py MODULE...    records them

The tests call `breaks`, each in an environment that has the module's framework.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path
from typing import Any

BASELINES = Path(__file__).parent / "baselines"
PROTOCOLS = {f"__{name}__" for name in ["contains", "enter", "exit", "getitem", "iter", "len"]}
# Users get these from a call, so their constructors are not public.
HANDLES = {"Bundle", "Store", "Table", "RemoteStore", "RemoteTable", "PooledRows"}


def signature_of(function: Any, *passed_on_to: Any) -> str:
    """A constructor's *arguments and **options stand for those of its bases' constructors."""
    found = dict(inspect.signature(function).parameters)
    for base in passed_on_to:
        kinds = {each.kind for each in found.values()}
        if Parameter.VAR_KEYWORD not in kinds:
            break
        found = {name: p for name, p in found.items() if "VAR" not in p.kind.name}
        for name, each in inspect.signature(base).parameters.items():
            if (
                each.kind == Parameter.POSITIONAL_OR_KEYWORD
                and Parameter.VAR_POSITIONAL not in kinds
            ):
                each = each.replace(kind=Parameter.KEYWORD_ONLY)
            found.setdefault(name, each)
    found.pop("self", None)
    plain = (each.replace(annotation=Parameter.empty) for each in found.values())
    return str(inspect.Signature(sorted(plain, key=lambda each: each.kind)))


def lines_of_class(name: str, kind: type) -> Iterator[str]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("embtier")]
    constructors = [vars(base)["__init__"] for base in ours if "__init__" in vars(base)]
    yield name + (signature_of(*constructors) if constructors and name not in HANDLES else "")
    for base in (base for base in kind.__mro__[1:-1] if base.__module__ != "abc"):
        is_exported = base in vars(sys.modules["embtier"]).values()
        if is_exported or (base not in ours and any(base in own.__bases__ for own in ours)):
            yield f"{name} derives from {base.__name__}"
    members = {member for base in ours for member in [*vars(base), *inspect.get_annotations(base)]}
    for member in sorted(each for each in members if each[0] != "_" or each in PROTOCOLS):
        value = getattr(kind, member, None)
        is_call = inspect.isroutine(value) and member not in PROTOCOLS
        yield f"{name}.{member}{signature_of(value) if is_call else ''}"
        if isinstance(value, property) and value.fset:
            yield f"{name}.{member} may be set"


def lines_of(module_name: str) -> Iterator[str]:
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if isinstance(value, type):
            yield from lines_of_class(name, value)
        else:
            yield name + signature_of(value)


def parameters(line: str) -> tuple[list[str], set[str]]:
    """Returns the parameters that may be passed by position, and the keyword-only ones."""
    inside = line.partition("(")[2].removesuffix(")")
    listed = re.split(r", (?![^()]*\))", inside) if inside else []
    end = next((i for i, each in enumerate(listed) if each[0] == "*"), len(listed))
    return listed[:end], set(listed[end:]) - {"*"}


def keeps(old: str, new: str) -> bool:
    """Whether every call of the old signature means the same: only optional parameters are new."""
    (old_ordered, old_named), (ordered, named) = parameters(old), parameters(new)
    # A parameter that was required may have gained a default.
    ordered = [
        name if (name := each.partition("=")[0]) in old_ordered else each for each in ordered
    ]
    named = {name if (name := each.partition("=")[0]) in old_named else each for each in named}
    old_all, new_all = {*old_ordered, *old_named}, {*ordered, *named}
    return (
        ordered[: len(old_ordered)] == old_ordered
        and old_all <= new_all
        and all("=" in each or each[0] == "*" for each in new_all - old_all)
    )


def breaks(module_name: str) -> list[str]:
    now = {line.partition("(")[0]: line for line in lines_of(module_name)}
    recorded = (BASELINES / f"{module_name}.txt").read_text().strip().splitlines()
    found = [] if recorded else [f"the baseline of {module_name} is empty"]
    for old in recorded:
        new = now.get(old.partition("(")[0])
        if new is None or not keeps(old, new):
            found.append(f"{old} is now {new or 'gone'}")
    return found


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        (BASELINES / f"{argument}.txt").write_text("\n".join(lines_of(argument)) + "\n")
