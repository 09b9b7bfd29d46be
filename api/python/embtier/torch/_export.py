"""`export`, which writes a model as a bundle: it traces the model, and checks the result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import MismatchError, UnsupportedError, _bundle_writer
from .._arrays import Array
from .._bundle import Bundle
from .._bundle_inputs import leaves, read
from .._bundle_writer import Lookup, Names
from .._values import Path
from ._examples import Examples, watching_lists
from ._inputs import Bags, feature_bags, tensor_bags
from ._layer import Layer, layers_of
from ._modules import EmbeddingBagCollection, PooledRows, jagged_weights
from ._sharded import Sharded

# Gets a lookup and its ids, offsets and weights, and returns its rows.
Reader = Callable[[Lookup, list[Tensor]], Tensor]


def export(model: nn.Module, example_inputs: Any, path: Path) -> None:
    """Write the model, in eval mode, as a folder for `embtier.load_bundle` or for Triton.

    The folder has ONNX graphs and a packed copy of the tables. It appears only once it has given
    the model's outputs for the example. The model and its store do not change.

    example_inputs: a tuple of the arguments of one call, or the only argument, or a dict of keyword
        arguments. The bundle also takes other batch sizes and bag lengths.
    """
    try:  # Training needs none of these.
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401

        from . import _onnx, _trace
    except ImportError as error:
        raise ImportError(
            "an export needs onnxscript, onnxruntime and a recent PyTorch, such as 2.14, but "
            f"failed with: {error}; run pip install -U torch onnxscript onnxruntime"
        ) from error
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if any(isinstance(layer, Sharded) for layer in layers_of(model)):
        raise UnsupportedError(
            "a sharded layer has only this rank's rows; join the ranks' stores with "
            "embtier.reshard, and export the same model with unsharded layers on the result"
        )
    if torch.bfloat16 in (dtypes := {each.dtype for each in model.parameters()}):
        raise UnsupportedError("onnxruntime lacks bfloat16 on the CPU; export model.float()")
    with _bundle_writer.new_bundle(path) as folder, _evaluating(model):
        call, arguments = _as_call(model, example_inputs)
        with watching_lists(model) as lists:
            outputs = _plain(call(*arguments.values()))
        names = Names()
        examples = Examples(arguments, lists, names)
        output_names = names.of_outputs(outputs)
        lookups: list[Lookup] = []

        def forward(*tensors: Tensor) -> list[Tensor]:
            lookups.clear()
            with _reading(model, lookups, _onnx.mark):
                return leaves(_plain(call(*examples.for_tracing(tensors))))

        trace = _trace.trace(model, forward, examples.tensors)
        graph_names = list(examples.facts), leaves(output_names)
        lookups = _onnx.write(trace.program, *graph_names, lookups, folder)
        inputs = examples.describe(trace.axes, lookups)
        facts = {"inputs": inputs, "conditions": trace.conditions, "arguments": examples.names}
        with _bundle_writer.complete(
            folder, lookups, runtime="onnx", **facts, outputs=output_names
        ) as bundle:

            def predict(values: Mapping[str, Array]) -> list[Array]:
                tensors = leaves(_plain(call(*examples.like(values))))
                return [each.detach().cpu().numpy() for each in tensors]

            _bundle_writer.finish(folder, bundle, examples.arrays, predict, torch.float16 in dtypes)
            _check_large_ids(model, call, examples, bundle, lookups)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            model.eval()
            yield
    finally:
        model.train(modes[model])  # A module may do more in train() than set its flag.
        for module, mode in modes.items():
            module.training = mode


def _as_call(model: nn.Module, given: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return a function that calls the model, and its positional arguments by name."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    keywords = {each.name for each in parameters}
    if isinstance(given, Mapping) and given and keywords.issuperset(given):
        return lambda *values: model(**dict(zip(given, values, strict=True))), dict(given)
    required = sum(each.default is each.empty and each.name in names for each in parameters)
    if not isinstance(given, tuple) and not (isinstance(given, list) and required > 1):
        given = (given,)
    names += [f"input_{i}" for i in range(len(names), len(given))]
    return model, dict(zip(names, given, strict=False))


def _plain(outputs: Any) -> Any:
    """Return a model's outputs as tensors in tuples and dicts."""
    if isinstance(outputs, PooledRows):
        return outputs.values()
    if isinstance(outputs, Mapping):
        return {key: _plain(each) for key, each in outputs.items()}
    if isinstance(outputs, list | tuple):
        return tuple(map(_plain, outputs))
    if outputs is not None and not isinstance(outputs, Tensor):
        raise UnsupportedError(
            f"the model returns a {type(outputs).__name__}, but a bundle returns arrays; export a "
            "module around it that returns tensors, or a tuple or dict of them"
        )
    return outputs


