"""Layers on strings and list columns, against stock layers with a vocabulary."""

import io
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn
from twins import close, same_bits

import embtier
from embtier.torch import Checkpoints, Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer

WORDS = ["7", "007", "", "urn:li:1", "猫", "a b", "12345678", "nul\0"]
BAGS = [["7", "007", "7"], [], ["猫", "nul\0"]]


def text_table(store, name="t", **options):
    return store.create_table(name, 3, embtier.Adagrad(lr=0.5), key_type="text", **options)


def stock_like(table, kind, **options):
    start = torch.from_numpy(table.lookup(WORDS))
    return kind.from_pretrained(start, freeze=False, **options)


def numbers(ids):
    return [numbers(each) for each in ids] if isinstance(ids, list) else WORDS.index(ids)


def same_rows(table, stock, words):
    texts, rows = table.export()
    assert texts.tolist() == sorted(words)
    close(torch.from_numpy(rows), stock.weight.detach()[numbers(texts.tolist())])


@pytest.mark.parametrize("compiled", [False, True])
def test_accumulated_calls_store_their_texts_and_dropped_ones_do_not(store, compiled):
    ours = Embedding(table := text_table(store), padding_idx="")
    stock = stock_like(table, nn.Embedding, padding_idx=2)
    stock.weight.data[2] = 0
    optimizers = Optimizer(ours), torch.optim.Adagrad(stock.parameters(), lr=0.5)

    def loss(layer, first, second):
        return (layer(first) * layer(second)).sin().sum()

    our_loss = torch.compile(loss, backend="aot_eager") if compiled else loss
    our_loss(ours, ["dropped"], ["too"]).backward()
    with torch.no_grad():
        ours(["only read"])
    for step in range(2):
        ours.zero_grad(), stock.zero_grad()
        for first, second in [
            ([["7", ""], ["007", "7"]], ["猫", "7"]),
            (["a b"], [WORDS[6 + step]]),
        ]:
            our_loss(ours, np.array(first), second).backward()
            loss(stock, torch.tensor(numbers(first)), torch.tensor(numbers(second))).backward()
        for layer in (ours, stock) * step:  # A clamp sums the gradients by key first.
            nn.utils.clip_grad_value_(layer.parameters(), 0.005)
        for optimizer in optimizers:
            optimizer.step()
    same_rows(table, stock, set(WORDS) - {"", "urn:li:1"})


@pytest.mark.parametrize("form", ["lists", "offsets", "arrow", "pandas", "polars"])
def test_bags_of_strings_with_weights(store, form):
    makers = {"arrow": ("pyarrow", "array"), "pandas": ("pandas",), "polars": ("polars",)}
    package, name, *_ = *makers.get(form, ("builtins", "list")), "Series"
    column = getattr(pytest.importorskip(package), name)
    ours = EmbeddingBag(table := text_table(store), "sum")
    stock = stock_like(table, nn.EmbeddingBag, mode="sum")
    flat, offsets, weights = sum(BAGS, []), torch.tensor([0, 3, 3]), torch.arange(1.0, 6)
    if form == "offsets":
        given = flat, offsets, weights
    else:
        given = column([BAGS[0], None, BAGS[2]]), None, column([[1.0, 2.0, 3.0], None, [4.0, 5.0]])
    (batch,) = embtier.torch.Prefetcher([given], lambda batch: {ours: batch[0]})
    outputs = ours(*batch), stock(torch.tensor(numbers(flat)), offsets, weights)
    close(*outputs)
    sum(outputs).sin().sum().backward()
    Optimizer(ours).step()
    torch.optim.Adagrad(stock.parameters(), lr=0.5).step()
    same_rows(table, stock, set(flat))


def test_the_weights_of_a_grid_of_strings_get_their_gradient(store):
    ours = EmbeddingBag(table := text_table(store), "sum")
    stock, grid = stock_like(table, nn.EmbeddingBag, mode="sum"), [WORDS[:3], WORDS[3:6]]
    own, other = (torch.ones(2, 3, requires_grad=True) for _ in range(2))
    (
        ours(np.array(grid), None, own) + stock(torch.tensor(numbers(grid)), None, other)
    ).sum().backward()
    close(own.grad, other.grad)


