"""Cuts all the ranks' output in one cell down to what a browser can take."""

import os
import re
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

from nbdist.client.output import merge
from nbdist.client.output.transcript import Item, Transcript
from nbdist.diagnostics import wording
from nbdist.protocol.tasks import Cleared, Displayed, Output, Printed

LOGS = "nbdist-logs"
MAX_LOG_BYTES = 64 * 2**20  # Of one cell's file,
MAX_LOGS_BYTES = 256 * 2**20  # and of the earlier ones together.
_OURS = re.compile(r"\d{8}-\d{6}-\w{8}\.log")
_MAX_ITEMS = 2000
_MAX_CHARACTERS = 50_000  # Up to four bytes each, and sent more than once.
_KEPT_ITEMS = 200
_KEPT_CHARACTERS = 40_000


class Page:
    """Merges the ranks' transcripts into rows of bounded size. Its owner does the locking."""

    def __init__(self, shown: Collection[int] | None = None, merged: bool = True) -> None:
        self._shown = shown
        self._merge = merge.merge if merged else merge.by_rank
        self._transcripts: dict[int, Transcript] = {}
        self._file: Path | None = None
        self._flooded = False
        self._whole = True  # The file has all of it.

    def add(self, rank: int, message: Output) -> None:
        if self._shown is not None and rank not in self._shown:
            return
        transcript = self._transcripts.setdefault(rank, Transcript())
        if isinstance(message, Cleared):
            return transcript.clear(message.wait)
        if isinstance(message, Displayed):
            before = transcript.unfinished
            transcript.display(message)
            new = [] if message.update else [*filter(None, [before]), transcript.items[-1]]
        else:
            new = list(transcript.print(message))
        if self._flooded:
            self._log(rank, new)
            transcript.cut(self._keep())
        elif len(transcript.items) > _MAX_ITEMS or transcript.characters > _MAX_CHARACTERS:
            self._flood()
        return None

    def rows(self, final: bool = False) -> list[merge.Row]:
        if final:
            for rank, transcript in self._transcripts.items():
                if transcript.unfinished.strip():
                    self.add(rank, Printed(0, ["\n"]))
        rows = self._merged()
        if not self._flooded and sum(len(_text(row.item)) for row in rows) > _MAX_CHARACTERS:
            self._flood()
            rows = self._merged()
        return rows

    def _merged(self) -> list[merge.Row]:
        return self._merge({rank: self._items(own) for rank, own in self._transcripts.items()})

    def _items(self, transcript: Transcript) -> list[Item]:
        items = list(transcript.items)
        if transcript.unfinished.strip():
            items.append(transcript.last_line)
        while items and isinstance(items[-1], str) and not items[-1].strip() and transcript.redrawn:
            items.pop()  # What nested progress bars leave behind.
        if not self._flooded:
            return items
        part = "full text" if self._whole else f"first {wording.size(MAX_LOG_BYTES)}"
        where = f"The {part} is in {self._file}" if self._file else "No file could be written"
        gap = [f"… {transcript.omitted:,} lines left out. {where} …"] if transcript.omitted else []
        count = len(self._transcripts) * max(1, len(transcript.head) + len(items))
        room = max(80, _KEPT_CHARACTERS // count)

        def short(item: Item) -> Item:
            text = _text(item)
            if len(text) <= room:
                return item
            cut = f" … {len(text) - room:,} characters left out. {where} … "
            return (
                text
                if len(cut) > len(text) - room
                else text[: room // 2] + cut + text[-room // 2 :]
            )

        return [*map(short, transcript.head), *gap, *map(short, items)]

    def _keep(self) -> int:
        return max(2, min(25, _KEPT_ITEMS // 2 // len(self._transcripts)))

    def _flood(self) -> None:
        self._flooded = True
        self._file = _new_log()
        for rank, transcript in sorted(self._transcripts.items()):
            self._log(rank, transcript.items)
            transcript.cut(self._keep())

    def _log(self, rank: int, items: list[Item]) -> None:
        if self._file is None or not items:
            return
        text = "\n".join([item if isinstance(item, str) else item.text for item in items])
        try:
            if self._file.stat().st_size > MAX_LOG_BYTES:
                return
            with self._file.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"[{rank}] " + text.replace("\n", f"\n[{rank}] ") + "\n")
                if file.tell() > MAX_LOG_BYTES:
                    file.write("… the rest is left out …\n")
                    self._whole = False
        except OSError:
            self._file = None


def _text(item: Item) -> str:
    return item if isinstance(item, str) else item.text if item.is_text else ""


def _new_log() -> Path | None:
    """Make a file beside the notebook, where its file browser shows it."""
    for folder in (Path(LOGS), Path(tempfile.gettempdir(), f"{LOGS}-{os.getuid()}")):
        try:
            folder.mkdir(exist_ok=True)
            _remove_oldest(folder)
            fd, name = tempfile.mkstemp(".log", time.strftime("%Y%m%d-%H%M%S-"), folder)
        except OSError:
            continue
        os.close(fd)
        return Path(name)
    return None


def _remove_oldest(folder: Path) -> None:
    """Keep earlier cells' files within their bound. One that the user has renamed stays."""
    total = 0
    for file in sorted(folder.iterdir(), reverse=True):
        if _OURS.fullmatch(file.name) and (total := total + file.stat().st_size) > MAX_LOGS_BYTES:
            file.unlink(missing_ok=True)
