import gc
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "serve"))  # For served.py.

# Not importorskip, which is an error in the conftest of a directory named on the command line.
collect_ignore_glob = [] if importlib.util.find_spec("tensorflow") else ["*.py"]

os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # The tensors are tiny.
if not collect_ignore_glob:
    gc.set_threshold(100_000)  # Importing and tracing make millions of objects.
    import tensorflow as tf

    # For MirroredStrategy. It must be set before any test module makes a tensor.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


@pytest.fixture(autouse=True, scope="session")
def _quick_collections():
    """Or each collection of garbage would walk all of TensorFlow."""
    gc.freeze()
    yield
    gc.freeze()  # pytest collects as it ends.


@pytest.fixture(scope="session")
def killed(tmp_path_factory):
    """The process of keras_resumable.py, and its directory."""
    directory = tmp_path_factory.mktemp("killed")
    script = (
        f"import os, runpy, sys; sys.path[:] = {sys.path}; import embtier; "
        f"os.chdir({str(directory)!r}); runpy.run_module('keras_resumable', run_name='__main__')"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        yield process, directory
        process.kill()


@pytest.fixture(autouse=True, scope="session")
def _early_start(request):
    """So that process imports TensorFlow while other tests run."""
    if any("killed" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("killed")


@pytest.fixture(autouse=True)
def _repeatable_keras():
    import keras

    keras.utils.set_random_seed(7)
    # Otherwise the MirroredStrategy of one test would take the next one's sums for its own.
    tf.distribute.MirroredStrategy._collective_key_base += 1000
