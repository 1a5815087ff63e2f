"""Runs on real ranks: through a death, a folder, another cluster, a script and the magics."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.long_runs.conftest import CPU_AND_GPU
from tests.runs.model import Model
from tests.support.leaks import wait_until

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[1] / "released"
SWEEP = """
import os, signal
for rate in (1, 2, 3):
    nbdist.new_run(f"lr={rate}")
    for step in range(4):
        loss = torch.tensor(10.0 * rate + step + rank, device=device)
        nbdist.log(loss=loss, lr=rate)
        if (rate, step, rank) == (2, 2, 1) and not os.path.exists(DIED):
            open(DIED, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        dist.all_reduce(loss)
        nbdist.safe_point()
"""
LINES = {f"lr={rate}": [10 * rate + step + 0.5 for step in range(4)] for rate in (1, 2, 3)}


def lines(cluster):
    model = Model()
    model.ask = cluster._session.ask
    return model.lines()


@pytest.mark.long_if(when=lambda options: options == "gpu")
@CPU_AND_GPU
def test_a_sweep_outlives_a_death_and_comes_back_from_its_folder(start, tmp_path):
    driver = start()
    driver.run("nbdist.new_run('set-up')", setup=True)
    driver.run(f"DIED = {str(tmp_path / 'died')!r}")
    assert "Restart 1 of 1" in driver.run(SWEEP, restarts=1).text
    assert lines(driver.cluster) == LINES
    driver.snapshot(["step"], folder=tmp_path / "kept")
    driver.until_written()
    rows = driver.cluster.metrics()
    driver.cluster.stop()

    driver = start(1)
    driver.restore(tmp_path / "kept")
    assert driver.cluster.metrics() == rows
    driver.run("nbdist.log(loss=7)")
    assert lines(driver.cluster) == LINES | {"lr=3": [*LINES["lr=3"], 7]}


@pytest.mark.long
def test_a_resume_on_another_cluster_goes_on_with_its_run(start, tmp_path):
    driver, died, enough = start(), tmp_path / "died", str(tmp_path / "enough")
    died.touch()
    driver.run(f"DIED = {str(died)!r}")
    waits = f"while (rate, step) == (2, 1) and not os.path.exists({enough!r}): nbdist.safe_point()"
    driver.background(f"{SWEEP}        {waits}")
    wait_until(lambda: len(driver.cluster.metrics()) == 12)
    driver.snapshot([], every=600, folder=tmp_path / "kept")
    driver.until_written()
    driver.cluster.stop(force=True)
    Path(enough).touch()
    cluster = start().cluster
    cluster.resume(tmp_path / "kept")
    assert lines(cluster) == LINES and len(cluster.metrics()) == 24


@pytest.mark.long
def test_a_scripts_runs_are_in_its_folder(tmp_path):
    head = "import torch, nbdist, torch.distributed as dist\ndist.init_process_group('gloo')\n"
    names = "rank, device, DIED = dist.get_rank(), 'cpu', 'died'"
    tail = "while not os.path.exists('enough'): nbdist.safe_point()"
    (tmp_path / "sweep.py").write_text(head + names + SWEEP + tail)
    flags = ["--nproc-per-node=2", "--snapshot-dir=kept", "--snapshot-every=0.5", "--restarts=1"]

    def kept():
        model = Model()
        with suppress(OSError, ValueError):  # None has been written, or it has been replaced.
            last = max(tmp_path.glob("kept/*/nbdist.json"), key=lambda file: file.stat().st_mtime)
            model.metrics.load(last.with_name("metrics.bin").read_bytes())
        return model.lines()

    command = [sys.executable, "-m", "nbdist", "run", *flags, "sweep.py"]
    with subprocess.Popen(command, cwd=tmp_path) as script:
        try:
            wait_until(lambda: kept() == LINES, 90)
        finally:
            (tmp_path / "enough").touch()
    assert script.returncode == 0 and (tmp_path / "died").exists()


def test_the_first_format_opens():
    model = Model()
    bookmark = model.metrics.load((SAMPLES / "metrics-1.bin").read_bytes())
    assert model.lines() == {"lr=1": [0.5, 1.5], "run-2": [3, 4]}
    assert [curve.mean.tolist() for curve in model.series()["run-2"].undone()] == [[9]]
    assert "■ snapshot" in model.chart().html()
    model.metrics.rewind(bookmark, 2, resumes=True)
    model.go_on(lambda rank: rank.log(2, loss=5))
    assert model.lines()["run-2"] == [3, 4, 5]


def test_the_magic(notebook, tmp_path):
    notebook.ok("%dist stop")
    for loss in (1, 2, 3):
        notebook.ok(f"%%distributed\nfor step in range(3): nbdist.log(step, loss={loss})")
    rows = [line.split()[:2] for line in notebook.ok("%dist metrics").text.splitlines()]
    assert rows[2:5] == [["run-1", "1"], ["run-2", "2"], ["run-3", "3"]]
    assert "Choose among run-1, run-2, run-3" in str(notebook.run("%dist metrics 4").outputs)
    said = notebook.ok(f"%dist metrics 1 run-2 --save {tmp_path}/m.csv --clear").text
    assert said == f"Saved 12 rows of 2 runs to {tmp_path}/m.csv.\nCleared 2 runs."
    assert notebook.ok("%dist metrics").text.startswith("Run run-3\nloss: 3 at step 2")
    notebook.ok("%dist stop")
