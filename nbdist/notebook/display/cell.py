"""Draws what appears under a cell while the ranks work, and stays when they have finished."""

import importlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nbdist import ranksets
from nbdist.client.metrics import Mirror
from nbdist.client.observer import Observer
from nbdist.client.output import merge
from nbdist.client.output.console import ask_user
from nbdist.client.session import Session
from nbdist.notebook.display import output_area
from nbdist.notebook.display.output_area import Block, OutputArea
from nbdist.notebook.display.page import Page
from nbdist.notebook.display.strip import Strip
from nbdist.protocol.tasks import Output

if TYPE_CHECKING:
    from nbdist.notebook.display.chart import Chart

_HOLD_SECONDS = 0.02  # For the other ranks to print the same.
_REDRAW_SECONDS = 0.04
_NOTICE_SECONDS = 0.2  # Progress that is over sooner is not worth a flicker.
_ROWS_PER_BLOCK = 50  # A new line then resends only the last block.


class CellView(Observer):
    """Shows one job's outputs under its cell. A lock lets any thread use it.

    With a `session`, a cell that takes a while also gets a strip of the ranks' states.
    """

    def __init__(
        self, shell: Any, session: Session | None, shown: list[int] | None, merged: bool
    ) -> None:
        self._shell = shell
        self._new_page = lambda: Page(shown, merged)
        self._page, self._area = self._new_page(), OutputArea(shell)
        self._strip = Strip(session) if session is not None else None
        self._strip_block: Block | None = None
        self._session = session
        self._chart: Chart | None = None
        self._chart_block: Block | None = None
        self._footer = ""
        self._lock = threading.RLock()
        self._messages: list[str] = []
        self._notice = ""
        self._due: float | None = None
        self._began = time.monotonic()
        self._not_before = 0.0
        self._closed = False

    def output(self, rank: int, message: Output) -> None:
        with self._lock:
            self._page.add(rank, message)
            self._changed(_HOLD_SECONDS)
            if self._closed and self._area.can_afford_more:
                self._draw()

    def notice(self, text: str) -> None:
        with self._lock:
            if text != self._notice:
                self._notice = text
                self._changed(self._began + _NOTICE_SECONDS - time.monotonic())

    def say(self, text: str) -> None:
        with self._lock:
            self._messages.append(text)
            self._changed(0)

    def charted(self, era: int) -> None:
        from nbdist.notebook.display.chart import Chart

        if self._session is not None:
            self._chart = Chart(Mirror(self._session, era))

    def footer(self, text: str) -> None:
        """Set the last line, which says how a background job stands."""
        with self._lock:
            self._footer = text
            self._draw()

    def ask(self, prompt: str, password: bool) -> str | None:
        # The browser puts the prompt below all outputs, so what follows needs new ones.
        with self._lock:
            self._notice, self._strip_block, self._chart_block = "", None, None
            self._draw(final=True)
            self._page, self._area, self._messages = self._new_page(), OutputArea(self._shell), []
        return ask_user(prompt, password)

    def tick(self) -> None:
        if self._strip is None:  # While the ranks start, the widgets' import costs no time.
            importlib.import_module("nbdist.notebook.display.live")
        # Outside the lock: the strip waits for a reply, from the thread that calls `output`.
        block = self._strip.block() if self._strip is not None else None
        chart = self._chart.block() if self._chart is not None else None
        with self._lock:
            if (block, chart) != (self._strip_block, self._chart_block):
                self._strip_block, self._chart_block = block, chart
                self._changed(0)
            due = self._due is not None and time.monotonic() >= max(self._due, self._not_before)
            if due and self._area.can_afford_more:
                self._draw()

    def close(self, footer: str = "") -> None:
        chart = self._chart.last_block() if self._chart is not None else None
        with self._lock:
            self._chart, self._chart_block, self._footer = None, chart, footer
            self._closed, self._notice, self._strip_block = True, "", None
            self._draw(final=True)

    def spare(self) -> OutputArea:
        with self._lock:
            return self._area.spare()

    def _changed(self, delay: float) -> None:
        due = time.monotonic() + delay
        self._due = due if self._due is None else min(due, self._due)

    def _draw(self, final: bool = False) -> None:
        began = time.monotonic()
        blocks = list(_blocks(self._page.rows(final)))
        blocks += [output_area.text(text) for text in (*self._messages, self._notice) if text]
        blocks += filter(None, [self._chart_block, self._strip_block])
        if self._footer:
            blocks.append(output_area.text(self._footer)._replace(live=not self._closed))
        self._area.show(blocks)
        now = time.monotonic()
        self._due, self._not_before = None, now + max(_REDRAW_SECONDS, 4 * (now - began))


def _blocks(rows: Sequence[merge.Row]) -> Iterator[Block]:
    lines: list[str] = []
    for ranks, item in rows:
        if isinstance(item, str) or item.is_text:
            lines.append(merge.labelled(ranks, item if isinstance(item, str) else item.text))
            if len(lines) == _ROWS_PER_BLOCK:
                yield output_area.text("\n".join(lines))
                lines = []
        else:
            yield output_area.text("\n".join([*lines, f"[{ranksets.label(ranks)}]"]))
            yield Block(item.data, item.metadata)
            lines = []
    if lines:
        yield output_area.text("\n".join(lines))
