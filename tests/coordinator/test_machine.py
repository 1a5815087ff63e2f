"""The coordinator's decisions, with no process or socket."""

import pickle

import pytest

from nbdist.coordinator import events
from nbdist.coordinator.cluster import history
from nbdist.coordinator.jobs import cells, outputs
from nbdist.coordinator.scheduler import LEASE_SECONDS
from nbdist.protocol import requests, tasks
from nbdist.protocol.options import Options
from tests.coordinator.simulation import Simulation


@pytest.fixture
def sim():
    return Simulation()


def states(sim):
    return [rank.state for rank in sim.machine.status().ranks]


def changes(sim, subject):
    return [e.change for e in sim.cluster.history.events(routine=True) if e.subject == subject]


def running(sim, code, client="a"):
    cell = sim.cell(client, code)
    sim.wait(0.2)
    return cell


def step(sim, client, continues, work=None):
    run = requests.Run({0: work or tasks.Look(["x"])}, 2)
    return sim.submit(client, run, 1, continues)


@pytest.mark.parametrize(
    ("code", "kind", "at_fault", "generations"),
    [
        ("ok raise", "RankError", [1], 1),
        ("barrier raise", "RankError", [1], 2),
        ("ok barrier", "MismatchError", [0], 2),
        ("die barrier", "RankDiedError", [0], 2),
    ],
)
def test_a_fault_is_named_and_healed(sim, code, kind, at_fault, generations):
    error = sim.finish(sim.cell("a", code)).error
    assert (error.kind, error.ranks) == (kind, at_fault)
    assert (sim.cluster.phase, sim.cluster.generation) == ("ready", generations)
    assert sim.finish(sim.cell("a", "barrier barrier")).error is None


def test_each_transition_has_its_time_and_cause(sim):
    began = sim.clock.time()
    sim.finish(sim.cell("a", "barrier die"))
    found = [event for event in sim.cluster.history.events(routine=False) if event.time > began]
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


def test_a_slow_rank_is_no_fault(sim):
    cell = running(sim, "barrier sleep")
    sim.wait(120)
    assert states(sim) == ["waiting", "running"] and not sim.cluster.aborted
    sim.cancel(cell)
    assert sim.finish(cell, 1).error.kind == "KeyboardInterrupt"


def test_a_rank_that_ignores_the_stop_button_is_never_killed(sim):
    engines = [rank.engine for rank in sim.cluster.ranks]
    assert "rank 1 has not stopped" in sim.finish(sim.cell("a", "ok deaf", timeout=1), 5).error.text
    assert sim.cluster.phase == "degraded"
    assert "not run" in sim.finish(sim.cell("a", "ok ok")).error.text
    sim.let_go()
    sim.wait(0.2)
    assert sim.finish(sim.cell("a", "barrier barrier")).error is None
    assert [rank.engine for rank in sim.cluster.ranks] == engines


def test_training_stops_at_a_safe_point_with_no_abort(sim):
    sim.cancel(cell := running(sim, "train train"))
    assert sim.finish(cell, 0.3).error.text.startswith("Stopped at a safe point, after step 8 ")
    assert sim.cluster.generation == 1


@pytest.mark.parametrize(("presses", "seconds"), [(1, 5), (2, 1)])
def test_a_second_press_or_no_safe_point_stops_at_once(sim, presses, seconds):
    sim.cancel(cell := running(sim, "train stall"))
    sim.wait(seconds - 0.1)
    assert "Press again" in sim.heard(cell, requests.Notice)[-1].text
    assert not sim.heard(cell, requests.Done)
    if presses == 2:
        sim.cancel(cell)
    assert "not a safe point" in sim.finish(cell, 0.5).error.text


def test_ranks_that_catch_the_interrupt_have_until_the_next_press(sim):
    sim.cancel(cell := running(sim, "save save"))
    sim.wait(600)
    assert states(sim) == ["running"] * 2 and not sim.cluster.aborted
    sim.cancel(cell)
    assert sim.finish(cell, 0.5).error.kind == "KeyboardInterrupt"


def test_a_timeout_that_is_caught_comes_again(sim):
    cell = sim.cell("a", "save save", timeout=1)
    sim.wait(60)
    assert not sim.heard(cell, requests.Done)
    assert sim.finish(cell, 2).error.kind == "TimeoutError"


