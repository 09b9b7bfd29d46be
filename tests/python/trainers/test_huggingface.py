"""Under Hugging Face's Trainer and Accelerate, a converted model does what the stock one does."""

import os

import pytest
import torch
import transformers
from accelerate import Accelerator
from ranks import on_ranks
from torch import nn
from trainer_twins import (
    ADAGRAD,
    DIM,
    ROWS,
    adagrad,
    assert_same_weights,
    assert_spilled,
    examples,
    open_store,
)

import embtier
from embtier.torch import _state


def bert(store=None):
    torch.manual_seed(1)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=ROWS, hidden_size=DIM, num_labels=1, **sizes)
    model = transformers.BertForSequenceClassification(config)
    return embtier.torch.convert(model, store, ADAGRAD) if store else model


class Bags(nn.Module):
    """A model that is not a PreTrainedModel, and so is saved by safetensors alone."""

    def __init__(self, store=None):
        super().__init__()
        torch.manual_seed(1)
        self.bag, self.head = nn.EmbeddingBag(ROWS, DIM), nn.Linear(DIM, 1)
        if store:
            embtier.torch.convert(self, store, ADAGRAD)

    def forward(self, input_ids, labels):
        return {"loss": nn.functional.mse_loss(self.head(self.bag(input_ids)), labels)}


def optimizer_of(model, is_stock):
    dense = adagrad(model.parameters())
    return dense if is_stock else embtier.torch.Optimizer(model, dense=dense)


def dataset(count, seed):
    return [{"input_ids": i, "labels": y} for i, y in zip(*examples(count, seed), strict=True)]


def train(model, directory, resume=None, **options):
    """Train with the Trainer's default clipping and schedule."""
    arguments = transformers.TrainingArguments(
        directory, max_steps=12, save_steps=4, use_cpu=True, disable_tqdm=True, **options
    )
    optimizers = optimizer_of(model, directory == "stock"), None
    data = {"train_dataset": dataset(48, 1), "eval_dataset": dataset(16, 2)}
    trainer = transformers.Trainer(model, arguments, optimizers=optimizers, **data)
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize("build, limit", [(Bags, 0), (bert, 0), (bert, _state.PRETRAINED_BYTES)])
def test_the_trainer_resumes_from_an_older_checkpoint(build, limit, monkeypatch):
    monkeypatch.setattr(_state, "PRETRAINED_BYTES", limit)
    stock = train(build(), "stock").model
    with open_store() as store:
        assert_same_weights(train(build(store), "ours").model, stock)
        assert_spilled(store)
        uninterrupted = {name: store[name].export(state=True)[1].tobytes() for name in store}
    with open_store() as store:
        train(build(store), "later", "ours/checkpoint-4")
        assert {n: store[n].export(state=True)[1].tobytes() for n in store} == uninterrupted
    if build is bert and not limit:
        with pytest.raises(RuntimeError, match="mismatch"):
            type(stock).from_pretrained("ours/checkpoint-4")


def resume_on_a_rank(rank, size):
    """The Trainer takes its state dicts on rank 0 alone."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    stock = train(Bags(), "stock").model
    for directory, resume in ("ours", None), ("later", "ours/checkpoint-4"):
        with open_store(f"store{rank}", ROWS // size) as store:
            model = embtier.torch.convert(Bags(), store, ADAGRAD, sharded=True)
            assert train(model, directory, resume).args.world_size == size
            assert_same_weights(model, stock)


def test_so_it_does_on_two_ranks(tmp_path):
    on_ranks(2, tmp_path, resume_on_a_rank)


def test_the_trainer_ends_with_the_best_model():
    options = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
    options |= {"save_total_limit": 1, "greater_is_better": False}
    stock = train(Bags(), "stock", **options)
    with open_store() as store:
        ours = train(Bags(store), "ours", **options)
        assert ours.state.best_global_step == stock.state.best_global_step < 12
        assert_same_weights(ours.model, stock.model)
        assert len(embtier.torch.prune_versions(store, "ours")) == 2


def test_accelerate_resumes_from_an_older_checkpoint():
    def run(model, directory):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model, optimizer_of(model, directory == "stock"))
        for step in range(18):
            if step in (4, 8):
                accelerator.save_state(f"{directory}/{step}")
            if step == 12:
                accelerator.load_state(f"{directory}/4")
            with accelerator.accumulate(model):
                accelerator.backward(model(*examples(64, step % 3))["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        return model

    with open_store() as store:
        assert_same_weights(run(Bags(store), "ours"), run(Bags(), "stock"))
        assert_spilled(store)
        assert len(store.versions) == 2


def test_save_pretrained_writes_the_rows_or_names_the_remedy(monkeypatch):
    with open_store() as store:
        model = train(bert(store), "ours", save_strategy="no").model
        model.save_pretrained("saved")
        assert_same_weights(model, type(model).from_pretrained("saved"))
        with pytest.raises(RuntimeError, match="to_dense"):
            model.save_pretrained("refused", state_dict=model.state_dict())
        monkeypatch.setattr(_state, "PRETRAINED_BYTES", 0)
        with pytest.raises(RuntimeError, match="to_dense"):
            model.save_pretrained("refused")
        embtier.torch.to_dense(model).save_pretrained("dense")
        assert_same_weights(model, type(model).from_pretrained("dense"))
