"""Keeps a session's dashboards up to date, from a thread that ends when the session does."""

import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace

from nbdist import spawn
from nbdist.client.session import Session
from nbdist.client.views import markup
from nbdist.client.views.dashboard import page
from nbdist.client.views.dashboard.scene import BUSY, Scene, Watch, title_of
from nbdist.errors import DistributedError
from nbdist.notebook.display.output_area import OutputArea, drawn
from nbdist.ranksets import BadOption

_SAMPLE_SECONDS = 0.25
_STACK_SECONDS = 1.0
_PICTURE_SECONDS = 1.0
_PICTURE_SECONDS_UNDER_LIVE_VIEW = 15.0
_MAX_DASHBOARDS = 4
_MAX_OF_A_CORE = 0.02
_STOPPING = "Stopping the ranks…"
_STOPPED = "The ranks have stopped. This is how they last stood."
_SUPERSEDED = "Not live: there are newer dashboards. This is how the ranks stood."
_DETACHED = "Detached. This is how the ranks last stood."

_feeds: dict[Session, "Feed"] = {}


def show(session: Session, area: OutputArea) -> None:
    if session not in _feeds or not _feeds[session].add(area):
        for ended in [other for other in _feeds if other.ended]:
            del _feeds[ended]
        _feeds[session] = Feed(session, area)


class Feed:
    """Draws one cluster's status from its own thread, under a lock that `add` shares.

    The live view gets each change. The output under it, which is what a notebook saves, gets
    a whole picture now and then; where there is no live view, that is the dashboard.
    """

    def __init__(self, session: Session, area: OutputArea) -> None:
        self.session = session
        self._over = False
        self._name = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._areas: dict[str, OutputArea] = {}
        self._watch = Watch()
        self._scene = self._last = Scene("", ())
        self._sent: Sequence[str] = []
        self._pictured: Sequence[str] = []
        self._pictured_gist: object = None
        self._stacks: dict[int, str] = {}
        self._pictured_at = self._stacks_at = 0.0
        self.add(area)
        spawn.thread(self._follow, "nbdist-dashboard")

    def add(self, area: OutputArea) -> bool:
        """Show the dashboard there too, unless this feed has ended."""
        from nbdist.notebook.display import live

        with self._lock:
            if self._over:
                return False
            shown = [item for item in self._areas.items() if not item[1].is_gone]
            when = markup.as_of()
            for _, oldest in shown[: 1 - _MAX_DASHBOARDS]:  # With no place for a live view.
                last = page.document(replace(self._scene, title=_SUPERSEDED), when)
                oldest.show([drawn(last, when=when)])
            self._areas = dict(shown[1 - _MAX_DASHBOARDS :]) | {uuid.uuid4().hex: area}
            self._sent = self._pictured = []
            self._show(self._sample(), with_picture=True)
            live.bridge().on_reload(self._name, self._resend, lasting=True)
        return True

    def _follow(self) -> None:
        from nbdist.notebook.display import live

        pause = _SAMPLE_SECONDS
        while not self._over:
            time.sleep(pause)
            began = time.thread_time()
            self._fetch_stacks()
            with self._lock:
                self._over = self.session.ended
                self._show(self._last_sample() if self._over else self._sample())
            pause = max(_SAMPLE_SECONDS, (time.thread_time() - began) / _MAX_OF_A_CORE)
        live.bridge().on_reload(self._name, self._resend)

    def _sample(self) -> Scene:
        status = self.session.cluster_status()
        scene = self._watch.sample(status.ranks, title_of(status))
        ends = status.state in ("stopping", "stopped", "dead") and not self.session.crashed
        if ends or (not status.ranks and status.state != "starting"):
            return replace(self._last, title=_STOPPING)  # The kernel may end before they do.
        if status.ranks and status.state != "dead":
            self._last = scene
        return replace(scene, stacks=self._stacks)

    def _last_sample(self) -> Scene:
        if self.session.crashed:
            return self._sample()
        title = _DETACHED if self.session.detached else _STOPPED
        why = self.session.lost if self.session.name else None  # Another client may stop those.
        return replace(self._last, title=title, footnote=why or "")

    def _fetch_stacks(self) -> None:
        """Fetch slow ranks' stacks unasked, since a kernel that runs a cell cannot be asked.

        A silent rank is not signalled: nobody has asked for that.
        """
        slow = [r for r in self._scene.rows() if r.state in BUSY and r.elapsed >= _STACK_SECONDS]
        self._stacks = {r.rank: self._stacks[r.rank] for r in slow if r.rank in self._stacks}
        if not slow or time.monotonic() - self._stacks_at < _STACK_SECONDS:
            return
        self._stacks_at = time.monotonic()
        try:
            answers = self.session.stacks([rank.rank for rank in slow], insist=False).main
        except (DistributedError, BadOption):  # Stopped or restarted meanwhile.
            return
        for rank in slow:
            if (lines := answers.get(rank.rank)) is not None:
                self._stacks[rank.rank] = "\n".join(line.removeprefix("  ") for line in lines)
            elif rank.state == "unresponsive":
                self._stacks[rank.rank] = "No answer. Interrupt the cell, then run %dist stacks."

    def _resend(self) -> None:
        with self._lock:
            self._sent = []
            self._show(self._scene)

    def _show(self, scene: Scene, with_picture: bool = False) -> None:
        from nbdist.notebook.display import live

        bridge, sent = live.bridge(), self._sent
        pieces = page.pieces(scene, markup.as_of() if self._over else "live")
        self._scene = scene
        if pieces != sent:
            changed = [[i, piece] for i, piece in enumerate(pieces) if sent[i : i + 1] != [piece]]
            about = {"kind": "dashboard", "name": self._name, "views": list(self._areas)}
            bridge.tell(about | {"length": len(pieces), "changed": changed, "at": len(sent)})
            self._sent = pieces
        covered = bridge.mounted and scene.busy and _gist(scene) == self._pictured_gist
        period = _PICTURE_SECONDS_UNDER_LIVE_VIEW if covered else _PICTURE_SECONDS
        due = with_picture or self._over or time.monotonic() - self._pictured_at >= period
        if due and pieces != self._pictured:
            self._pictured, self._pictured_at = pieces, time.monotonic()
            self._pictured_gist, when = _gist(scene), markup.as_of()
            document = page.document(scene, when)
            for view, area in self._areas.items():
                area.show([drawn(document, view, when, live=not self._over)])


def _gist(scene: Scene) -> object:
    """Give what a saved picture must not be late in showing."""
    states = ["running" if rank.state == "waiting" else rank.state for rank in scene.ranks]
    return scene.title, scene.stragglers, states
