"""FSDP2 and hand-written all_reduce on two ranks, against torch.nn layers on the joined batches."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.device_mesh import init_device_mesh
from twins import close

import embtier
from embtier.torch import Optimizer, convert, to_dense

ROWS, DIM, CACHE_BYTES = 80_000, 64, 1 << 20  # Each rank's weights alone are ten times its cache.
SGD = embtier.SGD(lr=0.5)


def stock_model(rows, **options):
    torch.manual_seed(1)
    layer = nn.Embedding(rows, DIM, padding_idx=0, **options)
    nn.init.normal_(layer.weight)
    return nn.Sequential(layer, nn.Linear(DIM, 4), nn.Tanh(), nn.Linear(4, 1))


def nothing(model):
    pass


def train(model, optimizer, batches, after_backward=nothing):
    for ids in batches:
        optimizer.zero_grad()
        model(ids).float().sub(1).square().mean().backward()
        after_backward(model)
        optimizer.step()


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)


def average(model):
    for each in model.parameters():
        dist.all_reduce(each.grad)
        each.grad /= dist.get_world_size()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def matches_stock(rank, name, wrap, rows=50, ours=nothing, theirs=nothing, **options):
    plain = stock_model(rows, sparse=theirs is nothing, **options)
    start, batches = plain[0].weight.detach().clone(), torch.randint(rows, (12, 2, 400))
    with embtier.open(f"{name}-{rank}", dram=CACHE_BYTES) as store:
        model = convert(copy.deepcopy(plain), store, SGD, sharded=True)
        wrap(model)
        optimizer = Optimizer(model, dense=torch.optim.SGD(model.parameters(), 0.5))
        train(model, optimizer, batches[:, rank], ours)
        train(plain, torch.optim.SGD(plain.parameters(), 0.5), batches, theirs)
        assert store["0"].step == 12
        assert rows < ROWS or store.stats()["ssd_rows_read"] > 1000
        tolerance = min(2e-5, (plain[0].weight - start).abs().max().item() / 100)
        close(to_dense(model[0]).weight, plain[0].weight, tolerance)
        close(whole(model[1].weight), plain[1].weight)


def raises_at_the_first_step(wrap, after_backward=nothing):
    with embtier.open(None) as store:
        model = convert(stock_model(50), store, SGD)
        optimizer = Optimizer(model)
        wrap(model)
        with pytest.raises(RuntimeError, match="not sharded.*sharded=True"):
            train(model, optimizer, [torch.arange(4)], after_backward)
        assert store["0"].step == 0


def by_hand(rank, size):
    matches_stock(rank, "by hand", nothing, ours=average)
    matches_stock(rank, "max_norm", nothing, ours=average, max_norm=2.0)
    raises_at_the_first_step(nothing, average)
    with embtier.open(None) as store:
        model = convert(stock_model(50), store, SGD)
        dist.broadcast(model[0].anchor0.data, 0)
        model(torch.arange(4))
        dist.all_reduce(model[0].anchor0.data)  # As in local SGD, which averages the weights.
        model[0].anchor0.data /= size
        with pytest.raises(RuntimeError, match="cannot reach its rows"):
            model(torch.arange(4))


def under_fsdp(rank, size):
    mesh = init_device_mesh("cpu", (size,))

    def shard(*names, **options):
        return lambda model: [
            fully_shard(model.get_submodule(name), mesh=mesh, **options) for name in names
        ]

    matches_stock(rank, "whole", shard(""), ROWS)
    matches_stock(rank, "nested", shard("1", "3", ""), ours=clip, theirs=clip)
    raises_at_the_first_step(shard(""))
    raises_at_the_first_step(shard("1", "3"))
    with embtier.open(None) as store:
        model = convert(stock_model(50), store, SGD, sharded=True)
        shard("0", "", mp_policy=MixedPrecisionPolicy(torch.bfloat16))(model)
        train(model, Optimizer(model), [torch.arange(4)])
        assert store["0"].step == 1
        model(torch.arange(4)).sum().backward()
        with pytest.raises(NotImplementedError, match="summed or averaged"):
            dist.all_reduce(next(model.parameters()).grad, dist.ReduceOp.MAX)


@pytest.mark.parametrize("cases", [by_hand, under_fsdp])
def test_ranks_train_alike_or_raise_at_the_first_step(tmp_path, cases):
    if cases is under_fsdp and torch.__version__ < "2.6":
        pytest.skip("this PyTorch's FSDP2 needs CUDA")
    on_ranks(2, tmp_path, cases)
