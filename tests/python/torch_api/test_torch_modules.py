"""Each module's output and gradients, against torch.nn's."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from twins import DIM, ROWS, close, filled, ones, rows_of

import embtier
from embtier.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer


def check_step(layer, output, expected, *tables_and_weights):
    close(output, expected)
    gradient = torch.randn(expected.shape)
    expected.backward(gradient)
    output.backward(gradient)
    Optimizer(layer).step()
    for table, weight in tables_and_weights:
        close(rows_of(table), (weight - weight.grad).detach())


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 0), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_embedding_matches_torch(store, shape, dtype):
    plain = nn.Embedding(ROWS, DIM, padding_idx=2)
    layer = Embedding(filled(store, plain.weight), padding_idx=2)
    layer.table.upsert([2], torch.ones(1, DIM))  # Which must neither show nor move.
    ids = torch.randint(5, shape, dtype=dtype)
    expected = plain(ids)
    with torch.no_grad():
        plain.weight[2] = 1
    check_step(layer, layer(ids), expected, (layer.table, plain.weight))


@pytest.mark.parametrize("form", ["matrix", "column", "offsets", "last offset"])
@pytest.mark.parametrize("mode, weighted", [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_bag_matches_torch(store, form, mode, weighted, padding_idx):
    options = {"mode": mode, "padding_idx": padding_idx}
    options["include_last_offset"] = form == "last offset"
    plain = nn.EmbeddingBag.from_pretrained(torch.randn(ROWS, DIM), freeze=False, **options)
    layer = EmbeddingBag(filled(store, plain.weight), **options)
    ids = torch.tensor([2, 2, 5, 1, 5, 2, 19, 0, 5, 5, 7, 2])
    ids, offsets = {
        "matrix": (ids.view(6, 2), None),
        "column": (ids.view(12, 1), None),
        "offsets": (ids, torch.tensor([0, 0, 2, 3, 3, 9])),
        "last offset": (ids.int(), torch.tensor([0, 2, 2, 9, 12, 12]).int()),
    }[form]
    ours = torch.randn(ids.shape, requires_grad=True) if weighted else None
    theirs = copy.deepcopy(ours)
    output, expected = layer(ids, offsets, ours), plain(ids, offsets, theirs)
    check_step(layer, output, expected, (layer.table, plain.weight))
    if weighted:
        close(ours.grad, theirs.grad)


@pytest.mark.parametrize("mode", ["mean", "sqrtn"])
@pytest.mark.parametrize("clamp", [False, True])
def test_weighted_means_match_their_formula(store, mode, clamp):
    weight = torch.randn(ROWS, DIM, requires_grad=True)
    layer = EmbeddingBag(filled(store, weight), mode)
    ids, ours = torch.randint(ROWS, (4, 3)), (torch.rand(4, 3) + 0.5).requires_grad_()
    theirs = copy.deepcopy(ours)
    divisor = theirs.sum(1) if mode == "mean" else theirs.norm(dim=1)
    expected = (weight[ids] * theirs[..., None]).sum(1) / divisor[:, None]
    output = layer(ids, per_sample_weights=ours)
    close(output, expected)
    for rows, parameters in [(output, layer.parameters()), (expected, weight)]:
        rows.square().sum().backward()
        if clamp:  # Which sums the gradient in Python, not in the engine.
            nn.utils.clip_grad_value_(parameters, 0.5)
    Optimizer(layer).step()
    close(rows_of(layer.table), (weight - weight.grad).detach())
    close(ours.grad, theirs.grad)


def test_mean_over_empty_and_full_bags(store):
    layer = EmbeddingBag(filled(store, torch.tensor([[1.0], [2], [3], [4]])))
    output = layer(torch.tensor([0, 1, 3]), torch.tensor([0, 0, 2, 3]))
    assert output.flatten().tolist() == [0, 1.5, 4, 0]


@pytest.mark.parametrize("offsets", [[0, 1, 2], [0, 0, 2], [0, 2, 3]])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_as_many_bags_as_ids(store, mode, offsets):
    plain = nn.EmbeddingBag(ROWS, DIM, mode=mode, padding_idx=3)
    layer = EmbeddingBag(filled(store, plain.weight), mode, padding_idx=3)
    input = torch.tensor([5, 3, 5]), torch.tensor(offsets)
    check_step(layer, layer(*input), plain(*input), (layer.table, plain.weight))


def test_nothing_to_do_has_the_right_shape(store):
    layer, none = EmbeddingBag(ones(store, dim=3)), torch.empty(0, dtype=torch.int64)
    outputs = [layer(none, none), layer(none.view(0, 4)), layer(none.view(2, 0))]
    outputs.append(layer(none, torch.tensor([0, 0])))
    assert [each.tolist() for each in outputs] == [[], [], [[0] * 3] * 2, [[0] * 3] * 2]
    torch.cat(outputs).sum().backward()
    assert nn.utils.clip_grad_norm_(layer.parameters(), 1) == 0
    Optimizer(layer).step()
    assert (len(layer.table), layer.table.step) == (0, 1)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_max_norm_clips_the_output_and_a_lookup_writes_nothing(store, kind):
    plain = getattr(nn, kind)(ROWS, DIM, max_norm=2.0)
    before = plain.weight.detach().clone()
    layer = getattr(embtier.torch, kind)(filled(store, before), max_norm=2.0)
    ids = torch.arange(ROWS).view(-1, 2)
    close(layer(ids), plain(ids))
    assert not torch.equal(plain.weight, before)
    assert torch.equal(rows_of(layer.table), before)


@pytest.mark.parametrize("clamp", [False, True])
def test_max_norm_clips_the_rows_that_a_step_names(store, clamp):
    plain = nn.Embedding.from_pretrained(torch.tensor([[1.0, 0]]), freeze=False, max_norm=1)
    layer = Embedding(filled(store, plain.weight, "t", embtier.SGD(lr=0.1)), max_norm=1)
    key = torch.tensor(0)
    for each, optimizer in [
        (plain, torch.optim.SGD(plain.parameters(), 0.1)),
        (layer, Optimizer(layer)),
    ]:
        for sign in [-1] * 50 + [1] * 10:
            optimizer.zero_grad()
            (sign * each(key)[0]).backward()
            if clamp:
                nn.utils.clip_grad_value_(each.parameters(), 5)
            optimizer.step()
    close(rows_of(layer.table, 1), plain.weight.detach())
    with pytest.raises(ValueError, match="the same max_norm"):
        (layer(key) + Embedding(layer.table)(key)).sum().backward()


def test_strided_and_extreme_ids(store):
    layer = Embedding(store.create_table("t", DIM))
    ids = torch.tensor([[0, -1, -2], [-(2**63), 2**63 - 1, 5]])
    for view in (ids.T, ids[:, 1], ids[0, ::2], ids[0].expand(2, 3)):
        expected = torch.from_numpy(layer.table.lookup(view.tolist()))
        assert torch.equal(layer(view), expected)
        with torch.inference_mode():
            assert torch.equal(layer(view), expected)


def test_an_unseen_id_trains_from_the_row_that_it_read_as(store):
    layer = Embedding(store.create_table("t", DIM, embtier.SGD(lr=1)))
    ids = torch.tensor([3, 3])
    first, second = layer(ids), layer(ids)
    assert first[0].any() and all(torch.equal(row, first[0]) for row in (first[1], *second))
    second[0].sum().backward()
    Optimizer(layer).step()
    assert torch.equal(layer(ids)[0], first[0] - 1)


def test_evaluation_writes_nothing(tmp_path):
    with embtier.open(tmp_path / "store") as store:
        layer = Embedding(ones(store))
        optimizer = Optimizer(layer)
        store.snapshot(tmp_path / "base")
        store.export_delta(tmp_path / "empty", since=tmp_path / "base")
        layer.eval()(torch.arange(1000))
        with torch.no_grad():
            assert not layer(torch.arange(1000, 2000)).requires_grad
        optimizer.step()
        store.export_delta(tmp_path / "delta", since=tmp_path / "base")
        assert (len(layer.table), layer.table.step) == (0, 0)
    assert (tmp_path / "delta").stat().st_size == (tmp_path / "empty").stat().st_size


def test_the_output_follows_the_models_dtype(store):
    model = nn.Sequential(Embedding(ones(store)))
    optimizer = Optimizer(model)
    for key, dtype in enumerate([torch.float32, torch.float64, torch.bfloat16]):
        output = model.to(dtype)(torch.tensor([key]))
        assert output.dtype == dtype
        output.sum().backward()
        optimizer.step()
    close(rows_of(model[0].table, 3), torch.full((3, 1), 0.9))


class Jagged:
    """As much of TorchRec's KeyedJaggedTensor as a collection reads."""

    def __init__(self, keys, values, offsets, weights=None):
        self.keys, self.values, self.offsets = lambda: keys, lambda: values, lambda: offsets
        self.weights_or_none, self.variable_stride_per_key = lambda: weights, lambda: False


