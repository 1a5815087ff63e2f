"""Runs debugpy inside a rank, over a pair of sockets that no other process can reach.

All that nbdist knows of debugpy's insides is here. Importing this module imports debugpy.
"""

import importlib
import itertools
import os
import socket
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from functools import partial
from types import FrameType
from typing import Any
from unittest import mock

from nbdist import frames
from nbdist.group.transports.base import TransportThread
from nbdist.protocol.debugging import ANSWER_SECONDS, Json
from nbdist.rank.interrupts import as_task

# It would warn of frozen modules, leave variables in the environment, and take over `breakpoint`.
with (
    mock.patch.dict(os.environ, PYDEVD_DISABLE_FILE_VALIDATION="1"),
    mock.patch.multiple(
        sys, breakpointhook=sys.breakpointhook, __breakpointhook__=sys.__breakpointhook__
    ),
):
    importlib.import_module("debugpy.server")  # Makes its own copy of pydevd importable.
    import pydevd
    from _pydevd_bundle import pydevd_vars
    from debugpy.common.messaging import JsonIOStream

_OPTIONS = {
    "justMyCode": True,
    "steppingResumesAllThreads": False,
    "terminateChildProcesses": False,
    "variablePresentation": {"special": "hide", "protected": "group"},
}


class Adapter(pydevd.PyDB):
    """Speaks the Debug Adapter Protocol for the main thread. No other thread ever stops.

    `pausing` surrounds each stop, and gives whether to make it. `on_stopped` gets the event's body,
    once requests can see the frames.
    """

    def __init__(
        self,
        pausing: Callable[[FrameType], AbstractContextManager[bool]],
        on_stopped: Callable[[Json], None],
    ) -> None:
        super().__init__()
        pydevd.pydevd_tracing.restore_sys_set_trace_func()  # It would object to a halt's tracer.
        evaluate = pydevd_vars.evaluate_expression
        pydevd_vars.evaluate_expression = lambda *a, **k: as_task(partial(evaluate, *a, **k))
        self.opened: Collection[str] = ()  # Libraries' files that are debugged as the user's are.
        self._pausing, self._on_stopped, self._pid = pausing, on_stopped, os.getpid()
        self._numbers, self._waiting = itertools.count(1), dict[int, Future[Json]]()
        self._writing = threading.Lock()
        ours, theirs = socket.socketpair()
        self._stream = JsonIOStream.from_socket(ours)
        self.initialize_network(theirs, terminate_on_socket_close=False)
        TransportThread(self._read, "nbdist-debugger").start()
        self.start_auxiliary_daemon_threads()
        os.register_at_fork(after_in_child=self.disable_tracing)
        self.request("initialize", {"adapterID": "nbdist"})
        self.request("attach", _OPTIONS)
        self.request("setDebuggerProperty", {"multiThreadsSingleNotification": False})
        self.request("configurationDone", {})
        threads = self.request("threads", {}).result(ANSWER_SECONDS)["body"]["threads"]
        self._thread = next(t["id"] for t in threads if t["name"] == threading.main_thread().name)

    def request(self, command: str, arguments: Json) -> "Future[Json]":
        """Send a request, from any thread. A thread that it names is the main one."""
        if "threadId" in arguments:
            arguments = arguments | {"threadId": self._thread}
        with self._writing:
            number = next(self._numbers)
            response = self._waiting[number] = Future()
            message = {"seq": number, "type": "request", "command": command}
            self._stream.write_json(message | {"arguments": arguments})
        return response

    def follow(self) -> None:
        """Begin to trace the main thread, with the frames that it is in already."""
        if pydevd.PYDEVD_USE_SYS_MONITORING:  # This claims the process's monitoring for a debugger.
            self.enable_tracing(apply_to_all_threads=True)
        self.enable_tracing()
        self.set_trace_for_frame_and_parents(threading.get_ident(), sys._getframe())

    def let_go(self) -> None:
        """End any stop or step, at once."""
        pydevd.PyDevdAPI().request_resume_thread("*")

    # What pydevd calls.

    def do_wait_suspend(self, thread: Any, frame: FrameType, *rest: Any, **more: Any) -> None:
        if thread is not threading.main_thread() or os.getpid() != self._pid:
            pydevd.PyDevdAPI().request_resume_thread(pydevd.get_current_thread_id(thread))
            return
        with self._pausing(frame) as stops:
            if stops:
                super().do_wait_suspend(thread, frame, *rest, **more)
            else:
                self.let_go()

    def in_project_scope(self, frame: FrameType, absolute_filename: str | None = None) -> bool:
        file = frame.f_code.co_filename
        return frames.is_users(file) or file in self.opened

    def dont_trace_external_files(self, abs_path: str) -> bool:
        return abs_path.startswith(frames.OURS)

    def set_tracing_for_untraced_contexts(self, *rest: Any, **more: Any) -> None:
        with frames.of_all_threads():  # It walks other threads' frames.
            super().set_tracing_for_untraced_contexts(*rest, **more)

    def _read(self) -> None:
        with suppress(OSError, EOFError):
            while True:
                message = self._stream.read_json()
                if message["type"] == "response":
                    if response := self._waiting.pop(message["request_seq"], None):
                        response.set_result(message)
                elif message.get("event") == "stopped":
                    self._on_stopped(message["body"])
