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


class MakesItsLayer(keras.Model):
    def build(self, shape):
        self.items = keras.layers.Embedding(10**15, DIM, name="a")

    def call(self, ids):
        return keras.ops.sum(self.items(ids), (1, 2))


@pytest.mark.parametrize("functional", [True, False])
def test_a_model_that_is_built_without_its_variables_never_gets_a_matrix(store, functional):
    with keras.StatelessScope(initialize_variables=False):
        if functional:
            model = model_on(keras.layers.Embedding(10**15, DIM, name="a"))
        else:
            (model := MakesItsLayer()).build((None, 3))
    losses = train(convert(model, store, SGD), ids=IDS << 40, epochs=2)
    assert losses[1] < losses[0] and set(store["a"].export()[0]) == set(IDS.ravel() << 40)


@pytest.mark.parametrize(
    "name",
    [
        "glorot_uniform",
        "he_normal",
        keras.initializers.VarianceScaling(3, "fan_out", "normal"),
        "ones",
    ],
    ids=["glorot", "he", "fan_out", "ones"],
)
def test_an_empty_tables_rows_are_distributed_as_the_layers_would_be(store, name):
    convert(keras.Sequential([keras.layers.Embedding(5000, 8, name, name="a")]), store, SGD)
    ours, stock = store["a"].lookup(np.arange(5000)), keras.initializers.get(name)((5000, 8))
    assert len(store["a"]) == 0
    quantiles = [0.01, 0.1, 0.3, 0.9, 0.99]
    assert np.quantile(ours, quantiles) == pytest.approx(np.quantile(stock, quantiles), rel=0.06)


def test_exclude_and_exist_ok(tmp_path):
    with embtier.open(tmp_path) as store:
        pretrained = keras.layers.Embedding(ROWS, DIM, keras.initializers.Constant(START), name="a")
        convert(keras.Sequential([pretrained]), store, SGD)
        assert np.array_equal(store["a"].export()[1], START)
        store["a"].upsert([0], np.ones((1, DIM)))
    with embtier.open(tmp_path) as store:
        model = model_on(plain(name="b"), plain(name="a"))
        with pytest.raises(embtier.ExistsError):
            convert(model, store, SGD)
        assert list(store) == ["a"]
        convert(model, store, SGD, exclude=["b"], exist_ok=True)
        assert list(store) == ["a"] and np.all(model.get_layer("a")(np.array(0)) == 1)


def constant(value):
    return keras.Sequential(
        [keras.layers.Embedding(2, 1, weights=[np.full((2, 1), value)], name="a")]
    )


def test_two_models_share_a_store_but_no_table(store):
    first, ids = convert(constant(1), store, SGD), np.array([0])
    with pytest.raises(embtier.ExistsError, match="prefix="):
        convert(constant(2), store, SGD, exist_ok=True)
    second = convert(constant(2), store, SGD, prefix="second.", exist_ok=True)
    assert list(store) == ["a", "second.a"] and (first(ids), second(ids)) == (1, 2)


@needs_saving
def test_a_converted_model_takes_the_weights_of_another(store):
    first, ids = convert(constant(1), store, SGD), np.array([0])
    store["a"].apply(ids, [[-10.0]])
    target = convert(constant(5), store, SGD, prefix="target.")
    resumed = convert(constant(5), store, SGD, exist_ok=True)
    with pytest.raises(embtier.ExistsError, match="prefix="):
        resumed(ids)
    for model in target, resumed:
        model.set_weights(first.get_weights())
        assert model(ids) == 2


def test_min_rows_and_an_optimizer_for_each_layer(store):
    def make():
        small = keras.layers.Embedding(ROWS - 1, 1, name="small")
        return Subclassed([plain(name="a"), plain(name="b"), small])

    chosen = {"a": SGD, "b": embtier.Adam()}
    with pytest.raises(ValueError, match="lacks the layers \\['small'\\]"):
        convert(make(), store, chosen)
    with pytest.raises(ValueError, match="largest layer has 30 rows"):
        convert(make(), store, chosen, min_rows=ROWS + 1)
    for prefix, optimizer in ("", chosen), ("2", chosen.get):
        model = convert(make(), store, optimizer, prefix=prefix, min_rows=ROWS)
        assert {name: store[prefix + name].optimizer for name in "ab"} == chosen
        assert type(model.features["first"][0][2]) is keras.layers.Embedding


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
