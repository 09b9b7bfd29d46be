"""The traces and tables that bench/plan_errors.py plans and runs."""

import collections
import itertools
import re
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

Tables = dict[str, dict[str, Any]]

NGRAM_TOKENS = 34_000_000
NGRAM_TABLES: Tables = {
    "1-grams": {"columns": [1], "dim": 128},
    "2-grams": {"columns": [2], "dim": 64, "dtype": "bfloat16"},
    "3-grams": {"columns": [3], "dim": 32, "dtype": "bfloat16"},
}
MOVIE_TABLES: Tables = {
    "user": {"dim": 32},
    "item": {"columns": ["item", "history"], "dim": 128, "optimizer": "rowwise_adagrad"},
}


def criteo(data: Path, path: Path) -> Tables:
    """Join the click logs. As in mixed-dimension models, the tables have dims of 8 to 128."""
    path.write_bytes(b"".join(each.read_bytes() for each in sorted(data.glob("criteo_8k_*.tsv"))))
    return {f"C{n}": {"columns": [14 + n], "dim": 8 << n % 5} for n in range(1, 27)}


def movies(data: Path, path: Path) -> Tables:
    """Write the ratings in order of time, each with a list of its user's last 20 movies."""
    lines = (data / "movietweetings_100k_ratings.dat").read_text().splitlines()
    seen: dict[str, list[str]] = collections.defaultdict(list)
    with path.open("w") as file:
        print("user,item,history", file=file)
        for user, item, *_ in sorted((line.split("::") for line in lines), key=lambda r: int(r[3])):
            print(user, item, "|".join(seen[user][-20:]), sep=",", file=file)
            seen[user].append(item)
    return MOVIE_TABLES


def ngrams(archive: Path, path: Path) -> Tables:
    """Write each token of an archive's C files and documents with its 2-gram and its 3-gram."""
    if path.exists():
        return NGRAM_TABLES
    numbers: dict[bytes, int] = collections.defaultdict(itertools.count().__next__)
    files, total = [], 0
    with tarfile.open(archive, "r|*") as members:
        for member in members:
            text = members.extractfile(member) if member.isfile() else None
            if text and member.name.endswith((".c", ".rst")) and total < NGRAM_TOKENS:
                words = re.findall(rb"[A-Za-z]+|[0-9]+|[^\sA-Za-z0-9]+", text.read())
                files.append(np.fromiter(map(numbers.__getitem__, words), np.uint64, len(words)))
                total += len(words)
            if total >= NGRAM_TOKENS:
                break
    # In their own order, neighbouring files would repeat each other, and flatter any cache.
    random = np.random.default_rng(0)
    tokens = np.concatenate([files[number] for number in random.permutation(len(files))])
    grams, hashes = np.empty((total, 3), np.uint32), np.zeros(total, np.uint64)
    for back, factor in enumerate(random.integers(1 << 63, size=3, dtype=np.uint64)):
        hashes += np.roll(tokens, back) * (factor | np.uint64(1))
        grams[:, back] = hashes >> np.uint64(32)
    np.save(path.with_suffix(".partial.npy"), grams)
    path.with_suffix(".partial.npy").rename(path)
    return NGRAM_TABLES
