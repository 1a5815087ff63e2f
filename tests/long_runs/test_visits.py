"""Cells that run while a job does."""

import threading

import pytest

import nbdist
from nbdist.client import inspection, jobs
from nbdist.client.observer import Observer
from nbdist.ranksets import BadOption
from tests.long_runs.conftest import CPU_AND_GPU
from tests.long_runs.support import STEP, TRAIN, Heard, set_up
from tests.support.leaks import wait_until

COUNT = "n, going = 0, True\nwhile going:\n    n += 1\n    nbdist.safe_point()\n"


def finish(driver, job):
    """Its state at the end, and that of a run of as many steps that nothing has disturbed."""
    driver.run("limit = step + 3")
    job.wait(60)
    return driver.state()


def undisturbed(driver, kind, steps):
    driver.run(set_up(kind))
    driver.train(steps)
    return driver.state()


@CPU_AND_GPU
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.slow
def test_visits_that_read_or_fail_leave_the_bits_alone(two, kind):
    two.run(set_up(kind))
    job = two.background(TRAIN)
    first, second = two.pull("step")
    assert first == second > 0

    two.run("model(torch.randn(2, 6, device=device)); random.random(); np.random.rand()")
    heard = two.run("model.eval()\nwith torch.no_grad(): model(torch.ones(1, 6, device=device))")
    assert "back in the train or eval mode" in "".join(heard.printed)
    two.cluster.push({"gift": torch_range()})
    assert two.value("nbdist.all_gather_object(int(gift.sum()))") == [[6, 6]] * 2
    assert inspection.show(two.session, "model", range(2), Observer())
    with pytest.raises(nbdist.RankError, match="NameError"):
        two.run("modle")
    with pytest.raises(nbdist.MismatchError, match="rank 1"):
        two.run("if rank == 0: dist.all_reduce(torch.ones(1, device=device))")
    with pytest.raises(TimeoutError, match="ran past its 2 s"):
        two.run("time.sleep(100)", timeout=2)

    assert not job.done()
    state = finish(two, job)
    assert state == undisturbed(two, kind, state[0][2])


def torch_range():
    import torch

    return torch.arange(4)


def test_a_visit_steers_the_job(two):
    two.run(set_up("ddp"))
    job = two.background(TRAIN)
    two.run("opt.param_groups[0]['lr'] = 0.0; before = bits(*model.parameters()); limit = step + 5")
    job.wait(60)
    assert two.value("bits(*model.parameters()) == before") == [True, True]


def test_a_forward_pass_leaves_running_statistics_alone(two):
    two.run("norm = torch.nn.BatchNorm1d(3)")
    two.background(COUNT)
    two.run("norm(torch.randn(8, 3) + 5)")
    assert two.value("norm.running_mean.tolist(), int(norm.num_batches_tracked)")[0] == ([0] * 3, 0)
    assert two.value("nbdist.all_gather_object(n)[0] == n") == [True, True]


def test_a_visit_is_outside_the_jobs_contexts_and_can_await(two):
    job = two.background(
        "import asyncio, contextlib, io\n"
        "with torch.inference_mode(), torch.autocast('cpu'), "
        "contextlib.redirect_stdout(io.StringIO()) as own:\n"
        + "".join(f"    {line}\n" for line in COUNT.splitlines())
        + "    after = torch.is_inference_mode_enabled(), torch.is_autocast_enabled('cpu')\n"
        "await asyncio.sleep(0)"
    )
    code = (
        "await asyncio.sleep(0.01)\nw = torch.ones(2, 2, requires_grad=True)\nprint((w @ w).dtype)"
    )
    assert two.run(f"{code}\n(w @ w).sum().backward()").printed == ["torch.float32\n"] * 2
    with pytest.raises(TimeoutError):
        two.run("await asyncio.sleep(100)", timeout=1)
    two.run("going = False")
    job.wait(30)
    assert two.value("after, own.getvalue()") == [((True, True), "")] * 2


@pytest.mark.slow
def test_output_stays_with_its_own_cell(two):
    job = two.background(f"print('before')\n{COUNT}print('after')\n1 / rank")
    for _ in range(105):  # More than the coordinator and the client keep.
        two.run("pass")
    assert two.run("print('visit'); going = False").printed == ["visit\n"] * 2
    with pytest.raises(nbdist.RankError, match="rank 0 raised ZeroDivisionError"):
        job.wait(30)
    assert two.heard.printed == ["before\n"] * 2 + ["after\n"] * 2
    assert "has ended with RankError. `%dist wait` shows it" in two.run("pass").text
    assert two.run("pass").text == ""
    with pytest.raises(nbdist.RankError, match="ZeroDivisionError"):
        jobs.wait(two.session, heard := Heard())
    assert heard.printed == two.heard.printed


def test_cancel_stops_at_a_safe_point_and_the_run_can_go_on(two):
    two.run(set_up("fsdp"))
    job = two.background(TRAIN)
    two.pull("step")
    with pytest.raises(TimeoutError, match="still running"):
        job.wait(0.01)
    job.cancel()
    assert job.done()
    with pytest.raises(nbdist.DistributedError, match="cancelled"):
        job.wait()
    two.train(2)
    state = two.state()
    assert state == undisturbed(two, "fsdp", state[0][2])


