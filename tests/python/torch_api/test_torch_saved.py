"""What a release saved loads. `start` made the files of 0.1, and `write_texts` those of 0.2.

They must never change.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import embtier

SAVED = Path(__file__).parents[1] / "saved/torch"
SAVED_2 = SAVED.parent / "0.2/torch"
IDS = torch.tensor([[-5, 2**40]])


def objects(store):
    table = store.create_table("t", 2, embtier.SGD(0.5), embtier.Constant(1), exist_ok=True)
    model = nn.Sequential(embtier.torch.EmbeddingBag(table, mode="sum"))
    return {"model": model, "sparse": embtier.torch.Optimizer(model)}


def step(model, sparse):
    model(IDS).sum().backward()
    sparse.step()


def start(directory):
    checkpoints = embtier.torch.Checkpoints(directory)
    with checkpoints.open_store() as store:
        state = objects(store)
        step(**state)
        state["sparse"].param_groups[0]["lr"] = 0.125
        checkpoints.save(**state, epoch=7)


def test_an_old_checkpoint_resumes(tmp_path):
    checkpoints = embtier.torch.Checkpoints(shutil.copytree(SAVED, tmp_path / "run"))
    with checkpoints.open_store() as store:
        state = objects(store)
        assert checkpoints.load(**state) == {"epoch": 7}
        step(**state)
        assert store["t"].lookup(IDS[0].numpy()).tolist() == [[1 - 0.5 - 0.125] * 2] * 2
        assert store["t"].step == 2
        checkpoints.save(**state, epoch=8)
    for number, steps in (2, 2), (1, 1), (2, 2):
        with checkpoints.open_store(number) as store:
            assert checkpoints.load(**objects(store)) == {"epoch": 6 + number}
            assert store["t"].step == steps


def test_an_old_state_dict_loads_while_the_store_holds_its_rows(tmp_path):
    saved = torch.load(SAVED / "checkpoint-000001/state.pt")["objects"]["model"]
    with embtier.open(shutil.copytree(SAVED / "live", tmp_path / "store")) as store:
        state = objects(store)
        state["model"].load_state_dict(saved)
        step(**state)
        with pytest.raises(RuntimeError, match="step 2, not 1"):
            state["model"].load_state_dict(saved)


def text_model(store):
    options = {"key_type": "text", "max_rows": 100, "exist_ok": True}
    table = store.create_table("t", 2, embtier.SGD(0.5), embtier.Constant(1), **options)
    model = nn.Sequential(embtier.torch.EmbeddingBag(table, mode="sum"), nn.Linear(2, 1, False))
    nn.init.constant_(model[1].weight, 2)
    return model


def write_texts(directory):
    """The row of "007" is [0, 0] in the checkpoint, [3, 4] in the rest, and [5, 6] in the store."""
    checkpoints = embtier.torch.Checkpoints(directory / "run")
    with checkpoints.open_store() as store, embtier.open(None) as memory:
        model, carried = text_model(store), text_model(memory)
        store["t"].apply(["007"], [[2, 2]])
        checkpoints.save(model=model, epoch=7)
        for name, each in ("version.pt", model), ("carried.pt", carried):
            each[0].table.upsert(["007"], [[3, 4]])
            torch.save(each.state_dict(), directory / name)
        embtier.torch.export(model, ([["007", "a"], ["b"]],), directory / "bundle")
        store["t"].upsert(["007"], [[5, 6]])


def rows(store):
    return {text: row.tolist() for text, row in zip(*store["t"].export(), strict=True)}


def test_a_checkpoint_of_format_2_resumes_unless_its_layout_is_newer(tmp_path):
    run = shutil.copytree(SAVED_2 / "run", tmp_path / "run")
    checkpoints = embtier.torch.Checkpoints(run)
    with checkpoints.open_store() as store:
        assert checkpoints.load(model=text_model(store)) == {"epoch": 7}
        assert (rows(store), store["t"].step) == ({"007": [0, 0]}, 1)
    (run / "embtier-checkpoints").write_text("2")
    with pytest.raises(embtier.UnsupportedError, match="upgrade"):
        embtier.torch.Checkpoints(run)


@pytest.mark.parametrize("file", ["version.pt", "carried.pt"])
def test_a_state_dict_of_format_2_loads_unless_it_is_newer(tmp_path, file):
    saved = torch.load(SAVED_2 / file)
    with embtier.open(shutil.copytree(SAVED_2 / "run/live", tmp_path / "store")) as store:
        model, commit = text_model(store), store.stats()["commit"]
        model.load_state_dict(saved)
        assert rows(store) == {"007": [3, 4]}
        # Only a rollback commits. Had the digest of the options changed, the rows would be copied.
        assert (store.stats()["commit"] > commit) == (file == "version.pt")
        saved["0.anchor0"][len("embtier rows ")] = ord("2")
        with pytest.raises(embtier.UnsupportedError, match="format 2.*upgrade"):
            model.load_state_dict(saved)


def test_an_old_bundle_runs_unless_its_runtime_is_unknown(tmp_path):
    pytest.importorskip("onnxruntime")
    with embtier.load_bundle(SAVED_2 / "bundle") as bundle:
        assert np.array_equal(bundle([["7"], ["007", "007"], []]), [[4], [28], [0]])
    (tmp_path / "bundle.json").write_text(json.dumps(bundle.description | {"runtime": "next"}))
    with pytest.raises(embtier.UnsupportedError, match="'next'.*upgrade"):
        embtier.load_bundle(tmp_path)
