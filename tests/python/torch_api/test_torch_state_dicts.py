"""A state dict brings back rows and optimizer state to the bit, and holds disk only once saved."""

import bz2
import copy
import gc
import gzip
import io
import lzma
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from twins import Model, draw, same_model, twins

import embtier
from embtier.torch import EmbeddingBag, Optimizer, prune_versions, saved_versions

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")  # One process saves alone.


@pytest.fixture(autouse=True)
def _in_a_new_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(store, name="t", optimizer=None, **options):
    table = store.create_table(name, 64, optimizer or embtier.Adam(), exist_ok=True, **options)
    return nn.Sequential(EmbeddingBag(table), nn.Linear(64, 1))


def learn(model, seed=0, keys=5000):
    """Step about 2,500 rows, which is more than the cache of the `store` fixture holds."""
    ids = torch.randint(keys, (50, 70), generator=torch.Generator().manual_seed(seed))
    model(ids).sum().backward()
    Optimizer(model).step()
    return model


def bits(model):
    table = model[0].table
    keys, rows = table.export(state=True, stored=True)
    return keys.tobytes(), rows.tobytes(), table.step, table.info()["waiting_keys"]


def disk_bytes(store):
    return sum(path.stat().st_blocks * 512 for path in Path(store.path).rglob("*"))


def by_safetensors(state, model):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(state, "file")
    return lambda: model.load_state_dict(safetensors.load_file("file"))


def by_torch_save(state, model):
    torch.save(state, "file")
    return lambda: model.load_state_dict(torch.load("file", weights_only=True))


def by_dcp(state, model, save=dcp.save):
    save(state, checkpoint_id="file")

    def load():
        state = get_model_state_dict(model)
        dcp.load(state, checkpoint_id="file")
        set_model_state_dict(model, state)
        del state
        gc.collect()  # PyTorch 2.5 leaves the dict in a cycle.

    return load


def by_async_dcp(state, model):
    return by_dcp(state, model, lambda *a, **options: dcp.async_save(*a, **options).result())


def by_a_cast_copy(state, model):
    return by_torch_save(
        {k: v.detach().cpu().half() for k, v in copy.deepcopy(state).items()}, model
    )


def through(convert):
    def save(state, model):
        plain = {key: convert(each) for key, each in state.items()}
        return lambda: model.load_state_dict({k: torch.as_tensor(v) for k, v in plain.items()})

    return save


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "save",
    [
        *(by_torch_save, by_safetensors, by_dcp, by_async_dcp, by_a_cast_copy),
        through(lambda each: pickle.loads(pickle.dumps(each))),
        through(lambda each: each.numpy()),
        through(lambda each: each.data.tolist()),
        through(torch.tensor),
        through(lambda each: torch.empty_like(each).copy_(each)),
    ],
)
def test_whatever_saves_a_state_dict_keeps_its_rows(store, save):
    model = learn(build(store, admit_after=2))
    expected, load = bits(model), save(model.state_dict(), model)
    learn(model, 1)
    continued = bits(model)
    store["t"].remove(range(100))
    for _ in range(2):
        load()
        assert bits(model) == expected and len(store.versions) == 1
    assert bits(learn(model, 1))[0] == continued[0]


def test_training_from_a_state_dict_matches_the_stock_layers(store):
    plain, ours = twins(store, embtier.Adagrad(lr=0.1, initial_accumulator_value=0, eps=1e-10))
    batches = [draw() for _ in range(9)]
    for model in plain, ours:
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
        optimizer = optimizer if model is plain else Optimizer(model, dense=optimizer)
        for step, ids in enumerate(batches):
            if step == 3:
                best = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            if step == 6:
                model.load_state_dict(best[0])
                optimizer.load_state_dict(best[1])
            optimizer.zero_grad()
            model(ids).backward()
            optimizer.step()
    same_model(ours, plain)
    assert len(store.versions) == 1  # One version serves all the layers.
    del best
    assert not store.versions


def test_state_dicts_that_are_never_saved_leave_the_disk_level(store):
    model, sizes = build(store), []
    for call in range(1000):
        if call % 20 == 0:
            learn(model, call, keys=200)
        state = {key: each.clone() for key, each in model.state_dict().items()}
        assert all(each.numel() and each.shape and repr(each.dtype) for each in state.values())
        sizes += [disk_bytes(store)] * (call % 20 == 0)
    del state
    assert not store.versions
    assert max(sizes[25:]) < 1.5 * max(sizes[:25])


