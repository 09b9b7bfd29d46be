"""Each way to save a model carries its tables, or says that it cannot."""

import copy
import shutil
import signal

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_resumable import run
from keras_twins import DIM, IDS, filled, model_on, needs_saving, plain, state, train

import embtier
from embtier.keras import Embedding, EmbeddingBag, prune_versions, saved_versions

pytestmark = needs_saving

UNSEEN = IDS + 20  # In part.


def trained(store, optimizer="adam", **options):
    table = filled(store, embtier.Adam(lr=0.1))
    model = model_on(Embedding(table, **options), Embedding(table, **options))
    train(model, optimizer)
    return model, table


def tables_of(model):
    return {each.table for each in model._flatten_layers() if hasattr(each, "table")}


WAYS = {
    "weights": (
        lambda model, path: model.save_weights(path / "m.weights.h5"),
        lambda model, path: model.load_weights(path / "m.weights.h5"),
    ),
    "keras": (
        lambda model, path: model.save(path / "m.keras"),
        lambda model, path: model.load_weights(path / "m.keras"),
    ),
    "checkpoint": (
        lambda model, path: tf.train.Checkpoint(model=model).write(path / "c"),
        lambda model, path: tf.train.Checkpoint(model=model).read(path / "c").assert_consumed(),
    ),
}


@pytest.mark.parametrize("save_rows", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_a_load_goes_back_to_the_saved_bits(store, tmp_path, way, save_rows):
    save, load = WAYS[way]
    model, table = trained(store, save_rows=save_rows)
    store.commit(b"line 1000")
    committed = state(table)
    train(model)
    save(model, tmp_path)
    with embtier.open(store.path, readonly=True) as after_a_crash:
        assert (after_a_crash.meta, state(after_a_crash["t"])) == (b"line 1000", committed)
    assert saved_versions(store, tmp_path) == list(store.versions)
    assert len(store.versions) == (not save_rows)
    saved = state(table)
    losses, later = train(model, ids=UNSEEN), state(table)
    load(model, tmp_path)
    assert state(table) == saved != later
    assert (train(model, ids=UNSEEN), state(table)) == (losses, later)


def test_a_save_in_the_middle_of_an_accumulation_resumes(store, tmp_path):
    model, table = trained(store, keras.optimizers.SGD(gradient_accumulation_steps=2))
    model.save_weights(tmp_path / "m.weights.h5")
    losses, later = train(model, ids=UNSEEN), state(table)
    model.load_weights(tmp_path / "m.weights.h5")
    assert (train(model, ids=UNSEEN), state(table)) == (losses, later)


def test_load_model_gives_a_model_with_tables_of_its_own(store, tmp_path):
    table = store.create_table("t", DIM, embtier.Adam(lr=0.1), dtype="bfloat16", seed=2**64 - 1)
    rate = keras.optimizers.schedules.CosineDecay(0.1, 10)
    options = {"learning_rate": rate, "padding_idx": 3, "max_norm": 0.2}
    towers = [
        keras.Sequential([Embedding(table, **options)]),
        keras.Sequential([EmbeddingBag(table, "sqrtn", **options), keras.layers.RepeatVector(3)]),
    ]
    model = model_on(*towers)
    train(model, "adam", callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "m.keras")])
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    (own,), (copied,) = tables_of(loaded), tables_of(copy.deepcopy(model))
    assert len({table, own, copied}) == 3 and state(own) == state(copied) == state(table)
    assert train(loaded, ids=UNSEEN) == train(model, ids=UNSEEN)
    assert state(own) == state(table) != state(copied)


def test_a_shared_table_of_many_chunks_is_saved_once(store, tmp_path):
    model, table = trained(store)
    table.upsert(np.arange(150_000) << 20, np.ones((150_000, DIM)))
    model.save(tmp_path / "m.keras")
    assert 1 < (tmp_path / "m.keras").stat().st_size / len(state(table)[2]) < 1.5
    with embtier.open(tmp_path / "other", dram="1MiB") as other:
        loaded = embtier.keras.load_model(tmp_path / "m.keras", other)
        assert tables_of(loaded) == {other["t"]} and state(other["t"]) == state(table)


