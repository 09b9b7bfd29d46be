"""Tables move between real TFRA and embtier, and their training goes on as it would have."""

import os
import subprocess

import numpy as np
import pytest

import embtier
from embtier._c import installed_file

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("tf_keras")
de = pytest.importorskip("tensorflow_recommenders_addons").dynamic_embedding

DIM = 8
KEYS = np.sort(np.random.default_rng(3).integers(-(2**63), 2**63, 400))
legacy = keras.optimizers.legacy

# With an eps that is too small to matter, for Keras and PyTorch add it at different places.
OPTIMIZERS = {
    "adagrad": (lambda: legacy.Adagrad(0.1), "--lr 0.1"),
    "adam": (lambda: legacy.Adam(0.1, epsilon=1e-12), "--optimizer adam,lr=0.1,eps=1e-12"),
    "newadam": (
        lambda: keras.optimizers.Adam(0.1, epsilon=1e-12),
        "--optimizer adam,lr=0.1,eps=1e-12",
    ),
    "ftrl": (
        lambda: legacy.Ftrl(0.1, l1_regularization_strength=0.2),
        "--optimizer ftrl,lr=0.1,l1=0.2",
    ),
    "momentum": (lambda: legacy.SGD(0.1, momentum=0.8), "--optimizer sgd,lr=0.1,momentum=0.8"),
    "newmomentum": (lambda: keras.optimizers.SGD(0.1, 0.8), "--optimizer sgd,lr=0.1,momentum=0.8"),
    "v1momentum": (lambda: tf.compat.v1.train.MomentumOptimizer(0.1, 0.9), "--lr 0.1"),
    "rmsprop": (
        lambda: legacy.RMSprop(0.1, momentum=0.9, epsilon=1e-12, centered=True),
        "--optimizer rmsprop,lr=0.1,eps=1e-12",
    ),
}


def embtier_program(*arguments):
    subprocess.run([installed_file("bin/embtier"), *map(str, arguments)], check=True)


def batch(step):
    random = np.random.default_rng(step)
    return random.choice(KEYS, 150, replace=False), random.normal(size=(150, DIM)).astype("f4")


class Model:
    def __init__(self, name, shards, optimizer):
        self.layer = de.keras.layers.Embedding(
            DIM, name=name, devices=["CPU:0"] * shards, initializer=keras.initializers.Zeros()
        )
        self.optimizer = de.DynamicEmbeddingOptimizer(optimizer)

    def train(self, keys, gradients):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self.layer(tf.constant(keys)) * gradients)
        weights = self.layer.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    def variables(self):
        # get_slot_variables refuses tf_keras's legacy optimizers.
        return [self.layer.params, *self.layer.shadow._optimizer_vars.value]

    def rows(self):
        keys, rows = (array.numpy() for array in self.layer.params.export())
        return np.sort(keys), rows[np.argsort(keys)]


def train_both(model, store_path, steps):
    with embtier.open(store_path) as store:
        for step in steps:
            model.train(*batch(step))
            store["t"].apply(*batch(step))
        keys, rows = store["t"].export()
    np.testing.assert_array_equal(keys, model.rows()[0])
    np.testing.assert_allclose(rows, model.rows()[1], rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_dump_imports_and_training_goes_on_as_in_tfra(name, tmp_path):
    make_optimizer, flags = OPTIMIZERS[name]
    model = Model(f"dumped_{name}", 3, make_optimizer())
    for step in range(4):
        model.train(*batch(step))
    for variable in model.variables():
        variable.save_to_file_system(str(tmp_path / "dump"))

    flags = [*flags.split(), "--step", 4, "--initializer", "constant"]
    embtier_program("import", tmp_path / "s", "t", tmp_path / "dump", *flags)
    with embtier.open(tmp_path / "s", readonly=True) as store:
        for ours, theirs in zip(store["t"].export(), model.rows(), strict=True):
            assert ours.tobytes() == theirs.tobytes()
    train_both(model, tmp_path / "s", range(4, 8))


@pytest.mark.parametrize(
    "name, optimizer, shards",
    [
        ("adam", embtier.Adam(lr=0.1, eps=1e-12), 1),
        ("momentum", embtier.SGD(lr=0.1, momentum=0.8), 3),
    ],
)
def test_tfra_loads_an_export_and_trains_on(name, optimizer, shards, tmp_path):
    with embtier.open(tmp_path / "s") as store:
        table = store.create_table(
            "t", dim=DIM, optimizer=optimizer, initializer=embtier.Constant(0)
        )
        for step in range(4):
            table.apply(*batch(step))
        expected = table.export()

    layer = f"loaded_{name}"
    names = "--name", f"{layer}-parameter"
    embtier_program("export", tmp_path / "s", "t", tmp_path / "out", "--format", "tfra", *names)

    model = Model(layer, shards, OPTIMIZERS[name][0]())
    model.train(KEYS[:0], np.zeros((0, DIM), "f4"))  # This makes the slots.
    model.optimizer.iterations.assign(4)
    for variable in model.variables():
        variable.load_from_file_system_with_restore_function(str(tmp_path / "out"))
    for ours, theirs in zip(expected, model.rows(), strict=True):
        assert ours.tobytes() == theirs.tobytes()
    train_both(model, tmp_path / "s", range(4, 8))


def test_a_dump_of_other_types_imports(tmp_path):
    keys, rows = batch(0)[0].astype(np.int32), batch(0)[1]
    variable = de.get_variable("scope/narrow", tf.int32, tf.float32, DIM, initializer=0.0)
    variable.upsert(keys, rows)
    variable.save_to_file_system(str(tmp_path / "dump"))
    flags = "--name", "scope/narrow", "--key-type", "int32"
    embtier_program("import", tmp_path / "s", "t", tmp_path / "dump", *flags)
    with embtier.open(tmp_path / "s", readonly=True) as store:
        assert store["t"].lookup(keys).tobytes() == rows.tobytes()
