"""What a table's calls give, against dicts and NumPy. The engine's own tests go deeper."""

from collections import Counter

import numpy as np
import pytest
import xxhash
from numpy.testing import assert_allclose, assert_array_equal

import embtier

SPECIAL_KEYS = [0, -1, -2, -(2**63), 2**63 - 1]
ZERO = embtier.Constant(0)


def filled(store, name="t", rows=20, dim=3, **options):
    """A table with keys 0 to rows - 1, and the same as a matrix."""
    matrix = np.random.default_rng(rows).integers(-9, 9, (rows, dim)).astype(np.float32)
    table = store.create_table(name, dim, **{"optimizer": embtier.SGD(1)} | options)
    table.upsert(np.arange(rows), matrix)
    return table, matrix


@pytest.mark.parametrize("key_type", [np.int64, np.int32])
def test_random_calls_match_a_dict(store, key_type):
    """Values are small integers, so float32 is exact."""
    dim, random = 65, np.random.default_rng(1)
    table = store.create_table("t", dim, embtier.SGD(lr=1), embtier.Constant(5))
    model, initial, steps = {}, np.full(dim, 5.0), 0
    for _ in range(100):
        keys = random.integers(-6000, 6000, random.integers(600)).astype(key_type)
        rows = random.integers(-4, 4, (len(keys), dim)).astype(np.float32)
        present = {key for key in keys.tolist() if key in model}
        pairs = list(zip(keys.tolist(), rows, strict=True))
        match random.integers(5):
            case 0:
                table.upsert(keys, rows)
                model.update(pairs)
            case 1:
                assert table.insert(keys, rows) == len(set(keys.tolist()) - present)
                model = dict(reversed(pairs)) | model
            case 2:
                assert table.remove(keys) == len(present)
                model = {key: row for key, row in model.items() if key not in present}
            case _:
                table.prefetch(keys)
                table.apply(keys, rows, lr=2)
                steps += 1
                for key, row in pairs:
                    model[key] = model.get(key, initial) - 2 * row
        keys = random.integers(-6000, 6000, 100).astype(key_type)
        found = np.zeros(100, bool)
        assert_array_equal(table.lookup(keys, found=found), [model.get(k, initial) for k in keys])
        assert found.tolist() == table.contains(keys).tolist() == [k in model for k in keys]
        assert (len(table), table.step) == (len(model), steps)
    keys, rows = table.export()
    assert keys.tolist() == sorted(model)
    assert_array_equal(rows, [model[key] for key in sorted(model)])
    assert store.stats()["tiers"]["ssd"]["hits"] > 0


def test_special_keys_are_separate_rows(store):
    table = store.create_table("t", 1)
    table.upsert(SPECIAL_KEYS, np.arange(5)[:, None])
    assert table.lookup(SPECIAL_KEYS).ravel().tolist() == [0, 1, 2, 3, 4]
    assert table.export()[0].tolist() == sorted(SPECIAL_KEYS)
    assert -(2**63) in table and 5 not in table


def test_nothing_to_do_gives_the_right_shapes(store):
    table = store.create_table("t", 3)
    assert table.lookup([]).shape == (0, 3)
    assert table.lookup(np.empty((2, 0), np.int32)).shape == (2, 0, 3)
    assert table.lookup_pooled([], [0]).shape == (0, 3)
    assert table.lookup_pooled([], [0, 0, 0], "mean", []).tolist() == [[0, 0, 0]] * 2
    table.upsert([], [])
    table.apply([], [])
    table.apply_pooled([], [0, 0], np.ones((1, 3)))
    assert (table.remove([]), table.step, len(table)) == (0, 2, 0)
    assert [part.shape for part in table.export()] == [(0,), (0, 3)]
    assert table.export(state=True)[1].dtype == table.state_dtype()
    assert list(table.scan()) == []
    assert store.lookup_many({}) == {} and store.lookup_many([]) == []
    assert store.gradient_norm([]) == 0


def test_an_unseen_key_reads_as_the_row_that_its_update_starts_from(store):
    table = store.create_table("t", 4, embtier.SGD(1), embtier.Uniform(1, 2), seed=7)
    first = table.lookup([3, 3])
    assert_array_equal(first[0], first[1])
    assert ((first >= 1) & (first <= 2)).all() and len(table) == 0
    assert not table.lookup(3, missing="zeros").any()
    table.apply([3], np.ones((1, 4)))
    assert_array_equal(table.lookup(3), first[0] - 1)


