"""Sharded layers on 2 and 3 ranks, against one process on the joined batches."""

import copy
import functools
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from twins import close, ones

import embtier
from embtier import shard_keys
from embtier.torch import (
    Optimizer,
    ShardedEmbedding,
    ShardedEmbeddingBag,
    ShardedEmbeddingBagCollection,
)

from common import read_criteo  # isort: skip  (twins puts the examples on the path)

SPECIAL = [0, -1, -2, -(2**63), 2**63 - 1]
NO_IDS = torch.empty((0, 1), dtype=torch.int64)


def modulo(keys, ranks):
    return keys % ranks


def whole(table):
    """All ranks' keys, sorted, and their rows with state."""
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, table.export(state=True))
    keys, rows = (np.concatenate(each) for each in zip(*shards, strict=True))
    return np.sort(keys), rows[np.argsort(keys)]


def same_table(table, single, tolerance=1e-5):
    (keys, rows), (single_keys, single_rows) = whole(table), single.export(state=True)
    assert keys.tolist() == single_keys.tolist() and table.step == single.step
    for field in "count", "timestamp":
        assert rows[field].tolist() == single_rows[field].tolist()
    for field in "weights", "slots":
        np.testing.assert_allclose(rows[field], single_rows[field], atol=tolerance, rtol=1e-4)


def weights_of(table):
    keys, rows = whole(table)
    return dict(zip(keys.tolist(), rows["weights"][:, 0].tolist(), strict=True))


class Clicks(nn.Module):
    def __init__(self, store, prefix=""):
        super().__init__()
        kinds = "Embedding", "EmbeddingBag", "EmbeddingBagCollection"
        one, bag, many = (getattr(embtier.torch, prefix + kind) for kind in kinds)
        start = embtier.Normal(std=0.1)
        vectors = store.create_table("vectors", 8, embtier.Adam(lr=0.01, eps=1e-4), start)
        wide = store.create_table("wide", 1, embtier.SGD(lr=0.1, momentum=0.5), start)
        rare = store.create_table("rare", 3, embtier.Adagrad(0.05, eps=1e-4), start, admit_after=2)
        self.first, self.wide = one(vectors), bag(wide, "sum")
        self.rest = many({"a": vectors, "b": rare, "c": vectors}, "mean")
        torch.manual_seed(1)
        self.head = nn.Linear(8 + 8 + 3 + 8, 1)

    def features(self, keys):
        return {"a": keys[:, 1:12], "b": keys[:, 12:25], "c": keys[:, 25]}

    def forward(self, keys):
        rows = torch.cat([self.first(keys[:, 0]), self.rest(self.features(keys)).values()], 1)
        return (self.head(rows.tanh()) + self.wide(keys))[:, 0]


