"""The state machine among make-believe hosts and clients: no process, socket or real time.

A cell's code is a word for each rank: ok, raise, barrier (waits for all), sleep (until it is
interrupted), deaf (ignores that too), save (catches the first press), train (has safe points),
stall (trains, but reaches none), input, print or die.
"""

import itertools
import pickle
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace

from nbdist.coordinator import events
from nbdist.coordinator.machine import StateMachine
from nbdist.coordinator.placement import Offer, counts
from nbdist.protocol import control, requests, tasks
from nbdist.protocol.models import Inventory
from nbdist.protocol.options import Options
from nbdist.protocol.reports import WORLD, Entry, GroupReport, Report, SafePoint, Signature

TICK = 0.02
INTERRUPTIBLE = ("sleep", "input", "train", "stall", "save")


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def time(self):
        return 1e9 + self.now


@dataclass
class Process:
    order: control.Spawn
    agent: str
    backlog: deque = field(default_factory=deque)
    doing: str | None = None
    task: int = 0
    ending: str | None = "ok"
    serial: int = 0
    probe: int = 0
    generation: int = 0
    aborted_through: int = -1
    interrupted: int = 0
    press: int = 0
    issued: int = 0
    called_in: int = 0
    left_in_call: bool = False
    last_report: Report | None = None
    cells: list = field(default_factory=list)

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
            presses=self.press * saving,
            handling=saving,
        )


