"""A run of pytest in which nothing passed fails."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("body", "status"), [("pass", 0), ("pytest.skip()", 5)])
def test_a_run_needs_one_test_that_passed(tmp_path, body, status):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "conftest.py").symlink_to(Path(__file__).with_name("conftest.py"))
    (tmp_path / "test_one.py").write_text(f"import pytest\ndef test_one(): {body}\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "pytest", tmp_path]
    assert subprocess.run(command, env=environment).returncode == status
