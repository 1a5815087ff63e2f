"""Breakpoints belong to one client of a named cluster."""

import pytest

import nbdist
from nbdist.client.cluster import Cluster
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.protocol.debugging import Breakpoints, SetBreakpoints
from tests.support.leaks import wait_until


@pytest.mark.slow
def test_they_stop_no_other_client_and_go_with_their_own(tmp_path):
    (file := tmp_path / "marked.py").write_text("def answer():\n    return 42\n")
    code = f"import runpy; x = runpy.run_path({str(file)!r})['answer']()"
    cluster = nbdist.start(2, device="cpu", name="debugged")
    debugging = Session(None, Observer(), "debugged")
    debugging.tell(SetBreakpoints(Breakpoints({str(file): [{"line": 2}]})))
    debugging.status()
    cluster.run(code)
    Cluster(debugging).submit(f"{code} + 1")
    wait_until(lambda: {rank.state for rank in cluster.status()} == {"paused"}, 60, "a pause")
    debugging.detach()
    wait_until(lambda: {rank.state for rank in cluster.status()} == {"idle"}, 60, "the job's end")
    assert cluster.pull("x") == [43, 43]
