"""What a release saved loads. `write` made the files, which must never change."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_twins import needs_saving, state

import embtier

pytestmark = needs_saving

SAVED = Path(__file__).parents[1] / "saved/keras"
IDS = np.array([-5, 2**40])


def build(store, is_trained=False):
    table = store.create_table("t", 2, embtier.Adam(lr=0.5), embtier.Uniform(1, 2), seed=3)
    if is_trained:
        table.apply(IDS, [[1.0, 2.0], [3.0, -4.0]])
    ids = keras.Input((), dtype="int64")
    return keras.Model(ids, embtier.keras.Embedding(table, name="rows")(ids))


def write(store):
    model = build(store, is_trained=True)
    model.save(SAVED / "m.keras")
    model.save_weights(SAVED / "m.weights.h5")
    tf.train.Checkpoint(model=model).write(SAVED / "checkpoint")


WAYS = {
    "keras": lambda store: embtier.keras.load_model(SAVED / "m.keras", store),
    "weights": lambda store: build(store).load_weights(SAVED / "m.weights.h5"),
    "checkpoint": lambda store: tf.train.Checkpoint(model=build(store)).read(SAVED / "checkpoint"),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_old_file_gives_the_table_that_it_came_from(store, way):
    WAYS[way](store)
    with embtier.open(None) as other:
        build(other, is_trained=True)
        assert state(store["t"]) == state(other["t"])
