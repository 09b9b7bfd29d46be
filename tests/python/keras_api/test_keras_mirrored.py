"""Two synchronous replicas, beside one process on the joined batches or Keras's own layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_twins import (
    IDS,
    LABELS,
    assert_same_rows,
    filled,
    head,
    model_on,
    needs_saving,
    plain,
    state,
    train,
)

import embtier
from embtier.keras import Embedding, EmbeddingBag

ADAM = embtier.Adam(lr=0.1)  # It would show a second step, or gradients that were not summed first.


@pytest.fixture
def mirrored():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def assert_same_tables(ours, theirs):
    (our_ids, our_rows), (their_ids, their_rows) = ours.export(), theirs.export()
    assert (ours.step, our_ids.tolist()) == (theirs.step, their_ids.tolist()) and len(ours)
    np.testing.assert_allclose(our_rows, their_rows, atol=1e-5)


def test_fit_evaluate_and_predict_equal_one_process(store, mirrored):
    results = []
    for name, strategy in ("two", mirrored), ("one", tf.distribute.get_strategy()):
        with strategy.scope():
            model = model_on(Embedding(filled(store, ADAM, name)))
            losses = train(model, keras.optimizers.Adam(0.1))
        # The last batch has one example, so a replica gets none.
        results.append([*losses, *model.predict(IDS[:9], 8, verbose=0).ravel()])
        results[-1].append(model.evaluate(IDS, LABELS, 8, verbose=0))
    np.testing.assert_allclose(*results, atol=1e-5)
    assert store["two"].step == 3
    assert_same_tables(store["two"], store["one"])


@pytest.mark.parametrize("traced", [False, True])
def test_a_custom_loop_on_bags_of_texts_equals_one_process(store, mirrored, traced):
    def run(name, strategy):
        with strategy.scope():
            table = store.create_table(name, 4, embtier.Ftrl(0.1), seed=1, key_type="text")
            bag, optimizer = EmbeddingBag(table), keras.optimizers.SGD()

        def replica_step(texts, labels):
            with tf.GradientTape() as tape:
                losses = tf.reduce_sum(tf.square(bag(texts) - labels), 1)
                loss = tf.nn.compute_average_loss(losses, global_batch_size=8)
            optimizer.apply(tape.gradient(loss, bag.trainable_variables), bag.trainable_variables)

        def step(batch):
            strategy.run(replica_step, batch)

        # The last batch leaves a replica with no example.
        batches = tf.data.Dataset.from_tensor_slices((IDS.astype(str), LABELS)).take(17).batch(8)
        call = tf.function(step) if traced else step
        for batch in strategy.experimental_distribute_dataset(batches):
            call(batch)
        return table

    assert_same_tables(run("two", mirrored), run("one", tf.distribute.get_strategy()))
    assert set(store["two"].export()[0]) == set(IDS[:17].astype(str).ravel())


def test_each_replica_is_clipped_as_keras_clips_it(store, mirrored):
    with mirrored.scope():
        layers = Embedding(filled(store)), plain()
        for layer in layers:
            train(model_on(layer), keras.optimizers.SGD(0.1, global_clipnorm=0.5))
    assert_same_rows(store["t"], layers[1])


def test_a_loss_scale_keeps_each_replicas_keys(store, mirrored):
    with mirrored.scope():
        scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))
        train(model_on(Embedding(filled(store))), scaled)
    train(model_on(twin := plain()))
    assert_same_rows(store["t"], twin)


@needs_saving
def test_a_converted_model_is_saved_and_loaded(store, mirrored, tmp_path):
    with mirrored.scope():
        layers = [keras.Input((3,), dtype="int64"), plain(name="t"), keras.layers.Flatten(), head()]
        model = keras.Sequential(layers)
    embtier.keras.convert(model, store, ADAM)
    with mirrored.scope():
        train(model)
    saved, expected, weights = state(store["t"]), model(IDS), model.get_weights()
    model.save(tmp_path / "model.keras")
    checkpoint = tf.train.Checkpoint(model)
    path = checkpoint.save(tmp_path / "checkpoint")
    for restore in lambda: checkpoint.restore(path), lambda: model.set_weights(weights):
        train(model)
        assert state(store["t"]) != saved
        restore()
        assert state(store["t"]) == saved and np.array_equal(model(IDS), expected)
    with embtier.open(None) as other, mirrored.scope():
        loaded = embtier.keras.load_model(tmp_path / "model.keras", other)
        assert train(loaded) == train(model) and state(other["t"]) == state(store["t"])


def test_strategies_that_cannot_join_the_gradients_raise(store, mirrored, monkeypatch):
    layer = Embedding(filled(store))
    # A real strategy of either kind would wait for its other machines, or for a TPU.
    monkeypatch.setattr(mirrored.extended, "_in_multi_worker_mode", lambda: True)
    with mirrored.scope():
        for use in lambda: Embedding(store["t"]), lambda: layer(IDS):
            with pytest.raises(RuntimeError, match=r"cannot join.*ParameterServerStrategy"):
                use()
    monkeypatch.setattr(
        tf.distribute, "get_strategy", lambda: object.__new__(tf.distribute.TPUStrategy)
    )
    with pytest.raises(RuntimeError, match=r"a TPU cannot.*MirroredStrategy"):
        Embedding(store["t"])
