"""Names in a visit: the halted frames' locals, and then the globals."""

import pytest

import nbdist
from nbdist.client import inspection
from nbdist.client.observer import Observer
from nbdist.protocol import tasks

MAIN = """\
size, result = "global", None
def global_size():
    return size
def epoch(model, opt, rate):
    for _ in range(3):
        model(torch.ones(64)).sum().backward()
        opt.param_groups[0]["lr"] = rate
        opt.step()
def main(size):
    model = torch.nn.Linear(64, 64)
    opt, going, rate, e = torch.optim.SGD(model.parameters(), 0.1), True, 0.1, "mine"
    def still_going():
        return going
    def finish():
        nonlocal going
        going = False
    while still_going():
        epoch(model, opt, rate)
    return size, e
result = main(7)
"""


@pytest.fixture
def job(two):
    return two.background(MAIN)


def test_show_pull_memory_and_help_reach_a_model_inside_main(two, job):
    assert two.pull("model", rank=0).weight.shape == (64, 64)
    assert two.pull("n=sum(size for _ in model.parameters())") == [14, 14]
    assert two.show("model.weight").summaries
    held = inspection.memory(two.session, [0], Observer())[0]
    assert any(each.path.startswith("model") for each in held.largest)
    (completions,) = two.session.assist(tasks.Assist("still_g", 7), [0])
    assert [text for _, _, text, _ in completions] == ["still_going"]


@pytest.mark.parametrize("ending", ["going = False", "finish()"])
def test_a_visit_reads_and_assigns_locals_and_leaves_globals_be(two, job, ending):
    two.run(
        "def twice(n=size): return [n + size for _ in 'a']\n"
        "class Sized: own = size\n"
        "seen = twice(), Sized.own, (lambda size: size)(1), [size for size in [size + 1]]\n"
        "seen += global_size(), eval('size')\n"
        "try: 1 / 0\nexcept Exception as e: pass"
    )
    assert two.pull("seen")[0] == ([14], 7, 1, [8], "global", 7)
    assert "rebound `size`" in two.run("size += 1").text
    two.cluster.push({"rate": 0.5})
    two.run(ending)
    job.wait(30)
    assert two.value("result, size, 'model' in dir()")[0] == ((8, "mine"), "global", False)


def test_a_hook_from_a_visit_still_reads_the_locals_afterwards(two, job):
    two.run("sizes = []; model.register_forward_hook(lambda *_: sizes.append(size));")
    two.until_step(two.session.cluster_status().background.steps + 2)
    assert set(two.pull("sizes")[0]) == {7}
    with pytest.raises(nbdist.RankError, match="NameError"):
        two.run("(lambda: absent)()")
    assert not job.done()
