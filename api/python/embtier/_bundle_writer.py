"""What the exports of both frameworks share: a bundle's store, description and Triton files.

A framework's exporter writes the graphs, and says what their inputs and lookups are.
"""

from __future__ import annotations

import json
import keyword
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from . import _bundle, _values
from ._arrays import Array
from ._bundle import Bundle
from ._bundle_inputs import leaves, read
from ._errors import ExistsError, MismatchError
from ._files import sync
from ._remote_table import RemoteTable
from ._shares import check_is_whole
from ._store import open as open_store
from ._table import Table
from ._values import Path

AnyTable: TypeAlias = Table | RemoteTable

DRAM = "64MiB"


@dataclass(eq=False)
class Lookup:
    """One place at which a model reads a table."""

    table: AnyTable
    padding_key: int | None
    max_norm: float | None
    # What a stage's graph computes for it: "ids", and for bags "offsets" and perhaps "weights".
    parts: Sequence[str] = ("ids",)
    mode: str = "sum"
    # The model's inputs that its ids come from.
    sources: Sequence[str] = ()
    stage: int = 0
    # Its place among all of the model's lookups, which numbers its tensors.
    number: int = 0

    def name(self, part: str) -> str:
        return f"{part}_{self.number}"


def stage_name(stage: int) -> str:
    return f"ids_stage_{stage + 1}" if stage else "ids"


def by_stage(lookups: Sequence[Lookup]) -> list[list[Lookup]]:
    if not lookups:
        raise ValueError(
            "the model reads no embtier table for these inputs, so it needs no bundle; export it "
            "with its framework's own exporter"
        )
    count = max(each.stage for each in lookups) + 1
    return [[each for each in lookups if each.stage == stage] for stage in range(count)]


@dataclass
class Names:
    """Gives inputs and outputs distinct names that every runtime and server accepts."""

    taken: set[str] = field(default_factory=set)

    def new(self, wanted: str) -> str:
        name = re.sub(r"\W", "_", wanted, flags=re.ASCII)
        name = name if name[:1].isalpha() else f"x{name}"
        # TensorFlow's placeholders ignore letter case.
        while (
            name.lower() in self.taken
            or keyword.iskeyword(name)
            or re.fullmatch(r"(ids|offsets|weights|rows)_\d+|self", name.lower())
        ):
            name += "_"
        self.taken.add(name.lower())
        return name

    def of_outputs(self, outputs: Any, wanted: str = "output") -> Any:
        """Return nested outputs with a name in place of each tensor."""
        if isinstance(outputs, Mapping):
            return {str(key): self.of_outputs(each, str(key)) for key, each in outputs.items()}
        if isinstance(outputs, list | tuple):
            return [self.of_outputs(each, f"{wanted}_{i}") for i, each in enumerate(outputs)]
        return None if outputs is None else self.new(wanted)


@contextmanager
def new_bundle(path: Path) -> Iterator[str]:
    """Yield the folder for a bundle's files. The bundle appears at `path` only once it is whole."""
    target = os.path.abspath(os.fsdecode(_values.path("path", path)))
    is_empty = os.path.isdir(target) and not os.path.islink(target) and not os.listdir(target)
    if os.path.lexists(target) and not is_empty:
        raise ExistsError(f"{target!r} exists; export to a new folder, or remove that one first")
    partial = f"{target}.{secrets.token_hex(4)}.partial"
    os.makedirs(folder := os.path.join(partial, _bundle.FILES))
    try:
        yield folder
        for parent, _, files in os.walk(partial):
            for name in [*files, "."]:
                sync(os.path.join(parent, name))
        os.rename(partial, target)
        sync(os.path.dirname(target))
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def complete(folder: str, lookups: Sequence[Lookup], **facts: Any) -> Bundle:
    """Write the store and the description beside the graphs, and return the loaded bundle.

    facts: the description's runtime, inputs, conditions, arguments and outputs.
    """
    names: dict[AnyTable, str] = {}
    for table in dict.fromkeys(each.table for each in lookups):
        if isinstance(table, Table):
            check_is_whole(table, reads_keys=True)
        name = table.name
        while name in names.values():  # Tables of different stores may share a name.
            name += "'"
        names[table] = name
    tables = _copy_tables(os.path.join(folder, "store"), names)
    stages = [
        {"graph": stage_name(i), "lookups": [_describe(each, names[each.table]) for each in own]}
        for i, own in enumerate(by_stage(lookups))
    ]
    with open(os.path.join(folder, _bundle.DESCRIPTION), "w") as file:
        description = {"format": _bundle.FORMAT, **facts, "tables": tables, "stages": stages}
        json.dump(description, file, indent=1, default=lambda number: number.item())
    return _bundle.load_bundle(folder, DRAM)


def _describe(lookup: Lookup, table: str) -> dict[str, Any]:
    return {
        "table": table,
        "from": list(lookup.sources),
        **{part: lookup.name(part) for part in (*lookup.parts, "rows")},
        **({"mode": lookup.mode} if "offsets" in lookup.parts else {}),
        "padding_key": lookup.padding_key,
        "max_norm": lookup.max_norm,
    }


