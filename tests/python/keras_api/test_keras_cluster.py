"""ParameterServerStrategy on remote tables, in the processes that keras_cluster.py starts."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STEPS, IDS_IN_A_BATCH = 96, 64 * 26


def test_three_workers_train_on_two_servers_through_failures(data, tmp_path):
    library = tmp_path / "loopback.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, HERE / "loopback.c"], check=True)
    settings = {"LD_PRELOAD": str(library), "PYTHONPATH": os.pathsep.join(sys.path)}
    settings["GRPC_FAIL_FAST"] = "use_caller"  # TensorFlow's guide asks for this.
    command = [sys.executable, HERE / "keras_cluster.py", data.absolute() / "criteo_8k_train.tsv"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as job:
        try:
            report = json.loads(job.communicate(timeout=500)[0])
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)

    assert (report["steps"], report["surplus"]) == (STEPS, [0, 0])
    assert report["auc alone"] > 0.68
    assert report["auc"] == pytest.approx(report["auc alone"], abs=0.01)

    # TensorFlow runs the killed worker's step again, and that may have reached the servers.
    least, total = report["surplus after kill"]
    assert report["steps after kill"] - 2 * STEPS in (0, 1)
    assert least == 0 and total <= IDS_IN_A_BATCH

    port, message = report["lost server"]
    assert f"the server at 127.0.0.1:{port}" in message
    assert report["auc restored"] == report["auc"]
    assert (report["steps resumed"], report["surplus resumed"]) == (2 * STEPS, [0, 0])

    assert "embtier.connect" in report["local table"]
    assert "ClusterCoordinator.schedule" in report["fit"]
    assert "leave out gradient_accumulation_steps" in report["accumulation"]
