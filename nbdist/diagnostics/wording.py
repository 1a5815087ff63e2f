"""Calls, lines and sizes as they appear in messages."""

import signal
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import PurePath

from nbdist import ranksets
from nbdist.protocol.control import Exited
from nbdist.protocol.reports import WORLD, Entry, Signature, Site, cell_number, group_name
from nbdist.protocol.status import RankStatus

SENT, EXPECTED = 0, 1  # The sides of a call's splits.
_MAX_ROWS = 12
_MAX_SHAPES = 4
_MAX_SOURCE = 60


def name_of(signature: Signature) -> str:
    return signature.label or signature.name


def arguments(signature: Signature) -> str:
    """`float32[4], op max, root 1`"""
    shapes = [f"[{', '.join(map(str, shape))}]" for shape in signature.shapes]
    if len(shapes) > _MAX_SHAPES:
        shapes[_MAX_SHAPES:] = [f" and {len(shapes) - _MAX_SHAPES} more"]
    dtypes = ",".join(dict.fromkeys(signature.dtype.split(",")))
    parts = [dtypes + "".join(shapes) + (" on the GPU" if signature.on_gpu else "")]
    if signature.label:  # Its tensors are the library's own, and would mean nothing to the user.
        parts = []
    if signature.op not in ("", "sum"):
        parts.append(f"op {signature.op}")
    if signature.root is not None:
        parts.append(
            f"{'dst' if signature.name in ('reduce', 'gather') else 'src'} {signature.root}"
        )
    return ", ".join(filter(None, parts))


def group_of(name: str, members: Sequence[int]) -> str:
    return "the world group" if _is_world(name) else f"the group of {ranksets.named(members)}"


def _is_world(name: str) -> bool:
    return group_name(name) == WORLD


def call(entry: Entry, members: Sequence[int], with_name: bool = False) -> str:
    """`call 17 on the world group, float32[4]`"""
    name, group = name_of(entry.signature), group_of(entry.group, members)
    if entry.seq:
        call = f"call {entry.seq} on {group}"
        parts = [f"{name}: {call}" if with_name else call]
    else:
        peer = "any rank" if entry.peer is None else f"rank {entry.peer}"
        parts = [f"{name} {'to' if entry.signature.name == 'send' else 'from'} {peer}"]
        if entry.tag:
            parts.append(f"tag {entry.tag}")
        if not _is_world(entry.group):
            parts.append(f"on {group}")
        if entry.signature.batched:
            parts.append("in a batch")
    parts.append(arguments(entry.signature))
    if entry.splits:
        parts.append(f"sends {split_sizes(entry, SENT)} and expects {split_sizes(entry, EXPECTED)}")
    return ", ".join(filter(None, parts))


def split_sizes(entry: Entry, side: int, peer: int | None = None) -> str:
    """Word one side of an all-to-all as it was given: `[1, 3] rows of 8`, or one peer's part."""
    assert entry.splits
    width = entry.signature.row_sizes[side] if entry.signature.row_sizes else 0
    sizes = [elements // (width or 1) for elements in entry.splits[side]]
    unit = "row" if width else "element"
    text = f"{sizes} {unit}s" if peer is None else counted(sizes[peer], unit)
    return f"{text} of {width:,}" if width > 1 else text


def place(site: Site | None, cell: int | None = None) -> str:
    """`line 3` within `cell`, else with its cell or file."""
    if site is None:
        return ""
    number = cell_number(site.file)
    if number is None:
        return f"{PurePath(site.file).name}, line {site.line}"
    return f"line {site.line}" if number == cell else f"cell {number}, line {site.line}"


def source(site: Site | None) -> str:
    text = site.source if site else ""
    return text if len(text) <= _MAX_SOURCE else text[: _MAX_SOURCE - 1] + "…"


def table(rows: Iterable[tuple[int, Sequence[str]]]) -> list[str]:
    """A line for each set of ranks with the same cells. A row's last cell is not padded."""
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank, cells in sorted(rows):
        alike.setdefault(tuple(filter(None, cells)), []).append(rank)
    lines = [(ranksets.named(ranks), *cells) for cells, ranks in islice(alike.items(), _MAX_ROWS)]
    widths: dict[int, int] = {}
    for line in lines:
        for column, cell in enumerate(line[:-1]):
            widths[column] = max(widths.get(column, 0), len(cell))
    texts = [
        "  " + "   ".join([*(cell.ljust(widths[i]) for i, cell in enumerate(line[:-1])), line[-1]])
        for line in lines
    ]
    if len(alike) > len(lines):
        texts.append(f"  … and {len(alike) - len(lines)} more")
    return texts


def death(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def fate(exit: Exited) -> str:
    return exit.lost or f"It {death(exit.code)}."


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1000:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.3g} TiB"


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds // 3600:.0f} h {seconds % 3600 // 60:.0f} min"
    if seconds >= 60:
        return f"{seconds // 60:.0f} min {int(seconds % 60)} s"
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.0009995 else f"{seconds * 1e6:.0f} µs"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(names: Sequence[str], word: str = "and") -> str:
    """`a`, `b` and `c`"""
    *most, last = [f"`{name}`" for name in names]
    return f"{', '.join(most)} {word} {last}" if most else last


def summary(ranks: Sequence[RankStatus]) -> str:
    """`2 ranks on the CPU, over native`"""
    if not ranks:
        return "stopped"
    gpus = len({(rank.host, rank.device) for rank in ranks})
    where = "the CPU" if ranks[0].device == "cpu" else counted(gpus, "GPU")
    over = "with no group" if ranks[0].transport == "none" else f"over {ranks[0].transport}"
    return f"{counted(len(ranks), 'rank')} on {where}, {over}"