def _copy_tables(path: str, names: Mapping[AnyTable, str]) -> dict[str, Any]:
    """Stream the tables' weights and texts into packed files, and leave out the optimizer state."""
    described: dict[str, Any] = {}
    with open_store(path, DRAM, mode="new") as store:
        for table, name in names.items():
            described[name] = {"dim": table.dim, "key_type": table._key_type}
            options: dict[str, Any] = {"dtype": table.dtype, "initializer": table.initializer}
            if attached := isinstance(table, Table) and table.attached:
                options, described[name]["key_limit"] = {}, attached["rows"]
            copy = store.create_table(
                name, table.dim, seed=table.seed, key_type=table.key_type, **options
            )
            is_stored = isinstance(table, Table) and not attached
            copy.load(_batches(table, is_stored), stored=is_stored)
    return described


def _batches(table: AnyTable, is_stored: bool) -> Iterator[tuple[Any, Array]]:
    if isinstance(table, RemoteTable):
        return table.scan()
    return table._scan_parts(stored=is_stored)


def finish(
    folder: str,
    bundle: Bundle,
    example: Mapping[str, Array],
    predict: Callable[[Mapping[str, Array]], list[Array]],
    is_half: bool,
) -> None:
    """Check the bundle against the model, at several sizes, and write the files for Triton.

    example: an array for each input. One that takes lists has a list as each item.
    predict: returns the model's outputs for such arrays.
    is_half: the model computes with 16-bit floats.
    """
    tolerance = 2e-2 if is_half else 1e-4
    outputs = _check(bundle, example, predict(example), "the example", tolerance)
    for case, resized in _other_sizes(bundle, example):
        try:
            read(bundle.description, (), resized)
            expected = predict(resized)
        except Exception:  # The bundle or the model refuses those sizes, so they cannot disagree.
            continue
        _check(bundle, resized, expected, case, tolerance)
    _write_triton_model(folder, bundle, outputs)


def _check(
    bundle: Bundle,
    inputs: Mapping[str, Any],
    expected: Sequence[Array],
    case: str,
    tolerance: float,
) -> dict[str, Array]:
    """Raise unless the bundle gives the model's outputs. Return the bundle's, by name."""
    outputs = bundle.run(**inputs)
    for name, wanted in zip(leaves(bundle.description["outputs"]), expected, strict=True):
        got = outputs[name]
        # squeeze() also drops the axis of a batch of one, which a graph keeps.
        if got.squeeze().shape != wanted.squeeze().shape:
            difference = f"has shape {got.shape} in the bundle, but {wanted.shape} in the model"
        else:
            got, wanted = got.ravel(), wanted.ravel()
            if wanted.dtype.kind == "f":
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0.1)
                is_same = np.isclose(got, wanted, 0, tolerance * scale, equal_nan=True)
            else:
                is_same = got == wanted
            if is_same.all():
                continue
            at = is_same.argmin()
            difference = f"holds {got[at]} in the bundle, but {wanted[at]} in the model"
        raise MismatchError(
            f"nothing was exported, since for {case} '{name}' {difference}. The model may be "
            "random, keep state between calls, or compute in Python or NumPy, which a graph cannot "
            "hold; do that work before or after the model, and do not train during an export"
        )
    return outputs


def _other_sizes(
    bundle: Bundle, arrays: Mapping[str, Array]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield an example cut down and repeated, which shows a size that a trace has kept."""
    cases: dict[str, Callable[[int, int], int]] = {
        "cut to one row": lambda axis, size: size if axis else 1,
        "cut to size 1": lambda axis, size: 1,
        "cut to size 2": lambda axis, size: 2,
        "repeated": lambda axis, size: 2 * size + 1,
    }
    for case, new_size in cases.items():
        resized = dict(arrays)
        for name, array in arrays.items():
            for axis, size in enumerate(array.shape):
                if size and type(bundle.description["inputs"][name]["shape"][axis]) is not int:
                    resized[name] = resized[name].take(
                        range(new_size(axis, size)), axis, mode="wrap"
                    )
        yield f"the example {case}", resized


def _write_triton_model(folder: str, bundle: Bundle, outputs: Mapping[str, Array]) -> None:
    """Write model.py and config.pbtxt, given the outputs of one call."""

    def entry(kind: str, name: str, dtype: str, shape: Sequence[Any]) -> str:
        # Triton has no tensor without axes.
        dims = [axis if isinstance(axis, int) else -1 for axis in shape] or [1]
        type_name = dtype.replace("float", "fp").replace("object", "string").upper()
        return f'{kind} {{ name: "{name}" data_type: TYPE_{type_name} dims: {dims} }}'

    lines = ['backend: "python"', "max_batch_size: 0", "instance_group { kind: KIND_CPU count: 1 }"]
    for name, facts in bundle.description["inputs"].items():
        dtype = "string" if facts.get("is_text") else facts["dtype"]
        lines.append(entry("input", name, dtype, facts["shape"]))
    for name in leaves(bundle.description["outputs"]):
        lines.append(entry("output", name, outputs[name].dtype.name, [None] * outputs[name].ndim))
    lines.append("# These are the arguments of embtier.load_bundle.")
    for key, value in {"dram": "", "store": "", "follow": "false"}.items():
        lines.append(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')
    with open(os.path.join(os.path.dirname(folder), "config.pbtxt"), "w") as file:
        file.write("\n".join([*lines, ""]))
    source = os.path.join(os.path.dirname(__file__), "_triton_model.py")
    shutil.copyfile(source, os.path.join(folder, "model.py"))
