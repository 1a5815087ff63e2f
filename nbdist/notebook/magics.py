"""`%%distributed`, `%dist` and `%%local`."""

import ast
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from nbdist import ranksets
from nbdist.client import api, inspection, jobs, overview, push_pull
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.notebook import arguments, assistance, expressions, long_runs, slips, widget_relay
from nbdist.notebook.auto import AutoMode
from nbdist.notebook.display import cell, dashboard, replay, timeline
from nbdist.notebook.run_order import NO_RANKS, RunOrder
from nbdist.protocol.options import Options, read
from nbdist.ranksets import BadOption

_HISTORY = re.compile(r"_i?\d+$")  # IPython adds such names with every cell.


def register(shell: Any) -> None:
    earlier = shell.magics_manager.registry.get(DistributedMagics.__name__)
    if earlier is not None:  # %reload_ext: the hooks are in place already.
        return
    magics = DistributedMagics(shell)
    shell.register_magics(magics)
    shell.events.register("post_run_cell", magics.suggest_pull)
    shell.input_transformers_post.append(slips.replace_slips)
    assistance.install(shell, magics.auto)
    replay.install(shell)


@magics_class
class DistributedMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.auto = AutoMode(shell)
        self.order = RunOrder(shell)

    @cell_magic
    def distributed(self, line: str, code: str) -> None:
        given = arguments.parse_cell(line)
        slips.check_ranks_code(code)
        with _usage_errors():
            session = api.session() if given.on is None else api.named(given.on)
            if session is None and (unnamed := api.usable(None)):
                session = api.make_current(unnamed)
            if session is None:
                self.order.check_new_ranks_would_do(code)
                session = self._launch(Options(n=given.n))
            elif given.n not in (None, session.size):
                raise BadOption(
                    f"-n {given.n}, but {session.size} ranks are running. Leave it out, or give up "
                    f"their variables with `%dist restart -n {given.n}`."
                )
            ranks = ranksets.parse(given.ranks, session.size, "--ranks")
            shown = None
            if given.output not in ("merged", "all"):
                shown = ranksets.parse(
                    given.output, session.size, "--output (merged, all or ranks)"
                )
            ran_before = _last_cell(session) if given.trace else None
            observer = self._observer(session, shown, given.output != "all")
            spec = session.cell(
                code,
                ranks,
                timeout=given.timeout,
                trace=given.trace,
                setup=given.setup,
                background=given.background,
                restarts=given.restarts,
                number=self.auto.cell_number,
                first_line=self.auto.first_line,
                cell_id=long_runs.cell_id(self.shell),
                notebook_names=[n for n in self.shell.user_ns if not _HISTORY.match(n)],
            )
            self.order.ran(self.auto.cell_number, code)
            if given.background:
                return long_runs.start(session, spec, observer)
            try:
                with observer:
                    session.submit(spec, observer)
            finally:
                if given.trace and session.running and (ran := _last_cell(session)) != ran_before:
                    timeline.show(session.traces(), ran, cell.slots_after(observer))
        if given.local:
            self._run_here(code)
        return None

    distributed.__doc__ = arguments.cell_parser().format_help()

    @cell_magic
    def local(self, line: str, code: str) -> None:
        """Run this cell in the notebook, even after `%dist auto on`."""
        if line.partition("#")[0].strip():
            raise UsageError(f"%%local takes no arguments, but got {line!r}.")
        self._run_here(code)

    @no_var_expand
    @line_magic
    def dist(self, line: str) -> None:
        if not expressions.has_python(line):  # In Python, braces and dollars are its own.
            line = self.shell.var_expand(line, depth=2)
        given = arguments.parse_dist(line)
        with _usage_errors():
            getattr(self, f"_{given.command}")(given)
        self.order.commanded(self.auto.cell_number, line, given)

    dist.__doc__ = arguments.help_text()

    def suggest_pull(self, result: Any) -> None:
        error, session = getattr(result, "error_in_exec", None), api.session()
        missing = error.name if isinstance(error, NameError) else None
        if missing and session is not None and (hint := _on_ranks(session, missing)):
            print(hint, file=sys.stderr)

    def _start(self, given: Namespace) -> None:
        options, name = Options(**_options(given)), vars(given).get("name")
        with self._observer() as observer:
            session = api.ensure(options, observer, name, vars(given).get("idle_timeout"))
        if name is not None and not session.started:
            return self._attached(session, "It was running already, so its variables are kept. ")
        return dashboard.show(session, cell.slots_after(observer))

    def _attach(self, given: Namespace) -> None:
        self._attached(api.make_current(api.named(given.name)))

    def _attached(self, session: Session, how: str = "") -> None:
        snapshot = session.cluster_status()
        failed = snapshot.background if snapshot.background and snapshot.background.error else None
        news = overview.unfinished_business(snapshot.job or failed or snapshot.last_cell)
        print(f"Attached to {session.name!r}. {how}{news}".strip())
        dashboard.show(session, cell.slots_after(self._observer()))

    def _detach(self, given: Namespace) -> None:
        session = _running()
        session.detach()
        self.auto.on = False
        print(f"Detached. Come back with `%dist attach {shlex.quote(session.name or '')}`.")

    def _list(self, given: Namespace) -> None:
        session = api.session()
        print(overview.clusters(session.cluster_status().name if session else None))

    def _output(self, given: Namespace) -> None:
        session = _running()
        with self._observer(session) as observer:
            job, error = session.output(given.cell, observer, given.follow)
        if error is not None and given.follow:
            raise error
        if error is not None:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
        elif news := overview.unfinished_business(job):
            print(news)

    def _events(self, given: Namespace) -> None:
        print(overview.events(_running().events(given.all)))

    def _stop(self, given: Namespace) -> None:
        if session := api.session() if given.name is None else api.named(given.name):
            session.stop()
        self.auto.on &= api.session() is not None
        print("The ranks have stopped." if session else "No ranks are running.")

    def _restart(self, given: Namespace) -> None:
        if given.dir is not None and not given.restore:
            raise BadOption("--dir says where to restore from. Add --restore.")
        if api.session() is None and given.ranks is None:
            self._start(given)
            return self._restore(given) if given.restore else None
        session = _running()
        restore = jobs.restoring(session, given.dir) if given.restore else None
        with self._observer() as observer:
            session.restart(given.ranks, _options(given), observer, restore)
        return dashboard.show(session, cell.slots_after(observer))

    def _wait(self, given: Namespace) -> None:
        session = _running()
        with self._observer(session) as observer:
            jobs.wait(session, observer)

    def _cancel(self, given: Namespace) -> None:
        with self._observer() as observer:
            observer.say(jobs.cancel(_running(), None, observer))

    def _snapshot(self, given: Namespace) -> None:
        with self._observer() as observer:
            jobs.snapshot(_running(), given.names, given.every, given.dir, given.off, observer)

    def _restore(self, given: Namespace) -> None:
        session = _running()
        with self._observer() as observer:
            session.submit(jobs.restoring(session, given.dir), observer)

    def _metrics(self, given: Namespace) -> None:
        from nbdist.notebook.display import chart

        chart.show(_running(), cell.slots_after(self._observer()))

    def _status(self, given: Namespace) -> None:
        if session := api.session():
            dashboard.show(session, cell.slots_after(self._observer()))
        else:
            print(NO_RANKS)

    def _stacks(self, given: Namespace) -> None:
        print(_running().stacks().text)

    def _timeline(self, given: Namespace) -> None:
        session = _running()
        traces = session.traces()
        if not traces:
            raise BadOption("There is no cell to draw. Run a %%distributed cell first.")
        if given.save is None:
            timeline.show(traces, _last_cell(session), cell.slots_after(self._observer()))
        else:
            timeline.save(traces, given.save)

    def _push(self, given: Namespace) -> None:
        session, names = _running(), self.shell.user_ns
        if missing := [name for name in given.names if name not in names]:
            lack = f"The notebook has no variable {' or '.join(map(repr, missing))}."
            raise BadOption(f"{lack} {_on_ranks(session, missing[0])}".strip())
        ranks = ranksets.parse(given.ranks, session.size, "--ranks")
        with self._observer() as observer:
            push_pull.push(session, {name: names[name] for name in given.names}, ranks, observer)

    def _pull(self, given: Namespace) -> None:
        names = self.shell.user_ns
        with self._observer() as observer:
            names.update(push_pull.pull(_running(), given.names, given.rank, observer, names))

    def _show(self, given: Namespace) -> None:
        from nbdist.notebook.display.show import value

        session, ranks = _chosen(given)
        with self._observer() as observer:
            found = inspection.show(session, given.expression, ranks, observer, self.shell.user_ns)
        value.document(found).show(cell.slots_after(observer))

    def _memory(self, given: Namespace) -> None:
        from nbdist.notebook.display.show import memory

        with self._observer() as observer:
            found = inspection.memory(*_chosen(given), observer)
        memory.document(found).show(cell.slots_after(observer))

    def _free(self, given: Namespace) -> None:
        from nbdist.notebook.display.show import memory

        with self._observer() as observer:
            observer.say(memory.freed(inspection.free(*_chosen(given), observer)))

    def _debug(self, given: Namespace) -> None:
        with self._observer() as observer:
            inspection.debug(_running(), given.rank, observer)

    def _auto(self, given: Namespace) -> None:
        self.auto.on = given.mode == "on"
        where = "on the ranks. %%local keeps one here" if self.auto.on else "in the notebook"
        print(f"Plain cells now run {where}.")

    def _doctor(self, given: Namespace) -> None:
        from nbdist import doctor

        chosen = {name: getattr(given, name, None) for name in arguments.START_OPTIONS}
        options = {name: value for name, value in chosen.items() if value is not None}
        if given.drill:
            doctor.run_drill_in_child(options)
        elif options:
            raise BadOption("These options choose the drill's ranks. Add --drill.")
        else:
            print(doctor.examine(api.session()))

    def _launch(self, options: Options) -> Session:
        earlier = api.last_session()
        with self._observer() as observer:
            session = api.ensure(options, observer)
            if earlier is not None:
                again = self.order.same_ranks_again()
                observer.say(overview.instead_of(earlier, session) + again)
        return session

    def _observer(
        self, session: Session | None = None, shown: list[int] | None = None, merged: bool = True
    ) -> Observer:
        if session is not None:
            widget_relay.connect(self.shell, session)
        return cell.observer(self.shell, session, shown, merged)

    def _run_here(self, code: str) -> None:
        """Not `run_cell`, which would show an error and let this cell succeed."""
        shell = self.shell
        source = shell.transform_cell(code)
        name = shell.compile.cache(source, self.auto.cell_number, raw_code=code)
        # One at a time, as on the ranks, or the same class would compile to other bytecode.
        for statement in shell.compile.ast_parse(source, name).body:
            compiled = shell.compile(ast.Module([statement], []), name, "exec")
            exec(compiled, shell.user_global_ns, shell.user_ns)


def _running() -> Session:
    session = api.session()
    if session is None:
        raise BadOption(NO_RANKS)
    return session


def _chosen(given: Namespace) -> tuple[Session, list[int]]:
    session = _running()
    return session, ranksets.parse(given.ranks, session.size, "--ranks")


def _on_ranks(session: Session, name: str) -> str:
    """How to fetch a variable that the notebook lacks, if ranks have it."""
    having = sorted(push_pull.holders(session, name))
    if not having:
        return ""
    only = "" if len(having) == session.size else f" --rank {having[0]}"
    where = f"`{name}` exists only on {ranksets.named(having)}."
    return f"{where} Fetch it with `%dist pull {name}{only}`."


def _last_cell(session: Session) -> int | None:
    last = session.cluster_status().last_cell
    return last.cell if last else None


def _options(given: Namespace) -> dict[str, Any]:
    return read(**{name: getattr(given, name) for name in arguments.START_OPTIONS})


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except BadOption as error:
        raise UsageError(str(error)) from None
