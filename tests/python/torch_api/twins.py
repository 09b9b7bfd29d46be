"""The oracle of these tests: the same model on torch.nn layers."""

import copy
import os
import sys
from pathlib import Path

import torch
from torch import nn

import embtier

ROOT = Path(__file__).parents[3]
ROWS, DIM = 20, 5


def rows_of(table, count=ROWS):
    return torch.from_numpy(table.lookup(torch.arange(count)))


def filled(store, weight, name="t", optimizer=None):
    """A table with a dense weight's rows. By default a step subtracts the gradient."""
    table = store.create_table(name, weight.shape[1], optimizer or embtier.SGD(lr=1))
    table.upsert(torch.arange(len(weight)), weight.detach())
    return table


def ones(store, name="t", dim=1):
    """Rows of 1, with Adagrad at a rate of 0.1."""
    return store.create_table(name, dim, embtier.Adagrad(lr=0.1), embtier.Constant(1))


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def same_bits(table, other):
    keys, rows = table.export(state=True)
    other_keys, other_rows = other.export(state=True)
    assert len(keys) > 0
    assert keys.tolist() == other_keys.tolist()
    assert rows.tobytes() == other_rows.tobytes()
    assert table.step == other.step


class Model(nn.Module):
    """Two layers that share a weight, one of them used twice, and a third with its own."""

    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(ROWS, DIM)
        self.history = nn.EmbeddingBag(ROWS, DIM, mode="mean", padding_idx=3)
        self.history.weight = self.item.weight
        self.tags = nn.EmbeddingBag(ROWS, DIM, mode="sum")
        self.attention = nn.Parameter(torch.rand(4))
        self.head = nn.Linear(4 * DIM, 1)

    def forward(self, ids):
        tags = self.tags(ids, per_sample_weights=self.attention.expand(ids.shape))
        parts = [self.item(ids[:, 0]), self.item(ids[:, 1]), self.history(ids), tags]
        return self.head(torch.cat(parts, 1)).float().sub(1).square().mean()


def draw(examples=6):
    return torch.randint(ROWS, (examples, 4))


def twins(store, optimizer=None):
    """A model, and a converted copy."""
    plain = Model()
    return plain, embtier.torch.convert(
        copy.deepcopy(plain), store, optimizer or embtier.SGD(lr=0.1)
    )


def same_model(ours, plain, tolerance=1e-5):
    close(rows_of(ours.item.table), plain.item.weight.detach(), tolerance)
    close(rows_of(ours.tags.table), plain.tags.weight.detach(), tolerance)
    close(ours.attention, plain.attention, tolerance)
    close(ours.head.weight, plain.head.weight, tolerance)


def child_environment():
    """For a Python process that should import the same embtier, and the examples."""
    paths = [Path(embtier.__file__).parents[1], ROOT / "examples", Path(__file__).parent]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}


sys.path += [str(ROOT / "examples"), str(ROOT / "bench" / "torch")]
