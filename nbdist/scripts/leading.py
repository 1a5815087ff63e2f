"""Starts a cluster for a script, follows its job through signals and attempts, and stops it."""

import re
import shlex
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.errors import DistributedError, StartError
from nbdist.protocol import registry, requests, tasks
from nbdist.protocol.options import Options
from nbdist.protocol.scripts import Hello, Script
from nbdist.ranksets import BadOption
from nbdist.scripts import routing
from nbdist.scripts.console import Console
from nbdist.scripts.routing import STDERR, STDOUT, Routes

_SLOW_START_SECONDS = 5.0
# A notebook's remedies, and a script's.
_RESPELT = {
    r"\sRun `%dist restart` for fresh ranks\.": "",
    r"`%dist resume --dir (.+?)` brings it back": r"it goes on with `--snapshot-dir \1`",
    "in a `%%distributed --setup` cell": "at the top of a module that the script imports",
    r" `%dist restore` puts back its variables\.": "",
    r"After a death, `%dist restart` and .*? with --dir\.": "Use --max-restarts instead.",
}


class _ScriptSession(Session):
    """Adds what only the command that leads a script asks of its cluster."""

    def stay_with(
        self, job: requests.Run, observer: Observer, on_start: Callable[[], None]
    ) -> None:
        """Run a job that others may visit, and follow it to its end as if they could not."""
        with self._guard() as guard:
            done, rest = self.submit(job, observer, guard=guard)
            if isinstance(done, requests.Accepted):
                on_start()
                done = rest(guard=guard)[0]
        if done.error is not None:
            raise done.error.exception()

    def leave(self) -> None:
        if self._known.state == "new":  # Its start was cut short, so there is nothing to stay open.
            self.stop()
        super().leave()

    def pass_on(self, number: int) -> None:
        """Have the cluster end as it does on a SIGTERM, with this signal for their handlers."""
        self._connection.send(requests.Signal(number))

    def bid_farewell(self, code: int, text: str) -> None:
        """Say how the commands on other nodes are to exit, when the cluster stops."""
        self._connection.send(requests.Farewell(code, text))


class Leader(Observer):
    """Runs a script to its end, and shows what its job has to say."""

    def __init__(
        self, options: Options, name: str | None, routes: Routes, console: Console
    ) -> None:
        assert options.script is not None
        self._options, self._script, self._name = options, options.script, name
        self._routes, self._console = routes, console
        self._session: _ScriptSession | None = None
        self._local_ranks: dict[int, int] = {}
        self._signal: signal.Signals | None = None
        self._is_passed_on = False
        self._began, self._notice, self._noticed = time.monotonic(), "", ""
        self._verdict = ""

    def run(self, signals: Iterable[signal.Signals], on_start: Callable[[str], None]) -> int:
        """Give the exit code. `on_start` gets the cluster's name once the script has begun."""
        for number in signals:
            if number != signal.SIGINT and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._note_signal)
        if self._name is not None and registry.is_held(registry.folder_of(self._name)):
            raise self._name_taken()
        session = _ScriptSession(self._options, self, self._name)
        if not session.started:
            session.detach()
            raise self._name_taken()
        self._session, stays = session, False
        try:
            code = self._attempts(session, on_start)
            stays = bool(code and self._script.stays_open and session.cluster_status().last_cell)
            session.bid_farewell(code, self._verdict and f"nbdist run: {self._verdict}")
            return code
        finally:
            if stays and not session.ended and self._signal is None:
                name = shlex.quote(self._name or "")
                self.say(
                    f"The ranks stay open, for `%dist attach {name}` and then `%dist debug`. "
                    f"`nbdist stop {name}` ends them, and so does an hour without use."
                )
                session.detach()
            else:
                session.stop()

    def _attempts(self, session: _ScriptSession, on_start: Callable[[str], None]) -> int:
        while True:
            try:
                self._run_once(session, on_start)
            except (DistributedError, BadOption, KeyboardInterrupt) as error:
                self.failing(error)
                is_over = self._script.attempt == self._script.max_attempt or session.ended
                if is_over or self._signal or not isinstance(error, DistributedError):
                    return 1
            else:
                if self._signal is not None:
                    self.failing(KeyboardInterrupt())
                return int(self._signal is not None)
            script = self._script = replace(self._script, attempt=self._script.attempt + 1)
            self.say(f"Starting every rank again ({script.attempt} of {script.max_attempt}).")
            self._verdict = ""
            session.restart(None, {"script": script}, self)

    def _run_once(self, session: _ScriptSession, on_start: Callable[[str], None]) -> None:
        script, status = self._script, session.cluster_status()
        self._local_ranks = {rank: at for host in status.hosts for at, rank in enumerate(host)}
        work = dict.fromkeys(range(session.size), tasks.RunCell("", 0, command=script.command))
        job = requests.Run(work, session.size, background=True, restarts=script.restarts)
        session.stay_with(job, self, lambda: on_start(status.name))

    def _name_taken(self) -> BadOption:
        name = shlex.quote(self._name or "")
        return BadOption(
            f"--name {name}: a cluster of that name is running. Choose another, or end it with "
            f"`nbdist stop {name}`."
        )

    def _note_signal(self, number: int, _: object) -> None:
        self._signal = self._signal or signal.Signals(number)

    # As the job's observer.

    def output(self, rank: int, message: tasks.Output) -> None:
        """Show what a rank on another host has written."""
        if rank not in self._console.served and isinstance(message, tasks.Printed):
            script: Script = self._script
            hello = Hello(rank, self._local_ranks.get(rank, 0), script.attempt, script.run_id)
            descriptor = self._routes.descriptor(hello, STDOUT if message.is_stdout else STDERR)
            routing.write(descriptor, "".join(message.pieces).encode())

    def notice(self, text: str) -> None:
        self._notice = re.sub(
            "Press (?:stop|(again))", lambda found: f"Press Ctrl-C {found[1] or ''}".strip(), text
        )

    def say(self, text: str) -> None:
        self._routes.flush()
        for pattern, spelling in _RESPELT.items():
            text = re.sub(pattern, spelling, text)
        routing.say(text)

    def failing(self, error: BaseException) -> None:
        """Show the attempt's error, once."""
        if not self._verdict:
            is_named = type(error) not in (
                BadOption,
                KeyboardInterrupt,
                DistributedError,
                StartError,
            )
            self._verdict = f"{type(error).__name__}: {error}" if is_named else str(error)
            if self._signal is not None and not is_named:
                self._verdict = f"Ended by {self._signal.name}."
            self.say(self._verdict)

    def tick(self) -> None:
        if self._signal is not None and self._session is None:
            raise StartError(f"Ended by {self._signal.name}, while the ranks were starting.")
        if self._signal is not None and self._session is not None and not self._is_passed_on:
            self._is_passed_on = True
            self._session.pass_on(self._signal)
        is_slow = self._session is None and time.monotonic() - self._began > _SLOW_START_SECONDS
        is_news = self._notice not in ("", self._noticed) and not _is_usual(self._notice)
        if is_news and (is_slow or "Ctrl-C" in self._notice):
            self._noticed = self._notice
            self.say(self._notice)


def _is_usual(notice: str) -> bool:
    return notice.startswith(("Importing", "Starting the ranks", "Forming"))
