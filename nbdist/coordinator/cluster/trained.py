"""What `%dist resume` needs to know of the cells that have trained."""

from dataclasses import dataclass

from nbdist.protocol.checkpoints import JobCell


@dataclass
class Trained:
    cell: JobCell | None = None  # The last that took a step, or whose snapshot was restored.
    finished: JobCell | None = None  # The same, if it has run to its end.

    def note(self, cell: JobCell | None, finished: bool) -> None:
        self.cell, self.finished = cell, cell if finished else None