class FakeCluster:
    """Each route keeps its own order. With `dice`, routes overtake each other at random."""

    def __init__(self, size=2, hosts=1, named=True, dice=None, start=True, idle_timeout=None):
        self.clock, self.dice = Clock(), dice
        self.machine = StateMachine("demo", named, self.clock)
        self.cluster = self.machine.cluster
        self.agents = [f"host{number}" for number in range(hosts)]
        remote = {"launcher": "ssh", "hosts": tuple((a, None) for a in self.agents)}
        self.options = Options(size, **(remote if hosts > 1 else {}))
        self.processes = {}
        self.launched = self.exited = False
        self.cut = set()  # Agents whose network is down.
        self.frozen = set()  # Clients that send no heartbeats.
        self.inbox = defaultdict(list)  # What clients have heard, by (client, ticket).
        self.commands = []
        self._routes = defaultdict(deque)
        self._tickets = itertools.count(1)
        self._status = events.LauncherStatus()
        self.attach("a")
        if start:
            self.finish(self.start("a", idle_timeout=idle_timeout))

    # Clients.

    def send(self, client, message, ticket=None):
        ticket = ticket or next(self._tickets)
        self._routes["client", client].append(events.FromClient(client, ticket, message))
        return client, ticket

    def attach(self, client):
        return self.finish(self.send(client, requests.Attach()))

    def leave(self, client):
        self._routes["client", client].append(events.ClientGone(client))

    def submit(self, client, spec, *transaction):
        return self.send(client, requests.Submit(spec, *transaction))

    def start(self, client, options=None, idle_timeout=None):
        spec = requests.Start(options or self.options, requests.Environment(), idle_timeout)
        return self.submit(client, spec)

    def cell(self, client, code, **rest):
        size = len(code.split())
        work = dict.fromkeys(range(size), tasks.RunCell(code, 0))
        return self.submit(client, requests.Run(work, size, **rest))

    def cancel(self, request):
        self.send(request[0], requests.Cancel(), request[1])

    def heard(self, request, kind):
        return [message for message in self.inbox[request] if isinstance(message, kind)]

    def printed(self, request):
        pieces = [
            piece for output in self.heard(request, requests.Output) for piece in output.pieces
        ]
        return [(rank, *pickle.loads(data).pieces) for rank, data in pieces]

    def finish(self, request, seconds=30):
        self.until(lambda: self.heard(request, requests.Done), seconds)
        return self.heard(request, requests.Done)[0]

    # Time.

    def until(self, condition, seconds=30):
        deadline = self.clock.now + seconds
        while not condition():
            assert self.clock.now < deadline, self.cluster.history.events(True)[-12:]
            self.step()

    def wait(self, seconds):
        deadline = self.clock.now + seconds
        self.until(lambda: self.clock.now >= deadline, seconds + 1)

    def step(self):
        before, self.clock.now = self.clock.now, self.clock.now + TICK
        if before // 0.1 != self.clock.now // 0.1:
            for process in self.processes.values():
                self._report(process)
        if before // 0.5 != self.clock.now // 0.5:
            for agent in set(self.agents if self.launched else ()) - self.cut:
                self._from_agent(agent, control.Heartbeat())
            for client in self.machine.clients.keys() - self.frozen:
                if not self._routes["client", client]:
                    self.send(client, requests.Heartbeat())
        for process in list(self.processes.values()):
            self._work(process)
        batch = []
        for (_, place, *_), route in sorted(self._routes.items()):
            while route and place not in self.cut and (not self.dice or self.dice.random() < 0.7):
                batch.append(route.popleft())
        for event in [event for event in batch if callable(event)]:
            event()
        if not self.exited:
            self.commands = self.machine.handle(*(e for e in batch if not callable(e)))
            for command in self.commands:
                self._obey(command)

    # Hosts.

    def process(self, rank):
        return self.processes[self.cluster.ranks[rank].engine]

    def kill(self, engine, code=-9):
        if process := self.processes.pop(engine, None):
            self._from_agent(process.agent, control.Exited(engine, code, ""))

    def launcher_says(self, **changes):
        self._status = events.LauncherStatus(**vars(self._status) | changes)
        self._routes["launcher", ""].append(self._status)

    def _from_agent(self, agent, message):
        self._routes["agent", agent].append(events.FromHost(agent, message))

    def _say(self, process, route, message):
        engine = process.order.engine
        self._routes[route, process.agent, engine].append(events.FromHost(engine, message))

    def _report(self, process, briefly=False):
        report, last = process.report(), process.last_report
        if briefly and last and report.diagnosed_alike(last):
            self._say(process, "control", control.Unchanged(report.probe, last.serial))
        else:
            process.last_report = report
            self._say(process, "control", report)

    def _obey(self, command):
        launcher = self._routes["launcher", ""]
        match command:
            case events.ToClient(client, ticket, message):
                self.inbox[client, ticket].append(message)
            case events.PrepareLauncher():
                self.orphan_seconds = command.orphan_seconds
                remote = len(self.agents) > 1
                names = {agent: agent for agent in self.agents}
                traits = events.LauncherTraits(remote=remote, nearby=not remote, host_names=names)
                launcher.append(events.LauncherPrepared(traits))
            case events.Launch():
                self.launched, self._status = True, events.LauncherStatus()
                for agent in self.agents:
                    self._from_agent(agent, control.Heartbeat())
                shares = counts([None] * len(self.agents), self.options.n)
                offers = [
                    Offer(a, control.HostReady(a, a, "eth0", 1, 4, [], {"torch": "2"}), share)
                    for a, share in zip(self.agents, shares, strict=True)
                ]
                self.launcher_says(
                    offers=offers if len(offers) > 1 else [Offer("host0", offers[0].host)]
                )
            case events.Inquire(number):
                self.launcher_says(inquiry=number)
            case events.StopLauncher():
                self.launched, self.processes = False, {}
                launcher.append(events.LauncherStopped())
            case events.Exit():
                self.exited = True
            case events.ToHost(name, message) if name in self.agents:
                self._routes["to", name].append(lambda: self._to_agent(name, message))
            case events.ToHost(name, message) if process := self.processes.get(name):
                self._routes["to", process.agent, name].append(
                    lambda: self._to_reporter(process, message)
                )
            case events.ToEngine(name, message) if process := self.processes.get(name):
                self._routes["tasks", process.agent, name].append(
                    lambda: process.backlog.append(message)
                )

    def _to_agent(self, agent, message):
        match message:
            case control.Spawn(engine) if self.launched:
                self.processes[engine] = Process(message, agent)
                self._say(self.processes[engine], "control", control.Hello(1000 + message.rank))
            case control.Kill(engine):
                self.kill(engine)

    def _to_reporter(self, process, message):
        match message:
            case control.Probe(number):
                process.probe = number
                self._report(process, briefly=True)
            case control.Abort(generation, groups):
                if groups is None or generation == process.generation:
                    process.aborted_through = max(process.aborted_through, generation)
            case control.Hold(task):
                training = (process.task, process.doing) in ((task, "train"), (task, "stall"))
                self._say(process, "control", control.Position(task, 7, training, {}))
            case control.StopAt(task) if (process.task, process.doing) == (task, "train"):
                self._end(process, "interrupted", safe_point=SafePoint(message.steps))
            case control.Interrupt(task, press):
                process.interrupted, process.press = task, press
            case control.Answer(task, text) if (process.task, process.doing) == (task, "input"):
                self._print(process, f"read {text}")
                self._end(process, "ok")

    def _work(self, process):
        if process.doing is None and process.backlog:
            self._begin(process, process.backlog.popleft())
        peers = [p for p in self.processes.values() if p.generation == process.generation]
        size = process.order.size
        if process.doing in ("barrier", "form") and process.aborted_through >= process.generation:
            process.left_in_call = process.doing == "barrier"
            self._end(process, "released")
        elif process.doing == "barrier" and sum(p.issued >= process.issued for p in peers) == size:
            self._end(process, "ok")
        elif process.doing == "form" and len(peers) == size:
            self._end(process, "ok", tasks.Configured("native"))
        elif process.doing in INTERRUPTIBLE and process.interrupted == process.task:
            caught = process.doing == "save" and process.press == 1
            if not caught:
                self._end(process, "interrupted")

    def _begin(self, process, task):
        if isinstance(task, tasks.Ping):
            return self._say(process, "output", tasks.Pong())
        process.task, process.ending = task.id, None
        match task.work:
            case tasks.RunCell(code, number):
                process.cells.append(number)
                self._run(process, code.split()[process.order.rank])
            case tasks.QueryState(failed):
                own = process.report().groups[WORLD].entries.values()
                reply = tasks.StateReply([], 1, [*own] * (process.called_in == failed))
                self._end(process, "ok", reply)
            case tasks.Inspect():
                self._end(process, "ok", Inventory())
            case tasks.Reconfigure(generation):
                process.generation, process.doing = generation, "form"
                process.issued, process.left_in_call = 0, False
            case tasks.Push():
                process.doing = "sleep"  # As if reading from a client that sends nothing.
            case _:
                self._end(process, "ok", [])

    def _run(self, process, word):
        process.doing = word
        if word == "barrier":
            process.issued, process.called_in = process.issued + 1, process.task
        elif word == "input":
            self._say(process, "output", tasks.Prompt(process.task, "Name? "))
        elif word == "die":
            self.kill(process.order.engine, 3)
        elif word == "print":
            self._print(process, f"cell {process.cells[-1]}")
        if word in ("ok", "print", "raise"):
            self._end(process, "raised" if word == "raise" else "ok")

    def _print(self, process, text):
        engine, data = process.order.engine, pickle.dumps(tasks.Printed(process.task, [text]))
        self._routes["output", process.agent, engine].append(
            events.RankOutput(engine, process.task, data)
        )

    def _end(self, process, ending, value=None, safe_point=None):
        process.doing, process.ending = None, ending
        failure = None if ending == "ok" else tasks.Failure("ValueError: SECRET", "SECRET")
        report = replace(process.report(), safe_point=safe_point)
        self._say(process, "output", tasks.Finished(report, value, failure))

    def let_go(self, doing=("deaf",)):
        """Those ranks finish by themselves."""
        for process in self.processes.values():
            if process.doing in doing:
                self._end(process, "ok")
