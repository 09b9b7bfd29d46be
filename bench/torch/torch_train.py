"""torch-train: a training step in DRAM, against nn.EmbeddingBag(sparse=True) with Adagrad."""

from collections.abc import Callable
from typing import Any

import torch
from match import LR, Case, Shape, main
from torch import Tensor
from workload import BATCH_IDS, DIM, on_huge_pages

import embtier

# From 0, the first step is lr * sign(gradient), which the order of a sum could flip.
ACCUMULATOR = 0.1


class Peer:
    def __init__(self, rows: int) -> None:
        torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
        self.weights = on_huge_pages(1, rows, DIM)
        self.bag = torch.nn.EmbeddingBag(1, DIM, mode="sum", sparse=True, include_last_offset=True)
        self.optimizer = torch.optim.Adagrad(self.bag.parameters(), lr=LR)
        self.bag.weight.data = self.weights[0]
        self.optimizer.state[self.bag.weight]["sum"] = on_huge_pages(rows, DIM)

    def reset(self) -> None:
        self.optimizer.state[self.bag.weight]["sum"].fill_(ACCUMULATOR)

    def settings(self) -> dict[str, Callable[[Tensor], Any]]:
        return {"int64": jagged, "int32": lambda rows: [each.int() for each in jagged(rows)]}

    def step(self, input: Any, gradient: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        output: Tensor = self.bag(*input)
        output.backward(gradient)  # type: ignore[no-untyped-call]
        self.optimizer.step()
        return output


def jagged(ids: Tensor) -> tuple[Tensor, Tensor]:
    return ids.reshape(-1), torch.arange(0, ids.numel() + 1, ids.shape[-1])


CASE = Case(
    name="torch-train",
    peer_name="nn.EmbeddingBag",
    target=6,
    tables=1,
    shapes=[Shape(BATCH_IDS, 1, steps=50), Shape(BATCH_IDS // 8, 8, steps=50)],
    optimizer=embtier.Adagrad(lr=LR, initial_accumulator_value=ACCUMULATOR),
    make_peer=Peer,
    make_layer=lambda tables: embtier.torch.EmbeddingBag(
        tables[0], mode="sum", include_last_offset=True
    ),
    make_input=jagged,
    forward=lambda layer, input: layer(*input),
)

if __name__ == "__main__":
    main(CASE, __doc__)
