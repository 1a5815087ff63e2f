"""The two stages of an abort on GPUs, against a clock of the test's."""

from types import SimpleNamespace

import pytest

from nbdist.coordinator.cluster.aborts import AbortRounds
from nbdist.protocol.control import Abort, Frozen, Release


@pytest.fixture
def scene():
    scene = SimpleNamespace(now=0.0, told=[])
    scene.ranks = [
        SimpleNamespace(rank=n, engine=str(n), connected=True, exit=None, busy=True, heard_at=0.0)
        for n in range(3)
    ]
    scene.rounds = AbortRounds(scene.told.append, lambda: scene.now)
    return scene


def releases_at(scene, now):
    scene.now = now
    scene.rounds.attend(scene.ranks, 2)
    return [each for each in scene.told if isinstance(each, Release)]


def answer(scene, ranks, order, groups=("0",), stuck=False):
    return [scene.rounds.hear(str(rank), Frozen(order, groups, stuck)) for rank in ranks]


def test_nobody_is_released_until_all_have_answered_the_newest_order(scene):
    scene.rounds.begin(Abort(1, ["0"]))
    assert answer(scene, [0], scene.told[0], ["0", "5"]) == [{"5"}]
    scene.rounds.begin(Abort(1, ["5"]))
    answer(scene, [1, 2], scene.told[0])
    answer(scene, [0, 1], scene.told[1], ["5"])
    assert releases_at(scene, 1) == []
    answer(scene, [2], scene.told[1], ["5"])
    assert releases_at(scene, 1) == [Release(2, [])]


def test_a_rank_that_still_reports_is_waited_for_and_a_dead_one_is_not(scene):
    scene.rounds.begin(Abort(1, ["0"]))
    answer(scene, [0, 1], scene.told[0])
    scene.ranks[2].heard_at = 99
    assert releases_at(scene, 100) == []
    scene.ranks[2].exit = "dead"
    assert releases_at(scene, 100) == [Release(1, [])]


@pytest.mark.parametrize(
    ("after_death", "stuck", "seconds", "exposed"),
    [(False, False, 2, []), (True, False, 60, [2]), (False, True, 60, [2])],
)
def test_a_silent_rank_gets_longer_if_its_weights_are_at_stake(
    scene, after_death, stuck, seconds, exposed
):
    scene.rounds.begin(Abort(1, ["0"], after_death=after_death))
    answer(scene, [0, 1], scene.told[0], stuck=stuck)
    assert releases_at(scene, seconds - 0.1) == []
    assert releases_at(scene, seconds + 0.1) == [Release(1, exposed)]
