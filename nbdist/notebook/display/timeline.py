"""Sends a timeline to its live view, lanes.js: 28 bytes for each rank's part in a call."""

import uuid
from typing import Any

from nbdist import gc_pause, ranksets
from nbdist.client.views.markup import sendable
from nbdist.client.views.timeline import memory, summary
from nbdist.client.views.timeline.analysis import Part, Timeline
from nbdist.client.views.timeline.picture import Picture
from nbdist.diagnostics import wording
from nbdist.notebook.display.output_area import OutputArea, drawn
from nbdist.protocol.reports import Span

TICKS = 2**32 - 1  # In the whole timeline: an hour still resolves a microsecond.


def show(picture: Picture, area: OutputArea) -> None:
    from nbdist.notebook.display import live

    view = uuid.uuid4().hex
    area.show([drawn(picture, view)])
    message, buffers = pack(picture.timeline, picture.cell)

    def send() -> None:  # A reload may have replaced the bridge.
        live.bridge().tell(message | {"kind": "timeline", "name": view, "views": [view]}, buffers)

    send()
    live.bridge().on_reload(view, send)


@gc_pause.paused()
def pack(timeline: Timeline, cell: int | None) -> tuple[dict[str, Any], list[bytes]]:
    """Make a message, and three buffers for each lane: first all of calls, then marks, then memory.

    One of calls holds seven columns of uint32: start, end, ready, stood, resumed, call and kind.
    One of marks holds four: start, end, depth and name.
    One of memory holds three: time, and the held and the most in KiB above the lane's lowest.
    What calls have in common, such as their source line, is sent once as a kind.
    """
    import numpy

    kinds: dict[tuple, int] = {}
    described: list[dict[str, Any]] = []

    def kind(part: Part) -> int:
        span = part.span
        absent = part.late if span.end is None else None
        key = span.signature, span.site, span.nbytes, span.peer, span.before, span.after, absent
        if (index := kinds.get(key)) is None:
            index = kinds[key] = len(described)
            described.append(_describe(span, absent, cell))
        return index

    buffers, scale = [], TICKS / timeline.seconds
    for lane in timeline.lanes:
        parts = lane.parts
        times = [
            [part.span.start for part in parts],
            [timeline.end if part.span.end is None else part.span.end for part in parts],
            [part.ready for part in parts],
            [part.stood for part in parts],
            [part.resumed for part in parts],
        ]
        ticks = ((numpy.array(times) - timeline.start) * scale).clip(0, TICKS)
        indices = numpy.array([[part.call for part in parts], [kind(part) for part in parts]])
        buffers.append(ticks.astype("<u4").tobytes() + indices.astype("<u4").tobytes())
    rows = summary.mark_rows(timeline)
    names: dict[tuple[str, bool], int] = {}
    for lane in timeline.lanes:
        marks = lane.marks if lane.rank in rows else ()
        times = [[mark.start for mark in marks], [mark.end for mark in marks]]
        ticks = ((numpy.array(times) - timeline.start) * scale).clip(0, TICKS)
        numbers = [names.setdefault((mark.name, mark.own), len(names)) for mark in marks]
        indices = numpy.array([[mark.depth for mark in marks], numbers])
        buffers.append(ticks.astype("<u4").tobytes() + indices.astype("<u4").tobytes())
    curves = memory.curves(timeline)
    for lane in timeline.lanes:
        curve = curves.get(lane.rank)
        samples = numpy.array(lane.memory if curve else (), float).reshape(-1, 3).T
        ticks = ((samples[0] - timeline.start) * scale).clip(0, TICKS)
        levels = (samples[1:] - (curve.lowest if curve else 0)) // 1024
        buffers.append(ticks.astype("<u4").tobytes() + levels.astype("<u4").tobytes())
    lanes = [
        {
            "rank": lane.rank,
            "from": (lane.start - timeline.start) * scale,
            "to": (lane.end - timeline.start) * scale,
            "waiting": lane.waiting / timeline.seconds,
            "rows": rows.get(lane.rank, 0),
            "lowest": curves[lane.rank].lowest if lane.rank in curves else 0,
            "rise": curves[lane.rank].rise if lane.rank in curves else 0,
        }
        for lane in timeline.lanes
    ]
    message = {"seconds": timeline.seconds, "lanes": lanes, "kinds": described}
    if curves:
        message["memory"] = {"scale": memory.scale(curves), "legend": memory.legend(curves)}
    return message | {"names": [{"name": name, "own": own} for name, own in names]}, buffers


def _describe(span: Span, absent: tuple[int, ...] | None, cell: int | None) -> dict[str, Any]:
    name = wording.name_of(span.signature)
    if span.peer is not None:
        name += f" {'to' if span.signature.name == 'send' else 'from'} rank {span.peer}"
    failure = "" if absent is None else "never completed"
    return {
        "name": name,
        "sends": span.signature.name == "send",
        "arguments": wording.arguments(span.signature),
        "bytes": span.nbytes,
        "place": sendable(wording.place(span.site, cell)),
        "source": wording.source(span.site),
        "before": span.before,
        "after": span.after,
        "failure": f"{failure}: {ranksets.named(absent)} did not come" if absent else failure,
    }