def test_a_visit_may_train_and_be_stopped_at_its_own_safe_point(two):
    two.run(set_up("ddp"))
    job = two.background(TRAIN)
    with pytest.raises(TimeoutError) as raised:
        two.run(f"while True:\n{STEP}", timeout=1)
    assert "not a safe point" not in str(raised.value)
    first, second = finish(two, job)
    assert first == second


@pytest.mark.parametrize("flag", ["background", "setup"])
def test_a_second_job_is_refused(two, flag):
    job = two.background(COUNT)
    with pytest.raises(BadOption, match=f"running in the background, and no --{flag} cell"):
        two.run("ran = True", **{flag: True})
    assert two.value("'ran' in dir()") == [False, False]
    assert not job.done()


def test_a_job_with_no_safe_point_says_how_to_add_one(two):
    job = two.background("import time\nwhile True: time.sleep(0.01)")
    with pytest.raises(nbdist.DistributedError, match=r"no safe point in .*nbdist.safe_point\(\)"):
        two.run("ran = True", timeout=0.5)
    job.cancel()
    assert two.value("'ran' in dir()") == [False, False]


@pytest.mark.parametrize(
    ("loop", "why"),
    [
        ("if rank: nbdist.safe_point()\n    dist.barrier()", "while rank 1 stood at one, rank 0"),
        (
            "start = lambda: dist.all_reduce(torch.ones(1), async_op=True)\n"
            "    early = rank or start()\n    nbdist.safe_point()\n"
            "    (start() if rank else early).wait()",
            "a call still waits for its match",
        ),
    ],
)
def test_a_job_that_cannot_be_paused_says_why_and_goes_on(two, loop, why):
    job = two.background(f"while True:\n    {loop}")
    with pytest.raises(nbdist.DistributedError, match=why):
        two.run("pass")
    steps = two.session.cluster_status().background.steps
    two.until_step(steps + 10)
    assert not job.done()


def test_a_loop_that_has_counted_to_its_end_is_not_paused(two):
    """There `i` would name a step that is done, and a snapshot would repeat it."""
    two.run(set_up("plain"))
    two.background(f"while True:\n  for i in range(1):\n    done = False\n{STEP}    done = True")
    with pytest.raises(nbdist.DistributedError, match="no safe point"):
        two.run("pass", timeout=1)


def test_a_rank_that_dies_in_a_visit_ends_the_job_too(two):
    job = two.background(COUNT)
    with pytest.raises(nbdist.RankDiedError):
        two.run("import os\nif rank: os._exit(3)")
    with pytest.raises(nbdist.RankDiedError, match=r"rank 1 .*3") as raised:
        job.wait(30)
    assert "rank 0 keeps its variables" in str(raised.value)
    assert two.value("'n' in dir(), nbdist.all_gather_object(rank)") == [
        (True, [0, 1]),
        (False, [0, 1]),
    ]


def test_a_restart_ends_the_job(two):
    job = two.cluster.submit(COUNT)
    two.cluster.restart()
    wait_until(job.done)
    assert two.value("'n' in dir()") == [False, False]


def test_visits_from_many_threads_each_find_the_ranks_at_one_step(two):
    job, seen = two.background(COUNT), []
    threads = [
        threading.Thread(target=lambda: seen.extend(two.pull("n") for _ in range(10)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 40
    assert all(first == second for first, second in seen)
    assert not job.done()


def test_a_cancel_after_a_refused_visit_lands_at_a_safe_point(two):
    two.run(set_up("ddp"))
    for _ in range(3):
        job = two.background(f"while True:\n{STEP}    time.sleep(0.1 + 0.05 * rank)")
        with pytest.raises(nbdist.DistributedError, match="no safe point"):
            two.run("pass", timeout=0.03)
        two.until_step(3)
        job.cancel()
        with pytest.raises(nbdist.DistributedError, match="at a safe point"):
            job.wait()
        first, second = two.state()
        assert first == second


def test_a_halted_job_is_cancelled_where_it_stands(two):
    job = two.background(COUNT)
    with two.session.transaction():
        two.run("halted_at = n")
        cancelling = threading.Thread(target=job.cancel)
        cancelling.start()
        cancelling.join()
    assert two.value("n - halted_at") == [0, 0]


@CPU_AND_GPU
@pytest.mark.slow
def test_the_timeline_during_a_job_has_its_latest_calls(two):
    """It needs no safe point, and leaves out the calls of visits."""
    two.run("import time; x = torch.ones(1, device=device); marked = True")
    two.background(
        "while True:\n    dist.all_reduce(x); time.sleep(0.01)\n    if marked: nbdist.safe_point()"
    )
    two.run("dist.broadcast(x, 0); marked = False", trace=False)
    earlier = two.session.traces()
    wait_until(lambda: len(two.session.traces()[0].spans) > len(earlier[0].spans))
    assert [trace.rank for trace in earlier] == [0, 1]
    assert {span.signature.name for trace in earlier for span in trace.spans} == {"all_reduce"}
