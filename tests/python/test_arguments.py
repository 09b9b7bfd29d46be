"""Whatever is passed gives the right rows or a clear exception."""

import array
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import embtier

ROWS = np.arange(40, dtype=np.float32).reshape(10, 4)


@pytest.fixture
def table(store):
    table = store.create_table("t", 4, embtier.SGD(1))
    table.upsert(range(10), ROWS)
    return table


def frozen(values):
    return np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape)


def unaligned(values):
    return np.frombuffer(bytearray(b"." + values.tobytes()), values.dtype, -1, 1).reshape(
        values.shape
    )


@pytest.mark.parametrize(
    "keys",
    [
        *(
            np.array([3, 1, 9], kind)
            for kind in ["i1", "u1", "i2", "i4", "u4", "u8", ">i8", ">i4", "O"]
        ),
        np.arange(10)[::-3],
        np.arange(6, dtype=np.int32).reshape(2, 3).T,
        np.broadcast_to(np.int64(2), (3, 2)),
        frozen(np.arange(4)),
        unaligned(np.arange(4)),
        np.ma.array([1, 2]),
        [np.uint64(1), np.int64(2)],
        ((1, 2), (3, 4)),
        array.array("q", [5, 6]),
        range(3),
        7,
        np.int32(7),
    ],
    ids=repr,
)
def test_any_integers_are_keys(table, keys):
    expected = ROWS[np.asarray(keys).astype(int)]
    assert_array_equal(table.lookup(keys), expected, strict=True)


@pytest.mark.parametrize(
    "keys, error, words",
    [
        (np.array([1.0]), TypeError, "integers, not float64"),
        ([1, 2.5], TypeError, "integers"),
        ([True, False], TypeError, "not bool"),
        (np.array([1j]), TypeError, "integers"),
        (np.array([1], "m8[s]"), TypeError, "integers"),
        ([1, "7"], TypeError, "make every id one"),
        (None, TypeError, "integers"),
        ({1, 2}, TypeError, "integers"),
        ([1, None], TypeError, "integers"),
        ([-1, 2**64], ValueError, "does not fit int64"),
        ([2**64], ValueError, "does not fit int64"),
        (-(2**63) - 1, ValueError, "does not fit int64"),
        (np.ma.array([1, 2], mask=[0, 1]), ValueError, "masked"),
    ],
    ids=repr,
)
def test_other_keys_are_refused_by_every_call(table, keys, error, words):
    for call in (
        table.lookup,
        table.contains,
        table.remove,
        table.prefetch,
        lambda keys: table.upsert(keys, ROWS[:1]),
        lambda keys: table.apply(keys, ROWS[:1]),
        lambda keys: table.lookup_pooled(keys, [0, 1]),
        lambda keys: table.store.lookup_many({"t": keys}),
    ):
        with pytest.raises(error, match=words):
            call(keys)
    assert_array_equal(table.export()[1], ROWS)


def random_view(random, shape):
    """A view of that shape into a larger array: sliced, stepped, reversed or transposed."""
    axes = random.permutation(len(shape)) if random.random() < 0.2 else range(len(shape))
    steps = random.choice([1, 1, 1, 1, 2, -1], len(shape))
    sizes = [shape[a] * abs(steps[a]) + random.choice([0, 0, 1, 3]) for a in axes]
    base = random.integers(-9, 9, sizes).astype(np.float32)
    view = base.transpose(np.argsort(axes))[tuple(slice(None, None, step) for step in steps)]
    return base, view[tuple(map(slice, shape))]


def test_views_give_the_right_rows_and_nothing_around_them_is_touched(store):
    random, strided = np.random.default_rng(6), 0
    for dim in 1, 4:
        table = store.create_table(str(dim), dim, embtier.SGD(1))
        for _ in range(300):
            shape = tuple(random.integers(1, 4, random.integers(3)))
            keys = np.arange(np.prod(shape, dtype=int)).reshape(shape)
            rows, grads = (random_view(random, (*shape, dim))[1] for _ in range(2))
            table.upsert(keys, rows)
            table.apply(keys, grads)
            base, out = random_view(random, (*shape, dim))
            before, old = base.copy(), out.copy()
            try:
                assert table.lookup(keys, out=out) is out
            except ValueError as error:
                assert "strides" in str(error) and not out.flags.c_contiguous
                assert_array_equal(table.lookup(keys), rows - grads)
            else:
                strided += not out.flags.c_contiguous
                assert_array_equal(out, rows - grads)
                out[...] = old
            assert_array_equal(base, before)
    assert strided > 50


