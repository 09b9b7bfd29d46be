"""Train a Keras DeepFM on a Criteo-format click log, with the ids as strings.

It makes one pass, and scores each batch before it learns from it.
"""

import argparse
import sys
import tempfile
from typing import Any

import keras
import tensorflow as tf
from flags import parse_flags
from keras import ops

import embtier.keras

COUNTS, FIELDS, DIM = 13, 26, 8


def read_criteo(path: str, batch_size: int) -> Any:
    """Return batches of ((the logs of 13 counts, 26 ids), labels). An id is "column:value"."""

    def parse(lines: Any) -> Any:
        defaults = [tf.constant([], tf.int32), *[0.0] * COUNTS, *[""] * FIELDS]
        label, *values = tf.io.decode_csv(lines, defaults, "\t")
        tf.debugging.Assert(tf.reduce_all((label == 0) | (label == 1)), ["a label is not 0 or 1"])
        counts = tf.math.log1p(tf.maximum(tf.stack(values[:COUNTS], 1), 0))
        ids = [f"{field}:" + tf.strings.strip(value) for field, value in enumerate(values[COUNTS:])]
        return (counts, tf.stack(ids, 1)), label

    lines = tf.data.TextLineDataset(path).map(lambda x: tf.strings.regex_replace(x, "^\ufeff", ""))
    return lines.filter(lambda x: tf.strings.strip(x) != "").batch(batch_size).map(parse)


def deepfm(weights: Any, vectors: Any, id_type: str = "string") -> Any:
    """Build the model from two embedding layers, of dim 1 and DIM."""
    counts = keras.Input((COUNTS,), name="counts")
    ids = keras.Input((FIELDS,), dtype=id_type, name="ids")
    rows = vectors(ids)
    # The sum of the dot products of all pairs of rows.
    pairs = ops.sum(ops.square(ops.sum(rows, 1)) - ops.sum(ops.square(rows), 1), 1, keepdims=True)
    deep = keras.layers.Dense(64, "relu")(ops.hstack([counts, keras.layers.Flatten()(rows)]))
    logits = ops.sum(weights(ids), 1) + pairs / 2 + keras.layers.Dense(1)(deep)
    return keras.Model((counts, ids), ops.sigmoid(logits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="lines of a label, 13 integers and 26 ids, split by tabs")
    parser.add_argument("--dram", type=embtier.parse_size, default="64MiB", help="for cached rows")
    parser.add_argument("--export", metavar="DIR", help="write the trained model as a bundle")
    arguments = parse_flags(parser)

    keras.utils.set_random_seed(1)
    with tempfile.TemporaryDirectory() as path, embtier.open(path, dram=arguments.dram) as store:
        weights = store.create_table(
            "weights", 1, embtier.Adagrad(lr=0.05), embtier.Constant(0), key_type="text"
        )
        vectors = store.create_table("vectors", DIM, embtier.Adagrad(lr=0.01), key_type="text")
        model = deepfm(embtier.keras.Embedding(weights), embtier.keras.Embedding(vectors))
        auc = keras.metrics.AUC()
        model.compile(keras.optimizers.Adam(0.003), "binary_crossentropy", metrics=[auc])
        try:
            clicks = read_criteo(arguments.file, batch_size=64)
            if not list(clicks.take(1)):
                sys.exit(f"{arguments.file}: the file is empty")
            model.fit(clicks, shuffle=False, verbose=0)
        except tf.errors.NotFoundError:
            sys.exit(f"{arguments.file}: No such file")
        except tf.errors.OpError as error:
            sys.exit(f"{arguments.file}: expected 40 columns split by tabs: {error.message}")
        print(f"{weights.step} steps, {store.stats()['rows']} rows, AUC {auc.result():.4f}")
        if arguments.export:
            embtier.keras.export(model, arguments.export)


if __name__ == "__main__":
    main()
