"""Prints output for a terminal or a script, where what has been printed cannot be changed."""

import getpass
import sys
import threading
import time
from dataclasses import replace

from nbdist.client.observer import Observer
from nbdist.client.output import merge
from nbdist.client.output.transcript import Transcript
from nbdist.protocol.tasks import Displayed, Output, Printed

_HOLD_SECONDS = 0.3  # For the other ranks to print the same.


class Console(Observer):
    """Prints whole lines, merged across ranks. A lock lets any thread use it."""

    def __init__(self, shown: list[int] | None = None, merged: bool = True) -> None:
        self._shown = shown
        self._merge = merge.merge if merged else merge.by_rank
        self._transcripts: dict[int, Transcript] = {}
        self._lock = threading.RLock()
        self._held_since: float | None = None
        self._noticed = ""
        self._updates: dict[tuple[int, str | None], Displayed] = {}
        self._closed = False

    def output(self, rank: int, message: Output) -> None:
        if self._shown is not None and rank not in self._shown:
            return
        with self._lock:
            transcript = self._transcripts.setdefault(rank, Transcript())
            if isinstance(message, Printed):
                transcript.print(message)
            elif isinstance(message, Displayed):
                self._display(rank, message)
            self._held_since = self._held_since or time.monotonic()
            if self._closed:
                self._print(everything=False)

    def notice(self, text: str) -> None:
        """Print a notice of a fault. Progress is not worth a line that stays."""
        headline = text.partition("\n")[0]
        if "\n" in text and headline != self._noticed:
            self._noticed = headline
            self._print(everything=False)
            print(text, file=sys.stderr, flush=True)

    def say(self, text: str) -> None:
        print(text, flush=True)

    def ask(self, prompt: str, password: bool) -> str | None:
        self._print(everything=True)
        return ask_user(prompt, password)

    def tick(self) -> None:
        if self._held_since is not None and time.monotonic() - self._held_since > _HOLD_SECONDS:
            self._print(everything=False)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for (rank, _), message in self._updates.items():
                self._display(rank, message)
            self._updates = {}
            self._print(everything=True)

    def _display(self, rank: int, message: Displayed) -> None:
        """Take in a display. Of one that keeps changing, only the first and the last count."""
        if message.update and not self._closed:
            self._updates[rank, message.display_id] = message
        elif message.data:
            self._transcripts[rank].display(replace(message, display_id=None, update=False))

    def _print(self, everything: bool) -> None:
        with self._lock:
            outputs = {}
            for rank, transcript in self._transcripts.items():
                if everything and transcript.unfinished:
                    transcript.write(["\n"])
                # A bar above the cursor is held back, since it will be drawn again.
                held = 0 if everything else transcript.lines_in_flux()
                done = len(transcript.items) - held
                outputs[rank], transcript.items = transcript.items[:done], transcript.items[done:]
            self._held_since = None
            for ranks, item in self._merge(outputs):
                print(merge.labelled(ranks, item if isinstance(item, str) else item.text))
            if any(outputs.values()):
                sys.stdout.flush()


def ask_user(prompt: str, password: bool) -> str | None:
    try:
        return getpass.getpass(prompt) if password else input(prompt)
    except (EOFError, OSError, NotImplementedError):
        return None
