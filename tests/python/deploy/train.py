"""Runs an example with --export, and saves the trainer's predictions for the held-out clicks.

Usage: train.py EXAMPLE DATA FOLDER
"""

import importlib
import sys
from pathlib import Path

import numpy as np

import embtier

name, data, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
sys.path.insert(0, str(Path(__file__).parents[3] / "examples"))
example, held_out = importlib.import_module(name), str(data / "criteo_8k_test.tsv")
framework = embtier.keras if name.startswith("keras") else embtier.torch
export = framework.export


def predict_and_export(model, *arguments):
    if name.startswith("keras"):
        (counts, ids), _ = next(iter(example.read_criteo(held_out, 10_000)))
        inputs = {"counts": counts.numpy(), "ids": ids.numpy().astype(str)}
        outputs = model((counts, ids)).numpy()
    else:
        _, counts, keys = next(importlib.import_module("common").read_criteo(held_out, 10_000))
        inputs = {"counts": counts.numpy(), "keys": keys.numpy()}
        outputs = model(counts, keys).detach().numpy()
    np.savez(folder / "inputs.npz", **inputs)
    np.save(folder / "outputs.npy", outputs)
    export(model, *arguments)


framework.export = predict_and_export
sys.argv[1:] = str(data / "criteo_8k_train.tsv"), "--export", str(folder / "bundle")
example.main()
