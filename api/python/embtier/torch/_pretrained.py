"""`from_pretrained`, which loads a Hugging Face model with some of its embeddings attached.

transformers builds a model on the meta device, and then fills it from the checkpoint. This steps in
between: it attaches the tables, hides their tensors, and gives each layer one row in their place.
When the load is done, the layers are replaced. transformers has no public hook for that step.
"""

from __future__ import annotations

import json
import os
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import SGD, Store, Table
from .._conversion import (
    Optimizers,
    dropping_new_tables_on_failure,
    optimizers_by_layer,
    taken_names,
)
from . import _compat
from ._attached import AttachedEmbedding, attached_layer
from ._convert import _allow_only_loading

_patching = threading.RLock()


def from_pretrained(
    model_class: Any,
    name_or_path: str | os.PathLike[str],
    store: Store,
    attach: str | Collection[str],
    optimizer: Optimizers | None = None,
    *,
    prefix: str = "",
    exist_ok: bool = False,
    moved: bool = False,
    scales: str | None = None,
    **options: Any,
) -> Any:
    """Load a transformers model whose named embedding layers read their rows from its files.

    Those rows are never loaded. Each table is named after its layer, as in named_modules(), and
    layers that are tied share one. If a layer cannot be attached, this raises and adds no table.

    model_class: such as transformers.AutoModelForCausalLM.
    name_or_path: a model on the Hugging Face Hub or in a folder, saved as safetensors.
    attach: the layers' names. An ending, such as "ngram_embedding", names every layer that has it.
    optimizer: the tables' optimizer, as for `convert`. By default a table that exists keeps its
        own, and a new one gets embtier.SGD().
    prefix: goes before each table's name, so that several models can share a store.
    exist_ok: a table that exists keeps its trained rows. To resume, load a state dict as well.
    moved: as exist_ok, if the model's files were copied or fetched again. See Store.attach.
    scales: as for Store.attach, such as "none" for a float8 weight that was saved unscaled.
    options: more arguments of model_class.from_pretrained, such as dtype.
    """
    endings = [attach] if isinstance(attach, str) else list(attach)
    if not endings:
        raise ValueError("attach is empty; name a layer, such as 'ngram_embedding'")
    groups: list[_Group] = []
    new_names: list[str] = []
    taken = taken_names(store)

    def prepare(model: Any, files: list[str], tensors: dict[str, Any], config: Any) -> None:
        groups.extend(_find_groups(model, endings, tensors))
        layers = {name: group for group in groups for name in group.names}
        stored = {name: table.optimizer for name, table in store.tables.items()}
        defaults = {each.names[0]: stored.get(prefix + each.names[0], SGD()) for each in groups}
        optimizers = optimizers_by_layer(optimizer or defaults, layers)
        _find_tensors(model, groups, tensors, config)
        for group in groups:
            new_names.append(name := prefix + group.names[0])
            group.table = store.attach(
                name,
                _path_of(files),
                group.tensor,
                optimizers[group.names[0]],
                exist_ok=exist_ok,
                moved=moved,
                scales=scales,
            )
            _shrink(model, group, tensors)

    with dropping_new_tables_on_failure(store, new_names):
        with _before_filling(prepare):
            loaded = model_class.from_pretrained(name_or_path, **options)
        if not groups:
            raise ValueError(f"{name_or_path} was not loaded from safetensors files; convert it")
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        replaced = [layer for group in groups for layer in _replace(model, group)]
        for layer in replaced:
            if layer.table.name in taken:
                _allow_only_loading(layer, replaced)
    taken.update(new_names)
    return loaded


@dataclass(eq=False)
class _Group:
    """The layers that share one weight, and where the checkpoint has it."""

    names: list[str]
    shape: torch.Size
    is_quantized: bool = False
    parts: list[tuple[str, int]] = field(default_factory=list)
    tensor: str = ""
    table: Table = field(init=False)


