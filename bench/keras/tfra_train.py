"""tfra-train: a Keras training step in DRAM, against TFRA's dynamic embedding with Adagrad.

A step is one tf.function: the layer's forward pass, the gradient of its weights given that of its
output, and the optimizer. Both sides run in one TensorFlow, and take turns on the same fresh ids.
It needs TFRA, which fixes TensorFlow's version: see docs/keras.md.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import embtier.keras

DIM, BATCH_IDS, EXPONENT = 64, 16384, 1.05
LR, ACCUMULATOR, EPSILON, TOLERANCE = 0.01, 0.1, 1e-7, 1e-4
TARGET, LOAD_ROWS = 4, 1 << 16
BAG_LENGTHS = 1, 8

# Takes ids and their output's gradient; gives the output.
Step = Callable[[Any, Any], Any]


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
        self.random = np.random.default_rng(1)
        self.keys = self.random.integers(-(2**63), 2**63, rows)  # The hottest first.
        self.odds = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -EXPONENT)
        peer.steps(False)["Embedding"](self.keys[:0], tf.zeros((0, DIM)))  # It makes the slots.
        (slots,) = peer.layer.optimizer_vars
        for keys in np.array_split(self.random.permutation(self.keys), -(-rows // LOAD_ROWS)):
            weights = (self.random.random((len(keys), DIM), np.float32) - 0.5) / 10
            ours.table.upsert(keys, weights)
            peer.table.upsert(keys, weights)
            slots.upsert(keys, tf.fill(weights.shape, ACCUMULATOR))
        self.sample = np.concatenate([self.draw(4096), self.random.choice(self.keys, 4096)])
        self.first_rows = ours.table.lookup(self.sample)

    def draw(self, *shape: int) -> Any:
        return self.keys[np.searchsorted(self.odds, self.random.random(shape) * self.odds[-1])]

    def run(self, length: int, rounds: int) -> dict[str, Any]:
        ours, settings = self.ours.step(length > 1), self.peer.steps(length > 1)
        # The first round of each setting traces it.
        trials = {
            name: min(self.round(length, ours, each)[1] for _ in range(3))
            for name, each in settings.items()
        }
        best = min(trials, key=trials.__getitem__)
        times = [self.round(length, ours, settings[best]) for _ in range(rounds)]
        own, theirs = (statistics.median(side) for side in zip(*times, strict=True))
        return {
            "bags": BATCH_IDS // length,
            "bag_length": length,
            "embtier_ms": 1000 * own,
            "peer_ms": 1000 * theirs,
            "peer_setting": best,
            "ratio": theirs / own,
            "round_ratios": [peer / own for own, peer in times],
        }

    def round(self, length: int, ours: Step, theirs: Step) -> tuple[float, float]:
        """Give each side's seconds for a step, on fresh ids."""
        shape = (BATCH_IDS // length, length) if length > 1 else (BATCH_IDS,)
        inputs = [tf.constant(self.draw(*shape)) for _ in range(self.steps)]
        gradient = tf.constant(self.random.standard_normal((shape[0], DIM), np.float32))
        (own, our_output), (peer, their_output) = (
            turn(each, inputs, gradient) for each in (ours, theirs)
        )
        check("outputs", our_output, their_output, TOLERANCE * length)
        return own, peer

    def check_rows(self) -> None:
        ours = self.ours.table.lookup(self.sample)
        check("trained rows", ours, self.peer.table.lookup(self.sample), TOLERANCE)
        if np.abs(ours - self.first_rows).max() < 10 * TOLERANCE:
            sys.exit("the rows hardly moved, so their agreement shows nothing")


def turn(step: Step, inputs: list[Any], gradient: Any) -> tuple[float, Any]:
    time.sleep(0.05)  # The other side's threads stop spinning.
    start = time.perf_counter()
    for ids in inputs:
        output = step(ids, gradient)
    return (time.perf_counter() - start) / len(inputs), output


def check(what: str, ours: Any, theirs: Any, tolerance: float) -> None:
    if not (error := float(np.abs(ours - theirs).max())) <= tolerance:
        sys.exit(f"the two sides' {what} differ by {error:g}, which is more than {tolerance:g}")


def measure(arguments: argparse.Namespace, threads: int) -> list[dict[str, Any]]:
    """TensorFlow fixes its threads at its first operation, so this needs a process of its own."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(arguments.inter_op or threads)
    # By default glibc returns large blocks, so the temporaries fault on every step.
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)
    dram = 12 * DIM * arguments.keys + (256 << 20)  # It is touched only as it fills.
    with embtier.open(None, dram=dram, threads=threads) as store:
        peer = Peer(arguments.keys, arguments.peer_optimizer)
        match = Match(Ours(store), peer, arguments.keys, arguments.steps)
        runs = [{"threads": threads} | match.run(each, arguments.rounds) for each in BAG_LENGTHS]
        match.check_rows()
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=50, help="in a turn")
    parser.add_argument("--inter-op", type=int, help="TensorFlow's threads between operations")
    parser.add_argument("--peer-optimizer", choices=["legacy", "new"], default="legacy")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    if min(arguments.keys, arguments.rounds, arguments.steps, *arguments.threads) < 1:
        parser.error("--keys, --threads, --rounds and --steps must be at least 1")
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
