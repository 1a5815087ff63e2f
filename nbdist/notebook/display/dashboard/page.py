"""The dashboard as HTML. Stripped of its styles it is still a readable table."""

from collections.abc import Sequence

from nbdist.diagnostics import wording
from nbdist.diagnostics.wording import counted, duration
from nbdist.notebook.display.dashboard.scene import BUSY, HISTORY, SYMBOLS, Scene, wait_of
from nbdist.notebook.display.markup import escape, stamp
from nbdist.protocol.status import RankStatus

_TILES_ABOVE = 8
_SPARK_HEIGHT = 14


def pieces(scene: Scene, when: str = "live") -> list[str]:
    """Joined, they are the whole. Apart, only those that change need be sent."""
    states = scene.by_state().items()
    counts = " ".join(badge(state, f"{len(ranks)} {state}") for state, ranks in states)
    title = f"<span><b>{escape(scene.title)}</b> {stamp(when)}</span>"
    head = f'<div class="nbdist-head">{title} <span>{counts}</span></div>'
    if not scene.ranks:
        return [head]
    rows = scene.rows()
    gpu = any(rank.device != "cpu" for rank in rows)
    tiled = scene.ranks if len(scene.ranks) > _TILES_ABOVE else ()
    notes = scene.notes()
    if len(rows) < len(scene.ranks):
        notes.append(f"{len(rows)} ranks have a row: faults and stragglers come first.")
    return [
        head,
        '<div class="nbdist-tiles">',
        *(_tile(rank, rank.rank in scene.stragglers) for rank in tiled),
        f'</div><div class="nbdist-scroll"><table class="nbdist-ranks">{_columns(gpu)}<tbody>',
        *(_row(scene, rank, gpu) for rank in rows),
        "</tbody></table></div>",
        alert(scene),
        "".join(f'<div class="nbdist-note">{escape(note)}</div>' for note in notes),
    ]


def badge(state: str, words: str) -> str:
    return f'<span class="nbdist-state nbdist-{state}"><i>{SYMBOLS[state]}</i> {words}</span>'


def alert(scene: Scene) -> str:
    text = scene.alert()
    return f'<div class="nbdist-alert">▲ {escape(text)}</div>' if text else ""


def _tile(rank: RankStatus, straggles: bool) -> str:
    classes = f"nbdist-state nbdist-{rank.state}" + " nbdist-straggler" * straggles
    title = f"rank {rank.rank}: {rank.state}" + ", a straggler" * straggles
    symbol = "▲" if straggles else SYMBOLS[rank.state]
    return f'<span class="{classes}" title="{title}"><i>{symbol}</i>{rank.rank}</span> '


def _columns(gpu: bool) -> str:
    names = ["Rank", "State", "Line", "Traffic", "Memory", *["GPU"] * gpu, "Place"]
    cells = "".join(f'<th class="nbdist-{name.lower()}-column">{name}</th>' for name in names)
    return f"<thead><tr>{cells}</tr></thead>"


def _row(scene: Scene, rank: RankStatus, gpu: bool) -> str:
    straggles = rank.rank in scene.stragglers
    history = scene.history.get(rank.rank, ())
    elapsed = duration(rank.elapsed) if rank.elapsed else ""
    if elapsed and rank.state not in BUSY:
        elapsed = f"ran {elapsed}"
    cells = [
        f"<b>{rank.rank}</b>",
        _two(badge(rank.state, rank.state), elapsed),
        _line(rank, straggles, scene.stacks.get(rank.rank)),
        _two(counted(rank.calls, "call"), wording.size(rank.bytes_moved)),
        _two(wording.size(rank.memory), _spark([cpu for cpu, _ in history])),
        *([_gpu(rank, [level for _, level in history])] if gpu else []),
        _two(escape(rank.host), escape(" · ".join(filter(None, [rank.device, rank.transport])))),
    ]
    classes = f"nbdist-rank-{rank.rank}" + " nbdist-straggler" * straggles
    return f'<tr class="{classes}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'


def _line(rank: RankStatus, straggles: bool, stack: str | None) -> str:
    if rank.state not in BUSY:
        return '<div class="nbdist-minor">—</div>'
    below = escape(wait_of(rank))
    if rank.waiting_for:
        below = f"waits {below}"
    elif straggles:
        below = f"<b>▲ straggler</b> {below}"
    line = f"{escape(rank.line)} <code>{escape(rank.source)}</code>"
    stack = stack or "No stack yet. It comes once the cell has run for a second."
    return (
        f'<details><summary title="Show the stack">{line}</summary><pre>{escape(stack)}</pre>'
        f'</details><div class="nbdist-minor" title="{escape(wait_of(rank))}">{below}</div>'
    )


def _gpu(rank: RankStatus, history: Sequence[int]) -> str:
    parts = [] if rank.gpu_memory is None else [wording.size(rank.gpu_memory)]
    parts += [] if rank.gpu_utilization is None else [f"{rank.gpu_utilization}% busy"]
    return _two(" · ".join(parts), _spark(history))


def _two(above: str, below: str) -> str:
    return f'<div>{above}</div><div class="nbdist-minor">{below}</div>'


def _spark(levels: Sequence[int]) -> str:
    """From zero, so that a flat line means steady and a ramp means a leak."""
    if not any(levels):
        return ""
    levels, top = [*[levels[0]] * (HISTORY - len(levels)), *levels], max(levels)
    heights = [_SPARK_HEIGHT - round((_SPARK_HEIGHT - 2) * level / top) for level in levels]
    last = HISTORY - 1
    corners = [
        f"{x},{y}"
        for x, y in enumerate(heights)
        if x in (0, last) or not heights[x - 1] == y == heights[x + 1]
    ]
    return (
        f'<svg viewBox="0 0 {last} {_SPARK_HEIGHT}" preserveAspectRatio="none">'
        f'<path d="M-9,20V{heights[0]}L{" ".join(corners)}h9V20"/></svg>'
    )
