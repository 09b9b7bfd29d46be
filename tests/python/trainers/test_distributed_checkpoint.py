"""torch.distributed.checkpoint takes a model and its optimizer back to any of six saves."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from trainer_twins import (
    ADAGRAD,
    DIM,
    ROWS,
    adagrad,
    assert_spilled,
    examples,
    open_store,
)

import embtier


def build():
    torch.manual_seed(1)
    return nn.Sequential(nn.EmbeddingBag(ROWS, DIM), nn.Linear(DIM, 1))


def learn(model, optimizer, seed):
    ids, labels = examples(64, seed)
    nn.functional.mse_loss(model(ids), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_same_outputs(model, stock):
    """Compare them on every id that was trained."""
    ids = torch.cat([examples(64, seed)[0] for seed in range(4)]).view(-1, 1)
    with torch.no_grad():
        torch.testing.assert_close(model(ids), stock(ids), atol=1e-5, rtol=0)
    for each in model, stock:
        getattr(each, "reshard", lambda: None)()


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_six_and_resume_each(rank=0, size=1):
    with open_store(f"store{rank}", ROWS // size) as store:
        stock, ours = build(), embtier.torch.convert(build(), store, ADAGRAD, sharded=size > 1)
        if size > 1:
            for model in stock, ours:
                fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
        runs = {
            "stock": (stock, adagrad(stock.parameters())),
            "ours": (ours, embtier.torch.Optimizer(ours, dense=adagrad(ours.parameters()))),
        }
        for step in range(6):
            for name, run in runs.items():
                learn(*run, step % 2 + 2 * rank)
                dcp.save(state_of(*run), checkpoint_id=f"{name}/{step}")
        assert_spilled(store)
        for step in 3, 0, 5, 1, 4, 2:
            for name, run in runs.items():
                state = state_of(*run)
                dcp.load(state, checkpoint_id=f"{name}/{step}")
                set_state_dict(
                    *run, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
                )
                learn(*run, 2 * rank)
            assert_same_outputs(ours, stock)
        del state
        learn(*runs["ours"], 0)
        assert len({name[: len("state-dict-") + 16] for name in store.versions}) == 6

        # With these options only rank 0 gets a state dict, and it sends that to the others.
        options = StateDictOptions(
            full_state_dict=True, cpu_offload=True, broadcast_from_rank0=size > 1
        )
        learn(*runs["stock"], 0)
        for model, optimizer in runs.values():
            state = copy.deepcopy(get_model_state_dict(model, options=options))
            learn(model, optimizer, rank)
            set_model_state_dict(model, state, options=options)
        assert_same_outputs(ours, stock)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_each_of_six_saves_resumes_as_with_stock_layers():
    save_six_and_resume_each()


def test_so_it_does_on_two_ranks_under_fsdp2(tmp_path):
    on_ranks(2, tmp_path, save_six_and_resume_each)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("to_save", [get_model_state_dict, nn.Module.state_dict])
@pytest.mark.parametrize("to_load", [get_model_state_dict, nn.Module.state_dict])
def test_either_kind_of_state_dict_loads_what_the_other_saved(to_save, to_load):
    with open_store("store", ROWS) as store:
        stock, ours = build(), embtier.torch.convert(build(), store, ADAGRAD)
        optimizer = embtier.torch.Optimizer(ours, dense=adagrad(ours.parameters()))
        learn(stock, adagrad(stock.parameters()), 0)
        learn(ours, optimizer, 0)
        dcp.save(to_save(ours), checkpoint_id="saved")
        learn(ours, optimizer, 1)
        state = to_load(ours)
        dcp.load(state, checkpoint_id="saved")
        ours.load_state_dict(state)
        assert_same_outputs(ours, stock)
