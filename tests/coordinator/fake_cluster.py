"""The state machine among make-believe hosts and clients: no process, socket or real time."""

import itertools
import pickle
from collections import defaultdict, deque

from nbdist.coordinator import events
from nbdist.coordinator.machine import StateMachine
from nbdist.coordinator.placement import Offer, counts
from nbdist.protocol import control, requests, tasks
from nbdist.protocol.options import Options
from tests.coordinator.fake_rank import FakeRank

TICK = 0.02


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def time(self):
        return 1e9 + self.now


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
        self.memory, self.folders = {}, {}  # The snapshots that the ranks hold.
        self.saves = []  # The step of each of rank 0's attempts.
        self.steps_in = {}  # Of the cell, by the serial of its snapshot.
        self.on_save = lambda rank, order: None  # It may give another answer.
        self.on_seal = lambda rank: None
        self.meetings = defaultdict(set)  # The steps at which the ranks stood, for each halt.
        self.restored = defaultdict(set)  # The snapshots that the ranks read, for each restore.
        self.cells_on_top = defaultdict(set)  # Whether each cell ran as a visit, on each rank.
        self.full = set()  # Folders that cannot be written.
        self.spare_folder, self.results = "/results/run", []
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
                process.send_report()
        if before // 0.5 != self.clock.now // 0.5:
            for agent in set(self.agents if self.launched else ()) - self.cut:
                self._from_agent(agent, control.Heartbeat())
            for client in self.machine.clients.keys() - self.frozen:
                if not self._routes["client", client]:
                    self.send(client, requests.Heartbeat())
        for process in list(self.processes.values()):
            process.work()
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

    def terminate(self, orphaned=False):
        self._routes["signal", ""].append(events.Terminate(orphaned))

    def launcher_says(self, **changes):
        self._status = events.LauncherStatus(**vars(self._status) | changes)
        self._routes["launcher", ""].append(self._status)

    def _from_agent(self, agent, message):
        self._routes["agent", agent].append(events.FromHost(agent, message))

    def post(self, process, route, event):
        self._routes[route, process.agent, process.order.engine].append(event)

    def pace(self):
        """How long a step takes, against the usual."""
        return self.dice.uniform(0.5, 1.5) if self.dice else 1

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
            case events.PrepareResult(ticket):
                launcher.append(events.ResultPrepared(ticket, self.spare_folder))
            case events.NoteResult(_, result):
                self.results.append(result)
            case events.Exit():
                self.exited = True
            case events.ToHost(name, message) if name in self.agents:
                self._routes["to", name].append(lambda: self._to_agent(name, message))
            case events.ToHost(name, message) if process := self.processes.get(name):
                self._routes["to", process.agent, name].append(lambda: process.hear(message))

    def _to_agent(self, agent, message):
        match message:
            case control.Spawn(engine) if self.launched:
                self.processes[engine] = FakeRank(self, message, agent)
                self.processes[engine].say("control", control.Hello(1000 + message.rank))
            case control.Kill(engine):
                self.kill(engine)

    def let_go(self, doing=("deaf",)):
        """Those ranks finish by themselves."""
        for process in self.processes.values():
            if process.doing in doing:
                process.end("ok")