def collection(store):
    narrow, wide = torch.randn(ROWS, 3).requires_grad_(), torch.randn(ROWS, 17).requires_grad_()
    tables = filled(store, narrow, "narrow"), filled(store, wide, "wide")
    layer = EmbeddingBagCollection(
        {"a": tables[0], "b": tables[1], "c": tables[0]},
        {"a": "sum", "b": "sum", "c": "mean"},
        is_weighted=True,
    )
    return layer, narrow, wide, list(zip(tables, (narrow, wide), strict=True))


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("names", ["abc", "cxab"])
def test_collection_takes_a_keyed_jagged_tensor(store, real, names):
    kind = pytest.importorskip("torchrec").KeyedJaggedTensor if real else Jagged
    layer, narrow, wide, pairs = collection(store)
    offsets = torch.tensor([0, *itertools.accumulate(torch.randint(4, (5 * len(names),)).tolist())])
    values = torch.randint(ROWS, (offsets[-1],))
    weights = torch.rand(len(values))
    weights[offsets[5 * names.index("c")] : offsets[5 * names.index("c") + 5]] = 1
    ours, theirs = weights.clone().requires_grad_(), weights.clone().requires_grad_()

    def pool(name, weight):
        rows = F.embedding_bag(values, weight, offsets[:-1], mode="sum", per_sample_weights=theirs)
        if name == "c":
            sums = torch.stack([each.sum() for each in theirs.tensor_split(offsets[1:-1])])
            rows = rows / sums.clamp(min=1e-9)[:, None]
        return rows.split(5)[names.index(name)]

    output = layer(kind(keys=list(names), values=values, offsets=offsets.int(), weights=ours))
    expected = torch.cat([pool("a", narrow), pool("b", wide), pool("c", narrow)], 1)
    check_step(layer, output.values(), expected, *pairs)
    close(ours.grad, theirs.grad)
    assert [table.step for table, _ in pairs] == [1, 1]


