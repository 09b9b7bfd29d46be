"""What a local `Store` and a `RemoteStore` share: the calls on several tables at once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from ctypes import addressof, byref, c_double
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias, overload

from . import _c, _values
from ._arrays import Array, ArrayLike
from ._base_table import BaseTable
from ._batch import Batch, Feature, Missing, batch_of

Lookups: TypeAlias = Mapping[str, ArrayLike] | Iterable[Feature]
Applies: TypeAlias = Mapping[str, tuple[ArrayLike, ArrayLike]] | Iterable[Feature]


@dataclass(frozen=True)
class Version:
    """One entry of `Store.versions`."""

    commit: int
    """The store's last commit when it was tagged."""
    time: datetime
    bytes_held: int
    """The disk that it takes beyond the last commit. A file that versions share counts for each."""
    temporary: bool


class BaseStore(ABC):
    @abstractmethod
    def __getitem__(self, name: str) -> Any: ...

    @abstractmethod
    def _call_features(
        self, function: Any, features: int | bytes, count: int, *results: object
    ) -> None:
        """Make a C call on an array of embtier_feature, or have the servers do what it does."""

    def _table(self, name: str) -> Any:
        return self[name]

    def _struct_of(self, batch: Batch, table: BaseTable) -> Any:
        return batch.as_feature(table)

    @overload
    def lookup_many(
        self, features: Mapping[str, ArrayLike], missing: Missing | None = ...
    ) -> dict[str, Array]: ...
    @overload
    def lookup_many(
        self, features: Iterable[Feature], missing: Missing | None = ...
    ) -> list[Any]: ...
    def lookup_many(self, features: Lookups, missing: Missing | None = None) -> Any:
        """Look up keys in several tables, with one wait for the SSD.

        For {name: keys} it returns {name: rows}. For Features it returns a list with each one's
        rows, or its `out`. `missing`, if given, overrides that of every feature.
        """
        results = []

        def prepare(f: Feature) -> Batch:
            batch = batch_of(f)
            batch.set_lookup_options(f.missing if missing is None else missing, f.max_norm)
            batch.set_found(f.found)
            results.append(batch.set_output(f.table, f.out))
            return batch

        self._call_many(_c.lookup_many, self._lookups(features), prepare)
        if isinstance(features, Mapping):
            return dict(zip(features, results, strict=True))
        return results

    def apply_many(
        self,
        features: Applies,
        lr: float | None = None,
        *,
        gradient_scale: float | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        max_norm: float | None = None,
    ) -> None:
        """Take one step on each table that is named. After a failure, no table has changed.

        It takes {name: (keys, grads)}, or Features. Features that share a table have their
        gradients summed. The other arguments are those of `Table.apply`, and a feature's own fields
        override them.
        """

        def prepare(f: Feature) -> Batch:
            batch = _batch_with_gradients(f)
            batch.set_apply_options(lr, gradient_scale, clip_value, clip_norm, max_norm)
            batch.set_apply_options(f.lr, f.gradient_scale, f.clip_value, f.clip_norm, f.max_norm)
            return batch

        self._call_many(_c.apply_many, self._applies(features), prepare)

    def prefetch_many(self, features: Lookups) -> None:
        """Start reading the rows that `lookup_many` will need for these features."""
        self._call_many(_c.prefetch_many, self._lookups(features), lambda f: batch_of(f, "hint"))

    def gradient_norm(self, features: Applies) -> float:
        """Return the L2 norm of the summed gradients that `apply_many` would use, before scaling.

        The norm is not finite if any gradient is not. To clip by it, pass `gradient_scale` to the
        apply.
        """
        norm = c_double()
        self._call_many(
            _c.gradient_norm, self._applies(features), _batch_with_gradients, byref(norm)
        )
        return norm.value

    def _lookups(self, features: Lookups) -> Iterable[Feature]:
        if not isinstance(features, Mapping):
            return features
        return [Feature(self._table(name), keys) for name, keys in features.items()]

    def _applies(self, features: Applies) -> Iterable[Feature]:
        if not isinstance(features, Mapping):
            return features
        for name, pair in features.items():
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"the entry for table {name!r} must be a pair (keys, grads)")
        return [
            Feature(self._table(name), keys, grads=grads)
            for name, (keys, grads) in features.items()
        ]

    def _call_many(
        self,
        function: Any,
        features: Iterable[Feature],
        prepare: Callable[[Feature], Batch],
        *results: object,
    ) -> None:
        """Check each feature with `prepare`, and pass them to C as an array of embtier_feature."""
        batches, structs = [], []
        for index, feature in enumerate(features):
            if not isinstance(feature, Feature) or not isinstance(feature.table, BaseTable):
                raise TypeError(f"feature {index} must be an embtier.Feature with a Table")
            table = feature.table
            try:
                if table._store is not self:
                    raise ValueError("its table belongs to another store")
                batches.append(prepare(feature))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"feature {index} (table {table.name!r}): {error}") from None
            structs.append(self._struct_of(batches[-1], table))
        array = (_c.Feature * len(structs))(*structs)
        self._call_features(function, addressof(array), len(structs), *results)


def _batch_with_gradients(feature: Feature) -> Batch:
    if feature.grads is None:
        raise TypeError("it has no grads")
    batch = batch_of(feature, "write")
    batch.set_gradients(feature.table, feature.grads)
    return batch


def version_name(name: str) -> bytes:
    return _values.text("the version's name", name)


def table_names(tables: Iterable[str | BaseTable] | None) -> list[bytes]:
    """Check the `tables` of a rollback."""
    if isinstance(tables, str | BaseTable):
        raise TypeError("tables must be a list of tables or names, not a single one")
    names = [
        _values.text("a table's name", table.name if isinstance(table, BaseTable) else table)
        for table in tables or ()
    ]
    if tables is not None and not names:
        raise ValueError("tables is empty; name at least one, or pass None for all")
    return names
