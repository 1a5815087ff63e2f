"""What a resume leaves alone, what it refuses, and what a restore that fails leaves behind."""

import os
import signal
import textwrap
import threading

import pytest

import nbdist
from nbdist.ranksets import BadOption
from tests.long_runs import resuming
from tests.long_runs.support import set_up
from tests.long_runs.test_resuming import PLAIN
from tests.support.leaks import wait_until

LOOP = "for step in range(20):\n    learn(model, opt, *data[:4])\n"
BROKEN = """
class Broken:
    def __setstate__(self, state):
        raise KeyError("no way back")
bad = Broken(); bad.x = 1
"""


@pytest.mark.parametrize(
    ("before", "job", "message", "steps"),
    [
        (
            "import socket; held = {'line': socket.socket()}",
            f"{LOOP}    held",
            r"`held\['line'\]` cannot be kept .* `%%distributed --setup`",
            0,
        ),
        (BROKEN, f"{LOOP}bad", r"`bad` cannot be kept .*no way back", 0),
        (
            "import socket",
            f"def main():\n    line = socket.socket()\n{textwrap.indent(LOOP, '    ')}"
            "    line.close()\nmain()",
            "stopped at its first snapshot.* `line` cannot be kept",
            1,
        ),
        (
            "",
            f"def train(_):\n{textwrap.indent(LOOP, '    ')}list(map(train, [1]))",
            "Line 4 of the cell trains inside a built-in function.* `for` loop",
            1,
        ),
    ],
    ids=["socket", "unpickling", "local", "map"],
)
def test_what_cannot_be_resumed_is_refused_at_once(two, tmp_path, before, job, message, steps):
    resuming.prepare(two, tmp_path, textwrap.dedent(PLAIN) + before)
    with pytest.raises(BadOption, match=message):
        two.run(job, restarts=1)
    assert two.pull("ticks") == [steps] * 2
    two.run("%reset -f")


@pytest.mark.slow
def test_other_variables_stay_and_a_set_up_cell_makes_what_cannot_be_kept(start, tmp_path):
    ranks = start()
    with pytest.raises(BadOption, match="There is nothing to resume"):
        ranks.cluster.resume()
    before = "import socket; unused, notes, weights = socket.socket(), [1], [*model.parameters()]"
    resuming.prepare(ranks, tmp_path, f"{textwrap.dedent(PLAIN)}{before}\nport = 0", deaths=[10])
    ranks.run("line = socket.create_server(('127.0.0.1', port)); history = []", setup=True)
    ranks.run("history.append('plain')")
    job = ranks.background(
        "go = False\nwhile not go: nbdist.safe_point()\n"
        f"{LOOP}    history.append(line.fileno() > 0); nbdist.safe_point()",
        restarts=1,
    )
    ranks.run("go = 0")
    wait_until(lambda: ranks.happened("snapshot", "sealed") > 1)
    ranks.run("notes.append(2); later = rank; go = True")
    wait_until(lambda: ranks.heard.messages, 60)
    assert "Replayed set-up cell" in ranks.heard.text
    ranks.run("go = True")
    job.wait(60)
    assert ranks.pull("history") == [["plain", *[True] * 20]] * 2
    assert ranks.value("notes, 'later' in globals(), 'unused' in globals()") == [
        ([1, 2], True, True),
        ([1], False, False),
    ]
    assert ranks.value("weights[0] is model.module[0].weight") == [True, True]
    with pytest.raises(BadOption, match="would undo its work"):
        ranks.cluster.resume()


@pytest.mark.slow
def test_a_stopped_cell_goes_on_with_what_was_changed_until_it_is_outdated(two, tmp_path):
    job = f"def main():\n{textwrap.indent(LOOP, '    ')}try: main()\nfinally: ended = ticks"
    resuming.stop_at(two, tmp_path / "one", PLAIN, job, 5)
    two.run("opt.param_groups[0]['lr'] = 0; opt.param_groups[0]['weight_decay'] = 0")
    frozen = two.value("digest(*model.parameters())")
    two.cluster.resume(background=True).wait(60)
    assert two.value("digest(*model.parameters()), ended") == [(each, 20) for each in frozen]

    resuming.stop_at(two, tmp_path / "two", PLAIN, job, 5)
    two.cluster.free()
    with pytest.raises(BadOption, match=r"cannot go on: .* has dropped it"):
        two.cluster.resume()


@pytest.mark.slow
def test_a_restore_keeps_the_survivors_other_variables_and_a_stop_undoes_it(start, tmp_path):
    ranks, gate = start(), tmp_path / "gate"
    wait = f"while os.path.exists({str(gate)!r}): open({f'{gate}2'!r}, 'w'); time.sleep(0.01)"
    ranks.run(f"{set_up('fsdp')}history, best = [], 9\n{wait}", setup=True)
    ranks.train(2)
    ranks.snapshot()
    kept = ranks.state()
    ranks.run("history.append(1); best = 1; first = model")
    ranks.train(1)
    ranks.kill(1)
    gate.touch()

    def press_stop():
        wait_until((tmp_path / "gate2").exists, 60)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_stop).start()
    with pytest.raises(KeyboardInterrupt, match="Nothing was restored"):
        ranks.restore()
    ranks.run("assert model is first and (step, history) == (3, [1])", [0])
    ranks.run("assert 'model' not in globals()", [1])
    gate.unlink()
    ranks.restore()
    assert ranks.state() == kept
    assert ranks.value("history, best") == [([1], 1), ([], 9)]


