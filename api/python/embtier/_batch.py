"""The arguments of one call on a table's keys, checked and laid out for C.

`Feature` is the public form, for calls on many tables. `Batch` is the checked form.
"""

from __future__ import annotations

from ctypes import addressof, byref, sizeof
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from . import _arrays, _c, _columns, _ids, _values
from ._arrays import Array, ArrayLike, Shape, address

if TYPE_CHECKING:
    from ._base_table import BaseTable
    from ._ids import Ids, Use
    from ._remote_table import RemoteTable
    from ._table import Table

Key: TypeAlias = int | str | bytes
Combiner: TypeAlias = Literal["sum", "mean", "sqrtn"]
KeyType: TypeAlias = Literal["int64", "text", "uint64"]
Missing: TypeAlias = Literal["initial", "zeros"]


@dataclass(slots=True, eq=False)
class Feature:
    """One lookup or apply within `Store.lookup_many` or `Store.apply_many`.

    It is pooled if it has `offsets`, or if `keys` is an Arrow, pandas or Polars column of lists.
    The fields have the meanings of the arguments of `Table`'s methods. A lookup reads the fields
    from `out` to `found`, and an apply reads `max_norm` and those from `grads` on, so one Feature
    can serve both. `out` and `grads` may be adjacent columns of a wider matrix.
    """

    table: Table | RemoteTable
    keys: ArrayLike
    offsets: ArrayLike | None = None
    _: KW_ONLY
    combiner: Combiner = "sum"
    weights: ArrayLike | None = None
    padding_key: Key | None = None

    out: Any = None
    missing: Missing = "initial"
    max_norm: float | None = None
    found: Any = None

    grads: ArrayLike | None = None
    lr: float | None = None
    gradient_scale: float | None = None
    clip_value: float | None = None
    clip_norm: float | None = None


DEFAULT_OPTIONS = _c.CallOptions()
_c.call_options_init(byref(DEFAULT_OPTIONS), sizeof(DEFAULT_OPTIONS))
_FEATURE_BYTES = sizeof(_c.Feature)


