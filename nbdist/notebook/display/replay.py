"""Tells a page that has been reloaded what recent cells have shown. labextension/ is its side.

It reads every message that the kernel sends, so a plain cell's output is kept as the ranks' is.
The page asks on the control channel, which a kernel hears even while a cell runs.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from jupyter_client.session import json_packer

from nbdist.notebook.display.record import Output, Run

_MAX_CELLS = 256
_MAX_BYTES = 16 * 2**20
# The server counts a kernel as idle after any other request, and might then cull a busy one.
_REQUEST = "kernel_info_request"
_OUTPUTS = {"display_data", "execute_result", "stream", "error"}
_READ = {
    *_OUTPUTS,
    *("update_display_data", "clear_output", "comm_msg", "execute_input", "execute_reply"),
}

_recorder: "Recorder | None" = None


def install(shell: Any) -> None:
    global _recorder
    if getattr(shell, "kernel", None) is not None:
        _recorder = Recorder(shell.kernel)
        _recorder.begin(shell.kernel.get_parent(), len(shell.history_manager.input_hist_raw) - 1)


def run_of(request: dict[str, Any]) -> Run | None:
    """Find a request's run, if the front end names its cells, as JupyterLab and VS Code do."""
    return _recorder.run_of(request.get("header", {})) if _recorder else None


def is_cell_running() -> bool:
    return _recorder is not None and _recorder.is_cell_running()


class Recorder:
    """Keeps the last run of each cell. Any thread may send, so a lock orders what is read."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._process = kernel, os.getpid()
        self._lock = threading.RLock()
        self._runs: dict[str, Run] = {}  # By request.
        self._displays: weakref.WeakValueDictionary[str, Output] = weakref.WeakValueDictionary()
        self._captured: dict[str, str] = {}  # For each Output widget, the request that it takes.
        self._pages: set[str] = set()  # Those that have asked.
        self._send, kernel.session.send = kernel.session.send, self._send_and_read
        self._answer = kernel.control_handlers[_REQUEST]
        kernel.control_handlers[_REQUEST] = self._replay_and_answer
        kernel.raw_input = self._noting_prompts(kernel.raw_input, password=False)
        kernel.getpass = self._noting_prompts(kernel.getpass, password=True)

    def run_of(self, header: dict[str, Any]) -> Run | None:
        return self._runs.get(header.get("msg_id", ""))

    def is_cell_running(self) -> bool:
        with self._lock:
            return any(run.running for run in self._runs.values())

    def begin(self, request: dict[str, Any], count: int | None) -> Run | None:
        if "cellId" not in request.get("metadata", {}) or "code" not in request["content"]:
            return None
        with self._lock:
            run = Run(request, count)
            for earlier in [each for each in self._runs.values() if each.cell == run.cell]:
                earlier.replaced = True
                del self._runs[earlier.request]
            self._runs[run.request] = run
            self._announce(run)
            return run

    def _send_and_read(self, stream: Any, what: Any, *rest: Any, **named: Any) -> Any:
        kind = what if isinstance(what, str) else what["header"]["msg_type"]
        if kind not in _READ or os.getpid() != self._process:  # A fork's lock may be held.
            return self._send(stream, what, *rest, **named)
        with self._lock:
            if (message := self._send(stream, what, *rest, **named)) is not None:
                request = named.get("parent", rest[1] if rest[1:] else None)
                self._read(kind, message["content"], message["parent_header"], request or {})
            return message

    def _read(self, kind: str, content: Any, parent: Any, request: dict[str, Any]) -> None:
        run = self.run_of(parent)
        if not isinstance(content, dict):  # Its sender has packed it.
            return
        if kind == "execute_input":
            self.begin(request, content["execution_count"])
        elif kind == "execute_reply":
            if run := run or (content["status"] == "aborted" and self.begin(request, None)):
                self._finish(run)
        elif kind == "comm_msg":
            self._note_capture(content)
        elif kind == "update_display_data":
            self._show(run, "display_data", content, update=True)
        elif run is None or run.request in self._captured.values():
            return
        elif kind == "clear_output":
            run.clear(content.get("wait", False))
        else:
            self._show(run, kind, content, update=False)

    def _show(self, run: Run | None, kind: str, content: dict[str, Any], update: bool) -> None:
        display_id = (content.get("transient") or {}).get("display_id")
        output = self._displays.get(display_id) if display_id else None
        if output is None and (update or run is None):
            return
        packed = json_packer(content | {"output_type": kind})
        if output is None:
            output = Output(packed, weakref.ref(run))  # type: ignore[arg-type]
        tag = (content.get("metadata") or {}).get("nbdist")
        output.packed, output.live = packed, isinstance(tag, dict) and bool(tag.get("live"))
        if display_id:
            self._displays[display_id] = output
        if not update and run is not None:
            run.add(output)
        elif tag is None and (owner := output.run()):  # A page finds ours in a saved notebook.
            owner.changed = time.time()

    def _note_capture(self, content: dict[str, Any]) -> None:
        data = content.get("data")
        state = data.get("state") if isinstance(data, dict) else None
        if isinstance(state, dict) and "msg_id" in state:
            self._captured.pop(content["comm_id"], None)
            if state["msg_id"]:
                self._captured[content["comm_id"]] = state["msg_id"]

    def _finish(self, run: Run) -> None:
        run.running, run.changed = False, time.time()
        self._announce(run)
        size = sum(each.size for each in self._runs.values())
        for each in list(self._runs.values()):
            if (size > _MAX_BYTES or len(self._runs) > _MAX_CELLS) and not each.is_live:
                size -= self._runs.pop(each.request).size

    def _noting_prompts(self, ask: Callable[..., str], password: bool) -> Callable[..., str]:
        def note(prompt: dict[str, Any] | None) -> None:
            with self._lock:
                if run := self.run_of(self._kernel.get_parent().get("header", {})):
                    run.prompt = prompt
                    self._announce(run)

        def noting(prompt: object = "", *rest: Any, **named: Any) -> str:
            sys.stdout.flush()
            note({"prompt": str(prompt), "password": password})
            try:
                return ask(prompt, *rest, **named)
            finally:
                note(None)

        return noting

    def _announce(self, run: Run) -> None:
        """Say how a run stands, if a page other than its own is following."""
        if self._pages - {run.session}:
            self._send(self._kernel.iopub_socket, "nbdist_run", run.state())

    def _replay_and_answer(self, stream: Any, ident: Any, request: dict[str, Any]) -> Any:
        if request["metadata"].get("nbdist") == "replay":
            with self._lock:
                self._pages.add(request["header"]["session"])
                runs = [run.state() | {"outputs": run.outputs()} for run in self._runs.values()]
                self._send(self._kernel.iopub_socket, "nbdist_replay", {"runs": runs}, request)
            if live := sys.modules.get("nbdist.notebook.display.live"):
                live.reopen()
        return self._answer(stream, ident, request)
