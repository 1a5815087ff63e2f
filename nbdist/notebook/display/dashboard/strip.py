"""One line of the ranks' states, under a cell that is taking a while."""

import time

from nbdist.client.session import Session
from nbdist.diagnostics import wording
from nbdist.notebook.display import markup
from nbdist.notebook.display.dashboard import page
from nbdist.notebook.display.dashboard.scene import BUSY, Scene, Watch, named
from nbdist.notebook.display.slots import Block

_AFTER_SECONDS = 1.0
_LOOK_SECONDS = 0.25
_LOOKS_PER_REDRAW = 4


class Strip:
    """It has no thread: the cell's own loop asks for its block."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._began = time.monotonic()
        self._next_look = self._began + _AFTER_SECONDS
        self._looks = 0
        self._watch = Watch()
        self._block: Block | None = None

    def block(self) -> Block | None:
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = max(self._next_look + _LOOK_SECONDS, now)
            scene = self._watch.look(self._session.status())
            if self._looks % _LOOKS_PER_REDRAW == 0:
                self._block = Block({"text/html": html(scene, now - self._began)}, live=True)
            self._looks += 1
        return self._block


def html(scene: Scene, elapsed: float) -> str:
    parts = [f"<b>{wording.duration(int(elapsed)).replace('.0 s', ' s')}</b>"]
    for state, ranks in scene.by_state().items():
        members = [scene.ranks[rank] for rank in ranks]
        if state == "waiting":
            places = {f" in {rank.call.partition(' ')[0]}" for rank in members if rank.call}
        else:
            places = {f" at {rank.line}" for rank in members if rank.line and state in BUSY}
        place = places.pop() if len(places) == 1 else ""
        parts.append(page.badge(state, markup.escape(f"{named(ranks)} {state}{place}")))
    parts += [page.alert(scene), markup.stamp(markup.as_of())]
    strip = f'<div class="nbdist-strip">{" ".join(parts)}</div>'
    return markup.framed(strip, "common")