def test_jobs_queue_in_order_and_each_client_gets_its_own_output(sim):
    sim.attach("b")
    first = running(sim, "print deaf")
    second, third = running(sim, "print ok", "b"), running(sim, "ok print")
    sim.wait(2)
    assert "Waiting for cell 1" in sim.heard(second, requests.Notice)[-1].text
    sim.let_go()
    sim.finish(third)
    printed = [sim.printed(cell) for cell in (first, second, third)]
    assert printed == [[(0, "cell 1")], [(0, "cell 2")], [(1, "cell 3")]]


def test_stop_withdraws_a_queued_job_and_leaves_the_running_one(sim):
    sim.attach("b")
    running(sim, "sleep sleep")
    sim.cancel(queued := running(sim, "ok ok", "b"))
    assert "Nothing was run" in sim.finish(queued, 0.1).error.text
    sim.wait(5)
    assert states(sim) == ["running"] * 2 and sim.process(0).cells == [1]


def test_a_job_for_the_ranks_before_a_restart_is_not_run_on_some_of_the_new(sim):
    sim.submit("a", requests.Restart(Options(3), requests.Environment()))
    assert "3 ranks instead of 2" in sim.finish(sim.cell("a", "ok ok")).error.text


def test_a_cell_goes_on_and_heals_with_nobody_attached(sim):
    running(sim, "print deaf")
    sim.cell("a", "print print")
    sim.leave("a")
    sim.wait(1)
    sim.kill(sim.cluster.ranks[1].engine)
    sim.wait(2)
    assert states(sim) == ["idle", "idle"] and sim.process(0).cells == [1]
    assert sim.attach("b").value.last_cell.error == "RankDiedError"
    again = sim.send("b", requests.GetOutput())
    assert "rank 1 was killed" in sim.finish(again).error.text
    assert sim.printed(again) == [(0, "cell 1")]


def test_a_prompt_waits_for_a_follower_and_is_put_again(sim):
    cell = running(sim, "ok input")
    assert len(sim.heard(cell, requests.InputWanted)) == 1
    sim.leave("a")
    sim.wait(100)
    assert states(sim) == ["idle", "waiting"]
    assert sim.attach("b").value.job.prompts == [(1, "Name? ")]
    following = sim.send("b", requests.GetOutput(follow=True))
    sim.until(lambda: sim.heard(following, requests.InputWanted))
    sim.send("b", requests.Input("Ada"), following[1])
    assert sim.finish(following).error is None
    assert sim.printed(following) == [(1, "read Ada")]


def test_a_restart_stops_a_cell_only_if_nobody_follows_it(sim):
    sim.attach("b")
    restart = requests.Restart(sim.options, requests.Environment())
    running(sim, "sleep sleep")
    waiting = sim.submit("b", restart)
    sim.wait(20)
    assert not sim.heard(waiting, requests.Done)
    sim.leave("a")
    assert sim.finish(waiting, 5).error is None


@pytest.mark.parametrize("idle_timeout", [None, 7])
def test_it_ends_only_with_no_client_and_no_job(idle_timeout):
    sim, limit = Simulation(idle_timeout=idle_timeout), idle_timeout or 3600

    def pass_time(seconds):
        sim.clock.now += seconds
        sim.wait(0.2)

    pass_time(2 * limit)
    running(sim, "ok deaf")
    sim.leave("a")
    pass_time(2 * limit)
    sim.let_go()
    sim.wait(0.1)
    pass_time(limit - 1)
    assert sim.finish(sim.send("onlooker", requests.GetStatus())).value.state == "ready"
    pass_time(1)
    assert sim.exited and not sim.processes


@pytest.mark.parametrize(
    ("named", "idle_timeout", "seconds"),
    [(False, None, 60), (True, None, 3600), (True, 5, 60), (True, 1e9, 86400)],
)
def test_how_long_hosts_outlast_a_coordinator_that_is_out_of_reach(named, idle_timeout, seconds):
    assert Simulation(hosts=2, named=named, idle_timeout=idle_timeout).orphan_seconds == seconds


def test_two_starts_give_one_cluster_and_other_options_a_refusal():
    sim = Simulation(start=False)
    starts = [sim.start("a"), sim.start("b"), sim.start("c", Options(3), idle_timeout=5)]
    first, second, third = map(sim.finish, starts)
    assert (first.value, second.value, second.error) == (True, False, None)
    assert "another -n and --idle-timeout" in third.error.text
    running(sim, "sleep sleep")
    assert sim.finish(sim.start("b"), 0.1).error is None
    assert changes(sim, "cluster") == ["new → starting", "starting → ready"]


