"""What the layers give for each kind of id."""

import importlib
import inspect
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_twins import DIM, IDS, ROWS, START, assert_same_rows, filled, head, ones, plain, train

import embtier
from embtier.keras import Embedding, EmbeddingBag

SPECIAL = [0, -1, -2, -(2**63), 2**63 - 1, 2**31, 2**32, 2**53, 2**53 + 1]
BAGS = tf.ragged.constant([[], [3, 1, 3], [2], [], [0, 4]], tf.int64)
WEIGHTS = BAGS.with_values(tf.constant([0.5, 2, 1, 3, -1, 2]))


class Subclassed(keras.Model):
    def __init__(self, layers):
        super().__init__()
        self.stack = layers

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


def with_input(layers, dtype="int64"):
    return keras.Sequential([keras.Input((3,), dtype=dtype), *layers])


@pytest.mark.parametrize(
    "make, kind",
    [(keras.Sequential, Embedding), (with_input, EmbeddingBag), (Subclassed, Embedding)],
)
def test_every_int64_is_a_key_of_its_own(store, make, kind):
    table = store.create_table("t", 2)
    model = make([kind(table), keras.layers.Flatten(), head()])
    model.compile("sgd", "mse")
    model.fit(np.resize(SPECIAL, (3, 3)), np.zeros(3), verbose=0)
    assert table.export()[0].tolist() == sorted(SPECIAL)


def test_float_ids_work_until_they_may_have_been_rounded(store):
    model = with_input([Embedding(filled(store))], "float32")
    assert np.array_equal(model.predict(IDS, verbose=0), START[IDS])
    for bad in 2**24 + 1, 0.5, np.nan:
        with pytest.raises(tf.errors.InvalidArgumentError, match="dtype=..?int64"):
            model.predict(np.full((1, 3), bad), verbose=0)


def nested(layer, dtype):
    inner, ids = keras.Sequential([layer]), keras.Input((3,), dtype=dtype)
    inner(IDS)  # Once it is built, it has an Input of its own.
    return keras.Model(ids, inner(ids))


def sliced(layer, dtype):
    ids = keras.Input((3,), dtype=dtype)
    return keras.Model(ids, layer(ids[:, :]))


@pytest.mark.parametrize(
    "make",
    [
        lambda layer: keras.Sequential([layer]),
        lambda layer: nested(layer, "float32"),
        lambda layer: sliced(layer, "int64"),
        lambda layer: sliced(layer, "int32"),
        lambda layer: sliced(layer, "float64"),
        lambda layer: Subclassed([keras.Sequential([layer])]),
    ],
    ids=["no Input", "nested", "int64", "int32", "float64", "subclassed"],
)
def test_an_id_reads_its_own_row_or_raises_whatever_keras_casts_it_to(store, make):
    table = store.create_table("t", 2)
    model = make(Embedding(table))
    for ids in IDS, IDS.astype(np.float32):
        assert np.array_equal(model(ids), table.lookup(IDS))
    for value in 20_000_001, 2**40 + 1, 20_000_001.0, 1.5, np.nan:
        ids = np.full((1, 3), value)
        for run in model, lambda ids: model.predict(ids, verbose=0):
            try:
                rows = run(ids)
            except tf.errors.InvalidArgumentError as error:
                assert "pass them as integers" in error.message
            else:
                assert value % 1 == 0 and np.array_equal(rows, table.lookup(ids.astype(np.int64)))


def test_an_input_that_reaches_no_table_is_cast_as_ever(store):
    ids, other = keras.Input((), dtype="int64"), keras.Input((), dtype="int32")
    model = keras.Model([ids, other], Embedding(filled(store))(ids) + plain()(other))
    assert np.array_equal(model([np.array([2.0]), np.array([1.5])]), [START[2] + START[1]])


def test_other_integer_types(store):
    layer = Embedding(store.create_table("t", 2))
    for ids in np.array([2**64 - 1], np.uint64), np.array([-1], np.int8), np.int32(-1):
        assert np.array_equal(layer(ids).numpy().ravel(), layer.table.lookup(-1))


