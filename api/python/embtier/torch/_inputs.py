"""The checks of a layer's input, and its conversion to tensors of keys in jagged form.

Ids that are not a tensor, such as strings or a column of lists, are read here outside any compiled
graph. The texts of a text table's ids then travel beside the keys, until the step stores them.
"""

from __future__ import annotations

from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from .. import UnsupportedError, _arrays, _columns, _ids
from .._base_table import BaseTable
from .._texts import Texts
from ._compat import uncompiled

# A feature as (ids, offsets, weights, number of bags). The offsets include the end of the last bag,
# and are None if each id is a bag.
Bags: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None, int]


class StandIn:
    """What a model gets in place of strings, or of a list for each bag, while it is exported.

    The graph has only their keys. So the model may pass them to a layer, and may index and reshape
    an array of strings, but anything that would read them raises.
    """

    def __init__(self, name: str, values: Tensor, offsets: Tensor | None) -> None:
        self._name, self._values, self._offsets = name, values, offsets
        self.ndim = values.dim() if offsets is None else 2

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError(
            f"the model works on {self._name} in Python, which a graph cannot hold; do that before "
            "the model, and pass the result to the layer as it is"
        )

    __array__ = __bool__ = __eq__ = __ne__ = __iter__ = __len__ = __str__ = _refuse

    def _array(self) -> Tensor:
        return self._values if self._offsets is None else self._refuse()

    @property
    def shape(self) -> torch.Size:
        return self._array().shape

    def __getitem__(self, index: Any) -> StandIn:
        return StandIn(self._name, self._array()[index], None)

    def reshape(self, *shape: Any) -> StandIn:
        return StandIn(self._name, self._array().reshape(*shape), None)


def is_tracing() -> bool:
    return torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, no-any-return]


def as_ids(name: str, ids: Any, device: torch.device) -> Tensor:
    if not isinstance(ids, Tensor):
        raise TypeError(
            f"{name} must be a tensor of int64 or int32, not a {type(ids).__name__}; use "
            "torch.as_tensor"
        )
    if ids.dtype != torch.int64 and ids.dtype != torch.int32:
        raise TypeError(f"{name} is {ids.dtype}, but must be int64 or int32")
    return ids.to(device, torch.int64)


@uncompiled
def read_ids(name: str, ids: Any, table: BaseTable | None) -> tuple[Tensor, Texts | None]:
    """Return the keys of ids that are not a tensor, and the texts that the table stores."""
    if isinstance(ids, StandIn):
        return ids._array(), None
    _check_readable(name, ids)
    is_text = table is not None and table.key_type == "text"
    if (found := _ids.texts_of(name, ids)) is None:
        keys = torch.tensor(_arrays.keys(ids), dtype=torch.int64, device="cpu")
        # An empty list of texts says that the keys need no check.
        return keys, Texts.of([]) if is_text and _ids.are_hashes(ids) else None
    texts, shape = found
    flat = (
        texts.keys("int64") if table is None else _ids.layer_keys(table, texts, hashes_digits=False)
    )
    return torch.from_numpy(flat.reshape(shape)), texts if is_text else None


def _check_readable(name: str, ids: Any) -> None:
    if is_tracing():
        raise TypeError(
            f"{name} is a {type(ids).__name__}, which a trace would keep as a constant; trace with "
            "a tensor, such as torch.as_tensor(embtier.hash_strings(ids))"
        )
    first = ids[0] if isinstance(ids, list) and ids else None
    if isinstance(first, tuple) and first and isinstance(first[0], str | bytes):
        raise TypeError(
            f"{name} is a list of tuples of strings. A DataLoader makes that of each example's "
            "list, with examples and positions swapped; give it a collate_fn that returns a list "
            "for each example"
        )


@uncompiled
def has_lists(ids: Any) -> bool:
    """Return whether ids that are not a tensor have a list for each example."""
    if isinstance(ids, StandIn):
        return ids.ndim > 1
    if isinstance(ids, list | tuple):
        return _columns.begins_with_list(ids)
    return getattr(ids, "ndim", 1) > 1 or _columns.is_list_column(ids)


