"""How the ranks stand, live: the dashboard, and the strip under a slow cell."""

from nbdist.client.session import Session
from nbdist.notebook.display.dashboard import text
from nbdist.notebook.display.dashboard.feed import Feed
from nbdist.notebook.display.dashboard.scene import Watch
from nbdist.notebook.display.dashboard.strip import Strip
from nbdist.notebook.display.slots import Slots

__all__ = ["Strip", "show"]

_feed: Feed | None = None


def show(session: Session, slots: Slots | None) -> None:
    """Without `slots` there is no notebook, so it prints."""
    global _feed
    if slots is None:
        print(text.table(Watch().look(session.status(), session.summary())))
    elif _feed is None or _feed.session is not session or not _feed.add(slots):
        _feed = Feed(session, slots)
