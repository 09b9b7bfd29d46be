"""Exports of PyTorch models that take too long for every run of the tests."""

import sys
from pathlib import Path

import pytest
import torch
import torchrec
import transformers
from torch import nn
from torchrec.models.dlrm import DLRM

import embtier
from embtier.torch import Embedding, EmbeddingBagCollection, export

sys.path += [str(Path(__file__).parents[1] / name) for name in ("serve", "torch_api")]
from served import Server  # isort: skip
from test_torch_bundles import Model, assert_same, new_table  # isort: skip


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_recurrent_model_ranks_any_number_of_items_for_a_history_of_any_length(store, tmp_path):
    def forward(model, history, items):
        return (model.gru(model.layer(history))[1][0] * model.layer(items)).sum(1)

    gru = nn.GRU(4, 4, batch_first=True)
    model = Model(forward, layer=Embedding(new_table(store, "t")), gru=gru)
    export(model, (torch.tensor([[1, 2, 3]]), torch.arange(4)), tmp_path / "bundle")
    with embtier.load_bundle(tmp_path / "bundle") as bundle:
        assert_same(bundle, model, (torch.arange(7)[None], torch.arange(9)))


def test_torchrecs_dlrm_takes_the_arrays_of_a_keyed_jagged_tensor(store, tmp_path):
    def batch(count):
        lengths = torch.randint(3, (4 * count,), dtype=torch.int32)
        ids, weights = torch.randint(50, (lengths.sum(),)), torch.rand(lengths.sum())
        return torch.rand(count, 3), torchrec.KeyedJaggedTensor(list("cxab"), ids, weights, lengths)

    configs = [
        torchrec.EmbeddingBagConfig(50, 4, name, feature_names=list(name)) for name in ("ab", "c")
    ]
    bags = EmbeddingBagCollection.from_configs(configs, store, embtier.SGD(), is_weighted=True)
    model = DLRM(bags, 3, [4], [32, 1])
    export(model, batch(3), tmp_path / "bundle")
    with embtier.load_bundle(tmp_path / "bundle") as bundle, torch.no_grad():
        for dense, sparse in map(batch, (1, 9)):
            arrays = dense, sparse.values(), sparse.lengths(), sparse.weights()
            got = bundle(*(each.numpy() for each in arrays))
            torch.testing.assert_close(got, model(dense, sparse).numpy(), rtol=0, atol=1e-5)


def test_a_hugging_face_model_with_an_attached_table(store, tmp_path):
    config = transformers.BertConfig(hidden_size=24, intermediate_size=24, num_hidden_layers=1)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    model = embtier.torch.from_pretrained(
        transformers.AutoModel, tmp_path / "bert", store, attach="word_embeddings"
    )
    export(model, {"input_ids": torch.randint(50, (2, 5))}, tmp_path / "bundle")
    ids = torch.randint(50, (3, 9))
    with embtier.load_bundle(tmp_path / "bundle") as bundle, torch.no_grad():
        wanted = {name: each.numpy() for name, each in model(ids).items()}
        torch.testing.assert_close(bundle(input_ids=ids.numpy()), wanted, rtol=0, atol=1e-5)


def test_tables_on_two_servers_are_joined(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("ps")
    addresses = [str(folder / f"{i}.sock") for i in range(2)]
    for i, address in enumerate(addresses):
        flags = ["--writable", "--create", "--unixsocket", address]
        request.addfinalizer(Server(folder / f"shard{i}", flags, folder / f"{i}.log", {}).stop)
    with embtier.connect(addresses) as servers:
        table = new_table(servers, "t", key_type="text")
        table.upsert(list("abcdef"), torch.rand(6, 4).numpy())
        export(model := Embedding(table), ["a", "b"], folder / "bundle")
        with embtier.load_bundle(folder / "bundle") as bundle:
            assert_same(bundle, model, (list("abcdefgh"),))
