"""Fits a Cluster to a notebook, so that what it shows goes under the cell of one magic."""

import re
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from nbdist.client import jobs
from nbdist.client.caller import Caller, Origin
from nbdist.client.observer import Observer
from nbdist.client.output.console import Console
from nbdist.client.session import Session
from nbdist.client.views.document import Document
from nbdist.diagnostics import wording
from nbdist.notebook import widget_relay
from nbdist.notebook.auto import AutoMode
from nbdist.notebook.display import front_end
from nbdist.notebook.display.cell import CellView
from nbdist.notebook.display.output_area import OutputArea, drawn
from nbdist.protocol import requests
from nbdist.ranksets import BadOption

_HISTORY = re.compile(r"_i?\d+$")  # IPython adds such names with every cell.


class CellCaller(Caller):
    """Serves one use of a magic. Where the front end cannot draw, it prints."""

    namespace: dict[str, object]

    def __init__(self, shell: InteractiveShell, auto: AutoMode) -> None:
        self.namespace = shell.user_ns
        self._shell, self._auto = shell, auto
        self._kernel = getattr(shell, "kernel", None)
        self._view: CellView | None = None  # The last that it made.

    @contextmanager
    def wording(self) -> Iterator[None]:
        try:
            yield
        except BadOption as error:
            raise UsageError(str(error)) from None

    def observer(self) -> Observer:
        return self._observer(None, None, True)

    def cell_observer(
        self, session: Session, shown: list[int] | None = None, merged: bool = True
    ) -> Observer:
        widget_relay.connect(self._shell, session)
        return self._observer(session, shown, merged)

    def origin(self) -> Origin:
        request = self._kernel.get_parent() if self._kernel else {}
        cell_id = request.get("metadata", {}).get("cellId")
        names = [name for name in self._shell.user_ns if not _HISTORY.match(name)]
        return Origin(self._auto.cell_number, self._auto.first_line, cell_id, names)

    def area(self) -> OutputArea | None:
        """Give the place for the next output, or None if the front end takes only text."""
        if self._view is not None:
            return self._view.spare()
        return OutputArea(self._shell) if self._draws() else None

    def draw(self, document: Document) -> None:
        from nbdist.client.views.timeline.picture import Picture
        from nbdist.notebook.display import timeline

        if (area := self.area()) is None:
            print(document)
        elif isinstance(document, Picture):
            timeline.show(document, area)
        else:
            area.show([drawn(document)])

    def start_job(self, session: Session, cell: requests.Run, observer: Observer) -> jobs.Job:
        began = time.monotonic()

        def on_start(number: int) -> None:
            text = f"Cell {number} runs in the background. See `%dist wait` and `%dist cancel`."
            if isinstance(observer, CellView):
                observer.footer(text)
            else:
                print(text)

        def on_end(error: BaseException | None) -> None:
            text = f"The job has ended, after {wording.duration(time.monotonic() - began)}."
            if session.detached:
                back = f"`%dist attach {shlex.quote(session.name or 'NAME')}` returns to it"
                text = f"This notebook has detached. The job goes on, and {back}."
            elif error is not None:
                text = f"{type(error).__name__}: {error}"
            if isinstance(observer, CellView):
                observer.close(text)
            else:
                observer.close()
                print(text, file=sys.stderr if error else sys.stdout)

        return jobs.start(session, cell, observer, on_end, on_start)

    def _draws(self) -> bool:
        return self._kernel is not None and not front_end.is_plain()

    def _observer(self, session: Session | None, shown: list[int] | None, merged: bool) -> Observer:
        if not self._draws():
            return Console(shown, merged)
        self._view = CellView(self._shell, session, shown, merged)
        return self._view