@contextmanager
def _reading(model: nn.Module, lookups: list[Lookup], reader: Reader) -> Iterator[None]:
    """Make the model's layers get each feature's rows from `reader`, and list those lookups."""

    def rows_of(layer: Layer, features: Sequence[Bags]) -> Tensor:
        layout, columns = layer._lookup_layout, []
        for table, mode, (*tensors, _) in zip(layout.tables, layout.modes, features, strict=True):
            parts = dict(zip(("ids", "offsets", "weights"), tensors, strict=True))
            given = {part: each for part, each in parts.items() if each is not None}
            options = layout.padding_key, layout.max_norm, list(given), mode
            lookups.append(Lookup(table, *options, number=len(lookups)))
            columns.append(reader(lookups[-1], list(given.values())))
        like = layer._like()
        return torch.cat(columns, 1).to(like.device, like.dtype)

    def one_feature(layer: Layer, *bags: Any, texts: Any = None) -> Tensor:
        return rows_of(layer, [bags])

    layers = layers_of(model)
    direct = {layer: vars(layer).get("_direct") for layer in layers}
    for layer in layers:
        vars(layer)["_direct"] = None
        if isinstance(layer, EmbeddingBagCollection):
            vars(layer).update(_jagged=partial(_features, layer), _lookup=partial(rows_of, layer))
        else:
            vars(layer).update(_lookup=partial(one_feature, layer))
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("_jagged", None)
            vars(layer).pop("_lookup", None)
            vars(layer)["_direct"] = direct[layer]


def _features(layer: EmbeddingBagCollection, given: Any) -> tuple[list[Bags]]:
    """Return a collection's input as separate features, where its forward would join them."""
    device = layer._device()
    if isinstance(given, Mapping):
        options = layer.include_last_offset, device
        pairs = zip(layer._features, layer._layout.tables, strict=True)
        return ([feature_bags(name, given[name], *options, table)[0] for name, table in pairs],)
    names, offsets = given.keys(), given.offsets()
    weights = jagged_weights(given, layer._is_weighted)
    ends = offsets[1:].reshape(len(names), -1)
    firsts = torch.cat([offsets[:1], ends[:-1, -1]])
    features = []
    for i in map(names.index, layer._features):
        own = torch.arange(given.values().shape[0], device=offsets.device)
        own = own[(own >= firsts[i]) & (own < ends[i, -1])]
        bags = given.values()[own], torch.cat([firsts[i : i + 1], ends[i]]) - firsts[i]
        features.append(
            tensor_bags(names[i], *bags, None if weights is None else weights[own], True, device)
        )
    return (features,)


def _check_large_ids(
    model: nn.Module,
    call: Callable[..., Any],
    examples: Examples,
    bundle: Bundle,
    lookups: Sequence[Lookup],
) -> None:
    """Raise unless the graph computes the model's ids from any int64, and not only from small ones.

    Some of ONNX's integer operators go through floats, or treat a sign in another way.
    """
    feeds = read(bundle.description, (), examples.arrays)
    first = [each for each in lookups if each.stage == 0]
    random = np.random.default_rng(0)
    wanted: dict[str, Array] = {}

    def note(lookup: Lookup, parts: list[Tensor]) -> Tensor:
        wanted[lookup.name("ids")] = parts[0].cpu().numpy()
        count = len(parts[1]) - 1 if len(parts) > 1 else len(parts[0])
        return torch.zeros(count, lookup.table.dim)

    for name in dict.fromkeys(source for each in first for source in each.sources):
        if feeds[name].dtype != np.int64 or examples.facts[name].get("is_text"):
            continue
        shape = feeds[name].shape
        large = random.integers(-(2**63), 2**63, shape) >> random.integers(0, 40, shape)
        trial = feeds | {name: np.asarray(large)}
        try:
            with _reading(model, [], note):
                call(*examples.for_tracing([torch.tensor(each) for each in trial.values()]))
            got = bundle._stage_graphs[0](trial)
        except Exception:  # That input cannot take any number.
            continue
        for each in first:
            if not np.array_equal(got[each.name("ids")], wanted[each.name("ids")]):
                raise MismatchError(
                    f"nothing was exported, since for large or negative values of {name}, ONNX "
                    f"computes other ids for table '{each.table.name}' than the model does; use "
                    "the operators %, //, *, + and ^, or compute the ids before the model"
                )