def test_a_restore_that_an_object_refuses_changes_nothing(two):
    two.run("""
class Picky:
    value = refuses = 0
    def state_dict(self): return {"value": self.value}
    def load_state_dict(self, state):
        assert not (self.refuses and state["value"] == 0), "never"
        self.value = state["value"]
one, other, step = Picky(), Picky(), 0""")
    two.snapshot(["step", "one", "other"])
    two.run("one.value = other.value = step = 1; other.refuses = rank")
    with pytest.raises(BadOption, match="On rank 1: `other` does not take the state"):
        two.restore()
    assert two.value("step, one.value, other.value") == [(1, 1, 1)] * 2


def test_an_object_that_has_no_state_yet_takes_its_old_one(two):
    two.run("""
class Best:
    def state_dict(self): return {"loss": self.loss}
    def load_state_dict(self, state): self.loss = state["loss"]
best = Best(); best.loss = 3""")
    two.snapshot(["best"])
    two.run("best = Best()")
    two.restore()
    assert two.value("best.loss") == [3, 3]


@pytest.mark.slow
def test_a_sharded_average_goes_back_or_else_stays_as_it_is(two):
    two.run("""
from torch.distributed.fsdp import fully_shard
model = fully_shard(torch.nn.Linear(4, 4, device=device))
class Average:
    refuses = False
    def __init__(self):
        self.means = {name: torch.zeros_like(each) for name, each in model.named_parameters()}
    def state_dict(self): return self.means
    def load_state_dict(self, state):
        for name, mean in self.means.items():
            mean.copy_(state[name])
            assert not self.refuses or mean.to_local().all(), "never"
average, step = Average(), 0
look = lambda: [step, *(each.to_local().unique().item() for each in average.means.values())]""")
    two.snapshot(["step", "average"])
    two.run("step = 1; average.refuses = rank; [m.add_(rank + 1) for m in average.means.values()];")
    with pytest.raises(BadOption, match="On rank 1: `average` does not take the state"):
        two.restore()
    assert two.value("look()") == [[1, 1, 1], [1, 2, 2]]
    two.run("average.refuses = False")
    two.restore()
    assert two.value("look()") == [[0, 0, 0]] * 2


@pytest.mark.slow
def test_a_named_object_goes_back_whole(two):
    two.run("""
import torchmetrics
from accelerate.data_loader import prepare_data_loader
class Sharded(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.shard = torch.nn.Parameter(torch.ones(2))
        self.inner = torch.optim.Adam([self.shard])
class Container(torch.optim.Optimizer):
    def state_dict(self): return {"rate": self.param_groups[0]["lr"]}
    def load_state_dict(self, state): self.param_groups[0]["lr"] = state["rate"]
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2).requires_grad_(False))
model.register_buffer("seen", torch.zeros(1), persistent=False)
opt, zero = torch.optim.Adam(model[0].parameters()), Sharded(model.parameters())
many, metric = Container(model.parameters(), {"lr": 1}), torchmetrics.SumMetric()
loader = prepare_data_loader(torch.utils.data.DataLoader([1, 2]))
def change():
    model.seen += 1; metric.update(2); many.param_groups[0]["lr"] += 1; loader.iteration += 1
    zero.shard.sum().backward(); zero.inner.step(); model.train(not model.training)
def look():
    moments = zero.inner.state[zero.shard]["step"].item(), zero.shard.tolist()
    flags = model[0].training, model[1].weight.requires_grad, len(opt.param_groups)
    counts = model.seen.item(), metric.sum_value.item(), loader.iteration
    return counts, many.state_dict(), moments, flags
change()""")
    names, before = ["model", "opt", "zero", "many", "metric", "loader"], two.value("look()")
    two.snapshot(names)
    two.run("change(); opt.add_param_group({'params': model[1].requires_grad_().parameters()})")
    after = two.value("look()")
    two.restore()
    assert two.value("look()") == before
    two.run("change(); opt.add_param_group({'params': model[1].requires_grad_().parameters()})")
    two.snapshot(names)
    two.run("opt.param_groups.pop();")
    two.restore()
    assert two.value("look()[-1]") == [each[-1] for each in after]


@pytest.mark.slow
def test_zeros_optimiser_moves_to_another_number_of_ranks(start):
    ranks = start()
    zero = """
from torch.distributed.optim import ZeroRedundancyOptimizer
opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
def shares():
    state = opt.optim.state
    return {n: bits(state[p]["exp_avg"]) for n, p in model.named_parameters() if p in state}"""
    ranks.run(set_up("ddp") + zero, setup=True)
    ranks.train(3)
    ranks.snapshot()
    before = {name: bits for own in ranks.value("shares()") for name, bits in own.items()}
    ranks.restart(n=3)
    assert {name: bits for own in ranks.value("shares()") for name, bits in own.items()} == before
    assert len(before) == 4
    ranks.train(1)


def test_an_ordinary_error_after_a_resume_names_its_line(two, tmp_path):
    resuming.stop_at(two, tmp_path, PLAIN, f"{LOOP}    1 / (step - 10)", 5)
    with pytest.raises(nbdist.RankError, match=r"line 3\n\s+1 / \(step - 10\)\nZeroDivisionError"):
        two.cluster.resume()


def test_a_folder_holds_no_credentials_that_the_job_does_not_use(two, tmp_path):
    two.run("import os; os.environ['HUB_TOKEN'] = api_key = 'hush' * 2; plain = 'seen' * 2")
    two.snapshot([], folder=tmp_path)
    two.until_written()
    two.run("del os.environ['HUB_TOKEN']")
    written = b"".join(file.read_bytes() for file in tmp_path.glob("*/*"))
    assert b"seenseen" in written and b"hushhush" not in written
