"""The ONNX graphs of a bundle. A trace has a marker for each lookup, and is cut at those."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import onnx_ir
import torch
import torch.onnx.ops
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from torch import Tensor

from .. import UnsupportedError
from .._bundle import DENSE
from .._bundle_writer import Lookup, by_stage, stage_name
from ._trace import exporting, untraceable

DOMAIN = "embtier"
# A protobuf message holds at most 2 GiB, so larger weights go into a file beside the graph.
INLINE_BYTES = 1 << 30


def mark(lookup: Lookup, parts: list[Tensor]) -> Tensor:
    """Put a marker into the graph that is being traced, and return what stands for its rows."""
    count = parts[1].shape[0] - 1 if len(parts) > 1 else parts[0].shape[0]
    shape = count, lookup.table.dim
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::Lookup",
        parts,
        {"number": lookup.number},
        dtype=torch.float32,
        shape=shape,
        version=1,
    )


def write(
    program: Any, inputs: list[str], outputs: list[str], lookups: Sequence[Lookup], folder: str
) -> list[Lookup]:
    """Write each stage's graph and the dense one. Return the lookups that the outputs depend on."""
    try:
        with exporting():
            converted = torch.onnx.export(program, dynamo=True, verbose=False)
    except Exception as error:
        raise untraceable(error) from error
    assert converted is not None
    whole: Any = converted.model
    used = _place(whole.graph, inputs, lookups)
    stages = by_stage(used)
    for stage in range(len(stages) + 1):
        model = whole.clone()
        _cut(model, inputs, outputs, stages, stage)
        name = f"{stage_name(stage) if stage < len(stages) else DENSE}.onnx"
        size = sum(each.const_value.nbytes for each in model.graph.initializers.values())
        data = f"{name}.data" if size > INLINE_BYTES else None
        onnx_ir.save(model, os.path.join(folder, name), external_data=data)
    return used


def _markers(graph: Any) -> dict[int, Any]:
    nodes = [node for node in graph.all_nodes() if node.domain == DOMAIN]
    if any(node.graph is not graph for node in nodes):
        raise UnsupportedError(
            "a bundle cannot read a table inside torch.cond or a loop; look the ids up before it"
        )
    return {node.attributes["number"].as_int(): node for node in nodes}


def _place(graph: Any, inputs: list[str], lookups: Sequence[Lookup]) -> list[Lookup]:
    """Set each lookup's stage and sources, and return those that are in the graph."""
    numbers = {node: number for number, node in _markers(graph).items()}
    # For each value, the inputs that its contents come from, and the stages that must run first.
    sources = {value: {name} for value, name in zip(graph.inputs, inputs, strict=True)}
    stages: dict[Any, int] = {}
    for node in graph:
        inner = [
            each
            for attribute in node.attributes.values()
            if attribute.type == onnx_ir.AttributeType.GRAPH
            for each in attribute.value.all_nodes()
        ]
        operands = [value for each in (node, *inner) for value in each.inputs]
        stage = max((stages.get(value, 0) for value in operands), default=0)
        if node in numbers:
            lookup = lookups[numbers[node]]
            lookup.sources = [name for name in inputs if name in sources.get(operands[0], ())]
            lookup.stage, stage, operands = stage, stage + 1, []
        if node.op_type in ("Shape", "Size"):
            operands = []
        for value in node.outputs:
            stages[value] = stage
            sources[value] = {name for each in operands for name in sources.get(each, ())}
    return [lookups[number] for number in sorted(numbers.values())]


def _cut(
    model: Any, inputs: list[str], outputs: list[str], stages: list[list[Lookup]], stage: int
) -> None:
    """Turn the whole model into one stage's graph or, after the last stage, into the dense one."""
    graph, markers = model.graph, _markers(model.graph)
    named = dict(zip(inputs, graph.inputs, strict=True))
    for lookup in (each for earlier in stages[:stage] for each in earlier):
        (old,) = markers[lookup.number].outputs
        shape = onnx_ir.Shape([f"{lookup.name('rows')}_count", lookup.table.dim])
        new = onnx_ir.Value(name=f"{DOMAIN}.{lookup.number}", type=old.type, shape=shape)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.inputs.append(named.setdefault(lookup.name("rows"), new))
    if stage == len(stages):
        wanted = dict(zip(outputs, graph.outputs, strict=True))
    else:
        wanted = {
            lookup.name(part): value
            for lookup in stages[stage]
            for part, value in zip(lookup.parts, markers[lookup.number].inputs, strict=True)
        }
    graph.outputs.clear()
    for name, value in wanted.items():  # One value may be several outputs, or an input too.
        graph.append(copy := onnx_ir.node("Identity", [value]))
        named[name] = output = copy.outputs[0]
        output.type, output.shape = value.type, value.shape
        graph.outputs.append(output)
    RemoveUnusedNodesPass()(model)
    del model.opset_imports[DOMAIN]
    for node in graph.all_nodes():
        node.metadata_props.clear()  # They hold the model's source code and its paths.
    for name, value in named.items():
        value.name = name
    NameFixPass()(model)
