"""Stops a task at a notebook's breakpoints. Until a task has some, debugpy is not even imported."""

import linecache
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import torch

from nbdist.protocol import debugging, syncing
from nbdist.protocol.debugging import ANSWER_SECONDS, Breakpoints, Command, Debug, Json, Pause
from nbdist.rank.interrupts import Interrupts

if TYPE_CHECKING:
    from nbdist.rank.debugging.adapter import Adapter


class Debugger:
    """Traces the tasks that the coordinator names. The link's thread passes on its orders."""

    def __init__(self, interrupts: Interrupts, folder: Path, report: Callable[[], None]) -> None:
        """`report` tells the coordinator at once how the rank stands."""
        self._interrupts, self._report = interrupts, report
        self._synced = folder / syncing.FOLDER
        self._adapter: Adapter | None = None
        self._lock = threading.Lock()
        self._order = Debug(0, None)
        self._task = 0  # The one that is traced.
        self._undo = ExitStack()
        self._files: set[str] = set()  # Those in which the adapter has breakpoints.
        self._pauses, self._is_paused = 0, False
        self._pause: Pause | None = None
        self._is_stopping = False

    @property
    def pause(self) -> Pause | None:
        return self._pause if self._is_paused else None

    # On the main thread.

    def begin(self, task: int) -> None:
        if self._order.task != task or self._order.breakpoints is None:
            return
        try:
            from nbdist.rank.debugging.adapter import Adapter

            adapter = self._adapter = self._adapter or Adapter(self._pausing, self._on_stopped)
            with self._lock:
                self._task = task
                done = self._set(self._order.breakpoints)
            done(ANSWER_SECONDS)
            # On a GPU a backward pass would run on a thread of torch's, which never stops.
            self._undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            self._undo.callback(adapter.disable_tracing)
            adapter.follow()
        except Exception as error:  # Another host may have another debugpy.
            why = f"{type(error).__name__}: {error}"
            print(f"The debugger cannot run on this rank, so nothing stops. {why}", file=sys.stderr)

    def end(self, halts: bool) -> None:
        """Stop tracing. A step goes on after a halt, if the task that resumes it is traced."""
        if self._task and self._adapter is not None:
            self._undo.close()
            with self._lock:
                self._task = 0
                self._set(None)
            if not halts:
                self._adapter.let_go()

    @contextmanager
    def _pausing(self, frame: FrameType) -> Iterator[bool]:
        if self._is_stopping or not self._task or self._order.breakpoints is None:
            yield False
            return
        presses = self._interrupts.delivered
        self._pauses, self._pause = self._pauses + 1, None
        self._is_paused = True
        try:
            yield True
        finally:
            self._is_paused = False
        if self._interrupts.delivered > presses and not self._interrupts.users_handler():
            raise KeyboardInterrupt  # It has ended what the user typed into the debugger.
        self._interrupts.deliver_pending(frame)  # Before the line runs.

    # On other threads.

    def obey(self, order: Debug) -> None:
        with self._lock:
            self._is_stopping &= order.task == self._order.task
            self._order = order
            if order.task == self._task and self._adapter is not None:
                self._set(order.breakpoints)
                if order.breakpoints is None:
                    self._adapter.let_go()

    def give_way(self, at_once: bool) -> None:
        """Pass all further breakpoints, for the stop button. `at_once`, also leave this one."""
        self._is_stopping = True
        if at_once and self._adapter is not None:
            self._adapter.let_go()

    def ask(self, command: Command, reply: Callable[[Json], None]) -> None:
        if command.name == "source":
            file = syncing.located(command.arguments["source"]["path"], self._synced)
            lines = linecache.getlines(file)
            reply({"success": bool(lines), "body": {"content": "".join(lines)}})
        elif not self._task or self._adapter is None:
            reply({"success": False, "message": "It is not being debugged."})
        elif command == debugging.END_STEP:
            if not self._is_paused:
                self._adapter.let_go()
            reply({"success": True})
        else:
            if command.name == "pause" and (pause := self.pause):
                self._pauses += 1  # It may have been told to go on, and now stay after all.
                self._pause = pause._replace(number=self._pauses)
            response = self._adapter.request(*command)
            response.add_done_callback(lambda done: reply(self._named_for_client(done.result())))

    def _on_stopped(self, event: Json) -> None:
        text = ": ".join(filter(None, (event.get("text"), event.get("description"))))
        self._pause = Pause(self._pauses, event["reason"], text)
        self._report()

    def _named_for_client(self, response: Json) -> Json:
        for frame in response.get("body", {}).get("stackFrames", ()):
            path = frame["source"]["path"]
            frame["source"] = {"path": path.replace(f"{self._synced}/", syncing.PREFIX, 1)}
        return response

    def _set(self, wanted: Breakpoints | None) -> Callable[[float], object]:
        """Replace the adapter's breakpoints, and give what waits for that."""
        assert self._adapter is not None
        wanted = wanted or Breakpoints()
        lines = {syncing.located(f, self._synced): at for f, at in wanted.lines.items()}
        files, self._files = self._files | lines.keys(), set(lines)
        self._adapter.opened = self._files
        for file in files:
            arguments = {"source": {"path": file}, "breakpoints": lines.get(file, [])}
            self._adapter.request("setBreakpoints", arguments)
        filters = {"filters": list(wanted.exceptions)}
        return self._adapter.request("setExceptionBreakpoints", filters).result
