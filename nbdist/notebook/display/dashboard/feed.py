"""Keeps a session's dashboards up to date, from a thread that ends when the session does."""

import threading
import time
import uuid
from dataclasses import replace

from nbdist.client.session import Session
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError
from nbdist.notebook.display import markup
from nbdist.notebook.display.dashboard import page, text
from nbdist.notebook.display.dashboard.scene import BUSY, Scene, Watch
from nbdist.notebook.display.slots import Block, Slots
from nbdist.protocol.status import ClusterStatus
from nbdist.ranksets import BadOption

_LOOK_SECONDS = 0.25
_STACK_SECONDS = 1.0
_PICTURE_SECONDS = 1.0
_PICTURE_SECONDS_UNDER_LIVE_VIEW = 15.0
_MAX_DASHBOARDS = 4
_MAX_OF_A_CORE = 0.02
_STOPPED = "The ranks have stopped. This is how they last stood."
_DETACHED = "Detached. This is how the ranks last stood."


def title(status: ClusterStatus) -> str:
    if not status.ranks:
        return "Starting the ranks…" if status.state == "starting" else "Stopping the ranks…"
    name = "" if status.idle_timeout is None else f"{status.name}: "
    job = status.job if status.job and status.job.background else None
    restarts = f", after {wording.counted(job.restarts, 'restart')}" if job and job.restarts else ""
    running = f". {job.label.capitalize()} runs in the background{restarts}" if job else ""
    return name + wording.summary(status.ranks) + running


class Feed:
    """Draws one cluster's snapshots from its own thread, under a lock that `add` shares.

    The live view gets each change. The output under it, which is what a notebook saves, gets
    a whole picture now and then; where there is no live view, that is the dashboard.
    """

    def __init__(self, session: Session, slots: Slots) -> None:
        self.session = session
        self._over = False
        self._name = uuid.uuid4().hex
        self._lock = threading.Lock()
        self._outputs: dict[str, Slots] = {}
        self._watch = Watch()
        self._scene = self._last = Scene("", ())
        self._sent: list[str] = []
        self._pictured: list[str] = []
        self._pictured_gist: object = None
        self._stacks: dict[int, str] = {}
        self._pictured_at = self._stacks_at = 0.0
        self.add(slots)
        threading.Thread(target=self._follow, name="nbdist-dashboard", daemon=True).start()

    def add(self, slots: Slots) -> bool:
        """Show the dashboard there too, unless this feed has ended."""
        from nbdist.notebook.display import live

        with self._lock:
            if self._over:
                return False
            newest = list(self._outputs.items())[1 - _MAX_DASHBOARDS :]
            self._outputs = dict(newest) | {uuid.uuid4().hex: slots}
            self._sent = self._pictured = []
            self._show(self._look(), with_picture=True)
        live.bridge().on_reload(self._name, self._resend)
        return True

    def _follow(self) -> None:
        pause = _LOOK_SECONDS
        while not self._over:
            time.sleep(pause)
            began = time.thread_time()
            self._fetch_stacks()
            with self._lock:
                self._over = self.session.ended
                self._show(self._last_look() if self._over else self._look())
            pause = max(_LOOK_SECONDS, (time.thread_time() - began) / _MAX_OF_A_CORE)

    def _look(self) -> Scene:
        status = self.session.cluster_status()
        scene = self._watch.look(status.ranks, title(status))
        self._last = scene if status.ranks and status.state != "dead" else self._last
        if not status.ranks and status.state != "starting":  # The kernel may end before them.
            return replace(self._last, title=scene.title)
        return replace(scene, stacks=self._stacks)

    def _last_look(self) -> Scene:
        if self.session.lost:
            return self._look()
        return replace(self._last, title=_DETACHED if self.session.detached else _STOPPED)

    def _fetch_stacks(self) -> None:
        """Before anyone asks, since a kernel that runs a cell does not hear the browser.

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
            about = {"kind": "dashboard", "name": self._name, "views": list(self._outputs)}
            bridge.tell(about | {"length": len(pieces), "changed": changed})
            self._sent = pieces
        covered = bridge.mounted and scene.busy and _gist(scene) == self._pictured_gist
        period = _PICTURE_SECONDS_UNDER_LIVE_VIEW if covered else _PICTURE_SECONDS
        due = with_picture or self._over or time.monotonic() - self._pictured_at >= period
        if due and pieces != self._pictured:
            self._pictured, self._pictured_at = pieces, time.monotonic()
            self._pictured_gist, when = _gist(scene), markup.as_of()
            picture, plain = "".join(page.pieces(scene, when)), f"{text.table(scene)}\n({when})"
            for view, slots in self._outputs.items():
                html = markup.framed(markup.mount(view, picture), "common", "dashboard")
                slots.show([Block({"text/html": html, "text/plain": plain}, live=not self._over)])


def _gist(scene: Scene) -> object:
    """What a saved picture must not be late in showing."""
    states = ["running" if rank.state == "waiting" else rank.state for rank in scene.ranks]
    return scene.title, scene.stragglers, states
