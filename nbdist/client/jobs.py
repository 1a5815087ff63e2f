"""Starts and follows background jobs, and asks for snapshots."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbdist import spawn
from nbdist.client import push_pull
from nbdist.client.environment import whereabouts
from nbdist.client.observer import Observer
from nbdist.client.session import Session
from nbdist.errors import DistributedError, plain
from nbdist.protocol import requests
from nbdist.protocol.options import check_seconds
from nbdist.ranksets import BadOption

OnEnd = Callable[[BaseException | None], None]
Path = str | os.PathLike[str]
_CLASHES = (
    ("background", "setup"), ("background", "trace"), ("background", "local"), ("restarts", "setup")
)  # fmt: skip


class Job:
    """Follows code in the background. Get one from `Cluster.submit`. Any thread may use it.

    >>> import nbdist
    >>> with nbdist.start(n=2) as cluster:
    ...     job = cluster.submit("for step in range(10**9): nbdist.safe_point()")
    ...     first, second = cluster.pull("step")
    ...     job.cancel()
    ...     first == second, job.done()
    (True, True)
    """

    def __init__(self, session: Session, cell: int) -> None:
        self._session, self._cell = session, cell
        self._ended = threading.Event()
        self._error: BaseException | None = None

    def done(self) -> bool:
        """Say whether it has ended, in any way."""
        return self._ended.is_set()

    def wait(self, timeout: float | None = None) -> None:
        """Wait for its end, and raise its error if it had one.

        After `timeout` seconds this raises TimeoutError, and the job goes on.
        """
        if timeout is not None and timeout != 0:
            check_seconds("timeout", timeout)
        if not self._ended.wait(timeout):
            raise plain(TimeoutError(f"The job is still running after {timeout:g} s."))
        if isinstance(self._error, KeyboardInterrupt):  # Nobody has interrupted the caller.
            raise DistributedError(f"The job was cancelled. {self._error}")
        if self._error is not None:
            raise self._error

    def cancel(self) -> None:
        """Stop it as the stop button would, at a safe point if it trains, and wait for that."""
        if not self.done():
            cancel(self._session, self._cell, Observer())
            self._ended.wait()

    def __repr__(self) -> str:
        error = f" with {type(self._error).__name__}" if self._error else ""
        return f"<nbdist.Job: cell {self._cell}, {f'ended{error}' if self.done() else 'running'}>"

    def _follow(self, rest: Callable[[], tuple[requests.Done, Any]], on_end: OnEnd) -> None:
        try:
            error = rest()[0].error
            self._error = error.exception() if error else None
        except Exception as lost:
            self._error = lost
        try:
            on_end(self._error)
        finally:
            self._ended.set()


def start(
    session: Session,
    cell: requests.Run,
    observer: Observer,
    on_end: OnEnd,
    on_start: Callable[[int], None] = lambda cell: None,
) -> Job:
    """Start a background job. A thread then feeds `observer`, and gives `on_end` any error."""
    try:
        accepted, rest = session.submit(cell, observer)
    except BaseException:
        observer.close()
        raise
    on_start(accepted.cell)
    job = Job(session, accepted.cell)
    spawn.thread(lambda: job._follow(rest, on_end), "nbdist-job")
    return job


def wait(session: Session, observer: Observer) -> None:
    job, error = session.follow(requests.Wait(), observer)
    if error is not None:
        raise error
    if job.state != "succeeded":
        goes_on = f"{job.label.capitalize()} goes on, and `%dist cancel` stops it."
        raise plain(KeyboardInterrupt(f"Stopped waiting. {goes_on}"))


def cancel(session: Session, cell: int | None, observer: Observer) -> str:
    """Stop a background job, and say how it ended."""
    job, error = session.follow(requests.Wait(cell, cancels=True), observer)
    if error is None:
        return f"{job.label.capitalize()} has ended by itself."
    if isinstance(error, KeyboardInterrupt):
        return f"{job.label.capitalize()}: {error}"
    return f"{job.label.capitalize()} has ended with {job.error}. `%dist wait` shows it."


def snapshot(
    session: Session,
    names: Sequence[str],
    every: float | None,
    folder: Path | None,
    off: bool,
    observer: Observer,
    keep: int | None = None,
) -> None:
    push_pull.check_names(names)
    takes = bool(names) or any(each is not None for each in (every, folder, keep))
    if off and takes:
        raise BadOption("--off goes alone: it ends all snapshots.")
    if every is not None:
        check_seconds("--every", every)
    if keep is not None and (type(keep) is not int or keep < 2):
        raise BadOption(f"--keep {keep!r}: give a number from 2 up, so that one can be bad.")
    if keep is not None and folder is None:
        raise BadOption("--keep says how many snapshots a folder holds. Add --dir.")
    if takes or off:
        spec = requests.TakeSnapshot([*dict.fromkeys(names)], every, absolute(folder), keep, off)
        session.submit(spec, observer)
    else:
        observer.say(session.ask(requests.GetSnapshots()))


def restoring(session: Session, folder: Path | None, back: int = 0) -> requests.Restore:
    if type(back) is not int or back < 0:
        raise BadOption(f"--back {back!r}: give a number from 0 up. 1 is the last but one.")
    return requests.Restore(absolute(folder), *whereabouts(session.options), back)


def check_flags(flags: Mapping[str, object]) -> None:
    """Refuse a cell's flags if they cannot go together."""
    restarts = flags["restarts"]
    if type(restarts) is not int or restarts < 0:
        raise BadOption(f"--restarts {restarts!r}: give a number from 0 up.")
    for first, second in _CLASHES:
        if flags.get(first) and flags.get(second):
            raise BadOption(f"--{first} cannot go with --{second}. Leave one out.")


def check_restart(restore: bool, folder: Path | None) -> None:
    if folder is not None and not restore:
        raise BadOption("--dir says where to restore from. Add --restore.")
    if not isinstance(restore, bool):
        raise BadOption(f"--restore {restore!r}: give True or False. A folder goes in --dir.")


def path_text(flag: str, path: Path) -> str:
    if not isinstance(path, str | os.PathLike):
        raise BadOption(f"{flag} {path!r}: give a path, as text or as a pathlib.Path.")
    return os.fspath(path)


def absolute(folder: Path | None, flag: str = "--dir") -> str | None:
    """Make a folder's path mean the same to the ranks, wherever a cell takes them later."""
    if folder is None:
        return None
    text = path_text(flag, folder)
    if not text.strip() or "://" in text or "\0" in text:
        raise BadOption(f"{flag} {text!r}: give the path of a folder that every host has mounted.")
    return os.path.abspath(os.path.expanduser(text))