def test_duplicates_take_one_step(store):
    table = store.create_table("t", 1, embtier.Adagrad(lr=0.1), embtier.Constant(1))
    table.apply([900] * 3, np.ones((3, 1)))
    (row,) = table.export(state=True)[1]
    assert_allclose(row["weights"], [0.9], 1e-6)
    assert (row["slots"].tolist(), row["count"], row["timestamp"]) == ([9], 1, 1)


def pooling_matrix(keys, offsets, combiner, weights, rows, padding_key):
    """The pooled rows are this matrix times the table."""
    matrix = np.zeros((len(offsets) - 1, rows))
    for bag in range(len(matrix)):
        part = [i for i in range(offsets[bag], offsets[bag + 1]) if keys[i] != padding_key]
        w = weights[part]
        divisor = {"sum": 1, "mean": w.sum(), "sqrtn": np.sqrt(w @ w)}[combiner]
        if divisor:
            np.add.at(matrix[bag], keys[part], w / divisor)
    return matrix


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weighted", [False, True])
def test_bags_and_their_gradients_match_a_matrix_product(store, combiner, weighted):
    table, rows = filled(store)
    random = np.random.default_rng(2)
    keys, offsets = random.integers(0, 20, 30), [0, 0, 4, 5, 17, 17, 30]
    keys[6] = padding = 11
    weights = random.uniform(0.5, 2, 30) if weighted else np.ones(30)
    grads = random.normal(size=(6, 3))
    options = combiner, weights if weighted else None

    def pooling(weights):
        return pooling_matrix(keys, offsets, combiner, weights, 20, padding)

    pooled = table.lookup_pooled(keys, offsets, *options, padding_key=padding)
    assert_allclose(pooled, pooling(weights) @ rows, atol=1e-4)
    slopes = [
        np.sum((pooling(weights + step) - pooling(weights - step)) @ rows * grads) / 2e-5
        for step in np.eye(30) * 1e-5
    ]
    actual = table.weight_gradients(keys, offsets, grads, *options, padding_key=padding)
    assert_allclose(actual, slopes, atol=1e-4)
    table.apply_pooled(keys, offsets, grads, *options, lr=0.5, padding_key=padding)
    assert_allclose(table.export()[1], rows - 0.5 * pooling(weights).T @ grads, atol=1e-4)


def test_padding_and_max_norm_change_what_is_read_alone(store):
    table = store.create_table("t", 2, embtier.SGD(1))
    table.upsert([0, 1, 2], [[1, 1], [3, 4], [0.5, 0]])
    expected = [[0, 0], [0.6, 0.8], [0.5, 0]]
    assert_allclose(table.lookup([0, 1, 2], padding_key=0, max_norm=1), expected, 1e-6)
    assert_allclose(
        table.lookup_pooled([1, 2, 9], [0, 3], max_norm=1, missing="zeros"), [[1.1, 0.8]], 1e-6
    )
    table.apply([0, 2], np.ones((2, 2)), padding_key=0)
    assert table.export()[1].tolist() == [[1, 1], [3, 4], [-0.5, -1]]


def test_a_gradient_is_scaled_then_clipped_by_value_then_by_norm(store):
    table = store.create_table("t", 2, embtier.SGD(1), ZERO)
    table.apply([1], [[1.5, 10]], gradient_scale=2, clip_value=4, clip_norm=1)
    assert_allclose(table.lookup(1), [-0.6, -0.8], 1e-6)
    table.apply([2], [[1, 1]], lr=0)
    assert table.lookup(2).tolist() == [0, 0]


@pytest.mark.parametrize("call", ["apply", "pooled", "many", "feature"])
def test_a_step_with_max_norm_starts_from_the_clipped_row(store, call):
    table = store.create_table("t", 2, embtier.SGD(0.1))
    table.upsert([1, 2], [[1, 0], [30, 40]])
    step = {
        "apply": lambda g: table.apply([1], g, max_norm=1),
        "pooled": lambda g: table.apply_pooled([1], [0, 1], g, max_norm=1),
        "many": lambda g: store.apply_many({"t": ([1], g)}, max_norm=1),
        "feature": lambda g: store.apply_many([embtier.Feature(table, [1], grads=g, max_norm=1)]),
    }[call]
    for _ in range(50):
        step([[-1, 0]])
    assert_allclose(table.lookup(1), [1.1, 0], 1e-6)
    with pytest.raises(embtier.InvalidError):
        step([[np.nan, 0]])
    assert_allclose(table.lookup(1), [1.1, 0], 1e-6)
    for _ in range(10):
        step([[1, 0]])
    assert_allclose(table.lookup([1, 2]), [[0, 0], [30, 40]], atol=1e-6)


