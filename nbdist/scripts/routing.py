"""Sends each rank's output to the command's streams, to logs, or to both, as torchrun does."""

import io
import os
import re
import socket
import tempfile
import threading
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import BinaryIO

from nbdist.protocol.scripts import Hello
from nbdist.ranksets import BadOption

STDOUT, STDERR = 1, 2  # Also their bits in --redirects and --tee.
_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
_PREFIX = "[${role_name}${local_rank}]:"
_TAIL_SECONDS = 0.02
_CHUNK = 2**20


@dataclass
class _Tail:
    """A log that is shown too, line by line."""

    file: BinaryIO
    prefix: bytes
    stream: int
    filtered: Path
    unfinished: bytes = b""


class Routes:
    """Gives each rank the files that it writes to. Any thread may use it, until it is closed."""

    def __init__(self, flags: Namespace) -> None:
        self._redirects, self._tee = (
            _by_rank("--redirects", flags.redirects),
            _by_rank("--tee", flags.tee),
        )
        self._shown = _shown(flags.local_ranks_filter)
        self._words = {
            STDOUT: _words(flags.duplicate_stdout_filters),
            STDERR: _words(flags.duplicate_stderr_filters),
        }
        prefix = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        self._prefix, self._role = flags.log_line_prefix_template or prefix or _PREFIX, flags.role
        self._is_one_node = flags.launcher == "local"
        self._root: str | None = flags.log_dir or None
        if self._root is None and any([*self._redirects.values(), *self._tee.values()]):
            self._root = tempfile.mkdtemp(prefix="torchelastic_")
            say(f"The logs are in {self._root}.")
        if self._root not in (None, os.devnull):
            _make(self._root)
        self._run_folder: Path | None = None
        self._files: dict[tuple[int, int, int], int] = {}  # By attempt, rank and stream.
        self._tails: list[_Tail] = []
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._follow, name="nbdist-tee", daemon=True)
        self._thread.start()

    def descriptor(self, rank: Hello, stream: int) -> int:
        """Give where one stream of a rank goes. A rank's replacement gets the same."""
        with self._lock:
            key = rank.attempt, rank.rank, stream
            if key not in self._files:
                self._files[key] = self._open(rank, stream)
            return self._files[key]

    def error_file(self, rank: Hello) -> Path | None:
        with self._lock:
            return (folder := self._folder(rank)) and folder / "error.json"

    def flush(self) -> None:
        """Show all that the logs hold, so that what the command says next comes after it."""
        with self._lock:
            for tail in self._tails:
                self._show(tail, is_last=self._closing.is_set())

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self.flush()
        for tail in self._tails:
            tail.file.close()
        for descriptor in set(self._files.values()) - {STDOUT, STDERR}:
            os.close(descriptor)

    def _open(self, rank: Hello, stream: int) -> int:
        redirects, tee = (
            each.get(rank.local_rank, each.get(None, 0)) & stream
            for each in (self._redirects, self._tee)
        )
        is_shown = not self._shown or rank.local_rank in self._shown
        folder = self._folder(rank)
        if folder is None or not (redirects or tee):
            return (
                stream if is_shown and (tee or not redirects) else os.open(os.devnull, os.O_WRONLY)
            )
        log = folder / f"{_NAMES[stream]}.log"
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if tee and is_shown:
            names = {"role_name": self._role, "hostname": socket.gethostname()}
            prefix = Template(self._prefix).safe_substitute(names | vars(rank))
            filtered = folder.with_name(f"filtered_{log.name}")
            self._tails.append(_Tail(log.open("rb"), os.fsencode(prefix), stream, filtered))
        return descriptor

    def _folder(self, rank: Hello) -> Path | None:
        if self._root in (None, os.devnull):
            return None
        if self._run_folder is None:
            prefix = f"{rank.run_id.replace('/', '_')}_"
            self._run_folder = Path(tempfile.mkdtemp(prefix=prefix, dir=self._root)).absolute()
        number = rank.local_rank if self._is_one_node else rank.rank
        folder = self._run_folder / f"attempt_{rank.attempt}" / str(number)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _follow(self) -> None:
        while any(self._tee.values()) and not self._closing.wait(_TAIL_SECONDS):
            self.flush()

    def _show(self, tail: _Tail, is_last: bool) -> None:
        while (data := tail.file.read(_CHUNK)) or (is_last and tail.unfinished):
            lines = (tail.unfinished + (data or b"\n")).splitlines(keepends=True)
            is_whole = lines[-1].endswith((b"\n", b"\r")) or len(lines[-1]) > _CHUNK
            tail.unfinished = b"" if is_whole else lines.pop()
            write(tail.stream, b"".join(tail.prefix + line for line in lines))
            if copied := [
                each for each in lines if any(w in each for w in self._words[tail.stream])
            ]:
                with tail.filtered.open("ab") as file:
                    file.writelines(tail.prefix + line for line in copied)


def write(descriptor: int, data: bytes) -> None:
    """Write it all, unless nobody reads there any more."""
    with suppress(OSError), io.BufferedWriter(io.FileIO(descriptor, "w", closefd=False)) as stream:
        stream.write(data)


def say(text: str) -> None:
    """Print the command's own words, on standard error."""
    write(STDERR, f"nbdist run: {text}\n".encode(errors="backslashreplace"))


def _make(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadOption(f"--log-dir {folder} cannot be written: {error.strerror}.") from None


def _by_rank(flag: str, text: str) -> dict[int | None, int]:
    """Give the streams that a flag names for each local rank, or under None for all."""
    text = "".join(text.split())
    if re.fullmatch("[0-3]", text):
        return {None: int(text)}
    if not re.fullmatch(r"[0-9]+:[0-3](,[0-9]+:[0-3])*", text):
        raise BadOption(
            f"{flag} {text}: give 1 for stdout, 2 for stderr or 3 for both, or that for each local "
            "rank, as in 0:3,1:2."
        )
    return {int(pair[:-2]): int(pair[-1]) for pair in text.split(",")}


def _shown(text: str) -> set[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise BadOption(f"--local-ranks-filter {text}: give local ranks, as in 0,1.")
    return set(map(int, words))


def _words(text: str) -> list[bytes]:
    """Split at commas. Two together stand for one in a word."""
    return [os.fsencode(word.replace(",,", ",")) for word in re.findall("(?:,,|[^,])+", text)]