def test_a_file_that_names_a_version_loads_wherever_that_can_be_found(store, tmp_path):
    model, table = trained(store, save_rows=False)
    path, saved = tmp_path / "m.keras", state(table)
    model.save(path)
    train(model, ids=UNSEEN)
    (copied,) = tables_of(keras.saving.load_model(path))
    assert state(copied) == saved != state(table)
    store.commit()
    refused = pytest.raises(ValueError, match="read-only.*version='")
    with embtier.open(store.path, readonly=True) as reader, refused:
        embtier.keras.load_model(path, reader)

    (version,) = saved_versions(store, path)
    with embtier.open(store.path, version=version) as reader:
        embtier.keras.load_model(path, reader).save(tmp_path / "again.keras")
        reader.snapshot(tmp_path / "moved")
    store.close()
    shutil.rmtree(store.path)
    with embtier.open(tmp_path / "empty") as empty:
        with pytest.raises(ValueError, match="neither that store nor this one"):
            embtier.keras.load_model(path, empty)
        assert not empty.tables
    with embtier.open(tmp_path / "moved") as moved:
        for file in path, tmp_path / "again.keras":
            moved["t"].restrict(0)
            embtier.keras.load_model(file, moved)
            assert state(moved["t"]) == saved


def test_the_space_of_a_deleted_file_returns(store, tmp_path):
    model, table = trained(store, save_rows=False)
    pattern = str(tmp_path / "files/{epoch}.weights.h5")
    callback = keras.callbacks.ModelCheckpoint(pattern, save_weights_only=True)
    train(model, epochs=3, callbacks=[callback])
    last = state(table)
    (tmp_path / "files/1.weights.h5").unlink()
    oldest, *others = store.versions
    assert prune_versions(store, tmp_path / "files") == [oldest] and list(store.versions) == others
    for epoch in 2, 3:
        model.load_weights(pattern.format(epoch=epoch))
        assert table.step == 3 + 3 * epoch
    assert state(table) == last


def test_a_backup_holds_one_version_and_none_after_the_run(store, tmp_path):
    model, _ = trained(store, save_rows=False)
    counts = []
    callbacks = [
        keras.callbacks.BackupAndRestore(tmp_path / "backup"),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: counts.append(len(store.versions))),
    ]
    train(model, epochs=3, callbacks=callbacks)
    assert counts == [1, 1, 1] and not store.versions


@pytest.mark.parametrize("way", ["keras", "checkpoint"])
def test_a_table_too_big_for_a_format_stays_in_a_version(store, tmp_path, monkeypatch, way):
    monkeypatch.setattr("embtier.keras._rows.memory_bytes", lambda: 1000)
    save, load = WAYS[way]
    table = filled(store)
    model, saved = model_on(Embedding(table)), state(table)
    save(model, tmp_path)
    table.restrict(0)
    load(model, tmp_path)
    assert state(table) == saved and len(store.versions) == 1
    with embtier.open(None) as memory, pytest.raises(RuntimeError, match="open a directory"):
        save(model_on(Embedding(filled(memory))), tmp_path)


def test_a_loaded_model_goes_on_at_its_reduced_rate(store, tmp_path):
    model, table = trained(store)
    model.optimizer.learning_rate = 1e-4
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert train(loaded) == train(model)
    assert [state(each) for each in tables_of(loaded)] == [state(table)]


