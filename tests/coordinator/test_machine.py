"""The coordinator's decisions, with no process or socket."""

import pickle

import pytest

from nbdist.coordinator import events
from nbdist.coordinator.cluster import history
from nbdist.coordinator.jobs import cells, outputs
from nbdist.coordinator.queue import LEASE_SECONDS
from nbdist.protocol import requests, tasks
from nbdist.protocol.options import Options
from tests.coordinator.fake_cluster import FakeCluster
from tests.coordinator.fake_rank import FakeRank


@pytest.fixture
def fake():
    return FakeCluster()


def states(fake):
    return [rank.state for rank in fake.machine.status().ranks]


def changes(fake, subject):
    return [e.change for e in fake.cluster.history.events(routine=True) if e.subject == subject]


def running(fake, code, client="a"):
    cell = fake.cell(client, code)
    fake.wait(0.2)
    return cell


def step(fake, client, continues, work=None):
    run = requests.Run({0: work or tasks.LookUp(["x"])}, 2)
    return fake.submit(client, run, 1, continues)


@pytest.mark.parametrize(
    ("code", "kind", "at_fault", "generations"),
    [
        ("ok raise", "RankError", [1], 1),
        ("barrier raise", "RankError", [1], 2),
        ("ok barrier", "MismatchError", [0], 2),
        ("die barrier", "RankDiedError", [0], 2),
    ],
)
def test_a_fault_is_named_and_healed(fake, code, kind, at_fault, generations):
    error = fake.finish(fake.cell("a", code)).error
    assert (error.kind, error.ranks) == (kind, at_fault)
    assert (fake.cluster.phase, fake.cluster.generation) == ("ready", generations)
    assert fake.finish(fake.cell("a", "barrier barrier")).error is None


def test_each_transition_has_its_time_and_cause(fake):
    began = fake.clock.time()
    fake.finish(fake.cell("a", "barrier die"))
    found = [event for event in fake.cluster.history.events(routine=False) if event.time > began]
    assert [(e.subject, e.change) for e in found] == [
        ("cell 1", "queued → running"),
        ("rank 1", "busy → dead"),
        ("cluster", "ready → degraded"),
        ("group 0", "aborted"),
        ("cell 1", "running → recovering"),
        ("rank 1", "new → starting"),
        ("rank 1", "starting → idle"),
        ("generation 2", "forming"),
        ("recovery", "done"),
        ("cluster", "degraded → ready"),
        ("cell 1", "recovering → failed"),
    ]
    assert found[1].cause == "it exited with code 3"
    assert [event.time for event in found] == sorted(event.time for event in found)


def test_a_slow_rank_is_no_fault(fake):
    cell = running(fake, "barrier sleep")
    fake.wait(120)
    assert states(fake) == ["waiting", "running"] and not fake.cluster.aborted
    fake.cancel(cell)
    assert fake.finish(cell, 1).error.kind == "KeyboardInterrupt"


def test_a_rank_that_ignores_the_stop_button_is_never_killed(fake):
    engines = [rank.engine for rank in fake.cluster.ranks]
    assert (
        "rank 1 has not stopped" in fake.finish(fake.cell("a", "ok deaf", timeout=1), 5).error.text
    )
    assert fake.cluster.phase == "degraded"
    assert "not run" in fake.finish(fake.cell("a", "ok ok")).error.text
    fake.let_go()
    fake.wait(0.2)
    assert fake.finish(fake.cell("a", "barrier barrier")).error is None
    assert [rank.engine for rank in fake.cluster.ranks] == engines


def test_training_stops_at_a_safe_point_with_no_abort(fake):
    fake.cancel(cell := running(fake, "train train"))
    text = fake.finish(cell, 0.3).error.text
    assert text.startswith(f"Stopped at a safe point, after step {fake.process(0).weights} ")
    assert fake.cluster.generation == 1


@pytest.mark.parametrize(("presses", "seconds"), [(1, 5), (2, 1)])
def test_a_second_press_or_no_safe_point_stops_at_once(fake, presses, seconds):
    fake.cancel(cell := running(fake, "train stall"))
    fake.wait(seconds - 0.1)
    assert "Press again" in fake.heard(cell, requests.Notice)[-1].text
    assert not fake.heard(cell, requests.Done)
    if presses == 2:
        fake.cancel(cell)
    assert "not a safe point" in fake.finish(cell, 0.5).error.text


def test_ranks_that_catch_the_interrupt_have_until_the_next_press(fake):
    fake.cancel(cell := running(fake, "save save"))
    fake.wait(600)
    assert states(fake) == ["running"] * 2 and not fake.cluster.aborted
    fake.cancel(cell)
    assert fake.finish(cell, 0.5).error.kind == "KeyboardInterrupt"


