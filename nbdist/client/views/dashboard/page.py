"""Lays out the dashboard and the strip. Stripped of its styles, the dashboard is still a table."""

from collections.abc import Iterator, Sequence
from functools import cache

from nbdist.client.views import markup, svg
from nbdist.client.views.dashboard.scene import BUSY, HISTORY, SYMBOLS, Scene, named, wait_of
from nbdist.client.views.document import Document, Figure, Table
from nbdist.client.views.markup import Markup, around, joined, tag
from nbdist.diagnostics.wording import counted, duration, size
from nbdist.protocol.status import RankStatus

_TILES_ABOVE = 8
_SPARK_HEIGHT = 14
_TEXT_COLUMNS = (
    "rank", "state", "host", "device", "transport", "calls", "moved", "memory", "GPU memory",
    "GPU use", "time", "line", "waits",
)  # fmt: skip


def document(scene: Scene, when: str) -> Document:
    written = [line for line in _lines(scene) if line]
    figure = Figure(joined(*pieces(scene, when)), written, live=True)
    return Document(blocks=[figure], styles=["dashboard"])


def pieces(scene: Scene, when: str = "live") -> list[Markup]:
    """Write the dashboard's HTML in pieces, so that only those that change need be sent."""
    counts = [_badge(state, f"{len(ranks)} {state}") for state, ranks in scene.by_state().items()]
    title = tag("span", tag("b", scene.title), " ", tag("span.stamp", when))
    head = tag("div.head", title, " ", tag("span", *counts))
    if not scene.ranks:
        return [head]
    rows = scene.rows()
    gpu = any(rank.device != "cpu" for rank in rows)
    tiled = scene.ranks if len(scene.ranks) > _TILES_ABOVE else ()
    notes = scene.notes()
    if len(rows) < len(scene.ranks):
        notes.append(f"{len(rows)} ranks have a row: faults and stragglers come first.")
    body = around("tbody", [_row(scene, rank, gpu) for rank in rows])
    return [
        head,
        *around("div.tiles", [_tile(r.rank, r.state, r.rank in scene.stragglers) for r in tiled]),
        *around("div.scroll", around("table.ranks", [_columns(gpu), *body])),
        _alert(scene),
        joined(*(tag("div.note", note) for note in notes)),
    ]


def strip(scene: Scene, elapsed: float) -> Document:
    """Put the ranks' states on one line, for under a cell that is taking a while."""
    parts = [tag("b", duration(int(elapsed)).replace(".0 s", " s")), " "]
    for state, ranks in scene.by_state().items():
        members = [scene.ranks[rank] for rank in ranks]
        if state == "waiting":
            places = {f" in {rank.call.partition(' ')[0]}" for rank in members if rank.call}
        else:
            places = {f" at {rank.line}" for rank in members if rank.line and state in BUSY}
        place = places.pop() if len(places) == 1 else ""
        parts.append(_badge(state, f"{named(ranks)} {state}{place}"))
    line = tag("div.strip", *parts, _alert(scene), " ", tag("span.stamp", markup.as_of()))
    return Document(blocks=[Figure(line, [])], styles=[])


def _lines(scene: Scene) -> Iterator[str]:
    shown = scene.rows()
    yield scene.title
    yield from Table(_TEXT_COLUMNS, [_text_row(rank) for rank in shown]).lines()
    if more := len(scene.ranks) - len(shown):
        yield f"… and {counted(more, 'more rank')}"
    yield scene.alert()
    yield from scene.notes()


def _text_row(rank: RankStatus) -> list[str]:
    return [
        *(str(rank.rank), rank.state, rank.host, rank.device, rank.transport),
        *(f"{rank.calls:,}", size(rank.bytes_moved), size(rank.memory)),
        "" if rank.gpu_memory is None else size(rank.gpu_memory),
        "" if rank.gpu_utilization is None else f"{rank.gpu_utilization}%",
        duration(rank.elapsed) if rank.line else "",
        rank.line,
        wait_of(rank),
    ]


