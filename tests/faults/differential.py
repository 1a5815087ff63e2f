"""Notebooks with mistakes, against the same without: `python -m tests.faults.differential`.

After each error the rest of the cell is run again, as a user would. The run must end with the
oracle's bits, or else an error must have named what was lost. It uses only the public API.
"""

import argparse
import contextlib
import io
import os
import random
import re
import signal
import tempfile
import threading
from collections import Counter
from dataclasses import dataclass

from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import nbdist
from tests.faults import differential_visits

SAME_BITS = (
    0.8  # The least share of notebooks. In the others one rank runs on, and a loss is named.
)
LOSSES = re.compile(
    r"w(as|ere) dropped|now differ|those of .* differ|different (numbers|steps)|was cancelled"
    r"|was ended on|was re-formed on|cut short"
)
MISTAKES = {
    "typo": "typo",
    "typo after a call": "dist.barrier(); typo",
    "typo on one rank": "if rank == {rank}: typo",
    "skipped call": "if rank == {rank}: dist.all_reduce(ones(7), group={group})",
    "different call": "dist.all_reduce(ones(7 + (rank == {rank})), group={group})",
    "stop": "dist.barrier(); rank or os.kill(client, signal.SIGINT); time.sleep(60)",
}
SETUP = """
import gc, hashlib, os, signal, time, warnings
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard

warnings.simplefilter("ignore")
world, side, saver = None, dist.new_group(), dist.new_group(backend="gloo")
mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device.type)

def ones(size):
    return torch.ones(size, device=device)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, 2)
    def forward(self, x, skip=False):
        x = nn.functional.dropout(self.first(x).tanh(), 0.2)
        return self.last(x if skip else self.second(x).tanh())

def build(kind, hook, group):
    global net, model, optimizer, scheduler, average, scale, work, saving, loss, state
    torch.manual_seed(0)
    model = net = Net().to(device)
    if kind == "fsdp":
        for module in (net.first, net.second, net):
            fully_shard(module, mesh=mesh)
    else:
        options = {"find_unused_parameters": kind == "unused", "bucket_cap_mb": 0.0005}
        model = nn.parallel.DistributedDataParallel(net, process_group=group, **options)
        if hook == "fp16":
            model.register_comm_hook(group, default_hooks.fp16_compress_hook)
        if hook == "power":
            # On a GPU, torch's error feedback reads freed memory: see docs/faults.md.
            state = powerSGD_hook.PowerSGDState(
                group, 1, 2, min_compression_rate=1, use_error_feedback=device.type == "cpu"
            )
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    average, scale, work, saving, loss = torch.zeros(()), 1.0, None, None, None

def save(state):
    return dcp.async_save(state, checkpoint_id=folder, process_group=saver)

def sync(on):
    if model is net:
        model.set_requires_gradient_sync(on)
    else:
        model.require_backward_grad_sync = on

def forward(number, skip=False):
    torch.manual_seed(1000 * number + rank)
    return model(torch.randn(4, 6).to(device), skip).square().mean() * scale

def bits():
    tensors = [*net.parameters(), *(v for s in optimizer.state.values() for v in s.values())]
    own = [t.to_local() if hasattr(t, "to_local") else t for t in tensors]
    data = b"".join(t.detach().cpu().numpy().tobytes() for t in own)
    return hashlib.sha256(data).hexdigest(), scheduler.last_epoch, average.item()
"""


