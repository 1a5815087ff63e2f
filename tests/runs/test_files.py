"""Runs as CSV and as TensorBoard's events, which its own reader reads back; and clearing them."""

import csv
import math
import subprocess
import sys

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from nbdist.client import metrics
from nbdist.client.metrics import Mirror, events
from nbdist.ranksets import BadOption
from tests.runs.model import Model
from tests.support.leaks import wait_until


def read_events(folder, tag="loss"):
    """Each run's steps and values, with none left out."""
    reader = EventMultiplexer(size_guidance={"scalars": 0}, purge_orphaned_data=False)
    reader.AddRunsFromDirectory(str(folder)).Reload()
    having = [run for run, tags in reader.Runs().items() if tag in tags["scalars"]]
    return {run: [(e.step, e.value) for e in reader.Scalars(run, tag)] for run in having}


def test_csv_has_every_call_and_marks_what_was_undone(model, tmp_path):
    snapshot = model.cell(lambda rank: rank.log(0, loss=0.1 + rank.number, acc=math.nan)).snapshot()
    model.cell(lambda rank: rank.log(1, loss=9)).restore(snapshot)
    model.cell(lambda rank: (rank.log(1, loss=2), rank.new_run("b"), rank.log(0, undone=1 / 3)))
    said = metrics.export(model, [], tmp_path / "m.csv", None, False)
    assert said == f"Saved 8 rows of 2 runs to {tmp_path}/m.csv."
    table = pd.read_csv(tmp_path / "m.csv").query("rank == 0")
    assert list(table) == ["run_name", "rank", "step", "time", "undone", "loss", "acc", "my_undone"]
    assert table.run_name.tolist() == ["run-1", "run-1", "run-1", "b"]
    assert table[["step", "undone", "loss"]][:3].to_numpy().tolist() == [
        [0, 0, 0.1],
        [1, 1, 9],
        [1, 0, 2],
    ]
    assert table.my_undone.iloc[-1] == pytest.approx(1 / 3, rel=1e-15)


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-2", "@SUM(A1)", " =1", 'a,"b"', "1e-3", "é"])
def test_in_csv_a_name_stays_text(clock, tmp_path, name):
    model = Model(1).cell(lambda rank: (rank.new_run(name), rank.log(0, **{name: -1})))
    metrics.export(model, [], tmp_path / "m.csv", None, False)
    with open(tmp_path / "m.csv", encoding="utf-8", newline="") as file:
        head, row = csv.reader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert head[-1] == row[0] == ("'" if name.strip()[0] in "=+-@" else "") + name
    assert row[-1] == -1


def test_nothing_is_cleared_unless_it_was_saved(model, tmp_path):
    model.cell(lambda rank: rank.train(range(2), 1))
    with pytest.raises(BadOption, match="Name a file in a folder that you can write to"):
        metrics.export(model, [], tmp_path / "no" / "m.csv", None, True)
    assert len(model.rows()) == 4


def test_clearing_a_run_leaves_the_others_their_names(model):
    model.cell(lambda rank: [rank.train(range(2), loss) for loss in (1, 2, 3)])
    assert metrics.export(model, ["run-1", 3], None, None, True) == "Cleared 2 runs."
    model.cell(lambda rank: rank.train(range(2), 4))
    assert model.lines() == {"run-2": [2, 2], "run-4": [4, 4]}
    metrics.export(model, [], None, None, True)
    assert model.rows() == []
    model.go_on(lambda rank: rank.train([2], 5))
    assert model.lines() == {"run-1": [5]}


def test_events_have_each_step_once_and_none_that_was_undone(model, tmp_path):
    writer = events.Writer(Mirror(model), tmp_path)
    snapshot = model.cell(lambda rank: rank.train([0], rank.number)).snapshot()
    model.cell(lambda rank: rank.train([1, 2], 9))
    writer.write(ranks_are_done=True)
    assert read_events(tmp_path) == {"run-1": [(0, 0.5), (1, 9), (2, 9)]}
    model.restore(snapshot)
    model.cell(lambda rank: (rank.train([1], 2), rank.new_run("../b"), rank.train([0], 3)))
    for each in writer, events.Writer(Mirror(model), tmp_path):
        each.write(ranks_are_done=True)
        assert read_events(tmp_path) == {"run-1": [(0, 0.5), (1, 2)], "_._b": [(0, 3)]}


def test_events_wait_for_a_rank_that_is_behind(clock, tmp_path):
    model = Model().cell(lambda rank: None)
    writer = events.Writer(Mirror(model), tmp_path)
    for number, steps in (0, range(6)), (1, range(2)), (1, range(2, 4)), (1, range(4, 6)):
        model.ranks[number].train(steps, number)
        model.ranks[number].send()
        writer.write(ranks_are_done=False)
    assert read_events(tmp_path) == {"run-1": [(step, 0.5) for step in range(3)]}
    writer.write(ranks_are_done=True)
    assert read_events(tmp_path) == {"run-1": [(step, 0.5) for step in range(6)]}


def test_events_move_with_a_run_that_a_slower_rank_names(clock, tmp_path):
    model = Model().cell(lambda rank: None)
    writer = events.Writer(Mirror(model), tmp_path)
    for program in lambda r: r.number and r.train([0], 1), lambda r: r.number or r.new_run("a"):
        model.go_on(program)
        writer.write(ranks_are_done=True)
    assert read_events(tmp_path) == {"a": [(0, 1)]}


def test_another_clusters_run_of_the_same_name_gets_another_folder(clock, tmp_path):
    for loss in (1, 2):
        model = Model().cell(lambda rank, loss=loss: rank.train([0], loss))
        events.Writer(Mirror(model), tmp_path).write(ranks_are_done=True)
    assert read_events(tmp_path) == {"run-1": [(0, 1)], "run-1#2": [(0, 2)]}


def test_without_tensorboard_the_error_says_what_to_install():
    code = "import sys; sys.modules['tensorboard'] = None; import nbdist.client.metrics.events"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "Install it with `pip install tensorboard`." in done.stderr


@pytest.mark.slow
def test_events_follow_a_cluster_to_its_end(start, tmp_path):
    driver, train = start(), "for step in range({}, {}): nbdist.log(step, loss=step + rank)"
    with pytest.raises(ValueError, match=r"tensorboard='/dev/null/x': .* Name a folder"):
        driver.cluster.metrics(tensorboard="/dev/null/x")
    for _ in range(2):
        driver.cluster.metrics(tensorboard=tmp_path)
    driver.run(train.format(0, 2))
    wait_until(lambda: read_events(tmp_path) == {"run-1": [(0, 0.5), (1, 1.5)]})
    driver.run(train.format(2, 3))
    driver.cluster.stop()
    assert read_events(tmp_path) == {"run-1": [(0, 0.5), (1, 1.5), (2, 2.5)]}
