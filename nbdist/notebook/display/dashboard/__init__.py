"""How the ranks stand, live: the dashboard, and the strip under a slow cell."""

from nbdist.client.session import Session
from nbdist.notebook.display.dashboard import text
from nbdist.notebook.display.dashboard.feed import Feed, title
from nbdist.notebook.display.dashboard.scene import Watch
from nbdist.notebook.display.dashboard.strip import Strip
from nbdist.notebook.display.slots import Slots

__all__ = ["Strip", "show"]

_feeds: dict[Session, Feed] = {}


def show(session: Session, slots: Slots | None) -> None:
    """Without `slots` there is no notebook, so it prints."""
    if slots is None:
        status = session.cluster_status()
        print(text.table(Watch().look(status.ranks, title(status))))
    elif session not in _feeds or not _feeds[session].add(slots):
        for ended in [other for other in _feeds if other.ended]:
            del _feeds[ended]
        _feeds[session] = Feed(session, slots)
