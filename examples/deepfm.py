"""Train DeepFM on a Criteo-format click log, with all 26 id columns in the same two tables.

It makes one pass, and scores each batch before it learns from it.
"""

import argparse
import tempfile

import torch
from common import COUNTS, FIELDS, auc, read_criteo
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

    def forward(self, counts: Tensor, keys: Tensor) -> Tensor:
        vectors = self.vectors(keys)
        # The sum of the dot products of all pairs of vectors.
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        deep = self.deep(torch.cat([counts, vectors.flatten(1)], 1))
        return (self.weights(keys) + deep).squeeze(1) + pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="lines of a label, 13 integers and 26 ids, split by tabs")
    parser.add_argument("--dram", type=embtier.parse_size, default="64MiB", help="for cached rows")
    arguments = parser.parse_args()

    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as path, embtier.open(path, dram=arguments.dram) as store:
        model = DeepFM(store)
        dense = torch.optim.Adam(model.parameters(), lr=0.003)
        sparse = embtier.torch.Optimizer(model)
        batches = embtier.torch.Prefetcher(
            read_criteo(arguments.file, batch_size=64),
            lambda batch: {model.weights: batch[2], model.vectors: batch[2]},
        )
        seen, scores = [], []
        for labels, counts, keys in batches:
            logits = model(counts, keys)
            model.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # The tables' gradients count too.
            dense.step()
            sparse.step()
            seen.append(labels)
            scores.append(logits.detach())
        labels, rows = torch.cat(seen), store.stats()["rows"]
        print(f"{len(labels)} examples, {rows} rows, AUC {auc(labels, torch.cat(scores)):.4f}")


if __name__ == "__main__":
    main()
