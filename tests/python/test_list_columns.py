"""Arrow, pandas and Polars list columns as bags. The oracle is a loop over Python's lists."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import embtier

BAGS = [[1, 2, 2], [], None, [3, None, 4], [None], [2**53 + 1]]
WEIGHTS = [[0.5, 1.0, 2.0], None, [], [3.0, None, 4.0], [9.0], [5.0]]
ROWS = {1: 1.0, 2: 10.0, 3: 100.0, 4: 1000.0, 2**53 + 1: 7.0}


def hidden_items(lists):
    """Arrow lets a null list span items, which are not part of the column."""
    filled = pa.array([lists[0] if each is None else each for each in lists])
    mask = pa.array([each is None for each in lists])
    return pa.ListArray.from_arrays(filled.offsets, filled.values, mask=mask)


def chunks(lists):
    whole = pa.array([lists[0], *lists])
    return pa.chunked_array([whole[:3], whole[3:3], whole[3:]])[1:]


COLUMNS = {
    "arrow": pa.array,
    "arrow slice": lambda lists: pa.array([lists[0], *lists, lists[0]])[1:-1],
    "arrow large": lambda lists: pa.array(lists, pa.large_list(pa.array(lists[0]).type)),
    "arrow views": lambda lists: pa.array(lists, pa.list_view(pa.array(lists[0]).type)),
    "arrow hidden items": hidden_items,
    "arrow chunks": chunks,
    "pandas": lambda lists: pd.Series([np.nan if x is None else x for x in lists], list("fedcba")),
    "pandas on arrow": lambda lists: chunks(lists).to_pandas(types_mapper=pd.ArrowDtype),
    "numpy of objects": lambda lists: pd.Series(lists).to_numpy(),
    "polars": pl.Series,
    "polars chunks": lambda lists: pl.from_arrow(chunks(lists), rechunk=False),
}


@pytest.mark.parametrize("key_type", ["int64", "text"])
@pytest.mark.parametrize("column", COLUMNS)
def test_a_list_column_is_bags(store, column, key_type):
    name = str if key_type == "text" else int
    table = store.create_table("t", 1, embtier.SGD(lr=1), key_type=key_type)
    table.upsert(list(map(name, ROWS)), [[row] for row in ROWS.values()])
    lists = [bag and [key and name(key) for key in bag] for bag in BAGS]
    bags, weights = COLUMNS[column](lists), COLUMNS[column](WEIGHTS)
    pairs = [
        [pair for pair in zip(bag or [], own or [], strict=True) if pair[0]]
        for bag, own in zip(BAGS, WEIGHTS, strict=True)
    ]
    means = [sum(ROWS[key] for key, _ in bag) / max(len(bag), 1) for bag in pairs]
    sums = [sum(ROWS[key] * weight for key, weight in bag) for bag in pairs]
    assert table.lookup_pooled(bags, combiner="mean")[:, 0].tolist() == means
    assert table.lookup_pooled(lists, weights=WEIGHTS)[:, 0].tolist() == sums
    feature = embtier.Feature(table, bags, weights=weights, grads=np.arange(1.0, 7)[:, None])
    store.prefetch_many([feature])
    assert store.lookup_many([feature])[0][:, 0].tolist() == sums
    assert table.weight_gradients(bags, feature.grads, weights=weights).tolist() == [
        ROWS[key] * (b + 1) for b, bag in enumerate(pairs) for key, _ in bag
    ]
    store.apply_many([feature])
    table.apply_pooled(bags, feature.grads, weights=weights)
    expected = {name(key): row for key, row in ROWS.items()}
    for b, bag in enumerate(pairs):
        for key, weight in bag:
            expected[name(key)] -= 2 * weight * (b + 1)
    keys, rows = table.export()
    assert dict(zip(keys.tolist(), rows[:, 0].tolist(), strict=True)) == expected


@pytest.fixture
def table(store):
    return store.create_table("t", 1, initializer=embtier.Constant(1))


@pytest.mark.parametrize(
    ("bags", "sizes"),
    [
        (pa.array([[0, 0], [1, 2], None, [3, 4]], pa.list_(pa.int32(), 2))[1:], [2, 0, 2]),
        (pl.Series([[1, 2], None], dtype=pl.Array(pl.UInt8, 2)), [2, 0]),
        (pl.Series([["a"], ["b", "a"]], dtype=pl.List(pl.Categorical)), [1, 2]),
        (pa.array([[1], [], [2, 3]]).to_pandas(), [1, 0, 2]),
        (np.array([["a", "b"]]), [2]),
        (pa.array([[], None]), [0, 0]),
        (pl.Series([[], None]), [0, 0]),
        (pd.Series([None, None]), [0, 0]),
        (pa.chunked_array([], pa.list_(pa.string())), []),
        (pl.Series([], dtype=pl.List(pl.Int64)), []),
    ],
)
def test_fixed_lengths_and_columns_with_no_ids(table, bags, sizes):
    assert table.lookup_pooled(bags)[:, 0].tolist() == sizes


@pytest.mark.parametrize(
    ("bags", "options", "message"),
    [
        (pa.array([[1, 2], [3]]), {"weights": [[1], [2, 3]]}, "bag 0 has 2 ids, but 1 weights"),
        (pa.array([[1, 2], [3]]), {"weights": [[1, 2]]}, "2 bags, but weights has 1"),
        (pa.array([[1, 2]]), {"weights": pa.array([[1, None]])}, "1 nulls beside ids"),
        (pa.array([[1, 2]]), {"offsets": [0, 2]}, "takes no offsets"),
        (pa.array([[2**53 + 1, None]]).to_pandas(), {}, "pandas turns integers"),
        (pa.array([[[1]]]), {}, "column of lists"),
        (pd.Series(["[1, 2]"]), {}, "item 0 is of type str"),
        ([1, 2], {}, "pass offsets"),
    ],
)
def test_bags_that_cannot_be_read_raise(table, bags, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        table.lookup_pooled(bags, **options)


def test_no_column_package_is_needed(run_script):
    run_script("""
        import sys
        sys.modules["pyarrow"] = sys.modules["pandas"] = None
        with embtier.open(None) as store:
            table = store.create_table("t", 1, initializer=embtier.Constant(1), key_type="text")
            assert table.lookup_pooled([["a", "b"], []]).tolist() == [[2], [0]]
            assert "polars" not in sys.modules
            import polars
            assert table.lookup_pooled(polars.Series([["a", None], []])).tolist() == [[1], [0]]
    """)


@pytest.mark.parametrize("item", [pl.String, pl.Binary, pl.Categorical])
def test_lists_of_arrow_views_may_hold_nulls(store, item):
    table = store.create_table("t", 1, key_type="text")
    table.upsert(["a", "007"], [[1], [10]])
    bags = pl.Series([["a", None, "007"], None, ["007"]]).cast(pl.List(item))
    views = bags.to_arrow(compat_level=pl.CompatLevel.newest())
    assert "_view" in str(views.type)
    assert table.lookup_pooled(views).tolist() == [[11], [0], [10]]
