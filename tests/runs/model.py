"""The ranks' logs, the coordinator's metrics and a client's view of them, in one process."""

import itertools
from types import SimpleNamespace

from nbdist.client.metrics import Mirror, tables
from nbdist.client.views.chart import curves, layout, picture
from nbdist.coordinator.cluster.metrics import Metrics
from nbdist.protocol import requests
from nbdist.protocol.metrics import NewRun
from nbdist.rank import metrics as on_ranks

_TICKS = itertools.count()
CLOCK = SimpleNamespace(time=lambda: float(next(_TICKS)), monotonic=lambda: 0.0)  # A second a call.


class Rank:
    def __init__(self, number, metrics):
        self.number, self._metrics = number, metrics
        self.own = on_ranks.MetricsLog(self.send)

    def log(self, step=None, **values):
        self.own.add(step, {key: float(value) for key, value in values.items()})

    def train(self, steps, loss):
        for step in steps:
            self.log(step, loss=loss)

    def new_run(self, name=""):
        self.own.new_run(NewRun(name))

    def send(self):
        for logged in self.own.take():
            self._metrics.add(self.number, logged)


class Model:
    """Each rank runs a whole cell in its turn, which is as far apart as ranks can be."""

    def __init__(self, size=2, order=1, **bounds):
        self.metrics, self._order = Metrics(**bounds), order
        self.ranks = [Rank(number, self.metrics) for number in range(size)]

    def cell(self, program):
        self.metrics.begin_cell(len(self.ranks))
        self.go_on(program)
        return self

    def go_on(self, program):
        for rank in self.ranks[:: self._order]:
            program(rank)
            rank.own.end_task()
            rank.send()

    def snapshot(self):
        return self.metrics.runs.bookmark(len(self.ranks)), [rank.own.count for rank in self.ranks]

    def restore(self, snapshot, resumes=False):
        self.metrics.rewind(snapshot[0], len(self.ranks), resumes)
        for rank, count in zip(self.ranks, snapshot[1], strict=False):
            rank.own.count = count

    def ask(self, question):
        if isinstance(question, requests.ClearMetrics):
            return self.metrics.clear(question.identities)
        return self.metrics.since(question.cursor, question.era)

    def mirror(self, *runs):
        return Mirror.of(self, runs)

    def rows(self):
        return tables.rows(self.mirror())

    def series(self, key="loss", **view):
        """By the run's name."""
        mirror = self.mirror()
        found = curves.of(mirror, plan := layout.of(mirror), layout.View(**view))
        names = {run.number: run.name for run in plan.runs}
        return {names[run]: each for (run, at), each in found.items() if mirror.keys[at] == key}

    def lines(self, key="loss"):
        """What each run's line goes through."""
        return {name: each.curve().mean.tolist() for name, each in self.series(key).items()}

    def chart(self, *runs, **view):
        return picture.document(self.mirror(*runs), layout.View(**view))
