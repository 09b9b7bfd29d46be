"""The ordinary training loop. Most tests run one loop on a model and on its converted twin."""

import gc
import itertools
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from twins import DIM, close, draw, filled, ones, rows_of, same_model, twins

import embtier
from embtier.torch import Embedding, EmbeddingBagCollection, Optimizer, Prefetcher, _gradient

KEY = torch.tensor([0])


def run_both(store, loop, steps=4, tolerance=1e-5):
    """`loop(model, optimizers, ids)` takes a step. The dense optimizer holds every parameter."""
    plain, ours = twins(store)
    start = plain.item.weight.detach().clone()
    theirs = [SGD(plain.parameters(), lr=0.1)]
    both = [SGD(ours.parameters(), lr=0.1), Optimizer(ours)]
    for _ in range(steps):
        ids = draw()
        close(loop(ours, both, ids), loop(plain, theirs, ids), tolerance)
    same_model(ours, plain, tolerance)
    assert (plain.item.weight - start).abs().max() > 100 * tolerance
    assert ours.item.table.step == steps


def step_all(optimizers):
    for optimizer in optimizers:
        optimizer.step()


def test_accumulation_makes_one_step(store):
    layer = Embedding(ones(store))
    optimizer = Optimizer(layer)
    for _ in range(2):
        layer(KEY).sum().backward()
    assert (layer(KEY).item(), layer.table.step) == (1, 0)
    optimizer.step()
    optimizer.step()  # The gradient is used up.
    (row,) = layer.table.export(state=True)[1]
    assert (row["weights"][0], row["slots"][0]) == (pytest.approx(0.9), 4)
    assert layer.table.step == 1


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through", ["model", "optimizers", "dense"])
def test_zero_grad_drops_the_gradient(store, through, set_to_none):
    def loop(model, optimizers, ids):
        model(ids.flip(1)).backward()
        for each in {"model": [model], "optimizers": optimizers, "dense": optimizers[:1]}[through]:
            each.zero_grad(set_to_none)
        loss = model(ids)
        loss.backward(retain_graph=True)
        loss.backward()
        step_all(optimizers)
        return loss

    run_both(store, loop)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_after_zero_grad_does_nothing(store, set_to_none):
    layer = Embedding(ones(store))
    optimizer = Optimizer(layer)
    for each in (layer, optimizer):
        layer(KEY).sum().backward()
        each.zero_grad(set_to_none)
        optimizer.step()
    assert (len(layer.table), layer.table.step) == (0, 0)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_each_optimizer_may_step_and_clear_in_turn(store, order, set_to_none):
    def loop(model, optimizers, ids):
        model(ids).backward()
        for optimizer in optimizers[::order]:
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    run_both(store, loop)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_dense_optimizer_over_all_parameters_does_no_harm(store, monkeypatch, options, closure):
    plain, ours = twins(store)
    tables = [plain.item.weight, plain.tags.weight]
    rest = [plain.attention, *plain.head.parameters()]
    sides = [
        (plain, torch.optim.AdamW(rest, **options), SGD(tables, lr=0.1)),
        (ours, torch.optim.AdamW(ours.parameters(), **options), Optimizer(ours)),
    ]
    if not closure:
        monkeypatch.setattr(_gradient, "gradient_norm", None)  # A loop pays only if it asks.
    for ids in [draw(), draw()]:
        for model, dense, sparse in sides:
            model.zero_grad()
            model(ids).backward()
            dense.step((lambda: model(ids).backward()) if closure else None)  # noqa: B023
            sparse.step()
    same_model(ours, plain)


def test_schedulers_and_groups_set_the_rate(store):
    tables = [filled(store, torch.zeros(1, 1), name, embtier.SGD(lr=1)) for name in "ab"]
    layer = EmbeddingBagCollection(dict(zip("ab", tables, strict=True)))
    optimizer = Optimizer(layer)
    assert [group["table"] for group in optimizer.param_groups] == ["a", "b"]
    optimizer.param_groups[1]["lr"] = 8
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    for _ in range(3):
        optimizer.step(lambda: layer({"a": KEY, "b": KEY}).values().sum().backward())
        scheduler.step()
    assert [rows_of(table, 1).item() for table in tables] == [-1.75, -14]
    assert Optimizer(layer, lr=0).param_groups[0]["lr"] == 0