def test_dicts_serve_many_tables(store):
    (a, a_rows), (b, b_rows) = filled(store, "a"), filled(store, "b", 9, 5)
    wanted = {"b": [[1, 2]], "a": np.array([4, 4, 99], np.int32)}
    store.prefetch_many(wanted)
    rows = store.lookup_many(wanted, missing="zeros")
    assert list(rows) == ["b", "a"]
    assert_array_equal(rows["b"], b_rows[None, 1:3])
    assert_array_equal(rows["a"], [a_rows[4], a_rows[4], np.zeros(3)])

    updates = {"a": ([4, 4], np.ones((2, 3))), "b": ([1], np.full((1, 5), 3.0))}
    assert store.gradient_norm(updates) == pytest.approx(np.sqrt(3 * 2**2 + 5 * 3**2))
    store.apply_many(updates, lr=2)
    assert_array_equal(a.lookup(4), a_rows[4] - 4)
    assert_array_equal(b.lookup(1), b_rows[1] - 6)

    updates["b"][1][0, 0] = np.inf
    assert not np.isfinite(store.gradient_norm(updates))
    with pytest.raises(embtier.InvalidError):
        store.apply_many(updates)
    assert (a.step, b.step) == (1, 1)
    assert_array_equal(a.lookup(4), a_rows[4] - 4)


def test_features_share_a_matrix_and_a_table(store):
    (a, a_rows), (b, b_rows) = filled(store, "a"), filled(store, "b", 9, 2)
    x, found = np.full((2, 9), np.nan, np.float32), np.zeros(2, bool)
    features = [
        embtier.Feature(a, [1, 2], out=x[:, :3], found=found),
        embtier.Feature(
            b, [3, 4, 0], [0, 2, 3], combiner="mean", padding_key=0, out=x[:, 3:5], lr=4
        ),
        embtier.Feature(a, [2, 5], [0, 1, 2], weights=[2, 3], out=x[:, 5:8]),
    ]
    results = store.lookup_many(iter(features))
    assert all(result is f.out for result, f in zip(results, features, strict=True))
    mean = [b_rows[3:5].mean(0), [0, 0]]
    expected = [a_rows[1:3], mean, a_rows[[2, 5]] * [[2], [3]], [[np.nan]] * 2]
    assert_array_equal(x, np.hstack(expected))
    assert found.all()

    dx = np.arange(18, dtype=np.float32).reshape(2, 9)
    features[0].grads, features[1].grads, features[2].grads = dx[:, :3], dx[:, 3:5], dx[:, 5:8]
    store.apply_many(features, lr=2, gradient_scale=0.5)
    a_rows[1:3] -= dx[:, :3]
    a_rows[[2, 5]] -= dx[:, 5:8] * [[2], [3]]
    b_rows[3:5] -= dx[0, 3:5]
    assert_array_equal(a.export()[1], a_rows)
    assert_array_equal(b.export()[1], b_rows)
    assert a.step == 1


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("stored", [False, True])
def test_a_copy_with_state_trains_on_to_the_same_bits(store, dtype, stored):
    options = {"dim": 5, "optimizer": embtier.Adam(0.1, amsgrad=True), "dtype": dtype, "seed": 1}
    old, new = (store.create_table(name, **options) for name in "ab")
    keys, grads = np.arange(50) % 37, np.random.default_rng(3).normal(size=(50, 5))
    old.apply(keys, grads)
    old.apply(keys[:9], grads[:9])
    for part in old.scan(10, state=True, stored=stored):
        assert len(part[0]) <= 10
        new.upsert(*part, state=True, stored=stored)
    new.step = old.step
    for table in old, new:
        table.apply(keys[5:], grads[5:])
    records = new.export(state=True)[1]
    assert records.tobytes() == old.export(state=True)[1].tobytes()
    assert records["count"].tolist() == [3] * 9 + [2] * 28
    assert records["slots"].shape == (37, 15)


def test_narrow_rows_read_as_float32(store):
    rows = np.random.default_rng(4).normal(size=(6, 8)).astype(np.float32)
    half = store.create_table("half", 8, dtype=np.float16)
    byte, copy = (store.create_table(name, 8, dtype="int8") for name in "ab")
    for table in half, byte:
        table.upsert(range(6), rows)
        assert table.lookup(0).dtype == np.float32
    assert_array_equal(half.export()[1], rows.astype(np.float16))
    assert_array_equal(half.export(stored=True)[1].view(np.float16), rows.astype(np.float16))
    assert_allclose(byte.export()[1], rows, atol=np.ptp(rows) / 255)
    assert copy.insert(*byte.export(stored=True), stored=True) == 6
    assert_array_equal(copy.export()[1], byte.export()[1])


