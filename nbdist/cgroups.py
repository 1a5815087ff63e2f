"""The limits that a container or a Slurm job puts on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT, OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpu_quota(root: Path = ROOT, own: Path = OWN) -> float:
    """In cores. A container with a quota of two still sees all of its host's."""
    found = _read(root, own, ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",))
    return min((quota / period for _, quota, period in found if quota > 0), default=float("inf"))


def free_memory(root: Path = ROOT, own: Path = OWN) -> int:
    """The bytes that this process can certainly still take. Files in the cache can be dropped."""
    old, new = ("memory.limit_in_bytes", "memory.usage_in_bytes"), ("memory.max", "memory.current")
    rooms = [limit - used + _cached(at) for at, limit, used in _read(root, own, old, new)]
    return min([psutil.virtual_memory().available, *rooms])


def _cached(folder: Path) -> int:
    with suppress(OSError, ValueError):
        stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        return int(stats.get("total_inactive_file", stats.get("inactive_file", 0)))
    return 0


def _read(
    root: Path, own: Path, old: tuple[str, ...], new: tuple[str, ...]
) -> Iterator[tuple[Path, int, int]]:
    """Each cgroup that this process is in or under, and the two numbers in those files."""
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents):
            folder = root / controllers / group.relative_to("/")
            with suppress(OSError, ValueError):  # Most have no such file, or say "max".
                texts = [(folder / name).read_text() for name in (old if controllers else new)]
                first, second = map(int, " ".join(texts).split())
                yield folder, first, second
