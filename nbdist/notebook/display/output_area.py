"""Publishes a cell's outputs, and rewrites them in place."""

import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nbdist.client.views.document import Document, mounted
from nbdist.notebook.display import front_end, replay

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
        self._run = replay.run_of(self._request)
        self._in_vscode = front_end.is_vscode(self._request)
        self._thread = threading.current_thread()
        self._ids: list[str] = []
        self._shown: list[Block] = []
        self._first: dict[str, Block] = {}  # What each output began as, less its data.
        self._allowance = float(_BURST_BYTES)
        self._counted_at = time.monotonic()

    @property
    def is_gone(self) -> bool:
        """Say whether the cell has been run again, which has cleared these outputs."""
        return self._run is not None and self._run.replaced

    @property
    def can_afford_more(self) -> bool:
        """Say whether more text may be sent. The ration keeps a flood from swamping the page."""
        now = time.monotonic()
        earned = (now - self._counted_at) * _BYTES_PER_SECOND
        self._allowance, self._counted_at = min(_BURST_BYTES, self._allowance + earned), now
        return self._allowance > 0

    def show(self, blocks: Sequence[Block]) -> None:
        if self._in_vscode:
            self._give_up_unfit(blocks)
        padded = [*blocks, *[EMPTY] * (len(self._shown) - len(blocks))]
        for index, block in enumerate(padded):
            update = index < len(self._shown)
            if not update:
                self._ids.append(uuid.uuid4().hex)
                self._first[self._ids[-1]] = _frame(block)
            if not update or block != self._shown[index]:
                self._publish(block, self._ids[index], update)
        self._shown = padded

    def spare(self) -> "OutputArea":
        """Hand on the emptied outputs at the end, since a notebook cannot remove one."""
        rest = OutputArea(self._shell)
        while self._shown and self._shown[-1] is EMPTY:
            rest._shown.append(self._shown.pop())
            rest._ids.insert(0, self._ids.pop())
            rest._first[rest._ids[0]] = self._first.pop(rest._ids[0])
        return rest

    def _give_up_unfit(self, blocks: Sequence[Block]) -> None:
        """Empty the outputs from the first whose metadata would change, so that new ones are made.

        To change one's metadata VS Code rewrites them all from a stale copy, and loses some.
        """
        for at, (block, display_id) in enumerate(zip(blocks, self._ids, strict=False)):
            if _frame(block) != self._first[display_id]:
                for unfit in self._ids[at:]:
                    self._publish(EMPTY, unfit, update=True)
                    del self._first[unfit]
                del self._ids[at:], self._shown[at:]
                return

    def _publish(self, block: Block, display_id: str, update: bool) -> None:
        if block.data.keys() <= {"text/plain"}:
            size = len(block.data.get("text/plain", "").encode(errors="replace"))
            self._allowance -= _MESSAGE_BYTES + size
        data, metadata = dict(block.data), dict(block.metadata)
        if self._in_vscode:
            metadata = dict(self._first[display_id].metadata)
        elif self._run is not None:
            metadata["nbdist"] = {"display_id": display_id, "live": block.live}
        transient = {"display_id": display_id}
        self._send({"data": data, "metadata": metadata, "transient": transient}, update)

    def _send(self, content: dict[str, Any], update: bool) -> None:
        kernel = self._shell.kernel
        in_its_cell = kernel.get_parent().get("header") == self._request.get("header")
        if in_its_cell and threading.current_thread() is self._thread:  # As %%capture sees it.
            self._shell.display_pub.publish(**content, update=update)
        else:
            kind = "update_display_data" if update else "display_data"
            kernel.session.send(kernel.iopub_socket, kind, content, parent=self._request)


def _frame(block: Block) -> Block:
    """Give what VS Code makes an output's metadata from: its own, and whether it is a plot."""
    return Block(dict.fromkeys(block.data.keys() & {"image/png", "image/svg+xml"}), block.metadata)
