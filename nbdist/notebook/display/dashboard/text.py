"""The dashboard for a terminal."""

from nbdist.diagnostics import wording
from nbdist.notebook.display.dashboard.scene import Scene, wait_of
from nbdist.protocol.status import RankStatus


def table(scene: Scene) -> str:
    shown = scene.rows()
    rows = [_cells(rank) for rank in shown]
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    rows.insert(0, {name: name for name in columns})
    widths = {name: max(len(row[name]) for row in rows) for name in columns}
    lines = ["  ".join(row[name].ljust(widths[name]) for name in columns) for row in rows]
    more = len(scene.ranks) - len(shown)
    lines += [f"… and {wording.counted(more, 'more rank')}"] * bool(more)
    lines = [scene.title, *lines, scene.alert(), *scene.notes()]
    return "\n".join(line.rstrip() for line in lines if line).encode(errors="replace").decode()


def _cells(rank: RankStatus) -> dict[str, str]:
    return {
        "rank": str(rank.rank),
        "state": rank.state,
        "host": rank.host,
        "device": rank.device,
        "transport": rank.transport,
        "calls": f"{rank.calls:,}",
        "moved": wording.size(rank.bytes_moved),
        "memory": wording.size(rank.memory),
        "GPU memory": "" if rank.gpu_memory is None else wording.size(rank.gpu_memory),
        "GPU use": "" if rank.gpu_utilization is None else f"{rank.gpu_utilization}%",
        "time": wording.duration(rank.elapsed) if rank.line else "",
        "line": rank.line,
        "waits": wait_of(rank),
    }
