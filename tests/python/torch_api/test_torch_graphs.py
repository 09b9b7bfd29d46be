"""Traced and exported graphs take other batches, and find their tables in another process."""

import os
import shutil

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from twins import DIM, ROWS, close, draw, filled, twins

import embtier
from embtier.torch import Embedding, EmbeddingBag, EmbeddingBagCollection

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:`torch.jit", "ignore:The given buffer"
)


class Everything(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.one, self.bag = Embedding(table), EmbeddingBag(table)
        self.many = EmbeddingBagCollection({"a": table, "b": table, "c": table})

    def forward(self, square, ids, offsets):
        features = {"a": square, "b": (ids, offsets), "c": square[:, 0]}
        parts = self.one(square).flatten(1), self.bag(square), self.bag(ids, offsets)
        return torch.cat([*parts, self.many(features).values()], 1)


def test_a_trace_takes_batches_of_other_shapes(store):
    model = Everything(filled(store, torch.randn(ROWS, DIM)))
    traced = torch.jit.trace(model, (draw(2)[:, :1], torch.arange(3), torch.tensor([0, 1])))
    other = draw(4), torch.arange(9), torch.tensor([0, 2, 2, 7])
    assert torch.equal(traced(*other), model(*other))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_make_fx_records_the_lookups(store, mode):
    table, other = filled(store, weight := torch.randn(ROWS, DIM)), draw()
    for layer, rows in (
        (Embedding(table), weight[other]),
        (EmbeddingBag(table), weight[other].mean(1)),
    ):
        with mode():
            close(make_fx(layer)(draw())(other), rows)


@torch.no_grad()
def test_torch_func_gives_the_stock_result(store):
    stock = nn.EmbeddingBag(ROWS, DIM, mode="sum")
    ours = EmbeddingBag(filled(store, stock.weight), "sum")
    input = torch.arange(6), torch.tensor([0, 1]), torch.rand(6)
    close(torch.func.functionalize(ours)(*input), stock(*input))
    scales = torch.rand(3, 1, 1)
    close(torch.vmap(lambda scale: scale * ours(*input))(scales), scales * stock(*input))


def serve(rank, size, ids, expected):
    ids, expected = torch.tensor(ids), torch.tensor(expected)
    graph = torch.export.load("model.pt2").module()
    with pytest.raises(embtier.NotFoundError, match="0 open stores"):
        graph(ids)
    os.rename("moved", "store")
    close(graph(ids), expected)  # From where the store was.
    with embtier.open("copy") as copy:
        close(graph(ids), expected)
        copy["item"].upsert(ids, torch.ones(*ids.shape, copy["item"].dim))
        assert graph(ids) != expected
        with pytest.raises(RuntimeError, match="train that model"):
            graph(ids).backward()
        with embtier.open("store", readonly=True):
            close(graph(ids), expected)


def test_an_exported_graph_runs_in_a_new_process(tmp_path):
    with embtier.open(tmp_path / "store") as store:
        plain, ours = twins(store)
        dynamic = ({0: torch.export.Dim("examples", max=100)},)
        program = torch.export.export(ours, (draw(),), dynamic_shapes=dynamic)
        torch.export.save(program, tmp_path / "model.pt2")
        ids = draw(9)
        close(program.module()(ids), plain(ids))
    shutil.copytree(tmp_path / "store", tmp_path / "copy")
    (tmp_path / "store").rename(tmp_path / "moved")
    on_ranks(1, tmp_path, serve, ids.tolist(), plain(ids).item())
