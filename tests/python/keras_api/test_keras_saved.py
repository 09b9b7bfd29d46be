"""What a release saved loads. `write` made the files of 0.1, and `write_texts` those of 0.2.

They must never change.
"""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_twins import needs_saving, state

import embtier

pytestmark = needs_saving

SAVED = Path(__file__).parents[1] / "saved/keras"
SAVED_2 = SAVED.parent / "0.2/keras"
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


def write_texts(directory):
    """The row of "007" is [3, 4] in both models, and [5, 6] in the store."""
    with embtier.open(directory / "store") as store:
        options = {"key_type": "text", "max_rows": 100}
        table = store.create_table("t", 2, embtier.SGD(0.5), embtier.Constant(1), **options)
        table.upsert(["007"], [[3, 4]])
        for name, save_rows in ("rows.keras", True), ("version.keras", False):
            ids = keras.Input((), dtype="string")
            layer = embtier.keras.Embedding(table, padding_idx="", save_rows=save_rows)
            keras.Model(ids, layer(ids)).save(directory / name)
        table.upsert(["007"], [[5, 6]])


@pytest.mark.parametrize("file", ["rows.keras", "version.keras"])
def test_a_model_of_format_2_has_its_texts(tmp_path, file):
    with embtier.open(shutil.copytree(SAVED_2 / "store", tmp_path / "copy")) as store:
        if file == "rows.keras":
            store.drop_table("t")
        model = embtier.keras.load_model(SAVED_2 / file, store)
        assert model(tf.constant(["007", "7", ""])).numpy().tolist() == [[3, 4], [1, 1], [0, 0]]
        assert (store["t"].export()[0].tolist(), store["t"].max_rows) == (["007"], 100)
