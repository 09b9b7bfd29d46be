"""The PyTorch layers on two parameter servers, against a local store."""

import copy
import io
import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, outcomes
from torch import nn
from twins import ROOT, Model, close, draw, rows_of, same_bits, twins

import embtier
from embtier import _servers

sys.path.append(str(ROOT / "tests/python/serve"))
from served import Server  # isort: skip
from common import auc, read_criteo  # isort: skip  (twins puts the examples on the path)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.addresses = [str(folder / f"{i}.sock") for i in range(2)]
        self.servers = [self.start(i) for i in range(2)]

    def start(self, i):
        flags = ["--writable", "--create", "--commit-every", 0, "--unixsocket", self.addresses[i]]
        return Server(self.folder / f"shard{i}", flags, self.folder / f"{i}.log", {})

    def stop(self):
        for server in self.servers:
            server.stop()

    def joined(self):
        self.stop()
        embtier.reshard([self.folder / f"shard{i}" for i in range(2)], [self.folder / "joined"])
        return embtier.open(self.folder / "joined")


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    monkeypatch.delenv("EMBTIER_PASSWORD", raising=False)
    monkeypatch.setattr(_servers, "RETRY_DELAYS", (0,))
    cluster = Cluster(tmp_path_factory.mktemp("ps"))
    yield cluster
    cluster.stop()


def optimizer_of(model):
    return embtier.torch.Optimizer(model, dense=torch.optim.SGD(model.parameters(), lr=0.05))


def step(model, optimizer, ids, max_norm=None):
    optimizer.zero_grad()
    loss = model(ids)
    loss.backward()
    if max_norm:
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return loss.item()


def test_one_worker_on_two_servers_has_the_bits_of_a_local_store(cluster, store):
    plain, batches, losses = Model(), [draw(), draw(1), draw(40)] * 3, []
    for each in store, embtier.connect(cluster.addresses):
        model = embtier.torch.convert(copy.deepcopy(plain), each, embtier.Adam(lr=0.1))
        optimizer = optimizer_of(model)
        ahead = embtier.torch.Prefetcher(batches, lambda ids, m=model: {m.tags: ids})
        losses.append([step(model, optimizer, ids, max_norm=0.5) for ids in ahead])
    assert losses[0] == losses[1]
    close(embtier.torch.to_dense(model).tags.weight.detach(), rows_of(store["tags"]), 0)

    optimizer.zero_grad()
    (model(draw()) + model.tags(torch.tensor([[1]])).sum() * torch.inf).backward()
    with pytest.raises(embtier.InvalidError, match="not finite"):
        optimizer.step()
    with cluster.joined() as joined:
        for name in store:
            same_bits(joined[name], store[name])


def test_a_collection_takes_one_round_trip_and_so_does_a_step(cluster, store, monkeypatch):
    sent, send = [], _servers._Call.send
    monkeypatch.setattr(_servers._Call, "send", lambda call: sent.append(call) or send(call))
    words = [[f"w{i}", "007", f"x{i}"] for i in range(20)]
    inputs, outputs = {"words": words, "a": draw(20), "b": draw(20)}, []
    for each in store, embtier.connect(cluster.addresses):
        texts, numbers = each.create_table("t", 3, key_type="text"), each.create_table("n", 4)
        tables = {"words": texts, "a": numbers, "b": numbers}
        layer = embtier.torch.EmbeddingBagCollection(tables, mode="mean")
        optimizer = embtier.torch.Optimizer(layer, lr=1)
        sent.clear()
        layer(inputs).values().square().sum().backward()
        optimizer.step()
        assert len(sent) == (0 if each is store else 4)
        outputs.append([array.tolist() for table in (texts, numbers) for array in table.export()])
    assert outputs[0] == outputs[1] and "007" in outputs[1][0]


def test_a_state_dict_is_a_version_on_each_server(cluster, store):
    remote = embtier.connect(cluster.addresses)
    _, model = twins(remote, embtier.Adam(lr=0.1))
    optimizer, ids, file = optimizer_of(model), draw(), io.BytesIO()
    step(model, optimizer, ids)
    model.state_dict()
    assert not remote.versions
    torch.save(model.state_dict(), file)
    assert [version.temporary for version in remote.versions.values()] == [False]
    losses = [step(model, optimizer, ids) for _ in range(3)]
    saved = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict(saved)
    assert [step(model, optimizer, ids) for _ in range(3)] == losses

    _, local = twins(store, embtier.Adam(lr=0.1))
    with pytest.raises(RuntimeError, match="reshard"):
        local.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="does not hold the rows"):
        model.load_state_dict(local.state_dict())
    remote.untag(*remote.versions)
    with pytest.raises(RuntimeError, match="does not hold the rows"):
        model.load_state_dict(saved)


