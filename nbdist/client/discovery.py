"""Finds a cluster's coordinator by its name, or starts one."""

import json
import os
import secrets
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from nbdist import spawn
from nbdist.errors import DistributedError, StartError
from nbdist.protocol import keeping, registry, results
from nbdist.protocol.requests import CoordinatorConfig
from nbdist.ranksets import BadOption

_POLL_SECONDS = 0.005
_LISTEN_SECONDS = 120.0
_CRASH_FILE = "coordinator.out"
_last_unnamed: Path | None = None


@dataclass(frozen=True)
class Found:
    folder: Path
    record: registry.Record
    child: subprocess.Popen | None = None  # If this process has to wait for it.
    temporary: bool = False  # The folder is this process's to remove.


def find(name: str) -> Found:
    folder = registry.folder_of(name)
    try:
        record = _await_record(folder, name, lambda: None)
    except OSError as error:
        raise _unusable(error) from None
    if record is None:
        unknown = f"No cluster named {name!r} runs on this host. {known()}"
        raise BadOption(f"{unknown}\n{left_by(name)}".strip())
    return Found(folder, record)


def find_or_start(name: str, tick: Callable[[], None], lasting: bool = True) -> Found:
    """Find or start a coordinator. Of several processes that ask at once, one starts it.

    Unless it is `lasting`, it ends with this process.
    """
    folder = registry.folder_of(name)
    try:
        while (lock := registry.claim(folder)) is None:
            if record := _await_record(folder, name, tick):
                return Found(folder, record)
    except OSError as error:
        raise _unusable(error) from None
    return _start(
        CoordinatorConfig(name, str(folder), lock, None if lasting else os.getpid()), tick
    )


def start_unnamed(tick: Callable[[], None]) -> Found:
    """Start a coordinator under a made-up name, so that `nbdist list` can show it.

    It takes over any snapshots of this process's last one, if that was killed.
    """
    global _last_unnamed
    name = f"unnamed-{secrets.token_hex(3)}"
    folder, temporary = registry.folder_of(name), False
    try:
        lock = registry.claim(folder)
    except OSError:  # Nobody else has to find it, so a read-only home need not stop it.
        folder, temporary = Path(tempfile.mkdtemp(prefix="nbdist-"), "cluster"), True
        lock = registry.claim(folder)
    if lock is None:
        return start_unnamed(tick)
    with suppress(OSError):
        if _last_unnamed and not registry.is_held(_last_unnamed):
            (_last_unnamed / keeping.NOTE).replace(folder / keeping.NOTE)
    _last_unnamed = folder
    found = _start(CoordinatorConfig(name, str(folder), lock, os.getpid()), tick)
    return Found(folder, found.record, found.child, temporary)


def free_snapshots(found: Found) -> None:
    """Free what a killed coordinator has left on this host, unless another has taken it over."""
    with suppress(OSError):
        if not registry.is_held(found.folder):
            keeping.free_noted(found.folder)


def known() -> str:
    names = [shlex.quote(record.name) for record in registry.running().values()]
    return f"Running: {', '.join(names)}." if names else "None is running."


def left_by(name: str | None = None) -> str:
    """Say where ended clusters have left their state, or the last one of this name."""
    found = results.listed(name)
    return "\n".join(
        f"{each.name!r} ended on {time.strftime('%b %d at %H:%M', time.localtime(each.time))} "
        f"({each.cause}). {each.advice()}"
        for each in (found if name is None else found[:1])
    )


def crash_report(folder: Path) -> str:
    """Read what a coordinator printed, which is nothing unless it failed."""
    file = folder / _CRASH_FILE
    return file.read_text(errors="replace")[-4000:].strip() if file.exists() else ""


def _start(config: CoordinatorConfig, tick: Callable[[], None]) -> Found:
    folder = Path(config.folder)
    try:
        output = os.open(folder / _CRASH_FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with open(output, "wb") as file, spawn.undebugged():
            # A session of its own, since the stop button signals the kernel's process group.
            child = subprocess.Popen(
                spawn.command("nbdist.coordinator"),
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                pass_fds=[config.lock],
                start_new_session=True,
                bufsize=0,
            )
    finally:
        os.close(config.lock)
    try:
        assert child.stdin is not None
        with suppress(BrokenPipeError), child.stdin:
            child.stdin.write(f"{json.dumps(asdict(config))}\n".encode())
        record = _await_record(folder, config.name, tick)
        if record is None:
            raise StartError(f"The coordinator could not be started.\n{crash_report(folder)}")
    except BaseException:
        child.kill()
        child.wait()
        raise
    if config.owner is None:  # That process has forked the coordinator, and ended.
        child.wait()
        return Found(folder, record)
    return Found(folder, record, child)


def _await_record(folder: Path, name: str, tick: Callable[[], None]) -> registry.Record | None:
    """Wait for a coordinator's record. Gives None if none is there, or it has ended."""
    deadline = time.monotonic() + _LISTEN_SECONDS
    while registry.is_held(folder):
        if record := registry.read(folder):
            if mismatch := record.mismatch():
                raise BadOption(
                    f"The cluster {name!r} runs under {mismatch}. Attach to it or stop it from "
                    "the environment that started it, or use another name."
                )
            return record
        if time.monotonic() > deadline:
            raise DistributedError(f"The coordinator of {name!r} has no usable record in {folder}.")
        tick()
        time.sleep(_POLL_SECONDS)
    return None


def _unusable(error: OSError) -> BadOption:
    return BadOption(
        f"Named clusters are recorded in {registry.home().parent}, which cannot be used: {error}. "
        "Set NBDIST_HOME to a folder of your own."
    )