def test_nothing_comes_between_a_transactions_steps(sim):
    sim.finish(step(sim, "a", False))
    cell = running(sim, "ok ok", "b")
    for _ in range(3):
        sim.wait(LEASE_SECONDS - 1)
        assert sim.finish(step(sim, "a", True)).error is None
    assert sim.process(0).cells == []
    sim.send("a", requests.Release(1))
    assert sim.finish(cell, 0.5).error is None


def test_a_stalled_transaction_gives_way_but_only_to_someone_who_waits(sim):
    sim.finish(step(sim, "a", False))
    sim.wait(3 * LEASE_SECONDS)
    assert sim.finish(step(sim, "a", True)).error is None
    assert sim.finish(sim.cell("b", "ok ok"), LEASE_SECONDS + 1).error is None
    assert "Run it again" in sim.finish(step(sim, "a", True)).error.text


def test_a_push_from_a_frozen_client_gives_way(sim):
    step(sim, "a", False, tasks.Push(None))
    sim.frozen.add("a")
    assert sim.finish(running(sim, "ok ok", "b"), 2 * LEASE_SECONDS + 1).error is None


def test_a_host_is_lost_by_its_own_silence_and_not_by_the_coordinators():
    sim = Simulation(hosts=2)
    sim.cut.add("host1")
    sim.clock.now += 600
    sim.wait(9)
    assert states(sim) == ["idle", "unresponsive"]
    sim.wait(2)
    assert sim.machine.status().ranks[1].note == "The host host1 has not answered for 10 s."
    sim.cut.clear()
    sim.wait(1)
    assert changes(sim, "rank 1")[-2:] == ["idle → lost", "lost → idle"]
    assert sim.finish(sim.cell("a", "barrier barrier")).error is None


def test_the_launcher_has_its_say_before_a_death_is_reported():
    sim = Simulation(hosts=2)
    cell = running(sim, "sleep sleep")
    sim.kill(sim.cluster.ranks[0].engine)
    sim.until(lambda: sim.cluster.awaits_launcher)
    sim.launcher_says(failure="Slurm job 7 was preempted.")
    assert "Slurm job 7 was preempted" in sim.finish(cell).error.text
    assert sim.cluster.phase == "broken"


def test_ranks_that_are_slow_to_answer_are_not_flooded(monkeypatch):
    """Each ping gets an answer, so a steady stream of them would bury the ones that matter."""
    sim, pings = Simulation(1, start=False), 0
    monkeypatch.setattr(sim, "_work", lambda process: None)
    sim.start("a")
    while sim.clock.now < 10:
        sim.step()
        pings += sum(isinstance(command, events.ToEngine) for command in sim.commands)
    assert 5 < pings < 35


def test_a_bug_in_a_job_costs_no_variables(sim, monkeypatch):
    engines = [rank.engine for rank in sim.cluster.ranks]
    with monkeypatch.context() as patch:
        patch.setattr(cells, "_trouble", lambda outcome: 1 / 0)
        assert "has a bug" in sim.finish(sim.cell("a", "barrier raise")).error.text
    assert sim.finish(sim.cell("a", "barrier barrier")).error is None
    assert [rank.engine for rank in sim.cluster.ranks] == engines


def test_kept_output_has_its_start_its_end_and_a_bound(sim):
    def flood(lines):
        running(sim, "deaf ok")
        rank = sim.cluster.ranks[0]
        for line in range(lines):
            data = pickle.dumps(tasks.Printed(rank.submitted, [f"{line:<100000}"]))
            sim.machine.handle(events.RankOutput(rank.engine, rank.submitted, data))
        sim.let_go()

    flood(200)
    sim.finish(again := sim.send("a", requests.GetOutput(1)))
    texts = [text.strip() for _, text in sim.printed(again)]
    assert (texts[0], texts[-1]) == ("0", "199")
    assert [text for text in texts if not text.isdecimal()] == [
        "… 11.3 MiB of output was not kept …"
    ]
    for _ in range(5):
        flood(100)
    assert sum(kept.nbytes for kept in sim.machine.scheduler.outputs.kept) <= outputs.MAX_BYTES
    refusal = sim.finish(sim.send("a", requests.GetOutput(1))).error
    assert refusal.text == "No output of cell 1 is kept. These are: 3-6."


def test_routine_events_do_not_push_a_fault_out_of_the_history(sim):
    sim.finish(sim.cell("a", "ok raise"))
    for _ in range(history.MAX_EVENTS // 3):
        sim.finish(sim.submit("a", requests.Query({0: tasks.Look([])}, 1)))
    assert "recovering → failed" in changes(sim, "cell 1")
    assert len(sim.cluster.history.events(routine=True)) < history.MAX_EVENTS + 50
