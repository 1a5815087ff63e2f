"""No stop, timeout or signal destroys the only copy of trained state."""

import contextlib
import os
import signal
import stat
import time
from pathlib import Path

import psutil
import pytest

import nbdist
from nbdist import DistributedError, RankDiedError
from nbdist.cli import main
from nbdist.protocol import results
from nbdist.protocol.status import RESULT_DAYS, Result
from tests.long_runs.support import NAMES, STEP, TRAIN, Driver, set_up
from tests.support import leaks
from tests.support.processes import agent_of, coordinator_of, fork_server_of

LOADER = """
loader = torch.utils.data.DataLoader(range(10**6), num_workers=1)
def train(out):
    global step
    for _ in loader:
{}        with open(f"{{out}}/step{{rank}}", "a") as file:
            print(step, file=file)
        time.sleep(0.01)
""".format("".join(f"    {line}\n" for line in STEP.splitlines()))
HANDLER = """
import signal
told = []
signal.signal(signal.SIGTERM, lambda *_: told.append(1))
def save():
    time.sleep(1)
    open(f"{out}/saved{rank}", "w").write(str(len(told)))
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path / "home"))


@pytest.fixture
def named():
    """`named(name)` gives a driver of a new cluster, whose processes are in `everyone`."""
    drivers = []

    def new(name, **options):
        drivers.append(driver := Driver(nbdist.start(2, device="cpu", name=name, **options)))
        driver.everyone = [coordinator := coordinator_of(driver.cluster)]
        driver.everyone += coordinator.children(recursive=True)
        driver.run(set_up("ddp"), setup=True)
        return driver

    yield new
    for driver in drivers:
        if driver.everyone[0].is_running():
            with contextlib.suppress(ValueError, DistributedError):
                nbdist.attach(driver.session.name).stop(force=True)
        driver.session.stop()
        leaks.assert_all_end(driver.everyone)


def terminate(processes):
    for process in processes:
        process.send_signal(signal.SIGTERM)


@pytest.mark.slow
def test_a_stop_writes_the_latest_state_or_does_not_stop(start, tmp_path, capsys):
    driver, folder = start(2), tmp_path / "run"
    driver.run(set_up("fsdp"), setup=True)
    driver.snapshot(every=1000, folder=folder)
    driver.until_written()
    driver.train(3)
    folder.rename(tmp_path / "away")
    folder.touch()
    with pytest.raises(ValueError, match=r"(?s)not stopped.*since the snapshot.*force=True"):
        driver.cluster.stop()
    folder.unlink()
    (tmp_path / "away").rename(folder)
    log = tmp_path / "step"
    job = driver.background(
        f"limit = 10**9\n{TRAIN}    rank or open({str(log)!r}, 'w').write(str(step))"
    )
    driver.until_step(5)
    driver.cluster.stop()
    assert f"Wrote the latest state to {folder}" in capsys.readouterr().out
    with pytest.raises(DistributedError, match="ranks were stopped"):
        job.wait(10)

    driver = start(2)
    driver.restore(folder)
    assert driver.pull("step") == [int(log.read_text())] * 2
    driver.snapshot()
    driver.train(1)
    driver.cluster.stop()
    assert "With the ranks goes all that they have trained" in capsys.readouterr().out


@pytest.mark.slow
def test_a_named_run_leaves_its_result_before_it_idles_out(named, capsys):
    driver = named("overnight", idle_timeout=0.5)
    driver.train(4)
    driver.snapshot()
    driver.train(4)
    state = driver.state()
    driver.cluster.detach()
    leaks.assert_all_end(driver.everyone, 30)
    (result,) = results.listed("overnight")
    assert stat.S_IMODE(Path(result.folder).parent.stat().st_mode) == 0o700
    with pytest.raises(ValueError, match=f"no job for.*Its state is in {result.folder}.*restore"):
        nbdist.attach("overnight")
    assert main(["list"]) == 0 and f"restore --dir {result.folder}" in capsys.readouterr().out

    driver = named("overnight")
    assert result.folder in capsys.readouterr().err
    driver.restore(result.folder)
    assert driver.state() == state


@pytest.mark.slow
@pytest.mark.parametrize("whom", ["everyone", "coordinator", "agent", "fork server"])
@pytest.mark.long_if(when=lambda whom: whom != "everyone")
def test_sigterm_leaves_a_snapshot_from_a_safe_point(named, tmp_path, whom):
    driver = named("preempted")
    driver.run(LOADER, setup=True)
    driver.snapshot(every=1000)
    job = driver.background(f"train({str(tmp_path)!r})")
    driver.until_step(10)
    coordinator, cluster = driver.everyone[0], driver.cluster
    below = coordinator.children(recursive=True)
    assert len(below) >= 6
    chosen = {"agent": [agent_of(cluster)], "fork server": [fork_server_of(cluster)]}
    terminate((chosen | {"everyone": [*below[::-1], coordinator]}).get(whom, [coordinator]))
    leaks.assert_all_end(below, 20)
    with pytest.raises(DistributedError):
        job.wait(20)
    (result,) = results.listed("preempted")
    assert f"last snapshot was written. Its state is in {result.folder}" in driver.heard.text
    assert result.resumable
    if whom not in chosen:
        leaks.assert_all_end([coordinator])
        memory = f"nbdist-snapshots-{Path(result.folder).name}"
        assert memory not in Path("/proc/net/unix").read_text()

    driver = named("next")
    driver.restore(result.folder)
    assert 10 <= driver.pull("step", rank=0) <= int((tmp_path / "step0").read_text().split()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("whom", ["everyone, in a loop", "the coordinator, between cells"])
def test_the_users_handler_runs_once_and_has_time_to_save(start, tmp_path, whom):
    driver = start(2)
    driver.run(f"{set_up('ddp')}out = {str(tmp_path)!r}{HANDLER}")
    coordinator = coordinator_of(driver.cluster)
    everyone = [coordinator, *coordinator.children(recursive=True)]
    if whom.startswith("everyone"):
        agreed = "flag = torch.tensor(len(told)); dist.all_reduce(flag)"
        driver.background(f"while True:\n{STEP}    {agreed}\n    if flag: save(); break")
        driver.until_step(3)
        terminate(everyone)
    else:
        driver.run("signal.signal(signal.SIGTERM, lambda *_: (told.append(1), save()));")
        terminate([coordinator])
    leaks.assert_all_end(everyone, 15)
    assert [(tmp_path / f"saved{rank}").read_text() for rank in (0, 1)] == ["1", "1"]


@pytest.mark.slow
def test_sigterm_to_one_rank_ends_only_that_and_an_idle_cluster_ends_at_once(start):
    driver = start(2)
    driver.run(
        """import multiprocessing, time
