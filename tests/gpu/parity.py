"""Trains each layer over a GPU tier beside the same model on torch.nn. It needs no pytest.

Usage: parity.py DEVICE
"""

import contextlib
import copy
import sys
import tempfile

import torch
from torch import nn

import embtier

ROWS, DIM, BAGS, STEPS = 6000, 48, 64, 30


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.Embedding(ROWS, DIM, padding_idx=3)
        self.mean = nn.EmbeddingBag(ROWS, DIM, mode="mean")
        self.weighted = nn.EmbeddingBag(ROWS, DIM, mode="sum")
        self.many = nn.ModuleDict({name: nn.EmbeddingBag(ROWS, 5, mode="sum") for name in "ab"})
        self.weight = nn.Parameter(torch.rand(4 * BAGS))
        self.top = nn.Linear(3 * DIM + 10, 1)
        self.collection = None

    def forward(self, ids, offsets):
        flat = ids.reshape(-1)
        inputs = {"a": (flat, offsets), "b": (ids,)}
        if self.collection is None:
            pooled = [self.many[name](*input) for name, input in inputs.items()]
        else:
            pooled = [self.collection(inputs).values()]
        rows = [
            self.plain(ids).sum(1),
            self.mean(ids.int()),
            self.weighted(flat, offsets, self.weight),
        ]
        return self.top(torch.cat(rows + pooled, 1)).square().mean()


def check(device, make_dense, optimizer):
    torch.manual_seed(1)
    theirs = Model().to(device)
    with tempfile.TemporaryDirectory() as path, embtier.open(path, "1MiB", gpu="1MiB") as store:
        ours = embtier.torch.convert(copy.deepcopy(theirs), store, optimizer)
        tables = {name: layer.table for name, layer in ours.many.items()}
        ours.collection = embtier.torch.EmbeddingBagCollection(tables).to(device)
        optimizers = {
            theirs: [make_dense(theirs.parameters())],
            ours: [make_dense(embtier.torch.dense_parameters(ours)), embtier.torch.Optimizer(ours)],
        }
        for step in range(STEPS):
            ids = (torch.rand(BAGS, 4, device=device) ** 4 * ROWS).long()
            offsets = torch.randint(4 * BAGS, (BAGS,), device=device).sort().values
            offsets[0] = 0
            ours.plain.prefetch(ids)
            ours.collection.prefetch({"a": ids, "b": ids})
            losses = []
            for model, steppers in optimizers.items():
                model.zero_grad()
                losses.append(model(ids, offsets))
                losses[-1].backward()
                if step % 3 == 1:
                    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                if step % 3 == 2:
                    nn.utils.clip_grad_value_(model.parameters(), 0.01)
                for stepper in steppers:
                    stepper.step()
            torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-5)
        tiers = store.stats()["tiers"]
        assert tiers["gpu"]["hits"] and tiers["gpu"]["demotions"] and tiers["ssd"]["hits"], tiers
        torch.testing.assert_close(ours.weight, theirs.weight, rtol=0, atol=1e-5)
        for name, table in store.tables.items():
            rows = torch.from_numpy(table.export()[1])
            torch.testing.assert_close(
                rows, theirs.get_submodule(name).weight.cpu(), rtol=0, atol=1e-5
            )


def main(device):
    adagrad = {"lr": 0.05, "initial_accumulator_value": 0.1}
    check(device, lambda each: torch.optim.SGD(each, lr=0.05), embtier.SGD(lr=0.05))
    with contextlib.nullcontext() if device == "cpu" else torch.cuda.stream(torch.cuda.Stream()):
        check(device, lambda each: torch.optim.Adagrad(each, **adagrad), embtier.Adagrad(**adagrad))
    print(f"The layers match torch.nn on {device}.")


if __name__ == "__main__":
    main(sys.argv[1])