def test_a_timeout_that_is_caught_comes_again(fake):
    cell = fake.cell("a", "save save", timeout=1)
    fake.wait(60)
    assert not fake.heard(cell, requests.Done)
    assert fake.finish(cell, 2).error.kind == "TimeoutError"


def test_jobs_queue_in_order_and_each_client_gets_its_own_output(fake):
    fake.attach("b")
    first = running(fake, "print deaf")
    second, third = running(fake, "print ok", "b"), running(fake, "ok print")
    fake.wait(2)
    assert "Waiting for cell 1" in fake.heard(second, requests.Notice)[-1].text
    fake.let_go()
    fake.finish(third)
    printed = [fake.printed(cell) for cell in (first, second, third)]
    assert printed == [[(0, "cell 1")], [(0, "cell 2")], [(1, "cell 3")]]


def test_stop_withdraws_a_queued_job_and_leaves_the_running_one(fake):
    fake.attach("b")
    running(fake, "sleep sleep")
    fake.cancel(queued := running(fake, "ok ok", "b"))
    assert "Nothing was run" in fake.finish(queued, 0.1).error.text
    fake.wait(5)
    assert states(fake) == ["running"] * 2 and fake.process(0).cells == [1]


def test_a_job_for_the_ranks_before_a_restart_is_not_run_on_some_of_the_new(fake):
    fake.submit("a", requests.Restart(Options(3), requests.Environment()))
    assert "3 ranks instead of 2" in fake.finish(fake.cell("a", "ok ok")).error.text


def test_a_cell_goes_on_and_heals_with_nobody_attached(fake):
    running(fake, "print deaf")
    fake.cell("a", "print print")
    fake.leave("a")
    fake.wait(1)
    fake.kill(fake.cluster.ranks[1].engine)
    fake.wait(2)
    assert states(fake) == ["idle", "idle"] and fake.process(0).cells == [1]
    assert fake.attach("b").value.last_cell.error == "RankDiedError"
    again = fake.send("b", requests.GetOutput())
    assert "rank 1 was killed" in fake.finish(again).error.text
    assert fake.printed(again) == [(0, "cell 1")]


def test_a_prompt_waits_for_a_follower_and_is_put_again(fake):
    cell = running(fake, "ok input")
    assert len(fake.heard(cell, requests.InputWanted)) == 1
    fake.leave("a")
    fake.wait(100)
    assert states(fake) == ["idle", "waiting"]
    assert fake.attach("b").value.job.prompts == [(1, "Name? ")]
    following = fake.send("b", requests.GetOutput(follow=True))
    fake.until(lambda: fake.heard(following, requests.InputWanted))
    fake.send("b", requests.Input("Ada"), following[1])
    assert fake.finish(following).error is None
    assert fake.printed(following) == [(1, "read Ada")]


def test_a_restart_stops_a_cell_only_if_nobody_follows_it(fake):
    fake.attach("b")
    restart = requests.Restart(fake.options, requests.Environment())
    running(fake, "sleep sleep")
    waiting = fake.submit("b", restart)
    fake.wait(20)
    assert not fake.heard(waiting, requests.Done)
    fake.leave("a")
    assert fake.finish(waiting, 5).error is None


@pytest.mark.parametrize("idle_timeout", [None, 7])
def test_it_ends_only_with_no_client_and_no_job(idle_timeout):
    fake, limit = FakeCluster(idle_timeout=idle_timeout), idle_timeout or 3600

    def pass_time(seconds):
        fake.clock.now += seconds
        fake.wait(0.2)

    pass_time(2 * limit)
    running(fake, "ok deaf")
    fake.leave("a")
    pass_time(2 * limit)
    fake.let_go()
    fake.wait(0.1)
    pass_time(limit - 1)
    assert fake.finish(fake.send("onlooker", requests.GetStatus())).value.state == "ready"
    pass_time(1)
    assert fake.exited and not fake.processes


@pytest.mark.parametrize(
    ("named", "idle_timeout", "seconds"),
    [(False, None, 60), (True, None, 3600), (True, 5, 60), (True, 1e9, 86400)],
)
def test_how_long_hosts_outlast_a_coordinator_that_is_out_of_reach(named, idle_timeout, seconds):
    assert FakeCluster(hosts=2, named=named, idle_timeout=idle_timeout).orphan_seconds == seconds


def test_two_starts_give_one_cluster_and_other_options_a_refusal():
    fake = FakeCluster(start=False)
    starts = [fake.start("a"), fake.start("b"), fake.start("c", Options(3), idle_timeout=5)]
    first, second, third = map(fake.finish, starts)
    assert (first.value, second.value, second.error) == (True, False, None)
    assert "another -n and --idle-timeout" in third.error.text
    running(fake, "sleep sleep")
    assert fake.finish(fake.start("b"), 0.1).error is None
    assert changes(fake, "cluster") == ["new → starting", "starting → ready"]


