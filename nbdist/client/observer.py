"""An Observer shows a job to the user, in a notebook's cell or in a terminal."""

from typing import Self

from nbdist.protocol.tasks import Output


class Observer:
    """Shows nothing; its subclasses show a job.

    The connection's thread calls `output`, possibly after `close`. The job's own calls the rest.
    """

    def output(self, rank: int, message: Output) -> None:
        pass

    def notice(self, text: str) -> None:
        """Show something that holds for now, such as progress. Each replaces the last."""

    def say(self, text: str) -> None:
        """Show something that stays."""

    def failing(self, error: BaseException) -> None:
        """Note the error with which a script will end."""

    def ask(self, prompt: str, password: bool) -> str | None:
        """Ask the user for input, or give None if there is nobody to ask."""
        return None

    def charted(self, era: int) -> None:
        """Note that the job has begun to log numbers. Its chart begins with this era."""

    def tick(self) -> None:
        """Draw what is due. This is called often while the job runs."""

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
