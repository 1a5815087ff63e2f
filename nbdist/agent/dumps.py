"""Stacks written by faulthandler, which needs neither the GIL nor a healthy process."""

import faulthandler
import os
import re
import signal
from pathlib import Path

from nbdist.protocol.control import Stack
from nbdist.protocol.reports import Site

# Frameworks take the two user signals for checkpointing.
SIGNAL = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2

_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*:$", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_FATAL = "Fatal Python error"


def enable(file: Path) -> None:
    signal.signal(SIGNAL, signal.SIG_IGN)
    fd = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.enable(fd)
    faulthandler.register(SIGNAL, fd)


def stack_in(file: Path) -> Stack | None:
    return _parse(_read(file))


def crash_in(file: Path) -> Stack | None:
    return _parse(_read(file).partition(_FATAL)[2])


def _read(file: Path) -> str:
    return file.read_text(errors="replace") if file.exists() else ""


def _parse(dump: str) -> Stack | None:
    _, *parts = _THREAD.split(dump)
    if not parts:
        return None
    kinds, texts = parts[::2], parts[1::2]
    names = [*(f"thread {n}" for n in range(1, len(kinds))), "main"]  # The oldest comes last.
    threads = {
        name: [Site(file, int(line), function) for file, line, function in _FRAME.findall(text)]
        for name, text in zip(names, texts, strict=True)
    }
    current = next((n for n, kind in zip(names, kinds, strict=True) if kind != "Thread"), None)
    return Stack({name: sites[::-1] for name, sites in threads.items()}, current)
