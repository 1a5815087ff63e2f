"""`nbdist doctor --drill`: cause each kind of fault in real ranks, and check the recovery.

It takes the process's one current cluster and interrupts the process, so it needs one of its own.
"""

import io
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any

import nbdist
from nbdist.doctor.findings import Finding

_POLL_SECONDS = 0.02
_REPEAT_SECONDS = 5.0  # Recovery from an interrupt can hang too, and take another.
_MAX_OUTPUT_LINES = 30

_DEFINITIONS = """
import os, signal, time
from torch.nn.parallel import DistributedDataParallel

last = world_size - 1
kept = rank, torch.arange(1000.0, device=device) + rank
x = torch.ones(1000, device=device)
# In float64, which TF32 leaves alone, so that a GPU must agree with the CPU.
seeded = torch.Generator().manual_seed(0)
batches = torch.randn(world_size, 4, 16, dtype=torch.float64, generator=seeded)

def build():
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4)
    return torch.nn.Sequential(*layers).double()

def sum_is_right():
    totals = [torch.full((size,), rank + 1.0, device=device) for size in (1, 2**20)]
    for total in totals:
        dist.all_reduce(total)
    return all((total.cpu() == world_size * (world_size + 1) / 2).all() for total in totals)

def weights_are_right():
    pairs = zip(model.parameters(), reference.parameters())
    return all(torch.allclose(ours.cpu(), right, rtol=0, atol=1e-9) for ours, right in pairs)

def variables_are_right():
    same = kept[0] == rank and torch.equal(kept[1].cpu(), torch.arange(1000.0) + rank)
    return same and weights_are_right()

def step_is_right():
    for each, batch in ((model, batches[rank].to(device)), (reference, batches)):
        each.zero_grad()
        each(batch).square().mean().backward()
        with torch.no_grad():
            for parameter in each.parameters():
                parameter -= 0.1 * parameter.grad
    return weights_are_right()

def transfer_is_right():
    message = torch.full_like(x, 7.0 if rank == 0 else 0.0)
    if rank == 0:
        dist.send(message, last)
    if rank == last:
        dist.recv(message, 0)
    return rank != last or bool((message.cpu() == 7).all())
"""
_BUILD = "reference, model = build(), DistributedDataParallel(build().to(device))"
_HAND_OVER = """
reference, module = nbdist.broadcast_object((reference, model.module) if rank == 0 else None)
model = DistributedDataParallel(module)
"""
_CHECKS = {
    "sum": "sum_is_right()",
    "variables": "variables_are_right()",
    "DDP step": "step_is_right()",
    "transfer": "transfer_is_right()",
}


@dataclass(frozen=True)
class _Fault:
    """A cell in which the last rank is at fault, and the one error that it must end with."""

    name: str
    code: str
    error: type[BaseException]
    checks: tuple[str, ...] = ("sum", "variables", "DDP step")


# Each ends by reading a tensor, since on NCCL that is where the other ranks get stuck.
_FAULTS = (
    _Fault(
        "Raise",
        "loss = model(batches[rank].to(device)).sum()\n"
        "if rank == last: raise RuntimeError('This is a drill.')\n"
        "loss.backward(); loss.item();",
        nbdist.RankError,
    ),
    _Fault("Skip a call", "if rank != last: dist.all_reduce(x)\nx.tolist();", nbdist.MismatchError),
    _Fault(
        "Lone send",
        "if rank == 0: dist.send(x, last)\nx.tolist();",
        nbdist.MismatchError,
        tuple(_CHECKS),  # No earlier check makes a transfer: a pair's first is the hardest.
    ),
    _Fault(
        "Interrupt",
        "if rank == last: time.sleep(3600)\ndist.all_reduce(x); x.tolist();",
        KeyboardInterrupt,
    ),
    _Fault(
        "Die",
        "if rank == last: os.kill(os.getpid(), signal.SIGKILL)\ndist.all_reduce(x); x.tolist();",
        nbdist.RankDiedError,
    ),
)


class _Failure(Exception):
    """The ranks did not do what nbdist promises."""


def run(options: Mapping[str, Any], seconds: float) -> Iterator[Finding]:
    """One finding a step. `options` are those of `nbdist.start`, and `seconds` limits each step."""
    drill = _Drill(options, seconds)
    try:
        going = True
        for name, step in (("Start", drill.start), ("DDP step", drill.train)):
            yield (finding := drill.attempt(name, step) if going else _not_run(name))
            going = not finding.fatal
        damaged = False
        for fault in _FAULTS:
            if going and damaged:  # Fresh ranks, so that one failure does not pass for several.
                restart = drill.attempt("Restart", drill.restart)
                yield restart
                going = not restart.fatal
            step = partial(drill.cause, fault)
            yield (finding := drill.attempt(fault.name, step) if going else _not_run(fault.name))
            damaged = finding.fatal
    finally:
        if cluster := nbdist.current():
            cluster.stop()


