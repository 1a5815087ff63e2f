"""Where a cluster leaves its trained state, if it ends by itself and has no folder for that.

    results/RUN/        A snapshot's folder.
    results/RUN.json    A Result. It may name a folder of the user's instead.

Only age removes one. While the place is full, no other is begun.
"""

import json
import os
import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from nbdist.protocol import registry
from nbdist.protocol.status import RESULT_DAYS, Result

_ROOM_VARIABLE, _ROOM_GIB = "NBDIST_RESULTS_GIB", 100


def place() -> Path:
    return registry.home().parent / "results"


def prepare(run: str) -> str:
    """Give a private folder for a run's result. Raises OSError, with the remedy, if it is full."""
    _make_place()
    listed()
    folder, setting = place() / run, os.environ.get(_ROOM_VARIABLE, str(_ROOM_GIB))
    others = (file for file in place().rglob("*") if folder not in file.parents)
    used = sum(file.stat().st_size for file in others if file.is_file())
    try:
        is_full = used >= float(setting) * 2**30
    except ValueError:
        raise OSError(f"{_ROOM_VARIABLE} is {setting!r}. Give a number, such as 100") from None
    if is_full:
        raise OSError(
            f"{place()} is at its bound of {setting} GiB. Remove results from it, or set "
            f"{_ROOM_VARIABLE} before a cluster starts"
        )
    return str(folder)


def note(run: str, result: Result) -> None:
    _make_place()
    draft = place() / f"{run}.draft"
    draft.write_text(json.dumps(asdict(result)))
    draft.replace(draft.with_suffix(".json"))


def listed(name: str | None = None) -> list[Result]:
    """Give the results, or those of one name, newest first. It removes all that have expired."""
    found = []
    with suppress(OSError):
        for entry in list(place().iterdir()) if place().stat().st_uid == os.geteuid() else ():
            with suppress(OSError, ValueError, TypeError):
                if time.time() - entry.lstat().st_mtime > RESULT_DAYS * 86400:
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                elif entry.suffix == ".json":
                    found.append(Result(**json.loads(entry.read_text())))
    wanted = (each for each in found if name in (None, each.name))
    # A folder of the user's may be one that only the ranks' hosts see.
    present = (e for e in wanted if not e.expires or os.path.isdir(e.folder))
    return sorted(present, key=lambda each: -each.time)


def _make_place() -> None:
    place().mkdir(0o700, parents=True, exist_ok=True)
    if place().stat().st_uid != os.geteuid():
        raise PermissionError(f"{place()} belongs to another user. Set NBDIST_HOME")
    place().chmod(0o700)
