import pytest
import torch


@pytest.fixture(autouse=True)
def _repeatable_torch():
    torch.set_num_threads(1)  # The tensors are tiny.
    torch.manual_seed(7)
