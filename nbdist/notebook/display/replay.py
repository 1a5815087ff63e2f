"""Keeps recent cells' outputs, for a page that has been reloaded. labextension/ is the other side.

The page asks on the control channel, which a kernel hears even while a cell runs.
"""

import sys
import threading
from dataclasses import dataclass, field
from typing import Any

_CELLS_KEPT = 32
_OUTPUTS_KEPT = 500  # Of one cell.
# The server counts a kernel as idle after any other request, and might then cull a busy one.
_REQUEST = "kernel_info_request"

lock = threading.RLock()  # Held while an output is sent, so that no replay overtakes a newer one.


@dataclass
class Run:
    """A Run records one run of a cell. Its fields are read and written under `lock`."""

    id: str  # The cell's.
    request: str
    session: str  # The page that ran it.
    count: int
    running: bool = True
    error: dict[str, Any] | None = None
    outputs: dict[str, dict[str, Any]] = field(default_factory=dict)  # By display id.

    def keep(self, display_id: str, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self.outputs[display_id] = {"data": data, "metadata": metadata}
        _trim(self.outputs, _OUTPUTS_KEPT)
        if _runs.get(self.id, self) is self:  # Those that still change are dropped last.
            _runs[self.id] = _runs.pop(self.id, self)
            _trim(_runs, _CELLS_KEPT)


_runs: dict[str, Run] = {}  # The last of each cell.


def install(shell: Any) -> None:
    kernel = getattr(shell, "kernel", None)
    if kernel is None:
        return
    answer = kernel.control_handlers[_REQUEST]

    def replay_and_answer(stream: Any, ident: Any, request: dict[str, Any]) -> Any:
        if request["metadata"].get("nbdist") == "replay":
            _replay(kernel, request)
        return answer(stream, ident, request)

    kernel.control_handlers[_REQUEST] = replay_and_answer
    shell.events.register("post_run_cell", lambda result: _finish(kernel, result))


def run_of(shell: Any, request: dict[str, Any]) -> Run | None:
    """Find or begin a request's run, if the front end names its cells as JupyterLab does."""
    cell = request.get("metadata", {}).get("cellId")
    if cell is None or not hasattr(shell.display_pub, "session"):  # %%capture's has none.
        return None
    header = request["header"]
    with lock:
        if cell not in _runs or _runs[cell].request != header["msg_id"]:
            _runs.pop(cell, None)
            _runs[cell] = Run(cell, header["msg_id"], header["session"], _count(shell))
            _trim(_runs, _CELLS_KEPT)
        return _runs[cell]


def _count(shell: Any) -> int:
    return len(shell.history_manager.input_hist_raw) - 1


def _finish(kernel: Any, result: Any) -> None:
    request = kernel.get_parent()
    with lock:
        run = _runs.get(request.get("metadata", {}).get("cellId"))
        if run is None:
            return
        if run.request != request["header"]["msg_id"]:  # The cell has run again, without us.
            del _runs[run.id]
            return
        run.running = False
        if (error := getattr(result, "error_in_exec", None)) is not None:
            name, text = type(error).__name__, str(error).encode(errors="replace").decode()
            run.error = {"ename": name, "evalue": text, "traceback": [f"{name}: {text}"]}


def _replay(kernel: Any, request: dict[str, Any]) -> None:
    with lock:
        cells = [vars(run) | {"outputs": list(run.outputs.values())} for run in _runs.values()]
        kernel.session.send(kernel.iopub_socket, "nbdist_replay", {"cells": cells}, parent=request)
    if live := sys.modules.get("nbdist.notebook.display.live"):
        live.reopen()


def _trim(kept: dict[str, Any], most: int) -> None:
    while len(kept) > most:
        del kept[next(iter(kept))]