def test_strings_have_the_keys_of_hash_strings(store):
    layer = Embedding(store.create_table("t", 2), padding_idx="")
    texts = np.resize(np.array(["", "007", "7", "Zoë", "a\0"], object), IDS.shape)
    model = with_input([layer, keras.layers.GlobalAveragePooling1D(), head()], "string")
    train(model, ids=tf.constant(texts))
    keys = embtier.hash_strings(["007", "7", "Zoë", "a\0"])
    assert layer.table.export()[0].tolist() == sorted(keys)
    rows = layer(tf.constant(["", "7"]))
    assert np.array_equal(rows, [[0, 0], layer.table.lookup(keys[1])])
    assert rows._keras_mask.numpy().tolist() == [False, True]


def test_an_unseen_id_trains_from_the_row_that_it_read_as(store):
    layer = Embedding(store.create_table("t", 3, embtier.SGD(lr=1)))
    with tf.GradientTape() as tape:
        rows = tf.concat([layer(tf.constant([3, 3])), layer(tf.constant([3, 3]))], 0)
    assert np.ptp(rows, axis=0).max() == 0 and np.any(rows)
    keras.optimizers.SGD().apply(tape.gradient(rows, [layer.anchor]), [layer.anchor])
    assert np.array_equal(layer.table.lookup(3), rows[0] - 4)


def test_mask_zero_is_as_in_keras(store):
    layer, twin = Embedding(filled(store), mask_zero=True), plain(mask_zero=True)
    for each in layer, twin:
        model = with_input([each, keras.layers.GlobalAveragePooling1D(), head()])
        train(model, ids=IDS * [1, 1, 0] + [1, 0, 0] * (IDS == 0))
    assert_same_rows(layer.table, twin)


@pytest.mark.parametrize("padding, other, kind", [(2**60 + 1, 2**60, "int64"), ("", "a", "string")])
def test_padding_is_masked_in_a_functional_model_and_its_config(store, padding, other, kind):
    layer = Embedding(ones(store), padding_idx=padding)
    ids = keras.Input((2,), dtype=kind)
    model = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(layer(ids)))
    for each in model, keras.models.model_from_json(model.to_json()):
        assert each(tf.constant([[padding, other]])).numpy().tolist() == [[1]]


def test_ragged_ids_give_ragged_rows(store):
    layer = Embedding(filled(store), mask_zero=True)
    assert tf.function(layer)(BAGS).to_list() == tf.gather(START, BAGS).to_list()


def test_max_norm(store):
    rows = Embedding(filled(store), max_norm=0.1)(IDS)
    assert np.linalg.norm(rows, axis=-1) == pytest.approx(0.1)


def test_mean_of_bags(store):
    table = ones(store)
    table.upsert([0, 1, 2, 3], [[1], [2], [3], [4]])
    rows = EmbeddingBag(table)(tf.ragged.constant([[], [0, 1], [3], []]))
    assert rows.numpy().ravel().tolist() == [0, 1.5, 4, 0]


def shuffled(ragged):
    sparse = ragged.to_sparse()
    return tf.SparseTensor(sparse.indices[::-1], sparse.values[::-1], sparse.dense_shape)


