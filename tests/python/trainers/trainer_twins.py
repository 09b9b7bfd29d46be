"""What the trainers' tests share: a table of ten times its cache, and data to train it on."""

import torch

import embtier

ROWS, DIM, RATE = 30_000, 64, 0.05
ADAGRAD = embtier.Adagrad(lr=RATE, initial_accumulator_value=0.1, eps=1e-10)


def open_store(path="store", rows=ROWS):
    return embtier.open(path, embtier.dram_for_rows(rows // 10, DIM, ADAGRAD), mode="overwrite")


def adagrad(parameters, lr=RATE):
    """Adagrad leaves a row with no gradient alone, so it is sparse on any layer.

    That matters because PyTorch cannot clip a sparse gradient.
    """
    return torch.optim.Adagrad(parameters, lr, initial_accumulator_value=0.1)


def examples(count, seed):
    """Bags of ids, with labels that can only be learned by heart."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(ROWS, (count, 32), generator=generator)
    return ids, torch.randn(count, 1, generator=generator)


def assert_same_weights(model, stock):
    torch.testing.assert_close(
        embtier.torch.to_dense(model).state_dict(), stock.state_dict(), atol=2e-5, rtol=0
    )


def assert_spilled(store):
    stats = store.stats()
    assert stats["ssd_rows_read"] > 0 and stats["tiers"]["dram"]["rows"] < ROWS / 8
