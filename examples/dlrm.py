"""Train DLRM on a Criteo-format click log, with a table for each of its 26 id columns.

It makes one pass, and scores each batch before it learns from it. The training loop is in
common.py.
"""

import torch
from common import COUNTS, FIELDS, train_click_model
from torch import Tensor, nn

import embtier

DIM = 16


class DLRM(nn.Module):
    def __init__(self, store: embtier.Store) -> None:
        super().__init__()
        names = [f"C{field + 1}" for field in range(FIELDS)]
        tables = {name: store.create_table(name, DIM, embtier.Adagrad(lr=0.05)) for name in names}
        self.embeddings = embtier.torch.EmbeddingBagCollection(tables)
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.pairs = torch.triu_indices(FIELDS + 1, FIELDS + 1, offset=1)
        self.top = nn.Sequential(
            nn.Linear(DIM + self.pairs.shape[1], 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def features(self, keys: Tensor) -> dict[str, Tensor]:
        return {f"C{field + 1}": column for field, column in enumerate(keys.unbind(1))}

    def inputs_by_layer(self, keys: Tensor) -> dict[nn.Module, dict[str, Tensor]]:
        return {self.embeddings: self.features(keys)}

    def forward(self, counts: Tensor, keys: Tensor) -> Tensor:
        dense = self.bottom(counts)
        sparse = self.embeddings(self.features(keys)).values()  # One call for all 26 tables.
        vectors = torch.cat([dense, sparse], 1).view(-1, FIELDS + 1, DIM)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def main() -> None:
    train_click_model(__doc__, DLRM)


if __name__ == "__main__":
    main()