@dataclass(frozen=True)
class Notebook:
    kind: str
    hook: str | None
    group: str
    steps: tuple[tuple[int, frozenset[str]], ...]  # Micro-batches, and what else the step does.
    splits: frozenset[int]  # The statements that begin a cell.
    mistakes: tuple[tuple[int, str, int, str], ...]  # Before which statement, kind, rank, group.

    def statements(self):
        for step, (batches, extras) in enumerate(self.steps):
            if "call" in extras:
                yield "dist.all_reduce(part := ones(1) + rank, group=side); scale = part.item()"
            if self.kind == "unused":
                yield f"net.first.requires_grad_({'freeze' not in extras})"
            if "async" in extras:
                yield f"work = dist.all_reduce(part := ones(3) * {step}.5, async_op=True)"
            if "save" in extras:
                yield "saving and saving.result()"
                yield "saving = save({'x': ones(9).cpu()})"
            for batch in range(batches):
                skip = self.kind == "unused" and "skip" in extras and f"rank == {batch % 2}"
                yield f"sync({batch == batches - 1}); loss = forward({10 * step + batch}, {skip})"
                yield "loss.backward()"
            if "async" in extras:
                yield "work.wait(); scale = part[0].item()"
            yield from ("optimizer.step()", "scheduler.step()", "optimizer.zero_grad()")
        yield "saving and saving.result()"

    def cells(self, on_gpu):
        """Each a list of statements and mistakes."""
        statements = list(self.statements())
        mistakes = {at % len(statements): rest for at, *rest in self.mistakes}
        cells = [[]]
        for index, statement in enumerate(statements):
            if mistake := mistakes.get(index):
                cells[-1].append(tuple(mistake))
            # NCCL's calls return at once, so both ranks would run on, and a user not run it again.
            if index in self.splits or (on_gpu and mistake and "{group}" in MISTAKES[mistake[0]]):
                cells.append([])
            cells[-1].append(statement)
        return cells


EXTRAS = st.frozensets(st.sampled_from(["call", "async", "save", "freeze", "skip"]), max_size=3)
GROUPS = st.sampled_from(["world", "side"])
NOTEBOOKS = st.builds(
    Notebook,
    st.sampled_from(["ddp", "unused", "fsdp"]),
    st.sampled_from([None, "fp16", "power"]),
    GROUPS,
    st.lists(st.tuples(st.integers(1, 3), EXTRAS), min_size=1, max_size=4).map(tuple),
    st.frozensets(st.integers(1, 30), max_size=20),
    st.lists(
        st.tuples(st.integers(0, 40), st.sampled_from(list(MISTAKES)), st.integers(0, 1), GROUPS),
        min_size=1,
        max_size=2,
    ).map(tuple),
)


def text(lines):
    def line(each):
        return (
            each if isinstance(each, str) else MISTAKES[each[0]].format(rank=each[1], group=each[2])
        )

    return "\n".join(map(line, lines)) + "\npass"


def state(cluster):
    cluster.run("result = bits()")
    return cluster.pull("result")


def begin(cluster, notebook):
    cluster.run(f"build({notebook.kind!r}, {notebook.hook!r}, {notebook.group}); gc.collect(1);")


def play(cluster, notebook, on_gpu):
    """Gives how it ended."""
    cells = notebook.cells(on_gpu)
    begin(cluster, notebook)
    for cell in cells:
        cluster.run(text([line for line in cell if isinstance(line, str)]))
    oracle, named = state(cluster), False
    begin(cluster, notebook)
    for cell in cells:
        while mistakes := [index for index, line in enumerate(cell) if not isinstance(line, str)]:
            # A second mistake waits for the cell's next run.
            (kind, *_), end = cell[mistakes[0]], (mistakes[1:] or [None])[0]
            message = error_of(cluster, text(cell[:end]))
            runs_on = kind in ("typo on one rank", "skipped call") and cell[mistakes[0] + 1 : end]
            cell = cell[mistakes[0] + 1 :]
            if LOSSES.search(message):
                assert runs_on, f"This mistake cut short nobody's work:\n{message}"
                named = True
                break
        if named:
            return mend(cluster, notebook, message)
        cluster.run(text(cell))
    assert state(cluster) == oracle, "The weights differ, and no error said so."
    return "same bits"


def error_of(cluster, code):
    try:
        cluster.run(code)
    except (nbdist.DistributedError, KeyboardInterrupt) as error:
        return str(error)
    raise AssertionError(f"This cell succeeded:\n{code}")


