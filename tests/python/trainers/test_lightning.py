"""Under Lightning, a converted model trains, stops and resumes as the stock one does."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.tuner import Tuner
from ranks import on_ranks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from trainer_twins import (
    ADAGRAD,
    DIM,
    RATE,
    ROWS,
    adagrad,
    assert_same_weights,
    assert_spilled,
    examples,
    open_store,
)

import embtier

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Model(lightning.LightningModule):
    def __init__(self, store=None, sparse=False):
        super().__init__()
        torch.manual_seed(1)
        self.bag = nn.EmbeddingBag(ROWS, DIM, mode="sum", sparse=sparse)
        nn.init.normal_(self.bag.weight, std=0.02)
        self.head, self.lr, self.is_stock = nn.Linear(DIM, 1), RATE, store is None
        if store:
            embtier.torch.convert(self, store, ADAGRAD, exist_ok=True)

    def training_step(self, batch, _):
        return nn.functional.mse_loss(self.head(self.bag(batch[0])), batch[1])

    def validation_step(self, batch, _):
        self.log("loss", self.training_step(batch, _), sync_dist=True)

    def configure_optimizers(self):
        optimizer = adagrad(self.parameters(), self.lr)
        if not self.is_stock:
            optimizer = embtier.torch.Optimizer(self, self.lr, dense=optimizer)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def loaders():
    return [DataLoader(TensorDataset(*examples(256, seed)), 64) for seed in (1, 2)]


def trainer(directory, *callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", default_root_dir=directory, callbacks=[*callbacks], **quiet, **options
    )


def stop_early(model, directory, **options):
    """Return the best checkpoint, which is older than the model, and the number of epochs."""
    best = ModelCheckpoint(directory, monitor="loss")
    run = trainer(directory, best, EarlyStopping("loss", patience=2), max_epochs=20, **options)
    run.fit(model, *loaders())
    assert 2 < run.current_epoch < 20
    return best.best_model_path, run.current_epoch


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2},
        {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
    ],
)
def test_early_stopping_the_best_checkpoint_and_a_resume(options):
    stock = Model(sparse=not options)
    stock_best, epochs = stop_early(stock, "stock", **options)
    with open_store() as store:
        model = Model(store)
        best, our_epochs = stop_early(model, "ours", **options)
        assert our_epochs == epochs
        assert_spilled(store)
        assert_same_weights(model, stock)
        model = Model.load_from_checkpoint(best, store=store)
        assert_same_weights(model, Model.load_from_checkpoint(stock_best))
    with open_store() as store:
        model, stock = Model(store), Model(sparse=not options)
        for each, path in (model, best), (stock, stock_best):
            run = trainer("later", max_epochs=epochs + 1, enable_checkpointing=False, **options)
            run.fit(each, *loaders(), ckpt_path=path)
        assert_same_weights(model, stock)


def test_lr_find_suggests_the_same_rate_and_leaves_no_trace():
    with open_store() as store:
        model, stock, losses = Model(store), Model(sparse=True), []
        runs = [trainer("run", max_epochs=6, enable_checkpointing=False) for _ in range(2)]
        for each, run in zip((model, stock), runs, strict=True):
            found = Tuner(run).lr_find(
                each,
                loaders()[0],
                min_lr=1e-5,
                max_lr=0.1,
                num_training=20,
                early_stop_threshold=None,
            )
            losses.append(found.results["loss"])
        assert losses[0] == pytest.approx(losses[1], rel=1e-3) and model.lr == stock.lr != RATE
        assert_same_weights(model, Model())
        for each, run in zip((model, stock), runs, strict=True):
            run.fit(each, loaders()[0])
        assert_same_weights(model, stock)
        assert len(embtier.torch.prune_versions(store, ".")) == 1 and not store.versions


class Started(LightningEnvironment):
    """The environment of a rank that on_ranks has started."""

    creates_processes_externally = True


class ShardedModel(Model):
    def __init__(self, store):
        super().__init__()
        self.store, self.is_stock = store, False

    def setup(self, stage):
        embtier.torch.convert(self, self.store, ADAGRAD, sharded=True)


def train_on_a_rank(rank, size):
    os.environ["LOCAL_RANK"] = str(rank)
    options = {"strategy": "ddp", "devices": size, "gradient_clip_val": 0.3}

    stock = Model()
    stock_best, epochs = stop_early(stock, "stock", plugins=[Started()], **options)
    with open_store(f"store{rank}", ROWS // size) as store:
        model = ShardedModel(store)
        best, _ = stop_early(model, "ours", plugins=[Started()], **options)
        assert_spilled(store)
        assert_same_weights(model, stock)
    dist.barrier()
    with open_store(f"store{rank}", ROWS // size) as store:
        model, stock = ShardedModel(store), Model()
        options |= {"max_epochs": epochs + 1, "enable_checkpointing": False}
        for each, path in (model, best), (stock, stock_best):
            trainer("later", plugins=[Started()], **options).fit(each, *loaders(), ckpt_path=path)
        assert_same_weights(model, stock)


def test_two_ranks_resume_from_the_best_checkpoint(tmp_path):
    on_ranks(2, tmp_path, train_on_a_rank)
