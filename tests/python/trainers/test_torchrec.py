"""TorchRec's own DLRM on our collection, against the same run on TorchRec's collection."""

import copy

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM
from twins import close, rows_of

import embtier
from embtier.torch import Optimizer, convert, dense_parameters, to_dense

ROWS, DIM, CACHE_BYTES = 21_000, 64, 1 << 20  # The weights alone are ten times the cache.
FEATURES, EXAMPLES = ["seen", "user", "liked"], 128
RULE = embtier.Adagrad(lr=0.05, eps=1e-6)
Ours = embtier.torch.EmbeddingBagCollection


def configs(rows=ROWS, pooling=PoolingType.SUM):
    return [
        EmbeddingBagConfig(rows, DIM, "user"),
        EmbeddingBagConfig(rows, DIM, "item", feature_names=["liked", "seen"], pooling=pooling),
    ]


def dlrm(collection):
    torch.manual_seed(1)
    return DLRM(collection, 4, [DIM], [8, 1])


def draw():
    lengths = torch.randint(4, (len(FEATURES) * EXAMPLES,))
    ids = torch.randint(ROWS, (lengths.sum(),))
    jagged = KeyedJaggedTensor(FEATURES, ids, torch.rand(len(ids)), lengths)
    return torch.rand(EXAMPLES, 4), jagged


@pytest.mark.parametrize("way", ["configs", "weighted", "tables", "convert"])
def test_dlrm_trains_as_on_torchrecs_collection(way):
    is_weighted = way == "weighted"
    own = configs(pooling=PoolingType.MEAN if way == "configs" else PoolingType.SUM)
    stock = EmbeddingBagCollection(own, is_weighted)
    plain, bags = dlrm(stock), stock.embedding_bags
    with embtier.open("store", dram=CACHE_BYTES) as store:
        if way == "convert":
            model = convert(copy.deepcopy(plain), store, RULE)
        elif way == "tables":
            user, items = (store.create_table(name, DIM, RULE) for name in bags)
            model = dlrm(Ours({"user": user, "liked": items, "seen": items}))
        else:
            model = dlrm(Ours.from_configs(own, store, RULE, is_weighted=is_weighted))
        pairs = list(zip(store.tables.values(), bags.values(), strict=True))
        for table, bag in pairs:
            bag.sparse, bag.weight.data = True, rows_of(table, ROWS)
            table.upsert(torch.arange(ROWS), bag.weight.data)  # So that most rows are on the SSD.
        dense = [each for name, each in plain.named_parameters() if "sparse_arch" not in name]
        theirs = (
            torch.optim.SGD(dense, 0.1),
            torch.optim.Adagrad(stock.parameters(), 0.05, eps=1e-6),
        )
        ours = [Optimizer(model, dense=torch.optim.SGD(dense_parameters(model), 0.1))]
        for batch in [draw() for _ in range(10)]:
            for each, optimizers in [(plain, theirs), (model, ours)]:
                each.zero_grad()
                each(*batch).sub(1).square().mean().backward()
                for optimizer in optimizers:
                    optimizer.step()
        assert store.stats()["ssd_rows_read"] > 1000
        for table, bag in pairs:
            close(rows_of(table, ROWS), bag.weight.detach(), 1e-4)
            assert table.step == 10
        batch = draw()
        close(to_dense(model, ROWS)(*batch), plain(*batch))


def test_tables_start_as_their_configs_say(store):
    own = configs(10**10)
    Ours.from_configs(own, store, RULE)
    convert(dlrm(EmbeddingBagCollection(own, device=torch.device("meta"))), store, RULE)
    assert len(store.tables) == 4
    for table in store.tables.values():
        assert len(table) == 0 and 0.99e-5 < rows_of(table, 100).abs().max() <= 1e-5
    odd = EmbeddingBagConfig(1, 1, "odd", init_fn=torch.nn.init.ones_)
    with pytest.raises(ValueError, match="pass an initializer"):
        Ours.from_configs([EmbeddingBagConfig(1, 1, "fine"), odd], store, RULE)
    assert len(store.tables) == 4