FORMS = {
    "dense": lambda bags: bags.to_tensor(-1),
    "ragged": lambda bags: bags,
    "sparse": shuffled,
    "dense 3-D": lambda bags: bags.to_tensor(-1)[None],
    "ragged 3-D": lambda bags: tf.RaggedTensor.from_row_lengths(bags, [2, 3]),
    "sparse 3-D": lambda bags: tf.sparse.reshape(shuffled(bags), [5, 1, 3]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("weighted", [False, True])
def test_bags_match_embedding_lookup_sparse(store, form, mode, weighted):
    layer = EmbeddingBag(filled(store), mode, padding_idx=-1 if "dense" in form else None)
    matrix, weights = tf.Variable(START), tf.Variable(WEIGHTS.values)
    factors = np.arange(5 * DIM, dtype=np.float32).reshape(5, DIM) / 10
    with tf.GradientTape(persistent=True) as tape:
        given = BAGS.with_values(weights * 1)
        rows = layer(FORMS[form](BAGS), FORMS[form](given) if weighted else None)
        rows = tf.reshape(getattr(rows, "flat_values", rows), (5, DIM))
        sparse_weights = given.to_sparse() if weighted else None
        expected = tf.nn.embedding_lookup_sparse(matrix, BAGS.to_sparse(), sparse_weights, mode)
        losses = rows * factors, expected * factors
    np.testing.assert_allclose(rows, expected, atol=1e-6)
    if weighted:
        ours, theirs = (tf.convert_to_tensor(tape.gradient(each, weights)) for each in losses)
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    keras.optimizers.SGD().apply(tape.gradient(losses[0], [layer.anchor]), [layer.anchor])
    trained = START - 0.1 * tf.convert_to_tensor(tape.gradient(losses[1], matrix))
    np.testing.assert_allclose(layer.table.export()[1], trained, atol=1e-6)


@pytest.mark.parametrize("form", ["ragged", "sparse"])
def test_fit_takes_ragged_and_sparse_bags(store, form):
    if form not in inspect.signature(keras.Input).parameters:
        pytest.skip(f"this Keras has no {form} Input")
    layer, twin = EmbeddingBag(filled(store)), plain()
    train(with_input([twin, keras.layers.GlobalAveragePooling1D(), head()]))
    ids, weights = (
        keras.Input((None,), dtype=kind, **{form: True}) for kind in ("int64", "float32")
    )
    bags = tf.RaggedTensor.from_row_lengths(IDS.ravel(), [3] * len(IDS))
    inputs = [bags, bags.with_values(tf.ones(IDS.size))]
    inputs = inputs if form == "ragged" else [each.to_sparse() for each in inputs]
    pooled = (layer(ids) + layer(ids, weights)) / 2
    train(keras.Model([ids, weights], head()(pooled)), ids=tuple(inputs))
    assert_same_rows(layer.table, twin)


@pytest.mark.parametrize(
    "kind, ids, shape",
    [
        (Embedding, tf.zeros((0, 3), tf.int64), (0, 3, DIM)),
        (Embedding, tf.zeros((0,), tf.string), (0, DIM)),
        (EmbeddingBag, tf.zeros((0, 3), tf.int64), (0, DIM)),
        (EmbeddingBag, tf.zeros((2, 0), tf.int64), (2, DIM)),
        (EmbeddingBag, tf.ragged.constant([[], []], tf.int64), (2, DIM)),
        (EmbeddingBag, tf.sparse.from_dense(tf.zeros((2, 3), tf.int64)), (2, DIM)),
    ],
)
def test_nothing_to_do(store, kind, ids, shape):
    layer, optimizer = kind(store.create_table("t", DIM)), keras.optimizers.SGD()

    @tf.function
    def step(ids):
        with tf.GradientTape() as tape:
            rows = layer(ids)
        optimizer.apply(tape.gradient(rows, [layer.anchor]), [layer.anchor])
        return rows

    assert np.array_equal(step(ids), np.zeros(shape))
    assert (layer.table.step, len(layer.table)) == (1, 0)


def test_clipping_reaches_a_bag(store):
    layer = EmbeddingBag(ones(store, embtier.SGD(lr=1)))
    with tf.GradientTape() as tape:
        rows = layer(tf.ragged.constant([[1], [2, 3, 4, 5]]))
    keras.optimizers.SGD(clipvalue=0.5).apply(tape.gradient(rows, [layer.anchor]), [layer.anchor])
    assert layer.table.export()[1].ravel().tolist() == [0.5, 0.75, 0.75, 0.75, 0.75]


def test_prefetch_in_a_dataset_reads_the_rows(tmp_path):
    with embtier.open(tmp_path) as store:
        filled(store)
    with embtier.open(tmp_path) as store:
        layer = Embedding(store["t"])
        ids = tf.data.Dataset.range(ROWS).batch(ROWS).map(lambda x: (layer.prefetch(x), x)[1])
        assert len(list(ids)) == 1
        for _ in range(1000):
            if store.stats()["tiers"]["dram"]["rows"] < ROWS:
                time.sleep(0.01)
        assert store.stats()["tiers"]["dram"]["rows"] == ROWS


@pytest.mark.parametrize("release", ["2.15.0", "3.7.0"])
def test_an_older_keras_is_refused(monkeypatch, release):
    monkeypatch.setattr(keras, "__version__", release)
    with pytest.raises(ImportError, match=f"3.8 or later.* this is Keras {release}"):
        importlib.reload(embtier.keras)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda t: Embedding(1000, 8), "takes a table"),
        (lambda t: Embedding(t.store.create_table("n", 1, dtype="int64")), "plain int64"),
        (lambda t: Embedding(t, learning_rate=-1), "at least 0"),
        (lambda t: Embedding(t, learning_rate="fast"), "LearningRateSchedule"),
        (lambda t: Embedding(t, max_norm=-1), "max_norm"),
        (lambda t: Embedding(t, mask_zero=True)(tf.constant(["a"])), "padding_idx"),
        (lambda t: Embedding(t)(BAGS.to_sparse()), "EmbeddingBag"),
        (lambda t: Embedding(t)(tf.constant([True])), "integers or strings"),
        (lambda t: keras.Sequential([Embedding(t)])(tf.constant([["a"]])), 'dtype="string"'),
        (lambda t: Embedding(t).embeddings, r"table.lookup\(keys\)"),
        (lambda t: setattr(Embedding(t), "embeddings", START), "upsert"),
        (lambda t: Embedding(t, weights=[START]), "upsert"),
        (lambda t: Embedding(t).set_weights([START]), "upsert"),
        (lambda t: Embedding(t).anchor.assign(np.zeros((0, DIM))), "upsert"),
        (lambda t: Embedding(t).anchor.assign_add(1.0), "upsert"),
        (lambda t: Embedding(t, embeddings_regularizer="l2"), "weight_decay"),
        (lambda t: setattr(Embedding(t).anchor, "regularizer", abs), "weight_decay"),
        (lambda t: setattr(Embedding(t), "embeddings_constraint", abs), "max_norm"),
        (lambda t: setattr(Embedding(t).anchor, "constraint", abs), "max_norm"),
        (lambda t: EmbeddingBag(t, "max"), "sqrtn"),
        (lambda t: EmbeddingBag(t)(IDS[0]), "axis to pool"),
        (lambda t: EmbeddingBag(t)(IDS, np.ones(IDS.T.shape)), "laid out"),
        (lambda t: EmbeddingBag(t)(BAGS, WEIGHTS[::-1]), "laid out"),
        (lambda t: EmbeddingBag(t)(BAGS, WEIGHTS.to_sparse()), "laid out"),
    ],
)
def test_bad_input_gets_a_clear_error(store, call, words):
    kinds = AttributeError, TypeError, ValueError, tf.errors.InvalidArgumentError
    with pytest.raises(kinds, match=words):
        call(filled(store))


@pytest.mark.parametrize("dtype", [str, object, bytes])
def test_numpy_arrays_of_strings_are_ids(store, dtype):
    table, ids = store.create_table("tags", 1), np.array([["a"], ["b"], ["c"]], dtype)
    model = keras.Sequential([keras.Input((1,), dtype="string"), EmbeddingBag(table)])
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(ids, np.ones(3), validation_split=0.3, verbose=0)
    keys = embtier.hash_strings(["a", "b", "c"])
    assert set(table.export()[0]) == set(keys[:2])
    assert np.array_equal(model.predict(x=ids, verbose=0), table.lookup(keys))
