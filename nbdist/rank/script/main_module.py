"""Makes a rank's `__main__` a script's, and lends it back to IPython for each visit."""

import builtins
import getpass
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

import torch

from nbdist import frames, probes
from nbdist.group import torch_internals
from nbdist.group.world import World
from nbdist.protocol import checkpoints, control, syncing, tasks
from nbdist.protocol.scripts import Hello, Script
from nbdist.rank.checkpoint import folder as folders
from nbdist.rank.interrupts import as_task
from nbdist.rank.ipython.output import Output
from nbdist.rank.ipython.shell import RankShell
from nbdist.rank.resume.places import Place
from nbdist.rank.script import ending, source, spawning
from nbdist.rank.script.streams import Streams

_FINISHED = "finished-1"  # In a folder of snapshots. In this format it holds the script's command.
_ABSENT = object()
# What a rank's engine replaces or adds, and by which libraries take a process for a notebook.
_TAKEN: tuple[tuple[Any, str], ...] = (
    *((sys, name) for name in ("stdout", "stderr", "excepthook", "displayhook", "breakpointhook")),
    *((builtins, name) for name in ("input", "display", "get_ipython", "__IPYTHON__")),
    (getpass, "getpass"),
)


class MainModule:
    """Runs a script in a process that looks as it would under torchrun. Main thread only.

    It is made before the engine starts, and installed after.
    """

    def __init__(
        self,
        script: Script,
        order: control.Spawn,
        folder: Path,
        output: Output,
        world: World | None,
    ) -> None:
        probes.SCRIPTS.require()
        self._script, self._rank, self._world, self._output = script, order.rank, world, output
        self._synced = folder / syncing.FOLDER
        hello = Hello(order.rank, order.local_rank, script.attempt, script.run_id)
        self._streams = Streams(hello, output, script.is_named)
        welcome = self._streams.welcome
        given = {"TORCHELASTIC_ERROR_FILE": str(folder / f"{order.engine}.error.json")}
        for name, value in (given | dict(welcome.env if welcome else {})).items():
            os.environ.setdefault(name, value)
        self._directory = welcome.directory if welcome else script.directory
        self._program, *arguments = welcome.argv if welcome else script.argv
        self._arguments = [w.replace("${local_rank}", str(order.local_rank)) for w in arguments]
        self._plain = [getattr(owner, name, _ABSENT) for owner, name in _TAKEN]
        self._path, self._pid = list(sys.path), os.getpid()
        self._names: dict[str, Any] = {}
        self._runs = self._has_exited = False  # Its own code runs; it has called `os._exit`.

    @contextmanager
    def starting_engine(self) -> Iterator[None]:
        """Undo what the engine does for a notebook's sake, such as to set FORCE_COLOR."""
        environ = dict(os.environ)
        with ending.no_exit_handlers():
            yield
        os.environ.clear()
        os.environ.update(environ)

    def install(
        self, shell: RankShell, given: Mapping[str, object], leave: Callable[[], NoReturn]
    ) -> None:
        """Hide the engine. `leave` ends the script's task where it stands, and serves others."""
        self._shell, self._namespace = shell, shell.user_ns
        self._notebooks = _swap(self._plain)
        self._given, self._ipythons = given, dict(self._namespace)
        self._namespace.clear()
        self._namespace.update(vars(ModuleType("__main__")), __builtins__=builtins)
        if sys.version_info < (3, 14):
            self._namespace["__annotations__"] = {}
        shell.set_current(False)
        with suppress(OSError):  # Another host may not have it.
            os.chdir(self._directory)
        if self._script.synced_file is not None:
            self._program = self._in_copy(self._script.synced_file)
        sys.argv = ["-m" if self._script.is_module else self._program, *self._arguments]
        if not self._script.is_module:
            self._program = os.path.abspath(self._program)  # The script may change its directory.
        sys.path[:] = [*map(self._in_copy, self._script.synced_path), *self._path]
        if not os.environ.get("PYTHONSAFEPATH"):
            file = os.path.realpath(self._program)
            home = file if os.path.isdir(file) else os.path.dirname(file)
            source.put_first(os.getcwd() if self._script.is_module else home)
        ending.keep_users_handlers()
        self._catch_exit(leave)
        spawning.refuse(self._script.command)

    @contextmanager
    def visited(self) -> Iterator[None]:
        """Give the block a notebook's streams and prompts, and the names that every rank has.

        Those stay, for a hook that the visit leaves behind. IPython's own names go again.
        """
        own, names = _swap(self._notebooks), self._namespace
        lent = {name: value for name, value in self._ipythons.items() if name not in names}
        names.update(
            {name: each for name, each in self._given.items() if name not in names}, **lent
        )
        self._shell.set_current(True)
        try:
            yield
        finally:
            self._shell.set_current(False)
            _swap(own)
            for name in (name for name in lent if names.get(name, _ABSENT) is lent[name]):
                del names[name]

    @contextmanager
    def halted(self) -> Iterator[None]:
        """Hide the default group again afterwards, if the script has none. Other tasks do."""
        has_group, self._runs = torch.distributed.is_initialized(), False
        yield
        self._runs = True
        if not has_group:
            torch_internals.hide_default()

    def read(self) -> tasks.ScriptRead | checkpoints.Refusal:
        try:
            text = source.read(self.locate())
        except source.NotFound as error:
            return checkpoints.Refusal(str(error))
        if self._script.folder is None:
            return tasks.ScriptRead(text)
        folder = Path(self._script.folder)
        finished = (folder / _FINISHED).read_text() if (folder / _FINISHED).is_file() else None
        return tasks.ScriptRead(text, (folder / folders.METADATA).is_file(), finished)

    def run(self, code: str, place: Place, go_on: Callable[[CodeType], CodeType]) -> None:
        """Run the script from a place, whose statement's code `go_on` replaces."""
        file = self.locate()["__file__"]
        self._namespace["__doc__"], statements = source.statements(code, file)
        if self._world is not None and not place.settings:
            torch_internals.hide_default()
        self._runs, self._has_exited = True, False
        try:
            for statement in self._shell.in_turn(statements, place.statement, go_on):
                as_task(partial(exec, statement, self._namespace))
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
        except Exception as error:
            self._log(error)
            raise
        finally:
            self._runs = False
            self._shell.end_statements()

    def end(self, order: tasks.EndScript) -> None:
        if order.exits and not self._has_exited:
            self._runs = True
            ending.finish(self._namespace, joins=order.succeeded)
            self._runs = False
        if order.finished and self._script.folder and self._rank == 0:
            os.makedirs(self._script.folder, exist_ok=True)
            Path(self._script.folder, _FINISHED).write_text(self._script.command)
        if not order.exits:
            ending.flush_files()
            self._streams.give_back()

    def locate(self) -> dict[str, Any]:
        """Find the script, and tell `__main__` where it is. Give the names that say so."""
        if not self._names:
            find = source.of_module if self._script.is_module else source.of_file
            self._names = find(self._program)
            frames.claim(self._names["__file__"])
            self._namespace.update(self._names)
            self._shell.user_ns_hidden.update(self._names)
            if sys.argv[:1] == ["-m"]:
                sys.argv[0] = self._names["__file__"]
        return self._names

    def _in_copy(self, path: str) -> str:
        return syncing.located(path, self._synced)

    def _log(self, error: Exception) -> None:
        """Pass an error to the script's own hook, or to its log. The command shows it anyway."""
        is_redirected = self._streams.welcome is not None and self._streams.welcome.is_redirected
        if is_redirected or sys.excepthook is not sys.__excepthook__:
            own = error.__traceback__
            while own is not None and own.tb_frame.f_code.co_filename.startswith(frames.OURS):
                own = own.tb_next
            with suppress(Exception):
                sys.excepthook(type(error), error.with_traceback(own), own)

    def _catch_exit(self, leave: Callable[[], NoReturn]) -> None:
        """Have `os._exit(0)` end the script well, as it does under torchrun, and not the rank."""
        exit_now = os._exit

        def exit_script(status: int) -> NoReturn:
            if os.getpid() == self._pid:
                self._output.flush()
                if (
                    status == 0
                    and self._runs
                    and threading.current_thread() is threading.main_thread()
                ):
                    self._runs, self._has_exited = False, True
                    leave()
            exit_now(status)

        os._exit = exit_script


def _swap(values: list[Any]) -> list[Any]:
    """Set what an engine takes over, and give what it was."""
    before = [getattr(owner, name, _ABSENT) for owner, name in _TAKEN]
    for (owner, name), value in zip(_TAKEN, values, strict=True):
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif hasattr(owner, name):
            delattr(owner, name)
    return before
