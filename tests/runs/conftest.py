import pytest

from tests.long_runs.conftest import options, start, two  # noqa: F401
from tests.runs.model import CLOCK, Model


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("nbdist.rank.metrics.time", CLOCK)


@pytest.fixture(params=[1, -1], ids=["rank 0 first", "rank 0 last"])
def model(request, clock):
    return Model(order=request.param)
