import pytest

from tests.simulator.stock import Pair, on


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
    made = []
    yield lambda **options: made.append(Pair(**options)) or made[-1]
    for abort in [on(rank, each.ranks[rank].abort) for each in made for rank in (0, 1)]:
        abort.result()
