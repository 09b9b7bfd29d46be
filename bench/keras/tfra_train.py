"""tfra-train: a Keras training step in DRAM, against TFRA's dynamic embedding with Adagrad.

A step is one tf.function: the layer's forward pass, the gradient of its weights given that of its
output, and the optimizer. Both sides run in one TensorFlow, and take turns on the same fresh ids.
It needs TFRA, which fixes TensorFlow's version: see docs/guide/keras.md.
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import embtier.keras

sys.path.append(str(Path(__file__).resolve().parents[1]))
import turns
from turns import BATCH_IDS, DIM, Step, keys_of, positive

LR, ACCUMULATOR, EPSILON = 0.01, 0.1, 1e-7
TARGET, LOAD_ROWS = 4, 1 << 16
BAG_LENGTHS = 1, 8


def step_of(forward: Callable[[Any], Any], variables: list[Any], optimizer: Any) -> Step:
    def step(ids: Any, gradient: Any) -> Any:
        with tf.GradientTape() as tape:
            output = forward(ids)
        gradients = tape.gradient(output, variables, gradient)
        optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))
        return output

    return tf.function(step, autograph=False)  # type: ignore[no-any-return]


class Ours:
    def __init__(self, store: embtier.Store) -> None:
        adagrad = embtier.Adagrad(LR, initial_accumulator_value=ACCUMULATOR, eps=EPSILON)
        self.table = store.create_table("t", DIM, adagrad)

    def step(self, pooled: bool) -> Step:
        table = self.table
        layer = (
            embtier.keras.EmbeddingBag(table, "sum") if pooled else embtier.keras.Embedding(table)
        )
        return step_of(layer, layer.trainable_variables, keras.optimizers.SGD())


class Peer:
    """One cuckoo table, sized beforehand. Each setting is an optimizer, and a way to pool."""

    def __init__(self, rows: int, optimizer: str) -> None:
        import tf_keras
        from tensorflow_recommenders_addons import dynamic_embedding as de

        zeros = tf_keras.initializers.Zeros()  # Its quickest: it draws a default for every id.
        self.layer = de.keras.layers.Embedding(DIM, initializer=zeros, init_capacity=rows)
        kinds = {"legacy": tf_keras.optimizers.legacy, "new": tf_keras.optimizers}
        self.optimizer = de.DynamicEmbeddingOptimizer(
            kinds[optimizer].Adagrad(LR, ACCUMULATOR, EPSILON)
        )
        self.table, self.de = self.layer.params, de

    def steps(self, pooled: bool) -> dict[str, Step]:
        """All remove duplicates. Without that, TFRA keeps one gradient of a repeated id."""

        def distinct(ids: Any) -> tuple[Any, Any]:
            keys, places = tf.unique(tf.reshape(ids, [-1]))
            return self.de.shadow_ops.embedding_lookup(self.layer.shadow, keys), places

        def by_segments(ids: Any) -> Any:
            bags, length = ids.shape
            segments = tf.constant(np.arange(bags, dtype=np.int32).repeat(length))
            return tf.sparse.segment_sum(*distinct(ids), segments)

        forwards = {"Embedding": self.layer}
        if pooled:
            squashed = lambda ids: tf.reduce_sum(self.layer(ids), 1)  # noqa: E731
            forwards = {"SquashedEmbedding": squashed, "sparse.segment_sum": by_segments}
        variables = self.layer.trainable_variables
        return {name: step_of(each, variables, self.optimizer) for name, each in forwards.items()}


class Match:
    """Loads the same rows into both sides. From then on, they take the same steps."""

    def __init__(self, ours: Ours, peer: Peer, rows: int, steps: int) -> None:
        self.ours, self.peer, self.steps = ours, peer, steps
        self.random, self.zipf = np.random.default_rng(2), turns.Zipf(rows)
        self.keys = keys_of(self.zipf.hottest_first)
        peer.steps(False)["Embedding"](self.keys[:0], tf.zeros((0, DIM)))  # It makes the slots.
        (slots,) = peer.layer.optimizer_vars
        for keys in np.array_split(keys_of(np.arange(rows)), -(-rows // LOAD_ROWS)):
            weights = (self.random.random((len(keys), DIM), np.float32) - 0.5) / 10
            ours.table.upsert(keys, weights)
            peer.table.upsert(keys, weights)
            slots.upsert(keys, tf.fill(weights.shape, ACCUMULATOR))
        self.sample = np.concatenate([self.draw(4096), self.random.choice(self.keys, 4096)])
        self.first_rows = ours.table.lookup(self.sample)

    def draw(self, *shape: int) -> Any:
        return keys_of(self.zipf.draw(*shape))

    def run(self, length: int, rounds: int) -> dict[str, Any]:
        ours, settings = self.ours.step(length > 1), self.peer.steps(length > 1)
        # The first round of each setting traces it.
        trials = {
            name: min(self.round(length, ours, each)[1] for _ in range(3))
            for name, each in settings.items()
        }
        best = min(trials, key=trials.__getitem__)
        times = [self.round(length, ours, settings[best]) for _ in range(rounds)]
        return {"bags": BATCH_IDS // length, "bag_length": length} | turns.summarize(times, best)

    def round(self, length: int, ours: Step, theirs: Step) -> tuple[float, float]:
        """Give each side's seconds for a step, on fresh ids."""
        shape = (BATCH_IDS // length, length) if length > 1 else (BATCH_IDS,)
        inputs = [tf.constant(self.draw(*shape)) for _ in range(self.steps)]
        gradient = tf.constant(self.random.standard_normal((shape[0], DIM), np.float32))
        (own, our_output), (peer, their_output) = (
            turns.turn(each, inputs, gradient) for each in (ours, theirs)
        )
        turns.check("outputs", our_output, their_output, turns.TOLERANCE * length)
        return own, peer

    def check_rows(self) -> None:
        ours = self.ours.table.lookup(self.sample)
        turns.check_trained(ours, self.peer.table.lookup(self.sample), self.first_rows)


def measure(arguments: argparse.Namespace, threads: int) -> list[dict[str, Any]]:
    """TensorFlow fixes its threads at its first operation, so this needs a process of its own."""
    os.dup2(2, 1)  # TFRA prints notes, which would spoil --json.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(arguments.inter_op or threads)
    turns.keep_freed_memory()
    dram = 12 * DIM * arguments.keys + (256 << 20)  # It is touched only as it fills.
    with embtier.open(None, dram=dram, threads=threads) as store:
        peer = Peer(arguments.keys, arguments.peer_optimizer)
        match = Match(Ours(store), peer, arguments.keys, arguments.steps)
        runs = [{"threads": threads} | match.run(each, arguments.rounds) for each in BAG_LENGTHS]
        match.check_rows()
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=positive, default=10_000_000)
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--steps", type=positive, default=50, help="in a turn")
    parser.add_argument("--inter-op", type=positive, help="TensorFlow's threads between operations")
    parser.add_argument("--peer-optimizer", choices=["legacy", "new"], default="legacy")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # For the peer's tables.
    runs = []
    for threads in arguments.threads:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs += process.submit(measure, arguments, threads).result()
    for run in runs:
        print(
            f"{run['threads']} thread(s), {run['bags']} bags of {run['bag_length']}: embtier "
            f"{run['embtier_ms']:.2f} ms, peer {run['peer_ms']:.2f} ms ({run['peer_setting']}), "
            f"{run['ratio']:.2f}x",
            file=sys.stderr if arguments.json else sys.stdout,
        )
    ratio = min(run["ratio"] for run in runs)
    if arguments.json:
        result = {"name": "tfra-train", "peer": "TFRA", "ratio": ratio, "target": TARGET}
        setup = {"keys": arguments.keys, "dim": DIM, "tensorflow": tf.__version__}
        print(json.dumps({"cases": [result | setup | {"runs": runs}]}))
    else:
        verdict = "met" if ratio >= TARGET else "MISSED"
        print(f"tfra-train: {ratio:.2f}x TFRA; target {TARGET}x, {verdict}")


if __name__ == "__main__":
    main()
