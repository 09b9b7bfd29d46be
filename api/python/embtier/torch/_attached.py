"""The layer that `from_pretrained` puts in the place of a model's nn.Embedding."""

from __future__ import annotations

import traceback
from functools import cache
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from .. import Table
from .._store import Store
from ._modules import Embedding


class AttachedEmbedding(Embedding):
    """An Embedding that keeps what model code expects of the layer that it replaced."""

    num_embeddings: int
    # The name and row count of each tensor that the checkpoint has the table in.
    _parts: list[tuple[str, int]]
    # Whether the stock model expects float8 rows and their scale, which no save here writes.
    _stock_is_quantized: bool

    @property
    def weight(self) -> Weight:  # type: ignore[override]
        return Weight(self)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        # save_pretrained replaces the files in its folder, and gives a layer no other sign.
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name == "save_pretrained" and "save_directory" in frame.f_locals:
                cast(Store, self.table.store)._check_unattached(frame.f_locals["save_directory"])
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *more: Any) -> None:
        children = tuple(f"{prefix}{name}." for name, _ in self.named_children())
        own = {key: each for key, each in state_dict.items() if not key.startswith(children)}
        super()._load_from_state_dict(own, prefix, *more)


class Weight:
    """Stands for a layer's weight. It tells the shape, dtype and device, and reads single rows."""

    __slots__ = ("_layer",)

    def __init__(self, layer: AttachedEmbedding) -> None:
        self._layer = layer

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._layer.num_embeddings, self._layer.embedding_dim))

    @property
    def dtype(self) -> torch.dtype:
        return self._layer._like().dtype

    @property
    def device(self) -> torch.device:
        return self._layer._like().device

    @property
    def requires_grad(self) -> bool:
        return self._layer._like().requires_grad

    def __getitem__(self, index: Any) -> Tensor:
        ids, *columns = index if isinstance(index, tuple) else (index,)
        if not isinstance(ids, int | list | Tensor):
            self._refuse()
        return Embedding.forward(self._layer, torch.as_tensor(ids))[(..., *columns)]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self._refusal())

    def __iter__(self) -> NoReturn:
        self._refuse()

    def __setitem__(self, index: Any, rows: Any) -> NoReturn:
        self._refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        flat = [x for each in given for x in (each if isinstance(each, list | tuple) else [each])]
        next(each for each in flat if isinstance(each, cls))._refuse()

    def _refusal(self) -> str:
        return (
            f"the weight of table '{self._layer.table.name}' is not in memory, so it has only a "
            "shape, dtype, device and weight[ids]; use the layer's table, call requires_grad_ on "
            "the layer, or load the model without attaching this layer"
        )

    def _refuse(self) -> NoReturn:
        raise RuntimeError(self._refusal())


class _InPlaceOfStock(AttachedEmbedding, nn.Embedding):  # type: ignore[misc, override]
    """As a base, it comes between a subclass of nn.Embedding and nn.Embedding itself."""


@cache
def _class_for(stock: type) -> type:
    """Return a class that runs a subclass's own forward, whose super().forward reads the table."""
    return type(f"Attached{stock.__name__}", (stock, _InPlaceOfStock), {})


def attached_layer(stock: nn.Embedding, table: Table) -> AttachedEmbedding:
    """Return a layer that does over the table what the stock one does over its weight."""
    new = AttachedEmbedding(table, stock.padding_idx, stock.max_norm)
    if stock.padding_idx is not None:
        new._read_padding_row()
    kind: type = type(stock)
    if kind is not nn.Embedding:
        new.__class__ = _class_for(kind)
    weight = stock.weight
    new.to("cpu" if weight.is_meta else weight.device, weight.dtype)
    new.train(stock.training).requires_grad_(weight.requires_grad)

    # A subclass's forward may use its own attributes, buffers and children. Accelerate's hook only
    # moves the input to the weight's device, which the new layer does by itself.
    skipped = {*vars(new), "forward", "_old_forward", "_hf_hook"}
    vars(new).update((name, each) for name, each in vars(stock).items() if name not in skipped)
    for name, buffer in stock.named_buffers(recurse=False):
        new.register_buffer(name, buffer, persistent=False)
    for name, child in stock.named_children():
        new.add_module(name, child)
    return new
