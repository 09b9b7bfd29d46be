"""What is done to a layer's weight or parameters has the stock effect, or names the remedy."""

import runpy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD
from twins import ones

import embtier
from embtier.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer, _compat

KEY = torch.tensor([0])


def xavier(layer):
    for each in layer.parameters():
        if each.dim() > 1:
            nn.init.xavier_uniform_(each)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(1, 1))),
        lambda layer: setattr(layer, "weight", torch.ones(1, 1)),
        lambda layer: setattr(layer, "anchor0", nn.Parameter(torch.ones(1, 1))),
        lambda layer: layer.register_buffer("weight", torch.ones(1, 1)),
        lambda layer: nn.init.constant_(*layer.parameters(), 2),
        lambda layer: nn.init.zeros_(*layer.double().parameters()),
        lambda layer: nn.init.zeros_(*layer.to("meta").to_empty(device="cpu").parameters()),
        lambda layer: layer.anchor0.clamp_(-1, 1),
        lambda layer: layer.anchor0.data.clamp_(-1, 1),
        lambda layer: setattr(layer.anchor0, "data", layer.anchor0.data.clip(max=1)),
        xavier,
    ],
)
def test_a_write_raises_at_once(store, write):
    layer = Embedding(ones(store))
    with pytest.raises(RuntimeError, match="cannot reach its rows.*upsert"):
        write(layer)
    assert layer(KEY).item() == 1


@pytest.mark.parametrize(
    "use", [lambda layer: layer(KEY), torch.no_grad()(lambda layer: layer(KEY)), nn.Module.double]
)
@pytest.mark.parametrize(
    "write",
    [
        lambda anchor, other: anchor.data.zero_(),
        # These keep the anchor's value.
        torch.no_grad()(lambda anchor, other: torch.clamp_(anchor, -1, 1)),
        torch.no_grad()(lambda anchor, other: torch.clamp(anchor, -1, 1, out=anchor)),
        torch.no_grad()(lambda anchor, other: torch._foreach_clamp_max_([anchor], 1)),
        lambda anchor, other: torch.nan_to_num_(anchor.detach()),
        lambda anchor, other: nn.functional.hardtanh_(anchor.data),
        lambda anchor, other: anchor.data.masked_fill_(anchor.abs() > 1, 0),
        lambda anchor, other: setattr(anchor, "data", torch.clamp(anchor.data, -1, 1)),
        lambda anchor, other: torch.clamp_(anchor.data, min=0),
        lambda anchor, other: anchor.data.copy_(other.data),
        lambda anchor, other: torch._foreach_mul_([anchor.detach()], 0.999),
        lambda anchor, other: setattr(anchor, "data", torch.ones(4, 4)),
    ],
)
def test_a_write_through_an_alias_raises_at_the_next_use(store, write, use):
    layer, other = Embedding(ones(store)), Embedding(ones(store, "other"))
    write(layer.anchor0, other.anchor0)
    with pytest.raises(RuntimeError, match="cannot reach its rows"):
        use(layer)
    assert layer(KEY).item() == 1


@pytest.mark.parametrize("use", [lambda layer: layer(KEY), nn.Module.state_dict])
@pytest.mark.parametrize("decay", [0.5, 0.999, 1])
def test_an_average_or_an_older_copy_of_the_parameters_raises(store, decay, use):
    layer = Embedding(ones(store))
    other, average = Embedding(layer.table), layer.anchor0.detach().clone()
    layer(KEY).backward()
    Optimizer(layer).step()
    assert layer(KEY) == other(KEY)
    layer.anchor0.data.copy_(average.lerp(layer.anchor0, 1 - decay))
    with pytest.raises(RuntimeError, match="cannot reach its rows"):
        use(layer)


def test_reset_parameters_raises_once_there_are_rows(store):
    layer = Embedding(store.create_table("items", 1))
    layer.reset_parameters()
    layer(KEY).backward()
    Optimizer(layer).step()
    with pytest.raises(RuntimeError, match="overwrite"):
        layer.reset_parameters()


