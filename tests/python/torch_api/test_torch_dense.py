"""to_dense gives a copy that computes the same on torch.nn layers, or refuses."""

import pytest
import torch
from torch import nn
from twins import Model, close, draw, ones, twins

import embtier
from embtier.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, Optimizer, to_dense


def test_a_converted_model_returns_to_its_own_class_and_state(store):
    _, ours = twins(store)
    ids = draw()
    ours(ids).backward()
    Optimizer(ours).step()
    ours.item.requires_grad_(False)
    dense, fresh = to_dense(ours.eval()), Model()
    fresh.load_state_dict(dense.state_dict())
    close(fresh(ids), ours(ids))
    close(dense(ids), ours(ids))
    assert dense.item.weight is dense.history.weight and dense.head is not ours.head
    assert dense.tags.weight.requires_grad and not dense.item.weight.requires_grad
    assert not dense.item.training and isinstance(ours.item, Embedding)


def test_absent_keys_padding_and_collections_read_alike(store, monkeypatch):
    monkeypatch.setattr(embtier.torch._dense, "COPY_FLOATS", 12)
    a, b = store.create_table("a", 3), store.create_table("b", 2)
    a.upsert([1, 9], torch.rand(2, 3))
    layer, ids = Embedding(a, padding_idx=1).double(), torch.arange(10)
    assert torch.equal(to_dense(layer)(ids), layer(ids))
    collection = EmbeddingBagCollection({"x": a, "y": b, "z": a}, dict(x="mean", y="sum", z="sum"))
    batch = {"x": ids.view(2, 5), "y": (ids, torch.tensor([0, 3]), torch.rand(10)), "z": ids[:2]}
    close(to_dense(collection, {"b": 10})(batch).values(), collection(batch).values())


@pytest.mark.parametrize(
    "key, make, words",
    [
        (-1, Embedding, "has key -1"),
        (2**62, Embedding, "must fit in RAM"),
        (0, lambda table: EmbeddingBag(table, "sqrtn"), "sqrtn"),
        (0, lambda table: Embedding(table, padding_idx=-1), "negative padding_idx"),
        (0, lambda t: nn.Sequential(Embedding(t, 0), Embedding(t)), "the same padding_idx"),
    ],
)
def test_what_torch_nn_cannot_express_is_refused(store, key, make, words):
    ones(store).upsert([key], [[1.0]])
    with pytest.raises(ValueError, match=words):
        to_dense(make(store["t"]))
