"""The one way in for a rank's work."""

from collections.abc import Callable
from queue import Queue

from nbdist.group.transports.base import TransportThread
from nbdist.protocol.tasks import Task
from nbdist.protocol.work import Frames


class Inbox:
    """Tasks in their order. The link's thread puts them in, and the main thread takes them out.

    A concurrent task does not wait for its turn, and gets a thread of its own.
    """

    def __init__(self, perform_beside: Callable[[Task], None], wake: Callable[[], None]) -> None:
        """Begin empty. `wake` is called after each task that the main thread must take."""
        self._tasks: Queue[tuple[Task, Frames]] = Queue()
        self._perform_beside, self._wake = perform_beside, wake

    def put(self, task: Task, frames: Frames) -> None:
        if task.work.traits.concurrent:
            TransportThread(self._perform_beside, "nbdist-worker", task).start()
        else:
            self._tasks.put((task, frames))
            self._wake()

    def has_task(self) -> bool:
        return not self._tasks.empty()

    def take(self) -> tuple[Task, Frames]:
        """Give the next task, after waiting for one."""
        return self._tasks.get()
