"""Writes runs as TensorBoard's events: a folder for each, with the ranks' mean at each step."""

import math
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from nbdist import spawn
from nbdist.client.metrics.mirror import Mirror
from nbdist.client.session import Session
from nbdist.diagnostics import wording
from nbdist.errors import DistributedError
from nbdist.protocol.metrics import Run
from nbdist.ranksets import BadOption

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError:
    raise BadOption(
        "--tensorboard needs the tensorboard package. Install it with `pip install tensorboard`."
    ) from None

_POLL_SECONDS = 1.0
_QUIET_SECONDS = 10.0  # After so long, no other rank is expected to log that step.
_MAX_NAME_BYTES = 200
_finishers: MutableMapping[tuple[int, str], Callable[[], None]] = WeakValueDictionary()


def follow(session: Session, runs: Sequence[str | int], folder: str) -> str:
    """Write what there is, and the rest as it comes, until this client leaves. Say so."""
    if not folder.strip() or "://" in folder:
        raise BadOption(f"--tensorboard {folder!r}: give the path of a folder on this machine.")
    root = os.path.abspath(os.path.expanduser(folder))
    if earlier := _finishers.pop((id(session), root), None):
        earlier()
    writer = Writer(Mirror(session, wanted=runs), Path(root))
    try:
        os.makedirs(root, exist_ok=True)
        writer.write(ranks_are_done=session.cluster_status().job is None)
    except (OSError, ValueError) as error:
        raise BadOption(
            f"--tensorboard {folder!r}: {getattr(error, 'strerror', None) or error}. Name a "
            "folder that you can write to."
        ) from None
    leaving = threading.Event()

    def keep_writing() -> None:
        try:
            with suppress(DistributedError):
                while not leaving.wait(_POLL_SECONDS):
                    writer.write(ranks_are_done=session.cluster_status().job is None)
                writer.write(ranks_are_done=True)
        except OSError as error:
            print(f"No more events are written to {root}: {error.strerror}.", file=sys.stderr)

    def finish() -> None:
        leaving.set()
        thread.join()

    thread = spawn.thread(keep_writing, "nbdist-tensorboard")
    _finishers[id(session), root] = session.before_leaving.callback(finish)
    return (
        f"Wrote {wording.counted(len(writer.mirror.runs()), 'run')} to {folder}, and what is "
        f"logged from now on follows. Open it with `tensorboard --logdir {shlex.quote(root)}`."
    )


class Writer:
    """Appends each step once. A run of which a restore has undone steps is written anew."""

    def __init__(self, mirror: Mirror, root: Path) -> None:
        self.mirror, self._root = mirror, root
        self._files: dict[str, tuple[Path, object]] = {}  # By identity, with what it rests on.
        self._written: dict[tuple[str, str], int] = {}  # The last step of each run's each key.
        self._heard: dict[tuple[int, int], tuple[int, float]] = {}  # A stretch's step, and when.
        self._start = 0  # All the points before this one have been written.

    def write(self, ranks_are_done: bool) -> None:
        mirror, before = self.mirror, self.mirror.stretches
        if mirror.refresh().whole:
            self._start, self._heard, before = 0, {}, ()
        for old, new in zip(before, mirror.stretches, strict=False):
            # Later news from a rank can move a stretch to another run.
            moved = old.run and new.run and old.run.identity != new.run.identity
            if moved and old.run and old.run.identity in self._files:
                self._files.pop(old.run.identity)[0].unlink(missing_ok=True)
                self._start = 0
        runs = set(mirror.runs())
        self._open_files(runs)
        awaited = {} if ranks_are_done else self._awaited()
        pending: dict[tuple[Run, int], list[np.ndarray]] = {}
        for place, key, points in mirror.pieces(self._start):
            run, _, _, until = mirror.stretches[place]
            if run is not None and run in runs:
                is_new = points["step"] > self._written.get(
                    (run.identity, mirror.keys[key]), -math.inf
                )
                pending.setdefault((run, key), []).append(
                    points[is_new & (points["time"] <= until)]
                )
        start = len(mirror)
        for (run, key), pieces in pending.items():
            points = np.concatenate(pieces)
            ready = points["step"] < awaited.get((run, key), math.inf)
            if ready.any():
                self._append(run, key, points[ready])
            if not ready.all():
                rest = mirror.points()[self._start :]
                held = np.isin(rest["time"], points["time"][~ready])
                start = min(start, self._start + int(held.argmax()))
        self._start = start

    def _awaited(self) -> dict[tuple[Run | None, int], float]:
        """Give, for each run's each key, the first step that a rank may yet add to."""
        now, found = time.monotonic(), dict[tuple[Run | None, int], float]()
        for name, extent in self.mirror.extents().items():
            run, era, _, _ = self.mirror.stretches[name[0]]
            step, since = self._heard.get(name, (-math.inf, now))
            self._heard[name] = extent.last_step, (now if step != extent.last_step else since)
            if now - self._heard[name][1] < _QUIET_SECONDS and era == self.mirror.stretches[-1].era:
                # At its first sight, another rank's first batch may still be on its way.
                found[run, name[1]] = min(step, found.get((run, name[1]), step))
        return found

    def _open_files(self, runs: set[Run]) -> None:
        cuts: dict[Run | None, set[tuple[int, float]]] = {}
        for each in self.mirror.stretches:
            if each.until < math.inf:
                cuts.setdefault(each.run, set()).add((each.rank, each.until))
        for run in runs:
            basis = run.name, cuts.get(run)
            old, old_basis = self._files.get(run.identity, (None, None))
            if basis == old_basis:
                continue
            folder = self._folder(run)
            folder.mkdir(exist_ok=True)
            for file in [*folder.glob(f"*.nbdist-{run.identity}"), *filter(None, [old])]:
                file.unlink(missing_ok=True)
            file = folder / f"events.out.tfevents.{time.time():.6f}.nbdist-{run.identity}"
            with file.open("wb") as stream:
                first = Event(wall_time=time.time(), file_version="brain.Event:2")
                RecordWriter(stream).write(first.SerializeToString())
            self._files[run.identity], self._start = (file, basis), 0
            self._written = {k: v for k, v in self._written.items() if k[0] != run.identity}

    def _folder(self, run: Run) -> Path:
        """Give a folder of the run's name with no other's events, which TensorBoard would join."""
        name = (
            re.sub(r"[/\\]|^\.", "_", run.name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
        )
        folders = (self._root / (f"{name}#{n}" if n > 1 else name) for n in count(1))
        return next(
            folder
            for folder in folders
            if all(file.name.endswith(run.identity) for file in folder.glob("*tfevents*"))
        )

    def _append(self, run: Run, key: int, points: np.ndarray) -> None:
        steps, which = np.unique(points["step"], return_inverse=True)
        sizes, tag = np.bincount(which), self.mirror.keys[key].encode(errors="replace")
        means = (np.bincount(which, points[column]) / sizes for column in ("time", "value"))
        with self._files[run.identity][0].open("ab") as stream:
            writer = RecordWriter(stream)
            for step, at, value in zip(steps, *means, strict=True):
                event = Event(wall_time=at, step=step)
                event.summary.value.add(tag=tag, simple_value=value)
                writer.write(event.SerializeToString())
        self._written[run.identity, self.mirror.keys[key]] = int(steps[-1])
