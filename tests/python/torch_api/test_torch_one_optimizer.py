"""Optimizer(model, dense=...), against one stock optimizer over the model's unconverted twin."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD, Adam, lr_scheduler
from twins import close, draw, ones, rows_of, same_model, twins

import embtier
from embtier.torch import Embedding, Optimizer, dense_parameters

RATIO = 4  # The tables' rate, over the dense one.


def pair(store, parameters=nn.Module.parameters):
    """The stock model with its optimizer, and ours with its own."""
    plain, ours = twins(store, embtier.SGD(lr=0.1))
    groups = [
        {"params": [plain.attention, *plain.head.parameters()]},
        {"params": [plain.item.weight, plain.tags.weight], "lr": 0.1},
    ]
    one = Optimizer(ours, dense=SGD(parameters(ours), lr=0.1 / RATIO))
    return (plain, SGD(groups, lr=0.1 / RATIO)), (ours, one)


def parameters_of(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


@pytest.mark.parametrize("parameters", [nn.Module.parameters, dense_parameters])
@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_a_closure_that_clips_the_optimizers_parameters(store, parameters, clip):
    sides = pair(store, parameters)
    for ids in [draw() for _ in range(3)]:
        losses = []
        for model, optimizer in sides:

            def closure(model=model, optimizer=optimizer, ids=ids):
                model(ids.flip(1)).backward()
                optimizer.zero_grad()
                (loss := model(ids)).backward()
                clip(parameters_of(optimizer), 0.05)
                return loss

            losses.append(optimizer.step(closure=closure))
        close(*losses)
    same_model(sides[1][0], sides[0][0])


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 4),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, 9, cycle_momentum=False),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer.dense, 3, eta_min=0.01),
    ],
)
def test_a_scheduler_scales_the_tables_rates(store, schedule):
    (plain, stock), (ours, one) = sides = pair(store)
    scheduler = schedule(one)
    for ids in [draw() for _ in range(4)]:
        (group,) = one.param_groups
        stock.param_groups[0]["lr"], stock.param_groups[1]["lr"] = group["lr"], RATIO * group["lr"]
        for model, optimizer in sides:
            optimizer.zero_grad()
            model(ids).backward()
            optimizer.step()
        scheduler.step()
    same_model(ours, plain)


def test_a_table_follows_the_group_of_its_layer(store):
    model = nn.ModuleList([Embedding(ones(store, name)) for name in "ab"])
    dense = SGD([{"params": layer.parameters()} for layer in model], lr=torch.tensor(2.0))
    optimizer = Optimizer(model, dense=dense)
    optimizer.param_groups[1]["lr"] = 6
    sum(layer(torch.tensor(0)) for layer in model).backward()
    optimizer.step()
    assert [rows_of(layer.table, 1).item() for layer in model] == pytest.approx([0.9, 0.7])


def test_the_scaler_skips_both_parts_or_neither(store):
    sides = pair(store, dense_parameters)
    batches = [(draw(), factor) for factor in (1, torch.inf, 1)]
    for model, optimizer in sides:
        scaler = torch.amp.GradScaler("cpu")
        for ids, factor in batches:
            optimizer.zero_grad()
            scaler.scale(model(ids) + factor * model.item(ids).mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32768
    same_model(sides[1][0], sides[0][0])


@pytest.mark.parametrize("distributed", [False, True])
def test_a_loaded_state_restores_the_rates_and_the_moments(store, distributed):
    results = []
    for name in ("whole", "resumed"):
        torch.manual_seed(0)
        model = nn.Sequential(Embedding(ones(store, name)), nn.Linear(1, 1))
        optimizer = Optimizer(model, dense=Adam(dense_parameters(model), lr=0.01))
        optimizer.param_groups[0]["lr"] = 0.005
        for step in range(4):
            if name == "resumed" and step == 2:
                old, optimizer = optimizer, Optimizer(model, dense=Adam(dense_parameters(model)))
                if distributed:
                    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, old))
                else:
                    optimizer.load_state_dict(copy.deepcopy(old.state_dict()))
                assert optimizer.param_groups is optimizer.dense.param_groups
            model(torch.tensor([0])).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append([rows_of(store[name], 1), model[1].weight])
    close(*results, tolerance=0)


def test_lbfgs_fits_the_dense_part_after_one_step_of_the_tables(store):
    model = nn.Sequential(Embedding(ones(store)), nn.Linear(1, 1))
    optimizer = Optimizer(model, dense=torch.optim.LBFGS(model.parameters()))

    def closure():
        optimizer.zero_grad()
        (loss := model(torch.tensor([0])).sub(5).square().sum()).backward()
        return loss

    assert optimizer.step(closure) > 1 and closure() < 1e-6 and store["t"].step == 1


def test_misuse_is_refused(store):
    layer = Embedding(ones(store))
    with pytest.raises(TypeError, match="such as torch.optim.Adam"):
        Optimizer(layer, dense=Adam)
    with pytest.raises(ValueError, match="negate the loss"):
        Optimizer(layer, dense=SGD(layer.parameters(), maximize=True))
    optimizer = Optimizer(layer, dense=SGD(layer.parameters(), lr=0))
    with pytest.raises(ValueError, match="with or without dense="):
        optimizer.load_state_dict(Optimizer(layer).state_dict())
    optimizer.param_groups[0]["lr"] = 1
    with pytest.raises(ValueError, match="from 0.0 to 1.0"):
        optimizer.step()


def test_a_group_whose_rate_is_zero_freezes_its_table(store):
    model, key = nn.Sequential(Embedding(ones(store)), nn.Linear(1, 1)), torch.tensor([0])
    groups = [{"params": model[1].parameters()}, {"params": model[0].parameters(), "lr": 0}]
    optimizer = Optimizer(model, dense=SGD(groups, lr=0.1))
    model(key).backward()
    optimizer.step()
    assert model[0](key) == 1
