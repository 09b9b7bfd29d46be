"""DeepFM on the Criteo sample."""

import functools
import runpy
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_twins import ROOT

import embtier

sys.path.append(str(ROOT / "examples"))
example = runpy.run_path(ROOT / "examples/keras_deepfm.py")


class SummingAdagrad(keras.optimizers.Adagrad):
    """Keras 3 squares each occurrence of an id by itself, unless the gradient is dense."""

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(tf.convert_to_tensor(gradient), variable, learning_rate)


@functools.cache
def read(path):
    """Return the counts, keys and labels of all lines."""
    (((counts, texts), labels),) = example["read_criteo"](str(path), 10_000)
    return counts.numpy(), embtier.hash_strings(texts.numpy()), labels.numpy()


ADAGRAD = embtier.Adagrad(lr=0.05, initial_accumulator_value=0.1)


@pytest.mark.parametrize(
    "ours, theirs, batch, lines",
    [
        (embtier.SGD(lr=0.05), keras.optimizers.SGD, 64, 7200),
        (ADAGRAD, SummingAdagrad, 64, 7200),
        (ADAGRAD, keras.optimizers.Adagrad, 1, 100),  # No id repeats within a line.
    ],
)
def test_deepfm_matches_the_same_model_on_keras_embeddings(data, store, ours, theirs, batch, lines):
    counts, keys, labels = (each[:lines] for each in read(data / "criteo_8k_train.tsv"))
    vocabulary, numbers = np.unique(keys, return_inverse=True)
    tables = [store.create_table(f"dim {dim}", dim, ours) for dim in (1, 8)]
    starts = [table.lookup(vocabulary) for table in tables]
    twins = [keras.layers.Embedding(*start.shape, weights=[start]) for start in starts]
    results = []
    for layers, ids in (map(embtier.keras.Embedding, tables), keys), (twins, numbers):
        keras.utils.set_random_seed(1)
        model = example["deepfm"](*layers, "int64")
        model.compile(theirs(0.05), "binary_crossentropy")
        model.optimizer.build(model.trainable_variables)  # Or the step is traced twice.
        inputs = counts, ids.reshape(keys.shape)
        batches = tf.data.Dataset.from_tensor_slices((inputs, labels)).batch(batch)
        model.fit(batches, shuffle=False, verbose=0)
        results.append(model(inputs))
    np.testing.assert_allclose(*results, atol=1e-5)
    for table, twin, start in zip(tables, twins, starts, strict=True):
        assert np.abs(twin.embeddings.numpy() - start).max() > 1e-2
        np.testing.assert_allclose(table.lookup(vocabulary), twin.embeddings.numpy(), atol=1e-5)


def test_the_example_learns_from_a_windows_file(data, tmp_path, monkeypatch, capsys):
    lines = (data / "criteo_8k_train.tsv").read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "clicks").write_bytes(b"\xef\xbb\xbf" + lines + b"\r\n")
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "clicks")])
    example["main"]()
    output = capsys.readouterr().out
    assert output.startswith("113 steps") and float(output.split()[-1]) > 0.65
    (tmp_path / "clicks").write_bytes(lines.replace(b"\t", b","))
    with pytest.raises(SystemExit, match="40 columns"):
        example["main"]()