for _ in range(20):  # A rank's own children still end when they are told to.
    child = multiprocessing.Process(target=time.sleep, args=(60,))
    child.start(); child.terminate(); child.join(10)
    assert child.exitcode == -15
batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1)); next(batches)
(worker,) = batches._workers
time.sleep(0.5); del batches; worker.join(3)
assert worker.exitcode == 0
keep = 7"""
    )
    with pytest.raises(RankDiedError, match="rank 1 was killed by SIGTERM"):
        driver.run("import os; rank and os.kill(os.getpid(), 15); rank and time.sleep(20)")
    assert driver.pull("keep", rank=0) == 7
    coordinator = coordinator_of(driver.cluster)
    everyone = [coordinator, *coordinator.children(recursive=True)]
    terminate(everyone)
    leaks.assert_all_end(everyone, 3)
    assert not results.listed()


@pytest.mark.slow
@pytest.mark.long
def test_sigterm_to_one_rank_of_a_job_that_may_restart_costs_few_steps(start):
    driver = start(2)
    driver.run(set_up("ddp"), setup=True)
    driver.snapshot(NAMES, every=1000)
    job = driver.background(f"{TRAIN}    time.sleep(0.05)", restarts=1)
    driver.until_step(60)
    terminate([psutil.Process(driver.cluster.status()[1].pid)])
    leaks.wait_until(lambda: "repeats" in driver.heard.text, 60, "the restart")
    job.cancel()
    assert int(driver.heard.text.split("repeats ")[1].split()[0]) < 50


def test_the_place_for_results_is_bounded_in_size_and_age(monkeypatch):
    folder = Path(results.prepare("old"))
    folder.mkdir()
    (folder / "data").write_bytes(bytes(2048))
    results.note("old", Result("run", str(folder), time.time(), 2, "a SIGTERM", False, True))
    monkeypatch.setenv("NBDIST_RESULTS_GIB", str(2**-20))
    with pytest.raises(OSError, match=r"is at its bound.*NBDIST_RESULTS_GIB"):
        results.prepare("new")
    assert [each.folder for each in results.listed("run")] == [str(folder)]
    for entry in results.place().iterdir():
        os.utime(entry, (0, time.time() - RESULT_DAYS * 86400 - 1))
    assert results.prepare("new") and not list(results.place().iterdir())


@pytest.mark.slow
@pytest.mark.long
def test_sigterm_to_a_worker_alone_ends_it_after_a_snapshot_and_its_grace(start, tmp_path):
    driver = start(2)
    driver.run(set_up("ddp") + LOADER, setup=True)
    driver.snapshot(every=1000, folder=tmp_path / "run")
    job = driver.background(f"train({str(tmp_path)!r})")
    driver.until_step(5)
    terminate(workers := psutil.Process(driver.cluster.status()[0].pid).children())
    leaks.wait_until(lambda: "last snapshot was written" in driver.heard.text)
    assert not job.done() and len(workers) == 1
    with pytest.raises(DistributedError, match="DataLoader worker"):
        job.wait(45)
