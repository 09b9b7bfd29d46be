"""Keras layers whose weights live in embtier tables.

    layer = embtier.keras.Embedding(table)   # in place of keras.layers.Embedding
    model.compile(...); model.fit(...)       # trains the table too

docs/keras.md is the manual.
"""

import keras

if keras.__version__.startswith("2.") or keras.backend.backend() != "tensorflow":
    raise ImportError(
        "embtier.keras needs Keras 3 on TensorFlow 2.16 or later, but this is Keras "
        f"{keras.__version__} on {keras.backend.backend()}; upgrade, or set "
        "KERAS_BACKEND=tensorflow"
    )

from ._config import load_model
from ._convert import convert
from ._layers import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag", "convert", "load_model"]
