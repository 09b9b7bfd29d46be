"""A model on a table, beside the same model on keras.layers.Embedding."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import embtier

ROOT = Path(__file__).parents[3]
ROWS, DIM = 30, 4
IDS = np.random.default_rng(1).integers(0, ROWS, (24, 3))
LABELS = np.random.default_rng(2).normal(size=(24, 1)).astype(np.float32)
START = np.random.default_rng(3).uniform(-1, 1, (ROWS, DIM)).astype(np.float32)


def _keras_can_save():
    try:
        return np.array(keras.Variable(np.ones(1))).all()
    except ValueError:
        return False


needs_saving = pytest.mark.skipif(
    not _keras_can_save(), reason="this Keras saves no model at all with NumPy 1"
)


def filled(store, optimizer=None, name="t"):
    table = store.create_table(name, DIM, optimizer or embtier.SGD(lr=0.1))
    table.upsert(np.arange(ROWS), START)
    return table


def ones(store, optimizer=None, name="t"):
    return store.create_table(name, 1, optimizer or embtier.Adagrad(lr=0.1), embtier.Constant(1))


def plain(**options):
    return keras.layers.Embedding(ROWS, DIM, weights=[START], **options)


def head(**options):
    start = keras.initializers.RandomUniform(-1, 1, seed=4)
    return keras.layers.Dense(1, kernel_initializer=start, **options)


def model_on(first, second=None):
    """With a second layer, which may be the first again, the ids are looked up twice."""
    ids = keras.Input((3,), dtype="int64")
    rows = first(ids) if second is None else first(ids) * second(ids[:, ::-1])
    return keras.Model(ids, head()(keras.layers.Flatten()(rows)))


def train(model, optimizer=None, ids=IDS, batch_size=8, **options):
    """Tracing takes most of these tests' time. Arrays would need it, and a twin does without."""
    if optimizer is not None or not model.compiled:
        is_twin = any(type(each) is keras.layers.Embedding for each in model._flatten_layers())
        model.compile(optimizer or keras.optimizers.SGD(0.1), "mse", run_eagerly=is_twin)
        if model.built:  # Or the step is traced twice.
            model.optimizer.build(model.trainable_variables)
    labels = np.resize(LABELS, (len(ids), 1)) if isinstance(ids, np.ndarray) else LABELS
    batches = tf.data.Dataset.from_tensor_slices((ids, labels)).batch(batch_size)
    return model.fit(batches, shuffle=False, verbose=0, **options).history["loss"]


def assert_same_rows(table, layer, tolerance=1e-5):
    expected = layer.embeddings.numpy()
    assert np.abs(expected - START).max() > 100 * tolerance, "the rows hardly moved"
    np.testing.assert_allclose(table.lookup(np.arange(ROWS)), expected, atol=tolerance)


def state(table):
    keys, records = table.export(state=True)
    return table.step, keys.tolist(), records.tobytes()
