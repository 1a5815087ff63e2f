"""What `%dist resume` needs to know of the cells that have trained."""

from dataclasses import dataclass

from nbdist.protocol.checkpoints import JobCell


@dataclass
class Trained:
    """The last cell that took a step, or whose snapshot was restored."""

    cell: JobCell | None = None
    steps: int = 0
    finished: bool = False  # It has run to its end.

    def note(self, cell: JobCell | None, steps: int, finished: bool) -> None:
        self.cell, self.steps, self.finished = cell, steps, finished
