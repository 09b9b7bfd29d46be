"""Layers on a text table, against keras.layers.Embedding with a vocabulary."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_twins import DIM, IDS, ROWS, head, model_on, needs_saving, state, train

import embtier
from embtier.keras import Embedding, EmbeddingBag

WORDS = np.array(["7", "007", "猫", "urn:li:1", *(f"sku {i}" for i in range(ROWS - 4))])


def text_table(store, name="t"):
    return store.create_table(name, DIM, embtier.SGD(lr=0.1), key_type="text")


def model_of(layer):
    ids = keras.Input((3,), dtype="string")
    return keras.Model(ids, head()(keras.layers.Flatten()(layer(ids))))


def step(layer, *inputs):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(*inputs))
    return tape.gradient(loss, layer.trainable_weights)


def test_fit_stores_the_texts_of_the_rows_that_it_trains(store):
    table = text_table(store)
    stock = keras.layers.Embedding(ROWS, DIM, weights=[table.lookup(WORDS)])
    model = model_of(Embedding(table))
    train(model_on(stock), keras.optimizers.SGD(0.1, gradient_accumulation_steps=3))
    train(model, keras.optimizers.SGD(0.1, gradient_accumulation_steps=3), WORDS[IDS])
    model(tf.constant([["only", "read", "here"]]))
    assert table.export()[0].tolist() == sorted(set(WORDS[IDS].flat))
    np.testing.assert_allclose(table.lookup(WORDS), stock.embeddings.numpy(), atol=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
@pytest.mark.parametrize("weighted", [False, True])
def test_each_step_stores_the_texts_of_its_own_gradient(store, wrap, weighted):
    layer, optimizer = EmbeddingBag(text_table(store), padding_idx=""), keras.optimizers.SGD()
    gradients = []
    for bags in [["7", "007"], [""]], [[], ["猫"]], [["never applied"]]:
        ids = tf.ragged.constant(bags, tf.string)
        weights = ids.with_values(tf.ones_like(ids.values, tf.float32)) if weighted else None
        gradients.append(wrap(step)(layer, ids, weights))
    for gradient, expected in zip(gradients, [["007", "7"], ["007", "7", "猫"]], strict=False):
        optimizer.apply(gradient, layer.trainable_weights)
        assert layer.table.export()[0].tolist() == expected


@needs_saving
@pytest.mark.parametrize("way", ["keras", "h5", "weights", "checkpoint", "version"])
def test_every_way_of_saving_keeps_the_texts(store, tmp_path, way):
    model = model_of(Embedding(table := text_table(store), save_rows=way != "version"))
    table.upsert(WORDS, np.ones((ROWS, DIM)))
    with embtier.open(tmp_path / "other") as other:
        if way in ("keras", "version"):
            model.save(tmp_path / "m.keras")
            embtier.keras.load_model(tmp_path / "m.keras", other)
        else:
            new = model_of(Embedding(text_table(other)))
            other["t"].upsert(["stale"], np.ones((1, DIM)))
        if way == "h5":
            model.save_weights(tmp_path / "m.weights.h5")
            new.load_weights(tmp_path / "m.weights.h5")
            wrong = other.create_table("numbers", DIM, embtier.SGD(), seed=table.seed)
            with pytest.raises(ValueError, match="key_type int64, not text"):
                model_of(Embedding(wrong)).load_weights(tmp_path / "m.weights.h5")
        elif way == "weights":
            new.set_weights(model.get_weights())
        elif way == "checkpoint":
            tf.train.Checkpoint(new).read(tf.train.Checkpoint(model).write(tmp_path / "c"))
        assert state(other["t"]) == state(table)
        assert other["t"].export()[0].tolist() == sorted(WORDS)


@needs_saving
def test_the_texts_of_accumulated_gradients_are_saved_too(store, tmp_path):
    def run(model, words):
        model.train_on_batch(tf.constant([words]), tf.ones((1, 1)))

    model = model_of(Embedding(text_table(store)))
    model.compile(keras.optimizers.SGD(gradient_accumulation_steps=2), "mse", run_eagerly=True)
    run(model, ["a", "b", "c"])
    model.save(tmp_path / "m.keras")
    run(loaded := keras.saving.load_model(tmp_path / "m.keras"), ["c", "d", "e"])
    assert loaded.layers[1].table.export()[0].tolist() == list("abcde")


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_integers_train_a_text_table_only_once_they_have_proved_to_be_hashes(store, wrap):
    layer, hashes = Embedding(text_table(store)), embtier.hash_strings(["a", "b"])
    with pytest.raises((ValueError, tf.errors.OpError), match="plain numbers"):
        wrap(step)(layer, tf.constant([1234567890123456789]))
    layer.table.upsert(["a"], np.ones((1, DIM)))
    for key in hashes:
        gradient = wrap(step)(layer, tf.constant([key]))
        keras.optimizers.SGD().apply(gradient, layer.trainable_weights)
    assert len(layer.table) == 2 and "b" in layer.table


def test_ids_that_would_miss_their_rows_raise(store):
    with pytest.raises((ValueError, tf.errors.OpError), match="plain numbers"):
        Embedding(text_table(store))(tf.constant([7]))
    for key_type in "int64", "uint64":
        layer = Embedding(store.create_table(key_type, 1, key_type=key_type))
        layer.table.upsert([7], [[1]])
        with pytest.raises((ValueError, tf.errors.OpError), match="row for the number 7"):
            layer(tf.constant(["cat", "7"]))


def test_digits_that_were_trained_on_an_int64_table_are_found_by_name(store):
    table = store.create_table("t", 1, embtier.SGD(1), embtier.Constant(0))
    layer, ids = Embedding(table), ["7", "007", "007", "cat"]
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(tf.constant(ids)))
    keras.optimizers.SGD().apply(
        tape.gradient(loss, layer.trainable_weights), layer.trainable_weights
    )
    assert table.lookup(ids).tolist() == [[-1], [-2], [-2], [-1]]
    assert table.lookup(embtier.hash_strings(ids)).tolist() == [[-1], [-2], [-2], [-1]]


def test_an_int64_table_that_was_trained_on_hashed_digits_is_still_read_so(store):
    table = store.create_table("old", 1)
    table.upsert(embtier.hash_strings(["7", "007", "cat"]), [[1], [2], [3]])
    assert Embedding(table)(tf.constant(["7", "007", "cat"])).numpy().tolist() == [[1], [2], [3]]
