"""Carries out a parsed `%dist` line, by calling `Cluster` and drawing what that gives."""

import shlex
from argparse import Namespace
from typing import Any

from nbdist.client import api, discovery, jobs, metrics, overview, push_pull
from nbdist.client.cluster import Cluster
from nbdist.client.session import Session
from nbdist.notebook.auto import AutoMode
from nbdist.notebook.caller import CellCaller
from nbdist.notebook.display import dashboard
from nbdist.notebook.run_order import NO_RANKS
from nbdist.protocol.options import START_OPTIONS, Options, read
from nbdist.ranksets import BadOption


class Commands:
    """Has a method for each command. One instance serves one line."""

    def __init__(self, given: Namespace, caller: CellCaller, auto: AutoMode) -> None:
        self._given, self._caller, self._auto = given, caller, auto

    def start(self) -> None:
        given = vars(self._given)  # Those of `restart` have no name or timeout.
        options, name = Options(**read(**self._options())), given.get("name")
        with self._caller.observer() as observer:
            session = api.ensure(options, observer, name, given.get("idle_timeout"))
        if name is not None and not session.started:
            self._attached(session, "It was running already, so its variables are kept. ")
        elif name is not None and (earlier := discovery.left_by(name)):
            print(earlier)
        self.status()

    def attach(self) -> None:
        self._attached(api.make_current(api.named(self._given.name)))
        self.status()

    def detach(self) -> None:
        name = _session().name
        self._cluster.detach()
        self._auto.on = False
        print(f"Detached. Come back with `%dist attach {shlex.quote(name or '')}`.")

    def stop(self) -> None:
        name = self._given.name
        if session := api.session() if name is None else api.named(name):
            Cluster(session, self._caller).stop(self._given.force)
        if api.session() is None:
            self._auto.on = False
        print("The ranks have stopped." if session else "No ranks are running.")

    def restart(self) -> None:
        given = self._given
        if api.session() is None and given.ranks is None:
            jobs.check_restart(given.restore, given.dir)
            self.start()
            if given.restore:
                self.restore()
            return
        self._cluster.restart(given.ranks, restore=given.restore, dir=given.dir, **self._options())
        self.status()

    def status(self) -> None:
        if api.session() is None:
            print(NO_RANKS)
        elif area := self._caller.area():
            dashboard.show(_session(), area)
        else:
            print(self._cluster.dashboard())

    def metrics(self) -> None:
        from nbdist.notebook.display import chart

        given = self._given
        view = {"smooth": given.smooth, "time": given.time, "log": given.log, "zoom": given.zoom}
        if given.save is not None or given.tensorboard is not None or given.clear:
            print(
                metrics.export(_session(), given.runs, given.save, given.tensorboard, given.clear)
            )
        elif area := self._caller.area():
            chart.show(_session(), area, given.runs, **view)
        else:
            print(self._cluster.chart(*given.runs, **view))

    def list(self) -> None:
        print(api.clusters())

    def stacks(self) -> None:
        print(self._cluster.stacks())

    def events(self) -> None:
        print(self._cluster.events(self._given.all))

    def output(self) -> None:
        self._cluster.output(self._given.cell, self._given.follow)

    def timeline(self) -> None:
        picture = self._cluster.timeline(self._given.save)
        if self._given.save is None:
            self._caller.draw(picture)

    def wait(self) -> None:
        self._cluster.wait()

    def cancel(self) -> None:
        self._cluster.cancel()

    def snapshot(self) -> None:
        given = self._given
        self._cluster.snapshot(
            *given.names, every=given.every, dir=given.dir, off=given.off, keep=given.keep
        )

    def restore(self) -> None:
        self._cluster.restore(self._given.dir, getattr(self._given, "back", 0))

    def resume(self) -> None:
        given = self._given
        if api.session() is None and given.dir is not None:
            raise BadOption(f"{NO_RANKS} Start as many as wrote the folder, and then resume.")
        self._cluster.resume(given.dir, background=given.background, restarts=given.restarts)

    def push(self) -> None:
        session, names, variables = _session(), self._given.names, self._caller.namespace
        if missing := [name for name in names if name not in variables]:
            lack = f"The notebook has no variable {' or '.join(map(repr, missing))}."
            raise BadOption(f"{lack} {push_pull.how_to_pull(session, missing[0])}".strip())
        self._cluster.push({name: variables[name] for name in names}, self._given.ranks)

    def pull(self) -> None:
        self._caller.namespace.update(self._cluster.pull(self._given.names, self._given.rank))

    def show(self) -> None:
        self._caller.draw(self._cluster.show(self._given.expression, self._given.ranks))

    def memory(self) -> None:
        self._caller.draw(self._cluster.memory(self._given.ranks))

    def free(self) -> None:
        self._cluster.free(self._given.ranks)

    def debug(self) -> None:
        self._cluster.debug(self._given.rank)

    def auto(self) -> None:
        self._auto.on = self._given.mode == "on"
        where = "on the ranks. %%local keeps one here" if self._auto.on else "in the notebook"
        print(f"Plain cells now run {where}.")

    def doctor(self) -> None:
        from nbdist import doctor

        if self._given.drill:
            doctor.run_drill_in_child(self._options())
        elif self._options():
            raise BadOption("These options choose the drill's ranks. Add --drill.")
        else:
            print(doctor.examine(api.session()))

    @property
    def _cluster(self) -> Cluster:
        return Cluster(_session(), self._caller)

    def _options(self) -> dict[str, Any]:
        given = vars(self._given)
        return {name: given[name] for name in START_OPTIONS if given.get(name) is not None}

    def _attached(self, session: Session, how: str = "") -> None:
        status = session.cluster_status()
        failed = status.background if status.background and status.background.error else None
        news = overview.unfinished_business(status.job or failed or status.last_cell)
        print(f"Attached to {session.name!r}. {how}{news}".strip())
        if status.reprieve:
            print(status.reprieve)


def _session() -> Session:
    if (session := api.session()) is None:
        raise BadOption(NO_RANKS)
    return session