@contextmanager
def _before_filling(prepare: Any) -> Iterator[None]:
    """Have this thread's next load call `prepare`, which may change the model and its tensors."""
    base, safetensors = import_module("transformers").PreTrainedModel, import_module("safetensors")
    waiting = {threading.get_ident()}

    def load(model: Any, given: Any, files: Any, config: Any, *more: Any, **options: Any) -> Any:
        if threading.get_ident() not in waiting:
            return stock.__func__(model, given, files, config, *more, **options)
        waiting.clear()
        if given is not None or not files or not files[0].endswith(".safetensors"):
            raise ValueError(
                "only a model that is saved as safetensors can be loaded with attached layers; "
                "convert it, or attach its table with store.attach"
            )
        with ExitStack() as opened:
            tensors: dict[str, Any] = {}
            for path in files:
                # A mapping of a file that is larger than RAM would be refused.
                file = opened.enter_context(safetensors.safe_open(path, "pt", backend="pread"))
                tensors |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            prepare(model, files, tensors, config)
            return stock.__func__(model, tensors, files, config, *more, **options)

    with _patching:
        stock = vars(base).get("_load_pretrained_model")
        if not isinstance(stock, staticmethod):
            raise ImportError("embtier.torch.from_pretrained needs transformers 5; install that")
        base._load_pretrained_model = staticmethod(load)
        try:
            yield
        finally:
            base._load_pretrained_model = stock


def _not_attachable(name: str, obstacle: str) -> ValueError:
    return ValueError(f"layer '{name}' cannot be attached, since {obstacle}")


def _find_groups(model: Any, endings: list[str], tensors: dict[str, Any]) -> Iterator[_Group]:
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, nn.Embedding)}
    chosen = []
    for ending in endings:
        suffix = "." + ending.removesuffix(".weight")
        found = [name for name in layers if f".{name}".endswith(suffix)]
        if not found:
            raise ValueError(f"attach names {ending!r}, but the embeddings are {list(layers)}")
        chosen += found

    # Weights are tied only after the load, so until then the model lists them by name.
    ties = {
        target.removesuffix(".weight"): source.removesuffix(".weight")
        for target, source in model.all_tied_weights_keys.items()
    }
    for name, layer in layers.items():
        first = next(other for other in layers if layers[other].weight is layer.weight)
        ties.setdefault(name, ties.get(first, first))
    for source in dict.fromkeys(ties[name] for name in chosen):
        names = list(dict.fromkeys([source, *(name for name in ties if ties[name] == source)]))
        for head in [name for name in names if name not in layers]:
            if not _differ([tensors.get(f"{name}.weight") for name in (source, head)]):
                raise _not_attachable(
                    next(name for name in chosen if name in names),
                    f"its weight is tied to '{head}', which reads every row for each token and so "
                    "needs them all in memory; leave this layer unattached, or load the model "
                    "without its head, as AutoModel does",
                )
            names.remove(head)
            _untie(model, f"{head}.weight")
        group = _Group(names, layers[source].weight.shape)
        for name in names:
            group.is_quantized |= _check_layer(model, name)
        yield group


def _differ(saved: list[Any]) -> bool:
    """Return whether the saved copies of a tied weight start differently, which unties them."""
    pairs = pairwise(each for each in saved if each is not None)
    return not all(torch.equal(one[:16], other[:16]) for one, other in pairs)


def _check_layer(model: Any, name: str) -> bool:
    """Raise unless a table can stand in for the layer. Returns whether it was a float8 layer."""
    layer = model.get_submodule(name)
    # The table applies the scale by itself, so a plain layer is what remains to be done.
    if is_quantized := type(layer).__name__ == "FP8Embedding":
        (rows, dim), dtype = layer.weight.shape, layer.weight_scale.dtype
        layer = nn.Embedding(rows, dim, layer.padding_idx, device="meta", dtype=dtype)
        model.set_submodule(name, layer)
    if [key for key in layer.state_dict() if "." not in key] != ["weight"]:
        raise _not_attachable(name, "it has state besides its weight")
    if layer.scale_grad_by_freq or (layer.max_norm is not None and layer.norm_type != 2):
        raise _not_attachable(name, "embtier has no scale_grad_by_freq, and only L2 norms")
    if hasattr(layer.weight, "device_mesh"):
        raise _not_attachable(name, "its weight is distributed; load it with no tensor parallelism")
    return is_quantized


