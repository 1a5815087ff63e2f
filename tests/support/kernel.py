"""A real Jupyter kernel, and its outputs as a front end would hold them."""

import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty

from jupyter_client.manager import KernelManager

_COLOURS = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class Cell:
    id: str
    outputs: list = field(default_factory=list)  # Message contents, with updates applied.
    error: dict | None = None
    status: str | None = None  # "ok" or "error", once the kernel has replied.
    idle: bool = False
    bytes_sent: int = 0
    history: list = field(default_factory=list)  # Every text that was ever shown.
    comms: list = field(default_factory=list)

    @property
    def text(self):
        parts = [o.get("text") or o.get("data", {}).get("text/plain", "") for o in self.outputs]
        return _COLOURS.sub("", "\n".join(part.removesuffix("\n") for part in parts if part))

    @property
    def traceback(self):
        return _COLOURS.sub("", "\n".join(self.error["traceback"])) if self.error else ""

    def shown(self, kind):
        return [output["data"][kind] for output in self.outputs if kind in output.get("data", {})]

    def write(self, stream):
        """Join it to the last output of its stream, since a kernel flushes on a timer, anywhere."""
        if self.outputs and self.outputs[-1].get("name") == stream["name"]:
            self.outputs[-1]["text"] += stream["text"]
        else:
            self.outputs.append(stream)


class Kernel:
    def __init__(self, folder, env=None, load=True, python=None, arguments=(), within=()):
        self.folder = folder
        self.manager = KernelManager()
        self.manager.kernel_spec.argv[0] = python or sys.executable
        self.manager.kernel_spec.argv += arguments
        self.manager.kernel_spec.argv[:0] = within  # A command that execs the kernel's.
        self.manager.start_kernel(cwd=str(folder), env=os.environ | (env or {}))
        self.pid = self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self._cells = {}
        self.debug_events = []
        if load:
            self.ok("%load_ext nbdist")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)

    def ok(self, code):
        cell = self.run(code)
        assert cell.status == "ok", cell.traceback or cell.text
        return cell

    def run(self, code):
        return self.finish(self.begin(code))

    def begin(self, code, allow_stdin=False):
        cell = Cell(self.client.execute(code, allow_stdin=allow_stdin, stop_on_error=False))
        self._cells[cell.id] = cell
        return cell

    def finish(self, cell):
        self.until(lambda: cell.idle)
        cell.status = self.reply(cell.id)["status"]
        return cell

    def reply(self, request):
        while (reply := self.client.get_shell_msg(timeout=60))["parent_header"][
            "msg_id"
        ] != request:
            continue
        return reply["content"]

    def until(self, condition, seconds=100):
        """Take in messages until the condition holds."""
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, [c.text for c in self._cells.values()][-1]
            with suppress(Empty):
                self._take(self.client.get_iopub_msg(timeout=0.05))

    def answer(self, text):
        """Wait for a prompt, answer it, and give the prompt."""
        prompt = self.client.get_stdin_msg(timeout=60)["content"]["prompt"]
        self.client.input(text)
        return prompt

    def interrupt(self):
        self.manager.interrupt_kernel()

    def _take(self, message):
        kind, content = message["msg_type"], message["content"]
        cell = self._cells.get(message["parent_header"].get("msg_id"), Cell(""))
        cell.bytes_sent += len(str(content).encode())
        if kind.endswith("display_data"):
            cell.history.append(content["data"].get("text/plain", ""))
        if kind == "debug_event":
            self.debug_events.append(content)
        elif kind == "status":
            cell.idle |= content["execution_state"] == "idle"
        elif kind == "error":
            cell.error = content
        elif kind.startswith("comm_"):
            cell.comms.append(message)
        elif kind == "clear_output":
            cell.outputs.clear()
        elif kind == "stream":
            cell.write(content)
        elif kind in ("display_data", "execute_result"):
            cell.outputs.append(content)
        elif kind == "update_display_data":
            for output in (output for each in self._cells.values() for output in each.outputs):
                if output.get("transient") == content["transient"]:
                    output.update(content)
