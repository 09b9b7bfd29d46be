"""The layers' short way to the engine, for one table on the CPU, against torch.nn."""

import pytest
import torch
from torch import nn

import embtier
import embtier.torch
from embtier.torch import _layer

ROWS, DIM = 40, 5
IDS = torch.arange(24) * 7 % ROWS
STARTS = torch.tensor([0, 0, 3, 4, 24])


@pytest.fixture
def weight():
    return torch.randn(ROWS, DIM).index_fill(0, torch.tensor(7), 0)


@pytest.fixture
def table(store, weight):
    table = store.create_table("t", DIM)
    table.upsert(torch.arange(ROWS), weight)
    return table


@pytest.fixture
def no_batches(monkeypatch):
    monkeypatch.setattr(_layer, "Batch", None)


def assert_same(ours, theirs, *input):
    result = ours(*input)
    torch.testing.assert_close(result, theirs(*input))
    assert not result.requires_grad and result.is_inference() == torch.is_inference_mode_enabled()
    result.resize_(result.numel() + 1)  # Its memory is PyTorch's own.


@pytest.mark.parametrize("options", [{}, {"padding_idx": 7}, {"max_norm": 1.5}])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_embedding_takes_ids_of_any_layout(table, weight, no_batches, options, mode):
    ours = embtier.torch.Embedding(table, **options).requires_grad_(mode is not torch.enable_grad)
    theirs = nn.Embedding.from_pretrained(weight, **options)
    square = IDS.view(4, 6)
    with mode():
        for ids in IDS, IDS.int(), IDS[3], IDS[5::2], square.T, square[:0], IDS[:1].expand(3, 2):
            assert_same(ours, theirs, ids)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 7}, {"max_norm": 1.5}])
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("has_last", [False, True])
@torch.no_grad()
def test_bags_take_every_form(table, weight, no_batches, options, mode, has_last):
    options = options | {"mode": mode, "include_last_offset": has_last}
    ours = embtier.torch.EmbeddingBag(table, **options)
    theirs = nn.EmbeddingBag.from_pretrained(weight, **options)
    singles = torch.arange(24 + has_last)
    inputs = [
        (IDS, STARTS),
        (IDS.int(), STARTS.int()),
        (IDS[::2], (STARTS // 2).repeat_interleave(2)[::2]),
        (IDS, singles),
        (IDS, singles.index_fill(0, torch.tensor(9), 8)),  # As many bags as ids, but one is empty.
        (IDS.view(4, 6), None),
        (IDS.view(4, 6).T, None),
        (IDS.view(24, 1), None),
        (IDS[:0], STARTS[:2]),
    ]
    for ids, offsets in inputs:
        # PyTorch 2.5 would drop the last row of 2-D ids.
        theirs.include_last_offset = has_last and offsets is not None
        assert_same(ours, theirs, ids, offsets)
        if mode == "sum":
            assert_same(ours, theirs, ids, offsets, torch.randn(*ids.shape, 2)[..., 0])


@torch.no_grad()
def test_the_rows_have_the_layers_dtype_and_reach_its_hooks(table, weight, no_batches):
    ours, theirs = embtier.torch.Embedding(table), nn.Embedding.from_pretrained(weight)
    for layer in ours, theirs:
        layer.register_forward_hook(lambda _layer, _input, rows: 2 * rows)
    with torch.autocast("cpu"), torch.device("meta"):
        assert_same(ours, theirs, IDS)
    assert_same(ours.bfloat16(), theirs.bfloat16(), IDS)


@pytest.mark.parametrize("form", ["flat", "square", "bags", "square bags", "weighted bags"])
def test_the_input_may_be_overwritten_before_the_backward_pass(store, weight, form):
    table = store.create_table("trained", DIM, embtier.SGD(1))
    table.upsert(torch.arange(ROWS), weight)
    input = [IDS.view(4, 6).clone() if "square" in form else IDS.clone()]
    if "bags" in form:
        ours = embtier.torch.EmbeddingBag(table, "sum")
        theirs = nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum")
        input += [] if "square" in form else [STARTS.clone()]
        input += [torch.randn(24)] if "weighted" in form else []
    else:
        ours = embtier.torch.Embedding(table)
        theirs = nn.Embedding.from_pretrained(weight, freeze=False)
    theirs(*input).mul_(3).square().sum().backward()
    optimizer, loss = embtier.torch.Optimizer(ours), ours(*input).mul_(3).square().sum()
    for each in input:
        each.zero_()
    loss.backward()
    optimizer.step()
    trained = torch.from_numpy(table.lookup(range(ROWS)))
    torch.testing.assert_close(trained, weight - theirs.weight.grad, atol=1e-4, rtol=1e-4)


def test_a_frozen_layers_weights_get_their_gradient(table, weight):
    ours = embtier.torch.EmbeddingBag(table, "sum").requires_grad_(False)
    weights = torch.randn(24, requires_grad=True)
    ours(IDS, STARTS, weights).sum().backward()
    torch.testing.assert_close(weights.grad, weight[IDS].sum(1))


@pytest.mark.parametrize(
    ("input", "has_last", "error", "words"),
    [
        ((IDS.float(), STARTS), False, TypeError, "input is torch.float32"),
        ((IDS, STARTS.float()), False, TypeError, "offsets is torch.float32"),
        ((IDS, STARTS[2:]), False, ValueError, "must start at 0"),
        ((IDS, STARTS[:-1]), True, ValueError, "end at the number of ids, 24"),
        ((IDS, STARTS[:0]), True, ValueError, "an entry for each bag"),
        ((IDS, STARTS[:0]), False, ValueError, "must start at 0"),
        ((IDS, STARTS * 2), False, ValueError, "never fall"),
        ((IDS, STARTS[None]), False, ValueError, "must be 1-D"),
        ((IDS, None), False, ValueError, "2-D with no offsets"),
        ((IDS, STARTS, torch.ones(23)), False, ValueError, "its weights"),
        ((IDS, STARTS, torch.ones(24).long()), False, TypeError, "tensor of floats"),
    ],
)
@torch.no_grad()
def test_bad_bags_are_refused(table, input, has_last, error, words):
    with pytest.raises(error, match=words):
        embtier.torch.EmbeddingBag(table, "sum", include_last_offset=has_last)(*input)


@pytest.mark.parametrize("kind", [embtier.torch.Embedding, embtier.torch.EmbeddingBag])
@torch.no_grad()
def test_a_layer_that_cannot_give_the_right_rows_raises(store, table, kind):
    layer, ids = kind(table), IDS.view(4, 6)
    layer.anchor0.data.fill_(1)
    with pytest.raises(RuntimeError, match="cannot reach its rows"):
        layer(ids)
    words = kind(store.create_table("words", DIM, key_type="text"))
    with pytest.raises(ValueError, match="plain numbers"):
        words(ids)
    store.drop_table("t")
    with pytest.raises(embtier.NotFoundError):
        layer(ids)
    store.close()
    with pytest.raises(embtier.ClosedError):
        layer(ids)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@torch.no_grad()
def test_a_trace_holds_the_lookup_and_not_its_rows(table, weight):
    traced = torch.jit.trace(embtier.torch.Embedding(table), IDS[:3])
    torch.testing.assert_close(traced(IDS[3:6].int()), weight[IDS[3:6]])
