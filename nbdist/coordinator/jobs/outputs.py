"""The output of recent cells, kept for clients that were not there to see it."""

import pickle
from collections import Counter, deque

from nbdist import ranksets
from nbdist.coordinator.jobs.job import Job
from nbdist.diagnostics import wording
from nbdist.protocol.tasks import Printed
from nbdist.ranksets import BadOption

HEAD_BYTES, TAIL_BYTES = 2 * 2**20, 6 * 2**20  # Of one job.
MAX_BYTES = 32 * 2**20
MAX_JOBS = 100
_OVERHEAD_BYTES = 100  # Python's own, for each piece.

Piece = tuple[int, bytes]  # A rank, and one of its pickled prints or displays.


class KeptOutput:
    """The start and the end of one job's output."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._head: list[Piece] = []
        self._tail: deque[Piece] = deque()
        self._head_bytes = self._tail_bytes = 0
        self._dropped: Counter[int] = Counter()  # Bytes, by rank.

    @property
    def nbytes(self) -> int:
        return self._head_bytes + self._tail_bytes

    def add(self, rank: int, data: bytes) -> None:
        size = len(data) + _OVERHEAD_BYTES
        if not (self._tail or self._dropped) and self._head_bytes + size <= HEAD_BYTES:
            self._head.append((rank, data))
            self._head_bytes += size
            return
        self._tail.append((rank, data))
        self._tail_bytes += size
        while self._tail_bytes > TAIL_BYTES:
            whose, oldest = self._tail.popleft()
            self._tail_bytes -= len(oldest) + _OVERHEAD_BYTES
            self._dropped[whose] += len(oldest)

    def pieces(self) -> list[Piece]:
        gaps = [
            (rank, pickle.dumps(Printed(0, [f"… {wording.size(size)} of output was not kept …\n"])))
            for rank, size in self._dropped.items()
        ]
        return [*self._head, *gaps, *self._tail]


class OutputArchive:
    """The newest cells and calls with their output. The coordinator's thread owns it.

    It holds at most MAX_JOBS of them and MAX_BYTES in all, and drops the oldest first. The
    last background job stays, however many cells have visited it.
    """

    def __init__(self) -> None:
        self.kept: deque[KeptOutput] = deque()
        self.background: Job | None = None
        self._nbytes = 0

    def open(self, job: Job) -> None:
        if job.background:
            self.background = job
        self.kept.append(KeptOutput(job))
        self._trim()

    def add(self, task: int, rank: int, data: bytes) -> Job | None:
        """Gives the job whose output this is, if that is still known."""
        for output in reversed(self.kept):
            if task in output.job.progress.tasks:
                self._nbytes -= output.nbytes
                output.add(rank, data)
                self._nbytes += output.nbytes
                self._trim()
                return output.job
        return None

    def find(self, cell: int | None) -> KeptOutput:
        """Give a cell's output. None means the one that runs, or else the last to have ended."""
        cells = {kept.job.cell: kept for kept in self.kept if kept.job.cell is not None}
        running = [kept for kept in self.kept if not kept.job.ended]
        if cell is None and (cells or running):
            return (running or sorted(cells.values(), key=lambda kept: kept.job.ended_at))[-1]
        if cell in cells:
            return cells[cell]
        known = f"These are: {ranksets.label(cells)}." if cells else "Run a %%distributed cell."
        what = "any cell" if cell is None else f"cell {cell}"
        raise BadOption(f"No output of {what} is kept. {known}")

    def _trim(self) -> None:
        while len(self.kept) > MAX_JOBS or self._nbytes > MAX_BYTES:
            oldest = next(output for output in self.kept if output.job is not self.background)
            self.kept.remove(oldest)
            self._nbytes -= oldest.nbytes
