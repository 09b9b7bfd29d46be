"""`export`, which writes a model as a bundle whose graphs are the signatures of one SavedModel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .. import UnsupportedError, _bundle_inputs, _bundle_writer
from .._arrays import Array
from .._bundle_inputs import leaves
from .._bundle_writer import Lookup, Names, by_stage, stage_name
from .._values import Path
from ._cut import Cut, current_cut
from ._graph import Tensor
from ._layers import _Layer
from ._signature import Signature, as_array, as_tensors

EXAMPLE_SIZE = 3


def export(model: Any, path: Path, example_inputs: Any = None) -> None:
    """Write the model as a folder for `embtier.load_bundle`, Triton or TensorFlow Serving.

    The folder has a SavedModel and a packed copy of the tables. It appears only once it has given
    the model's outputs for an example. The model and its store do not change.

    example_inputs: a batch, as `predict` takes it. By default one is made up from the tables' ids.
        A model with no `keras.Input` needs it, unless it has been called.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a keras.Model, not a {type(model).__name__}")
    with _bundle_writer.new_bundle(path) as folder:
        if example_inputs is not None and not hasattr(model, "_inputs_struct"):
            model(as_tensors(example_inputs))
        names = Names()
        signature = Signature(model, names)
        found = None
        if not signature.is_declared:
            with suppress(Exception):  # The model's code may need those sizes.
                relaxed = signature.with_any_bag_length()
                found, signature.inputs = _Trace(model, signature, relaxed), relaxed
        found = found or _Trace(model, signature, signature.inputs)
        lookups, output_names = found.placed_lookups(), names.of_outputs(found.outputs)
        _save(model, signature, lookups, leaves(output_names), folder)
        facts = {"inputs": signature.inputs, "conditions": {}, "arguments": signature.arguments}
        with _bundle_writer.complete(
            folder, lookups, runtime="saved_model", **facts, outputs=output_names
        ) as bundle:

            def predict(values: Mapping[str, Any]) -> list[Array]:
                feeds = _bundle_inputs.read(bundle.description, (), values)
                return [np.asarray(each) for each in _flat(signature.call(model, feeds))]

            if example_inputs is None:
                example = _accepted(_made_up(signature, lookups), predict)
            else:
                given = _bundle_inputs.by_name(signature.arguments, [example_inputs], {})
                example = {name: as_array(value) for name, value in given.items()}
            is_half = any("16" in each.dtype_policy.name for each in model._flatten_layers())
            _bundle_writer.finish(folder, bundle, example, predict, is_half)


def _flat(outputs: Any) -> list[Tensor]:
    flat = leaves(outputs)
    if odd := [type(each).__name__ for each in flat if not isinstance(each, tf.Tensor)]:
        raise UnsupportedError(
            f"the model returns a {odd[0]}, but a bundle returns arrays; export a model around it "
            "that returns dense tensors"
        )
    # NumPy has no bfloat16.
    return [tf.cast(each, tf.float32) if each.dtype == tf.bfloat16 else each for each in flat]