def by_hand(parameters):
    norm = sum(each.grad.data.square().sum() for each in parameters if each.grad is not None) ** 0.5
    for each in parameters:
        if each.grad is not None:
            each.grad.detach().div_(norm * 2)
    return norm


def by_value(parameters, **options):
    clip_grad_value_(parameters, 0.05, **options)
    return clip_grad_norm_(parameters, 1e9)


@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters: clip_grad_norm_(parameters, 0.5),
        lambda parameters: clip_grad_norm_(parameters, 1e9),
        lambda parameters: clip_grad_norm_(parameters, 0.5, foreach=True),
        lambda parameters: clip_grad_norm_(parameters, 2, norm_type=1),
        lambda parameters: clip_grad_norm_(parameters, 0.3, norm_type="inf", foreach=True),
        by_hand,
        by_value,
        lambda parameters: by_value(parameters, foreach=True),
    ],
)
def test_clipping_sees_the_true_gradient(store, clip):
    def loop(model, optimizers, ids):
        model.zero_grad()
        norms = []
        for half in ids.chunk(2):  # The second gradient is added to a clipped one.
            model(half).backward()
            norms.append(clip(list(model.parameters())).log())
        step_all(optimizers)
        return norms

    run_both(store, loop)


def test_the_norm_counts_a_table_once_however_many_layers_use_it(store):
    table = ones(store)
    model = nn.ModuleList([Embedding(table), Embedding(table)])
    (3 * model[0](KEY) + model[1](KEY)).sum().backward()
    assert clip_grad_norm_(model.parameters(), 1) == 4