@pytest.mark.parametrize(
    "dtype, row",
    [("int32", [2**31 - 1, -7]), ("int64", [2**63 - 1, -7]), ("float64", [0.1, 1e300])],
)
def test_plain_values_come_back_as_they_are(store, dtype, row):
    table = store.create_table("t", 2, dtype=dtype)
    table.upsert([1], [row])
    assert table.lookup([1, 2]).tolist() == [row, [0, 0]]
    assert table.lookup(1).dtype == table.export()[1].dtype == dtype
    wide = np.zeros((2, 5), dtype)
    table.lookup([1, 1], out=wide[:, 1:3])
    assert wide.tolist() == [[0, *row, 0, 0]] * 2
    with pytest.raises(embtier.Error):
        table.apply([1], [[1, 1]])
    with pytest.raises(embtier.Error):
        table.lookup_pooled([1], [0, 1])


def test_pruning_keeps_what_the_counts_and_stamps_say(store):
    table = store.create_table("t", 1, embtier.SGD(1), ZERO)
    random, counts, stamps = np.random.default_rng(5), Counter(), {}
    for step in range(1, 31):
        keys = np.unique(random.integers(0, 300, 40))
        table.apply(keys, np.ones((len(keys), 1)))
        counts.update(keys.tolist())
        stamps |= dict.fromkeys(keys.tolist(), step)
    kept = sorted(counts)

    def check(removed, survivors):
        assert removed == len(kept) - len(survivors) > 0
        kept[:] = sorted(survivors)
        assert table.export()[0].tolist() == kept

    check(table.remove_small(1.5), [key for key in kept if counts[key] > 1])
    check(table.expire(older_than=12), [key for key in kept if 30 - stamps[key] <= 12])
    check(table.restrict(100), sorted(kept, key=lambda key: -counts[key])[:100])
    check(table.restrict(9, "timestamp"), sorted(kept, key=lambda key: -stamps[key])[:9])


def test_admission_drops_the_first_applies(store):
    table = store.create_table("t", 1, embtier.SGD(1), ZERO, admit_after=3)
    for _ in range(2):
        table.apply([8], [[1]])
    assert (len(table), table.info()["waiting_keys"]) == (0, 1)
    table.apply([8], [[1]])
    assert table.lookup(8).tolist() == [-1]


def test_hash_strings_is_xxh3_of_utf8():
    texts = ["", "a", "a\0", "naïve ☃", "x" * 1000, b"\xff"]
    encoded = [text.encode() if isinstance(text, str) else text for text in texts]
    expected = np.array(list(map(xxhash.xxh3_64_intdigest, encoded)), np.uint64).view(np.int64)
    assert_array_equal(embtier.hash_strings(texts), expected)
    assert_array_equal(embtier.hash_strings(iter(texts)), expected)
    assert_array_equal(embtier.hash_strings(np.array([["a"], [""]])), expected[[[1], [0]]])
    assert embtier.hash_strings("naïve ☃") == expected[3]
    assert embtier.hash_strings([""]) == expected[0]
    assert embtier.hash_strings([]).shape == (0,)
    for bad in ["a", None], [1], [["a"], ["b", "c"]]:
        with pytest.raises(TypeError, match="must be a str or bytes"):
            embtier.hash_strings(bad)


def test_a_bounded_table_prunes_itself_and_a_copy_inherits_its_bounds(store):
    table = store.create_table("t", 1, max_rows=20, expire_after=4)
    for step in range(1, 4):
        table.apply(np.arange(10) + 100 * step, np.ones((10, 1)))
    assert table.export()[0].tolist() == [*range(200, 208), *range(300, 310)]

    copy = store.create_table("copy", source=table)
    assert (copy.max_rows, copy.expire_after, len(copy)) == (20, 4, 18)
    served = store.create_table("served", source=table, dtype="int8", max_rows=10)
    assert (served.expire_after, served.export()[0].tolist()) == (0, [*range(300, 309)])
    assert store.create_table("free", source=table, max_rows=0).max_rows == 0

    for left in 18, 18, 18, 10, 0:
        table.apply([], [])
        assert len(table) == left
