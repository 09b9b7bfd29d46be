"""200 steps on Criteo and MovieTweetings, against the same model on torch.nn layers."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from twins import close, rows_of, same_bits

import embtier

from common import read_criteo, read_ratings  # isort: skip  (twins puts the examples on the path)

STEPS = 200


@functools.cache
def steps_of(data, name):
    """The number of ids, and each step's (ids from 0 up, labels)."""
    if name == "criteo":
        batches = list(itertools.islice(read_criteo(data / "criteo_8k_train.tsv", 32), STEPS))
        labels, _, keys = (torch.cat(column) for column in zip(*batches, strict=True))
    else:
        users, movies, labels = read_ratings(data / "movietweetings_100k_ratings.dat")
        keys = torch.stack([users, -movies], 1)
    distinct, ids = keys.unique(return_inverse=True)
    return len(distinct), list(zip(ids.chunk(STEPS), labels.chunk(STEPS), strict=True))


class Clicks(nn.Module):
    def __init__(self, rows, dim):
        super().__init__()
        self.weights = nn.EmbeddingBag(rows, 1, mode="sum", sparse=True)
        self.vectors = nn.Embedding(rows, dim, sparse=True)
        self.head = nn.Linear(dim, 1)
        nn.init.normal_(self.weights.weight, std=0.1)
        nn.init.normal_(self.vectors.weight, std=0.1)

    def forward(self, ids, labels):
        logits = self.weights(ids) + self.head(self.vectors(ids).sum(1).tanh())
        return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels)


def train(model, sparse, steps, before_step=lambda: None):
    dense, losses = torch.optim.SGD(model.head.parameters(), lr=0.05), []
    for batch in steps:
        model.zero_grad()
        losses.append(model(*batch))
        losses[-1].backward()
        before_step()
        dense.step()
        sparse.step()
    assert len(losses) == STEPS
    return torch.stack(losses).detach()


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("name", ["criteo", "movies"])
@pytest.mark.parametrize(
    "kind, plain_kind, options",
    [
        ("SGD", "SGD", {"lr": 0.5}),
        ("Adagrad", "Adagrad", {"lr": 0.05}),
        ("Adam", "SparseAdam", {"lr": 0.01}),
    ],
)
def test_training_matches_torch(data, store, name, kind, plain_kind, options):
    rows, steps = steps_of(data, name)
    plain = Clicks(rows, 8)
    start = plain.vectors.weight.detach().clone()
    ours = embtier.torch.convert(copy.deepcopy(plain), store, getattr(embtier, kind)(**options))
    tables = [plain.weights.weight, plain.vectors.weight]
    sparse, counter = getattr(torch.optim, plain_kind)(tables, **options), itertools.count(1)

    def move_eps():
        """SparseAdam adds eps before it corrects the second moment, and Adam after."""
        if kind == "Adam":
            sparse.param_groups[0]["eps"] = 1e-8 * (1 - 0.999 ** next(counter)) ** 0.5

    expected = train(plain, sparse, steps, before_step=move_eps)
    close(train(ours, embtier.torch.Optimizer(ours), steps), expected)
    close(rows_of(store["weights"], rows), plain.weights.weight.detach())
    close(rows_of(store["vectors"], rows), plain.vectors.weight.detach())
    close(ours.head.weight, plain.head.weight)
    assert (plain.vectors.weight - start).abs().max() > 0.01


def test_a_cache_of_one_percent_gives_the_bits_of_memory(data, tmp_path):
    rows, steps = steps_of(data, "criteo")
    plain = Clicks(rows, 512)  # Wide, so that the smallest budget is under 1% of it.
    with embtier.open(None) as hot, embtier.open(tmp_path, dram="1MiB") as cold:
        losses = []
        for store in (hot, cold):
            model = embtier.torch.convert(copy.deepcopy(plain), store, embtier.Adagrad(lr=0.01))
            batches = embtier.torch.Prefetcher(steps, lambda batch, m=model: {m.vectors: batch[0]})
            losses.append(train(model, embtier.torch.Optimizer(model), batches))
        stats = cold.stats()
        assert stats["dram_budget_bytes"] <= 0.01 * 2 * plain.vectors.weight.nbytes
        assert stats["ssd_rows_read"] > rows
        assert torch.equal(*losses)
        for name in hot:
            same_bits(hot[name], cold[name])


def test_compiled_and_eager_runs_leave_the_same_rows(data):
    rows, steps = steps_of(data, "criteo")
    plain = Clicks(rows, 8)
    with embtier.open(None) as eager, embtier.open(None) as compiled:
        for store in (eager, compiled):
            model = embtier.torch.convert(copy.deepcopy(plain), store, embtier.Adagrad(lr=0.05))
            if store is compiled:
                model = torch.compile(model, fullgraph=True, backend="aot_eager")
            train(model, embtier.torch.Optimizer(model), steps)
        for name in eager:
            same_bits(eager[name], compiled[name])