def _badge(state: str, words: str) -> Markup:
    return joined(tag(f"span.state.{state}", tag("i", SYMBOLS[state]), f" {words}"), " ")


def _alert(scene: Scene) -> Markup:
    text = scene.alert()
    return tag("div.alert", f"▲ {text}") if text else Markup()


@cache  # There may be a thousand, four times a second.
def _tile(rank: int, state: str, straggles: bool) -> Markup:
    name, symbol, title = f"span.state.{state}", SYMBOLS[state], f"rank {rank}: {state}"
    if straggles:
        name, symbol, title = f"{name}.straggler", "▲", f"{title}, a straggler"
    return joined(tag(name, tag("i", symbol), str(rank), title=title), " ")


def _columns(gpu: bool) -> Markup:
    names = ["Rank", "State", "Line", "Traffic", "Memory", "GPU", "Place"]
    if not gpu:
        names.remove("GPU")
    return tag("thead", tag("tr", *(tag(f"th.{name.lower()}-column", name) for name in names)))


def _row(scene: Scene, rank: RankStatus, gpu: bool) -> Markup:
    straggles = rank.rank in scene.stragglers
    history = scene.history.get(rank.rank, ())
    elapsed = duration(rank.elapsed) if rank.elapsed else ""
    if elapsed and rank.state not in BUSY:
        elapsed = f"ran {elapsed}"
    cells = [
        tag("td", tag("b", str(rank.rank))),
        _two(_badge(rank.state, rank.state), elapsed),
        _line(rank, straggles, scene.stacks.get(rank.rank)),
        _two(counted(rank.calls, "call"), size(rank.bytes_moved)),
        _two(size(rank.memory), _spark([cpu for cpu, _ in history])),
    ]
    if gpu:
        cells.append(_gpu(rank, [level for _, level in history]))
    cells.append(_two(rank.host, " · ".join(filter(None, [rank.device, rank.transport]))))
    return tag(f"tr.rank-{rank.rank}.straggler" if straggles else f"tr.rank-{rank.rank}", *cells)


def _line(rank: RankStatus, straggles: bool, stack: str | None) -> Markup:
    if rank.state not in BUSY:
        return tag("td", tag("div.minor", "—"))
    below = wait = wait_of(rank)
    if rank.waiting_for:
        below = f"waits {wait}"
    elif straggles:
        below = joined(tag("b", "▲ straggler"), f" {wait}")
    line = tag("summary", f"{rank.line} ", tag("code", rank.source), title="Show the stack")
    stack = stack or "No stack yet. It comes once the cell has run for a second."
    return tag("td", tag("details", line, tag("pre", stack)), tag("div.minor", below, title=wait))


def _gpu(rank: RankStatus, history: Sequence[int]) -> Markup:
    parts = [] if rank.gpu_memory is None else [size(rank.gpu_memory)]
    if rank.gpu_utilization is not None:
        parts.append(f"{rank.gpu_utilization}% busy")
    return _two(" · ".join(parts), _spark(history))


def _two(above: str, below: str) -> Markup:
    return tag("td", tag("div", above), tag("div.minor", below))


def _spark(levels: Sequence[int]) -> Markup:
    """Draw levels from zero, so that a flat line means steady and a ramp means a leak."""
    if not any(levels):
        return Markup()
    levels, top = [*[levels[0]] * (HISTORY - len(levels)), *levels], max(levels)
    heights = [_SPARK_HEIGHT - round((_SPARK_HEIGHT - 2) * level / top) for level in levels]
    last = HISTORY - 1
    corners = [
        f"{x},{y}"
        for x, y in enumerate(heights)
        if x in (0, last) or not heights[x - 1] == y == heights[x + 1]
    ]
    line = svg.path(f"M-9,20V{heights[0]}L{' '.join(corners)}h9V20")
    return tag("svg", line, viewBox=f"0 0 {last} {_SPARK_HEIGHT}", preserveAspectRatio="none")