def _not_run(name: str) -> Finding:
    return Finding(name, "not run", fatal=True)


class _Drill:
    """The steps, which the main thread runs. Each gives its line of the table, or raises."""

    cluster: nbdist.Cluster

    def __init__(self, options: Mapping[str, Any], seconds: float) -> None:
        self._options, self._seconds = options, seconds
        self._interrupted = False  # By us, during this step, and so not by the user.

    def attempt(self, name: str, step: Callable[[], str]) -> Finding:
        began, output = time.monotonic(), io.StringIO()
        problems: list[str] = []
        self._interrupted = False

        def overdue() -> bool:
            if not problems and time.monotonic() - began > self._seconds:
                stacks = cluster.stacks() if (cluster := nbdist.current()) else ""
                problems.append(f"still not done after {self._seconds:g} s\n{stacks}".strip())
            return bool(problems)

        try:
            with redirect_stdout(output), redirect_stderr(output), self._interrupting(overdue):
                text = step()
        except KeyboardInterrupt as error:
            if not self._interrupted:
                raise
            problems.append(_describe(error))
        except (_Failure, nbdist.DistributedError) as error:
            problems.append(_describe(error))
        if not problems:
            return Finding(name, f"{time.monotonic() - began:4.1f} s  {text}")
        if printed := output.getvalue().splitlines()[-_MAX_OUTPUT_LINES:]:
            problems += ["The last output:", *(f"  {line}" for line in printed)]
        return Finding(name, "\n".join(problems), fatal=True)

    def start(self) -> str:
        self.cluster = nbdist.start(**self._options)
        if len(self.cluster.status()) == 1:  # One GPU, which two ranks have to share.
            self.cluster.restart(n=2)
        ranks = self.cluster.status()
        devices = ", ".join(dict.fromkeys(rank.device for rank in ranks))
        notes = dict.fromkeys(rank.note for rank in ranks if rank.note)
        return "\n".join([f"{len(ranks)} ranks on {devices}, over {ranks[0].transport}", *notes])

    def train(self) -> str:
        self.cluster.run(_DEFINITIONS + _BUILD)
        return self._check("sum", "DDP step")

    def restart(self) -> str:
        self.cluster.restart()
        return f"fresh ranks; {self.train()}"

    def cause(self, fault: _Fault) -> str:
        last, expected = len(self.cluster.status()) - 1, fault.error.__name__

        def others_wait() -> bool:
            states = [rank.state for rank in self.cluster.status()]
            return fault.error is KeyboardInterrupt and states == ["waiting"] * last + ["running"]

        try:
            with self._interrupting(others_wait):
                self.cluster.run(fault.code)
        except (nbdist.DistributedError, KeyboardInterrupt) as error:
            if isinstance(error, KeyboardInterrupt) and not self._interrupted:
                raise
            if type(error) is not fault.error or getattr(error, "ranks", [last]) != [last]:
                text = f"expected {expected} from rank {last}, but got {_describe(error)}"
                raise _Failure(text) from None
            diagnosis = _describe(error)
        else:
            raise _Failure(f"expected {expected}, but the cell ended with no error")
        try:
            if fault.error is nbdist.RankDiedError:
                self._check("variables", ranks=list(range(last)))
                self.cluster.run(_DEFINITIONS, ranks=last)
                self.cluster.run(_HAND_OVER)
            return f"{expected}; {self._check(*fault.checks)}"
        except (_Failure, nbdist.DistributedError) as error:
            raise _Failure(f"{_describe(error)}\nThat was after {diagnosis}") from None

    def _check(self, *names: str, ranks: list[int] | None = None) -> str:
        ranks = ranks or [rank.rank for rank in self.cluster.status()]
        for name in names:
            self.cluster.run(f"right = {_CHECKS[name]}", ranks=ranks)
            if wrong := [f"rank {r}" for r in ranks if not self.cluster.pull("right", rank=r)]:
                raise _Failure(f"wrong {name} on {', '.join(wrong)}")
        return f"{', '.join(names)} right"

    @contextmanager
    def _interrupting(self, condition: Callable[[], bool]) -> Iterator[None]:
        """Press the stop button, from another thread, whenever the condition holds."""
        over = threading.Event()

        def watch() -> None:
            pause = _POLL_SECONDS
            while not over.wait(pause):
                if condition():
                    self._interrupted, pause = True, _REPEAT_SECONDS
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

        def between_cells(*_: object) -> None:
            if not self._interrupted:
                raise KeyboardInterrupt

        previous = signal.signal(signal.SIGINT, between_cells)
        # A daemon, since the user's own interrupt can come before anything has told it to end.
        watcher = threading.Thread(target=watch, name="nbdist-drill", daemon=True)
        try:
            watcher.start()
            yield
        finally:
            over.set()
            if watcher.is_alive():
                watcher.join()
            signal.signal(signal.SIGINT, previous)


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, _Failure) else f"{type(error).__name__}: {error}"
