"""A bug anywhere in the coordinator's handling of a job costs that job, and not the cluster."""

import sys
from pathlib import Path

from nbdist import coordinator
from nbdist.protocol import requests
from tests.coordinator.fake_cluster import FakeCluster

FOLDER = str(Path(coordinator.__file__).parent)
# The guards themselves, and what carries a request to them and its answer back.
OUTERMOST = {"handle", "_guarded", "_resume", "_apply", "_from_client", "_reply", "_send"}


def use(fake):
    """A job with visits, snapshots, a prompt and a fault, which is then cancelled."""
    asked = [fake.submit("a", requests.TakeSnapshot(["weights"], 0.3, "folder"))]
    asked.append(fake.cell("a", "train train", background=True))
    asked += [fake.cell("a", "print barrier"), fake.submit("a", requests.Restore())]
    fake.wait(1.5)
    asked += [fake.send("a", requests.GetStacks([0])), fake.send("a", requests.GetSnapshots())]
    asked.append(fake.cell("a", "input ok", timeout=0.3))
    fake.wait(1)
    for _ in range(2):
        for request in asked:
            fake.cancel(request)
        fake.wait(0.4)
    return asked


def run(culprit=None):
    """Raise in the first call of one function. Give the cluster, and every function called."""
    fake, called, pending = FakeCluster(), {}, [culprit]

    def on_call(frame, event, _):
        code = frame.f_code
        if code.co_filename.startswith(FOLDER) and code.co_name not in OUTERMOST:
            called[code] = None
            if code is pending[0]:
                pending[0] = None
                raise ZeroDivisionError

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        asked = use(fake)
    finally:
        sys.settrace(earlier)
    return fake, asked, list(called)


def test_a_bug_in_any_function_leaves_the_ranks_and_answers_every_client():
    functions = [code for code in run()[2] if not code.co_name.startswith("<")]
    assert len(functions) > 120
    for culprit in functions:
        fake, asked, _ = run(culprit)
        where = f"{culprit.co_qualname} in {Path(culprit.co_filename).name}"
        assert "internal error" in [e.change for e in fake.cluster.history.events(False)], where
        fake.wait(0.5)
        assert [len(fake.heard(each, requests.Done)) for each in asked] == [1] * len(asked), where
        assert fake.finish(fake.cell("a", "barrier barrier")).error is None, where
        assert [rank.engine for rank in fake.cluster.ranks] == ["rank0-1", "rank1-2"], where
