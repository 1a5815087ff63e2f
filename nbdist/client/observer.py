"""Whoever shows a task to the user: a notebook cell, or a terminal."""

from typing import Self

from nbdist.protocol.tasks import Output


class Observer:
    """Shows nothing; its subclasses show a job.

    The connection's thread calls `output`, possibly after `close`. The job's own calls the rest.
    """

    def output(self, rank: int, message: Output) -> None:
        pass

    def notice(self, text: str) -> None:
        """Something that holds for now, such as progress. Each replaces the last."""

    def say(self, text: str) -> None:
        """Something to keep."""

    def ask(self, prompt: str, password: bool) -> str | None:
        """None if there is nobody to ask."""
        return None

    def charted(self, run_id: int) -> None:
        """The job has begun to log numbers, in this run."""

    def tick(self) -> None:
        """Called often while the task runs."""

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
