import warnings

import pytest

import nbdist
from tests.faults.conftest import options

# Ranks take disjoint halves of each batch, so that the mean over them is one process's gradient.
COMMON = """
import copy, os
from torch import nn

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(device)

data = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(1)).to(device)

def train(model, share=lambda batch: batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in data:
        optimizer.zero_grad()
        model(share(batch)).square().mean().backward()
        optimizer.step()
    return model

def mine(batch):
    return batch.chunk(world_size)[rank]

def assert_trained_as_alone(model):
    for got, expected in zip(model.parameters(), train(build()).parameters(), strict=True):
        whole = got.full_tensor() if hasattr(got, "full_tensor") else got
        torch.testing.assert_close(whole.to(device), expected)
"""


@pytest.fixture(autouse=True)
def no_false_alarm():
    """All this code is right, so a TrainingWarning fails its cell."""
    with warnings.catch_warnings(action="error", category=nbdist.TrainingWarning):
        yield


@pytest.fixture
def run(ranks, tmp_path, monkeypatch):
    """Runs a cell on ranks that have the helpers above, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(code, n=2, backend="native"):
        cluster = ranks(n, **options(backend, n))
        cluster.run(COMMON)
        cluster.run(code)
        return cluster

    return run
