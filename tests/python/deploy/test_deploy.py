"""The exported examples give the trainer's predictions where they would be deployed.

"make deploy-check" makes the environments. The one that serves has embtier's wheel, and no PyTorch.
"""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import embtier

VENV, DATA = os.environ["EMBTIER_VENV"], os.environ["EMBTIER_DATA"]
SERVING, KERAS = Path(f"{VENV}-triton"), Path(f"{VENV}-keras")
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module", params=["dlrm", "keras_deepfm"])
def trained(request, tmp_path_factory):
    assert DATA, "set EMBTIER_DATA to the folder that has the Criteo sample"
    folder = tmp_path_factory.mktemp(request.param)
    python = Path(VENV if request.param == "dlrm" else KERAS, "bin/python")
    script = Path(__file__).with_name("train.py")
    subprocess.run([python, script, request.param, DATA, folder], check=True)
    assert np.load(folder / "outputs.npy").std() > 0.01
    return folder


def run_isolated(venv, folder, script):
    """Run a script that sees only its environment's packages, and check its `outputs`."""
    script = f"""
import importlib.util, sys, numpy as np
inputs = dict(np.load("inputs.npz"))
{script}
np.save("got.npy", outputs)
"""
    subprocess.run([venv / "bin/python", "-I", "-c", script], cwd=folder, env={}, check=True)
    assert_predictions(np.load(folder / "got.npy"), np.load(folder / "outputs.npy"))


def assert_predictions(got, wanted):
    print(f"{len(wanted)} predictions differ by at most {np.abs(got - wanted).max():.1e}")
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5)


def test_a_bundle_runs_without_pytorch(trained):
    script = """
import embtier
assert not importlib.util.find_spec("torch")
bundle = embtier.load_bundle("bundle", dram="1GiB")
assert ("tensorflow" in sys.modules) != ("onnxruntime" in sys.modules)
parts = slice(0, 1), slice(1, None)
outputs = np.concatenate([bundle(*(each[part] for each in inputs.values())) for part in parts])
"""
    run_isolated(SERVING, trained, script)


@pytest.mark.parametrize("trained", ["keras_deepfm"], indirect=True)
def test_the_saved_model_runs_in_a_tensorflow_without_embtier(trained):
    """It does what a client of TensorFlow Serving does, with dicts in place of embtier serve."""
    with embtier.open(trained / "bundle/model/1/store", readonly=True) as store:
        ids = np.unique(np.load(trained / "inputs.npz")["ids"])
        np.savez(trained / "rows.npz", ids=ids, **{name: store[name].lookup(ids) for name in store})
    script = """
import json, tensorflow as tf
assert not importlib.util.find_spec("embtier")
model, rows = tf.saved_model.load("bundle/model/1"), dict(np.load("rows.npz"))
(stage,) = json.load(open("bundle/model/1/bundle.json"))["stages"]
feeds = {name: tf.constant(each) for name, each in inputs.items()}
ids = model.signatures[stage["graph"]](**feeds)
for lookup in stage["lookups"]:
    places = np.searchsorted(rows["ids"], ids[lookup["ids"]].numpy().astype(str))
    feeds[lookup["rows"]] = tf.constant(rows[lookup["table"]][places])
outputs = model.signatures["serving_default"](**feeds)["output"].numpy()
"""
    run_isolated(KERAS, trained, script)


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """The folder of a Triton server, with the stub that runs this version of Python."""
    (packaged,) = SERVING.glob("lib/python*/site-packages/pytriton/tritonserver")
    version = packaged.parents[2].name.removeprefix("python")
    stubs = packaged / "python_backend_stubs" / version
    shutil.copytree(stubs, packaged / "backends/python", dirs_exist_ok=True)
    return packaged


@contextmanager
def serving(triton, repository):
    """Start Triton on loopback, and yield a function that returns the model's output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        triton / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={triton / 'backends'}",
        *("--http-address=127.0.0.1", f"--http-port={port}"),
        *("--allow-grpc=false", "--allow-metrics=false"),
    ]
    ask = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
    libraries = subprocess.check_output([SERVING / "bin/python", "-c", ask], text=True).strip()
    environment = {"PATH": f"{SERVING}/bin:/usr/bin:/bin", "LD_LIBRARY_PATH": libraries}
    url = f"http://127.0.0.1:{port}/v2/models/model"

    def infer(inputs):
        kinds = {"f": "FP32", "i": "INT64", "U": "BYTES"}
        tensors = [
            dict(name=name, shape=a.shape, datatype=kinds[a.dtype.kind], data=a.ravel().tolist())
            for name, a in inputs.items()
        ]
        with OPENER.open(f"{url}/infer", json.dumps({"inputs": tensors}).encode(), 100) as reply:
            (output,) = json.load(reply)["outputs"]
        return np.reshape(output["data"], output["shape"])

    with subprocess.Popen(command, env=environment) as server:
        try:
            while True:
                assert server.poll() is None, "Triton ended"
                try:
                    OPENER.open(f"{url}/ready", timeout=100).close()
                    break
                except OSError:
                    time.sleep(0.2)
            yield infer
        finally:
            server.terminate()


def test_triton_serves_a_bundle_and_follows_its_store(trained, triton, tmp_path):
    inputs, wanted = dict(np.load(trained / "inputs.npz")), np.load(trained / "outputs.npy")
    bundle = shutil.copytree(trained / "bundle", tmp_path / "bundle")
    config = bundle / "model/config.pbtxt"
    config.write_text(config.read_text().replace('"false"', '"true"'))
    with serving(triton, bundle) as infer, embtier.open(bundle / "model/1/store") as store:
        assert_predictions(infer(inputs), wanted)
        with pytest.raises(urllib.error.HTTPError):
            infer(inputs | {"counts": inputs["counts"][:2]})
        assert_predictions(infer({name: each[:1] for name, each in inputs.items()}), wanted[:1])
        with embtier.open(tmp_path / "build") as build:
            for name, table in store.tables.items():
                keys, rows = table.export()
                build.create_table(name, source=table).upsert(keys, -rows)
        store.publish(tmp_path / "build")
        assert np.abs(infer(inputs) - wanted).max() > 0.01
        store.rollback()
        assert_predictions(infer(inputs), wanted)
