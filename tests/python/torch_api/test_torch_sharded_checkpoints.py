"""One checkpoint for all ranks: resuming, other numbers of ranks, and ranks that die."""

import gc
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, outcomes
from test_torch_sharded import SPECIAL, modulo, whole
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.nn.parallel import DistributedDataParallel
from twins import ROOT, child_environment

import embtier
from embtier import reshard
from embtier.torch import Checkpoints, ShardedCheckpoints, ShardedEmbeddingBag


def train(rank, size, last_step, saves=(), *, partitioner=None, directory="run", plain=False):
    """Resume and train. Return the step that it resumed at, and all state then and at the end."""
    options = {} if plain else {"partitioner": partitioner}
    checkpoints = (Checkpoints if plain else ShardedCheckpoints)(directory, keep=2, **options)
    with checkpoints.open_store(dram="1MiB") as store:
        optimizer = embtier.Adam(lr=0.01, eps=1e-4)
        table = store.create_table("t", 4, optimizer, admit_after=2, exist_ok=True)
        bag = (embtier.torch.EmbeddingBag if plain else ShardedEmbeddingBag)(table, **options)
        torch.manual_seed(1)
        model = nn.Sequential(bag, nn.Linear(4, 1))
        dense, sparse = torch.optim.Adam(model.parameters()), embtier.torch.Optimizer(model)
        state = {"model": model, "dense": dense, "sparse": sparse}
        first = checkpoints.load(**state).get("step", 0)

        def everything():
            keys, rows = table.export(state=True) if plain else whole(table)
            return keys, rows, model[1].weight.detach().numpy().copy()

        at_start, wrapped = everything(), model if plain else DistributedDataParallel(model)
        for step in range(first + 1, last_step + 1):
            ids = torch.randint(-90, 90, (12, 5), generator=torch.Generator().manual_seed(step))
            ids[0] = torch.tensor(SPECIAL)
            model.zero_grad()
            wrapped(ids[rank::size]).sub(1).square().mean().backward()
            dense.step()
            sparse.step()
            if step in saves:
                checkpoints.save(**state, step=step)
        return first, at_start, everything()


def bits(state):
    return [part.tobytes() for part in state]