def test_nothing_comes_between_a_transactions_steps(fake):
    fake.finish(step(fake, "a", False))
    cell = running(fake, "ok ok", "b")
    for _ in range(3):
        fake.wait(LEASE_SECONDS - 1)
        assert fake.finish(step(fake, "a", True)).error is None
    assert fake.process(0).cells == []
    fake.send("a", requests.Release(1))
    assert fake.finish(cell, 0.5).error is None


def test_a_stalled_transaction_gives_way_but_only_to_someone_who_waits(fake):
    fake.finish(step(fake, "a", False))
    fake.wait(3 * LEASE_SECONDS)
    assert fake.finish(step(fake, "a", True)).error is None
    assert fake.finish(fake.cell("b", "ok ok"), LEASE_SECONDS + 1).error is None
    assert "Run it again" in fake.finish(step(fake, "a", True)).error.text


def test_a_push_from_a_frozen_client_gives_way(fake):
    step(fake, "a", False, tasks.Push(None))
    fake.frozen.add("a")
    assert fake.finish(running(fake, "ok ok", "b"), 2 * LEASE_SECONDS + 1).error is None


def test_a_host_is_lost_by_its_own_silence_and_not_by_the_coordinators():
    fake = FakeCluster(hosts=2)
    fake.cut.add("host1")
    fake.clock.now += 600
    fake.wait(9)
    assert states(fake) == ["idle", "unresponsive"]
    fake.wait(2)
    assert fake.machine.status().ranks[1].note == "The host host1 has not answered for 10 s."
    fake.cut.clear()
    fake.wait(1)
    assert changes(fake, "rank 1")[-2:] == ["idle → lost", "lost → idle"]
    assert fake.finish(fake.cell("a", "barrier barrier")).error is None


def test_the_launcher_has_its_say_before_a_death_is_reported():
    fake = FakeCluster(hosts=2)
    cell = running(fake, "sleep sleep")
    fake.kill(fake.cluster.ranks[0].engine)
    fake.until(lambda: fake.cluster.awaits_launcher)
    fake.launcher_says(failure="Slurm job 7 was preempted.")
    assert "Slurm job 7 was preempted" in fake.finish(cell).error.text
    assert fake.cluster.phase == "broken"


def test_ranks_that_are_slow_to_answer_are_not_flooded(monkeypatch):
    """Each ping gets an answer, so a steady stream of them would bury the ones that matter."""
    fake, pings = FakeCluster(1, start=False), 0
    monkeypatch.setattr(FakeRank, "work", lambda process: None)
    fake.start("a")
    while fake.clock.now < 10:
        fake.step()
        pings += sum(
            getattr(command, "message", None) == tasks.Task(0, tasks.Ping())
            for command in fake.commands
        )
    assert 5 < pings < 35


def test_a_bug_in_a_job_costs_no_variables(fake, monkeypatch):
    engines = [rank.engine for rank in fake.cluster.ranks]
    with monkeypatch.context() as patch:
        patch.setattr(cells, "_trouble", lambda outcome: 1 / 0)
        assert "has a bug" in fake.finish(fake.cell("a", "barrier raise")).error.text
    assert fake.finish(fake.cell("a", "barrier barrier")).error is None
    assert [rank.engine for rank in fake.cluster.ranks] == engines


def test_kept_output_has_its_start_its_end_and_a_bound(fake):
    def flood(lines):
        running(fake, "deaf ok")
        rank = fake.cluster.ranks[0]
        for line in range(lines):
            data = pickle.dumps(tasks.Printed(rank.submitted, [f"{line:<100000}"]))
            fake.machine.handle(events.RankOutput(rank.engine, rank.submitted, data))
        fake.let_go()

    flood(200)
    fake.finish(again := fake.send("a", requests.GetOutput(1)))
    texts = [text.strip() for _, text in fake.printed(again)]
    assert (texts[0], texts[-1]) == ("0", "199")
    assert [text for text in texts if not text.isdecimal()] == [
        "… 11.3 MiB of output was not kept …"
    ]
    for _ in range(5):
        flood(100)
    assert sum(kept.nbytes for kept in fake.machine.scheduler.outputs.kept) <= outputs.MAX_BYTES
    refusal = fake.finish(fake.send("a", requests.GetOutput(1))).error
    assert refusal.text == "No output of cell 1 is kept. These are: 3-6."


def test_routine_events_do_not_push_a_fault_out_of_the_history(fake):
    fake.finish(fake.cell("a", "ok raise"))
    for _ in range(history.MAX_EVENTS // 3):
        fake.finish(fake.submit("a", requests.Query({0: tasks.LookUp([])}, 1)))
    assert "recovering → failed" in changes(fake, "cell 1")
    assert len(fake.cluster.history.events(routine=True)) < history.MAX_EVENTS + 50
