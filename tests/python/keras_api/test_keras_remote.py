"""The layers on tables that are spread over two servers, beside the same on local tables."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_twins import DIM, IDS, LABELS, filled, head, model_on, needs_saving, plain, train
from served import Server

import embtier
from embtier import _servers
from embtier.keras import Embedding, EmbeddingBag, _portable


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder, started = tmp_path_factory.mktemp("servers"), []
    for name in "ab":
        embtier.open(folder / name).close()
        started.append(Server(folder / name, ["--writable"], folder / f"{name}.log", {}))
    yield [f"127.0.0.1:{server.port}" for server in started]
    for server in started:
        server.stop()


@pytest.fixture
def remote(servers):
    with embtier.connect(servers) as client:
        yield client
        for name in list(client):
            client.drop_table(name)
        for name in client.versions:
            client.untag(name)


@pytest.fixture
def trips(remote, monkeypatch):
    """For each round trip to the servers, whether it wrote."""
    made, exchange = [], remote._servers.exchange

    def counted(requests, writes):
        made.append(writes)
        return exchange(requests, writes)

    monkeypatch.setattr(remote._servers, "exchange", counted)
    return made


def contents(table):
    ids, rows = table.export()
    return table.step, ids.tolist(), rows.tolist()


def many_layers(store):
    numbers = filled(store, embtier.Adam(lr=0.1), "numbers")
    words = store.create_table("words", 3, embtier.Adagrad(lr=0.1), key_type="text")
    ids, texts = keras.Input((3,), dtype="int64"), keras.Input((3,), dtype="string")
    weights = keras.Input((3,))
    parts = [
        keras.layers.Flatten()(keras.layers.Dense(2)(Embedding(numbers, max_norm=1.0)(ids))),
        EmbeddingBag(words, "sqrtn", padding_idx="7")(texts),
        EmbeddingBag(numbers, "sum", max_norm=1.0)(ids, weights),
        keras.layers.GlobalAveragePooling1D()(Embedding(words, padding_idx="8")(texts)),
    ]
    return keras.Model((ids, texts, weights), head()(keras.layers.Concatenate()(parts)))


@pytest.mark.parametrize("devices", [["CPU:0"], ["CPU:0", "CPU:1"]])
def test_fit_equals_local_tables_with_one_round_trip_a_pass(store, remote, trips, devices):
    inputs = IDS, tf.constant(IDS.astype(str)), np.float32(IDS / 30)
    results, strategy = [], tf.distribute.MirroredStrategy(devices)
    for each in store, remote:
        keras.utils.set_random_seed(1)
        with strategy.scope():
            model = many_layers(each)
            trips.clear()
            results.append(train(model, ids=inputs))
    assert trips == [False, True] * 3
    assert results[0] == results[1]
    for name in store:
        assert contents(remote[name]) == contents(store[name])


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function], ids=["graph", "eager"])
def test_a_lookup_waits_for_the_rows_and_the_steps_before_it(store, remote, wrap):
    def run(table):
        layer, optimizer = Embedding(table), keras.optimizers.SGD()
        optimizer.build([layer.anchor])

        @wrap
        def program(ids):
            with tf.GradientTape() as tape:
                first = layer(ids)
                second = layer(tf.argmax(first, -1))
                loss = tf.reduce_sum(first * second)
            optimizer.apply(tape.gradient(loss, [layer.anchor]), [layer.anchor])
            return first, second, layer(ids), layer(ids[:0])

        return [each.numpy().tolist() for each in program(tf.constant(IDS))]

    ours = run(filled(remote))
    assert ours == run(filled(store)) and ours[0] != ours[2]


@needs_saving
def test_every_save_names_a_version_on_each_server(store, remote, servers, tmp_path):
    model = embtier.keras.convert(model_on(plain(name="t")), remote, embtier.Adam(lr=0.1))
    train(model)
    saved, weights, checkpoint = (
        contents(remote["t"]),
        model.get_weights(),
        tf.train.Checkpoint(model),
    )
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    path = checkpoint.save(tmp_path / "checkpoint")
    train(model)
    later = contents(remote["t"])
    for restore in (
        lambda: model.set_weights(weights),
        lambda: model.load_weights(tmp_path / "m.weights.h5"),
        lambda: checkpoint.restore(path),
    ):
        restore()
        assert contents(remote["t"]) == saved != later
        train(model)
        assert contents(remote["t"]) == later  # So Adam's state came back too.
    with embtier.connect(servers) as other:
        embtier.keras.load_model(tmp_path / "m.keras", other)
        assert contents(other["t"]) == saved
    with pytest.raises(ValueError, match=r"embtier\.connect"):
        embtier.keras.load_model(tmp_path / "m.keras", store)

    weights.clear()  # Or it would keep its version.
    assert len(embtier.keras.prune_versions(remote, tmp_path / "m.keras")) == 2
    with pytest.raises(ValueError, match="version"):
        model.load_weights(tmp_path / "m.weights.h5")
    model_on(Embedding(filled(store, embtier.Adam(lr=0.1)))).save(tmp_path / "local.keras")
    with pytest.raises(ValueError, match="embtier reshard"):
        embtier.keras.load_model(tmp_path / "local.keras", remote)


@needs_saving
def test_backups_keep_one_version(remote, tmp_path):
    counts = []
    count = keras.callbacks.LambdaCallback(lambda *_: counts.append(len(remote.versions)))
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    model = keras.Sequential([keras.Input((3,), dtype="int64"), EmbeddingBag(filled(remote))])
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(IDS, LABELS.repeat(DIM, 1), epochs=3, callbacks=[count, backup], verbose=0)
    assert counts == [0, 1, 1] and not remote.versions


def test_a_worker_does_not_wait_for_a_server_that_is_down(tmp_path, monkeypatch):
    embtier.open(tmp_path / "store").close()
    server = Server(tmp_path / "store", ["--writable"], tmp_path / "log", {})
    try:
        own = embtier.connect([f"127.0.0.1:{server.port}"])
        tables = [own.create_table("t", DIM), _portable._connect(own._arguments)["t"]]
    finally:
        server.kill()
    for table, waits in zip(tables, (True, False), strict=True):
        delays = []
        monkeypatch.setattr(_servers, "time", SimpleNamespace(sleep=delays.append))
        with pytest.raises(ConnectionError, match=str(server.port)):
            table.lookup([1])
        assert any(delays) == waits
