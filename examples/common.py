"""What the PyTorch examples share: file readers, the AUC, and a training loop for click logs."""

import argparse
import math
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice

import torch
from flags import parse_flags
from torch import Tensor, nn

import embtier

COUNTS, FIELDS = 13, 26  # Criteo's integer and id columns.


class BadInput(SystemExit):
    """Ends an example with its message, and no traceback."""


def _records(path: str, separator: str, width: int, form: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the location ("path:line") and the values of each line that is not blank."""
    is_empty = True
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                values = [value.strip(' "\n') for value in line.split(separator)]
                if not any(values):
                    continue
                if len(values) != width:
                    found = f"{len(values)} values: {line[:60]!r}"
                    raise BadInput(f"{path}:{number}: expected {form}, but found {found}")
                is_empty = False
                yield f"{path}:{number}", values
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise BadInput(f"{path}: this is not UTF-8 text; unpack or convert it first") from None
    if is_empty:
        raise BadInput(f"{path}: the file is empty")


def _integer(place: str, name: str, text: str, low: int = -(2**63), high: int = 2**63 - 1) -> int:
    try:
        value = int(text.removesuffix(".0"))  # pandas writes "3.0" in a column with missing values.
    except ValueError:
        raise BadInput(f"{place}: {name} is {text!r}, but must be an integer") from None
    if not low <= value <= high:
        raise BadInput(f"{place}: {name} is {value}, but must be from {low} to {high}")
    return value


def read_criteo(path: str, batch_size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Stream batches of (labels, the logs of 13 counts, 26 keys).

    A key is the hash of a column's number and its value, so all columns can share a table. An empty
    value has a key too, since a missing value is also a signal.
    """
    form = "40 columns split by tabs (a label, 13 integers, 26 ids)"
    records = _records(path, "\t", 1 + COUNTS + FIELDS, form)
    while batch := list(islice(records, batch_size)):
        labels, counts, texts = [], [], []
        for place, (label, *values) in batch:
            labels.append(float(_integer(place, "the label", label, 0, 1)))
            for column, value in enumerate(values[:COUNTS], 2):
                counts.append(math.log1p(max(_integer(place, f"column {column}", value or "0"), 0)))
            texts += [f"{field}:{value}" for field, value in enumerate(values[COUNTS:])]
        keys = torch.from_numpy(embtier.hash_strings(texts))
        yield torch.tensor(labels), torch.tensor(counts).view(-1, COUNTS), keys.view(-1, FIELDS)


def read_ratings(path: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return (users, movies, labels), oldest first. A label is 1 for a rating of 8 or more."""
    rows = [
        (
            _integer(place, "the user", user),
            _integer(place, "the movie", movie),
            _integer(place, "the rating", rating, 0, 10),
            _integer(place, "the time", time),
        )
        for place, (user, movie, rating, time) in _records(
            path, "::", 4, "user::movie::rating::time"
        )
    ]
    users, movies, ratings, _ = torch.tensor(sorted(rows, key=lambda row: row[3])).unbind(1)
    return users, movies, (ratings >= 8).float()


def auc(labels: Tensor, scores: Tensor) -> float:
    """Return the chance that a positive outscores a negative, with a tie counting half.

    The result is NaN if either class is empty.
    """
    negatives, positives = scores[labels == 0].sort().values, scores[labels == 1]
    below = torch.searchsorted(negatives, positives)
    not_above = torch.searchsorted(negatives, positives, right=True)
    return float((below + not_above).double().mean() / (2 * len(negatives)))


def train_click_model(
    description: str,
    build_model: Callable[[embtier.Store], nn.Module],
    max_norm: float | None = None,
) -> None:
    """Make one pass over the file that the command line names, and print the AUC.

    The model's forward takes (counts, keys). Its inputs_by_layer(keys) returns the input that each
    embedding layer will get, so that the next batch's rows can be prefetched.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file", help="lines of a label, 13 integers and 26 ids, split by tabs")
    parser.add_argument("--dram", type=embtier.parse_size, default="64MiB", help="for cached rows")
    parser.add_argument("--export", metavar="DIR", help="write the trained model as a bundle")
    arguments = parse_flags(parser)

    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as path, embtier.open(path, dram=arguments.dram) as store:
        model = build_model(store)
        dense = torch.optim.Adam(model.parameters(), lr=0.003)
        sparse = embtier.torch.Optimizer(model)
        batches = embtier.torch.Prefetcher(
            read_criteo(arguments.file, batch_size=64),
            lambda batch: model.inputs_by_layer(batch[2]),
        )
        seen, scores = [], []
        for labels, counts, keys in batches:
            logits = model(counts, keys)
            model.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            if max_norm is not None:  # The tables' gradients count in the norm too.
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            dense.step()
            sparse.step()
            seen.append(labels)
            scores.append(logits.detach())
        labels, rows = torch.cat(seen), store.stats()["rows"]
        print(f"{len(labels)} examples, {rows} rows, AUC {auc(labels, torch.cat(scores)):.4f}")
        if arguments.export:
            embtier.torch.export(model, (counts, keys), arguments.export)
