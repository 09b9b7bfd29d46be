"""The sequences of ids that hit rates and page locality are measured on."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
FILES = ("criteo_8k_train.tsv", "movietweetings_100k_ratings.dat", "cloudPhysicsIO.txt")


def real_traces(data: Path) -> dict[str, Ids]:
    clicks, movies, blocks = (data / name for name in FILES)
    lines = clicks.read_text().splitlines()
    fields = (pair for line in lines for pair in enumerate(line.split("\t")[14:]))
    lines = movies.read_text().splitlines()
    ratings = np.array([line.split("::") for line in lines], dtype=np.int64)
    by_time = ratings[np.argsort(ratings[:, 3], kind="stable")]
    return {
        "Criteo": np.array([column << 32 | int(id, 16) for column, id in fields if id]),
        "MovieTweetings": (by_time[:, :2] + [0, 1 << 32]).ravel(),
        "CloudPhysics": np.loadtxt(blocks, dtype=np.int64),
    }


def zipf_ids(exponent: float, keys: int, count: int, seed: int = 1) -> Ids:
    """An id is its rank, from 0."""
    odds = np.arange(1.0, keys + 1) ** -exponent
    return np.random.default_rng(seed).choice(keys, count, p=odds / odds.sum())
