"""Keeps the chart live in the page, and a picture of it in the notebook."""

import shlex
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from nbdist import spawn
from nbdist.client.metrics import Mirror
from nbdist.client.session import Session
from nbdist.client.views import markup
from nbdist.client.views.chart import layout, picture
from nbdist.errors import DistributedError
from nbdist.notebook.display.output_area import Block, OutputArea, drawn

_REFRESH_SECONDS = 0.5
_PICTURE_SECONDS, _PICTURE_SECONDS_UNDER_LIVE_VIEW = 2.0, 15.0
_MAX_OF_A_CORE = 0.02
_MESSAGE_BYTES = 4 * 2**20  # A whole number of points.
_NEVER = 1e300


class Chart:
    """Sends the page every logged point, so that it can zoom while the kernel is busy, or gone.

    It has no thread: whoever shows it asks for its block. A reload may come on another.
    """

    def __init__(self, mirror: Mirror, view: layout.View | None = None) -> None:
        self.mirror, self._view = mirror, view or layout.View()
        self._name = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._block: Block | None = None
        self._next_refresh = self._next_picture = 0.0
        self._stamp = "live"
        self._sent = -1  # Bytes of points that the page has. It has not heard of the chart yet.
        self._pictured = True

    def block(self) -> Block | None:
        from nbdist.notebook.display import live

        if time.monotonic() >= self._next_refresh:
            self._refresh()
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
        if not self._pictured and time.monotonic() >= self._next_picture:
            began, mounted = time.thread_time(), live.bridge().mounted
            self._draw(live=True)
            period = _PICTURE_SECONDS_UNDER_LIVE_VIEW if mounted else _PICTURE_SECONDS
            rest = (time.thread_time() - began) / _MAX_OF_A_CORE
            self._next_picture = time.monotonic() + max(period, rest)
        return self._block

    def last_block(self) -> Block | None:
        self._stamp = markup.as_of()
        self._refresh(tell=True)
        self._draw(live=False)
        return self._block

    def _refresh(self, tell: bool = False) -> None:
        with self._lock:
            marks = self.mirror.marks
            with suppress(DistributedError):  # The cluster has gone, and the chart stays as it is.
                news = self.mirror.refresh()
                self._sent = -1 if news.whole else self._sent
                tell |= bool(news.records) or news.marks != marks or news.stretches is not None
            if tell:
                self._pictured = False
                self._tell()

    def _resend(self) -> None:
        with self._lock:
            self._sent = -1
            self._tell()

    def _tell(self) -> None:
        from plotly.offline import get_plotlyjs

        from nbdist.notebook.display import live

        bridge, mirror = live.bridge(), self.mirror
        about: dict[str, object] = {"kind": "chart", "name": self._name, "views": [self._name]}
        if not bridge.has_plotly:
            bridge.tell(about | {"name": "plotly"}, [get_plotlyjs().encode()])
            bridge.has_plotly = True
        if self._sent < 0:
            bridge.on_reload(self._name, self._resend)
        start, end = max(self._sent, 0), len(mirror.records)
        for at in range(start, end, _MESSAGE_BYTES) or [start]:
            if at + _MESSAGE_BYTES >= end:  # The page draws once it has all the points.
                about |= {"layout": _described(mirror), "view": vars(self._view)}
            points = bytes(mirror.records[at : at + _MESSAGE_BYTES])
            bridge.tell(about | {"at": at, "stamp": self._stamp}, [points])
        self._sent = end

    def _draw(self, live: bool) -> None:
        with self._lock:
            when, self._pictured, self._block = markup.as_of(), True, None
            if self.mirror.runs():
                document = picture.document(self.mirror, self._view, when)
                self._block = drawn(document, self._name, when, live)


def _described(mirror: Mirror) -> dict[str, Any]:
    """Give the layout as JSON can hold it, with the words that name its parts in a command."""
    found = layout.of(mirror)
    names, runs = {run.name for run in mirror.every_run()}, []

    def named(name: str) -> dict[str, str]:
        word = shlex.quote(name := markup.sendable(name))
        return {"name": name, "word": word.replace("{", "{{").replace("}", "}}")}  # For IPython.

    for run in found.runs:
        by_number = {} if str(run.number) in names else {"word": str(run.number)}
        runs.append({"number": run.number, **named(run.name), **by_number})
    return {
        "runs": runs,
        "isAll": len(runs) == len({each.run for each in mirror.stretches} - {None}),
        "tracks": {
            str(place): track._replace(until=max(-_NEVER, min(track.until, _NEVER)))._asdict()
            for place, track in found.tracks.items()
        },
        "panels": [
            {
                **named(panel.name),
                "lines": [line._asdict() | named(line.name) for line in panel.lines],
                "plotted": panel.plotted,
                "byStep": panel.by_step,
            }
            for panel in found.panels
        ],
        "marks": found.marks,
        "unit": found.unit,
        "notes": found.notes,
        "colours": layout.COLOURS,
        "buckets": layout.BUCKETS,
    }


def show(session: Session, area: OutputArea, runs: Sequence[str], **choices: Any) -> None:
    """Chart these runs, or all, and follow a job that is running until that ends."""
    view, mirror = layout.View.of(**choices), Mirror.of_logged(session, runs)
    chart = Chart(mirror, view.checked(layout.of(mirror)))
    if session.cluster_status().job is None:
        area.show([*filter(None, [chart.last_block()])])
        return
    chart._refresh(tell=True)
    area.show([*filter(None, [chart.block()])])
    spawn.thread(lambda: _follow(session, chart, area), "nbdist-chart")


def _follow(session: Session, chart: Chart, area: OutputArea) -> None:
    while session.cluster_status().job is not None:
        area.show([*filter(None, [chart.block()])])
        time.sleep(_REFRESH_SECONDS)
    area.show([*filter(None, [chart.last_block()])])
