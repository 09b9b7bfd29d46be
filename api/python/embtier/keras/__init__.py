"""Keras layers whose weights live in embtier tables.

    layer = embtier.keras.Embedding(table)   # in place of keras.layers.Embedding
    model.compile(...); model.fit(...)       # trains the table too

docs/guide/keras.md is the manual.
"""

import keras

# Older releases would train wrongly. Keras 3.3, for example, casts some ids to floats, and its
# gradient accumulation has different results.
if (
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 8)
    or keras.backend.backend() != "tensorflow"
):
    raise ImportError(
        "embtier.keras needs Keras 3.8 or later, on TensorFlow 2.16 or later, but this is Keras "
        f"{keras.__version__} on {keras.backend.backend()}; run pip install -U keras, or set "
        "KERAS_BACKEND=tensorflow"
    )

from .._versions import prune_versions, saved_versions
from ._convert import convert
from ._export import export
from ._layers import Embedding, EmbeddingBag
from ._saving import load_model

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "convert",
    "export",
    "load_model",
    "prune_versions",
    "saved_versions",
]