class _Trace:
    """One of the bundle's graphs. It takes the inputs, and the rows of the `known` lookups.

    It returns the ids of the `wanted` lookups, or else the model's outputs under `output_names`.
    """

    def __init__(
        self,
        model: Any,
        signature: Signature,
        inputs: Mapping[str, Any],
        known: Sequence[Lookup] = (),
        wanted: Sequence[Lookup] = (),
        output_names: Sequence[str] = (),
    ) -> None:
        paddings = {
            layer._padding_key: layer._padding_idx
            for layer in model._flatten_layers()
            if isinstance(layer, _Layer) and isinstance(layer._padding_idx, str)
        }

        def graph(**tensors: Tensor) -> dict[str, Tensor]:
            self._tensors, self._cut = tensors, Cut(tensors, paddings)  # type: ignore[arg-type]
            token = current_cut.set(self._cut)
            try:
                self.outputs = signature.call(model, tensors)
            finally:
                current_cut.reset(token)
            ids = {each.name("ids"): self._cut.ids[each.number] for each in wanted}
            return ids | dict(zip(output_names, _flat(self.outputs), strict=False))

        specs = {name: tf.TensorSpec(f["shape"], f["dtype"], name) for name, f in inputs.items()}
        for each in known:
            specs[each.name("rows")] = tf.TensorSpec([None, each.table.dim], name=each.name("rows"))
        self.function = tf.function(graph, autograph=False).get_concrete_function(**specs)

    def placed_lookups(self) -> list[Lookup]:
        """Return the lookups, each with its stage and the inputs that its ids come from."""
        cut = self._cut
        sources = {tensor.op: {name} for name, tensor in self._tensors.items()}
        stages: dict[Any, int] = {}
        numbers = {rows.op: number for number, rows in enumerate(cut.rows)}
        for op in self.function.graph.get_operations():
            operands = [each.op for each in op.inputs]
            stages[op] = max((stages[each] for each in operands), default=0)
            if op in numbers:
                lookup, ids = cut.lookups[numbers[op]], cut.ids[numbers[op]].op
                lookup.stage, lookup.sources = stages[ids], sorted(sources[ids])
                stages[op] = lookup.stage + 1
            reads = [] if op.type in ("Shape", "Size") else operands
            sources.setdefault(op, {name for each in reads for name in sources[each]})
        return cut.lookups


def _save(
    model: Any, signature: Signature, lookups: list[Lookup], outputs: list[str], folder: str
) -> None:
    graphs, known, inputs = {}, [], signature.inputs  # type: ignore[var-annotated]
    for stage, own in enumerate(by_stage(lookups)):
        graphs[stage_name(stage)] = _Trace(model, signature, inputs, known, own).function
        known += own
    graphs["serving_default"] = _Trace(model, signature, inputs, known, (), outputs).function
    graph = graphs["serving_default"].graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    if any("PyFunc" in node.op for node in nodes):
        raise UnsupportedError(
            "the model calls Python through tf.py_function or tf.numpy_function, which a "
            "SavedModel cannot hold; do that work before the model, and pass the result as an input"
        )
    root = tf.Module()
    root.weights = list({id(v): v for each in graphs.values() for v in each.variables}.values())
    # These are the vocabularies of layers such as StringLookup.
    root.resources = [
        value
        for layer in model._flatten_layers()
        for value in leaves(vars(layer))
        if isinstance(value, tf.saved_model.experimental.TrackableResource)
    ]
    tf.saved_model.save(root, folder, graphs)


def _made_up(signature: Signature, lookups: Sequence[Lookup]) -> Iterator[dict[str, Array]]:
    """Yield an example with ids that the tables have, and then plainer ones."""
    random = np.random.default_rng(0)

    def choices(name: str, is_text: bool) -> list[Any]:
        plain = ["0", "1"] if is_text else [0, 1]
        for table in (each.table for each in lookups if name in each.sources):
            if not is_text or table.key_type == "text":
                scan = table.scan(64) if is_text else table._scan_keys(64)
                return [next((ids for ids, _ in scan), plain), plain, plain[:1]]
        return [plain, plain, plain[:1]]

    for attempt in range(3):
        example = {}
        for name, shape in signature.shapes.items():
            facts = signature.inputs[name]
            is_text, sizes = facts["dtype"] == "string", [size or EXAMPLE_SIZE for size in shape]
            values = random.choice(choices(name, is_text)[attempt], sizes)
            values = values.astype(object if is_text else facts["dtype"])
            example[name] = np.fromiter(values.tolist(), object) if "offsets" in facts else values
        yield example


def _accepted(examples: Iterator[dict[str, Array]], predict: Any) -> dict[str, Array]:
    for example in examples:
        try:
            predict(example)
            return example
        except (ValueError, tf.errors.OpError) as error:
            cause = error
    raise ValueError(
        "the model refuses the inputs that the export made up to check it; pass example_inputs"
    ) from cause
