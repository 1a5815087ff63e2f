"""Writes a timeline as Chrome's trace events, which Perfetto opens. Each rank is a process."""

import json
import os
from collections.abc import Iterator
from typing import Any, TextIO

from nbdist import gc_pause, ranksets
from nbdist.client.views.timeline.analysis import Part, Timeline
from nbdist.diagnostics import wording
from nbdist.ranksets import BadOption

Event = dict[str, Any]
_MARKS_TRACK = 1_000_000


@gc_pause.paused()
def save(timeline: Timeline, file: str) -> str:
    """Write the timeline to a file, and say what was saved."""
    try:
        with open(os.path.expanduser(file), "w", encoding="utf-8") as stream:
            write(timeline, stream)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadOption(
            f"--save {file!r}: {reason}. Name a file in a folder that you can write to."
        ) from None
    saved = f"Saved {wording.counted(len(timeline.calls), 'call')} to {file}"
    if timeline.dropped:
        saved += f", without {wording.counted(timeline.dropped, 'earlier one')}"
    return f"{saved}. Open it in Perfetto."


def write(timeline: Timeline, file: TextIO) -> None:
    file.write('{"displayTimeUnit": "ms", "traceEvents": [')
    for index, event in enumerate(events(timeline)):
        file.write(("," if index else "") + "\n" + json.dumps(event))
    file.write("\n]}\n")


def events(timeline: Timeline) -> Iterator[Event]:
    def at(rank: int, phase: str, name: str, time: float, **more: Any) -> Event:
        micros = round(max(0.0, time - timeline.start) * 1e6, 3)
        # Perfetto takes process 0 for the kernel's idle task.
        return {"ph": phase, "name": name, "pid": rank + 1, "tid": rank + 1, "ts": micros, **more}

    def stretch(rank: int, name: str, start: float, end: float, **more: Any) -> Event:
        event = at(rank, "X", name, start, **more)
        return event | {"dur": round(at(rank, "X", name, end)["ts"] - event["ts"], 3)}

    for lane in timeline.lanes:
        rank = lane.rank
        yield at(rank, "M", "process_name", 0, args={"name": f"rank {rank}"})
        yield stretch(rank, "cell", lane.start, lane.end, cat="computing")
        # On a track of their own, since a wait may reach across a mark's edge.
        track = {"tid": _MARKS_TRACK + rank}
        if lane.marks:
            yield at(rank, "M", "thread_name", 0, args={"name": "phases and ranges"}, **track)
        for mark in lane.marks:
            kind = "range" if mark.own else "phase"
            yield stretch(rank, mark.name, mark.start, mark.end, cat=kind, **track)
        for sample, later in zip(lane.memory, [*lane.memory[1:], *lane.memory[-1:]], strict=True):
            # A counter keeps its value until the next, so `most` is that of the time to come.
            most = max(sample.held, later.most)
            yield at(rank, "C", lane.memory_kind, sample.time, args={"bytes": sample.held})
            yield at(rank, "C", f"{lane.memory_kind}, peak", sample.time, args={"bytes": most})
        for part in lane.parts:
            span, name = part.span, wording.name_of(part.span.signature)
            details = _details(part)
            if part.moving > part.stood:
                label = f"waiting for {ranksets.named(part.late) if part.late else 'peers'}"
                yield stretch(rank, label, part.stood, part.moving, cat="waiting", args=details)
            if part.resumed > part.moving:
                yield stretch(
                    rank, name, part.moving, part.resumed, cat="transferring", args=details
                )
            if span.blocked is None or span.blocked[0] > span.start:
                behind: Event = {"cat": "background", "id": f"{rank}-{part.call}"}
                yield at(rank, "b", name, span.start, args=details, **behind)
                yield at(rank, "e", name, timeline.end if span.end is None else span.end, **behind)
    for index, parts in enumerate(timeline.calls):
        joined = sorted(((p.moving + p.resumed) / 2, p.rank) for p in parts if p.resumed > p.moving)
        if len(joined) > 1:
            name = wording.name_of(parts[0].span.signature)
            for phase, (time, rank) in zip(f"s{'t' * (len(joined) - 2)}f", joined, strict=True):
                yield at(rank, phase, name, time, cat="call", id=index, bp="e")


def _details(part: Part) -> dict[str, Any]:
    span = part.span
    details = {
        "call": f"{wording.name_of(span.signature)} {wording.arguments(span.signature)}".strip(),
        "bytes": span.nbytes,
        "line": wording.place(span.site),
        "source": span.site and span.site.source,
        "peer": span.peer,
        "before": span.before,
        "after": span.after,
    }
    return {name: value for name, value in details.items() if value is not None}