def test_a_state_dict_leaves_the_commit_that_a_crash_reopens():
    store = embtier.open("store")
    model = learn(build(store))
    store.commit(b"line 1000")
    committed = bits(model)
    saved = bits(learn(model, 1))
    torch.save(model.state_dict(), "file")
    unsaved = model.state_dict()
    with embtier.open(shutil.copytree("store", "crashed")) as crashed:
        assert (bits(build(crashed)), crashed.meta) == (committed, b"line 1000")
        assert len(crashed.versions) == 1
        build(crashed).load_state_dict(torch.load("file"))
        assert bits(build(crashed)) == saved
    del unsaved
    store.abandon()


def test_a_state_dict_outlasts_its_store():
    with embtier.open("store") as store:
        model = learn(build(store))
        expected, saved_later, never_saved = bits(model), model.state_dict(), model.state_dict()
        learn(model, 1)
    torch.save(saved_later, "file")
    del saved_later, never_saved
    with embtier.open("store", mode="overwrite") as store:
        model = build(store)
        assert len(store.versions) == 1
        model.load_state_dict(torch.load("file"))
        assert bits(model) == expected


def test_a_load_leaves_the_tables_of_other_models(store):
    first, second = learn(build(store, "first")), learn(build(store, "second"))
    state, expected = first.state_dict(), bits(learn(second, 1))
    first.load_state_dict(state)
    assert bits(second) == expected


def test_a_destination_that_is_used_again_gets_the_later_rows(store):
    model, both = learn(build(store)), {}
    model.state_dict(destination=both, prefix="old.")
    expected = bits(learn(model, 1))
    model.state_dict(destination=both, prefix="new.")
    learn(model, 2).load_state_dict({k[4:]: v for k, v in both.items() if k.startswith("new.")})
    assert bits(model) == expected


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("source, target", [("a", "b"), ("a", None), (None, "b"), (None, None)])
def test_rows_are_copied_into_another_store(source, target, dtype):
    with embtier.open(source) as first, embtier.open(target) as second:
        model = learn(build(first, dtype=dtype))
        expected, file = bits(model), io.BytesIO()
        weights = first["t"].lookup(range(5100)).tobytes()
        torch.save(model.state_dict(), file)
        learn(model, 1)
        other = learn(build(second, dtype=dtype), 2)
        served = build(second, "served", embtier.SGD(), seed=first["t"].seed)
        for each in other, served:
            each.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert bits(other) == expected
        trained = first["t"].lookup(range(5100)).tobytes()
        if dtype == "float32":
            assert second["served"].lookup(range(5100)).tobytes() == weights != trained
        keys, rows = second["t"].export()
        assert second["served"].lookup(keys).tobytes() == rows.tobytes()


def test_a_table_with_another_rate_keeps_it(store):
    state, expected = (model := learn(build(store))).state_dict(), bits(model)
    store.drop_table("t")
    model = build(store, optimizer=embtier.Adam(lr=0.5))
    model.load_state_dict(state)
    assert bits(model) == expected and store["t"].optimizer.lr == 0.5


def test_a_converted_model_loads_into_tables_of_other_names(store):
    plain, ours = twins(store)
    other = embtier.torch.convert(nn.Sequential(Model()), store, embtier.SGD())[0]
    other.load_state_dict(ours.state_dict())
    same_model(other, plain)


def test_a_readonly_store_is_checked_against_the_saved_rows(store):
    model = learn(build(store))
    torch.save(model.state_dict(), "file")
    store.commit()
    with embtier.open(store.path, readonly=True) as reader:
        build(reader).load_state_dict(torch.load("file"))
        of_reader = build(reader).state_dict()
        build(reader).load_state_dict(of_reader)
        with embtier.open(None) as other:
            build(other).load_state_dict(of_reader)
            assert bits(build(other)) == bits(model)
        store["t"].upsert(store["t"].export()[0][-1:], torch.ones(1, 64))
        store.commit()
        reader.refresh()
        with pytest.raises(RuntimeError, match="read-only; build the model on .*version='state-"):
            build(reader).load_state_dict(torch.load("file"))
        with pytest.raises(RuntimeError, match="other weights"):
            build(reader).load_state_dict(of_reader)
    with embtier.open(store.path, version=saved_versions(store, "file")[0]) as reader:
        build(reader).load_state_dict(torch.load("file"))


def test_a_tag_that_has_moved_is_not_taken_for_the_saved_rows(store):
    model = learn(build(store))
    store.tag("best")
    with embtier.open(store.path, version="best") as reader:
        state = build(reader).state_dict()
    learn(model, 1).load_state_dict(state)
    assert store["t"].step == 1
    learn(model, 1)
    store.tag("best")
    with pytest.raises(RuntimeError, match="step 2, not 1"):
        model.load_state_dict(state)