def train_on_criteo(rank, size, path, wrap_all):
    batches = [(keys, labels) for labels, _, keys in itertools.islice(read_criteo(path, 96), 25)]

    def train(model, ranks, batches):
        dense, sparse = torch.optim.SGD(model.parameters(), lr=0.1), Optimizer(model)
        for step, (keys, labels) in enumerate(batches):
            model.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(
                model(keys), labels, reduction="sum"
            )
            (loss * ranks / 96).backward()
            if step % 3 == 0:
                assert nn.utils.clip_grad_norm_(model.parameters(), 0.05) > 0.05
            dense.step()
            sparse.step()

    with embtier.open(None) as alone, embtier.open(f"store{rank}", dram="1MiB") as store:
        single, model = Clicks(alone), Clicks(store, "Sharded")
        head = model.head
        train(single, 1, batches)
        # Each rank in turn has an empty batch.
        own = []
        for step, batch in enumerate(batches):
            share = torch.arange(96) % (size - step % 2) == (rank + step // 2) % size
            own.append([part[share] for part in batch])
        assert any(len(labels) == 0 for _, labels in own)
        ahead = embtier.torch.Prefetcher(own, lambda batch: {model.rest: model.features(batch[0])})
        if not wrap_all:
            model.head = DistributedDataParallel(head)
        train(DistributedDataParallel(model) if wrap_all else model, size, ahead)
        close(head.weight, single.head.weight)
        for name, table in store.tables.items():
            same_table(table, alone[name])
            assert len(table) > 500 and (shard_keys(table.export()[0], size) == rank).all()
        with torch.no_grad():
            close(model(batches[0][0]), single(batches[0][0]))


@pytest.mark.parametrize("size, wrap_all", [(2, False), (3, True)])
def test_ranks_match_one_process_on_criteo(data, tmp_path, size, wrap_all):
    on_ranks(size, tmp_path, train_on_criteo, data / "criteo_8k_train.tsv", wrap_all)


CASES = []


def case(function):
    """A check that every rank runs, on a store of its own."""
    CASES.append(function)
    return function


def run_cases(rank, size):
    for function in CASES:
        with embtier.open(f"{function.__name__}-{rank}", dram="1MiB") as store:
            function(rank, size, store)
    return len(CASES)


@pytest.mark.parametrize("size", [2, 3])
def test_every_case(tmp_path, size):
    assert on_ranks(size, tmp_path, run_cases) == [len(CASES)] * size


@case
def mean_over_parts(rank, size, store):
    table, keys = store.create_table("t", 1), np.arange(4)
    own = keys[keys % size == rank]
    table.upsert(own, own[:, None] + np.float32(1))
    bag = ShardedEmbeddingBag(table, mode="mean", partitioner=modulo)
    pooled = bag(torch.tensor([0, 1, 3]), torch.tensor([0, 0, 2, 3]))
    assert pooled.ravel().tolist() == [0, 1.5, 4, 0]


@case
def special_keys_are_five_rows(rank, size, store):
    table = store.create_table("t", 1, embtier.SGD(lr=1), embtier.Constant(0))
    layer = ShardedEmbedding(table)
    layer(torch.tensor(SPECIAL)).backward(-torch.arange(1.0, 6)[:, None])
    Optimizer(layer).step()
    store.commit()
    assert weights_of(table) == pytest.approx(dict(zip(SPECIAL, range(1, 6), strict=True)))
    close(layer(torch.tensor(SPECIAL)).ravel(), torch.arange(1.0, 6))
    table.remove(SPECIAL)
    assert not weights_of(table)


@case
def passes_accumulate_and_ranks_average(rank, size, store):
    bag = ShardedEmbeddingBag(table := ones(store), mode="sum")
    sparse = Optimizer(bag)
    for _ in range(2):
        bag(torch.tensor([[900]])).sum().backward()
    assert bag(torch.tensor([[900]])).item() == 1 and not weights_of(table)
    sparse.step()
    _, (row,) = whole(table)
    assert [*row["weights"], *row["slots"], table.step] == pytest.approx([0.9, 4, 1])


@case
def loss_scaling_skips_an_overflow_on_all_ranks(rank, size, store):
    table = store.create_table("t", 1, embtier.SGD(lr=1), embtier.Constant(1))
    layer, scaler = ShardedEmbedding(table, partitioner=modulo), torch.amp.GradScaler("cpu")
    sparse = Optimizer(layer)
    for factor in 1, 1e38 if rank == 1 else 1, 2:
        layer.zero_grad()
        scaler.scale(layer(torch.tensor([rank, -5])).sum() * factor).backward()
        scaler.step(sparse)
        scaler.update()
    expected = {-5: -2} | dict.fromkeys(range(size), 1 - 3 / size)
    assert weights_of(table) == pytest.approx(expected, abs=1e-6)
    assert table.step == 2 and scaler.get_scale() == 32768


class Jagged:
    """What a collection reads of a KeyedJaggedTensor."""

    def __init__(self, names, values, offsets):
        self.keys, self.values, self.offsets = lambda: names, lambda: values, lambda: offsets
        self.weights_or_none = self.variable_stride_per_key = lambda: None


@case
def options_mean_what_they_do_on_one_process(rank, size, store):
    def draw(seed):
        random = torch.Generator().manual_seed(seed)
        ids = torch.randint(-3, 9, (12,), generator=random)
        weights = torch.rand(12, generator=random)
        ids[:2], weights[:2] = 4, 0
        return ids, torch.tensor([0, 2, 2, 3, 7, 12, 12]), weights.requires_grad_()

    def outputs(table, prefix, seed, mode, options):
        ids, offsets, weights = draw(seed)
        bag = getattr(embtier.torch, f"{prefix}EmbeddingBag")(table, mode, **options)
        one = getattr(embtier.torch, f"{prefix}Embedding")(table, **options)
        many = getattr(embtier.torch, f"{prefix}EmbeddingBagCollection")
        many = many({"x": table, "y": table}, mode, **options)
        pooled = many(Jagged(["y", "other", "x"], ids, offsets)).values()
        parts = bag(ids, offsets[:-1], weights), bag(ids.view(4, 3)), one(ids.int()), pooled
        flat = torch.cat([part.ravel() for part in parts])
        return nn.ModuleList([bag, one, many]), flat, weights

    all_options = {}, {"padding_idx": -1, "max_norm": 0.8}
    with embtier.open(None) as alone:
        for number, given in enumerate(itertools.product(("sum", "mean", "sqrtn"), all_options)):
            arguments = str(number), 3, embtier.SGD(lr=0.5), embtier.Normal(std=0.5)
            table, single = store.create_table(*arguments), alone.create_table(*arguments)
            layers, ours, weights = outputs(table, "Sharded", rank, *given)
            ours.sin().sum().backward()
            others = [outputs(single, "", seed, *given) for seed in range(size)]
            sum(flat.sin().sum() / size for _, flat, _ in others).backward()
            close(ours, others[rank][1])
            close(weights.grad / size, others[rank][2].grad)
            for model in layers, nn.ModuleList(each for each, _, _ in others):
                nn.utils.clip_grad_value_(model.parameters(), 1.5)
                nn.utils.clip_grad_norm_(model.parameters(), 1, norm_type=(1, np.inf)[number % 2])
                Optimizer(model).step()
            same_table(table, single)


@case
def many_tables_and_shared_ones_match_torch(rank, size, store):
    """More tables than a meeting has notes for, and one table under features of each mode."""

    def draw(seed, features):
        random = torch.Generator().manual_seed(seed)
        ids = torch.randint(20, (features, 9), generator=random)
        weights = torch.rand(features, 9, generator=random) + 0.1
        return [(i, torch.tensor([0, 4, 4, 5]), w) for i, w in zip(ids, weights, strict=True)]

    def pool(weight, mode, ids, offsets, weights):
        bags = ids.tensor_split(offsets[1:]), weights.tensor_split(offsets[1:])
        divisor = {"sum": lambda w: 1, "mean": torch.sum, "sqrtn": torch.norm}[mode]
        return torch.stack([w / divisor(w) @ weight[i] for i, w in zip(*bags, strict=True)])

    for count in 31, 32:
        arguments = 2, embtier.SGD(lr=1), embtier.Normal(std=1)
        tables = [store.create_table(f"{count}-{t}", *arguments) for t in range(count)]
        dense = [torch.from_numpy(table.lookup(np.arange(20))).requires_grad_() for table in tables]
        numbers = [*range(count), 0, 1, 0]
        modes = {str(f): ("sum", "mean", "sqrtn")[f % 3] for f in range(len(numbers))}
        by_feature = {f: tables[t] for f, t in zip(modes, numbers, strict=True)}
        layer = ShardedEmbeddingBagCollection(by_feature, modes)
        ours = layer(dict(zip(modes, draw(rank, len(modes)), strict=True))).values()
        ours.sin().sum().backward()
        Optimizer(layer).step()
        for seed in range(size):
            given = zip(numbers, modes.values(), draw(seed, len(modes)), strict=True)
            theirs = torch.cat([pool(dense[t], mode, *bags) for t, mode, bags in given], 1)
            (theirs.sin().sum() / size).backward()
            if seed == rank:
                close(ours, theirs)
        own = np.flatnonzero(shard_keys(np.arange(20), size) == rank)
        for table, weight in zip(tables, dense, strict=True):
            close(torch.from_numpy(table.lookup(own)), (weight - weight.grad)[own])


@case
def a_gradient_that_overflows_at_its_owner_changes_no_row(rank, size, store):
    table = store.create_table("t", 1, embtier.SGD(lr=1e-30), embtier.Constant(0))
    layer = ShardedEmbedding(table, partitioner=modulo)
    sparse, gradient = Optimizer(layer), torch.tensor([[1e30], [1]])
    layer(torch.arange(2)).backward(gradient)
    nn.utils.clip_grad_value_(layer.parameters(), 1e35)  # Which sends it to the owners.
    layer.anchor0.grad.mul_(1e10)
    with pytest.raises(embtier.InvalidError, match="no row changed on any"):
        sparse.step()
    assert table.step == 0 and not weights_of(table)
    layer.zero_grad()
    layer(torch.arange(2)).backward(gradient)
    sparse.step()
    assert weights_of(table) == pytest.approx({0: -1, 1: 0})


class Branches(nn.Module):
    def __init__(self, store, kind):
        super().__init__()
        tables = (store.create_table(name, 2, embtier.SGD(lr=1)) for name in ("a", "b", "never"))
        self.layers = nn.ModuleList(kind(table) for table in tables)
        torch.manual_seed(1)
        self.head = nn.Linear(2, 1)

    def forward(self, called, used):
        rows = {i: self.layers[i](torch.arange(8) + i).sum(0) for i in called}
        return self.head(sum((rows[i] for i in used), torch.ones(2))).square().sum()


@case
def a_layer_may_be_skipped_or_ignored_on_some_ranks(rank, size, store):
    # For each step and rank: the layers that it calls, and those that reach its loss.
    steps = [
        [([0, 1], [0, 1]), ([], []), ([1], [1])],
        [([0, 1], []), ([1, 0], [1]), ([], [])],
        [([], []), ([0], []), ([], [])],
        [([0], [0]), ([1], [1]), ([0, 1], [0])],
    ]
    with embtier.open(None) as alone:
        single, model = Branches(alone, embtier.torch.Embedding), Branches(store, ShardedEmbedding)
        for each, ranks in (single, range(size)), (DistributedDataParallel(model), [rank]):
            dense, sparse = torch.optim.SGD(each.parameters(), lr=0.1), Optimizer(each)
            for step in steps:
                each.zero_grad()
                (sum(each(*step[r]) for r in ranks) / len(ranks)).backward()
                nn.utils.clip_grad_norm_(each.parameters(), 0.1)
                dense.step()
                sparse.step()
        close(model.head.weight, single.head.weight)
        for name, table in store.tables.items():
            same_table(table, alone[name])
        assert [table.step for table in store.tables.values()] == [2, 3, 0]


@case
def ddp_options_and_recomputation_change_nothing(rank, size, store):
    def train(name, run, **options):
        table = store.create_table(name, 2, embtier.SGD(lr=1), seed=1)
        torch.manual_seed(1)
        model = nn.Sequential(ShardedEmbeddingBag(table), nn.Linear(2, 1))
        model = DistributedDataParallel(model, **options)
        dense, sparse = torch.optim.SGD(model.parameters(), lr=0.1), Optimizer(model)
        for step in range(3):
            run(model, torch.arange(8).view(4, 2) + rank + step)
            dense.step()
            dense.zero_grad()
            sparse.step()
        return weights_of(table)

    def plainly(model, ids):
        model(ids).square().sum().backward()

    def in_unequal_parts(model, ids):
        *first, last = ids.tensor_split(rank + 1)
        with model.no_sync():
            for part in first:
                plainly(model, part)
        plainly(model, last)

    def recomputing(model, ids):
        model.module[0].forward = functools.partial(
            checkpoint, ShardedEmbeddingBag.forward, model.module[0], use_reentrant=False
        )
        plainly(model, ids)

    with pytest.raises(RuntimeError, match="use it unwrapped"):
        DistributedDataParallel(ShardedEmbedding(ones(store)))
    expected = pytest.approx(train("plain", plainly), abs=1e-6)
    assert train("parts", in_unequal_parts) == expected
    assert train("again", recomputing) == expected
    for option in "find_unused_parameters", "static_graph", "gradient_as_bucket_view":
        assert train(option, plainly, **{option: True}) == expected


@case
def clipping_waits_for_the_ranks_with_more_passes(rank, size, store):
    table = store.create_table("t", 1, embtier.SGD(lr=1), embtier.Constant(0))
    layer = ShardedEmbedding(table, partitioner=modulo)
    sparse = Optimizer(layer)
    for _ in range(rank + 1):
        layer(torch.arange(4)).sum().backward()
    assert nn.utils.clip_grad_norm_(layer.parameters(), 1).item() == pytest.approx(size + 1)
    sparse.step()
    assert weights_of(table) == pytest.approx(dict.fromkeys(range(4), -0.5))


@case
def a_layer_that_comes_after_ddp_may_be_skipped(rank, size, store):
    table = store.create_table("t", 1, embtier.SGD(lr=1), embtier.Constant(0))
    wide = ShardedEmbedding(table)
    bottom, top = (DistributedDataParallel(nn.Linear(1, 1)) for _ in range(2))
    sparse = Optimizer(wide)
    for step in range(3):
        loss = top(bottom(torch.ones(1, 1))).sum()
        if rank == step % size:
            loss = loss + size * wide(torch.arange(4)).sum()
        loss.backward()
        sparse.step()
    assert weights_of(table) == pytest.approx(dict.fromkeys(range(4), -3))


@case
def evaluation_may_differ_when_ddp_has_buffers_to_broadcast(rank, size, store):
    bag = ShardedEmbeddingBag(ones(store))
    model = DistributedDataParallel(nn.Sequential(bag, nn.BatchNorm1d(1))).eval()
    batches = [torch.arange(4)[:, None]] * (rank + 1)
    with torch.no_grad():
        for ids in embtier.torch.Prefetcher(batches, lambda ids: {bag: ids}):
            close(model(ids), torch.full((4, 1), (1 + 1e-5) ** -0.5))
    embtier.torch.barrier()


@case
def a_rank_may_go_straight_to_the_step(rank, size, store):
    table = store.create_table("t", 1, embtier.SGD(lr=1), embtier.Constant(0))
    layer = ShardedEmbedding(table, partitioner=modulo)
    sparse = Optimizer(layer)
    if rank == 1:
        layer(torch.arange(4)).sum().mul(size).backward()
    nn.utils.clip_grad_norm_(layer.parameters(), 1)
    sparse.step()
    assert weights_of(table) == pytest.approx(dict.fromkeys(range(4), -0.5))
    with torch.no_grad():
        for _ in range(rank * 2):
            assert layer(torch.tensor([2])).item() == pytest.approx(-0.5)
    embtier.torch.barrier()
    with pytest.raises(RuntimeError, match="rank 0 is at the step .* rank 1 is at .*barrier"):
        embtier.torch.barrier() if rank else sparse.step()


@case
def a_failure_on_one_rank_is_raised_on_all_and_changes_nothing(rank, size, store):
    bag = ShardedEmbeddingBag(table := ones(store), mode="sum", partitioner=modulo)
    model = DistributedDataParallel(nn.Sequential(bag, nn.Linear(1, 1)))
    sparse, ids = Optimizer(model), torch.arange(6)[:, None]
    with pytest.raises(TypeError, match="float32" if rank == 1 else "rank 1 failed: input is"):
        model(ids.float() if rank == 1 else ids)
    with pytest.raises(ValueError, match="never fall"):
        bag(ids[:, 0], torch.tensor([0, 4, 2] if rank == 0 else [0]))
    with pytest.raises(TypeError, match="must be integers"):
        bag.prefetch(ids if rank else [1.5])
    (bag(ids).sum() + bag(ids[:1]).sum() * (torch.nan if rank == 1 else 1)).backward()
    with pytest.raises(embtier.InvalidError, match="not finite"):
        sparse.step()
    assert table.step == 0 and not weights_of(table)
    model.zero_grad()
    model(ids if rank else NO_IDS).sum().backward()
    sparse.step()
    assert table.step == 1 and len(weights_of(table)) == 6


@case
def stores_that_are_not_these_shards_are_refused(rank, size, store):
    ids = torch.arange(6)
    ahead, misplaced, copied = (store.create_table(name, 1) for name in ("a", "m", "c"))
    ahead.step = rank
    misplaced.upsert([rank + 1], [[1.0]])
    copied.upsert(ids, torch.ones(6, 1))
    for table, partitioner, error, words in [
        (store.create_table("d", 1 + rank), None, embtier.MismatchError, "dim 2 on rank 1, but 1"),
        (ahead, None, embtier.MismatchError, "step 1 on rank 1"),
        (misplaced, modulo, embtier.MismatchError, "but it belongs to rank"),
        (ones(store, "p"), lambda keys, n: keys * 0 + rank * n, ValueError, "run from 0 to"),
        (ones(store, "q"), lambda keys, n: (keys + rank) % n, ValueError, "ranks disagree"),
        (ones(store, f"r{rank}"), None, RuntimeError, "rank 1 has no sharded layer"),
    ]:
        with pytest.raises(error, match=words):
            ShardedEmbedding(table, partitioner=partitioner)(ids)
    with pytest.warns(RuntimeWarning, match="copies of rows"):
        assert ShardedEmbedding(copied, partitioner=modulo)(ids).sum() == 6
    with pytest.raises(ValueError, match="another partitioner"):
        ShardedEmbedding(copied)
    both = ShardedEmbedding(copied, partitioner=modulo), embtier.torch.Embedding(copied)
    with pytest.raises(ValueError, match="sharded and unsharded"):
        Optimizer(nn.ModuleList(both))


@case
def an_unsharded_table_under_ddp_is_refused_unless_frozen(rank, size, store):
    bag, head = embtier.torch.EmbeddingBag(table := ones(store)), nn.Linear(1, 1)
    sparse, ids = Optimizer(bag), torch.tensor([[1]])
    with pytest.raises(RuntimeError, match="drift apart"):
        DistributedDataParallel(nn.Sequential(bag, head))
    with pytest.raises(RuntimeError, match="drift apart"):
        DistributedDataParallel(copy.deepcopy(head))(bag(ids)).sum().backward()
    sparse.step()
    DistributedDataParallel(nn.Sequential(bag.requires_grad_(False), head))(ids).sum().backward()
    assert table.step == 0 and head.weight.grad.item() == pytest.approx(1)


@case
def a_group_has_shards_of_its_own(rank, size, store):
    groups = [dist.new_group([0]), dist.new_group(range(1, size))]
    group = groups[min(rank, 1)]
    table = store.create_table("t", 1, embtier.SGD(lr=1), embtier.Constant(0))
    layer = ShardedEmbedding(table, group=group)
    layer(torch.arange(9)).sum().mul(-rank - 1).backward()
    Optimizer(layer).step()
    assert layer(torch.arange(9)).unique().tolist() == [(size + 2) / 2 if rank else 1]
    if rank == 0:  # With one rank, DDP has no copies to fear.
        model = nn.Sequential(embtier.torch.Embedding(own := ones(store, "own")), nn.Linear(1, 1))
        DistributedDataParallel(model, process_group=group)(torch.arange(3)).sum().backward()
        Optimizer(model).step()
        assert len(own) == 3


@case
def an_average_over_steps_raises_but_one_over_ranks_does_not(rank, size, store):
    layer = ShardedEmbedding(ones(store))
    sparse, average = Optimizer(layer), layer.anchor0.detach().clone()
    for _ in range(6):
        layer(torch.arange(3)).sum().backward()
        sparse.step()
        dist.all_reduce(layer.anchor0.data.div_(size))
        average.lerp_(layer.anchor0.detach(), 0.1)
    layer(torch.arange(3))
    layer.anchor0.data.copy_(average)
    with pytest.raises(RuntimeError, match="cannot reach its rows"):
        layer(torch.arange(3))


@case
def each_text_reaches_the_rank_that_owns_it(rank, size, store):
    def build(store, kind):
        tables = {
            name: store.create_table(name, 2, embtier.SGD(lr=1), key_type=key_type)
            for name, key_type in [("skus", "text"), ("users", "int64"), ("words", "text")]
        }
        return kind(tables | {"seen": tables["skus"]}, padding_idx="")

    def batch(rank, step):
        skus = [[f"{rank}:{step}:{i}" for i in range(9)] + ["", "007"], ["7", "猫"]]
        # Only rank 0 has words, and only in the first pass of a step.
        words = [["rare"] * (rank == 0 and step % 2 == 0), []]
        return {"skus": skus, "users": ["1", "2"], "words": words, "seen": ["7", f"s{step}"]}

    def train(layer, ranks):
        sparse = Optimizer(layer)
        for step in range(4):
            for each in ranks:
                layer.prefetch(batch(each, step))
                layer(batch(each, step)).values().sum().div(len(ranks)).backward()
            if step == 1:
                nn.utils.clip_grad_value_(layer.parameters(), 0.75)
            if step % 2:
                sparse.step()

    with embtier.open(None) as alone:
        train(build(alone, embtier.torch.EmbeddingBagCollection), range(size))
        train(layer := build(store, ShardedEmbeddingBagCollection), [rank])
        for name in store:
            same_table(store[name], alone[name])
        assert {"007", "7", "猫", "0:3:8", "s2"} < set(alone["skus"].export()[0])
    owners = shard_keys(embtier.hash_strings(store["skus"].export()[0]), size)
    assert (owners == rank).all()
    with pytest.raises(ValueError, match="plain numbers"):
        layer(batch(rank, 0) | ({"seen": torch.tensor([7, 8])} if rank else {}))


@case
def texts_trained_under_ddp_load_on_another_number_of_ranks(rank, size, store):
    checkpoints = embtier.torch.ShardedCheckpoints("texts")
    with checkpoints.open_store() as own:
        bag = ShardedEmbeddingBag(own.create_table("t", 1, key_type="text"))
        model = DistributedDataParallel(nn.Sequential(bag, nn.Linear(1, 1)))
        model([[f"{rank}:{i}" for i in range(5)], []]).sum().backward()
        Optimizer(model).step()
        checkpoints.save(model=model)
    dist.barrier()  # Every rank has closed its store.
    if rank == 0:
        with embtier.torch.Checkpoints("texts").open_store() as joined:
            expected = [f"{each}:{i}" for each in range(size) for i in range(5)]
            assert joined["t"].export()[0].tolist() == expected


@case
def bytes_follow_the_distinct_ids(rank, size, store):
    table = store.create_table("t", 16)
    layer = ShardedEmbeddingBagCollection({"a": table, "b": table})
    sparse = Optimizer(layer)

    def bytes_of_a_step(distinct, repeats):
        ids = torch.arange(distinct).repeat(repeats)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            layer({"a": ids, "b": ids.flip(0)}).values().sum().backward()
            sparse.step()
        assert spy.call_count == 8 or table.step == 1
        total = torch.tensor(sum(call.args[1].nbytes for call in spy.call_args_list))
        dist.all_reduce(total)
        return total.item() / size

    bytes_of_a_step(1, 1)
    fixed = bytes_of_a_step(0, 1)
    assert fixed == 4 * 256 * size  # Four meetings.
    assert bytes_of_a_step(200, 1) == bytes_of_a_step(200, 50) == fixed + 200 * 2 * (8 + 4 * 16)
    assert bytes_of_a_step(2000, 5) == fixed + 2000 * 2 * (8 + 4 * 16)


def test_a_sharded_layer_needs_a_process_group(store):
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedEmbeddingBag(ones(store), mode="sum")
