"""A job under ParameterServerStrategy: three workers, one task for dense weights, and two servers.

test_keras_cluster.py runs this, and checks the JSON that it prints. The tasks are forked before any
model exists, so they know no more of it than separate programs would, and import TensorFlow once.
"""

import json
import multiprocessing
import os
import runpy
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from served import ROOT, Server, until

import embtier.keras

sys.path.append(str(ROOT / "examples"))
example = runpy.run_path(ROOT / "examples/keras_deepfm.py")
BATCH, STEPS = 64, 96  # The lines after these batches are held out.


def run_task(cluster, job, index):
    tf.distribute.Server(cluster, job_name=job, task_index=index, protocol="grpc").join()


def start_tasks(cleanup):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(4)]
    places = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    for probe in probes:
        probe.close()
    jobs, tasks = {"worker": places[:3], "ps": places[3:]}, []
    for job, own in jobs.items():
        for index in range(len(own)):
            fork = multiprocessing.get_context("fork")
            tasks.append(fork.Process(target=run_task, args=(jobs, job, index)))
            tasks[-1].start()
            cleanup.callback(tasks[-1].kill)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver
    return resolver(tf.train.ClusterSpec(jobs), rpc_layer="grpc"), tasks


class Job:
    """DeepFM, and a table whose rows count how often each id was trained."""

    def __init__(self, store, strategy, lines):
        (counts, ids), labels = lines
        self.lines = lines
        weights = store.create_table(
            "weights", 1, embtier.Adagrad(lr=0.05), embtier.Constant(0), key_type="text"
        )
        vectors = store.create_table("vectors", 8, embtier.Adagrad(lr=0.01), key_type="text")
        self.seen = store.create_table("seen", 1, None, embtier.Constant(0), key_type="text")
        keras.utils.set_random_seed(1)
        with strategy.scope():
            self.model = example["deepfm"](*map(embtier.keras.Embedding, (weights, vectors)))
            counter = embtier.keras.EmbeddingBag(self.seen, "sum", learning_rate=1)
            optimizer = keras.optimizers.Adam(0.001)
            optimizer.build(variables := self.model.trainable_variables + [counter.anchor])
        self.checkpoint = tf.train.Checkpoint(self.model, optimizer=optimizer, counter=counter)

        def replica_step(number):
            own = [
                tf.constant(x)[number * BATCH : (number + 1) * BATCH] for x in (counts, ids, labels)
            ]
            with tf.GradientTape() as tape:
                scores = self.model(tuple(own[:2]), training=True)
                losses = keras.losses.binary_crossentropy(own[2][:, None], scores)
                loss = tf.nn.compute_average_loss(losses) - tf.reduce_sum(counter(own[1]))
            optimizer.apply(tape.gradient(loss, variables), variables)

        self.step = tf.function(lambda number: strategy.run(replica_step, (number,)))

    def auc(self):
        """Return the share of held-out pairs of a click and another line that are in order."""
        (counts, ids), labels = tf.nest.map_structure(lambda x: x[STEPS * BATCH :], self.lines)
        scores = self.model((tf.constant(counts), tf.constant(ids))).numpy()[:, 0]
        return float(np.mean(scores[labels == 1, None] > scores[labels == 0]))

    def surplus(self, passes):
        """Return the least and the sum of what the ids were counted beyond their occurrences."""
        names, times = np.unique(self.lines[0][1][: STEPS * BATCH], return_counts=True)
        stored, rows = self.seen.export()
        assert stored.tolist() == [name.decode() for name in names]
        surplus = rows[:, 0] - passes * times
        return [float(surplus.min()), float(surplus.sum())]


def error_of(call):
    try:
        call()
    except Exception as error:
        return str(error)
    return "nothing was raised"


def main(cleanup):
    resolver, tasks = start_tasks(cleanup)

    def serve(name, *flags):
        server = Server(name, ["--writable", *flags], Path(f"{name}.log"), {})
        cleanup.callback(server.kill)
        return server

    for name in "ab":
        embtier.open(name).close()
    servers = [serve("a"), serve("b")]
    store = embtier.connect([f"127.0.0.1:{server.port}" for server in servers])
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    (lines,) = example["read_criteo"](sys.argv[1], 10_000).as_numpy_iterator()
    job, local = Job(store, strategy, lines), embtier.open(None)

    def schedule():
        for number in range(STEPS):
            coordinator.schedule(job.step, (tf.constant(number),))

    schedule()
    coordinator.join()
    report = {"steps": job.seen.step, "surplus": job.surplus(1), "auc": job.auc()}
    saved = job.checkpoint.save("checkpoint")
    alone = Job(local, tf.distribute.get_strategy(), lines)
    for number in range(STEPS):
        alone.step(tf.constant(number))
    report["auc alone"] = alone.auc()

    schedule()
    until(lambda: job.seen.step > STEPS + 10)
    tasks[0].kill()
    coordinator.join()
    report |= {"steps after kill": job.seen.step, "surplus after kill": job.surplus(2)}

    servers[1].kill()
    report["lost server"] = [servers[1].port, error_of(lambda: [schedule(), coordinator.join()])]
    time.sleep(2)  # On a busy machine, a step that TensorFlow has cancelled may be slow to fail.
    serve("b", "--port", servers[1].port)
    job.checkpoint.restore(saved)
    report["auc restored"] = job.auc()
    schedule()
    coordinator.join()
    report |= {"steps resumed": job.seen.step, "surplus resumed": job.surplus(2)}

    with strategy.scope():
        report["local table"] = error_of(lambda: embtier.keras.Embedding(local["seen"]))
        job.model.compile("adam", "mse")
        report["fit"] = error_of(lambda: job.model.fit(*lines))
        optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2)
        anchor = embtier.keras.Embedding(job.seen).anchor
        report["accumulation"] = error_of(lambda: optimizer.apply([None], [anchor]))
    print(json.dumps(report), flush=True)


if __name__ == "__main__":
    with ExitStack() as stack:
        main(stack)
    os._exit(0)  # Or the coordinator would wait for the tasks that have just been killed.
