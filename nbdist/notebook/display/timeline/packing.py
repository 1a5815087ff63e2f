"""A timeline as lanes.js reads it: 28 bytes for each rank's part in a call."""

from typing import Any

from nbdist import ranksets
from nbdist.diagnostics import wording
from nbdist.notebook.display.timeline import summary
from nbdist.notebook.display.timeline.analysis import Part, Timeline
from nbdist.protocol.reports import Span

TICKS = 2**32 - 1  # In the whole timeline: an hour still resolves a microsecond.


def pack(timeline: Timeline, cell: int | None) -> tuple[dict[str, Any], list[bytes]]:
    """A message, a buffer of calls for each lane, and then one of marks for each.

    One of calls holds seven columns of uint32: start, end, ready, stood, resumed, call and kind.
    One of marks holds four: start, end, depth and name.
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
    lanes = [
        {
            "rank": lane.rank,
            "from": (lane.start - timeline.start) * scale,
            "to": (lane.end - timeline.start) * scale,
            "waiting": lane.waiting / timeline.seconds,
            "rows": rows.get(lane.rank, 0),
        }
        for lane in timeline.lanes
    ]
    message = {"seconds": timeline.seconds, "lanes": lanes, "kinds": described}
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
        "place": wording.place(span.site, cell).encode(errors="replace").decode(),
        "source": wording.source(span.site),
        "before": span.before,
        "after": span.after,
        "failure": f"{failure}: {ranksets.named(absent)} did not come" if absent else failure,
    }