def mend(cluster, notebook, message):
    """After a loss, what the message advises must leave a model that trains."""
    advice = re.findall(r"(?:with|catch up|steps \(.*\))[:.]\n((?:  .*\n?)+)", message)
    cluster.run("".join(line[2:] for line in "".join(advice).splitlines(True)) + "\npass")
    cluster.run("saving and saving.exception();")
    if "or build both again" in message:
        begin(cluster, notebook)
    cluster.run("sync(True); optimizer.zero_grad(); forward(99).backward(); optimizer.step()")
    ends = state(cluster)
    assert len({end[1] for end in ends}) == 1, f"The schedulers still differ:\n{message}"
    if notebook.kind != "fsdp":
        assert len(set(ends)) == 1, f"The replicas still differ:\n{message}"
    return "loss named"


@contextlib.contextmanager
def prepared(cluster):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        cluster.push({"folder": folder, "client": os.getpid()})
        cluster.run(SETUP)
        yield


def run_notebooks(cluster, count, number=0, shrink=True):
    """Gives how many ended each way. A failure shrinks to a small notebook, which is shown."""
    endings, on_gpu = Counter(), cluster.status()[0].transport == "nccl"
    phases = [Phase.generate, *[Phase.shrink] * shrink]

    @seed(number)
    @settings(
        max_examples=count,
        phases=phases,
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(NOTEBOOKS)
    def check(notebook):
        try:
            endings[play(cluster, notebook, on_gpu)] += 1
        except Exception as error:
            error.add_note("\n# ----\n".join(map(text, notebook.cells(on_gpu))))
            cluster.restart()
            cluster.push({"folder": folder, "client": os.getpid()})
            cluster.run(SETUP)
            raise

    with prepared(cluster):
        folder = cluster.pull("folder", rank=0)
        check()
    return endings


LOOP = """for step in range(step, last):
    for batch in range(batches):
        sync(batch == batches - 1); loss = forward(10 * step + batch); loss.backward()
    optimizer.step(); scheduler.step(); optimizer.zero_grad()
    average = 0.9 * average + 0.1 * loss.detach().cpu()
    if step == 1 and rank == 0 and last > 10**6: open(f"{folder}/training", "w").close()"""


def run_stops(cluster, count, number=0):
    """Stops training at random moments. Resumed, it must end as if it had not been stopped."""
    dice = random.Random(number)
    with prepared(cluster):
        flag = f"{cluster.pull('folder', rank=0)}/training"
        for _ in range(count):
            kind, delay = dice.choice(["ddp", "unused", "fsdp"]), dice.random() * 0.05
            start = f"build({kind!r}, None, None); step, batches = 0, {dice.randint(1, 2)}"
            over = threading.Event()

            def press(over=over, delay=delay):
                while not (os.path.exists(flag) or over.wait(0.002)):
                    continue
                if not over.wait(delay):
                    os.remove(flag)
                    os.kill(os.getpid(), signal.SIGINT)

            cluster.run(f"{start}; last = 10**9")
            (presser := threading.Thread(target=press)).start()
            try:
                message = error_of(cluster, LOOP)
            finally:
                over.set()
                presser.join()
            last = max(cluster.pull("step")) + 2
            cluster.run(f"last = {last}\n{LOOP}")
            resumed = state(cluster)
            cluster.run(f"{start}\n{LOOP}")
            assert resumed == state(cluster), f"{kind}, stopped before step {last - 2}:\n{message}"
    return count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--notebooks", type=int, default=2000)
    parser.add_argument("--stops", type=int, default=200)
    parser.add_argument("--visits", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--device", default="cpu")
    chosen = parser.parse_args()
    with nbdist.start(2, device=chosen.device, backend=chosen.backend) as running:
        if chosen.stops:
            print(f"{run_stops(running, chosen.stops, chosen.seed)} stops, all with the same bits")
        if chosen.visits:
            differential_visits.run(running, chosen.visits, chosen.seed)
            print(f"{chosen.visits} runs with visits and cancels, all with the same bits")
        if chosen.notebooks:
            found = run_notebooks(running, chosen.notebooks, chosen.seed)
            print(f"Notebooks: {dict(found)}")
            assert found["same bits"] >= SAME_BITS * found.total()
