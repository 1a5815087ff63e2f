"""A cell's calls, with a lane for each rank."""

import os
import uuid
from collections.abc import Sequence

from nbdist import gc_pause
from nbdist.diagnostics.wording import counted
from nbdist.notebook.display.slots import Block, Slots
from nbdist.notebook.display.timeline import chrome, packing, picture, steps, summary
from nbdist.notebook.display.timeline.analysis import analyse
from nbdist.protocol.reports import Trace
from nbdist.ranksets import BadOption


# Analysis makes several objects a call and no cycles. Collecting would double its time.
@gc_pause.paused()
def show(traces: Sequence[Trace], cell: int | None, slots: Slots | None) -> None:
    """Without `slots` there is no notebook, so it prints."""
    if not traces:
        print("No timeline: no rank has a record of this cell. With --backend none, none is kept.")
        return
    timeline = analyse(traces)
    step = steps.of(timeline)
    text = summary.text(timeline, cell, step)
    if slots is None:
        print(text)
        return
    from nbdist.notebook.display import live

    view = uuid.uuid4().hex
    html = picture.html(timeline, cell, view, step)
    slots.show([Block({"text/html": html, "text/plain": text})])
    message, buffers = packing.pack(timeline, cell)

    def send() -> None:
        """A reload may have replaced the bridge."""
        live.bridge().tell(message | {"kind": "timeline", "name": view, "views": [view]}, buffers)

    send()
    live.bridge().on_reload(view, send)


@gc_pause.paused()
def save(traces: Sequence[Trace], file: str) -> None:
    timeline = analyse(traces)
    try:
        with open(os.path.expanduser(file), "w", encoding="utf-8") as stream:
            chrome.write(timeline, stream)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadOption(
            f"--save {file!r}: {reason}. Name a file in a folder that you can write to."
        ) from None
    lost = f", without {counted(timeline.dropped, 'earlier one')}" * bool(timeline.dropped)
    print(f"Saved {counted(len(timeline.calls), 'call')} to {file}{lost}. Open it in Perfetto.")
