"""Checkpoints bring all of a model back, or raise."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_resumable
from torch import nn
from twins import child_environment, ones, rows_of

import embtier
from embtier.torch import Checkpoints, Embedding, Optimizer

IDS = torch.tensor([[1, 2], [3, 999_999]])


def learn(model, ids=IDS):
    model(ids).sum().backward()
    Optimizer(model).step()


def test_a_killed_run_resumes_to_the_bits_of_an_uninterrupted_one(tmp_path):
    command = [sys.executable, torch_resumable.__file__, tmp_path / "killed"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=child_environment(), **pipes) as child:
        _, expected = torch_resumable.train(tmp_path / "whole")
        assert child.stdout.readline() == b"ready\n"
        with pytest.raises(embtier.LockedError):
            Checkpoints(tmp_path / "killed").open_store()
        child.kill()
    assert torch_resumable.train(tmp_path / "killed") == (101, expected)
    assert Checkpoints(tmp_path / "killed").numbers == [2, 3]


def advance(checkpoints, number=None, saves=1):
    """Step a row and a dense weight before each save. Return both as they were loaded."""
    with checkpoints.open_store(number) as store:
        table = store.create_table("t", 1, embtier.SGD(lr=1), embtier.Constant(0), exist_ok=True)
        model = nn.ModuleList([Embedding(table), nn.PReLU(init=0)])
        step = checkpoints.load(model=model).get("step", 0)
        loaded = step, -rows_of(table, 1).item(), model[1].weight.item()
        for later in range(step + 1, step + 1 + saves):
            learn(model[0], torch.tensor([0]))
            model[1].weight.data += 1
            checkpoints.save(model=model, step=later)
        return loaded


def test_the_last_few_are_kept_and_any_of_them_resumes(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=3)
    assert advance(checkpoints, saves=5) == (0, 0, 0)
    assert checkpoints.numbers == [3, 4, 5]
    with embtier.open(tmp_path / "live", readonly=True) as live:
        assert list(live.versions) == [f"checkpoint-00000{number}" for number in (3, 4, 5)]
    with checkpoints.open_store(4, readonly=True) as reader:
        assert (reader["t"].step, checkpoints.load()) == (4, {"step": 4})
    assert advance(checkpoints, 3) == (3, 3, 3)
    assert checkpoints.numbers == [4, 5, 6]
    assert advance(checkpoints, saves=0) == (4, 4, 4)
    with pytest.raises(embtier.NotFoundError, match=r"no checkpoint 2; it has \[4, 5, 6\]"):
        checkpoints.open_store(2)


@pytest.mark.parametrize("saves", [0, 1])
def test_work_that_was_committed_but_not_saved_is_kept_as_a_version(tmp_path, saves):
    checkpoints = Checkpoints(tmp_path, keep=2)
    if saves:
        advance(checkpoints)
    for value in 1, 2, 3:
        with checkpoints.open_store() as store:
            assert "new" not in store and store.meta == b""
            store.create_table("new", 1).upsert([5], [[value]])
            store.commit(b"mine")
    for _ in range(3):  # Opens that change nothing push no version out.
        with checkpoints.open_store() as store:
            unsaved = [name for name in store.versions if name.startswith("unsaved-")]
    for name, value in zip(unsaved, [2, 3], strict=True):
        with embtier.open(tmp_path / "live", version=name) as kept:
            assert (kept["new"].lookup([5]).item(), kept.meta) == (value, b"mine")
    assert advance(checkpoints) == (saves,) * 3


def test_a_later_load_brings_the_rows_back_too(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    with checkpoints.open_store() as store:
        model = Embedding(ones(store))
        checkpoints.save(model=model)
        learn(model)
        checkpoints.load(model=model)
        assert model(IDS).unique().tolist() == [1]


def test_one_checkpoint_moves_to_another_machine(tmp_path):
    here, there = Checkpoints(tmp_path / "here"), Checkpoints(tmp_path / "there", keep=1)
    advance(here, saves=3)
    shutil.copytree(here.directory / "checkpoint-000002", there.directory / "checkpoint-000002")
    shutil.copy(here.directory / "embtier-checkpoints", there.directory)
    with here.open_store(2, readonly=True) as store:
        store.snapshot(there.directory / "live")
    shutil.rmtree(here.directory)
    assert advance(there) == (2, 2, 2)


def test_a_model_that_was_not_loaded_cannot_replace_the_saved_one(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=1)
    advance(checkpoints)
    with checkpoints.open_store() as store:
        assert checkpoints.load() == {"step": 1}
        with pytest.raises(RuntimeError, match="never loaded"):
            checkpoints.save(model=nn.ModuleList([Embedding(store["t"]), nn.PReLU()]))
    assert advance(checkpoints) == (1, 1, 1)


def test_a_reader_is_told_that_its_checkpoint_was_pruned(tmp_path):
    advance(Checkpoints(tmp_path))
    reader = Checkpoints(tmp_path)
    with reader.open_store(readonly=True):
        advance(Checkpoints(tmp_path, keep=1))
        with pytest.raises(embtier.NotFoundError, match=r"removed since.*\[2\]"):
            reader.load()


def test_a_bad_option_discards_nothing(tmp_path):
    with Checkpoints(tmp_path).open_store() as store:
        store.create_table("t", 1)
    with pytest.raises(TypeError, match="drma"):
        Checkpoints(tmp_path).open_store(drma="1GiB")
    with embtier.open(tmp_path / "live") as store:
        assert store["t"].dim == 1


def test_a_crash_at_any_point_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    """What the directory holds before each rename and sync stands for a crash there."""
    run, images = tmp_path / "run", []

    def copy_first(function):
        def wrapped(*arguments):
            images.append(shutil.copytree(run, tmp_path / str(len(images))))
            return function(*arguments)

        return wrapped

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copy_first(Path.rename))
        patch.setattr(os, "fsync", copy_first(os.fsync))
        for _ in range(2):
            advance(Checkpoints(run, keep=1))
    states = [advance(Checkpoints(image), saves=0) for image in images]
    assert states == sorted(states) and set(states) == {(0, 0, 0), (1, 1, 1), (2, 2, 2)}


def untag(path, version):
    with embtier.open(path) as store:
        store.untag(version)


@pytest.mark.parametrize("damage", ["flip", "cut", "no state", "no rows"])
def test_a_damaged_checkpoint_raises_and_an_earlier_one_works(tmp_path, damage):
    checkpoints = Checkpoints(tmp_path)
    advance(checkpoints, saves=2)
    state = tmp_path / "checkpoint-000002" / "state.pt"
    data = bytearray(state.read_bytes())
    data[data.index(b"embtier rows")] ^= 1
    {
        "flip": lambda: state.write_bytes(data),
        "cut": lambda: os.truncate(state, 100),
        "no state": state.unlink,
        "no rows": lambda: untag(tmp_path / "live", "checkpoint-000002"),
    }[damage]()
    with pytest.raises(embtier.Error, match="checkpoint-000002"):
        advance(checkpoints)
    assert advance(checkpoints, 1) == (1, 1, 1)


def test_a_live_store_whose_last_commit_is_lost_is_rebuilt_from_a_checkpoint(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    advance(checkpoints, saves=2)
    with embtier.open(tmp_path / "live") as live:
        live.commit(b"later")
    max((tmp_path / "live").glob("*.manifest")).write_bytes(b"damage")
    with pytest.raises(embtier.CorruptError):
        embtier.open(tmp_path / "live")
    assert advance(checkpoints, saves=0) == (2, 2, 2)
    assert advance(checkpoints, 1) == (1, 1, 1)


def test_misuse_of_checkpoints_is_refused(tmp_path, store):
    (tmp_path / "mine" / "live").mkdir(parents=True)
    with pytest.raises(FileExistsError, match="holds other files"):
        Checkpoints(tmp_path / "mine").open_store()
    with pytest.raises(ValueError, match="keep is 0"):
        Checkpoints(tmp_path, keep=0)
    checkpoints = Checkpoints(tmp_path / "run")
    with pytest.raises(RuntimeError, match="open_store"):
        checkpoints.save()
    advance(checkpoints)
    with checkpoints.open_store():
        with pytest.raises(RuntimeError, match="never loaded"):
            checkpoints.save()
        with pytest.raises(KeyError, match=r"has no \['other'\]"):
            checkpoints.load(other=nn.PReLU())
        checkpoints.load()
        with pytest.raises(ValueError, match="no checkpoint would hold its rows"):
            checkpoints.save(model=Embedding(ones(store)))
        with pytest.raises(TypeError, match="would refuse"):
            checkpoints.save(path=tmp_path)
    assert checkpoints.numbers == [1]


def test_a_directory_that_cannot_be_listed_is_not_taken_for_an_empty_one(tmp_path):
    assert Checkpoints(tmp_path / "run").numbers == []
    (tmp_path / "run").symlink_to("run")
    with pytest.raises(OSError, match="symbolic links"):
        print(Checkpoints(tmp_path / "run").numbers)
