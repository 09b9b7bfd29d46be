import gc
import importlib.util
import os

import pytest

# Not importorskip, which is an error in the conftest of a directory named on the command line.
collect_ignore_glob = [] if importlib.util.find_spec("tensorflow") else ["*.py"]


os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # The tensors are tiny.


@pytest.fixture(autouse=True, scope="session")
def _quick_collections():
    """Tracing and saving collect garbage often, and would walk all of TensorFlow each time."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _repeatable_keras():
    import keras

    keras.utils.set_random_seed(7)