def test_a_program_that_averages_its_ranks_also_runs_on_one(store, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer = Embedding(ones(store))
    dist.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        dist.all_reduce(layer.anchor0.data.div_(dist.get_world_size()))
        layer.anchor0.data = layer.anchor0.data / dist.get_world_size()
        assert layer(KEY).item() == 1
    finally:
        dist.destroy_process_group()


def test_moving_a_layer_is_no_write(store):
    layer = Embedding(ones(store))
    optimizer = Optimizer(layer)
    layer.half().bfloat16().double().share_memory().to_empty(device="cpu")(KEY).backward()
    layer.cpu()
    layer.anchor0.data = layer.anchor0.data.contiguous()
    optimizer.step()
    with torch.inference_mode():
        assert layer.float()(KEY).item() == pytest.approx(0.9)


@pytest.mark.parametrize("wrap", [lambda f: f, partial(torch.compile, backend="aot_eager")])
def test_a_penalty_raises_unless_it_is_nothing(store, wrap):
    layer = Embedding(ones(store))
    loss = wrap(lambda rate: layer(KEY) + rate * sum(p.square().sum() for p in layer.parameters()))
    loss(torch.tensor(0.0)).backward()
    with pytest.raises(RuntimeError, match="penalty.*weight_decay"):
        loss(torch.tensor(1e-8)).backward()
    with pytest.raises(RuntimeError, match="penalty"):
        layer.anchor0.abs().backward()


def test_a_hook_or_an_option_that_would_be_ignored_raises(store):
    layer = Embedding(ones(store))
    with pytest.raises(RuntimeError, match="hook the layer's output"):
        layer.anchor0.register_hook(torch.zeros_like)
    with pytest.raises(AttributeError, match="no scale_grad_by_freq"):
        layer.scale_grad_by_freq = True
    optimizer = Optimizer(layer)
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match="only its group's lr"):
        optimizer.step()


@pytest.mark.parametrize("closure", [False, True])
def test_a_stock_optimizer_alone_raises_at_its_first_step(store, closure):
    layer = Embedding(ones(store))
    optimizer = SGD(layer.parameters())
    with pytest.raises(RuntimeError, match=r"Optimizer\(model, dense=optimizer\)"):
        optimizer.step((lambda: layer(KEY).backward()) if closure else layer(KEY).backward())


@pytest.mark.parametrize(
    ("kind", "stock"), [(Embedding, nn.Embedding), (EmbeddingBag, nn.EmbeddingBag)]
)
def test_a_loop_that_picks_layers_by_their_stock_class_finds_ours(store, kind, stock):
    model = nn.Sequential(kind(ones(store)), stock(3, 1))
    picked = [each for each in model.modules() if isinstance(each, stock)]
    with pytest.raises(AttributeError, match="requires_grad_.*initializer"):
        for each in picked:
            nn.init.zeros_(each.weight)
    for each in picked:
        each.requires_grad_(False)
    assert not model[0](KEY[None]).requires_grad
    embtier.torch.convert(model, store, embtier.SGD())
    assert list(store) == ["t", "1"]


def test_the_data_of_other_parameters_is_as_it_was(store):
    Embedding(ones(store))
    dense = nn.Linear(1, 1)
    dense.weight.data = torch.tensor([[5.0]])
    dense.weight.data.clamp_(-2, 2)
    scale = torch.compile(lambda x: x * dense.weight.data, backend="eager", fullgraph=True)
    assert scale(torch.ones(1)).item() == 2


def test_a_state_dict_has_just_the_names_of_the_parameters(store):
    table = ones(store)
    for layer in Embedding(table), EmbeddingBag(table), EmbeddingBagCollection({"f": table}):
        model = nn.Sequential(layer, nn.Linear(1, 1))
        assert list(model.state_dict()) == [name for name, _ in model.named_parameters()]


def test_reading_the_weight_says_what_to_use(store):
    layer = Embedding(ones(store))
    assert not hasattr(layer, "weight")
    with pytest.raises(AttributeError, match="lookup.*to_dense"):
        layer.weight  # noqa: B018


def test_an_old_pytorch_names_the_remedy(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.4.1"))
    with pytest.raises(ImportError, match="2.5 or later, but this is 2.4.1"):
        runpy.run_path(_compat.__file__)