@pytest.mark.parametrize(
    "grads",
    [
        frozen(ROWS[:2]),
        unaligned(ROWS[:2]),
        ROWS[:2].astype(">f4"),
        ROWS[:2].astype(np.float16),
        ROWS[:2].astype(int),
        np.broadcast_to(ROWS[1], (2, 4)),
        as_strided(ROWS, (2, 4), (8, 4)),
        ROWS[:2].tolist(),
    ],
)
def test_any_real_numbers_are_gradients(table, grads):
    table.apply([5, 6], grads)
    assert_array_equal(table.lookup([5, 6]), ROWS[5:7] - grads)


def test_arrays_of_the_right_kind_are_not_copied(table):
    count = 200_000
    wide, weights = np.zeros((count, 6), np.float32), np.ones(count, np.float32)
    offsets = np.arange(count + 1)
    for keys in np.zeros(count, np.int64), frozen(np.zeros(count, np.int32)):
        tracemalloc.start()
        table.lookup(keys, out=wide[:, 1:5])
        table.lookup_pooled(keys, offsets, weights=weights, out=wide[:, 1:5])
        table.store.apply_many([embtier.Feature(table, keys, grads=wide[:, 1:5])])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < count // 4


F32 = np.float32
REFUSED = [
    (lambda t: t.apply([1, 2], ROWS[:3]), ValueError, r"shape \(3, 4\), but .* \(2, 4\)"),
    (lambda t: t.apply([1, 2], ROWS[:2].T), ValueError, "shape"),
    (lambda t: t.apply([1, 2], ROWS[0]), ValueError, "shape"),
    (lambda t: t.apply([1], None), ValueError, "grads"),
    (lambda t: t.apply([1], ROWS[:1] * 1j), TypeError, "real numbers"),
    (lambda t: t.apply([1], [["1"] * 4]), TypeError, "real numbers"),
    (lambda t: t.apply([1], [[np.nan] * 4]), embtier.InvalidError, "finite"),
    (lambda t: t.apply([1], ROWS[:1], lr=np.nan), ValueError, "lr is NaN"),
    (lambda t: t.apply([1], ROWS[:1], lr=-1), ValueError, "lr"),
    (lambda t: t.apply([1], ROWS[:1], lr="0.1"), TypeError, "lr must be a number"),
    (lambda t: t.upsert([1], [[1e39] * 4]), ValueError, "too large for float32"),
    (lambda t: t.upsert([1], [[1, 2, 3]]), ValueError, "shape"),
    (lambda t: t.upsert([1], ROWS[:1], state=True), TypeError, "records"),
    (lambda t: t.upsert(*t.export(state=True)), TypeError, "state=True"),
    (lambda t: t.upsert([1], t.export(state=True)[1], state=True), ValueError, "shape"),
    (lambda t: t.lookup([1], out=np.empty((1, 4))), TypeError, "float64, but must be float32"),
    (lambda t: t.lookup([1], out=np.empty((2, 4), F32)), ValueError, "shape"),
    (lambda t: t.lookup([1], out=[[0] * 4]), TypeError, "out must be"),
    (lambda t: t.lookup([1], out=frozen(ROWS[:1])), ValueError, "read-only"),
    (lambda t: t.lookup([1], out=unaligned(ROWS[:1])), ValueError, "aligned"),
    (
        lambda t: t.lookup([1, 2], out=as_strided(ROWS.copy(), (2, 4), (0, 4))),
        ValueError,
        "strides",
    ),
    (lambda t: t.lookup([1, 2], found=np.empty(1, bool)), ValueError, "shape"),
    (lambda t: t.lookup([1, 2], found=np.empty(4, bool)[::2]), ValueError, "contiguous"),
    (lambda t: t.lookup([1], missing="zero"), ValueError, "'initial', 'zeros'"),
    (lambda t: t.lookup([1], padding_key=2**64 + 1), ValueError, "padding_key"),
    (lambda t: t.lookup([1], padding_key=1.0), TypeError, "padding_key"),
    (lambda t: t.lookup_pooled([1, 2], []), ValueError, "offsets"),
    (lambda t: t.lookup_pooled([1, 2], [[0, 2]]), ValueError, "offsets"),
    (lambda t: t.lookup_pooled([1, 2], [0.0, 2.0]), TypeError, "offsets"),
    (lambda t: t.lookup_pooled([1, 2], [0, 1]), ValueError, "offsets"),
    (lambda t: t.lookup_pooled([1, 2], [0, 9, 2]), ValueError, "offsets"),
    (lambda t: t.lookup_pooled([[1, 2]], [0, 2]), ValueError, "one-dimensional"),
    (lambda t: t.lookup_pooled([1, 2], [0, 2], "max"), ValueError, "combiner"),
    (lambda t: t.lookup_pooled([1, 2], [0, 2], weights=[1]), ValueError, "weights has shape"),
    (lambda t: t.apply_pooled([1, 2], [0, 2], ROWS[:2]), ValueError, "shape"),
    (lambda t: t.restrict(-1), ValueError, "rows is -1"),
    (lambda t: t.restrict(2**64), ValueError, "at most"),
    (lambda t: t.restrict(1, by="age"), ValueError, "'frequency'"),
    (lambda t: t.expire(-1), ValueError, "older_than"),
    (lambda t: t.remove_small(np.nan), ValueError, "min_norm"),
    (lambda t: t.scan(0), ValueError, "batch_size"),
    (lambda t: setattr(t, "step", 2**56), ValueError, "step"),
    (lambda t: t.store.apply_many({"t": ROWS}), TypeError, "pair"),
    (lambda t: t.store.apply_many({"t": ([1], ROWS)}), ValueError, "table 't'.*shape"),
    (lambda t: t.store.apply_many({"t": ([1], ROWS[:1]), "u": ([], [])}), KeyError, "'u'"),
    (lambda t: t.store.apply_many([embtier.Feature(t, [1])]), TypeError, "no grads"),
    (lambda t: t.store.lookup_many([embtier.Feature(t, [1], weights=[2])]), ValueError, "offsets"),
    (lambda t: t.store.lookup_many([embtier.Feature("t", [1])]), TypeError, "with a Table"),
    (lambda t: t.store.lookup_many([(t, [1])]), TypeError, "Feature"),
    (lambda t: t.store.commit("text"), TypeError, "bytes"),
    (lambda t: t.store.commit(5), TypeError, "bytes"),
    (lambda t: t.store["t\0x"], ValueError, "NUL"),
    (lambda t: t.store.drop_table("t\0"), ValueError, "NUL"),
    (lambda t: t.store[0], TypeError, "str"),
    (lambda t: t.store.snapshot("a\0b"), ValueError, "NUL"),
    (lambda t: t.store.snapshot(None), TypeError, "path"),
    (lambda t: t.store.create_table("u"), TypeError, "dim"),
    (lambda t: t.store.create_table("u", 2**32 + 4), ValueError, "dim"),
    (lambda t: t.store.create_table("u", 4.0), TypeError, "dim"),
    (lambda t: t.store.create_table("u", 4, seed=-1), ValueError, "seed"),
    (lambda t: t.store.create_table("u", 4, dtype="fp16"), ValueError, "'float16'"),
    (lambda t: t.store.create_table("u", 4, embtier.Adam), TypeError, "optimizer"),
    (lambda t: t.store.create_table("u", 4, embtier.Normal()), TypeError, "optimizer"),
    (lambda t: t.store.create_table("u", 4, embtier.SGD(-1)), ValueError, "lr"),
    (lambda t: t.store.create_table("u", 512, max_batch=1280), embtier.FullError, "MiB"),
    (lambda t: embtier.Adam(0.1, (0.9, 0.99), 1e-8, 0.01), TypeError, "amsgrad"),
    (lambda t: embtier.Adam(0.1, 0.9), TypeError, "betas"),
]


@pytest.mark.parametrize("call, error, words", REFUSED, ids=[case[2] for case in REFUSED])
def test_a_bad_argument_is_named_and_changes_nothing(table, call, error, words):
    with pytest.raises(error, match=words):
        call(table)
    assert_array_equal(table.export()[1], ROWS)
    assert (table.step, list(table.store)) == (0, ["t"])


def test_an_output_may_not_overlap_an_input(table):
    memory = np.zeros(4, np.int64)
    out = memory.view(np.float32).reshape(2, 4)
    with pytest.raises(ValueError, match="overlaps"):
        table.lookup(memory[:2], out=out)
    with pytest.raises(ValueError, match="overlaps"):
        table.lookup_pooled([], memory[:3], out=out)


def test_plain_integers_are_never_rounded_or_wrapped(store):
    table = store.create_table("t", 1, dtype="int32")
    with pytest.raises(ValueError, match="does not fit int32"):
        table.upsert([1], [[2**31]])
    with pytest.raises(TypeError, match="integers"):
        table.upsert([1], [[1.5]])
