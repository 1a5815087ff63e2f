"""Where a warning appears, and what silences it."""

import time
import warnings

import pytest

import nbdist
from tests.mistakes.programs import COMMON, LOOP, MISTAKES, WRAPPED

ROUND = MISTAKES["round the wrapper"].code
ENDLESS = f"{WRAPPED}while True:\n    step(optimizer, model.module(mine[0])); time.sleep(0.01)"


def indented(code):
    return "    " + code.replace("\n", "\n    ")


def test_under_its_cell_and_filtered_in_the_notebook(notebook):
    notebook.ok("%dist start -n 2 --device cpu")
    notebook.ok(f"%%distributed\n{COMMON}")
    wrong = f"%%distributed\n{ROUND.replace('# REMEDY', '# <b>')}"
    for _ in range(2):
        cell = notebook.ok(wrong)
        assert cell.text.count("TrainingWarning: The replicas of `model` differ") == 1
        assert ", line 5   y = model.module(x)  # <b>" in cell.text
        assert not any("<b>" in html for html in cell.shown("text/html"))
    assert "≠" in (shown := notebook.ok("%dist show model").text) and "✓" not in shown
    assert "Training" not in notebook.ok(f"%%distributed\n{WRAPPED}{LOOP}").text
    notebook.ok("import nbdist, warnings\nwarnings.simplefilter('error', nbdist.TrainingWarning)")
    assert notebook.run(wrong).traceback.startswith("TrainingWarning: The replicas")
    notebook.ok("warnings.simplefilter('ignore', nbdist.TrainingWarning)")
    assert "Training" not in notebook.ok(wrong).text
    notebook.ok("%dist stop")


@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ("category=nbdist.TrainingWarning", 0),
        ("message='The replicas'", 0),
        ("message='The sampler'", 1),
        ("category=DeprecationWarning", 1),
    ],
)
@pytest.mark.parametrize("name", ["round the wrapper", "one rank's rate"])
def test_a_filter_on_the_ranks(warned, name, arguments, count):
    code = f"warnings.filterwarnings('ignore', {arguments})\n{MISTAKES[name].code}"
    assert len(warned(f"with warnings.catch_warnings():\n{indented(code)}")) == count


def test_as_an_error_it_stops_the_loop(warned):
    strict = "with warnings.catch_warnings(action='error', category=nbdist.TrainingWarning):\n"
    with pytest.raises(nbdist.TrainingWarning, match="goes round DDP"):
        warned(strict + indented(ENDLESS))
    with warnings.catch_warnings(action="error"), pytest.raises(nbdist.TrainingWarning):
        warned(ENDLESS)
    assert warned(WRAPPED + LOOP, again=True) == []


def test_a_cell_that_fails_later_keeps_its_warning(warned, capsys):
    with pytest.raises(nbdist.RankError, match="ZeroDivisionError"):
        warned(f"{ROUND}\n1 / 0")
    assert capsys.readouterr().out.count("TrainingWarning: The replicas") == 1


def test_a_job_is_warned_while_it_runs_and_a_visit_is_not(warned, capsys):
    warned("")
    job, text = warned.cluster.submit(ENDLESS), ""
    while "TrainingWarning" not in text:
        time.sleep(0.02)
        text += capsys.readouterr().out
    warned.cluster.run(ROUND.replace("model", "other").replace("optimizer", "o"))
    job.cancel()
    assert "TrainingWarning" not in capsys.readouterr().out
    warned.cluster.output(cell=job._cell)
    assert capsys.readouterr().out.count("TrainingWarning") == 1


def test_a_visit_that_parts_the_replicas_is_noticed_in_the_job(warned, capsys):
    warned(WRAPPED + "stop = False")
    loop = "while not stop:\n    step(optimizer, model(mine[0])); time.sleep(0.01)"
    job = warned.cluster.submit(loop)
    warned.cluster.run("optimizer.param_groups[0]['lr'] /= 1 + rank")
    time.sleep(0.1)
    warned.cluster.run("stop = True")
    job.wait(60)
    assert "rates differ: 0.1 on rank 0, 0.05 on rank 1" in capsys.readouterr().out


def test_a_block_can_be_hidden(warned):
    hidden = "with nbdist.training.unwatched(), nbdist.training.unwatched():\n"
    for mistake in MISTAKES.values():
        assert warned(hidden + indented(mistake.code)) == []
    # Nor do its passes and calls hide a mistake around it.
    check = "model(shared[0]).sum().backward(); average(p.data.clone() for p in model.parameters())"
    loop = f"{hidden}    {check}\nstep(optimizer, model.module(x))"
    (warning,) = warned(f"{WRAPPED}for x in mine:\n{indented(loop)}")
    assert "goes round DDP" in warning


def test_only_the_rank_that_differs_is_named(warned):
    (warning,) = warned(MISTAKES["one rank loads"].code, n=4)
    assert "differs on rank 0, by" in warning
    (warning,) = warned(f"{WRAPPED}for x in shared:\n    step(optimizer, model(x + (rank < 3)))", 4)
    assert warning.startswith("The same batch goes to ranks 0-2,")


@pytest.mark.slow
def test_a_restart_is_no_mistake_and_a_later_one_is_seen(warned, capsys, tmp_path):
    warned(WRAPPED)
    loop = f"""import os
sampler = DistributedSampler(dataset)
for epoch in range(12):
    sampler.set_epoch(epoch)
    for x in DataLoader(dataset, 4, sampler=sampler):
        step(optimizer, model(x))
    if (epoch, rank) == (3, 1) and not os.path.exists("{tmp_path}/died"):
        open("{tmp_path}/died", "w").close()
        os._exit(1)
    if epoch == 9:
        optimizer.param_groups[0]["lr"] /= 1 + rank"""
    warned.cluster.run(loop, restarts=1)
    warned.cluster.snapshot(off=True)
    text = capsys.readouterr().out
    assert "Restart 1 of 1" in text and text.count("TrainingWarning") == 1, text
    assert "rates differ: 0.1 on rank 0, 0.05 on rank 1" in text
