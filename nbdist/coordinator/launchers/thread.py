"""The thread that works the launcher, whose calls may block for as long as sbatch or ssh takes."""

import os
import resource
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from queue import Empty, Queue

from nbdist.coordinator import events, launchers
from nbdist.coordinator.launchers.base import Contact, Launcher, tasks
from nbdist.errors import StartError
from nbdist.protocol.control import HostReady
from nbdist.protocol.requests import Environment, JobError
from nbdist.ranksets import BadOption

_STARTING_POLL_SECONDS, _POLL_SECONDS = 0.05, 0.2
_DESCRIPTORS_PER_RANK = 6  # Its sockets, and perhaps those of an agent and its ssh.
_SPARE_DESCRIPTORS = 128


class LauncherThread:
    """Owns the launcher and this process's environment, and obeys commands in order.

    It shares nothing with the coordinator's thread: commands come by a queue, and all that it
    learns goes to `post` as events.
    """

    def __init__(self, post: Callable[[events.Event], None]) -> None:
        self._post = post
        self._commands: Queue[events.LauncherCommand | Contact] = Queue()
        self._prepared: tuple[Launcher, Environment] | None = None
        self._launcher: Launcher | None = None
        self._hosts: Mapping[str, HostReady] = {}
        self._status = events.LauncherStatus()
        threading.Thread(target=self._serve, name="nbdist-launcher", daemon=True).start()

    def put(self, command: events.LauncherCommand | Contact) -> None:
        """A Contact starts the launcher that was last prepared."""
        self._commands.put(command)

    def _serve(self) -> None:
        inquiry = 0
        try:
            while True:
                command = None
                with suppress(Empty):
                    pause = _POLL_SECONDS if self._status.offers else _STARTING_POLL_SECONDS
                    command = self._commands.get(timeout=pause)
                match command:
                    case events.PrepareLauncher():
                        self._poll(inquiry)  # Whether the running one can be kept depends on it.
                        self._post(events.LauncherPrepared(self._prepare(command)))
                    case Contact():
                        inquiry = 0
                        self._launch(command)
                    case events.HostsReady(hosts):
                        self._hosts = hosts
                    case events.Inquire(number):
                        inquiry = number
                    case events.StopLauncher():
                        self._stop(command)
                if self._commands.empty():  # A thousand deaths make one inquiry.
                    self._poll(inquiry)
        except BaseException:  # Any start or stop would hang, so the process ends aloud.
            traceback.print_exc()
            os._exit(1)

    def _prepare(self, command: events.PrepareLauncher) -> events.LauncherTraits | JobError:
        options, before = command.options, Environment(dict(os.environ))
        _adopt(replace(command.environment, directory=None))
        try:
            _allow_descriptors(options.n or sum(count or 1 for _, count in options.hosts))
            launcher = launchers.for_options(options)
            self._prepared = launcher, command.environment
            return events.LauncherTraits(
                launcher.listen_on,
                options.ports,
                options.launcher != "local",
                launcher.nearby,
                launcher.can_replace,
                launcher.host_names,
                options.orphan_seconds or command.orphan_seconds,
            )
        except Exception as error:
            return _as_start_error(error)
        finally:
            _adopt(before)

    def _launch(self, contact: Contact) -> None:
        assert self._prepared is not None
        self._launcher, environment = self._prepared
        self._hosts, self._status = {}, events.LauncherStatus()
        _adopt(environment)
        try:
            self._launcher.launch(contact)
        except Exception as error:
            self._report(replace(self._status, error=_as_start_error(error)))

    def _poll(self, inquiry: int) -> None:
        launcher, status = self._launcher, replace(self._status, inquiry=inquiry)
        if launcher is None:
            return
        if status.error is None and status.failure is None:
            try:
                if inquiry > self._status.inquiry:
                    launcher.inquire()
                offers = status.offers or launcher.offers(self._hosts)
                if offers and not status.offers:
                    launcher.check([offer.host for offer in offers])
                progress, failure = launcher.progress(), launcher.failure()
                status = replace(status, offers=offers, progress=progress, failure=failure)
            except Exception as error:
                status = replace(status, error=_as_start_error(error))
        self._report(status)

    def _report(self, status: events.LauncherStatus) -> None:
        if status != self._status:
            self._status = status
            self._post(status)

    def _stop(self, command: events.StopLauncher) -> None:
        launcher, self._launcher = self._launcher, None
        if launcher is not None:
            launcher.told, launcher.farewell = command.told, command.farewell
            agents = tasks(self._hosts)
            launcher.all_told = agents is not None and agents.keys() <= set(command.told)
            launcher.stop()
        self._post(events.LauncherStopped())


def _allow_descriptors(ranks: int) -> None:
    needed = _SPARE_DESCRIPTORS + _DESCRIPTORS_PER_RANK * ranks
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if needed > hard != resource.RLIM_INFINITY:
        raise BadOption(
            f"{ranks} ranks need {needed} open files, and the hard limit here is {hard}. "
            "Start fewer, or have `ulimit -Hn` raised."
        )
    if needed > soft != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def _adopt(environment: Environment) -> None:
    os.environ.clear()
    os.environ.update(environment.environ)
    if environment.directory is not None:
        with suppress(OSError):
            os.chdir(environment.directory)


def _as_start_error(error: Exception) -> JobError:
    if not isinstance(error, StartError | BadOption):
        error = StartError(f"The ranks could not be started. {type(error).__name__}: {error}")
    return JobError.of(error)
