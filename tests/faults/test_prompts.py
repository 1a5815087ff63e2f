"""No prompt can jam a rank: the stop button and `q` end the cell, whoever asked."""

import pytest

import nbdist
from nbdist.client.observer import Observer
from tests.support.leaks import wait_until


class Typist(Observer):
    """Gives these answers in turn."""

    def __init__(self, *answers):
        self.answers, self.prompts = list(answers), []

    def ask(self, prompt, password):
        self.prompts.append(prompt)
        return self.answers.pop(0)


def works(cluster):
    assert cluster.call(lambda: nbdist.all_gather_object(1)) == [[1, 1]] * 2


@pytest.mark.parametrize(
    "code",
    [
        "breakpoint()",
        "import pdb; pdb.set_trace()",
        "dist.breakpoint()",
        "from IPython.core.debugger import set_trace; set_trace()",
        "import code; code.interact()",
        "while True:\n    try: input()\n    except (KeyboardInterrupt, Exception): pass",
    ],
)
def test_stop_ends_a_cell_at_any_prompt(ranks, code):
    cluster = ranks(2)
    job = cluster.submit(f"after = False\n{code}\nafter = True")
    wait_until(lambda: cluster._session.cluster_status().job.prompts)
    job.cancel()
    assert [rank.state for rank in cluster.status()] == ["idle"] * 2
    assert cluster.pull("after", rank=0) is False
    works(cluster)


@pytest.mark.parametrize("delay", [0, 0.5])
def test_q_on_one_rank_ends_the_cell(ranks, delay):
    cluster, typist = ranks(2), Typist("q")
    code = f"import time; time.sleep(rank * {delay})\nbreakpoint()\nx = 1"
    with pytest.raises(nbdist.RankError, match="you quit the debugger"):
        cluster._session.run_cell(code, range(2), typist)
    assert len(typist.prompts) == 1
    works(cluster)


def test_a_cell_that_catches_the_stop_can_still_ask(ranks):
    cluster, typist = ranks(2), Typist("yes")
    code = (
        "import time\ntry: time.sleep(60)\nexcept KeyboardInterrupt: save = rank or input('Save?')"
    )
    with pytest.raises(TimeoutError):
        cluster._session.run_cell(code, range(2), typist, timeout=0.3)
    assert cluster.pull("save") == ["yes", 1]
