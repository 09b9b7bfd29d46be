"""What a local `Table` and a `RemoteTable` share: the calls that take the same arguments in both.

Each call checks its arguments into a `Batch`. The subclass passes that to C, or to the server.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from ctypes import byref, sizeof
from typing import Any, Literal

import numpy as np

from . import _c, _topk, _values
from ._arrays import Array, ArrayLike, Dtype
from ._batch import Batch, Combiner, Key, KeyType, Missing
from ._errors import check
from ._texts import Texts

SCAN_BATCH_BYTES = 4 << 20


def _is_plain(row_type: int) -> bool:
    info = _c.RowTypeInfo()
    check(_c.get_row_type_info(row_type, byref(info), sizeof(info)))
    return bool(info.plain)


# Calls take and return rows of these types as they are, and rows of all others as float32.
_PLAIN_TYPES = {name for row_type, name in enumerate(_c.ROW_TYPES) if _is_plain(row_type)}


def _offsets_and_grads(
    offsets: ArrayLike | None, grads: ArrayLike | None
) -> tuple[ArrayLike | None, ArrayLike]:
    """A call with no offsets may have its gradients in their place."""
    if grads is not None:
        return offsets, grads
    if offsets is None:
        raise TypeError("grads is missing; pass the gradient of each bag")
    return None, offsets


class BaseTable(ABC):
    __slots__ = ("_dim", "_id_dtype", "_key_type", "_row_dtype")
    _pointer: int  # What stands for the table in an embtier_feature.

    def __init__(self, dim: int, dtype: str, key_type: KeyType = "int64") -> None:
        self._dim = dim
        # A uint64 table reads ids as an int64 one does, and differs only in those it gives back.
        self._key_type: KeyType = "text" if key_type == "text" else "int64"
        self._id_dtype: Dtype = np.dtype(object if key_type == "text" else key_type)
        self._row_dtype: Dtype = np.dtype(dtype if dtype in _PLAIN_TYPES else "float32")

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def key_type(self) -> KeyType:
        """Whether the ids are "int64" or "uint64" numbers, or "text" that the table stores."""
        return "uint64" if self._id_dtype == np.uint64 else self._key_type

    @abstractmethod
    def _apply(self, b: Batch) -> None: ...

    @abstractmethod
    def _weight_gradients(self, b: Batch) -> Array: ...

    @abstractmethod
    def _prune(self, call: str, limit: float, by: str | None = None) -> int:
        """Make the pruning call of that name, and return how many rows it removed."""

    @abstractmethod
    def contains(self, keys: ArrayLike) -> Array: ...

    @abstractmethod
    def scan(self, batch_size: int | None = None) -> Iterator[tuple[Array, Array]]: ...

    @abstractmethod
    def _scan_keys(self, batch_size: int | None = None) -> Iterator[tuple[Array, Array]]:
        """Scan as `scan` does, but yield a text table's hashes, and read none of its texts."""

    @abstractmethod
    def _texts(self, keys: Array) -> Texts:
        """Return the stored texts of a contiguous array of a text table's keys."""

    def __contains__(self, key: Key) -> bool:
        return bool(self.contains(key if isinstance(key, str | bytes) else _values.key("key", key)))

    def apply(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        lr: float | None = None,
        *,
        padding_key: Key | None = None,
        gradient_scale: float | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        max_norm: float | None = None,
    ) -> None:
        """Take one optimizer step, even with no keys. `lr` overrides the optimizer's for this step.

        A repeated key's gradients are summed. Each sum is then multiplied by `gradient_scale`,
        clipped to ±`clip_value`, and scaled down to an L2 norm of `clip_norm`.

        With `max_norm`, each key's step starts from the row that a lookup with that `max_norm`
        returns, as in `torch.nn.Embedding`.
        """
        b = Batch(keys, self, padding_key, "write")
        b.set_gradients(self, grads)
        b.set_apply_options(lr, gradient_scale, clip_value, clip_norm, max_norm)
        self._apply(b)

    def apply_pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None = None,
        grads: ArrayLike | None = None,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
        lr: float | None = None,
        *,
        padding_key: Key | None = None,
        gradient_scale: float | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        max_norm: float | None = None,
    ) -> None:
        """Take a step as `apply` does, given the gradient of each bag of `lookup_pooled`.

        If `keys` has a list for each bag, leave the offsets out: apply_pooled(bags, grads).
        """
        offsets, grads = _offsets_and_grads(offsets, grads)
        b = Batch.of_bags(keys, offsets, combiner, weights, self, padding_key, "write")
        b.set_gradients(self, grads)
        b.set_apply_options(lr, gradient_scale, clip_value, clip_norm, max_norm)
        self._apply(b)

    def weight_gradients(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None = None,
        grads: ArrayLike | None = None,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
        *,
        missing: Missing = "initial",
        padding_key: Key | None = None,
        max_norm: float | None = None,
    ) -> Array:
        """Return the gradient of each key's weight, given the gradient of each bag.

        It reads the rows, so call it before the apply changes them. The arguments are those of
        `apply_pooled`. The result is flat, also if `keys` has a list for each bag.
        """
        offsets, grads = _offsets_and_grads(offsets, grads)
        b = Batch.of_bags(keys, offsets, combiner, weights, self, padding_key)
        b.set_lookup_options(missing, max_norm)
        b.set_gradients(self, grads)
        return self._weight_gradients(b)

    def topk(self, queries: ArrayLike, k: int = 10) -> tuple[Any, Any]:
        """Return the k keys whose rows have the largest inner product with each query, and those
        products: (keys, scores), best first. Ties go to the smaller key, and NaN ranks last.

        `queries` has any shape that ends in dim. The results have that shape, with min(k, len) in
        place of dim. A PyTorch tensor is multiplied on its device, and gives tensors there. A text
        table gives its ids as a NumPy array of str, and its ties go to the smaller hash.

        The search is exact. It reads the whole table once, so pass all your queries in one call.
        """
        if self._row_dtype.kind != "f":
            raise TypeError(
                f"topk needs rows of floats, but the table's are {self._row_dtype}; scan it instead"
            )
        k = _values.integer("k", k, 1)
        batches = self._scan_keys(_topk.batch_rows(self._dim))
        keys, scores = _topk.search(batches, queries, k, self._dim, self._row_dtype)
        if self._key_type == "int64":
            return keys.view(self._id_dtype) if isinstance(keys, np.ndarray) else keys, scores
        # Only the winners' texts are read.
        keys = keys if isinstance(keys, np.ndarray) else keys.cpu().numpy()
        return self._texts(keys).strings().reshape(keys.shape), scores

    def restrict(self, rows: int, by: Literal["frequency", "timestamp"] = "frequency") -> int:
        """Keep that many rows, and return how many were removed. A tie keeps the smaller key."""
        _values.choice("by", by, _c.RANKINGS)
        return self._prune("restrict", _values.integer("rows", rows), by)

    def expire(self, older_than: int) -> int:
        """Remove the rows where step - timestamp > older_than, and return how many there were."""
        return self._prune("expire", _values.integer("older_than", older_than))

    def remove_small(self, min_norm: float) -> int:
        """Remove the rows whose L2 norm is below min_norm, and return how many there were."""
        return self._prune("remove_small", _values.real("min_norm", min_norm))
