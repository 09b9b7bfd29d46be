"""`topk`, against a dense matrix product and a sort."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from embtier import _topk


@pytest.fixture
def _small_batches(monkeypatch):
    monkeypatch.setattr(_topk, "_BATCH_ROWS", 37)
    monkeypatch.setattr(_topk, "_GROUP_QUERIES", 4)


def check(table, queries, k):
    keys, rows = table.export()  # The keys are sorted, so a stable sort breaks ties by key.
    with np.errstate(all="ignore"):
        scores = (np.asarray(queries, np.float64) @ rows.T.astype(np.float64)).astype(rows.dtype)
    order = np.argsort(-scores, axis=-1, kind="stable")[..., :k]
    found = table.topk(queries, k)
    assert_array_equal(found[0], keys[order], strict=True)
    assert_array_equal(found[1], np.take_along_axis(scores, order, -1), strict=True)


@pytest.mark.usefixtures("_small_batches")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "float64"])
def test_the_best_keys_come_first_and_ties_go_by_key(store, dtype):
    random = np.random.default_rng(1)
    table = store.create_table("t", 3, dtype=dtype)
    check(table, np.ones((2, 3)), 5)
    keys = np.r_[-(2**63), 2**63 - 1, random.integers(-(2**63), 2**63, 298)]
    table.upsert(keys, random.integers(-2, 3, (300, 3)))  # Small integers make many ties.
    for k in 1, 10, 37, 100, 300, 10**12:
        for shape in (3,), (9, 3), (2, 3, 3), (0, 3):
            check(table, random.integers(-2, 3, shape), k)


@pytest.mark.usefixtures("_small_batches")
def test_nan_ranks_last_and_infinity_at_its_end(store):
    random = np.random.default_rng(2)
    table = store.create_table("t", 2)
    values = [np.nan, np.nan, np.nan, np.inf, -np.inf, 3e38, -3e38, 0, 1]
    table.upsert(random.permutation(200), random.choice(values, (200, 2)))
    for k in 3, 30, 150, 200:
        check(table, [[1, 1], [2, 0], [-1, 2], [np.nan, 1], [np.inf, 1]], k)


def test_a_large_table_streams_and_equal_rows_tie(store):
    random = np.random.default_rng(3)
    table = store.create_table("t", 67)
    rows = random.normal(size=(5000, 67)).astype(np.float32)
    for first in range(0, 150_000, 5000):
        table.upsert(np.arange(first, first + 5000), rows)
    queries = random.normal(size=(7, 67)).astype(np.float32)
    tracemalloc.start()
    keys, _ = table.topk(queries)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * rows.nbytes / 2
    assert_array_equal(keys, np.argmax(queries @ rows.T, 1)[:, None] + 5000 * np.arange(10))


def test_bad_arguments_are_refused(store):
    table = store.create_table("t", 2)
    for queries in [1, 2, 3], 1.0, np.ones((2, 1)):
        with pytest.raises(ValueError, match="last axis must be the dim, 2"):
            table.topk(queries)
    with pytest.raises(TypeError, match="real numbers"):
        table.topk([1j, 2])
    with pytest.raises(ValueError, match="k is 0"):
        table.topk([1, 2], k=0)
    with pytest.raises(TypeError, match="int64"):
        store.create_table("plain", 2, dtype="int64").topk([1, 2])
