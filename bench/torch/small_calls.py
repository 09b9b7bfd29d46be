"""small-calls: lookups of a few ids in DRAM, against torch.nn's layers and against np.memmap."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from workload import DIM, Zipf, keys_of, on_huge_pages

import embtier
import embtier.torch

sys.path.append(str(Path(__file__).resolve().parents[1]))
from turns import TOLERANCE, Step, check, keep_freed_memory, positive, summarize, turn

LAYERS, LOAD_ROWS = 26, 1 << 16
# A turn has this many calls, unless that would be more than this many ids.
TURN_CALLS, TURN_IDS = 5000, 300_000

# A step, and the function that makes its input from a call's ids.
Side = tuple[Step, Callable[[Tensor], Any]]


@dataclass(frozen=True)
class Case:
    name: str
    peer_name: str
    shape: tuple[int, ...]  # Of one call's ids.
    ours: Side
    settings: dict[str, Side]  # The peer's. The fastest is used.
    records: bool = False  # Whether autograd records the calls, as in training.


def table_of(store: embtier.Store, name: str, weights: Tensor) -> embtier.Table:
    table = store.create_table(name, DIM)
    for start in range(0, len(weights), LOAD_ROWS):
        rows = weights[start : start + LOAD_ROWS]
        table.upsert(keys_of(torch.arange(start, start + len(rows))), rows)
    return table


def either_width(step: Step, make_input: Callable[[Tensor], Any]) -> dict[str, Side]:
    return {"int64": (step, make_input), "int32": (step, lambda ids: make_input(ids.int()))}


def jagged(ids: Tensor) -> tuple[Tensor, Tensor]:
    return ids.reshape(-1), torch.arange(0, ids.numel(), ids.shape[-1], dtype=ids.dtype)


def bag_case(name: str, shape: tuple[int, ...], tables: list[embtier.Table], weights: Any) -> Case:
    """Each table has a layer of its own, and the first axis of the ids has a part for each."""

    def step_of(layers: list[Any]) -> Step:
        return lambda inputs, _: [f(*input) for f, input in zip(layers, inputs, strict=True)]

    def make_input(ids: Tensor) -> Any:
        return [jagged(part) for part in ids]

    ours = step_of([embtier.torch.EmbeddingBag(table, "sum") for table in tables])
    stock = partial(nn.EmbeddingBag.from_pretrained, freeze=False, mode="sum", sparse=True)
    theirs = step_of([stock(each) for each in weights])
    return Case(
        name, "nn.EmbeddingBag", shape, (ours, make_input), either_width(theirs, make_input)
    )


def one_table_cases(store: embtier.Store, weights: Tensor, mapped: Any) -> Iterator[Case]:
    table = table_of(store, "one", weights)
    layer, stock = embtier.torch.Embedding(table), nn.Embedding.from_pretrained(weights)
    for count in 1, 256:
        ours = lambda ids, _: layer(ids), Tensor.clone
        settings = either_width(lambda ids, _: stock(ids), Tensor.clone)
        yield Case("Embedding", "nn.Embedding", (count,), ours, settings)
    yield bag_case("EmbeddingBag", (1, 256, 20), [table], [weights])

    plain = np.asarray(mapped)  # The same pages, without the Python code of the subclass.
    for count in 1, 16:
        ours = lambda ids, _: table.lookup(ids), Tensor.numpy
        indexed = {"memmap[ids]": (lambda ids, _: mapped[ids], Tensor.numpy)}
        yield Case("Table.lookup", "np.memmap", (count,), ours, indexed)
        viewed = {
            "array[ids]": (lambda ids, _: plain[ids], Tensor.numpy),
            "array.take(ids, 0)": (lambda ids, _: plain.take(ids, 0), Tensor.numpy),
        }
        yield Case("Table.lookup", "np.asarray(memmap)", (count,), ours, viewed)


def many_table_cases(store: embtier.Store, weights: Tensor) -> Iterator[Case]:
    parts = weights[: len(weights) // LAYERS * LAYERS].view(LAYERS, -1, DIM)
    tables = [table_of(store, f"t{i}", part) for i, part in enumerate(parts)]
    for length in 1, 5:
        case = bag_case(f"{LAYERS} × EmbeddingBag", (LAYERS, 256, length), tables, parts)
        yield case
        yield replace(case, name=f"{case.name}, with autograd", records=True)


def measure(case: Case, zipf: Zipf, rounds: int, calls: int) -> dict[str, Any]:
    calls = max(min(calls, TURN_IDS // int(np.prod(case.shape))), 1)

    def one_round(peer: Side) -> tuple[float, float]:
        rows = zipf.draw(calls, *case.shape)
        with torch.set_grad_enabled(case.records):
            ours, our_output = turn(case.ours[0], list(map(case.ours[1], keys_of(rows))), None)
            theirs, their_output = turn(peer[0], list(map(peer[1], rows)), None)
        check("outputs", our_output, their_output, TOLERANCE)
        return ours, theirs

    # Trying the peer's settings warms both sides up.
    trials = {name: min(one_round(s)[1] for _ in range(2)) for name, s in case.settings.items()}
    best = min(trials, key=trials.__getitem__)
    return summarize([one_round(case.settings[best]) for _ in range(rounds)], best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=positive, default=10_000_000, help="in all tables")
    parser.add_argument("--threads", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--calls", type=positive, default=TURN_CALLS, help="the most in a turn")
    parser.add_argument("--dir", default=".", help="for the file that is mapped")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    if arguments.keys < LAYERS:
        parser.error(f"--keys is {arguments.keys}, but each of {LAYERS} tables needs a key")
    keep_freed_memory()
    torch.manual_seed(1)
    weights = on_huge_pages(arguments.keys, DIM).uniform_(-0.05, 0.05)
    results: dict[object, dict[str, Any]] = {}

    def run(threads: int, zipf: Zipf, cases_of: Callable[..., Iterator[Case]], *more: Any) -> None:
        torch.set_num_threads(threads)
        dram = 2 * weights.nbytes + (256 << 20)  # It is touched only as it fills.
        with embtier.open(None, dram=dram, threads=threads) as store, torch.no_grad():
            for case in cases_of(store, weights, *more):
                new = {"threads": threads} | measure(case, zipf, arguments.rounds, arguments.calls)
                shape = case.shape[-2:]
                facts = {"name": case.name, "peer": case.peer_name, "shape": shape, "runs": []}
                result = results.setdefault((case.name, case.peer_name, shape), facts)
                result["runs"].append(new)
                result["ratio"] = min(each["ratio"] for each in result["runs"])
                print(describe(result, new), file=sys.stderr if arguments.json else sys.stdout)

    whole, part = Zipf(arguments.keys), Zipf(arguments.keys // LAYERS)
    with tempfile.TemporaryFile(dir=arguments.dir) as file:
        weights.numpy().tofile(file)
        mapped = np.memmap(file, np.float32, "r", shape=tuple(weights.shape))
        mapped[:, 0].sum()  # This maps every page, so that no turn pays for a fault.
        for threads in arguments.threads:
            run(threads, whole, one_table_cases, mapped)
            run(threads, part, many_table_cases)
    if arguments.json:
        setup = {"keys": arguments.keys, "dim": DIM, "torch": torch.__version__}
        print(json.dumps(setup | {"cases": list(results.values())}))


def describe(case: dict[str, Any], run: dict[str, Any]) -> str:
    return (
        f"{run['threads']} thread(s), {case['name']}, {' x '.join(map(str, case['shape']))} ids: "
        f"embtier {1000 * run['embtier_ms']:.2f} us, {case['peer']} {1000 * run['peer_ms']:.2f} us "
        f"({run['peer_setting']}), {run['ratio']:.2f}x"
    )


if __name__ == "__main__":
    main()