def test_jagged_weights_count_only_with_is_weighted(store):
    tables, given = {"a": ones(store)}, (["a"], torch.tensor([1, 2]), torch.tensor([0, 2]))
    plain, weighted = (EmbeddingBagCollection(tables, is_weighted=each) for each in (False, True))
    jagged = Jagged(*given, torch.tensor([3.0, 3]))
    assert (plain(jagged)["a"].item(), weighted(jagged)["a"].item()) == (2, 6)
    with pytest.raises(ValueError, match="has no weights"):
        weighted(Jagged(*given))


def test_collection_takes_every_form_in_one_dict(store):
    layer, narrow, wide, pairs = collection(store)
    a, b, c = torch.randint(ROWS, (3,)), torch.randint(ROWS, (7,)), torch.randint(ROWS, (3, 2))
    offsets, weights = torch.tensor([0, 4, 4]), torch.rand(7)
    output = layer({"c": c, "other": None, "b": (b, offsets, weights), "a": a})
    expected = {
        "a": narrow[a],
        "b": F.embedding_bag(b, wide, offsets, mode="sum", per_sample_weights=weights),
        "c": narrow[c].mean(1),
    }
    assert output.keys() == ["a", "b", "c"] and output.length_per_key() == [3, 17, 3]
    close(output.to_dict(), expected)
    check_step(layer, output["a"] * output["c"], expected["a"] * expected["c"], pairs[0])


def test_collection_of_single_ids_waits_once_for_the_ssd(tmp_path):
    weights = torch.randn(4, ROWS, DIM)
    with embtier.open(tmp_path) as store:
        for i, weight in enumerate(weights):
            filled(store, weight, str(i))
    with embtier.open(tmp_path) as store:
        ids = torch.randint(ROWS, (9, 4))
        output = EmbeddingBagCollection(store.tables)(dict(zip("0123", ids.T, strict=True)))
        assert torch.equal(output.values(), weights[torch.arange(4), ids].flatten(1))
        assert store.stats()["ssd_waits"] == 1


