import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import embtier

# A run in the background inherits it ignored, and so would its programs.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The embtier program gets pyarrow from the tests' environment, which need not be on the PATH.
os.environ["EMBTIER_PYTHON"] = sys.executable


def pytest_sessionfinish(session, exitstatus):
    """pytest itself reports success when every test was skipped."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    only_looks = session.config.option.collectonly or session.config.option.setuponly
    if exitstatus == pytest.ExitCode.OK and not only_looks and not reporter.stats.get("passed"):
        reporter.write_line("\nNo test passed, so this run shows nothing.", red=True)
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED


@pytest.fixture
def store(tmp_path):
    """On disk, with the smallest cache, so that rows spill."""
    store = embtier.open(tmp_path / "store", dram="1MiB")
    yield store
    store.abandon()


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data():
    if not os.environ.get("EMBTIER_DATA"):
        pytest.skip("EMBTIER_DATA is not set")
    return Path(os.environ["EMBTIER_DATA"])


@pytest.fixture
def run_script(tmp_path):
    """Runs Python in a process of its own, in tmp_path. It must exit with that status."""

    def run(script, status=0):
        environment = os.environ | {"PYTHONPATH": str(Path(embtier.__file__).parents[1])}
        if "EMBTIER_BUILD" in environment:
            environment["EMBTIER_BUILD"] = os.path.abspath(environment["EMBTIER_BUILD"])
        command = [sys.executable, "-c", "import numpy as np, embtier\n" + textwrap.dedent(script)]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=100
        )
        assert result.returncode == status, result.stderr
        return result

    return run
