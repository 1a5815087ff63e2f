"""Holds the one widget behind every live view.

It is never displayed. Outputs hold static HTML, which the widget's script replaces in the page.
So a saved notebook has pictures, and no reference to a widget that has gone. What the views show
travels in messages and not in the widget's state, which nbclient would save.
"""

import base64
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from nbdist import spawn
from nbdist.client.views import markup
from nbdist.notebook.display import front_end, replay

# Those that others import come first.
_MODULES = (
    "dashboard.js",
    "units.js",
    "lanes.js",
    "tooltip.js",
    "timeline.js",
    "curves.js",
    "chart.js",
)
_VIEWS_KEPT = 8
_PULSE_SECONDS = 2.0
_PAGE_GONE_SECONDS = 300.0  # A page that hears a pulse answers once a minute.


def _source(name: str) -> str:
    return (Path(__file__).with_name("browser") / name).read_text(encoding="utf-8")


class Bridge(anywidget.AnyWidget):
    _esm = _source("live.js")
    # An untrusted notebook loses the styles in its outputs, yet its views may be live.
    _css = str(markup.css("common", "document", "dashboard", "timeline", "chart"))
    modules: Any = traitlets.List([[name, _source(name)] for name in _MODULES]).tag(sync=True)

    def __init__(self) -> None:
        super().__init__()
        self.mounted = False  # Whether this front end can show live views.
        self.has_plotly = False  # Whether its page has been sent that library.
        self._heard_at = time.monotonic()
        self._pulse: threading.Thread | None = None
        self.on_msg(self._heard)

    def tell(self, message: dict[str, Any], buffers: Sequence[bytes] = ()) -> None:
        if not front_end.has_met_vscode():
            return self.send(message, list(buffers))
        if self._pulse is None:
            self._pulse = spawn.thread(self._beat, "nbdist-pulse")
        # VS Code would pass a buffer on as an array of numbers, one for each byte.
        return self.send(message | {"base64": [base64.b64encode(b).decode() for b in buffers]})

    def on_reload(self, view: str, resend: Callable[[], None], lasting: bool = False) -> None:
        """Have a view sent again to a reloaded page.

        All but the newest stay as pictures. A `lasting` one is not counted among those.
        """
        global _resenders
        with _lock:
            others = [item for item in _resenders.items() if item[0] != view]
            old = [name for name, (_, lasts) in others if not lasts][: 1 - _VIEWS_KEPT]
            _resenders = {name: each for name, each in others if name not in old}
            _resenders[view] = resend, lasting

    def _beat(self) -> None:
        """Keep telling the page that the kernel lives, since VS Code does not tell it of an end.

        With no page it pauses, or a server would never take this kernel for an idle one.
        """
        while self.comm is not None:
            if time.monotonic() - self._heard_at < _PAGE_GONE_SECONDS or replay.is_cell_running():
                self.send({"pulse": _PULSE_SECONDS})
            time.sleep(_PULSE_SECONDS)

    def _heard(self, widget: Any, content: dict[str, Any], buffers: Any) -> None:
        self._heard_at = time.monotonic()
        if content.get("mounted"):
            self.mounted = True
        if "has" in content:
            self._resend(but=content["has"])

    def _resend(self, but: Sequence[str] = ()) -> None:
        self.has_plotly &= "plotly" in but
        for view, (resend, _) in list(_resenders.items()):
            if view not in but:
                resend()


class NoBridge:
    """Stands in where no view can be live, so the pictures are all that is sent."""

    mounted, has_plotly = False, True

    def tell(self, message: dict[str, Any], buffers: Sequence[bytes] = ()) -> None:
        pass

    def on_reload(self, view: str, resend: Callable[[], None], lasting: bool = False) -> None:
        pass


_bridge: Bridge | None = None
_resenders: dict[str, tuple[Callable[[], None], bool]] = {}
_lock = threading.Lock()


def bridge() -> Bridge | NoBridge:
    global _bridge
    if front_end.isolates_outputs():
        return NoBridge()
    with _lock:
        if _bridge is None or _bridge.comm is None:  # Widget.close_all() closes ours too.
            _bridge = Bridge()
        return _bridge


def reopen() -> None:
    """Replace the widget. While a cell runs a page cannot fetch one, but takes in a new one."""
    global _bridge
    with _lock:
        if (old := _bridge) is None:
            return
        old.close()
        new = _bridge = Bridge()
    new._resend()