def _find_tensors(model: Any, groups: list[_Group], tensors: dict[str, Any], config: Any) -> None:
    """Find each group's tensors by transformers' own renaming, and take them out of `tensors`."""
    loading = import_module("transformers.core_model_loading")
    mapping, expected = config.weight_mapping or [], model.state_dict()
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    owners = {name: group for group in groups for name in group.names}
    found: dict[str, dict[str, Any]] = {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        # Converters are left out, since one that is seen to match is also run backward by a save.
        whole = re.sub(r"\.shard_\d+(?=\.\w+$)", "", key)
        for candidate in (loading.rename_source_key(whole, renamings, [])[0], whole):
            stem, _, leaf = candidate.rpartition(".")
            name = loading.rename_source_key(
                f"{stem}.weight", [], [], model.base_model_prefix, expected
            )[0].removesuffix(".weight")
            if name in owners and (leaf == "weight" or "scale" in leaf):
                tensor = tensors.pop(key)
                if leaf == "weight":
                    found.setdefault(name, {})[key] = tensor
                break
    for group in groups:
        copies = [found[name] for name in group.names if name in found]
        if not copies:
            raise _not_attachable(group.names[0], "the checkpoint lacks its weight as it is")
        if _differ([next(iter(each.values())) for each in copies]):
            raise _not_attachable(
                group.names[0],
                f"it is tied to {group.names[1:]}, but their saved weights differ; load the model "
                "with tie_word_embeddings=False",
            )
        group.parts = [(key, tensor.get_shape()[0]) for key, tensor in copies[0].items()]
        group.tensor = re.sub(r"\.shard_\d+(?=\.weight$)", "", group.parts[0][0])


def _path_of(files: list[str]) -> Path:
    """Return the file, or the index, that transformers has chosen."""
    first = Path(files[0])
    for index in sorted(first.parent.glob("*.safetensors.index*.json")):
        if first.name in json.loads(index.read_bytes())["weight_map"].values():
            return index
    return first


def _shrink(model: Any, group: _Group, tensors: dict[str, Any]) -> None:
    """Check the table against its layers, and leave each of them one row to load."""
    shape = (group.table.attached or {})["rows"], group.table.dim
    if shape != group.shape:
        raise _not_attachable(
            group.names[0], f"its shape is {tuple(group.shape)}, but the checkpoint has {shape}"
        )
    for name in group.names:
        layer = model.get_submodule(name)
        layer.weight = nn.Parameter(layer.weight[:1], layer.weight.requires_grad)
        tensors[f"{name}.weight"] = torch.zeros(1, shape[1], device="cpu")
        _untie(model, f"{name}.weight")


def _untie(model: Any, weight: str) -> None:
    """Keep tie_weights away from a weight that a table replaces."""
    model.all_tied_weights_keys.pop(weight, None)
    for name, module in model.named_modules():
        own_name = weight.removeprefix(f"{name}.")
        if isinstance(ties := getattr(module, "_tied_weights_keys", None), dict):
            module._tied_weights_keys = {key: ties[key] for key in ties if key != own_name}


def _replace(model: Any, group: _Group) -> list[AttachedEmbedding]:
    layers = [attached_layer(model.get_submodule(name), group.table) for name in group.names]
    for name, layer in zip(group.names, layers, strict=True):
        vars(layer).update(_parts=group.parts, _stock_is_quantized=group.is_quantized)
        # Tied layers share an anchor too, so that freezing one freezes all.
        _compat.set_parameter(layer, "anchor0", layers[0].anchor0)
        model.set_submodule(name, layer)
    return layers
