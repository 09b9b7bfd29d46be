"""`save_merged`, which saves a model with attached tables so that stock transformers loads it."""

from __future__ import annotations

import json
import os
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from .._conversion import COPY_FLOATS
from .._files import sync
from ._attached import AttachedEmbedding

_INDEX = "model.safetensors.index.json"
_TYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def save_merged(model: Any, folder: str | os.PathLike[str], **options: Any) -> None:
    """Save a model from `from_pretrained`, with the trained rows merged into its tables.

    The rows are streamed, so a table may be larger than RAM. They are written in their layer's
    dtype, and split into the tensors that they were loaded from. The folder must be new or empty,
    and appears whole or not at all.

    options: more arguments of model.save_pretrained, such as max_shard_size.
    """
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: each for name, each in modules if isinstance(each, AttachedEmbedding)}
    target = Path(folder).resolve()
    if not layers:
        raise ValueError("the model has no attached layer; use model.save_pretrained(folder)")
    if target.exists() and any(target.iterdir()):
        raise FileExistsError(f"'{folder}' is not empty; give save_merged a new folder")
    for name, layer in layers.items():
        layer._check_usable(layer._anchors())
        if layer._stock_is_quantized or layer.weight.dtype not in _TYPE_NAMES:
            raise ValueError(
                f"the stock model needs layer '{name}' in a type that embtier cannot write; keep "
                "the store, or write the table with 'embtier export --dense'"
            )
    anchors = {f"{name}.anchor0" for name in layers}
    dense = {key: each for key, each in model.state_dict().items() if key not in anchors}

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        staged = Path(scratch, "model")
        model.save_pretrained(staged, state_dict=dense, **options)
        # transformers would take a file of this name for the whole model, and ignore the index.
        if (whole := staged / "model.safetensors").exists():
            whole.rename(staged / "model-dense.safetensors")
        for number, layer in enumerate({each.table: each for each in layers.values()}.values()):
            start = 0
            for part, (key, rows) in enumerate(layer._parts):
                path = staged / f"model-table{number}-{part:05}.safetensors"
                _write_tensor(path, key, layer, range(start, start := start + rows))
        _write_index(staged)
        for path in (*staged.iterdir(), staged):
            sync(path)
        staged.rename(target)
    sync(target.parent)


def _write_tensor(path: Path, key: str, layer: AttachedEmbedding, rows: range) -> None:
    table, dtype = layer.table, layer.weight.dtype
    entry = {
        "dtype": _TYPE_NAMES[dtype],
        "shape": [len(rows), table.dim],
        "data_offsets": [0, len(rows) * table.dim * dtype.itemsize],
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, key: entry}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for start in rows[:: (step := max(1, COPY_FLOATS // table.dim))]:
            keys = torch.arange(start, min(start + step, rows.stop), device="cpu")
            file.write(
                torch.from_numpy(table.lookup(keys)).to(dtype).view(torch.uint8).numpy().data
            )


def _write_index(folder: Path) -> None:
    files: dict[str, str] = {}
    total_bytes = 0
    for path in sorted(folder.glob("*.safetensors")):
        with import_module("safetensors").safe_open(path, "pt", backend="pread") as file:
            files |= dict.fromkeys(file.keys(), path.name)
        total_bytes += path.stat().st_size
    index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
    (folder / _INDEX).write_text(json.dumps(index, indent=2))
