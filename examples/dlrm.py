"""Train DLRM on a Criteo-format click log, with a table for each of its 26 id columns.

It makes one pass, and scores each batch before it learns from it.
"""

import argparse
import tempfile

import torch
from common import COUNTS, FIELDS, auc, read_criteo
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

    def forward(self, counts: Tensor, keys: Tensor) -> Tensor:
        dense = self.bottom(counts)
        sparse = self.embeddings(self.features(keys)).values()  # One call for all 26 tables.
        vectors = torch.cat([dense, sparse], 1).view(-1, FIELDS + 1, DIM)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="lines of a label, 13 integers and 26 ids, split by tabs")
    parser.add_argument("--dram", type=embtier.parse_size, default="64MiB", help="for cached rows")
    arguments = parser.parse_args()

    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as path, embtier.open(path, dram=arguments.dram) as store:
        model = DLRM(store)
        dense = torch.optim.Adam(model.parameters(), lr=0.003)
        sparse = embtier.torch.Optimizer(model)
        batches = embtier.torch.Prefetcher(
            read_criteo(arguments.file, batch_size=64),
            lambda batch: {model.embeddings: model.features(batch[2])},
        )
        seen, scores = [], []
        for labels, counts, keys in batches:
            logits = model(counts, keys)
            model.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            dense.step()
            sparse.step()
            seen.append(labels)
            scores.append(logits.detach())
        labels, rows = torch.cat(seen), store.stats()["rows"]
        print(f"{len(labels)} examples, {rows} rows, AUC {auc(labels, torch.cat(scores)):.4f}")


if __name__ == "__main__":
    main()
