"""Compiled and eager runs leave the same rows.

Inductor takes a minute to build its C++, so it runs only with EMBTIER_COMPILE_BACKEND=inductor.
The default backend still traces both passes, and drops and merges calls as Inductor does.
"""

import os

import pytest
import torch
from torch import nn
from twins import DIM, ROWS, close, draw, filled, ones, rows_of, same_bits, twins

import embtier
from embtier.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer

BACKEND = os.environ.get("EMBTIER_COMPILE_BACKEND", "aot_eager")


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=BACKEND)


def test_a_model_with_accumulation_clipping_and_changing_shapes():
    with embtier.open(None) as store, embtier.open(None) as other:
        models = []
        for each, wrap in [(store, compiled), (other, lambda model: model)]:
            torch.manual_seed(1)
            _, model = twins(each)
            forward = wrap(model)
            optimizers = [torch.optim.SGD(model.parameters(), lr=0.1), Optimizer(forward)]
            for step in range(3):
                model.zero_grad()
                for examples in (6, 3 + step):  # It compiles again while a gradient waits.
                    forward(draw(examples)).backward()
                torch.autograd.grad(forward(draw()), [model.attention])
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                for optimizer in optimizers:
                    optimizer.step()
            models.append(model)
        if BACKEND == "inductor":  # Which rounds the dense layers in its own way.
            close(*(rows_of(model.item.table) for model in models))
            close(*(rows_of(model.tags.table) for model in models))
        else:
            same_bits(models[0].item.table, models[1].item.table)
            same_bits(models[0].tags.table, models[1].tags.table)
        close(models[0].attention, models[1].attention)


def test_identical_uses_all_count_and_a_lookup_sees_the_last_step(store):
    layer = Embedding(filled(store, torch.zeros(2, 1)))
    optimizer, ids = Optimizer(layer), torch.tensor([0])
    forward = compiled(lambda ids: layer(ids) + layer(ids) + layer(ids))
    for expected in (0, -9, -18):
        ids[0], gradient = 0, torch.ones(1, 1)
        output = forward(ids)
        output.backward(gradient)
        ids[0], gradient[0] = 1, 7  # The caller's to reuse.
        optimizer.step()
        assert output.item() == expected
    assert rows_of(layer.table, 2).flatten().tolist() == [-9, 0]


def test_one_graph_serves_each_layer_with_its_own_table(store):
    forward = compiled(lambda layer, ids: layer(ids, torch.tensor([0, 1])))
    for value in range(12):  # More than Dynamo would compile.
        layer = EmbeddingBag(filled(store, torch.full((2, 1), float(value)), str(value)))
        with torch.no_grad():
            assert forward(layer, torch.tensor([0, 1, 1])).flatten().tolist() == [value, value]


@pytest.mark.parametrize("form", ["dict", "jagged"])
def test_a_collection_with_a_frozen_table(store, form):
    if form == "jagged":
        kind = pytest.importorskip("torchrec").KeyedJaggedTensor
        features = kind(list("cab"), torch.randint(ROWS, (9,)), lengths=torch.tensor([1, 2] * 3))
    else:
        features = {"a": draw(2), "b": draw(2)[:, 0], "c": (draw(1)[0], torch.tensor([0, 3]))}
    tables = []
    for name, wrap in [("compiled", compiled), ("eager", lambda function: function)]:
        shared, frozen = ones(store, name, DIM), ones(store, f"{name} frozen", DIM)
        layer = EmbeddingBagCollection({"a": shared, "b": frozen, "c": shared})
        layer.anchor1.requires_grad_(False)
        output = wrap(layer)(features)
        (output.values().sum() + output["c"].sum()).backward()
        Optimizer(layer).step()
        assert frozen.step == 0
        tables.append(shared)
    same_bits(*tables)
