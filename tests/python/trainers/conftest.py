"""The tests under other projects' trainers. They share the helpers of the PyTorch tests."""

import os
import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[1] / "torch_api"))
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def _repeatable_in_a_new_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)  # The tensors are tiny.
    torch.manual_seed(7)