def test_a_model_whose_table_another_took_raises_until_it_is_loaded_again(store, tmp_path):
    model, table = trained(store)
    model.save(tmp_path / "first.keras")
    train(model)
    model.save(tmp_path / "second.keras")
    expected = model(IDS)
    embtier.keras.load_model(tmp_path / "second.keras", store)
    assert np.array_equal(model(IDS), expected)
    embtier.keras.load_model(tmp_path / "first.keras", store)
    with pytest.raises(embtier.ExistsError, match="store of its own"):
        model(IDS)
    model.load_weights(tmp_path / "second.keras")
    assert np.array_equal(model(IDS), expected)


def test_two_models_share_a_table_only_until_one_changes_it(store, tmp_path):
    model, _ = trained(store)
    model.save(tmp_path / "m.keras")
    loaded = embtier.keras.load_model(tmp_path / "m.keras", store)
    train(loaded)
    with pytest.raises(embtier.ExistsError, match="store of its own"):
        model(IDS)
    expected, weights = loaded(IDS), loaded.get_weights()
    model.load_weights(tmp_path / "m.keras")
    with pytest.raises(embtier.ExistsError, match="store of its own"):
        loaded(IDS)
    loaded.set_weights(weights)
    assert np.array_equal(loaded(IDS), expected)
    with pytest.raises(embtier.ExistsError, match="store of its own"):
        model(IDS)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_wrong_or_damaged_file_changes_no_row(store, tmp_path):
    model, table = trained(store)
    path, before = tmp_path / "m.weights.h5", state(table)
    other = filled(store, name="other")
    model_on(Embedding(other), Embedding(other)).save_weights(path)
    with pytest.raises(ValueError, match="seed .* optimizer Adam, not SGD"):
        model.load_weights(path)
    model_on(plain(), plain()).save_weights(path)
    with pytest.raises(ValueError, match="nothing for table 't'"):
        model.load_weights(path)
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        file["layers/embedding/rows/vars/chunk_0"][300] ^= 1
    with pytest.raises(ValueError, match="damaged"):
        model.load_weights(path)
    assert state(table) == before


def test_formats_that_cannot_hold_a_table_say_so(store, tmp_path):
    model, _ = trained(store)
    with pytest.raises(ValueError, match="SavedModel cannot hold"):
        model.export(str(tmp_path / "exported"), verbose=False)
    with pytest.raises(ValueError, match="SavedModel cannot hold"):
        tf.saved_model.save(model, tmp_path / "saved")
    with pytest.raises(TypeError, match="legacy .h5"):
        model.save(tmp_path / "m.h5")
    checkpoint = tf.train.Checkpoint(rows=model.layers[-4].rows.state)
    with pytest.raises(RuntimeError, match="inside tf.function"):
        tf.function(lambda: checkpoint.write(str(tmp_path / "c")))()
    with embtier.open(None) as memory, pytest.raises(RuntimeError, match="no path"):
        model_on(Embedding(filled(memory), save_rows=False)).save(tmp_path / "m.keras")


def test_a_save_that_fails_leaves_the_file_that_it_would_replace(store, tmp_path):
    model, table = trained(store)
    (folder := tmp_path / "files").mkdir()
    saves = {folder / "m.keras": model.save, folder / "m.weights.h5": model.save_weights}
    for _ in range(2):
        train(model, "adam")
        for path, save in saves.items():
            save(path)
    saved, files = state(table), {path: path.read_bytes() for path in saves}
    for path in saves:
        table.restrict(0)
        model.load_weights(path)
        assert state(table) == saved

    store.close()
    for path, save in saves.items():
        with pytest.raises(embtier.ClosedError):
            save(path)
    assert {path: path.read_bytes() for path in folder.iterdir()} == files


def test_a_killed_run_resumes_in_a_new_process_to_the_same_bits(killed, monkeypatch):
    process, directory = killed
    assert process.wait() == -signal.SIGKILL
    monkeypatch.chdir(directory)
    resumed, whole = run("killed"), run("whole")
    assert (resumed[0], whole[0]) == (2, 3) and resumed[1:] == whole[1:]
