"""Keeps one line of the ranks' states under a cell that is taking a while."""

import time

from nbdist.client.session import Session
from nbdist.client.views.dashboard import page
from nbdist.client.views.dashboard.scene import Watch
from nbdist.notebook.display.output_area import Block

_AFTER_SECONDS = 1.0
_SAMPLE_SECONDS = 0.25
_SAMPLES_PER_REDRAW = 4


class Strip:
    """Samples the ranks' states. It has no thread: the cell's own loop asks for its block."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._began = time.monotonic()
        self._next_sample = self._began + _AFTER_SECONDS
        self._samples = 0
        self._watch = Watch()
        self._block: Block | None = None

    def block(self) -> Block | None:
        now = time.monotonic()
        if now >= self._next_sample:
            self._next_sample = max(self._next_sample + _SAMPLE_SECONDS, now)
            scene = self._watch.sample(self._session.status())
            if self._samples % _SAMPLES_PER_REDRAW == 0:
                html = page.strip(scene, now - self._began).html()
                self._block = Block({"text/html": html}, live=True)
            self._samples += 1
        return self._block