def test_after_a_server_is_killed_the_job_resumes_from_its_last_checkpoint(cluster, tmp_path):
    plain, batches = Model(), [draw() for _ in range(9)]

    def job(kill_at=None):
        checkpoints = embtier.torch.Checkpoints(tmp_path / "run", keep=1)
        with checkpoints.connect(cluster.addresses) as remote:
            model = copy.deepcopy(plain)
            embtier.torch.convert(model, remote, embtier.Adam(lr=0.1), exist_ok=True)
            state = {"model": model, "optimizer": optimizer_of(model)}
            for i in range(checkpoints.load(**state).get("steps", 0), len(batches)):
                if i == kill_at:
                    cluster.servers[1].kill()
                step(*state.values(), batches[i])
                if i % 3 == 2:
                    checkpoints.save(**state, steps=i + 1)
            return sorted(name.split("-")[0] for name in remote.versions)

    for kill_at in 2, 5:  # The first comes before any checkpoint.
        with pytest.raises(ConnectionError, match="1.sock.*last checkpoint"):
            job(kill_at)
        cluster.servers[1] = cluster.start(1)
    assert job() == ["checkpoint", "unsaved"]
    with pytest.raises(embtier.MismatchError, match="connect"):
        embtier.torch.Checkpoints(tmp_path / "run").open_store()
    with embtier.open(None) as store, cluster.joined() as joined:
        model = embtier.torch.convert(plain, store, embtier.Adam(lr=0.1))
        optimizer = optimizer_of(model)
        for ids in batches:
            step(model, optimizer, ids)
        for name in store:
            same_bits(joined[name], store[name])


class Factorization(nn.Module):
    """It has no dense weight, so workers share all of it."""

    def __init__(self, store):
        super().__init__()
        rule = embtier.Adagrad(lr=0.02, initial_accumulator_value=1e-4)
        self.weights, self.vectors = (
            embtier.torch.Embedding(store.create_table(f"dim{dim}", dim, rule, exist_ok=True))
            for dim in (1, 4)
        )

    def forward(self, keys):
        vectors = self.vectors(keys)
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return self.weights(keys).sum((1, 2)) + pairs - 1


def train_clicks(store, batches):
    model = Factorization(store)
    optimizer = embtier.torch.Optimizer(model)
    for labels, _, keys in batches:
        nn.functional.binary_cross_entropy_with_logits(model(keys), labels).backward()
        optimizer.step()
    return model


def click_worker(rank, size, addresses, path):
    remote, batches = embtier.connect(addresses), list(read_criteo(path, 64))
    dist.barrier()
    if rank < 3:
        train_clicks(remote, batches[rank::3])
        return
    model, send = Factorization(remote), _servers._Call.send

    def die_halfway(call):
        """The first server gets a whole step, and the second gets half of one."""
        if call.link.index == 1:
            call.data = call.data[: len(call.data) // 2]
        send(call)
        if call.link.index == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    _servers._Call.send = die_halfway
    keys = torch.arange(100)
    model.weights.table.apply(keys, torch.ones(100, 1))


def test_three_asynchronous_workers_match_one_process_while_a_fourth_dies(cluster, data, store):
    path = data / "criteo_8k_train.tsv"
    found = outcomes(4, cluster.folder, click_worker, cluster.addresses, path)
    assert found == [(True, None)] * 3 + [(False, "rank 3 ended with -9")]
    labels, _, keys = next(read_criteo(data / "criteo_8k_test.tsv", 10_000))
    with torch.no_grad():
        ours = auc(labels, Factorization(embtier.connect(cluster.addresses))(keys))
    alone = auc(labels, train_clicks(store, read_criteo(path, 64))(keys).detach())
    assert alone > 0.65 and abs(ours - alone) < 0.01
    with cluster.joined() as joined:
        for name in store:  # A row counts the steps that named its key.
            (keys, rows), (own_keys, own) = (x[name].export(state=True) for x in (joined, store))
            kept = (keys < 0) | (keys >= 100)
            assert keys[kept].tolist() == own_keys.tolist()
            assert rows["count"][kept].tolist() == own["count"].tolist()


def ddp_worker(rank, size, addresses, plain, batches):
    checkpoints = embtier.torch.ShardedCheckpoints("run")
    remote = checkpoints.connect(addresses)
    for turn in range(size):  # The first rank fills the tables.
        if turn == rank:
            model = copy.deepcopy(plain)
            embtier.torch.convert(model, remote, embtier.SGD(lr=0.05), exist_ok=True)
        dist.barrier()
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = optimizer_of(model)
    for i in range(checkpoints.load(model=model).get("steps", 0), len(batches)):
        step(model, optimizer, batches[i].chunk(size)[rank])
        if i == 1:
            checkpoints.save(model=model, steps=2)
        dist.barrier()  # With it, no rank reads a row that another has yet to step.
    with pytest.raises(RuntimeError, match="dense_parameters"):
        step(model, optimizer, batches[0], max_norm=1)
    with pytest.raises(TypeError, match="spread over servers already"):
        embtier.torch.ShardedEmbedding(remote["tags"])
    return rows_of(remote["item"]), model.module.head.weight.detach()


def test_under_ddp_each_rank_applies_its_share_of_the_gradient(cluster):
    plain, batches = Model(), [draw(12) for _ in range(4)]
    # The second run resumes from the first's checkpoint, on another number of ranks.
    runs = [
        on_ranks(n, cluster.folder, ddp_worker, cluster.addresses, plain, batches) for n in (2, 3)
    ]
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05)
    for ids in batches:
        step(plain, optimizer, ids)
    for rows, head in runs[0] + runs[1]:
        close(rows, plain.item.weight.detach())
        close(head, plain.head.weight.detach())
