"""Predict which movies a user rates 8 or more, with two towers, on MovieTweetings.

It learns from the oldest 80% of the ratings, and is scored on the rest. With --checkpoints, a run
that was stopped resumes from its last epoch.

MovieTweetings is by Simon Dooms, Toon De Pessemier and Luc Martens (Ghent University, 2013), under
the MIT license: https://github.com/sidooms/MovieTweetings, snapshots/100K/ratings.dat.
"""

import argparse
import tempfile

import torch
from common import BadInput, auc, read_ratings
from flags import parse_flags
from torch import Tensor, nn

import embtier

DIM, BATCH, EPOCHS = 16, 256, 3


class Tower(nn.Module):
    """Maps an id to a bias and a vector."""

    def __init__(self, store: embtier.Store, name: str) -> None:
        super().__init__()
        optimizer = embtier.Adagrad(lr=0.4, initial_accumulator_value=1)
        table = store.create_table(name, 1 + DIM, optimizer, exist_ok=True)
        self.embedding = embtier.torch.Embedding(table)
        self.layer = nn.Sequential(nn.Linear(DIM, DIM), nn.Tanh())

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.embedding(ids)
        return rows[:, 0], self.layer(rows[:, 1:])


class TwoTowers(nn.Module):
    def __init__(self, store: embtier.Store) -> None:
        super().__init__()
        self.user, self.movie = Tower(store, "users"), Tower(store, "movies")

    def forward(self, users: Tensor, movies: Tensor) -> Tensor:
        (user_bias, user), (movie_bias, movie) = self.user(users), self.movie(movies)
        return user_bias + movie_bias + (user * movie).mean(1)


def train(path: str, checkpoints: embtier.torch.Checkpoints) -> None:
    users, movies, labels = read_ratings(path)
    if (split := len(labels) * 4 // 5) == 0:
        raise BadInput(f"{path}: one rating is too few to both learn and score")
    torch.manual_seed(1)
    with checkpoints.open_store(dram="16MiB") as store:
        model = TwoTowers(store)
        dense = torch.optim.Adam(model.parameters(), lr=0.001)
        sparse = embtier.torch.Optimizer(model)
        loss = nn.BCEWithLogitsLoss(reduction="sum")
        done = checkpoints.load(model=model, dense=dense, sparse=sparse).get("epoch", 0)
        for epoch in range(done + 1, EPOCHS + 1):
            for batch in torch.randperm(split).split(BATCH):
                model.zero_grad()
                loss(model(users[batch], movies[batch]), labels[batch]).backward()
                dense.step()
                sparse.step()
            checkpoints.save(model=model, dense=dense, sparse=sparse, epoch=epoch)
        with torch.no_grad():
            scores = model.eval()(users[split:], movies[split:])
        print(f"{len(labels)} ratings, AUC {auc(labels[split:], scores):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="lines of user::movie::rating::time")
    parser.add_argument("--checkpoints", metavar="DIR", help="by default, a temporary directory")
    arguments = parse_flags(parser)
    with tempfile.TemporaryDirectory() as scratch:
        train(arguments.file, embtier.torch.Checkpoints(arguments.checkpoints or scratch, keep=2))


if __name__ == "__main__":
    main()