IDS = torch.tensor([1, 2, 3])


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        ((IDS.float()[None],), TypeError, "float32"),
        (([[1.5]],), TypeError, "integers"),
        ((IDS,), ValueError, "1-D with offsets"),
        ((IDS[None], IDS), ValueError, "2-D with no offsets"),
        ((IDS, torch.tensor([[0]])), ValueError, "must be 1-D"),
        ((IDS, torch.tensor([0.0])), TypeError, "offsets is"),
        ((IDS, torch.tensor([1])), ValueError, "start at 0"),
        ((IDS, torch.tensor([0, 2, 1])), ValueError, "offsets"),
        ((IDS, torch.tensor([0, 2**40])), ValueError, "offsets"),
        ((IDS, torch.tensor([0, -5])), ValueError, "offsets"),
        ((IDS, IDS[:0]), ValueError, "start at 0"),
        ((IDS[None], None, torch.ones(3)), ValueError, "its weights"),
        ((IDS[None], None, IDS[None]), TypeError, "floats"),
    ],
)
def test_bag_refuses_bad_input(store, arguments, error, words):
    with pytest.raises(error, match=words):
        EmbeddingBag(ones(store))(*arguments)


@pytest.mark.parametrize(
    "features, error, words",
    [
        (IDS, TypeError, "dict or a KeyedJaggedTensor"),
        ({"a": IDS}, KeyError, "lacks the features"),
        ({"a": IDS, "b": IDS[:2]}, ValueError, "'b' has 2 bags"),
        ({"a": IDS, "b": (torch.arange(3),) * 4}, TypeError, "b must be ids"),
        ({"a": IDS, "b": (IDS, IDS)}, ValueError, "offsets of b run from 1"),
        (Jagged(["a", "b"], IDS, torch.arange(4)), ValueError, "3 bags"),
        (Jagged(["a", "b"], IDS, torch.tensor([0, 9, 3])), ValueError, "never fall"),
        (Jagged(["a", "b"], IDS, torch.tensor([0, 2, 9])), ValueError, "number of ids, 3"),
        (Jagged(["a", "b"], IDS, torch.tensor([0, 9, 2, 2, 3])), ValueError, "offsets"),
    ],
)
def test_collection_refuses_bad_input(store, features, error, words):
    with pytest.raises(error, match=words):
        EmbeddingBagCollection(dict.fromkeys("ab", ones(store)))(features)


def test_bad_options_are_refused(store):
    table = ones(store)
    with pytest.raises(ValueError, match="mode is 'max'"):
        EmbeddingBag(table, mode="max")
    with pytest.raises(ValueError, match="max_norm"):
        Embedding(table, max_norm=0)
    with pytest.raises(TypeError, match="create_table"):
        Embedding(1000, 16)
    with pytest.raises(TypeError, match="plain int64"):
        Embedding(store.create_table("plain", 1, dtype="int64"))
    with pytest.raises(ValueError, match="mode names"):
        EmbeddingBagCollection({"a": table}, {"b": "sum"})
    with embtier.open(None) as other, pytest.raises(ValueError, match="different stores"):
        EmbeddingBagCollection({"a": table, "b": ones(other)})


def test_a_closed_store_or_dropped_table_raises(store):
    layer = Embedding(ones(store))
    layer(IDS).sum().backward()
    optimizer = Optimizer(layer)
    store.drop_table("t")
    for call in (lambda: layer(IDS), optimizer.step):
        with pytest.raises(embtier.NotFoundError):
            call()
    store.close()
    for call in (lambda: layer(IDS), optimizer.step):
        with pytest.raises(embtier.ClosedError):
            call()


def test_copying_or_pickling_fails_clearly(store):
    model = nn.Sequential(Embedding(ones(store)))
    for thing in (model, Optimizer(model)):
        with pytest.raises(TypeError, match="cannot be copied or pickled.*state_dict"):
            copy.deepcopy(thing)
        with pytest.raises(TypeError, match="cannot be copied or pickled.*state_dict"):
            torch.save(thing, io.BytesIO())