def test_what_cannot_reach_the_gradient_raises(store):
    layer = Embedding(ones(store))
    optimizer, (anchor,) = Optimizer(layer), layer.parameters()
    layer(KEY).sum().backward()
    with pytest.raises(NotImplementedError, match="no add_"):
        anchor.grad.add_(1)
    anchor.grad = anchor.grad / 2
    with pytest.raises(RuntimeError, match="in place"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="cannot return the gradient"):
        torch.autograd.grad(layer(KEY).sum(), [anchor])


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_leaves_the_bits_of_the_unscaled_run(unscale, fused):
    results = []
    for enabled in (False, True):
        torch.manual_seed(1)
        with embtier.open(None) as store:
            _, model = twins(store, embtier.Adagrad(lr=0.1, initial_accumulator_value=1))
            optimizers = [SGD(model.parameters(), lr=0.1, fused=fused), Optimizer(model)]
            scaler = torch.amp.GradScaler("cpu", enabled=enabled)
            for _ in range(3):
                model.zero_grad()
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(draw())
                scaler.scale(loss).backward()
                if unscale:
                    for optimizer in optimizers:
                        scaler.unscale_(optimizer)
                    clip_grad_norm_(model.parameters(), 0.5)
                for optimizer in optimizers:
                    scaler.step(optimizer)
                scaler.update()
            assert model.item.table.step == 3
            results.append([rows_of(model.item.table), rows_of(model.tags.table)])
    close(*results, tolerance=0)


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 4e33])  # The last overflows in the sum.
def test_an_overflow_skips_the_step(store, bad, clip):
    layer = Embedding(ones(store))
    optimizer, scaler = Optimizer(layer), torch.amp.GradScaler("cpu")
    for factor, row, step in [(bad, 1, 0), (1, 0.9, 1)]:
        layer.zero_grad()
        scaler.scale((layer(KEY.repeat(2)) * factor).sum()).backward()
        if clip:
            scaler.unscale_(optimizer)
            clip_grad_norm_(layer.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        assert (layer(KEY).item(), layer.table.step) == (pytest.approx(row), step)
    assert scaler.get_scale() == 32768


def test_a_skipped_step_uses_its_gradient_up_too(store):
    layer = Embedding(ones(store), sparse=True)
    optimizer, scaler = Optimizer(layer), torch.amp.GradScaler("cpu")
    for factor in [torch.inf, 1]:
        scaler.scale((layer(KEY) * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (layer(KEY).item(), layer.table.step) == (pytest.approx(0.9), 1)


def test_assigning_to_a_gradient_raises(store):
    layer = Embedding(ones(store))
    layer(KEY).sum().backward()
    (gradient,) = (each.grad for each in layer.parameters())
    with pytest.raises(NotImplementedError, match="in place"):
        gradient.data = gradient.data / 2
    with pytest.raises(NotImplementedError, match="in place"):
        torch.clamp(gradient, -0.1, 0.1, out=gradient)


def test_tables_may_step_less_often_than_the_dense_parameters(store):
    table = filled(store, torch.zeros(1, 1), "t", embtier.SGD(lr=1))
    model = nn.Sequential(Embedding(table), nn.PReLU(init=1))
    dense, sparse = SGD(embtier.torch.dense_parameters(model), lr=0), Optimizer(model)
    assert dense.param_groups[0]["params"] == [model[1].weight]
    for batch in range(4):
        model(KEY).sum().backward()
        dense.step()
        dense.zero_grad()
        if batch % 2:
            sparse.step()
    assert (rows_of(table, 1).item(), table.step) == (-4, 2)


def test_leaving_a_prefetched_iterator_loses_no_batch():
    batches = Prefetcher(iter(range(5)), lambda batch: {})
    assert [list(itertools.islice(batches, 2)) for _ in range(4)] == [[0, 1], [2, 3], [4], []]


def test_a_gradient_that_is_not_finite_raises_and_changes_no_table(store):
    model = nn.ModuleList([Embedding(ones(store, "a")), Embedding(ones(store, "b"))])
    optimizer = Optimizer(model)
    (model[0](KEY) + model[1](KEY) * torch.inf).sum().backward()
    with pytest.raises(embtier.InvalidError, match="'b'.*not finite"):
        optimizer.step()
    assert [(len(each.table), each.table.step) for each in model] == [(0, 0)] * 2


def test_the_caller_may_reuse_its_tensors(store):
    layer = embtier.torch.EmbeddingBag(
        filled(store, torch.zeros(4, 1)), "sum", include_last_offset=True
    )
    ids, offsets = torch.tensor([0, 1, 1]), torch.tensor([0, 1, 3])
    weights, gradient = torch.tensor([1.0, 2, 3]), torch.tensor([[1.0], [10]])
    output = layer(ids, offsets, weights)
    for tensor in (ids, offsets, weights):
        tensor.numpy()[:] = 3  # Behind autograd's back.
    output.add_(1).backward(gradient)
    layer(torch.tensor([[2], [3]])).backward(gradient)
    gradient.numpy()[:] = 7
    Optimizer(layer).step()
    assert rows_of(layer.table, 4).flatten().tolist() == [-1, -50, -1, -10]


@pytest.mark.parametrize("way", ["torch", "numpy", "shared", "view"])
def test_a_gradient_may_be_written_over_before_the_step(store, way):
    tables = {name: filled(store, torch.zeros(1, 1), name) for name in "ab"}
    layer, whole = EmbeddingBagCollection(tables), torch.tensor([[0.0, 0], [3, 4]])
    gradient = whole[1:] if way == "view" else whole[1:].clone()
    if way == "shared":
        gradient.share_memory_()
    alias = gradient.numpy() if way == "numpy" else gradient
    layer({"a": KEY, "b": KEY}).values().backward(gradient)
    clip_grad_value_([layer.anchor0], 2)  # Reads the columns of one table, and leaves the other's.
    alias[:] = 7
    Optimizer(layer).step()
    assert [rows_of(table, 1).item() for table in tables.values()] == [-2, -4]
    assert gradient.tolist() == [[7, 7]]


def test_only_a_backward_pass_that_asks_for_the_tables_trains_them(store):
    def loop(model, optimizers, ids):
        model.zero_grad()
        torch.autograd.grad(model(ids), [model.attention])
        model(ids).backward(inputs=[model.attention])
        model(ids).backward(inputs=list(model.item.parameters()))
        model(ids).backward(inputs=list(model.parameters()))
        step_all(optimizers)

    run_both(store, loop)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(store, reentrant):
    def loop(model, optimizers, ids):
        model.zero_grad()
        one = torch.ones((), requires_grad=True)
        checkpoint(lambda x: x * model(ids), one, use_reentrant=reentrant).backward()
        step_all(optimizers)

    run_both(store, loop)


def test_freezing_is_for_a_layer_and_an_unused_table_takes_no_step(store):
    table = filled(store, torch.zeros(1, 1))
    teacher, student, unused = Embedding(table), Embedding(table), Embedding(ones(store, "unused"))
    assert not teacher.requires_grad_(False)(KEY).requires_grad
    (5 * teacher(KEY) + student(KEY)).sum().backward()
    Optimizer(nn.ModuleList([teacher, student, unused])).step()
    assert (student(KEY).item(), unused.table.step) == (-1, 0)


def test_tables_of_two_stores(store):
    with embtier.open(None) as other:
        model = nn.ModuleList([Embedding(ones(store)), Embedding(ones(other))])
        (model[0](KEY) - model[1](KEY)).sum().backward()
        Optimizer(model).step()
        assert [each(KEY).item() for each in model] == pytest.approx([0.9, 1.1])


@pytest.mark.parametrize("has_optimizer, passes", [(False, 3), (True, 100)])
def test_a_loop_that_never_steps_is_told(store, has_optimizer, passes):
    layer = Embedding(ones(store))
    optimizer = Optimizer(layer) if has_optimizer else None
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(150 if optimizer else 0):
            layer(KEY).sum().backward()
            optimizer.step()
        for _ in range(passes - 1):
            (layer(KEY) + layer(KEY)).sum().backward()
    with pytest.warns(RuntimeWarning, match=f"'t' has had {passes} backward passes and no step"):
        layer(KEY).sum().backward()


def test_a_dropped_model_frees_its_gradient(store):
    layer = Embedding(ones(store))
    layer(KEY).sum().backward()
    rows = weakref.ref(layer._pending_gradients[0].parts[0][0].rows)
    del layer
    gc.collect()
    assert rows() is None


def test_misuse_of_the_optimizer_is_refused(store):
    layer, other = Embedding(ones(store)), Embedding(ones(store, "other"))
    with pytest.raises(TypeError, match=r"Optimizer\(model\)"):
        Optimizer(layer.parameters())
    with pytest.raises(ValueError, match="no embtier layer"):
        Optimizer(nn.Embedding(1, 1))
    with pytest.raises(ValueError, match="lr is -1"):
        Optimizer(layer, lr=-1)
    with pytest.raises(TypeError, match="only the tables"):
        Optimizer(layer).add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(ValueError, match=r"for the tables \['other'\]"):
        Optimizer(layer).load_state_dict(Optimizer(other).state_dict())


def test_forked_workers_and_prefetching_change_nothing(tmp_path):
    weight, ids = torch.randn(600, DIM), torch.randperm(600)
    with embtier.open(tmp_path) as store:
        filled(store, weight, "a")
        filled(store, weight, "b")
    with embtier.open(tmp_path, background=False) as store:
        model = nn.ModuleList([Embedding(store["a"]), EmbeddingBagCollection({"f": store["b"]})])
        optimizer = Optimizer(model)
        loader = DataLoader(TensorDataset(ids), 100, num_workers=2, multiprocessing_context="fork")
        batches = Prefetcher(loader, lambda batch: {model[0]: batch[0], model[1]: {"f": batch[0]}})
        assert len(batches) == 6
        for epoch in range(2):
            for number, (batch,) in enumerate(batches):
                assert torch.equal(batch, ids.split(100)[number])
                read = 1200 if epoch else min(200 * (number + 2), 1200)
                assert store.stats()["prefetched_rows"] == store.stats()["ssd_rows_read"] == read
                (model[0](batch) + model[1]({"f": batch})["f"]).sum().backward()
                optimizer.step()
    with embtier.open(tmp_path) as store:
        for name in "ab":
            assert torch.equal(rows_of(store[name], 600), weight - 1 - 1)


def test_a_lookup_in_a_forked_worker_fails_clearly(store):
    layer = Embedding(ones(store))
    loader = DataLoader(
        [KEY], None, num_workers=1, collate_fn=layer, multiprocessing_context="fork"
    )
    with pytest.raises(embtier.ForkedError):
        list(loader)
    assert layer(KEY).item() == 1


def test_prefetcher_says_what_it_needs(store):
    layer = Embedding(ones(store))
    assert list(Prefetcher([], lambda batch: {})) == []
    with pytest.raises(TypeError, match="function from a batch"):
        Prefetcher([KEY], layer)
    with pytest.raises(TypeError, match="function from a batch"):
        list(Prefetcher([KEY], lambda batch: batch))
