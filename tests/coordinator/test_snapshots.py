"""When snapshots are taken, and what a refusal does to the job."""

from itertools import pairwise

import pytest

from nbdist.protocol import checkpoints, requests
from tests.coordinator.fake_cluster import FakeCluster


def said(fake, request):
    return [message.text for message in fake.heard(request, requests.Message)]


def in_the_job(answer, steps=range(10**9)):
    return lambda rank, _: answer if rank.halted and rank.halted.steps in steps else None


def test_a_job_that_may_restart_is_kept_after_its_first_step_and_then_for_a_hundredth():
    fake = FakeCluster()
    request = fake.cell("a", "train train", restarts=1)
    fake.until(lambda: len(fake.saves) == 4, 60)
    assert fake.saves[0] == 1 and fake.cluster.checkpoints.last.names == ["weights"]
    # A snapshot takes at least three ticks here, and a step as long.
    assert all(100 <= later - earlier < 200 for earlier, later in pairwise(fake.saves[1:]))
    assert not said(fake, request)


def test_a_plan_sets_the_pace_and_needs_no_names():
    fake = FakeCluster()
    assert fake.finish(fake.submit("a", requests.TakeSnapshot(every=0.5))).error is None
    fake.cell("a", "train train", restarts=1)
    fake.until(lambda: len(fake.saves) == 4, 4)
    assert fake.saves[0] == 1


def test_a_job_that_is_slow_to_begin_is_waited_for_in_silence():
    fake = FakeCluster()
    request = fake.cell("a", "sleep sleep", restarts=1)
    fake.wait(15)
    fake.let_go(["sleep"])
    assert fake.finish(request).error is None and not said(fake, request)


@pytest.mark.parametrize("background", [False, True])
def test_a_refusal_of_the_first_snapshot_stops_the_job_there(background):
    fake = FakeCluster()
    fake.on_save = in_the_job(checkpoints.Refusal("`socket` cannot be kept."))
    error = fake.finish(fake.cell("a", "train train", restarts=1, background=background)).error
    assert error.kind == "BadOption" and "`socket` cannot be kept." in error.text
    assert [fake.process(rank).weights for rank in (0, 1)] == [1, 1]
    assert fake.finish(fake.cell("a", "barrier barrier")).error is None


@pytest.mark.parametrize(
    ("answer", "steps", "text"),
    [
        (checkpoints.Refusal("It is open."), range(2, 10**9), "was not taken. It is open."),
        (checkpoints.Saved(8, (), (), unresumable="It is open."), range(10**9), "could not go on"),
    ],
)
def test_other_trouble_is_said_once_and_the_job_goes_on(answer, steps, text):
    fake = FakeCluster()
    fake.on_save = in_the_job(answer, steps)
    request = fake.cell("a", "train train", restarts=1)
    fake.until(lambda: len(fake.saves) == 4, 60)
    assert [text in each for each in said(fake, request)] == [True]
    assert not fake.heard(request, requests.Done)


def test_a_snapshot_that_is_put_off_comes_at_the_next_step_but_not_for_ever():
    fake = FakeCluster()
    fake.on_save = in_the_job(checkpoints.Refusal("Not here.", later=True), range(4))
    request = fake.cell("a", "plod plod", restarts=1)
    fake.until(lambda: fake.cluster.checkpoints.last and fake.cluster.checkpoints.last.steps)
    assert fake.saves == [1, 2, 3, 4] and not said(fake, request)

    fake = FakeCluster()
    fake.on_save = in_the_job(checkpoints.Refusal("Not here.", later=True))
    assert "Not here." in fake.finish(fake.cell("a", "train train", restarts=1), 60).error.text


def running_with_snapshots():
    fake = FakeCluster()
    fake.finish(fake.submit("a", requests.TakeSnapshot(every=0.5)))
    request = fake.cell("a", "train train", restarts=1)
    fake.until(lambda: len(fake.saves) == 2 and fake.cluster.checkpoints.last.steps > 1)
    return fake, request, fake.cluster.checkpoints.last


def test_a_void_snapshot_never_counts_and_another_follows_at_once():
    fake, request, last = running_with_snapshots()
    fake.on_seal = lambda rank: checkpoints.Sealed(void=rank.order.rank == 1)
    fake.until(lambda: len(fake.saves) == 4)
    assert fake.cluster.checkpoints.last == last and fake.saves[3] - fake.saves[2] <= 3
    fake.on_seal = lambda rank: None
    fake.until(lambda: fake.cluster.checkpoints.last != last, 1)
    assert not said(fake, request)


def test_a_snapshot_that_a_death_overtakes_never_counts():
    fake, request, last = running_with_snapshots()
    fake.on_seal = lambda rank: fake.kill(rank.order.engine) if rank.order.rank else None
    fake.until(lambda: fake.restored)
    assert [*fake.restored.values()] == [{last.buffer.serial}]
    assert not any("was not taken" in each for each in said(fake, request))


@pytest.mark.parametrize("health", [checkpoints.Health(peak=1e6), checkpoints.Health(nans=1)])
def test_the_last_sound_snapshot_outlives_any_number_of_suspect_ones(health):
    fake, _, last = running_with_snapshots()
    state = fake.cluster.checkpoints
    fake.on_seal = lambda rank: checkpoints.Sealed(health)
    fake.until(lambda: len(fake.saves) == 8)
    assert state.last.suspect and state.kept[-1] == last and len(state.kept) <= 3
    fake.on_seal = lambda rank: None
    fake.until(lambda: last not in state.kept, 3)