class Batch:
    """The addresses that a C call takes, and the arrays behind them, which it keeps alive."""

    __slots__ = (
        "_options",
        "arrays",
        "bag_count",
        "key_count",
        "key_shape",
        "keys",
        "offsets",
        "options_address",
        "row_shape",
        "rows",
        "texts",
    )

    def __init__(
        self,
        keys: ArrayLike | Ids,
        table: BaseTable | None = None,
        padding_key: Key | None = None,
        use: Use = "read",
    ) -> None:
        """Read the ids as that table does, or as an int64 table does."""
        if padding_key is not None:
            key_type = "int64" if table is None else table._key_type
            padding_key = _ids.key_of("padding_key", padding_key, key_type)
        # If a text table was given strings, `texts` has one for each key. Otherwise it is None.
        array, self.texts = _ids.read(keys, table, padding_key, use)
        self.arrays = {"keys": array}
        self._options: _c.CallOptions | None = None
        self.options_address: int | None = None
        self.key_shape: Shape = array.shape
        self.row_shape = self.key_shape  # The shape of the rows, without the last axis of size dim.
        self.key_count = array.size
        self.keys: int | None = address(array)
        self.offsets: int | None = None
        self.bag_count = 0
        self.rows: int | None = None
        if array.itemsize == 4:
            self.options.int32_keys, self.keys = self.keys, None
        if padding_key is not None:
            self.options.padding_key, self.options.has_padding_key = padding_key, True
        if (texts := self.texts) is not None:
            options = self.options
            options.texts, options.text_offsets = address(texts.data), address(texts.offsets)
            options.text_count = len(texts)

    @staticmethod
    def of_bags(
        keys: ArrayLike,
        offsets: ArrayLike | None,
        combiner: str,
        weights: ArrayLike | None,
        table: BaseTable,
        padding_key: Key | None,
        use: Use = "read",
    ) -> Batch:
        """Return the batch of a pooled call. With no offsets, `keys` has a list for each bag."""
        if offsets is None:
            keys, offsets, weights = _columns.bags("keys", keys, weights)
        elif type(keys) is not np.ndarray and _columns.is_list_column(keys):
            raise TypeError(
                "keys is a column of lists, so it takes no offsets; pass the arguments after it by "
                "name, as in combiner='mean'"
            )
        batch = Batch(keys, table, padding_key, use)
        batch.set_bags(offsets, combiner, weights)
        return batch

    @property
    def options(self) -> _c.CallOptions:
        """The call's options. They are created on first use, since most calls can pass NULL."""
        if self._options is None:
            self._options = _c.CallOptions.from_buffer_copy(DEFAULT_OPTIONS)
            self.options_address = addressof(self._options)
        return self._options

    def widen_keys(self) -> None:
        """Make int32 keys int64."""
        if self.keys is None:
            self.keys = self.hold("keys", self.arrays["keys"].astype(np.int64))
            self.options.int32_keys = None

    def hold(self, name: str, array: Array) -> int:
        """Keep an argument's array alive, and return its address."""
        self.arrays[name] = array
        return address(array)

    def _hold_output(self, name: str, array: Array) -> int:
        for other in self.arrays.values():
            if np.may_share_memory(array, other):
                raise ValueError(f"{name} overlaps another array of this call")
        return self.hold(name, array)

    def set_bags(self, offsets: ArrayLike, combiner: str, weights: ArrayLike | None) -> None:
        if len(self.key_shape) != 1:
            raise ValueError(f"keys has shape {self.key_shape}, but bags need it one-dimensional")
        array = _arrays.offsets(offsets)
        self.offsets, self.bag_count = self.hold("offsets", array), array.size - 1
        self.row_shape = (self.bag_count,)
        if combiner != "sum":
            self.options.combiner = _values.choice("combiner", combiner, _c.COMBINERS)
        if weights is not None:
            array = _arrays.values("weights", weights, self.key_shape, _arrays.FLOAT32)
            self.options.weights = self.hold("weights", array)

    def set_lookup_options(self, missing: str, max_norm: float | None) -> None:
        if missing != "initial":
            self.options.missing = _values.choice("missing", missing, _c.MISSING)
        if max_norm is not None:
            self.options.max_norm = _values.real("max_norm", max_norm)

    def set_found(self, found: Any) -> None:
        if found is not None:
            array = _arrays.output("found", found, self.key_shape, _arrays.BOOL)
            self.options.found = self._hold_output("found", array)

    def set_output(self, table: BaseTable, out: Any) -> Any:
        """Have a lookup write to `out`, or to a new array if that is None, and return it."""
        shape = (*self.row_shape, table._dim)
        if out is None:
            out = np.empty(shape, table._row_dtype)
            self.rows = self.hold("out", out)
            return out
        bits = _arrays.bfloat16_bits(out) if table._row_dtype == _arrays.FLOAT32 else None
        if bits is None:
            array, stride = _arrays.output_rows(out, shape, table._row_dtype)
        else:
            array, stride = _arrays.output_rows(bits, shape, bits.dtype)
            self.options.out_type = _c.BFLOAT16
        self.rows = self._hold_output("out", array)
        if stride:
            self.options.row_stride = stride
        return out

    def set_gradients(self, table: BaseTable, grads: ArrayLike) -> None:
        array, stride = _arrays.gradients(grads, (*self.row_shape, table._dim))
        self.rows = self.hold("grads", array)
        if stride:
            self.options.row_stride = stride

    def set_apply_options(
        self,
        lr: float | None,
        gradient_scale: float | None,
        clip_value: float | None,
        clip_norm: float | None,
        max_norm: float | None,
    ) -> None:
        if lr is not None:
            self.options.lr = _values.real("lr", lr)
        if gradient_scale is not None:
            self.options.gradient_scale = _values.real("gradient_scale", gradient_scale)
        if clip_value is not None:
            self.options.clip_value = _values.real("clip_value", clip_value)
        if clip_norm is not None:
            self.options.clip_norm = _values.real("clip_norm", clip_norm)
        if max_norm is not None:
            self.options.max_norm = _values.real("max_norm", max_norm)

    def as_feature(self, table: BaseTable) -> Any:
        """Return the fields of an embtier_feature.

        `rows` goes into both rows_out and gradients, since each call reads only one of them.
        """
        return (
            _FEATURE_BYTES,
            table._pointer,
            self.keys,
            self.key_count,
            self.offsets,
            self.bag_count,
            self.rows,
            self.rows,
            self.options_address,
        )


def batch_of(feature: Feature, use: Use = "read") -> Batch:
    """Check the fields of a feature that both a lookup and an apply read."""
    keys, table, padding_key = feature.keys, feature.table, feature.padding_key
    if feature.offsets is not None or _columns.is_list_column(keys):
        bags = feature.offsets, feature.combiner, feature.weights
        return Batch.of_bags(keys, *bags, table, padding_key, use)
    if feature.weights is not None or feature.combiner != "sum":
        raise ValueError("weights and a combiner are for bags; give the feature offsets too")
    return Batch(keys, table, padding_key, use)
