"""The right code that `nbdist.check` is tried on gets no warning when it trains."""

import pytest

from tests.checking.catalogue import BUGS
from tests.checking.ordinary import CASES

pytestmark = pytest.mark.slow

TRAIN = """from tests.checking.catalogue import BUGS
from tests.checking.ordinary import CASES
given = {}
model = given["model"]
optimizer = given.get("optimizer") or torch.optim.SGD(model.parameters(), 0.01, foreach=False)
torch.manual_seed(rank)
for _ in range(10):
    given["step"](model, given["batch"])
    optimizer.step()
    optimizer.zero_grad()"""


@pytest.mark.parametrize("name", CASES)
def test_ordinary_code(warned, name):
    assert warned(TRAIN.format(f"CASES[{name!r}](device)")) == []


@pytest.mark.parametrize("name", sorted(BUGS, key=lambda name: BUGS[name].ranks))
def test_the_right_twins(warned, name):
    code = TRAIN.format(f"BUGS[{name!r}].build(False, torch.float32, device)")
    assert warned(code, BUGS[name].ranks) == []
