"""Train a click model on a Criteo-format log, with its table sharded across the ranks.

    torchrun --standalone --nproc-per-node 2 examples/sharded_dlrm.py clicks.tsv --checkpoints run

It makes one pass, and scores each batch before it learns from it. Run it again, on any number of
ranks, and it resumes from the last checkpoint.
"""

import argparse
from itertools import islice

import torch
import torch.distributed as dist
import torch.distributed.nn  # If imported after init_process_group, it keeps gloo's threads alive.
from common import COUNTS, FIELDS, auc, read_criteo
from flags import parse_flags
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import embtier

DIM, BATCH, SAVE_EVERY = 16, 64, 50


class DLRM(nn.Module):
    def __init__(self, store: embtier.Store) -> None:
        super().__init__()
        table = store.create_table("ids", DIM, embtier.Adagrad(lr=0.05), exist_ok=True)
        self.embeddings = embtier.torch.ShardedEmbedding(table)
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.pairs = torch.triu_indices(FIELDS + 1, FIELDS + 1, offset=1)
        self.top = nn.Sequential(
            nn.Linear(DIM + self.pairs.shape[1], 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, counts: Tensor, keys: Tensor) -> Tensor:
        dense = self.bottom(counts)
        vectors = torch.cat([dense[:, None], self.embeddings(keys)], 1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def train(file: str, directory: str, dram: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(1)
    checkpoints = embtier.torch.ShardedCheckpoints(directory)
    with checkpoints.open_store(dram=dram) as store:
        model = DistributedDataParallel(DLRM(store))
        dense = torch.optim.Adam(model.parameters(), lr=0.003)
        sparse = embtier.torch.Optimizer(model)
        state = {"model": model.module, "dense": dense, "sparse": sparse}
        step = first = checkpoints.load(**state).get("step", 0)
        seen, scores = [torch.empty(0)], [torch.empty(0)]
        for batch in islice(read_criteo(file, BATCH), first, None):
            # A rank's part of the last batch may be empty.
            labels, counts, keys = (part[rank::ranks] for part in batch)
            logits = model(counts, keys)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
            model.zero_grad()
            # DDP averages over the ranks, so this scale makes the loss the whole batch's mean.
            (loss * ranks / len(batch[0])).backward()
            dense.step()
            sparse.step()
            seen.append(labels)
            scores.append(logits.detach())
            step += 1
            if step % SAVE_EVERY == 0:
                checkpoints.save(**state, step=step)
        if step > first and step % SAVE_EVERY:
            checkpoints.save(**state, step=step)
        results = [(torch.cat(seen), torch.cat(scores), len(store["ids"]))] * ranks
    dist.all_gather_object(results, results[0])
    if rank == 0 and step == first:
        print(f"{directory} has made its pass, of {step} steps; name a new directory to start over")
    elif rank == 0:
        seen, scores, rows = map(list, zip(*results, strict=True))
        labels = torch.cat(seen)
        score = auc(labels, torch.cat(scores))
        print(f"{len(labels)} examples on {ranks} ranks, rows {rows}, AUC {score:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", help="lines of a label, 13 integers and 26 ids, split by tabs")
    parser.add_argument("--checkpoints", required=True, help="a directory for all ranks' stores")
    parser.add_argument("--dram", type=embtier.parse_size, default="64MiB", help="for each rank")
    arguments = parse_flags(parser)
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun, as --help shows")
    dist.init_process_group("gloo")
    try:
        train(arguments.file, arguments.checkpoints, arguments.dram)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
