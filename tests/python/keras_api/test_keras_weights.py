"""get_weights and set_weights carry the tables, and hold disk only for as long as they must."""

import copy
import io
import pickle

import keras
import numpy as np
import pytest
from keras_twins import IDS, filled, head, model_on, needs_saving, state, train

import embtier
from embtier.keras import Embedding, convert

pytestmark = needs_saving

ADAM = embtier.Adam(lr=0.1)


def stepped(store, names="ab"):
    """Return a model on two tables that have optimizer state, and a function that steps both."""
    tables = [filled(store, ADAM, name) for name in names]

    def step():
        for table in tables:
            table.apply(IDS + table.step, np.ones((*IDS.shape, table.dim)))

    step()
    return model_on(*map(Embedding, tables)), step


def states(store):
    return [state(table) for table in store.tables.values()]


def test_early_stopping_gives_the_best_epoch_as_on_a_stock_layer(store):
    """The labels are noise, so the first epoch is the best. The cache holds a tenth of the rows."""
    rng = np.random.default_rng(0)
    start = rng.uniform(-0.1, 0.1, (41_000, 64)).astype(np.float32)
    ids, labels = rng.integers(0, len(start), (2048, 3)), rng.normal(size=(2048, 1))

    def run(change):
        layer = keras.layers.Embedding(*start.shape, weights=[start], name="items")
        model = change(keras.Sequential([layer, keras.layers.Flatten(), head()]))
        model.compile(keras.optimizers.SGD(0.05), "mse")
        callbacks = [
            keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
            keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
        ]
        # Validation wants the opposite of what training does, once the head has settled.
        checked = ids, -labels
        fit = model.fit(ids, labels, 256, 20, 0, callbacks, validation_data=checked, shuffle=False)
        losses = fit.history["val_loss"]
        assert model.evaluate(*checked, 256, 0) == pytest.approx(min(losses), rel=1e-6)
        assert np.argmin(losses) == len(losses) - 3
        return losses, np.array(layer(np.arange(len(start))))

    ours, stock = run(lambda model: convert(model, store, embtier.SGD(lr=0.05))), run(lambda m: m)
    assert ours[0] == pytest.approx(stock[0], rel=1e-5)
    assert np.abs(stock[1] - start).max() > 1e-3
    np.testing.assert_allclose(ours[1], stock[1], atol=1e-6)
    assert store.stats()["tiers"]["dram"]["rows"] <= len(start) / 10


@pytest.mark.parametrize("on_disk", [True, False])
def test_set_weights_restores_rows_and_optimizer_state_and_no_other_table(tmp_path, on_disk):
    with embtier.open(tmp_path if on_disk else None, dram="4MiB") as store:
        model, step = stepped(store)
        other = filled(store, name="other")
        history = []
        for _ in range(3):
            history.append((model.get_weights(), states(store)[:2]))
            step()
        other.remove([1])
        for weights, expected in history[1], history[0], history[2]:
            model.set_weights(weights)
            assert states(store)[:2] == expected and 1 not in other
        assert not on_disk or len(store.versions) == 3


def test_weights_that_are_never_saved_hold_no_version_and_commit_nothing(store):
    model, step = stepped(store)
    commit = store.commit(b"line 1000")
    for _ in range(5):
        step()
        weights = model.get_weights()
        copies = copy.deepcopy(weights), [each.copy() for each in weights]
        assert sum(each.size for each in weights) and repr(weights)
        assert len(store.versions) == 1
    del weights
    assert len(store.versions) == 1
    del copies
    assert not store.versions
    with embtier.open(store.path, readonly=True) as reader:
        assert (reader.stats()["commit"], reader.meta, reader["a"].step) == (
            commit,
            b"line 1000",
            1,
        )


def through_npz(weights):
    np.savez(file := io.BytesIO(), *weights)
    return list(np.load(io.BytesIO(file.getvalue())).values())


@pytest.mark.parametrize(
    "save",
    [
        lambda weights: pickle.loads(pickle.dumps(weights)),
        through_npz,
        lambda weights: [np.reshape(each.tolist(), each.shape) for each in weights],
    ],
    ids=["pickle", "npz", "lists"],
)
def test_weights_that_were_saved_load_after_a_crash(store, save):
    model, step = stepped(store)
    store.commit()
    step()
    expected, weights = states(store), save(model.get_weights())
    assert all(type(each) is np.ndarray for each in weights)
    store.abandon()
    with embtier.open(store.path) as reopened:
        assert states(reopened) != expected
        model_on(Embedding(reopened["a"]), Embedding(reopened["b"])).set_weights(weights)
        assert states(reopened) == expected


def test_weights_go_into_a_model_on_other_tables(store, tmp_path):
    model, step = stepped(store)
    expected, weights = states(store), model.get_weights()
    step()
    clone = keras.models.clone_model(model)
    clone.set_weights(weights)
    assert [state(each.table) for each in clone.layers if hasattr(each, "table")] == expected

    def renamed(**options):
        tables = [store.create_table(f"{len(store.tables)}", 4, ADAM, **options) for _ in "ab"]
        return model_on(*map(Embedding, tables))

    with pytest.raises(embtier.MismatchError, match="seed .* saved options"):
        renamed().set_weights(weights)
    target = store.create_table("target", 4, embtier.Adam(lr=0.5), seed=store["a"].seed)
    Embedding(target).set_weights(weights[:2])
    assert state(target) == expected[0] != state(store["a"])


def test_a_reader_gives_its_weights_and_takes_only_those(store):
    model, step = stepped(store)
    store.commit()
    expected = states(store)
    step()
    with embtier.open(store.path, readonly=True) as reader:
        served = model_on(Embedding(reader["a"]), Embedding(reader["b"]))
        with pytest.raises(embtier.MismatchError, match="read-only"):
            served.set_weights(model.get_weights())
        served.set_weights(weights := served.get_weights())
    model.set_weights(weights)
    assert states(store) == expected


def test_averaged_weights_raise_and_change_nothing(store):
    model, step = stepped(store)
    first = model.get_weights()
    step()
    train(model)
    second, before = model.get_weights(), (states(store), model(IDS))
    with pytest.raises(TypeError, match="cannot be averaged"):
        [(a + b) / 2 for a, b in zip(first, second, strict=True)]
    with pytest.raises(embtier.MismatchError, match="cannot be averaged"):
        model.set_weights([np.mean(pair, 0) for pair in zip(first, second, strict=True)])
    assert states(store) == before[0] and np.array_equal(model(IDS), before[1])
