"""Gives the logged numbers as rows, and writes those as CSV."""

import csv
import os
from collections.abc import Iterator
from typing import Any

from nbdist.client.metrics.mirror import Mirror
from nbdist.diagnostics import wording
from nbdist.protocol.metrics import RECORD, Stretch
from nbdist.ranksets import BadOption

_COLUMNS = ("run_name", "rank", "step", "time")
_FORMULA_SIGNS = ("=", "+", "-", "@")
_Row = dict[str, Any]


def rows(mirror: Mirror) -> list[_Row]:
    return sorted((row for row, _ in _calls(mirror)), key=lambda row: (row["time"], row["rank"]))


def save(mirror: Mirror, file: str) -> str:
    """Write the wanted runs to a file, and say what was saved."""
    runs, names, count = set(mirror.runs()), _names(mirror), 0
    used = {key for stretch, key in mirror.extents() if mirror.stretches[stretch].run in runs}
    columns = [*_COLUMNS, "undone", *(names[key] for key in sorted(used))]
    try:
        path = os.path.expanduser(file)
        with open(path, "w", encoding="utf-8", errors="replace", newline="") as stream:
            writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(map(_as_text, columns))
            for row, stretch in _calls(mirror):
                row |= {"run_name": _as_text(row["run_name"])}
                row["undone"], count = int(row["time"] > stretch.until), count + 1
                writer.writerow([row.get(column, "") for column in columns])
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadOption(
            f"--save {file!r}: {reason}. Name a file in a folder that you can write to."
        ) from None
    return (
        f"Saved {wording.counted(count, 'row')} of {wording.counted(len(runs), 'run')} to {file}."
    )


def _calls(mirror: Mirror) -> Iterator[tuple[_Row, Stretch]]:
    """Give a row for each call of `nbdist.log`, each rank's in order."""
    names, runs = _names(mirror), set(mirror.runs())
    wanted = {place: each for place, each in enumerate(mirror.stretches) if each.run in runs}
    latest: dict[int, tuple[_Row, Stretch]] = {}
    for step, time, value, place, key, rank in RECORD.iter_unpack(mirror.records):
        if (stretch := wanted.get(place)) is None or stretch.run is None:
            continue
        row, old = latest.get(rank) or ({}, None)
        if old is not stretch or row["time"] != time or row["step"] != step or names[key] in row:
            if old is not None:
                yield row, old
            row = {"run_name": stretch.run.name, "rank": rank, "step": step, "time": time}
            latest[rank] = row, stretch
        row[names[key]] = value
    yield from latest.values()


def _names(mirror: Mirror) -> list[str]:
    return [f"my_{key}" if key in (*_COLUMNS, "undone") else key for key in mirror.keys]


def _as_text(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula, which quotes alone do not."""
    return f"'{name}" if name.lstrip().startswith(_FORMULA_SIGNS) else name
