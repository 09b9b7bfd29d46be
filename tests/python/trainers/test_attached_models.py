"""embtier.torch.from_pretrained, against the same models as stock transformers loads them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

import embtier
import embtier.torch

sys.path.append(str(Path(__file__).parents[3] / "examples"))
import ngram_model  # noqa: E402

IDS = torch.tensor([[5, 9, 33, 0, 7, 9, 33, 2], [8, 8, 8, 61, 4, 0, 0, 3]])


@pytest.fixture
def store():
    with embtier.open("store", dram="16MiB") as store:
        yield store


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    ngram_model.save_random_model(folder, rows_per_head=300)
    assert len(list(folder.glob("*.safetensors"))) > 2
    return folder


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    config = transformers.Gemma4TextConfig(
        vocab_size=64,
        vocab_size_per_layer_input=64,
        hidden_size=16,
        hidden_size_per_layer_input=8,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        global_head_dim=8,
    )
    model = transformers.Gemma4ForCausalLM(config)
    model.model.embed_tokens_per_layer.weight.data.normal_()  # The padding row too.
    model.save_pretrained(folder := tmp_path_factory.mktemp("gemma"))
    return folder


@pytest.fixture(params=[("qwen", "ngram_embedding"), ("gemma", "embed_tokens_per_layer")])
def checkpoint(request):
    return request.getfixturevalue(request.param[0]), request.param[1]


def attached(store, checkpoint, *more, **options):
    folder, layer = checkpoint
    return embtier.torch.from_pretrained(
        AutoModelForCausalLM, folder, store, layer, *more, **options
    )


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_generates_as_stock(store, checkpoint, dtype):
    stock = AutoModelForCausalLM.from_pretrained(checkpoint[0], dtype=dtype)
    model, loading = attached(store, checkpoint, dtype=dtype, output_loading_info=True)
    assert not any(loading.values())
    (table,) = store.tables.values()
    assert stock.num_parameters() - model.num_parameters() == len(table) * table.dim - 1
    assert torch.equal(logits(model), logits(stock))
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    assert torch.equal(model.generate(IDS, **options), stock.generate(IDS, **options))


def train(model, optimizer):
    for _ in range(3):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_model_trains_as_stock_and_saves_for_stock(store, checkpoint):
    stock = AutoModelForCausalLM.from_pretrained(checkpoint[0])
    model = attached(store, checkpoint, embtier.SGD(lr=0.5))
    before, start = logits(model), {key: each.clone() for key, each in model.state_dict().items()}
    train(stock, torch.optim.SGD(stock.parameters(), lr=0.5))
    train(model, embtier.torch.Optimizer(model, dense=torch.optim.SGD(model.parameters(), lr=0.5)))
    torch.testing.assert_close(logits(model), logits(stock), rtol=1e-4, atol=1e-4)
    (name, table), *_ = store.tables.items()
    keys, rows = table.export(only_changed=True)
    assert 0 < len(keys) < len(table)
    weight = stock.get_submodule(name).weight
    torch.testing.assert_close(torch.from_numpy(table.lookup(torch.arange(len(table)))), weight)

    model.save_pretrained("whole")
    embtier.torch.save_merged(model, "merged")
    for folder in "whole", "merged":
        assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(folder)), logits(model))
    with pytest.raises(FileExistsError):
        embtier.torch.save_merged(model, checkpoint[0])
    with pytest.raises(embtier.InvalidError, match="would lose them"):
        model.save_pretrained(checkpoint[0])

    # Another store takes the changed rows alone.
    with embtier.open("other") as other:
        twin = attached(other, checkpoint, embtier.SGD(lr=0.5))
        twin.load_state_dict(model.state_dict())
        assert torch.equal(logits(twin), logits(model))
        assert other[name].export(only_changed=True)[0].tolist() == keys.tolist()
        twin.load_state_dict(start)
        assert torch.equal(logits(twin), before)

    trained = table.lookup(keys)
    store.close()
    with embtier.open("store") as again:
        with pytest.raises(embtier.ExistsError):
            attached(again, checkpoint, embtier.SGD(lr=0.5))
        attached(again, checkpoint, embtier.SGD(lr=0.5), exist_ok=True)
        assert (again[name].lookup(keys) == trained).all()


def test_a_trained_table_is_served_without_naming_its_optimizer(store, gemma):
    checkpoint = gemma, "embed_tokens_per_layer"
    model = attached(store, checkpoint, embtier.Adam(lr=0.1))
    train(model, embtier.torch.Optimizer(model, dense=torch.optim.SGD(model.parameters())))
    torch.save(model.state_dict(), "tuned.pt")
    expected = logits(model)
    store.close()
    with embtier.open("store", readonly=True) as again:
        model = attached(again, checkpoint, exist_ok=True)
        model.load_state_dict(torch.load("tuned.pt"))
        assert torch.equal(logits(model), expected)


def test_the_trainer_resumes(gemma):
    data = [{"input_ids": ids, "labels": ids} for ids in IDS.repeat(4, 1)]
    arguments = transformers.TrainingArguments(
        "run", max_steps=4, save_steps=2, per_device_train_batch_size=2, use_cpu=True
    )

    def run(resume_from):
        with embtier.open("trained", mode="overwrite") as store:
            model = attached(store, (gemma, "embed_tokens_per_layer"), embtier.Adam(lr=0.01))
            optimizer = embtier.torch.Optimizer(model, dense=torch.optim.AdamW(model.parameters()))
            trainer = transformers.Trainer(
                model, arguments, train_dataset=data, optimizers=(optimizer, None)
            )
            trainer.train(resume_from)
            return logits(model.eval())

    assert torch.equal(run(None), run("run/checkpoint-2"))


def test_a_float8_table_is_scaled(store, qwen):
    stock = AutoModelForCausalLM.from_pretrained(qwen)
    stock.save_pretrained("fp8")
    tensors, scale = load_file("fp8/model.safetensors"), torch.tensor([0.003])
    for key in [key for key in tensors if ".shard_" in key]:
        tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)
        tensors[key.split("shard_")[0] + "weight_scale"] = scale
    save_file(tensors, "fp8/model.safetensors")
    model = attached(store, ("fp8", "ngram_embedding"))
    weight = stock.get_submodule(next(iter(store))).weight
    weight.data = (weight.data / scale).to(torch.float8_e4m3fn).float() * scale
    assert torch.equal(logits(model), logits(stock))


def test_tied_layers_share_a_table(store):
    config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    stock = transformers.T5Model(config).eval()
    stock.save_pretrained("t5")
    model = embtier.torch.from_pretrained(AutoModel, "t5", store, "encoder.embed_tokens")
    assert list(store) == ["shared"] and model.decoder.embed_tokens.table is store["shared"]
    model.tie_weights()
    embtier.torch.save_merged(model, "merged")
    for each in model, AutoModel.from_pretrained("merged"):
        assert torch.equal(each(IDS, None, IDS)[0], stock(IDS, None, IDS)[0])

    tensors = load_file("t5/model.safetensors")
    tensors["decoder.embed_tokens.weight"] = tensors["shared.weight"] + 1
    stock.config.save_pretrained("untied")
    save_file(tensors, "untied/model.safetensors")
    with pytest.raises(ValueError, match="their saved weights differ"):
        embtier.torch.from_pretrained(AutoModel, "untied", store, "shared", prefix="untied.")


def test_a_head_is_tied_unless_its_saved_weight_differs(store):
    """As in FLAN-T5, whose config claims the tie."""
    config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    config.decoder_start_token_id = 0
    kind = transformers.T5ForConditionalGeneration
    kind(config).save_pretrained("t5")
    tensors = load_file("t5/model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["shared.weight"] + 0}, "t5/model.safetensors")
    with pytest.raises(ValueError, match="tied to 'lm_head'"):
        embtier.torch.from_pretrained(kind, "t5", store, "shared")

    config.save_pretrained("flan")
    save_file(tensors | {"lm_head.weight": tensors["shared.weight"] / 9}, "flan/model.safetensors")
    stock = kind.from_pretrained("flan")
    model = embtier.torch.from_pretrained(kind, "flan", store, "shared", embtier.SGD(lr=0.1))
    train(stock, torch.optim.SGD(stock.parameters(), lr=0.1))
    train(model, embtier.torch.Optimizer(model, dense=torch.optim.SGD(model.parameters(), lr=0.1)))
    model.tie_weights()
    embtier.torch.save_merged(model, "merged")
    for each in model, kind.from_pretrained("merged"):
        torch.testing.assert_close(each(IDS, labels=IDS).logits, stock(IDS, labels=IDS).logits)


def test_what_a_table_cannot_do_is_refused(store, gemma):
    for layer, words in ("embed_tokens", "tied to 'lm_head'"), ("tokens", "the embeddings are"):
        with pytest.raises(ValueError, match=words):
            attached(store, (gemma, ["embed_tokens_per_layer", layer]))
    with pytest.raises(ValueError, match=r"its shape is \(65, 16\), but the checkpoint has"):
        attached(store, (gemma, "embed_tokens_per_layer"), vocab_size_per_layer_input=65)
    assert list(store) == []

    layer = attached(store, (gemma, "embed_tokens_per_layer.weight")).model.embed_tokens_per_layer
    weight = AutoModel.from_pretrained(gemma).embed_tokens_per_layer.weight
    assert layer.weight.shape == weight.shape and torch.equal(layer.weight[3, :4], weight[3, :4])
    for use in lambda w: w.data, lambda w: torch.nn.functional.linear(weight, w), lambda w: w[:2]:
        with pytest.raises((AttributeError, RuntimeError), match="is not in memory"):
            use(layer.weight)
    with pytest.raises(embtier.Error, match="64"):
        layer(torch.tensor([64]))


def download(name):
    """The other tests here run offline, so another process fetches the model."""
    code = (
        f"import huggingface_hub as h; print(h.snapshot_download({name!r}, allow_patterns=FILES))"
    )
    command = [sys.executable, "-c", f"FILES = ['*.json', '*.safetensors']; {code}"]
    result = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "0"}, capture_output=True)
    if result.returncode and not os.environ.get("EMBTIER_DATA"):
        pytest.skip("the model cannot be downloaded")
    assert result.returncode == 0, result.stderr


# EMBTIER_MODELS names further encoders to check, such as FacebookAI/xlm-roberta-base.
@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", *os.environ.get("EMBTIER_MODELS", "").split()],
)
def test_a_real_model_with_a_tenth_of_its_table_cached(name):
    download(name)
    stock, tokenizer = (
        AutoModel.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    weight = stock.get_input_embeddings().weight
    texts = [
        "A table larger than memory.",
        "Une table plus grande que la mémoire vive, lue du disque.",
    ]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    with embtier.open("store", dram=weight.nbytes // 10) as store, torch.no_grad():
        model = embtier.torch.from_pretrained(AutoModel, name, store, "word_embeddings")
        for ids in torch.randperm(len(weight)).split(1000):
            assert torch.equal(model.get_input_embeddings()(ids), weight[ids])
        assert torch.equal(model(**batch).last_hidden_state, stock(**batch).last_hidden_state)
        assert store.stats()["tiers"]["dram"]["rows"] <= len(weight) // 10


def test_the_example_learns_its_text(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ngram_model.py", "--rows-per-head=2000"])
    ngram_model.main()
    assert capsys.readouterr().out.count(ngram_model.TEXT.decode()) == 2
