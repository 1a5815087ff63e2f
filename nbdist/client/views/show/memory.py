"""Lays out what `memory` found, and words what `free` did."""

import math
from collections.abc import Iterator, Mapping, Sequence

from nbdist.client.views.document import Document, Table, Text
from nbdist.client.views.show import pictures
from nbdist.client.views.show.phrases import label, named
from nbdist.diagnostics import wording
from nbdist.diagnostics.wording import size
from nbdist.protocol.summaries import Freed, Held, Holdings

_MAX_RANKS = 8
_MAX_ROWS = 10


def document(found: Mapping[int, Holdings]) -> Document:
    page = Document("memory", f"of {named(found)}")
    if keeping := [rank for rank, own in found.items() if own.history]:
        amount = _sizes([found[rank].history for rank in keeping])
        words = f"On {named(keeping)}, {amount} is held only by past results or a traceback."
        page.findings.append(Text(f"{words} `%dist free` drops it."))
    page.blocks += _totals(found)
    if any(own.count for own in found.values()):
        holders = {rank: own.holders for rank, own in found.items()}
        page.blocks.append(Table(["Held by", "Size", "", "Tensors", "Ranks"], _rows(holders)))
        largest = {rank: own.largest for rank, own in found.items()}
        page.blocks.append(Table(["Largest tensors", "Size", "", "", "Ranks"], _rows(largest)))
    return page


def freed(found: Mapping[int, Freed]) -> str:
    if not any(own.tensors or own.cache for own in found.values()):
        return "No tensor was held only by past results or a traceback. Those are now forgotten."
    rows = [
        (rank, [f"{size(own.tensors)} of tensors" + _cache(own.cache)])
        for rank, own in found.items()
    ]
    return "\n".join(["Past results and tracebacks are forgotten. Freed:", *wording.table(rows)])


def _cache(nbytes: int) -> str:
    return f"; torch gave {size(nbytes)} back to the GPU" if nbytes else ""


def _totals(found: Mapping[int, Holdings]) -> Iterator[Table | Text]:
    def amounts(own: Holdings) -> list[int | None]:
        gpu = sum(nbytes for device, nbytes in own.by_device.items() if device != "cpu")
        on_gpu = None if own.allocated is None and not gpu else gpu
        return [on_gpu, own.allocated, own.reserved, own.by_device.get("cpu", 0), own.process]

    def row(ranks: Sequence[int]) -> list[str]:
        columns = zip(*(amounts(found[rank]) for rank in ranks), strict=True)
        return [label(ranks), *(_sizes([n for n in each if n is not None]) for each in columns)]

    fullest = sorted(found, key=lambda rank: -sum(found[rank].by_device.values()))
    rows = [row([rank]) for rank in sorted(fullest[:_MAX_RANKS])]
    if rest := fullest[_MAX_RANKS:]:
        rows.append(row(rest))
    columns = ["GPU tensors", "Allocated", "Reserved", "CPU tensors", "Process"]
    yield Table(["Rank", *columns], rows)


def _rows(found: Mapping[int, Sequence[Held]]) -> list[list[Text | str]]:
    """List the largest. Ranks share a row where sizes are within a tenth, as uneven shards' are."""
    rows: list[dict[int, Held]] = []
    for rank, own in found.items():
        for held in own:
            row = next((row for row in rows if rank not in row and _alike(row, held)), None)
            if row is None:
                rows.append({rank: held})
            else:
                row[rank] = held
    largest = [(max(row.values(), key=lambda held: held.nbytes), row) for row in rows]
    top = sorted(largest, key=lambda pair: -pair[0].nbytes)[:_MAX_ROWS]
    return [
        [
            Text(held.path, code=True),
            _sizes([each.nbytes for each in row.values()]),
            Text("", image=pictures.bar(held.nbytes / top[0][0].nbytes)),
            held.detail if len({h.detail for h in row.values()}) == 1 else f"up to {held.detail}",
            label(row),
        ]
        for held, row in top
    ]


def _alike(row: Mapping[int, Held], held: Held) -> bool:
    first = next(iter(row.values()))
    return first.path == held.path and math.isclose(first.nbytes, held.nbytes, rel_tol=0.1)


def _sizes(amounts: Sequence[int]) -> str:
    ends = [min(amounts), max(amounts)] if amounts else []
    return " to ".join(dict.fromkeys(map(size, ends)))
