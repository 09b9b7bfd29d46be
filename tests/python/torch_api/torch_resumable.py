"""A run that can be killed and resumed. As a program, it stops at a step and waits for SIGKILL."""

import sys

import torch
from torch import nn

import embtier

STEPS, SAVE_EVERY = 150, 50


def build(store):
    table = store.create_table("t", 64, embtier.Adam(lr=0.01), exist_ok=True)
    return nn.Sequential(embtier.torch.EmbeddingBag(table), nn.Dropout(0.2), nn.Linear(64, 1))


def train(directory, after_step=lambda step, model: None):
    """Return the first step taken, and all the state at the end."""
    torch.manual_seed(1)
    checkpoints = embtier.torch.Checkpoints(directory, keep=2)
    with checkpoints.open_store(dram="1MiB") as store:
        model = build(store)
        dense, sparse = torch.optim.Adam(model.parameters()), embtier.torch.Optimizer(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(sparse, 0.99)
        state = {"model": model, "dense": dense, "sparse": sparse, "schedule": schedule}
        first = checkpoints.load(**state).get("step", 0) + 1
        for step in range(first, STEPS + 1):
            model.zero_grad()
            model(torch.randint(5000, (16, 4))).sub(1).square().mean().backward()
            dense.step()
            sparse.step()
            schedule.step()
            if step % SAVE_EVERY == 0:
                checkpoints.save(**state, step=step)
            after_step(step, model)
        assert store.stats()["evictions"] > 0
        keys, rows = store["t"].export(state=True)
        return first, (keys.tobytes(), rows.tobytes(), model[2].weight.detach().numpy().tobytes())


def wait_to_be_killed(step, model):
    if step == 120:
        model[
            0
        ].table.store.commit()  # The live store's last commit is now ahead of the checkpoint.
    if step == 140:
        print("ready", flush=True)
        sys.stdin.read()
        sys.exit(1)


if __name__ == "__main__":
    train(sys.argv[1], wait_to_be_killed)
