"""A release's checkpoint resumes. `start` made it, and it must never change."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import embtier

SAVED = Path(__file__).parents[1] / "saved/torch"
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
