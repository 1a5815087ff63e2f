"""The output of recent cells, kept for clients that were not there to see it."""

import pickle
from collections import Counter, deque

from nbdist.coordinator.job import Job
from nbdist.diagnostics import wording
from nbdist.protocol.tasks import Printed

HEAD_BYTES, TAIL_BYTES = 2 * 2**20, 6 * 2**20  # Of one job.
MOST_BYTES = 32 * 2**20
MOST_JOBS = 100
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

    It holds at most MOST_JOBS of them and MOST_BYTES in all, and drops the oldest first.
    """

    def __init__(self) -> None:
        self.kept: deque[KeptOutput] = deque()
        self._nbytes = 0

    def open(self, job: Job) -> None:
        self.kept.append(KeptOutput(job))
        self._trim()

    def add(self, task: int, rank: int, data: bytes) -> Job | None:
        """Gives the job whose output this is, if that is still known."""
        for output in reversed(self.kept):
            if output.job.task == task:
                self._nbytes -= output.nbytes
                output.add(rank, data)
                self._nbytes += output.nbytes
                self._trim()
                return output.job
        return None

    def _trim(self) -> None:
        while len(self.kept) > MOST_JOBS or self._nbytes > MOST_BYTES:
            self._nbytes -= self.kept.popleft().nbytes
