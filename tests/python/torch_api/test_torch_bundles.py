"""embtier.torch.export and embtier.load_bundle. The oracle is the model, on other inputs."""

import json
import os
import threading

import numpy as np
import pytest
import torch
from ranks import on_ranks
from torch import nn

import embtier
from embtier.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, export

onnx = pytest.importorskip("onnx")


class Model(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def new_table(store, name, dim=4, **options):
    return store.create_table(name, dim, embtier.Adagrad(lr=0.5), embtier.Normal(std=1), **options)


def arrays(value):
    if isinstance(value, dict):
        return {key: arrays(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(arrays, value))
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value


def assert_same(bundle, model, inputs):
    torch.testing.assert_close(
        bundle(*arrays(inputs)), arrays(model.eval()(*inputs)), rtol=0, atol=1e-5
    )


class Everything(nn.Module):
    def __init__(self, store, other_store, file):
        super().__init__()
        items, words = new_table(store, "items"), new_table(store, "words", key_type="text")
        self.items = Embedding(items, padding_idx=0)
        self.history = EmbeddingBag(items, "mean", padding_idx=0)
        self.clipped = EmbeddingBag(new_table(store, "half", dtype="float16"), "sqrtn", max_norm=1)
        self.words, self.tags = Embedding(words, padding_idx=""), EmbeddingBag(words, "sum")
        self.attached = Embedding(store.attach("attached", file))
        tables = {
            "user": new_table(other_store, "items", 2),
            "Seen": new_table(other_store, "seen"),
        }
        tables["names"] = new_table(other_store, "names", key_type="text")
        self.collection = EmbeddingBagCollection(tables, "mean")
        self.top = nn.Sequential(nn.Dropout(), nn.LazyLinear(1))

    def forward(self, ids, history, pairs, tags, tag_weights, features, scale):
        target = self.items(ids[:, 0])
        attention = (self.items(history) @ target[:, :, None]).squeeze(2).softmax(1)
        hashed = ((ids[:, 1] * 6364136223846793005) ^ (ids[:, 0] // 7)) % 1009 + 5
        rows = [
            target,
            self.history(history, per_sample_weights=attention),
            self.clipped(torch.stack([hashed, ids[:, 1]], 1)),
            self.words(pairs[:, 0]) * self.words(pairs[:, 1:]).sum(1),
            self.tags(tags, per_sample_weights=tag_weights),
            self.attached(ids[:, 2]),
            self.collection(features).values(),
        ]
        return {"score": self.top(torch.cat(rows, 1)) * scale, "rows": (rows[1], rows[2])}


def everything(count, length, seed):
    random = np.random.default_rng(seed)
    words = np.array(["", "7", "007", "é", "a b", "new"], object)
    ids = torch.tensor(random.integers(0, 9, (count, 3)))
    ids[:, 1] = torch.tensor(random.integers(-(2**63), 2**63, count))
    sizes = random.integers(0, 4, count) + (np.arange(count) == 0)
    seen = torch.tensor(random.integers(0, 9, sizes.sum()))
    features = {
        "user": ids[:, 0].int(),
        "Seen": (seen, torch.tensor(sizes.cumsum() - sizes), torch.rand(len(seen))),
        "names": list(random.choice(words, count)),
    }
    return (
        ids,
        torch.tensor(random.integers(0, 9, (count, length))),
        random.choice(words, (count, 2)),
        [list(random.choice(words, size)) for size in sizes],
        [random.random(size).tolist() for size in sizes],
        features,
        torch.tensor(random.random(), dtype=torch.float32),
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    torch.manual_seed(0)
    np.save(folder / "rows.npy", np.random.default_rng(0).normal(size=(9, 3)).astype(np.float16))
    with embtier.open(folder / "store") as store, embtier.open(None) as other:
        model = Everything(store, other, folder / "rows.npy")
        optimizer = embtier.torch.Optimizer(model)
        model(*everything(6, 4, 0))["score"].sum().backward()
        optimizer.step()
        model.top[1].eval()
        before = store.stats()["commit"], [module.training for module in model.modules()]
        export(model, everything(1, 1, 1), folder / "first")
        assert before == (store.stats()["commit"], [each.training for each in model.modules()])
        (folder / "first").rename(folder / "bundle")
        with embtier.load_bundle(folder / "bundle", dram="4MiB") as bundle:
            yield model, bundle, folder / "bundle"


@pytest.mark.parametrize(("count", "length"), [(1, 1), (2, 5), (33, 2)])
def test_a_bundle_gives_the_models_outputs_at_any_size(exported, count, length):
    model, bundle, _ = exported
    assert_same(bundle, model, everything(count, length, count + 10))


def test_the_files_are_ordinary_graphs_and_a_packed_store(exported):
    model, bundle, folder = exported
    graphs = sorted(folder.rglob("*.onnx"))
    assert [each.name for each in graphs] == ["dense.onnx", "ids.onnx", "ids_stage_2.onnx"]
    for file in graphs:
        onnx.checker.check_model(file, full_check=True)
        assert {node.domain for node in onnx.load(file).graph.node} == {""}
    with embtier.open(folder / "model/1/store", readonly=True) as store:
        assert store.stats()["packed_rows"] >= sum(map(len, store.tables.values())) > 0
        assert list(store["words"].export()[0]) == list(model.words.table.export()[0])
        assert store["half"].dtype == "float16" and not store["attached"].attached
    first = bundle.description["stages"][0]["lookups"][0]
    assert (first["table"], first["from"]) == ("items", ["ids"])


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda ids: ids.astype(float), "ids holds float64"),
        (0, lambda ids: ids[:, 0], r"ids has shape \(3,\)"),
        (0, lambda ids: [[1], [], [1, 2]], "lists of 0 to 2 items.*pad"),
        (0, lambda ids: ids[:1], "must equal ids.shape"),
        (0, lambda ids: ids + 9, "'attached' has the keys 0 to 8"),
        (2, lambda pairs: np.ones(pairs.shape, np.int64), "plain numbers"),
        (4, lambda weights: [[], [], sum(weights, [])], "lengths of the ids' lists"),
        (5, lambda features: features | {"user": np.array([1, 2, 2**40])}, "does not fit"),
        (5, lambda features: {}, "the model takes the 11 inputs"),
    ],
)
def test_a_wrong_input_is_refused(exported, position, change, message):
    inputs = list(arrays(everything(3, 2, 5)))
    inputs[position] = change(inputs[position])
    with pytest.raises((TypeError, ValueError), match=message):
        exported[1](*inputs)


def counting(model, ids):
    model.calls = getattr(model, "calls", 0) + 1
    return model.layer(ids + model.calls)


IDS, TEXTS = torch.arange(6).view(3, 2), np.array([["a", "b"], ["c", "d"]])


@pytest.mark.parametrize(
    ("function", "example", "message"),
    [
        (lambda m, x: m.layer(torch.tensor(x.numpy() % 5)), IDS, "before the model"),
        (lambda m, x: m.layer([f"user:{each}" for each in x]), ["a", "b"], "in Python"),
        (lambda m, x: m.layer(x) * torch.tensor(x != "")[..., None], TEXTS, "in Python"),
        (lambda m, x: m.layer(x).view(len(x), -1), IDS, "fixes the batch size"),
        (lambda m, x: m.layer(x if x.shape[0] != 1 else x + 1), IDS, "cut to one row"),
        (lambda m, x: m.layer(x.div(7, rounding_mode="trunc")), IDS, "large or negative values"),
        (counting, IDS, "'output' holds"),
    ],
)
def test_a_model_that_a_graph_cannot_hold_is_refused(store, tmp_path, function, example, message):
    model = Model(function, layer=Embedding(new_table(store, "t")))
    with pytest.raises(embtier.Error, match=message):
        export(model, example, tmp_path / "bundle")
    assert os.listdir(tmp_path) == ["store"] and model.training
    model(example).sum().backward()
    embtier.torch.Optimizer(model).step()
    assert len(store["t"]) > 0


@pytest.fixture(scope="module")
def difference(tmp_path_factory):
    """A model of two tables, whose first output is 0 only if they come from one commit."""
    folder = tmp_path_factory.mktemp("difference")

    def forward(model, ids):
        ids = ids[:, :3] if ids.shape[1] > 5 or ids.shape[0] % 4 == 0 else ids
        first = model.a(ids)
        return first - model.b(ids + (first[..., 0] < 0)), first

    with embtier.open(None) as store:
        a, b = (Embedding(store.create_table(n, 1, None, embtier.Constant(0))) for n in "ab")
        export(model := Model(forward, a=a, b=b), IDS, folder / "bundle")
        with pytest.raises(embtier.ExistsError, match="new folder"):
            export(model, IDS, folder / "bundle")
    return folder / "bundle"


def write(store, value, dim=1):
    for name in "ab":
        table = store.create_table(name, dim, embtier.Adam(), exist_ok=True)
        table.upsert([1], np.full((1, dim), value, np.float32))
    store.commit()


def test_a_size_that_takes_another_branch_is_refused(difference):
    with embtier.load_bundle(difference) as bundle:
        for shape, message in ((1, 6), "<= 5, but"), ((8, 2), "Mod"):
            with pytest.raises(ValueError, match=message):
                bundle(np.ones(shape, np.int64))


def test_each_call_sees_one_commit_of_a_trainer(difference, store):
    write(store, 0)
    seen, done = [], threading.Event()
    with embtier.load_bundle(difference, store=store.path, follow=True) as bundle:

        def call():
            while not done.is_set():
                seen.append(bundle([[1]])[0].item())

        threads = [threading.Thread(target=call) for _ in range(3)]
        for thread in threads:
            thread.start()
        try:
            for value in range(1, 30):
                write(store, value)
                assert bundle([[1]])[1].item() == value
        finally:
            done.set()
            for thread in threads:
                thread.join()
    assert set(seen) == {0}


def test_one_server_s_share_of_the_rows_is_refused(difference, store, tmp_path):
    write(store, 0)
    (tmp_path / "store/shard").write_text("0 2 group\n")
    with pytest.raises(embtier.MismatchError, match="embtier reshard"):
        embtier.load_bundle(difference, store=store.path)
    with pytest.raises(embtier.MismatchError, match="embtier reshard"):
        export(Embedding(store["a"]), IDS, tmp_path / "bundle")


def train_shard(rank, size):
    with embtier.open(f"rank{rank}", "1MiB") as store:
        table = store.create_table("t", 4)
        layer = embtier.torch.ShardedEmbedding(table, partitioner=lambda keys, n: keys % n)
        layer(torch.arange(6)).sum().backward()
        embtier.torch.Optimizer(layer).step()


def test_one_rank_s_share_of_the_rows_is_refused(store, tmp_path):
    table, keys = store.create_table("t", 4), np.arange(6000)
    export(Embedding(table), IDS, bundle := tmp_path / "bundle")
    on_ranks(2, tmp_path, train_shard)
    with pytest.raises(embtier.MismatchError, match="sharded-tables.*embtier reshard"):
        embtier.load_bundle(bundle, store=tmp_path / "rank1")

    table.upsert(keys, rows := np.float32(keys[:, None] + [0, 1, 2, 3]))
    store.commit()
    embtier.reshard([store.path], shards := [tmp_path / name for name in "abc"])
    for shard in shards:
        with pytest.raises(embtier.MismatchError, match="hashes.*embtier reshard"):
            embtier.load_bundle(bundle, store=shard)
    embtier.reshard(shards, [tmp_path / "joined"])
    with embtier.load_bundle(bundle, store=tmp_path / "joined") as loaded:
        assert np.array_equal(loaded(IDS.numpy()), rows[IDS.numpy()])


def test_a_bundle_follows_a_publish_only_when_asked(difference, tmp_path):
    for name, dim in ("good", 1), ("wide", 2):
        with embtier.open(tmp_path / name) as build:
            write(build, 5, dim)
    with (
        embtier.load_bundle(difference) as still,
        embtier.load_bundle(difference, follow=True) as following,
        embtier.open(difference / "model/1/store") as live,
    ):
        live.publish(tmp_path / "good")
        assert (still([[1]])[1].item(), following([[1]])[1].item()) == (0, 5)
        still.refresh()
        assert still([[1]])[1].item() == 5
        live.publish(tmp_path / "wide", force=True)
        with pytest.raises(embtier.MismatchError, match="table 'a' has the dim"):
            following([[1]])
        live.rollback()
        assert following([[1]])[1].item() == 5


def test_a_folder_that_is_no_bundle_is_refused(difference, store, tmp_path):
    with pytest.raises(embtier.NotFoundError, match="not a bundle"):
        embtier.load_bundle(store.path)
    store.commit()
    with pytest.raises(embtier.NotFoundError, match="reads the table 'a'"):
        embtier.load_bundle(difference, store=store.path)
    for text, message in ("{", "damaged"), (json.dumps({"format": 2}), "upgrade embtier"):
        (tmp_path / "bundle.json").write_text(text)
        with pytest.raises(embtier.Error, match=message):
            embtier.load_bundle(tmp_path)
