"""The pages of the manual that need PyTorch."""

from unittest import mock

import manual
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks


def run_python(rank, size, page):
    with mock.patch.object(dist, "init_process_group"):  # on_ranks has made the group.
        manual.run(page, ["python"])


@pytest.mark.parametrize("page", manual.pages_for("torch"))
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if any("init_process_group" in block.text for block in manual.examples(page)):
        on_ranks(2, tmp_path, run_python, page)
        manual.run(page, ["c", "sh", "console"])
    else:
        manual.run(page)


def test_a_second_run_of_the_readmes_example_learns_nothing_from_the_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (block,) = [each for each in manual.examples("README.md") if "import torch" in each.text]
    losses = []
    for _ in range(2):
        torch.manual_seed(1)
        exec(block.compiled(), variables := {})
        losses.append(variables["loss"].item())
    assert losses[0] == losses[1]
