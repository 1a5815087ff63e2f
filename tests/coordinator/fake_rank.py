"""A make-believe rank: it answers the coordinator as a real one does, and runs no code.

A cell's code is a word for each rank: ok, raise, barrier (waits for all), sleep (until it is
interrupted), deaf (ignores that too), save (catches the first press), train (has safe points),
plod (has one every 1.5 s), stall (trains, but reaches none), input, print or die.
"""

import pickle
from collections import deque
from dataclasses import dataclass, replace

from nbdist.coordinator import events
from nbdist.protocol import checkpoints, control, tasks
from nbdist.protocol.models import Inventory
from nbdist.protocol.reports import WORLD, Entry, GroupReport, Report, SafePoint, Signature

STEP_SECONDS = {"train": 0.05, "plod": 1.5}
TRAINING = ("train", "plod", "stall")
INTERRUPTIBLE = ("sleep", "input", "save", *TRAINING)


@dataclass
class Loop:
    """A cell's training loop."""

    word: str
    task: int
    steps: int = 0
    next_at: float = 0.0
    at_safe_point: bool = False
    standing: bool = False  # It has said so.


class FakeRank:
    """`world` is the FakeCluster that it runs in."""

    def __init__(self, world, order, agent):
        self.world, self.order, self.agent = world, order, agent
        self.inbox = deque()
        self.doing, self.task, self.ending = None, 0, "ok"
        self.serial = self.probe = self.generation = self.issued = self.called_in = 0
        self.interrupted = self.press = 0
        self.aborted_through = -1
        self.left_in_call = False
        self.last_report = None
        self.cells = []
        self.loop = self.halted = None  # The task's own, and that of the cell which it visits.
        self.hold = self.target = self.decision = None
        self.weights = 0  # Its one variable, which each step changes.
        self.located, self.goes_on_from = None, 0
        self.turns = 0
        self.handles = ()

    def report(self):
        self.serial += 1
        entry = Entry(WORLD, self.issued, self.issued, Signature("barrier"))
        entries = {self.issued: entry} if self.issued else {}
        group = GroupReport(range(self.order.size), self.issued, self.issued, 0, entries)
        saving = self.doing == "save" and self.interrupted == self.task
        return Report(
            self.order.rank,
            self.serial,
            self.task,
            self.ending,
            self.probe,
            progress=2 * self.issued - (self.doing == "barrier"),
            groups={WORLD: group},
            wait=entry if self.doing == "barrier" or self.left_in_call else None,
            damaged=self.aborted_through >= self.generation,
            presses=self.press if saving else 0,
            handling=saving,
            steps=self.loop.steps if self.loop else 0,
            turns=self.turns,
            handles=self.handles,
            halted=self.halted.task if self.halted else 0,
        )

    def send_report(self, briefly=False):
        report, last = self.report(), self.last_report
        if briefly and last and report.diagnosed_alike(last):
            self.say("control", control.Unchanged(report.probe, last.serial))
        else:
            self.last_report = report
            self.say("control", report)

    def say(self, route, message):
        self.world.post(self, route, events.FromHost(self.order.engine, message))

    def hear(self, message):
        """Obey a message from the control channel."""
        match message:
            case control.Probe(number):
                self.probe = number
                self.send_report(briefly=True)
            case control.Abort(generation, groups):
                if groups is None or generation == self.generation:
                    self.aborted_through = max(self.aborted_through, generation)
            case control.Hold(halt, cell):
                loop = next((x for x in (self.loop, self.halted) if x and x.task == cell), None)
                standing = loop is not None and loop.standing
                self.hold, self.target, self.decision = message, None, None
                reachable = (loop.steps if loop else 0) + (not standing)
                self.say("control", control.Position(halt, reachable, loop is not None, {}))
            case control.HaltAt(halt, steps) if self.hold and self.hold.halt == halt:
                self.target = steps
            case control.Decision(halt, serve) if self.hold and self.hold.halt == halt:
                self.decision = serve
                if not serve:
                    self._forget_halt(self.loop)
            case tasks.Task(ticket, work) if work.traits.concurrent:
                self.say("control", control.Reply(ticket, self._write(work)))
            case tasks.Task(_, work):
                held = self.hold and self.halted and self.hold.cell == self.halted.task
                if isinstance(work, tasks.Resume) and not (held and self.hold.then == "stop"):
                    self._forget_halt(self.halted)
                self.inbox.append(message)
            case control.Ask(ticket):
                self.say("control", control.Reply(ticket, control.Stack({"main": []})))
            case control.Interrupt(task, press):
                self.interrupted, self.press = task, press
            case control.Answer(task, text) if (self.task, self.doing) == (task, "input"):
                self._print(f"read {text}")
                self.end("ok")

    def work(self):
        if self.doing is None and self.inbox:
            self._begin(self.inbox.popleft())
        peers = [p for p in self.world.processes.values() if p.generation == self.generation]
        size = self.order.size
        if self.doing in ("barrier", "form") and self.aborted_through >= self.generation:
            self.left_in_call = self.doing == "barrier"
            self.end("released")
        elif self.doing == "barrier" and sum(p.issued >= self.issued for p in peers) == size:
            self.end("ok")
        elif self.doing == "form" and len(peers) == size:
            self.end("ok", tasks.Configured("native"))
        elif self.doing in INTERRUPTIBLE and self.interrupted == self.task:
            if not (self.doing == "save" and self.press == 1):
                self.end("interrupted")
        elif self.doing in STEP_SECONDS:
            self._train(self.loop, peers)

    def end(self, ending, value=None, safe_point=None):
        self.doing, self.ending = None, ending
        failure = None if ending == "ok" else tasks.Failure("ValueError: SECRET", "SECRET")
        report = replace(self.report(), safe_point=safe_point)
        self.say("output", tasks.Finished(report, value, failure))
        self.loop = None

    def _train(self, loop, peers):
        """No rank gets two steps ahead of another, as if each step had a collective."""
        if loop.at_safe_point and not self._may_pass(loop):
            return
        now = self.world.clock.now
        others = [p.loop.steps for p in peers if p.task == self.task and p.doing in STEP_SECONDS]
        loop.at_safe_point = now >= loop.next_at and loop.steps <= min(others)
        if loop.at_safe_point:
            loop.steps, self.weights, self.turns = loop.steps + 1, self.weights + 1, self.turns + 1
            loop.next_at = now + STEP_SECONDS[loop.word] * self.world.pace()
            loop.at_safe_point = self.hold is not None and self.hold.cell == loop.task

    def _may_pass(self, loop):
        hold = self.hold
        if hold is None or hold.cell != loop.task:
            return True
        if self.target is None or loop.steps < self.target:
            return self.target is not None
        if hold.then == "stop":
            self.world.meetings[hold.halt].add(loop.steps)
            self.end("interrupted", safe_point=SafePoint(loop.steps))
        elif self.decision:
            self.world.meetings[hold.halt].add(loop.steps)
            self.halted = loop
            self.end("ok", tasks.Halted())
        elif not loop.standing:
            loop.standing = True
            self.say("control", control.Arrived(hold.halt, self.report()))
        return False

    def _forget_halt(self, loop):
        self.hold = None
        if loop is not None:
            loop.standing = False

    def _begin(self, task):
        if isinstance(task.work, tasks.Ping):
            return self.say("output", tasks.Pong())
        self.task, self.ending = task.id, None
        match task.work:
            case tasks.RunCell(setup=True):
                self.end("ok", checkpoints.Flow({"weights"}))
            case tasks.RunCell(code, number):
                self.world.cells_on_top[number].add(self.halted is not None)
                self.cells.append(number)
                self._run(code.split()[self.order.rank])
                if self.loop and task.work.resumes:
                    self.loop.steps = self.goes_on_from
            case tasks.Resume(abandon) if self.halted:
                self.loop, self.halted = self.halted, None
                self.doing = self.loop.word
                if abandon:
                    self.end("released")
            case tasks.QueryState(failed):
                own = self.report().groups[WORLD].entries.values()
                self.end("ok", tasks.StateReply([], 1, [*own] if self.called_in == failed else []))
            case tasks.Inspect():
                self.end("ok", Inventory())
            case tasks.Reconfigure(generation):
                self.generation, self.doing = generation, "form"
                self.issued, self.left_in_call = 0, False
            case tasks.Push():
                self.doing = "sleep"  # As if reading from a client that sends nothing.
            case work:
                self.end("ok", self._checkpoint(work))

    def _checkpoint(self, work):
        memory, rank = self.world.memory, self.order.rank
        match work:
            case checkpoints.Save(_, place):
                if rank == 0 and self.halted:
                    self.world.saves.append(self.halted.steps)
                self.world.steps_in[place.serial] = self.halted.steps if self.halted else 0
                kept = {each.serial for each in work.kept}
                for key in [key for key in memory if key[0] == rank and key[1] not in kept]:
                    del memory[key]
                memory[rank, place.serial] = place.serial, self.weights
                return self.world.on_save(self, work) or checkpoints.Saved(
                    8, (), (), ["weights"], run="run"
                )
            case checkpoints.Locate(source):
                wanted = self.world.folders.get(source) if isinstance(source, str) else source
                serial, self.located = memory.get((rank, wanted and wanted.serial), (None, None))
                if wanted is None or serial != wanted.serial:
                    return checkpoints.Refusal("It is gone.")
                self.world.restored[self.task].add(serial)
                self.goes_on_from = self.world.steps_in[serial]
                return checkpoints.Found(["weights"], (), self.order.size, self.world.clock.time())
            case checkpoints.Apply():
                self.weights = self.located
            case checkpoints.Recall():
                return checkpoints.Recalled(None)
        return []

    def _write(self, stage):
        match stage:
            case checkpoints.WritePieces(_, folder) if folder in self.world.full:
                return checkpoints.Refusal("No space left on device.")
            case checkpoints.WritePieces(place, folder):
                assert (self.order.rank, place.serial) in self.world.memory
                self.world.folders[folder] = place
                return b""
            case checkpoints.Seal():
                return self.world.on_seal(self) or checkpoints.Sealed()
            case checkpoints.Publish():
                return True
        return {}

    def _run(self, word):
        self.doing = word
        if word in TRAINING:
            self.loop = Loop(word, self.task)
        elif word == "barrier":
            self.issued, self.called_in = self.issued + 1, self.task
        elif word == "input":
            self.say("output", tasks.Prompt(self.task, "Name? "))
        elif word == "die":
            self.world.kill(self.order.engine, 3)
        elif word == "print":
            self._print(f"cell {self.cells[-1]}")
        if word in ("ok", "print", "raise"):
            self.end("raised" if word == "raise" else "ok")

    def _print(self, text):
        data = pickle.dumps(tasks.Printed(self.task, [text]))
        self.world.post(self, "output", events.RankOutput(self.order.engine, self.task, data))
