"""Publishes a cell's outputs, and rewrites them in place."""

import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nbdist.client.views.document import Document, mounted
from nbdist.notebook.display import replay

_BURST_BYTES = 300_000
_BYTES_PER_SECOND = 4000
_MESSAGE_BYTES = 500


class Block(NamedTuple):
    data: Mapping[str, Any]
    metadata: Mapping[str, Any] = {}
    live: bool = False  # It tells how things stand now, so it is marked if the kernel goes.


def text(content: str) -> Block:
    return Block({"text/plain": content})


def drawn(document: Document, view: str | None = None, when: str = "", live: bool = False) -> Block:
    """Make a document's output. `view` names its live view, and `when` dates its text."""
    plain = f"{document.text()}\n({when})" if when else document.text()
    return Block({"text/html": mounted(document, view), "text/plain": plain}, live=live)


EMPTY = text("")  # nbconvert warns of an output with no data at all.


class OutputArea:
    """A list of outputs that can be rewritten. Even a late change lands under its own cell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._request = shell.kernel.get_parent()
        self._run = replay.run_of(shell, self._request)
        self._thread = threading.current_thread()
        self._ids: list[str] = []
        self._shown: list[Block] = []
        self._allowance = float(_BURST_BYTES)
        self._counted_at = time.monotonic()

    @property
    def can_afford_more(self) -> bool:
        """Say whether more text may be sent. The ration keeps a flood from swamping the page."""
        now = time.monotonic()
        earned = (now - self._counted_at) * _BYTES_PER_SECOND
        self._allowance, self._counted_at = min(_BURST_BYTES, self._allowance + earned), now
        return self._allowance > 0

    def show(self, blocks: Sequence[Block]) -> None:
        padded = [*blocks, *[EMPTY] * (len(self._shown) - len(blocks))]
        for index, block in enumerate(padded):
            update = index < len(self._shown)
            if not update:
                self._ids.append(uuid.uuid4().hex)
            if not update or block != self._shown[index]:
                self._publish(block, self._ids[index], update)
        self._shown = padded

    def spare(self) -> "OutputArea":
        """Hand on the emptied outputs at the end, since a notebook cannot remove one."""
        rest = OutputArea(self._shell)
        while self._shown and self._shown[-1] is EMPTY:
            rest._shown.append(self._shown.pop())
            rest._ids.insert(0, self._ids.pop())
        return rest

    def _publish(self, block: Block, display_id: str, update: bool) -> None:
        if block.data.keys() <= {"text/plain"}:
            size = len(block.data.get("text/plain", "").encode(errors="replace"))
            self._allowance -= _MESSAGE_BYTES + size
        data, metadata = dict(block.data), dict(block.metadata)
        with replay.lock:
            if self._run is not None:
                metadata["nbdist"] = {"display_id": display_id, "live": block.live}
                self._run.keep(display_id, data, metadata)
            transient = {"display_id": display_id}
            self._send({"data": data, "metadata": metadata, "transient": transient}, update)

    def _send(self, content: dict[str, Any], update: bool) -> None:
        if threading.current_thread() is self._thread:  # The usual way, which %%capture sees.
            self._shell.display_pub.publish(**content, update=update)
        else:
            kernel, kind = self._shell.kernel, "update_display_data" if update else "display_data"
            kernel.session.send(kernel.iopub_socket, kind, content, parent=self._request)
