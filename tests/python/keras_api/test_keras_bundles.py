"""embtier.keras.export and embtier.load_bundle. The oracle is the model, on other inputs."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from keras_twins import IDS, filled, state, train

import embtier
from embtier.keras import Embedding, EmbeddingBag, export

WORDS = np.array(["", "7", "007", "é", "a b", "new"], object)


def everything(store):
    def new_table(name, **options):
        return store.create_table(
            name, 4, embtier.Adagrad(lr=0.5), embtier.Normal(std=1), **options
        )

    items, tags, words = (
        new_table("items"),
        new_table("tags", key_type="text"),
        new_table("words", key_type="text"),
    )
    inputs = {
        "Item Id": keras.Input((1,), dtype="int64", name="Item Id"),
        "history": keras.Input((None,), dtype="int64", name="history"),
        "words": keras.Input((None,), dtype="string", name="words"),
        "tags": keras.Input((None,), dtype="string", ragged=True, name="tags"),
        "weights": keras.Input((None,), ragged=True, name="weights"),
        "seen": keras.Input((None,), dtype="int64", sparse=True, name="seen"),
    }
    shared = Embedding(items, mask_zero=True)
    target, history = shared(inputs["Item Id"])[:, 0], shared(inputs["history"])
    pool = layers.GlobalAveragePooling1D
    rows = [
        target,
        pool()(history),
        pool()(Embedding(words, padding_idx="")(inputs["words"])),
        EmbeddingBag(tags, "sqrtn", padding_idx="", max_norm=1)(inputs["tags"], inputs["weights"]),
        EmbeddingBag(items, "mean", padding_idx=3)(inputs["seen"]),
        EmbeddingBag(items, "sum")(layers.Hashing(7)(inputs["words"])),
        EmbeddingBag(items)(layers.StringLookup(vocabulary=["7", "é"])(inputs["words"])),
        Embedding(items)(ops.argmax(target, 1)),
    ]
    score = layers.Dense(1)(layers.Dropout(0.5)(layers.Concatenate()(rows)))
    return keras.Model(inputs, {"score": score, "Rows": rows[3]})


def batch(count, length, seed):
    """Return a batch for the bundle, and the same for the model."""
    random = np.random.default_rng(seed)
    sizes = random.integers(0, 4, count) + (np.arange(count) == 0)
    plain = {
        "Item Id": random.integers(1, 9, (count, 1)) << 40,
        "history": random.integers(0, 9, (count, length)),
        "words": random.choice(WORDS, (count, length)),
        "tags": [list(random.choice(WORDS, size)) for size in sizes],
        "weights": [random.random(size).tolist() for size in sizes],
        "seen": [random.integers(0, 9, size).tolist() for size in sizes],
    }
    plain["history"][:, 0], plain["words"][:, 0] = 5, "007"
    tensors = {
        name: tf.ragged.constant(each) if isinstance(each, list) else tf.constant(each)
        for name, each in plain.items()
    }
    return plain, tensors | {"seen": tf.cast(tensors["seen"], tf.int64).to_sparse()}


def test_a_bundle_gives_the_models_outputs_at_any_size(store, tmp_path):
    model = everything(store)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(batch(6, 3, 0)[1])["score"])
    weights = model.trainable_variables
    keras.optimizers.SGD().apply(tape.gradient(loss, weights), weights)
    before = state(store["items"]), state(store["words"]), store.stats()["commit"]
    export(model, tmp_path / "bundle")
    assert before == (state(store["items"]), state(store["words"]), store.stats()["commit"])
    with embtier.load_bundle(tmp_path / "bundle") as bundle:
        for count, length in (1, 1), (17, 5):
            plain, tensors = batch(count, length, count)
            got, wanted = bundle(plain | {"Item Id": plain["Item Id"][:, 0]}), model(tensors)
            assert got.keys() == wanted.keys()
            for name in wanted:
                np.testing.assert_allclose(got[name], wanted[name], atol=1e-5)
        assert [len(stage["lookups"]) for stage in bundle.description["stages"]] == [7, 1]
        with pytest.raises(TypeError, match="words holds int64"):
            bundle(plain | {"words": plain["history"]})


class Subclassed(keras.Model):
    def __init__(self, table, on_ids=lambda layer, ids: layer(ids * 3 % 11)):
        super().__init__()
        self.bag, self.top, self.on_ids = EmbeddingBag(table), layers.Dense(1), on_ids

    def call(self, ids):
        return self.top(self.on_ids(self.bag, ids))


def test_a_subclassed_model_takes_any_bag_length_and_trains_on(store, tmp_path):
    model = Subclassed(filled(store))
    with pytest.raises(ValueError, match="pass example_inputs"):
        export(model, tmp_path / "bundle")
    train(model)
    export(model, tmp_path / "bundle")
    ids = np.arange(14).reshape(2, 7) << 33
    with embtier.load_bundle(tmp_path / "bundle") as bundle:
        np.testing.assert_allclose(exported := bundle(ids), model(ids), atol=1e-5)
        train(model)
        assert np.abs(model(ids) - exported).min() > 1e-4 and (bundle(ids) == exported).all()


@pytest.mark.parametrize(
    ("on_ids", "message"),
    [
        (lambda bag, x: bag(tf.reshape(tf.numpy_function(abs, [x], tf.int64), [-1, 3])), "Python"),
        (lambda bag, x: tf.cond(x[0, 0] > 0, lambda: bag(x), lambda: bag(-x)), "outside of that"),
        (lambda bag, x: bag(x + int(x.shape[0] == len(IDS))), "for the example 'output' holds"),
    ],
)
def test_a_model_that_a_graph_cannot_hold_is_refused(store, tmp_path, on_ids, message):
    with pytest.raises(embtier.Error, match=message):
        export(Subclassed(filled(store), on_ids), tmp_path / "bundle", IDS)
    assert os.listdir(tmp_path) == ["store"]
