"""The steps that embtier.torch.convert and embtier.keras.convert share."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ._store import Store
from ._table import Table

COPY_FLOATS = 1 << 22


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


@contextmanager
def dropping_new_tables_on_failure(store: Store, names: Collection[str]) -> Iterator[set[str]]:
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


def slices(weight: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a dense matrix as (keys, rows), a slice at a time to bound memory. Row i has key i."""
    count = max(1, COPY_FLOATS // weight.shape[1])
    for start in range(0, weight.shape[0], count):
        yield np.arange(start, min(start + count, weight.shape[0])), weight[start : start + count]


def copy_rows(weight: Any, table: Table, to_float32: Callable[[Any], Any]) -> None:
    for keys, rows in slices(weight):
        table.upsert(keys, to_float32(rows))