def test_a_collection_mixes_key_types_and_forms(store):
    pa = pytest.importorskip("pyarrow")
    skus, users = text_table(store), store.create_table("users", 2)
    layer = EmbeddingBagCollection({"sku": skus, "user": users, "seen": skus, "friends": users})
    pooled = layer(
        {
            "sku": ("a", "b", "c"),  # As a DataLoader collates strings.
            "user": ["007", "7", "9"],
            "seen": BAGS,
            "friends": (pa.array([[1, 2], None, [3]]), None, [[2, 3], [], [4]]),
        }
    )
    expected = [
        skus.lookup(["a", "b", "c"]),
        users.lookup([7, 7, 9]),
        [skus.lookup(bag).sum(0) for bag in BAGS],
        users.lookup_pooled([1, 2, 3], [0, 2, 2, 3], weights=[2, 3, 4]),
    ]
    close(pooled.values(), torch.from_numpy(np.hstack(expected)))
    pooled.values().sum().backward()
    Optimizer(layer).step()
    assert set(skus.export()[0]) == {"a", "b", "c", *sum(BAGS, [])}
    assert users.export()[0].tolist() == [1, 2, 3, 7, 9]


def test_a_key_that_waits_for_admission_gets_its_text(store):
    layer = Embedding(text_table(store, admit_after=2))
    for ids in ["twice", "once"], ["twice"]:
        layer(ids).sum().backward()
        Optimizer(layer).step()
    assert layer.table.export()[0].tolist() == ["twice"]


def test_what_would_miss_or_lose_texts_raises(store):
    layer = Embedding(text_table(store))
    close(layer(torch.from_numpy(embtier.hash_strings(WORDS))), layer(WORDS))
    for call in layer, torch.compile(layer, backend="eager"), torch.no_grad()(layer):
        with pytest.raises(ValueError, match="plain numbers"):
            call(torch.tensor([7]))
    with pytest.raises(TypeError, match="collate_fn"):
        layer(torch.utils.data.default_collate([["a", "b"], ["c", "d"]]))
    with pytest.raises(ValueError, match="text keys.*vocabulary"):
        embtier.torch.to_dense(layer)
    with pytest.raises(ValueError, match="plain numbers"):
        embtier.torch.convert(
            nn.Sequential(nn.Embedding(3, 1)), store, embtier.SGD(), key_type="text"
        )
    with pytest.raises(ValueError, match="number to an int64 table"):
        EmbeddingBagCollection({"a": layer.table, "b": store.create_table("b", 1)}, padding_idx="0")


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, backend="aot_eager")])
def test_a_tensor_trains_a_text_table_only_once_it_has_proved_to_hold_hashes(store, wrap):
    layer = Embedding(text_table(store))
    call, optimizer = wrap(layer), Optimizer(layer)
    with pytest.raises(ValueError, match="plain numbers"):
        call(torch.tensor([1234567890123456789])).sum().backward()
    hashes = embtier.hash_strings(["a", "b"])
    for model, ids in (layer, hashes[:1]), *((call, torch.tensor([key])) for key in hashes):
        model(ids).sum().backward()
        optimizer.step()
    assert len(layer.table) == 2 and layer.table.contains(["a", "b"]).all()


def test_digits_whose_row_is_under_their_hash_raise(store):
    layer = Embedding(store.create_table("numbers", 1))
    layer.table.upsert([*embtier.hash_strings(["7"]), 8], [[1], [2]])
    assert layer(["8"]).tolist() == [[2]]
    with pytest.raises(ValueError, match="hash of the digits 7"):
        layer(["8", "7"])


def trained(store, **options):
    layer = Embedding(text_table(store, **options))
    layer(WORDS).sin().sum().backward()
    Optimizer(layer).step()
    return layer


@pytest.mark.parametrize("source", [None, "source"])
@pytest.mark.parametrize("target", [None, "target"])
def test_a_state_dict_brings_the_texts_to_another_store(tmp_path, source, target):
    with ExitStack() as stack:
        old, new = (stack.enter_context(embtier.open(x and tmp_path / x)) for x in (source, target))
        layer, file = trained(old), io.BytesIO()
        layer.table.upsert(embtier.hash_strings(["unnamed"]), np.ones((1, 3)))
        torch.save(layer.state_dict(), file)
        saved = torch.load(io.BytesIO(file.getvalue()))
        other = Embedding(text_table(new))
        other.table.upsert(["stale"], np.ones((1, 3)))
        other.load_state_dict(saved)
        same_bits(other.table, layer.table)
        other.table.upsert(["unnamed"], np.ones((1, 3)))
        assert other.table.export()[0].tolist() == sorted([*WORDS, "unnamed"])
        wrong = Embedding(new.create_table("numbers", 3, seed=layer.table.seed))
        with pytest.raises(RuntimeError, match="key_type='text'"):
            wrong.load_state_dict(saved)


def test_a_checkpoint_rolls_the_texts_back(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    with checkpoints.open_store() as store:
        checkpoints.save(model=(layer := trained(store)))
        layer.table.remove(WORDS[:3])
        layer.table.upsert(["later"], np.ones((1, 3)))
    with checkpoints.open_store() as store:
        checkpoints.load(model=(layer := Embedding(text_table(store, exist_ok=True))))
        assert layer.table.export()[0].tolist() == sorted(WORDS)