@uncompiled
def _read_lists(name: str, lists: Any, weights: Any, table: BaseTable | None) -> tuple[Any, ...]:
    """Return the keys, offsets, weights and texts of a list for each bag."""
    if isinstance(lists, StandIn):
        weights = weights._values if isinstance(weights, StandIn) else weights
        if lists._offsets is not None and weights is not None:
            weights = weights.reshape(-1)
        return lists._values, lists._offsets, weights, None
    _check_readable(name, lists)
    is_tensor = isinstance(weights, Tensor)  # It may need a gradient, so it stays a tensor.
    ids, offsets, listed = _columns.bags(name, lists, None if is_tensor else weights)
    keys, texts = read_ids(name, ids, table)
    if listed is not None:
        weights = torch.tensor(_arrays.values("weights", listed, (len(keys),), _arrays.FLOAT32))
    elif (
        is_tensor and weights.dim() == 2 and (offsets[1:] - offsets[:-1] == weights.shape[1]).all()
    ):
        weights = weights.reshape(-1)
    return keys, torch.from_numpy(offsets), weights, texts


def read_bags(
    name: str,
    ids: Any,
    offsets: Any,
    weights: Any,
    has_last_offset: bool,
    device: torch.device,
    table: BaseTable | None,
) -> tuple[Bags, Texts | None]:
    """Return the arguments of EmbeddingBag.forward in jagged form, and the texts of the ids."""
    texts = None
    if not isinstance(ids, Tensor) and offsets is None:
        ids, offsets, weights, texts = _read_lists(name, ids, weights, table)
        has_last_offset = True
    elif not isinstance(ids, Tensor):
        ids, texts = read_ids(name, ids, table)
    return tensor_bags(name, ids, offsets, weights, has_last_offset, device), texts


def feature_bags(
    name: str, entry: Any, has_last_offset: bool, device: torch.device, table: BaseTable | None
) -> tuple[Bags, Texts | None]:
    """Do what `read_bags` does for one entry of a collection's dict."""
    given = list(entry) if _is_arguments(entry) else [entry]
    if not 1 <= len(given) <= 3:
        raise TypeError(f"{name} must be ids, (ids, offsets) or (ids, offsets, weights)")
    ids, offsets, weights = given + [None] * (3 - len(given))
    if ids is entry and (ids.dim() == 1 if isinstance(ids, Tensor) else not has_lists(ids)):
        keys, texts = (ids, None) if isinstance(ids, Tensor) else read_ids(name, ids, table)
        return (as_ids(name, keys, device).reshape(-1), None, None, keys.numel()), texts
    return read_bags(name, ids, offsets, weights, has_last_offset, device, table)


def _is_arguments(entry: Any) -> bool:
    """Return whether a dict's entry is (ids, offsets, weights), and not itself the ids."""
    if isinstance(entry, tuple):
        return len(entry) > 0 and not isinstance(entry[0], (str, bytes))  # noqa: UP038
    # A DataLoader turns a tuple into a list.
    return isinstance(entry, list) and any(isinstance(each, Tensor) for each in entry[:2])


def uniform_offsets(bags: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(bags + 1, device=device) * length


def tensor_bags(
    name: str, ids: Any, offsets: Any, weights: Any, has_last_offset: bool, device: torch.device
) -> Bags:
    """Check the arguments of torch.nn.EmbeddingBag.forward, and return them in jagged form."""
    keys = as_ids(name, ids, device)
    if weights is not None:
        if not isinstance(weights, Tensor) or not weights.is_floating_point():
            raise TypeError(f"the weights of {name} must be a tensor of floats")
        if weights.shape != keys.shape:
            raise ValueError(
                f"{name} has shape {tuple(keys.shape)}, but its weights {tuple(weights.shape)}"
            )
        weights = weights.to(device, torch.float32).reshape(-1)
    if keys.dim() == 2 and offsets is None:
        bags, length = keys.shape
        # Comparing the symbolic length of an export would fix it.
        is_plain = not is_tracing() and isinstance(length, int) and length == 1 and weights is None
        return (
            keys.reshape(-1),
            None if is_plain else uniform_offsets(bags, length, device),
            weights,
            bags,
        )
    if keys.dim() != 1 or offsets is None:
        raise ValueError(
            f"{name} has shape {tuple(keys.shape)}, but must be 2-D with no offsets, or 1-D with "
            "offsets"
        )
    offsets = as_ids("offsets", offsets, device)
    if offsets.dim() != 1 or (has_last_offset and offsets.numel() == 0):
        raise ValueError(
            f"offsets has shape {tuple(offsets.shape)}, but must be 1-D, with an entry for each "
            "bag, and one more with include_last_offset"
        )
    if not has_last_offset:
        offsets = torch.cat([offsets, offsets.new_full((1,), keys.numel())])
    return keys, offsets, weights, offsets.numel() - 1
