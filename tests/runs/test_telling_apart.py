"""Which run a point belongs to, for loops in the shapes that people write."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbdist.protocol.metrics import NewRun
from tests.runs.model import CLOCK, Model

THREE = {"run-1": [1] * 3, "run-2": [2] * 3, "run-3": [3] * 3}


def test_a_cell_that_is_run_three_times(model):
    for loss in (1, 2, 3):
        model.cell(lambda rank, loss=loss: rank.train(range(3), loss))
    assert model.lines() == THREE


@pytest.mark.parametrize("callers", [(), (0,), (1,), (0, 1)])
def test_a_sweep_in_one_cell(model, callers):
    def sweep(rank):
        for loss in (1, 2, 3):
            if rank.number in callers:
                rank.new_run(f"lr={loss}")
            rank.train(range(3), loss)

    model.cell(sweep)
    names = [f"lr={loss}" if callers else f"run-{loss}" for loss in (1, 2, 3)]
    assert model.lines() == dict(zip(names, THREE.values(), strict=True))
    assert len(model.rows()) == 18 and not model.metrics.runs.left_behind()
    model.cell(sweep)
    again = [f"lr={loss}#2" if callers else f"run-{loss + 3}" for loss in (1, 2, 3)]
    assert list(model.lines()) == [*names, *again]


def test_a_later_cell_goes_on_with_a_run_even_from_its_last_step(model):
    model.cell(lambda rank: rank.train(range(3), 1)).cell(lambda rank: rank.train(range(2, 5), 1))
    assert model.lines() == {"run-1": [1] * 5}


def test_cells_that_each_log_one_result_are_not_averaged(model):
    for loss in (1, 2, 3):
        model.cell(lambda rank, loss=loss: rank.log(100, loss=loss))
    assert model.lines() == {"run-1": [1], "run-2": [2], "run-3": [3]}


def test_micro_batches_of_one_step_are_one_run(model):
    model.cell(lambda rank: [rank.log(step // 2, loss=step) for step in range(6)])
    assert model.lines() == {"run-1": [0.5, 2.5, 4.5]}


@pytest.mark.parametrize("in_one_cell", [True, False])
def test_what_is_logged_before_the_loop_goes_with_it(model, in_one_cell):
    def run(rank, loss):
        rank.log(0, lr=loss)
        rank.send()
        rank.train(range(3), loss)

    if in_one_cell:
        model.cell(lambda rank: [run(rank, loss) for loss in (1, 2, 3)])
    for loss in () if in_one_cell else (1, 2, 3):
        model.cell(lambda rank, loss=loss: run(rank, loss))
    assert model.lines() == THREE
    assert model.lines("lr") == {"run-1": [1], "run-2": [2], "run-3": [3]}


def test_a_new_name_at_the_top_of_a_cell_goes_with_that_cells_run(model):
    model.cell(lambda rank: rank.train(range(3), 1))
    model.cell(lambda rank: (rank.log(0, lr=2), rank.send(), rank.train(range(3), 2)))
    assert model.lines("lr") == {"run-2": [2]}


@pytest.mark.parametrize("counts_by_itself", [True, False])
@pytest.mark.parametrize("every_batch", [True, False])
def test_validation_by_epoch_begins_no_run(model, counts_by_itself, every_batch):
    def train(rank):
        for step in range(60):
            rank.log(None if counts_by_itself else step, loss=1)
            if (every_batch or step % 20 == 19) and rank.number == 0:
                rank.log(step // 20, accuracy=step // 20)

    model.cell(train)
    assert model.lines() == {"run-1": [1] * 60}
    assert model.lines("accuracy") == {"run-1": [0, 1, 2]}


def test_a_new_run_counts_its_steps_from_0(model):
    for name in "ab":
        model.cell(lambda rank, name=name: rank.new_run(name))
        model.cell(lambda rank: rank.train([None] * 2, 1))
    found = [(row["run_name"], row["step"]) for row in model.rows() if row["rank"]]
    assert found == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]


def test_ranks_that_name_different_runs_keep_them(model):
    model.cell(lambda rank: rank.new_run(f"seed {rank.number}"))
    for steps in range(2), range(2, 4):
        model.cell(lambda rank, steps=steps: rank.train(steps, rank.number))
    assert model.lines() == {"seed 0": [0] * 4, "seed 1": [1] * 4}


def test_a_rank_that_begins_to_log_joins_the_others_run(model):
    model.cell(lambda rank: rank.number or [rank.train(range(3), loss) for loss in (1, 2)])
    model.cell(lambda rank: rank.train(range(3), 3))
    assert model.lines() == THREE


def test_only_rank_0_logs_before_all_begin_a_run(model):
    def cell(rank):
        if rank.number == 0:
            rank.train(range(3), 1)
        rank.new_run("both")
        rank.train(range(3), 2 + 2 * rank.number)

    lines = model.cell(cell).lines()
    assert lines.pop("both") == [3] * 3 and list(lines.values()) == [[1] * 3]


def test_a_rank_that_cannot_know_of_a_new_run_is_named(clock):
    model = Model().cell(lambda rank: rank.train(range(3), 1))
    model.cell(lambda rank: (rank.number or rank.new_run("b"), rank.train(range(3, 6), 2)))
    assert model.metrics.runs.left_behind() == [1]


def test_a_trainer_begins_a_run_unless_one_is_waiting(model):
    def fit(rank, loss):
        rank.own.new_run(NewRun(by_trainer=True))
        rank.log(10 * loss, loss=loss)

    model.cell(lambda rank: (rank.new_run("first"), fit(rank, 1), fit(rank, 2)))
    assert model.lines() == {"first": [1], "run-2": [2]}


def test_each_restores_undone_steps_are_a_line_of_their_own(model):
    snapshot = model.cell(lambda rank: rank.train(range(2), 1)).snapshot()
    for loss in (9, 7, 2):
        model.cell(lambda rank, loss=loss: rank.train(range(2, 2 + loss), loss))
        model.restore(snapshot)
    (series,) = model.series().values()
    assert series.curve().mean.tolist() == [1, 1, 2, 2]
    assert [curve.mean.tolist() for curve in series.undone()] == [[9] * 9, [7] * 7]
    assert (series.last, series.most) == ((2, 3), 2)


def test_a_restore_undoes_a_value_that_is_not_logged_again(model):
    snapshot = model.cell(lambda rank: rank.log(0, loss=1, val_loss=5)).snapshot()
    model.cell(lambda rank: rank.log(1, loss=1, val_loss=0.1)).restore(snapshot)
    model.cell(lambda rank: rank.log(1, loss=1))
    assert model.series("val_loss")["run-1"].best == (5, 0)


def test_a_later_snapshot_brings_its_steps_back(model):
    early = model.cell(lambda rank: rank.train([0], 1)).snapshot()
    late = model.cell(lambda rank: rank.train([1], 2)).snapshot()
    for snapshot, step in (early, 1), (late, 2):
        model.restore(snapshot)
        model.cell(lambda rank, step=step: rank.train([step], 10 * step))
    assert model.lines() == {"run-1": [1, 2, 20]}


@pytest.mark.parametrize("shape", ["before the restore", "after it", "from step 0"])
def test_trials_from_one_snapshot_all_stand(model, shape):
    snapshot = model.cell(lambda rank: rank.train(range(3), 1)).snapshot()
    for loss in (2, 3):
        if shape == "before the restore":
            model.cell(lambda rank: rank.number or rank.new_run())
        model.restore(snapshot)
        if shape == "after it":
            model.cell(lambda rank: rank.new_run())
        steps = range(3) if shape == "from step 0" else range(3, 6)
        model.cell(lambda rank, steps=steps, loss=loss: rank.train(steps, loss))
    assert model.lines() == THREE


@given(st.integers(0, 11), st.integers(0, 12), st.booleans(), st.booleans(), st.booleans())
def test_a_resumed_sweep_is_as_if_undisturbed(kept, lost, named, given_steps, from_folder):
    def program(start, end):
        def part(rank):
            for at in range(start, min(end, 12)):
                if at % 4 == 0 and (named or not given_steps):
                    rank.new_run(f"lr={at}" if named else "")
                rank.log(at % 4 if given_steps else None, loss=at)

        return part

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbdist.rank.metrics.time", CLOCK)
        model = Model().cell(program(0, kept))
        bookmark, counts = model.snapshot()
        model.go_on(program(kept, kept + lost))
        if from_folder and (data := model.metrics.dumps(bookmark)):
            model = Model()
            bookmark = model.metrics.load(data)
        model.restore((bookmark, counts), resumes=True)
        model.go_on(program(kept, 12))
        assert model.lines() == Model().cell(program(0, 12)).lines()


def test_a_folder_that_is_read_twice_adds_nothing(model):
    model.cell(lambda rank: rank.train(range(3), 1))
    data, other = model.metrics.dumps(model.snapshot()[0]), Model()
    other.cell(lambda rank: rank.log(0, other=5))
    for _ in range(2):
        other.metrics.load(data)
    assert other.lines() == {"run-2": [1] * 3} and len(other.rows()) == 8
    assert other.metrics.load(b'{"version": 2}\n') is None


def test_steps_that_count_down_stay_within_the_bound(clock, monkeypatch):
    monkeypatch.setattr("nbdist.coordinator.cluster.metrics._MAX_STRETCHES", 100)
    model = Model(1).cell(lambda rank: rank.train(range(500, 0, -1), 1))
    assert len(model.metrics.runs.entries) <= 100 and model.rows()[-1]["step"] == 1
    assert "The oldest runs have been dropped. Not drawn: " in " ".join(
        model.chart().text().split()
    )
