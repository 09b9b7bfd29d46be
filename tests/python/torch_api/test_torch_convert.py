"""convert keeps a model's meaning, or refuses it whole."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from twins import DIM, ROWS, Model, close, draw, rows_of, twins

import embtier
from embtier.torch import Optimizer, convert

SGD = embtier.SGD(lr=1)


def test_tied_weights_stay_tied(store):
    plain, ours = twins(store)
    assert list(store) == ["item", "tags"]
    assert ours.history.table is ours.item.table
    assert (ours.item.num_embeddings, ours.item.embedding_dim) == (ROWS, DIM)
    ids = draw()
    close(ours(ids), plain(ids))
    ours.item.requires_grad_(False)
    assert not ours.history(ids).requires_grad


def test_frozen_nested_and_repeated_layers(store):
    shared, frozen = nn.Embedding(ROWS, DIM), nn.Embedding.from_pretrained(torch.randn(ROWS, DIM))
    before = [shared.weight.detach().clone(), frozen.weight.clone()]
    model = nn.ModuleList([nn.ModuleDict({"a": shared, "b": frozen}), shared]).eval()
    assert convert(model, store, SGD) is model
    assert model[1] is model[0]["a"] and not model[1].training
    ids = torch.arange(ROWS)
    (model[1](ids) + model[0]["b"](ids)).sum().backward()
    Optimizer(model).step()
    assert torch.equal(rows_of(store["0.a"]), before[0] - 1)
    assert torch.equal(rows_of(store["0.b"]), before[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_filled_padding_row_is_kept_and_never_moves(store, dtype):
    plain = nn.Sequential(nn.Embedding(ROWS, DIM, padding_idx=-1, dtype=dtype))
    nn.init.normal_(plain[0].weight)
    ours, ids = convert(copy.deepcopy(plain), store, SGD), torch.tensor([ROWS - 1, 4])
    for model, optimizer in [
        (plain, torch.optim.SGD(plain.parameters(), 1)),
        (ours, Optimizer(ours)),
    ]:
        model(ids).sum().backward()
        optimizer.step()
    close(ours(ids), plain(ids))


def test_a_weight_is_copied_in_pieces(store, monkeypatch):
    monkeypatch.setattr(embtier._conversion, "COPY_FLOATS", 7 * DIM)
    plain, ours = twins(store)
    assert torch.equal(rows_of(ours.tags.table), plain.tags.weight) and len(store["tags"]) == ROWS


def test_a_table_that_exists_is_never_overwritten(tmp_path):
    with embtier.open(tmp_path) as store:
        first, _ = twins(store, SGD)
    with embtier.open(tmp_path) as store:
        with pytest.raises(embtier.ExistsError):
            convert(Model(), store, SGD)
        resumed = convert(Model(), store, SGD, exist_ok=True)
        assert torch.equal(rows_of(resumed.item.table), first.item.weight)


def test_a_second_model_never_reads_the_firsts_rows_by_accident(tmp_path):
    def model(value, **options):
        layer = nn.Embedding.from_pretrained(torch.full((1, 1), value), freeze=False)
        return convert(nn.Sequential(layer), store, SGD, exist_ok=True, **options)

    key = torch.tensor(0)
    with embtier.open(tmp_path) as store:
        first = model(1.0)
        with pytest.raises(embtier.ExistsError, match="prefix="):
            model(2.0)
        assert model(2.0, prefix="second.")(key) == 2 and list(store) == ["0", "second.0"]
        first(key).backward()
        Optimizer(first).step()
        again = model(3.0)  # As a trainer builds one, to load the best checkpoint into.
        with pytest.raises(embtier.ExistsError, match="prefix="):
            again(key)
        again.load_state_dict(first.state_dict())
        assert again(key) == 0


def test_small_layers_stay_and_each_other_gets_its_optimizer(store):
    def model():
        return nn.ModuleDict({name: nn.Embedding(len(name), 2) for name in ("a", "bb", "ccc")})

    rules = {"bb": SGD, "ccc": embtier.Adagrad()}
    for prefix, optimizer in [("dict.", rules), ("function.", rules.get)]:
        ours = convert(model(), store, optimizer, prefix=prefix, min_rows=2)
        assert type(ours["a"]) is nn.Embedding
        assert {name: store[prefix + name].optimizer for name in rules} == rules
    for options, words in [({}, r"lacks the layers \['a'\]"), ({"min_rows": 4}, "largest .* 3")]:
        with pytest.raises(ValueError, match=words):
            convert(model(), store, rules, **options)
    with pytest.raises(ValueError, match="share its optimizer"):
        convert(Model(), store, {"item": SGD, "history": embtier.Adam(), "tags": SGD})


def test_a_meta_layer_of_any_size_starts_as_the_stock_layer_would(store):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10**12, 64, padding_idx=0), nn.Linear(64, 1))
        convert(model, store, SGD)
    model.to_empty(device="cpu")[1].reset_parameters()
    ids = torch.arange(200) * 10**9
    rows = model[0](ids)
    assert not rows[0].any() and rows[1:].std().item() == pytest.approx(1, abs=0.05)
    model(ids).sum().backward()
    Optimizer(model).step()
    close(model[0](ids), rows - model[1].weight * (ids > 0)[:, None])
    assert len(store["0"]) == 200


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def hooked():
    layer = nn.Embedding(2, 2)
    layer.register_forward_hook(lambda *_: None)
    return layer


def masked():
    layer = nn.Embedding(2, 2)
    layer.weight.register_hook(torch.zeros_like)
    return layer


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: nn.EmbeddingBag(2, 2, mode="max"), "mode 'max'"),
        (lambda: nn.Embedding(2, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: nn.Embedding(2, 2, max_norm=1, norm_type=1), "norm_type"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(2, 2)), "plain weight"),
        (lambda: Scaled(2, 2), "forward of its own"),
        (hooked, "hooks"),
        (masked, "weight has hooks"),
    ],
)
def test_what_cannot_be_converted_is_refused_or_excluded(store, make, words):
    model = nn.ModuleDict({"fine": nn.Embedding(2, 2), "odd": (odd := make())})
    with pytest.raises(ValueError, match=f"'odd'.*{words}"):
        convert(model, store, SGD)
    assert type(model["fine"]) is nn.Embedding and not store.tables
    convert(model, store, SGD, exclude=["odd"])
    assert model["odd"] is odd and list(store) == ["fine"]


def test_a_tie_to_a_dense_layer_is_refused(store):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="tied to '1.weight'"):
        convert(model, store, SGD)
    with pytest.raises(ValueError, match="tied to 'history.weight'"):
        convert(Model(), store, SGD, exclude=["history"])


def test_a_failure_halfway_changes_nothing():
    model = nn.Sequential(nn.Embedding(2, 2), nn.Embedding(20_000, 64))
    with embtier.open(None, dram="1MiB") as store:
        with pytest.raises(embtier.FullError):
            convert(model, store, SGD)
        assert not store.tables and type(model[0]) is nn.Embedding


def test_misuse_is_refused(store):
    with pytest.raises(TypeError, match="nn.Sequential"):
        convert(nn.Embedding(2, 2), store, SGD)
    with pytest.raises(ValueError, match="no nn.Embedding"):
        convert(nn.Linear(2, 2), store, SGD)
    with pytest.raises(ValueError, match="exclude names"):
        convert(Model(), store, SGD, exclude=["typo"])


def test_a_model_raises_once_another_has_changed_its_table(store):
    def model():
        tied = nn.Embedding.from_pretrained(torch.ones(1, 1), freeze=False)
        return convert(nn.ModuleList([tied, tied]), store, SGD, exist_ok=True)

    def train(model):
        model[0](key).backward()
        Optimizer(model).step()
        return model.state_dict()

    key, first = torch.tensor(0), model()
    best, last, second = train(first), train(first), model()
    second.load_state_dict(last)
    assert first[0](key) == second[0](key) == -1
    for change in partial(second.load_state_dict, best), partial(train, second):
        change()
        for use in lambda: first[0](key), lambda: pickle.dumps(first.state_dict()):
            with pytest.raises(embtier.ExistsError, match="store of its own"):
                use()
        first.load_state_dict(second.state_dict())
        assert first[0](key) == second[1](key)


def test_max_rows_never_drops_a_layers_weights(store):
    with pytest.raises(ValueError, match="max_rows 9"):
        convert(nn.Sequential(nn.Embedding(10, 1)), store, SGD, max_rows=9)
    convert(nn.Sequential(nn.Embedding(10, 1)), store, SGD, max_rows=10)
    assert len(store["0"]) == 10
