"""Reads what C code and child processes write to a rank's standard output and error."""

import codecs
import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

from nbdist.diagnostics import wording

MAX_BACKLOG = 8 * 2**20  # Of more than this, between two reads, only the ends are kept.
_KEPT = 2**20  # In the file, for the report of a crash. It is trimmed in such units.
_BLOCK = 2**16
_LINE_BUFFERED = 1
_COLLAPSE, _PUNCH_HOLE = 0x08, 0x03  # fallocate's modes. Not every file system has the first.


class RawOutput:
    """Follows the file that they write to, since a pipe could fill and block them.

    What has been read is removed from the file, in a way that loses nothing of a writer's.
    """

    def __init__(self, file: Path) -> None:
        self._fd = os.open(file, os.O_RDWR)
        self._offset = self._trimmed_at = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._libc = ctypes.CDLL(None)

    def begin(self) -> None:
        """Skip what is there, and have C's `printf` write each line at once."""
        self._offset = os.fstat(self._fd).st_size
        with suppress(ValueError, OSError):
            name = "stdout" if sys.platform == "linux" else "__stdoutp"
            self._libc.setvbuf(ctypes.c_void_p.in_dll(self._libc, name), None, _LINE_BUFFERED, 0)

    def read(self) -> list[str]:
        """Give what is new: line by line, or in blocks if there is much."""
        size = os.fstat(self._fd).st_size
        if size < self._offset:  # Opening /dev/stdout for writing empties the file.
            self._offset = self._trimmed_at = 0
        if size == self._offset:
            return []
        pieces = []
        if (skipped := size - self._offset - 2 * _KEPT) > MAX_BACKLOG:
            note = f"\n… {wording.size(skipped)} came too fast, and is left out …\n"
            pieces = [*self._take(_KEPT), note]
            self._offset += skipped
        pieces += self._take(size - self._offset)
        if self._offset - self._trimmed_at > 2 * _KEPT and sys.platform == "linux":
            self._trim()
        return pieces

    def _take(self, count: int) -> list[str]:
        data = os.pread(self._fd, count, self._offset)
        self._offset += len(data)
        text = self._decoder.decode(data)
        if len(text) <= 4 * _BLOCK:
            return text.splitlines(keepends=True)
        return [text[at : at + _BLOCK] for at in range(0, len(text), _BLOCK)]

    def _trim(self) -> None:
        length = (self._offset // _KEPT - 1) * _KEPT
        span = ctypes.c_int64(0), ctypes.c_int64(length)
        if self._libc.fallocate(self._fd, _COLLAPSE, *span) == 0:
            self._offset -= length
        else:
            self._libc.fallocate(self._fd, _PUNCH_HOLE, *span)
        self._trimmed_at = self._offset