def assert_close(state, expected):
    (keys, rows, dense), (expected_keys, expected_rows, expected_dense) = state, expected
    assert keys.tolist() == expected_keys.tolist() and set(SPECIAL) < set(keys.tolist())
    for field in rows.dtype.names:
        np.testing.assert_allclose(rows[field], expected_rows[field], rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(dense, expected_dense, rtol=1e-5)


def train_by_modulo(rank, size, *arguments):
    return train(rank, size, *arguments, partitioner=modulo)


def test_a_checkpoint_of_two_ranks_loads_on_any_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, _, uninterrupted = on_ranks(2, tmp_path, train, 4, [3])[0]
    first, saved, resumed = on_ranks(2, tmp_path, train, 4)[1]
    assert first == 3 and bits(resumed) == bits(uninterrupted)
    assert len(resumed[0]) > len(saved[0]) > 30  # Keys were waiting for admission.
    for size, function in (3, train), (1, train), (3, train_by_modulo):
        first, loaded, resumed = on_ranks(size, tmp_path, function, 4)[-1]
        assert first == 3 and bits(loaded) == bits(saved)
        assert_close(resumed, uninterrupted)
    with pytest.raises(embtier.MismatchError, match="embtier reshard"):
        Checkpoints("run").open_store(readonly=True)

    # With no process group, and back. What the earlier ranks leave behind goes in its turn.
    first, loaded, resumed = train(0, 1, 4, [4], plain=True)
    assert first == 3 and bits(loaded) == bits(saved)
    assert_close(resumed, uninterrupted)
    first, loaded, _ = on_ranks(3, tmp_path, train, 6, [5, 6])[2]
    assert first == 4 and bits(loaded) == bits(resumed)
    on_ranks(2, tmp_path, train, 8, [7, 8])
    left = sorted(str(path.parent.relative_to("run")) for path in Path("run").rglob("*.manifest"))
    assert sorted(set(left)) == ["rank-0/live", "rank-1/live"]


def die_in_the_second_save(rank, size, victim, name):
    """The victim is killed as it is about to rename its piece to that name."""
    rename = Path.rename

    def rename_or_die(path, target):
        if rank == victim and target.name == name:
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(path, target)

    with mock.patch.object(Path, "rename", rename_or_die):
        train(rank, size, 4, [2, 3])


def uninterrupted_and_resumed(rank, size):
    return train(rank, size, 4, directory="other")[2], train(rank, size, 4, [4])


@pytest.mark.parametrize(
    "victim, name, resumes_at", [(1, "pending-000002", 2), (0, "checkpoint-000002", 3)]
)
def test_a_checkpoint_counts_once_all_ranks_finished_it(tmp_path, victim, name, resumes_at):
    found = outcomes(2, tmp_path, die_in_the_second_save, victim, name)
    assert found[victim] == (False, f"rank {victim} ended with -9") and not found[1 - victim][0]
    assert list(tmp_path.glob(f"run/rank-{1 - victim}/*-000002/state.pt"))
    uninterrupted, (first, _, resumed) = on_ranks(2, tmp_path, uninterrupted_and_resumed)[0]
    assert first == resumes_at and bits(resumed) == bits(uninterrupted)
    assert Checkpoints(tmp_path / "run").numbers == [resumes_at - 1, resumes_at]
    pieces = sorted(path.name for path in tmp_path.glob("run/rank-*/*-0*"))
    assert pieces == [f"checkpoint-{n:06}" for n in (resumes_at - 1, resumes_at) for _ in "01"]


def use_a_directory_on_each_host(rank, size):
    directory = f"host{rank}"
    _, _, uninterrupted = train(rank, size, 4, [2, 3], directory=directory)
    first, _, resumed = train(rank, size, 4, directory=directory)
    assert first == 3 and bits(resumed) == bits(uninterrupted)

    checkpoints = ShardedCheckpoints(directory)
    with checkpoints.open_store(1, readonly=True) as store:
        assert store["t"].step == 2 == checkpoints.load()["step"]
    with checkpoints.open_store() as store:
        checkpoints.load()
        with pytest.raises(TypeError, match="torch.load would refuse"):
            checkpoints.save(value=np.ones(1) if rank == 1 else 1)
        with pytest.raises(ValueError, match="not sharded as these checkpoints are"):
            checkpoints.save(model=embtier.torch.EmbeddingBag(store["t"]))
        with pytest.raises(ValueError, match="same group and partitioner"):
            checkpoints.save(model=ShardedEmbeddingBag(store["t"], partitioner=modulo))
        assert checkpoints.numbers == [1, 2]
        assert checkpoints.save(value=rank) == 3
    with checkpoints.open_store():
        assert checkpoints.load() == {"value": rank}
        if rank == 1:  # All ranks must learn of it, to go back to the same checkpoint.
            Path(directory, "rank-1/checkpoint-000003/state.pt").write_bytes(b"damage")
        with pytest.raises(embtier.CorruptError, match="rank-1.* is damaged"):
            checkpoints.load()

    if rank == 1:  # A lost disk is an error, and no reason to start afresh.
        shutil.rmtree(directory)
    with pytest.raises(embtier.NotFoundError, match="rank-1 lacks its piece"):
        checkpoints.open_store()
    assert checkpoints.numbers == ([] if rank else [1, 2, 3])


def test_the_ranks_need_no_shared_file_system(tmp_path):
    on_ranks(2, tmp_path, use_a_directory_on_each_host)


def test_two_processes_cannot_rewind_one_directory_at_once(tmp_path):
    def open_meanwhile(*_):
        Checkpoints(tmp_path).open_store()

    first = Checkpoints(tmp_path)
    first._resume = open_meanwhile
    with pytest.raises(embtier.LockedError, match="need ShardedCheckpoints"):
        first.open_store()
    Checkpoints(tmp_path).open_store().close()


def step_and_save_on_rank_0(rank, size, prefix):
    with embtier.open(f"{prefix}{rank}") as store:
        table = store.create_table("t", 2, embtier.Adam(lr=0.1), exist_ok=True)
        model = ShardedEmbeddingBag(table, mode="sum")
        if os.path.exists("model.pt"):
            model.load_state_dict(torch.load("model.pt"))
        dist.barrier()
        model(torch.arange(-20, 20)[None]).square().sum().backward()
        embtier.torch.Optimizer(model).step()
        if rank == 0 and table.step == 1:
            torch.save(model.state_dict(), "model.pt")
        return whole(table)


def test_resharded_stores_take_a_state_dict_and_the_same_next_step(tmp_path):
    on_ranks(2, tmp_path, step_and_save_on_rank_0, "old")
    reshard(tmp_path.glob("old*"), [tmp_path / f"new{rank}" for rank in range(3)])
    keys, rows = on_ranks(3, tmp_path, step_and_save_on_rank_0, "new")[0]
    _, expected = on_ranks(2, tmp_path, step_and_save_on_rank_0, "old")[0]
    assert keys.tolist() == list(range(-20, 20)) and (rows["count"] == 2).all()
    np.testing.assert_allclose(rows["weights"], expected["weights"], atol=1e-7)
    for ok, text in outcomes(2, tmp_path, step_and_save_on_rank_0, "absent"):
        assert not ok and "step 0, not 1" in text


def everything(model):
    return bits(whole(model.table))


def learn(model, rank):
    model(torch.arange(-20, 20)[None] + rank).square().sum().backward()
    embtier.torch.Optimizer(model).step()


def sharded(store):
    return ShardedEmbeddingBag(store.create_table("t", 2, embtier.Adam(lr=0.1)), mode="sum")


def save_and_load_state_dicts(rank, size):
    expected = {}
    with embtier.open(f"store{rank}") as store:
        model = sharded(store)
        for name in "before any step", "taken by all", "taken by rank 0", "dcp", "the last":
            if name != "before any step":
                learn(model, rank)
            if name == "dcp":
                dcp.save(model.state_dict(), checkpoint_id=name)
            elif rank == 0:
                torch.save(model.state_dict(), name)
            elif name == "taken by all":
                model.state_dict()
            dist.barrier()
            expected[name] = everything(model)
            if name == "taken by all":  # Only rank 1 holds this one, and none saves it.
                learn(model, rank)
                in_memory, rows = model.state_dict() if rank else None, everything(model)
                for _ in range(5):
                    learn(model, rank)
                    model.state_dict()
                learn(model, rank)
                assert len(store.versions) == 3
                with embtier.open(store.path, version=list(store.versions)[-1]) as held:
                    assert bits(whole(held["t"])) == rows
                del in_memory
        assert len(store.versions) == 5 - rank  # Rank 1 learns of the last one only as it closes.

    with embtier.open(f"store{rank}", mode="overwrite") as store:
        model = DistributedDataParallel(nn.Sequential(sharded(store), nn.Linear(2, 1)))
        set_model_state_dict(model, get_model_state_dict(model))
        model = model.module[0]
        for name, rows in expected.items():
            learn(model, rank)
            state = model.state_dict() if name == "dcp" else torch.load(name)
            if name == "dcp":
                dcp.load(state, checkpoint_id=name)
            model.load_state_dict(state)
            assert everything(model) == rows, name
        gc.collect()  # PyTorch 2.5 leaves the dict of dcp.load in a cycle.
        learn(model, rank)
        assert len(store.versions) == 5
        assert len(embtier.torch.prune_versions(store, "the last", "dcp")) == 3
        with pytest.raises(RuntimeError, match="stores of 2 ranks"):
            model.load_state_dict(torch.load("taken by all"))
        model.load_state_dict(torch.load("the last"))
        assert everything(model) == expected["the last"]

        with embtier.open(f"alone{rank}") as alone:  # It has as many steps, but other rows.
            other = embtier.torch.EmbeddingBag(alone.create_table("t", 2))
            other.table.upsert(range(50), torch.ones(50, 2))
            other.table.step = model.table.step
            with pytest.raises(RuntimeError, match="other weights"):
                model.load_state_dict(other.state_dict())


def test_any_ranks_state_dict_restores_the_rows_of_all(tmp_path):
    on_ranks(2, tmp_path, save_and_load_state_dicts)


def test_the_example_learns_under_torchrun(data, tmp_path):
    launch = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    rendezvous = f"--rdzv-backend c10d --rdzv-endpoint {tmp_path}/file --rdzv-conf store_type=file"
    # A gloo thread that outlives the interpreter aborts the process, but only now and then.
    (tmp_path / "example.py").write_text(
        f"import pathlib, runpy, sys; sys.path.insert(0, {str(ROOT / 'examples')!r})\n"
        "runpy.run_module('sharded_dlrm', run_name='__main__')\n"
        "names = [each.read_text() for each in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "assert not any('gloo' in name for name in names), names\n"
    )
    example = tmp_path / "example.py", data / "criteo_8k_train.tsv", "--checkpoints"
    result = subprocess.run(
        [sys.executable, *launch.split(), *rendezvous.split(), *example, tmp_path / "run"],
        env=child_environment() | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert result.returncode == 0, result.stderr
    examples, auc = re.search(r"(\d+) examples on 2 ranks.* AUC (.*)", result.stdout).groups()
    assert int(examples) == 7200 and float(auc) > 0.65
    assert Checkpoints(tmp_path / "run").numbers
