"""Train DeepFM on a Criteo-format click log, with all 26 id columns in the same two tables.

It makes one pass, and scores each batch before it learns from it. The training loop is in
common.py.
"""

import torch
from common import COUNTS, FIELDS, train_click_model
from torch import Tensor, nn

import embtier

DIM = 8


class DeepFM(nn.Module):
    def __init__(self, store: embtier.Store) -> None:
        super().__init__()
        weights = store.create_table("weights", 1, embtier.Adagrad(lr=0.05), embtier.Constant(0))
        vectors = store.create_table("vectors", DIM, embtier.Adagrad(lr=0.01))
        self.weights = embtier.torch.EmbeddingBag(weights, mode="sum")
        self.vectors = embtier.torch.Embedding(vectors)
        self.deep = nn.Sequential(nn.Linear(COUNTS + FIELDS * DIM, 64), nn.ReLU(), nn.Linear(64, 1))

    def inputs_by_layer(self, keys: Tensor) -> dict[nn.Module, Tensor]:
        return {self.weights: keys, self.vectors: keys}

    def forward(self, counts: Tensor, keys: Tensor) -> Tensor:
        vectors = self.vectors(keys)
        # The sum of the dot products of all pairs of vectors.
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        deep = self.deep(torch.cat([counts, vectors.flatten(1)], 1))
        return (self.weights(keys) + deep).squeeze(1) + pairs


def main() -> None:
    train_click_model(__doc__, DeepFM, max_norm=1.0)


if __name__ == "__main__":
    main()