def test_a_checkpoint_moves_to_another_machine():
    with embtier.open("here") as store:
        model = learn(build(store))
        expected = bits(model)
        torch.save(model.state_dict(), "file")
        learn(model, 1)
        (version,) = saved_versions(store, "file")
    with embtier.open("here", version=version) as store:
        store.snapshot("there")
    shutil.rmtree("here")
    with embtier.open("there") as store:
        model = learn(build(store), 2)
        model.load_state_dict(torch.load("file"))
        assert bits(model) == expected
    with embtier.open("empty") as store, pytest.raises(RuntimeError, match=f"{version}.*snapshot"):
        build(store).load_state_dict(torch.load("file"), strict=False)


def test_the_space_of_a_deleted_checkpoint_returns(store):
    model = build(store)
    assert prune_versions(store, "run") == []  # A trainer makes the folder at its first save.
    Path("run").mkdir()
    for epoch in range(4):
        torch.save(learn(model).state_dict(), f"run/{epoch}")
    expected, in_memory = bits(model), learn(model).state_dict()
    store.tag("mine")
    for epoch in range(3):
        Path(f"run/{epoch}").unlink()
    with pytest.raises(FileNotFoundError, match="correct the path"):
        prune_versions(store, "rnu")
    store.compact()
    before = disk_bytes(store)
    assert len(prune_versions(store, ".")) == 3 and "mine" in store.versions
    store.compact()
    assert disk_bytes(store) < before - 3 * len(store["t"]) * 64 * 4
    model.load_state_dict(in_memory)
    model.load_state_dict(torch.load("run/3"))
    assert bits(model) == expected


def test_what_cannot_be_loaded_is_refused_with_a_remedy(store):
    plain, ours = twins(store)
    state = ours.state_dict()
    tables = ["item.anchor0", "history.anchor0", "tags.anchor0"]
    assert list(state) == ["attention", *tables, "head.weight", "head.bias"]
    model = learn(build(store))
    for bad, words in [
        ({k: v for k, v in state.items() if k != "tags.anchor0"}, "Missing.*tags.anchor0"),
        (state | {"tags.anchor1": state["tags.anchor0"]}, "Unexpected.*tags.anchor1"),
        (state | {"tags.anchor0": model.state_dict()["0.anchor0"]}, "size mismatch.*dim 64"),
        (state | {"tags.anchor0": state["tags.anchor0"][:40]}, "not a reference"),
        ({k: v * 0.5 for k, v in state.items()}, "not a reference.*to_dense"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            ours.load_state_dict(bad)
    with pytest.raises(RuntimeError, match="cannot load dense weights"):
        ours.load_state_dict(plain.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=f"untrained ids.*seed={store['t'].seed}"):
        build(store, "other").load_state_dict(model.state_dict())
    with embtier.open(None) as memory:
        with pytest.raises(RuntimeError, match="wait for admission; give embtier.open a directory"):
            learn(build(memory, admit_after=2)).state_dict()
        with pytest.raises(RuntimeError, match="wait for admission cannot be copied"):
            build(memory, admit_after=2).load_state_dict(model.state_dict())


def test_pruning_keeps_the_versions_of_compressed_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(embtier._versions, "_READ_BYTES", 30)
    with embtier.open(tmp_path / "store") as store:
        layer = embtier.torch.Embedding(store.create_table("items", 1))
        for module in gzip, bz2, lzma:
            with module.open(tmp_path / module.__name__, "wb") as file:
                torch.save(layer.state_dict(), file)
        archive = zipfile.ZipFile(tmp_path / "zip", "w", zipfile.ZIP_DEFLATED)
        with archive, archive.open("model.pt", "w") as file:
            torch.save(layer.state_dict(), file)
        (tmp_path / "cut short").write_bytes((tmp_path / "gzip").read_bytes()[:40])
        assert len(embtier.torch.saved_versions(store, tmp_path)) == 4


def test_an_average_of_state_dicts_says_what_to_average(tmp_path):
    with embtier.open(tmp_path) as store:
        layer = embtier.torch.Embedding(store.create_table("items", 1))
        one, other = (layer.state_dict()["anchor0"] for _ in range(2))
        with pytest.raises(RuntimeError, match="to average.*to_dense"):
            layer.load_state_dict({"anchor0": one * 0.75 + other * 0.25})
