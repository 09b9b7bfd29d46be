"""convert swaps a model's embedding layers in place."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_twins import (
    DIM,
    IDS,
    ROWS,
    START,
    assert_same_rows,
    head,
    model_on,
    needs_saving,
    plain,
    train,
)

import embtier
from embtier.keras import convert

SGD = embtier.SGD(lr=0.1)


class Subclassed(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.features, self.head = {"first": [layer]}, head()

    def call(self, ids):
        return self.head(keras.ops.sum(self.features["first"][0](ids), 1))


def sequential(layer):
    return keras.Sequential([layer, keras.layers.GlobalAveragePooling1D(), head()])


def nested(layer):
    return model_on(keras.Sequential([layer]), layer)


@pytest.mark.parametrize("make", [sequential, nested, Subclassed])
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_converted_model_trains_as_the_original(store, make):
    twin = plain(mask_zero=True)
    model = make(plain(mask_zero=True, name="items"))
    before = model.predict(IDS, verbose=0)
    assert convert(model, store, SGD) is model
    np.testing.assert_allclose(model(IDS), before, atol=1e-6)
    assert train(model) == pytest.approx(train(make(twin)), rel=1e-5)
    assert_same_rows(store["items"], twin)
    np.testing.assert_allclose(model.predict(IDS, verbose=0), model(IDS), atol=1e-6)


@needs_saving
def test_a_converted_model_saves_and_takes_any_id(store, tmp_path):
    model = convert(model_on(plain(name="a"), plain(name="b", trainable=False)), store, SGD)
    train(model, ids=IDS << 40)
    assert len(store["a"]) > ROWS == len(store["b"])
    model.save(tmp_path / "m.keras")
    assert np.array_equal(keras.saving.load_model(tmp_path / "m.keras")(IDS), model(IDS))


def test_an_optimizer_from_before_is_refused(store):
    model = model_on(plain(name="a"))
    model.compile("sgd", "mse")
    train(model)
    # In a graph, older releases of Keras fail to word their own message.
    with pytest.raises((ValueError, NotImplementedError), match="new optimizer|eager execution"):
        train(convert(model, store, SGD))
    assert store["a"].step == 0


def test_a_graph_from_before_cannot_train_the_old_matrix(store):
    inner = keras.Sequential([plain(name="a")])
    outer = model_on(inner)
    outer.compile("sgd", "mse")
    train(outer)
    convert(inner, store, SGD)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 0\)"):
        train(outer)
    train(outer, "sgd")
    assert store["a"].step == 3


def test_a_layer_that_is_not_built_never_gets_a_matrix(store):
    model = sequential(keras.layers.Embedding(10**15, DIM, name="a"))
    train(convert(model, store, SGD), ids=IDS << 40)
    assert store["a"].initializer == embtier.Uniform(-0.05, 0.05)
    assert set(store["a"].export()[0]) == set(IDS.ravel() << 40)


def test_exclude_and_exist_ok(store):
    pretrained = keras.layers.Embedding(ROWS, DIM, keras.initializers.Constant(START), name="a")
    convert(keras.Sequential([pretrained]), store, SGD)
    assert np.array_equal(store["a"].export()[1], START)
    store["a"].upsert([0], np.ones((1, DIM)))
    model = model_on(plain(name="b"), plain(name="a"))
    with pytest.raises(embtier.ExistsError):
        convert(model, store, SGD)
    assert list(store) == ["a"]
    convert(model, store, SGD, exclude=["b"], exist_ok=True, initializer=embtier.Normal())
    assert list(store) == ["a"] and np.all(model.get_layer("a")(np.array(0)) == 1)


def tied():
    model = Subclassed(layer := plain())
    model.output_weights = layer.embeddings
    return model


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: model_on(plain(), plain(embeddings_regularizer="l2")), "regularizer"),
        (lambda: model_on(plain(embeddings_constraint="non_neg")), "constraint"),
        (lambda: model_on(keras.layers.Embedding(ROWS, DIM, lora_rank=2)), "LoRA"),
        (lambda: model_on(type("Own", (keras.layers.Embedding,), {})(ROWS, DIM)), "subclass"),
        (lambda: model_on(keras.Sequential([plain(name="a")]), plain(name="a")), "rename"),
        (tied, "tied"),
        (lambda: keras.Sequential([head()]), "no keras.layers.Embedding"),
    ],
)
def test_what_cannot_be_converted_stays(store, make, words):
    model = make()
    kinds = [type(each) for each in model._flatten_layers()]
    with pytest.raises(ValueError, match=words):
        convert(model, store, SGD)
    assert not store.tables and kinds == [type(each) for each in model._flatten_layers()]
