"""The steps that embtier.torch.convert and embtier.keras.convert share."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ._client import RemoteStore
from ._optimizers import Optimizer
from ._remote_table import RemoteTable
from ._store import Store
from ._table import Table

COPY_FLOATS = 1 << 22

Layer = TypeVar("Layer")
Optimizers: TypeAlias = Optimizer | Mapping[str, Optimizer] | Callable[[str], Optimizer]

_taken: weakref.WeakKeyDictionary[Store | RemoteStore, set[str]] = weakref.WeakKeyDictionary()


def excluded_names(exclude: Collection[str], layer_names: Collection[str]) -> Collection[str]:
    """Check `exclude`, which is one name or several, and return it as a collection."""
    names = [exclude] if isinstance(exclude, str) else exclude
    if unknown := [name for name in names if name not in layer_names]:
        raise ValueError(
            f"exclude names {unknown}, but the embedding layers are {list(layer_names)}"
        )
    return names


def not_convertible(name: str, obstacle: str) -> ValueError:
    return ValueError(
        f"layer '{name}' cannot be converted, since {obstacle}; "
        f"pass exclude=[{name!r}] to keep it as it is"
    )


def large_enough(
    layers: list[Layer], rows_of: Callable[[Layer], int], min_rows: int
) -> list[Layer]:
    """Return the layers that have at least min_rows rows, or raise if there is none."""
    largest = max(map(rows_of, layers))
    if largest < min_rows:
        raise ValueError(f"min_rows is {min_rows:,}, but the largest layer has {largest:,} rows")
    return [layer for layer in layers if rows_of(layer) >= min_rows]


def optimizers_by_layer(given: Optimizers, weights: Mapping[str, object]) -> dict[str, Optimizer]:
    """Return each layer's optimizer. Of layers that share a weight, a dict need name only one."""
    if isinstance(given, Mapping):
        named = dict(given)
        if unknown := [name for name in named if name not in weights]:
            raise ValueError(f"optimizer names {unknown}, but the layers are {list(weights)}")
    else:
        named = {name: given(name) if callable(given) else given for name in weights}
    by_weight: dict[int, Optimizer] = {}
    for name, optimizer in named.items():
        if by_weight.setdefault(id(weights[name]), optimizer) != optimizer:
            raise ValueError(
                f"layer '{name}' shares its weight, so it must share its optimizer too"
            )
    if lacking := [name for name, weight in weights.items() if id(weight) not in by_weight]:
        raise ValueError(f"optimizer lacks the layers {lacking}; add them, or exclude them")
    return {name: by_weight[id(weight)] for name, weight in weights.items()}


def taken_names(store: Store | RemoteStore) -> set[str]:
    """Return the names of the tables that were converted in this open. The caller adds to them."""
    taken = _taken.setdefault(store, set())
    taken &= set(store)
    return taken


def belongs_to_another_model(table: Table | RemoteTable) -> str:
    return (
        f"table '{table.name}' belongs to a model that was converted earlier in this open store; "
        "give this model its own tables with prefix=, or to resume that one, reopen the store or "
        "load its checkpoint"
    )


def taken_by_another_model(table: Table | RemoteTable) -> str:
    return (
        f"another model has loaded or trained table '{table.name}', so its rows no longer go with "
        "this model's weights; load a checkpoint into this model, or to use both, give each a "
        "store of its own"
    )


@contextmanager
def dropping_new_tables_on_failure(
    store: Store | RemoteStore, names: Collection[str]
) -> Iterator[set[str]]:
    """Yield the names of the store's tables. If the block fails, drop the new ones among `names`.

    `names` is read after the failure, so the block may add to it.
    """
    existing = set(store)
    try:
        yield existing
    except BaseException:
        for name in set(names) & set(store) - existing:
            store.drop_table(name)
        raise


def check_room(table: Table | RemoteTable, row_count: int) -> None:
    """Raise if the table would prune some of the rows that a conversion is about to give it."""
    if 0 < (limit := table.info()["max_rows"]) < row_count:
        raise ValueError(
            f"table '{table.name}' has max_rows {limit:,}, so it would lose some of the layer's "
            "rows; raise max_rows to their number, or convert a layer that has no weights yet"
        )


def slices(weight: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a dense matrix as (keys, rows), a slice at a time to bound memory. Row i has key i."""
    count = max(1, COPY_FLOATS // weight.shape[1])
    for start in range(0, weight.shape[0], count):
        yield np.arange(start, min(start + count, weight.shape[0])), weight[start : start + count]


def copy_rows(weight: Any, table: Table | RemoteTable, to_float32: Callable[[Any], Any]) -> None:
    check_room(table, weight.shape[0])
    for keys, rows in slices(weight):
        table.upsert(keys, to_float32(rows))
