"""A Session is one client's use of one cluster. `Cluster` is a layer over it."""

import atexit
import itertools
import os
import pickle
import shlex
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from nbdist import ranksets
from nbdist.client import autoreload, discovery, replies, stopping, syncing
from nbdist.client.connection import Connection
from nbdist.client.environment import environment, whereabouts
from nbdist.client.interrupt_guard import InterruptGuard
from nbdist.client.observer import Observer
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError, plain
from nbdist.protocol import debugging, registry, requests, tasks
from nbdist.protocol.options import Options, check_seconds
from nbdist.protocol.reports import Trace
from nbdist.protocol.status import ClusterStatus, HistoryEvent, JobStatus, RankStatus
from nbdist.ranksets import BadOption, Ranks

_ASSIST_SECONDS = 1.0
_STOPPED = "These ranks have been stopped. Start new ones."


@dataclass(frozen=True)
class Result:
    """Holds a task's value on each rank, and the bulk data that came with it."""

    values: dict[int, Any]
    frames: dict[int, list[Any]]


class Session:
    """Talks to one coordinator. Any thread may use it: jobs queue in the coordinator.

    No call hangs on a coordinator that has died, and the stop button ends any wait.
    """

    def __init__(
        self,
        options: Options | None,
        observer: Observer,
        name: str | None = None,
        idle_timeout: float | None = None,
        onlooker: bool = False,
    ) -> None:
        """Start the ranks, or attach if `name` runs already. Without `options`, only attach.

        An `onlooker` does not count as a client, so it puts off no idle timeout.
        """
        if idle_timeout is not None:
            check_seconds("--idle-timeout", idle_timeout)
            if name is None:
                raise BadOption("--idle-timeout needs --name: other ranks end with this process.")
        self.name = None if name is None else registry.checked(name)
        self.started = False  # By this client's last `start`, which may only have found it.
        self.on_comm: Callable[[requests.Comm, list[Any]], None] | None = None  # For widgets.
        self.on_paused: Callable[[Mapping[int, debugging.Pause]], None] | None = None
        self.before_leaving = ExitStack()  # Its callbacks may still ask the cluster things.
        self._closed: str | None = _STOPPED  # What to say when it is used after that.
        self._restarting = False
        self._onlooker = onlooker
        self._process = os.getpid()
        self._transactions = itertools.count(1)
        self._local = threading.local()
        self._known = ClusterStatus(self.name or "", "new", options or Options())
        self._open(options, idle_timeout, observer)

    # How it stands.

    @property
    def running(self) -> bool:
        """Whether this client has yet to stop it or detach. A `lost` one can be restarted."""
        return self._closed is None

    @property
    def lost(self) -> str | None:
        """What became of the cluster, if it has ended and this client did not end it."""
        connection = self._connection
        if connection.ended is None or not self.running:
            return None
        if not connection.died:
            return f"The cluster {self._known.name!r} has stopped: {connection.ended.reason}."
        logs = f"`nbdist logs {shlex.quote(self._known.name)}` shows what it last did."
        said = discovery.crash_report(self._found.folder)
        return f"The coordinator has died, and the ranks end with it. {logs}\n{said}".strip()

    @property
    def crashed(self) -> bool:
        """Whether it is `lost` because its coordinator died, and not because it was stopped."""
        return self.running and self._connection.died

    @property
    def ended(self) -> bool:
        """Whether it is over for this client, and not just in the middle of a restart."""
        return not self._restarting and self._connection.ended is not None

    @property
    def detached(self) -> bool:
        return self._closed not in (None, _STOPPED)

    @property
    def options(self) -> Options:
        return self._known.options

    @property
    def size(self) -> int:
        self._check_open()
        return len(self._known.ranks)

    @property
    def nearby(self) -> bool:
        return self._known.nearby

    def cluster_status(self) -> ClusterStatus:
        """Ask how it stands. With no answer, give the ranks as they last were, and why."""
        if not self.running:
            return replace(self._known, state="stopped", ranks=(), job=None)
        try:
            return self.ask(requests.GetStatus())
        except DistributedError as error:
            why = str(error).partition("\n")[0]
        state = "unresponsive" if why == replies.SILENT else "dead"
        ranks = [
            RankStatus(r.rank, state, r.host, r.pid, r.device, r.transport, why)
            for r in self._known.ranks
        ]
        return replace(self._known, state=state, ranks=ranks, job=None, failure=why)

    def status(self) -> list[RankStatus]:
        return list(self.cluster_status().ranks)

    def summary(self) -> str:
        return wording.summary(self._known.ranks if self.running and not self.lost else ())

    def last_summary(self) -> str:
        return wording.summary(self._known.ranks)

    def stacks(self, ranks: Ranks = None, insist: bool = True) -> requests.Stacks:
        return self.ask(requests.GetStacks(ranksets.parse(ranks, self.size), insist))

    def events(self, routine: bool = False) -> list[HistoryEvent]:
        return self.ask(requests.GetEvents(routine))

    def follow(
        self, request: requests.GetOutput | requests.Wait, observer: Observer
    ) -> tuple[JobStatus, BaseException | None]:
        """Show a job that this request names, and give its status and error."""
        with self._guard() as guard:
            done, _ = replies.follow(self._connection, request, self._gone, observer, guard)
        if done.value is None and done.error is not None:
            raise done.error.exception()
        return done.value, done.error.exception() if done.error else None

    # Jobs.

    def run_cell(self, code: str, ranks: Sequence[int], observer: Observer, **rest: Any) -> None:
        self.submit(self.cell(code, ranks, **rest), observer)

    def cell(
        self,
        code: str,
        ranks: Sequence[int],
        *,
        trace: bool = False,
        setup: bool = False,
        number: int = 0,
        first_line: int = 1,
        **rest: Any,
    ) -> requests.Run:
        """Describe a cell as a job, with `requests.Run`'s other fields."""
        if rest.get("timeout") is not None:
            check_seconds("--timeout", rest["timeout"])
        work = tasks.RunCell(code, number, first_line, trace, autoreload.setting(), setup)
        return requests.Run(
            dict.fromkeys(ranks, work), self.size, *whereabouts(self.options), **rest
        )

    def perform(
        self, work: dict[int, Any], observer: Observer, frames: Sequence[Any] = (), **rest: Any
    ) -> Result:
        """Run the user's work, with `requests.Run`'s other fields. A fault is healed and raised."""
        run = requests.Run(work, self.size, *whereabouts(self.options), **rest)
        done, received = self.submit(run, observer, frames)
        parts = iter(received)
        return Result(
            done.value, {r: [*itertools.islice(parts, n)] for r, n in done.frames.items()}
        )

    def query(self, work: dict[int, Any], seconds: float) -> dict[int, Any]:
        """Get answers from those ranks that are free and quick, and wait for no busy one."""
        try:
            query = self._as_step(requests.Query(work, seconds, *whereabouts(self.options)))
            return self.ask(query)
        except DistributedError:
            return {}

    def assist(self, request: tasks.Assist, ranks: Sequence[int]) -> list[Any]:
        answers = self.query(dict.fromkeys(ranks, request), _ASSIST_SECONDS)
        return [answer for answer in answers.values() if answer]

    def traces(self) -> list[Trace]:
        """Fetch the last cell's calls, from each rank that ran it and can still say."""
        answers = self.query(
            dict.fromkeys(self.cluster_status().cell_ranks, tasks.FetchTrace()), 60
        )
        traces = [pickle.loads(answer) for answer in answers.values() if answer]
        return [trace for trace in traces if trace.end > trace.start]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Keep other jobs from coming between this thread's, as long as those keep coming."""
        number = self._local.transaction = next(self._transactions)
        self._local.continues = False
        try:
            yield
        finally:
            self._local.transaction = None
            self._connection.send(requests.Release(number))

    def renew(self) -> None:
        """Say that the transaction is making progress."""
        self._connection.send(requests.Renew())

    def tell(self, message: requests.FromClient, frames: Sequence[Any] = ()) -> None:
        """Send a message that has no answer."""
        self._connection.send(message, frames=frames)

    # Its life.

    def check(self, options: Options, idle_timeout: float | None, observer: Observer) -> None:
        """Raises what differs, unless the ranks that run have these options."""
        if idle_timeout is not None:
            check_seconds("--idle-timeout", idle_timeout)
        self.submit(requests.Start(options, environment(), idle_timeout), observer)
        self.started = False

    def restart(
        self,
        ranks: Ranks,
        changes: Mapping[str, Any],
        observer: Observer,
        restore: requests.Restore | None = None,
    ) -> None:
        if ranks is not None and changes:
            raise BadOption("--ranks replaces ranks as they were. Leave out the other options.")
        if ranks is not None:
            self.submit(requests.Replace(ranksets.parse(ranks, self.size, "--ranks")), observer)
        else:
            restore = self._renew_all(changes, observer, restore)
        if restore is not None:
            self.submit(restore, observer)

    def _renew_all(
        self, changes: Mapping[str, Any], observer: Observer, restore: requests.Restore | None
    ) -> requests.Restore | None:
        """Restart every rank. Gives `restore` back, if that is still to be done."""
        options = self.options.changed(changes)
        if self.detached:
            self._check_open()
        if self._connection.ended is None:
            self.submit(requests.Restart(options, environment(), restore), observer)
            return None
        self._restarting = True
        try:
            self._close(_STOPPED)
            self._open(options, self._known.idle_timeout, observer)
        finally:
            self._restarting = False
        return restore

    def stop(self) -> None:
        """End the ranks and all that they started, with whatever they hold, and wait for that."""
        if os.getpid() != self._process or not self.running:  # A forked child may be exiting.
            return
        self.before_leaving.close()
        with InterruptGuard() as guard:
            replies.stop(self._connection, guard, self._found.record.pid)
            self._close(_STOPPED)
            if self._connection.died:
                discovery.free_snapshots(self._found)

    def detach(self) -> None:
        if self.name is None:
            raise BadOption(
                "These ranks have no name, so nobody could attach to them again. "
                "Start a cluster with --name to leave it running."
            )
        if self.running:
            self.before_leaving.close()
            self._close(f"This client has detached from {self.name!r}. Attach to it again.")

    def leave(self) -> None:
        """Stop a cluster that has no name, or detach from any other, as at this process's end."""
        if os.getpid() != self._process:
            return
        if self.name is None:
            stopping.save_and_stop(self, Observer())
        else:
            self.detach()

    def _open(
        self, options: Options | None, idle_timeout: float | None, observer: Observer
    ) -> None:
        def tick() -> None:
            if guard.newly_pressed():
                raise plain(KeyboardInterrupt("Stopped while starting the coordinator."))
            observer.tick()

        with InterruptGuard() as guard:
            if self.name is None:
                self._found = discovery.start_unnamed(tick)
            elif options is None:
                self._found = discovery.find(self.name)
            else:
                self._found = discovery.find_or_start(self.name, tick, options.is_lasting)
            self._connection = Connection(self._found.folder, self._found.record.port, self._hear)
            self._closed = None
            atexit.register(self.leave)
            try:
                greeting = requests.GetStatus() if self._onlooker else requests.Attach()
                self._known = self.ask(greeting)
                self._connection.log.info("Connected to a cluster that is %s.", self._known.state)
                if options is not None:
                    start = requests.Start(options, environment(), idle_timeout)
                    self.started = self.submit(start, observer, guard=guard)[0].value
            except BaseException:
                self.leave()
                raise

    def _close(self, why: str) -> None:
        self._closed = why
        atexit.unregister(self.leave)
        self._connection.close()
        if self._found.child is not None:
            self._found.child.wait()
        if self._found.temporary:
            shutil.rmtree(self._found.folder.parent, ignore_errors=True)

    def _guard(self) -> InterruptGuard:
        return InterruptGuard(ranks_outlive_us=self.name is not None)

    def _check_open(self) -> None:
        if self._closed is not None:
            raise DistributedError(self._closed)

    def _gone(self) -> DistributedError:
        lost = self.lost
        return DistributedError(
            f"{lost}\nRun `%dist restart` for fresh ranks." if lost else self._closed or _STOPPED
        )

    def _hear(self, message: object, frames: list[Any]) -> None:
        if isinstance(message, ClusterStatus):
            self._known = message
        elif isinstance(message, requests.Comm) and self.on_comm is not None:
            self.on_comm(message, frames)
        elif isinstance(message, debugging.Paused | requests.Ended) and self.on_paused is not None:
            self.on_paused(getattr(message, "ranks", {}))

    # Requests.

    def _as_step(self, spec: requests.JobSpec) -> requests.Submit:
        if (transaction := getattr(self._local, "transaction", None)) is None:
            return requests.Submit(spec)
        continues, self._local.continues = self._local.continues, True
        return requests.Submit(spec, transaction, continues)

    def ask(self, question: object) -> Any:
        return replies.ask(self._connection, question, self._gone)

    def submit(
        self,
        spec: requests.JobSpec,
        observer: Observer,
        frames: Sequence[Any] = (),
        guard: InterruptGuard | None = None,
    ) -> tuple[Any, Any]:
        """Run a job, and give what `replies.follow` does."""
        step = self._as_step(spec)
        if not step.continues:
            syncing.send(getattr(spec, "options", self.options).sync, self.ask)
        with nullcontext(guard) if guard else self._guard() as guard:
            done, received = replies.follow(
                self._connection, step, self._gone, observer, guard, frames
            )
        if isinstance(done, requests.Accepted):
            return done, received
        if done.last and not isinstance(spec, requests.Run):  # A start that failed took it along.
            self.stop()
        if done.error is not None:
            raise done.error.exception()
        return done, received
