"""Time a training step of embtier and of a peer, in turns, and check that they agree."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from workload import DIM, Zipf, keys_of

import embtier

sys.path.append(str(Path(__file__).resolve().parents[1]))
from turns import TOLERANCE, check, check_trained, keep_freed_memory, positive, summarize, turn

LR, LOAD_ROWS = 0.01, 1 << 16


@dataclass(frozen=True)
class Shape:
    """Of each table's share of a batch."""

    bags: int
    length: int
    steps: int  # In a turn.


class Peer(Protocol):
    weights: Tensor  # Of (tables, rows, DIM).

    def reset(self) -> None:
        """Set the optimizer's state to how it starts."""

    def settings(self) -> dict[str, Callable[[Tensor], Any]]:
        """The ways to make its input from row numbers of shape (tables, bags, length)."""

    def step(self, input: Any, gradient: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Case:
    name: str
    peer_name: str
    target: float
    tables: int
    shapes: Sequence[Shape]
    optimizer: embtier.Optimizer
    make_peer: Callable[[int], Peer]  # From the rows in a table.
    make_layer: Callable[[list[embtier.Table]], torch.nn.Module]
    make_input: Callable[[Tensor], Any]  # From keys of shape (tables, bags, length).
    forward: Callable[[torch.nn.Module, Any], Tensor]


def main(case: Case, description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--keys", type=positive, default=10_000_000, help="in all tables")
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(1)
    rows = max(arguments.keys // case.tables, 1)
    peer, zipf, runs = case.make_peer(rows), Zipf(rows), []
    peer.weights.uniform_(-0.05, 0.05)
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        peer.reset()
        dram = 3 * peer.weights.nbytes + (256 << 20)  # It is touched only as it fills.
        with embtier.open(None, dram=dram, threads=threads) as store:
            match = Match(case, peer, store, zipf)
            for shape in case.shapes:
                runs.append({"threads": threads} | match.run(shape, arguments.rounds))
                print(describe(case, runs[-1]), file=sys.stderr if arguments.json else sys.stdout)
            match.check_rows()
    ratio = min(run["ratio"] for run in runs)
    if arguments.json:
        result = {"name": case.name, "peer": case.peer_name, "ratio": ratio, "target": case.target}
        setup = {"keys": rows * case.tables, "dim": DIM, "torch": torch.__version__}
        print(json.dumps({"cases": [result | setup | {"runs": runs}]}))
    else:
        verdict = "met" if ratio >= case.target else "MISSED"
        print(f"{case.name}: {ratio:.2f}x {case.peer_name}; target {case.target:g}x, {verdict}")


class Match:
    """Loads the peer's weights into a store. From then on, both sides take the same steps."""

    def __init__(self, case: Case, peer: Peer, store: embtier.Store, zipf: Zipf) -> None:
        self.case, self.peer, self.zipf = case, peer, zipf
        self.tables = [store.create_table(f"t{i}", DIM, case.optimizer) for i in range(case.tables)]
        for table, weights in zip(self.tables, peer.weights, strict=True):
            for start in range(0, len(weights), LOAD_ROWS):
                rows = weights[start : start + LOAD_ROWS]
                table.upsert(keys_of(torch.arange(start, start + len(rows))), rows)
        self.sample = torch.cat([zipf.draw(4096), torch.randint(peer.weights.shape[1], (4096,))])
        self.first_rows = peer.weights[:, self.sample]
        self.layer = case.make_layer(self.tables)
        self.optimizer = embtier.torch.Optimizer(self.layer)

    def step(self, input: Any, gradient: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        output = self.case.forward(self.layer, input)
        output.backward(gradient)  # type: ignore[no-untyped-call]
        self.optimizer.step()
        return output

    def run(self, shape: Shape, rounds: int) -> dict[str, Any]:
        # Trying the peer's settings warms both sides up.
        trials = {name: self.round(shape, each)[1] for name, each in self.peer.settings().items()}
        best = min(trials, key=trials.__getitem__)
        times = [self.round(shape, self.peer.settings()[best]) for _ in range(rounds)]
        ids = self.case.tables * shape.bags * shape.length
        return {"bags": shape.bags, "bag_length": shape.length, "ids": ids} | summarize(times, best)

    def round(self, shape: Shape, peer_input: Callable[[Tensor], Any]) -> tuple[float, float]:
        """Give each side's seconds for a step, on fresh ids."""
        rows = self.zipf.draw(shape.steps, self.case.tables, shape.bags, shape.length)
        gradient = torch.randn(shape.bags, self.case.tables * DIM)
        ours, our_output = turn(
            self.step, [self.case.make_input(keys_of(r)) for r in rows], gradient
        )
        theirs, their_output = turn(self.peer.step, [peer_input(r) for r in rows], gradient)
        check("outputs", our_output.detach(), their_output.detach(), TOLERANCE * shape.length)
        return ours, theirs

    def check_rows(self) -> None:
        keys = keys_of(self.sample)
        ours = torch.stack([torch.from_numpy(table.lookup(keys)) for table in self.tables])
        check_trained(ours, self.peer.weights[:, self.sample], self.first_rows)


def describe(case: Case, run: dict[str, Any]) -> str:
    return (
        f"{run['threads']} thread(s), {case.tables} x {run['bags']} bags of {run['bag_length']}: "
        f"embtier {run['embtier_ms']:.2f} ms, peer {run['peer_ms']:.2f} ms "
        f"({run['peer_setting']}), {run['ratio']:.2f}x"
    )
