"""What is saved before a cluster ends, and when it does not end."""

import signal

import pytest

from nbdist.coordinator import events
from nbdist.coordinator.cluster.phases import DeploymentPhase
from nbdist.protocol import checkpoints, control, requests
from tests.coordinator.fake_cluster import FakeCluster

SPARE = "/results/run"


def training(code="train train", folder=None, background=True, **cluster):
    fake = FakeCluster(**cluster)
    if folder is not None:
        fake.finish(fake.submit("a", requests.TakeSnapshot(["weights"], 1000, folder)))
    fake.job = fake.cell("a", code, background=background)
    fake.until(lambda: fake.process(0).weights >= 3)
    return fake


def trained(**settings):
    fake = training(**settings)
    fake.finish(fake.send("a", requests.Wait(cancels=True)))
    return fake


def weights_in(fake, folder):
    return fake.memory[0, fake.folders[folder].serial][1]


@pytest.mark.parametrize("background", [False, True])
def test_a_stop_writes_the_very_step_at_which_it_ends_the_job(background):
    fake = training(folder="/run", background=background)
    rank = fake.process(0)
    assert fake.finish(fake.submit("a", requests.LastSnapshot())).error is None
    fake.until(lambda: fake.exited)
    assert weights_in(fake, "/run") == rank.weights and fake.cluster.checkpoints.written.record.cell


def test_a_stop_that_cannot_write_leaves_the_job_running():
    fake = training(folder="/run")
    fake.full.add("/run")
    assert "No space left" in fake.finish(fake.submit("a", requests.LastSnapshot())).error.text
    steps = fake.process(0).weights
    fake.until(lambda: fake.process(0).weights > steps + 3)
    assert "since the snapshot in /run" in fake.machine.status().unwritten


def test_a_stop_does_not_wait_for_a_frozen_rank():
    fake = trained(folder="/run")
    fake.processes.pop(fake.cluster.ranks[1].engine)
    error = fake.finish(fake.submit("a", requests.LastSnapshot()), seconds=12).error
    assert "rank 1 does not answer" in error.text and not fake.exited


@pytest.mark.parametrize("full", [False, True])
def test_a_restart_writes_first_or_says_that_it_could_not(full):
    fake = trained(folder="/run")
    fake.full, weights = {"/run"} if full else set(), fake.process(0).weights
    request = fake.submit("a", requests.Restart(fake.options, requests.Environment()))
    assert fake.finish(request).error is None
    told = fake.heard(request, requests.Message)[-1].text
    assert ("could not write what they have trained" if full else "Wrote the latest") in told
    assert fake.memory[0, fake.cluster.checkpoints.last.buffer.serial][1] == weights


@pytest.mark.parametrize(
    ("folder", "full", "where"), [(None, 0, SPARE), ("/run", 0, "/run"), ("/run", 1, SPARE)]
)
def test_an_idle_timeout_writes_the_result_and_says_where(folder, full, where):
    fake = trained(folder=folder, idle_timeout=5)
    fake.full, weights = {folder} if full else set(), fake.process(0).weights
    fake.leave("a")
    fake.until(lambda: fake.exited, 8)
    (result,) = fake.results
    assert weights_in(fake, where) == weights
    assert (result.folder, result.expires) == (where, where == SPARE)


@pytest.mark.parametrize("obstacle", ["disk", "bound", "refusal"])
def test_an_idle_timeout_spares_what_it_cannot_write_and_tries_again(obstacle):
    fake = trained(idle_timeout=5)
    fake.full = {SPARE} if obstacle == "disk" else set()
    fake.spare_folder = OSError("No space") if obstacle == "bound" else SPARE
    fake.on_save = lambda *_: obstacle == "refusal" and checkpoints.Refusal("No space.")
    fake.leave("a")
    fake.wait(20)
    assert not fake.exited and "No space" in fake.machine.status().reprieve
    fake.full, fake.spare_folder, fake.on_save = set(), SPARE, lambda *_: None
    fake.until(lambda: fake.exited, 8)
    assert fake.results[0].folder == SPARE


@pytest.mark.parametrize(
    ("named", "restarts", "kept"), [(True, 0, 1), (False, 1, 1), (False, 0, 0)]
)
def test_a_signal_takes_a_last_snapshot_at_a_safe_point(named, restarts, kept):
    fake = FakeCluster(named=named)
    fake.cell("a", "train train", restarts=restarts)
    fake.until(lambda: fake.process(0).weights >= 5)
    fake.terminate()
    fake.until(lambda: fake.exited, 2 if kept else 0.1)
    assert [result.resumable for result in fake.results] == [True] * kept
    assert not kept or weights_in(fake, SPARE) >= 5


def test_with_no_safe_point_the_last_snapshot_is_written_within_the_grace():
    fake = FakeCluster()
    fake.cell("a", "train train", restarts=1)
    fake.until(lambda: fake.process(0).weights >= 5)
    for rank in (0, 1):
        fake.process(rank).doing = "stall"
    fake.terminate()
    fake.until(lambda: fake.exited, control.GRACE_SECONDS - 10)
    assert weights_in(fake, SPARE) == 1


def test_a_handler_has_its_grace_and_no_more():
    fake = FakeCluster()
    fake.process(1).handles = (signal.SIGTERM,)
    fake.cell("a", "sleep sleep")
    fake.wait(1)
    fake.terminate()
    fake.wait(control.GRACE_SECONDS - 1)
    assert not fake.exited
    fake.until(lambda: fake.exited, 2)


@pytest.mark.parametrize("folder", [None, "/run"])
def test_a_cluster_that_outlives_its_owner_writes_only_to_the_users_folder(folder):
    fake = training(folder=folder, named=False)
    fake.terminate(orphaned=True)
    fake.until(lambda: fake.exited, 2)
    assert [*fake.folders] == ([folder] if folder else [])
    assert not folder or weights_in(fake, folder) >= 3


def test_the_signal_that_a_restart_sends_the_old_agent_begins_no_grace():
    fake = FakeCluster()
    another = requests.Environment({"ANOTHER": "environment"})
    restart = fake.submit("a", requests.Restart(fake.options, another))
    fake.until(lambda: fake.cluster.deployment.phase is DeploymentPhase.STOPPING)
    fake.machine.handle(events.FromHost(control.LOCAL_AGENT, control.Signalled()))
    assert fake.finish(restart).error is None
    assert "grace" not in [event.change for event in fake.cluster.history.events(True)]
