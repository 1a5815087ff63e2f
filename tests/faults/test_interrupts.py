"""The stop button, timeouts and stacks."""

import os
import signal
import time

import pytest

from nbdist import DistributedError
from tests.faults.healthy import fails, press_stop, states, when
from tests.support.leaks import wait_until


def on_line(cluster, *lines):
    return lambda: (
        [rank.line.rpartition(" ")[2] for rank in cluster.status()] == list(map(str, lines))
    )


@pytest.mark.parametrize("presses", [1, 2])
def test_in_sleep_and_in_a_collective(cluster, presses):
    code = "if rank:\n    time.sleep(1000)\ndist.all_reduce(x); x.tolist()"
    with when(on_line(cluster, 3, 2), lambda: [press_stop() for _ in range(presses)]):
        message = fails(KeyboardInterrupt, cluster, code)
    first, second = message.splitlines()[1:3]
    assert first.startswith("  rank 0   line 3")
    assert first.endswith("interrupted in all_reduce")
    assert second.split() == ["rank", "1", "line", "2", "time.sleep(1000)", "interrupted"]


def test_a_client_that_was_held_up_in_its_wait_still_hears_the_button(cluster):
    """A signal handler that outlasts a wait's time limit stands in for a busy machine."""
    handled = []

    def hold_up_then_press():
        os.kill(os.getpid(), signal.SIGUSR1)
        wait_until(lambda: handled)
        press_stop()

    previous = signal.signal(signal.SIGUSR1, lambda *_: handled.append(time.sleep(0.1)))
    try:
        with when(on_line(cluster, 1, 1), hold_up_then_press):
            fails(KeyboardInterrupt, cluster, "time.sleep(20)")
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize(
    "loop",
    [
        "while True: dist.all_reduce(x); x.tolist()",
        "while True: dist.all_reduce(x, async_op=True).wait(); x.tolist()",
        "while True: print(end='\\r')",
        "import asyncio; await asyncio.sleep(1000)",
    ],
)
def test_a_timeout_reaches_every_rank(cluster, loop):
    message = fails(TimeoutError, cluster, loop, timeout=0.3)
    assert message.startswith("The cell ran past its 0.3 s.")
    assert message.endswith("keep their variables.")


STUBBORN = """while rank and not os.path.exists(gate):
    try: time.sleep(0.5)
    except BaseException: pass
dist.all_reduce(x)"""


@pytest.mark.slow
@pytest.mark.parametrize("way_out", ["wait", "replace"])
def test_a_rank_that_ignores_the_interrupt(cluster, tmp_path, way_out):
    cluster.push({"gate": str(tmp_path / "gate")})
    pids = [rank.pid for rank in cluster.status()]
    with when(lambda: cluster.status()[1].line.endswith("line 2"), press_stop):
        message = fails(KeyboardInterrupt, cluster, STUBBORN)
    assert "try: time.sleep(0.5)" in message
    assert "`%dist restart --ranks 1`" in message
    assert [rank.pid for rank in cluster.status()] == pids
    assert "not run" in fails(DistributedError, cluster, "keep = 0", [1])
    assert cluster.pull("keep", rank=0) == 41
    if way_out == "wait":
        (tmp_path / "gate").touch()
        wait_until(lambda: states(cluster) == ["idle", "idle"])
    else:
        cluster.restart(ranks=1)
        cluster.push({"keep": 41}, ranks=1)
        assert cluster.status()[0].pid == pids[0]


@pytest.mark.slow
def test_stacks_merge_and_reach_a_rank_that_holds_the_gil(healing, tmp_path):
    cluster, seen = healing(4), []
    os.mkfifo(tmp_path / "fifo")
    code = f"""import ctypes
def hog():
    while ctypes.PyDLL(None).open({bytes(tmp_path / "fifo")!r}, 0) < 0: pass
if rank == 3: hog()
dist.all_reduce(x); x.tolist()"""

    def look():
        seen.append(cluster.stacks())
        (tmp_path / "fifo").write_text("")

    with when(lambda: states(cluster) == ["waiting"] * 3 + ["unresponsive"], look):
        cluster.run(code)
    waiting, _, hogging = seen[0].partition("[3] running")
    assert waiting.startswith("[0-2] running")
    assert "line 5\n    dist.all_reduce(x)" in waiting
    assert "line 3, in hog\n    while ctypes" in hogging


@pytest.mark.slow
def test_a_stopped_rank_is_unresponsive_and_carries_on(cluster):
    pid = cluster.status()[1].pid
    with when(
        lambda: states(cluster) == ["waiting", "unresponsive"], lambda: os.kill(pid, signal.SIGCONT)
    ):
        cluster.run("if rank: os.kill(os.getpid(), signal.SIGSTOP)\ndist.all_reduce(x)")
    assert cluster.pull("x", rank=1).tolist() == [2] * 4


def test_an_interrupt_that_lands_in_a_finaliser_is_not_lost(cluster, capsys):
    code = """
class Slow:
    def __del__(self): time.sleep(20)
Slow()
time.sleep(20)"""
    message = fails(TimeoutError, cluster, code, timeout=0.3)
    assert message.endswith("keep their variables.") and "line 5" in message
    assert "Exception ignored" not in "".join(capsys.readouterr())


def test_only_an_object_that_an_interrupt_left_half_made_fails_quietly(cluster, capsys):
    code = """
class Careless:
    def __init__(self, seconds): time.sleep(seconds)
    def __del__(self): self.handle.close()
Careless(20)"""
    fails(TimeoutError, cluster, code, timeout=0.3)
    cluster.run("import gc; gc.collect();")
    assert "Exception ignored" not in "".join(capsys.readouterr())
    cluster.run("Careless(0);")
    assert "has no attribute 'handle'" in "".join(capsys.readouterr())
