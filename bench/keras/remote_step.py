"""remote-step: a training step on `embtier serve`, against TFRA's Redis table with Adagrad.

The step is tfra_train.py's: one tf.function with the lookup, its gradient and the optimizer. Each
side has one server on loopback, with its rows in memory and its files in one folder. The two are
equally durable, and take turns on the same fresh ids.

python bench/keras/remote_step.py build/bin/embtier [--dir DIR] [--json]
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tensorflow as tf
from tfra_train import ACCUMULATOR, BAG_LENGTHS, EPSILON, LR, Match, Ours, Peer

import embtier

import turns  # isort: skip  (tfra_train puts bench/ on the path)
from serve_writes import ask, server  # isort: skip

TARGET = 3
# By when a step is durable: embtier's flags, and Redis's.
MODES = {
    "At a checkpoint": (["--commit-every", 0], []),
    "Within a second": (["--commit-every", 1], ["--appendonly", "yes"]),
    "Before its reply": ([], ["--appendonly", "yes", "--appendfsync", "always"]),
}


class RedisPeer(Peer):
    """TFRA keeps the weights and the accumulators in Redis hashes, and steps them in the worker."""

    def __init__(self, port: int, folder: Path, keys_per_command: int) -> None:
        import tf_keras
        from tensorflow_recommenders_addons import dynamic_embedding as de

        config = {
            "redis_connection_mode": 2,  # One server, and no cluster.
            "redis_host_ip": ["127.0.0.1"],
            "redis_host_port": [port],
            "redis_socket_timeout": 60_000,
            "keys_sending_size": keys_per_command,
            "table_store_mode": 2,  # It writes no file of its own.
            "model_lib_abs_dir": f"{folder}/",
        }
        (folder / "redis.json").write_text(json.dumps(config))
        creator = de.RedisTableCreator(de.RedisTableConfig(str(folder / "redis.json")))
        self.layer = de.keras.layers.Embedding(
            turns.DIM,
            initializer=tf_keras.initializers.Zeros(),
            kv_creator=creator,
            name=folder.name,
        )
        adagrad = tf_keras.optimizers.legacy.Adagrad(LR, ACCUMULATOR, EPSILON)
        self.optimizer = de.DynamicEmbeddingOptimizer(adagrad)
        self.table, self.de = self.layer.params, de


def measure(mode: str, folder: Path, options: argparse.Namespace) -> list[dict[str, Any]]:
    own_flags, redis_flags = MODES[mode]
    beside = os.path.dirname(os.path.abspath(options.program))  # The build links Redis there.
    redis = shutil.which("redis-server", path=beside) or "redis-server"
    with ExitStack() as stack:
        ours = options.program, "serve", folder / "store", "--writable", "--create", *own_flags
        store = stack.enter_context(embtier.connect(port=stack.enter_context(server(*ours))))
        theirs = redis, "--dir", folder, "--save", "", "--io-threads", options.io_threads
        port = stack.enter_context(server(*theirs, *redis_flags))
        peer = RedisPeer(port, folder, options.keys_per_command)
        match = Match(Ours(store), peer, options.keys, options.steps)
        if not int(ask(port, "DBSIZE")):
            sys.exit("TFRA's rows are not in Redis")
        runs = [{"durable": mode} | match.run(each, options.rounds) for each in BAG_LENGTHS]
        match.check_rows()
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of embtier")
    parser.add_argument("--dir", default=".", help="on the SSD, for both sides' files")
    parser.add_argument("--keys", type=turns.positive, default=200_000)
    parser.add_argument("--rounds", type=turns.positive, default=5)
    parser.add_argument("--steps", type=turns.positive, default=8, help="in a turn")
    parser.add_argument("--io-threads", type=turns.positive, default=1, help="Redis's")
    parser.add_argument("--keys-per-command", type=turns.positive, default=1024, help="TFRA's")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    os.environ.pop("EMBTIER_PASSWORD", None)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # TFRA prints notes, which would spoil --json.
    turns.keep_freed_memory()
    runs = []
    for mode in MODES:
        with tempfile.TemporaryDirectory(dir=options.dir) as folder:
            runs += measure(mode, Path(folder).absolute(), options)
    if options.json:
        result = {"name": "remote-step", "peer": "TFRA on Redis", "target": TARGET}
        setup = {"keys": options.keys, "dim": turns.DIM, "tensorflow": tf.__version__}
        ratio = min(run["ratio"] for run in runs)
        lines = [json.dumps({"cases": [result | setup | {"ratio": ratio, "runs": runs}]})]
    else:
        line = "{durable:17}{bags:6} bags of {bag_length}: embtier {embtier_ms:6.2f} ms, "
        line += "peer {peer_ms:6.2f} ms ({peer_setting}), {ratio:.2f}x"
        lines = [line.format(**run) for run in runs]
    print(*lines, sep="\n", file=results, flush=True)


if __name__ == "__main__":
    main()
