"""What a reconfigurable group asks of a transport."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal, Protocol

import torch
from torch.distributed import Store

from nbdist.group.calls import Call

# Only the coordinator decides who is alive. Longer would overflow a 32-bit count of milliseconds.
FOREVER = timedelta(days=24)
MOMENT_SECONDS = 0.005


class Aborted(Exception):
    """The transport was aborted, or a peer has gone. It cannot be used again."""


class CallsDiffer(Exception):
    """A peer made another call than ours. No data has moved."""

    def __init__(self, peer: int) -> None:
        super().__init__(peer)
        self.peer = peer


class Unavailable(Exception):
    """This transport cannot be built. Every member raises it, so all can take the next one."""


class TransportThread(threading.Thread):
    """Futures' callbacks run on these, so the ledger counts their calls as the cell's own."""

    def __init__(self, target: Callable[..., None], name: str, *args: Any) -> None:
        super().__init__(target=target, name=name, args=args, daemon=True)


@dataclass(frozen=True)
class TransportContext:
    """This process's place in one generation of a group."""

    store: Store  # Fresh, and this transport's alone. Its waits raise once the group is aborted.
    rank: int
    size: int
    device: torch.device
    timeout: float | None = None  # Seconds, if the user gave the group a limit.
    options: Any = None  # The user's `pg_options`.
    # Has the coordinator, if there is one, make every member's NCCL transport do this.
    ask_members: Callable[[Literal["connect", "abort"]], None] | None = None


class Pending(Protocol):
    """A call that a transport has accepted."""

    queue: Any  # Calls that share one run in order. None where they all make progress together.

    @property
    def error(self) -> BaseException | None: ...

    @property
    def finished_at(self) -> float:
        """By time.perf_counter."""

    @property
    def source(self) -> int:
        """Who sent it, for a receive from any source."""

    def done(self) -> bool:
        """Whether it has completed or failed. Never blocks; any thread may ask."""

    def wait(self, timeout: float | None = None) -> None:
        """Return when the caller may use the result, or raise the call's error."""

    def synchronize(self) -> None:
        """Block until it is done, or at least for a moment. It does not raise the call's error."""

    def future(self, value: Any) -> torch.Future:
        """A future that yields `value`, or fails, as the call does."""


@dataclass(frozen=True)
class Route:
    """How a plan repeats one call on a transport, without `check` or `issue`."""

    # Takes inputs and outputs. With an `operation`, it finishes what that left in its first round.
    start: Callable[[list[torch.Tensor], list[torch.Tensor]], Pending]
    # The route is closed while calls wait here, or while this says so.
    backlog: Sized = ()
    is_busy: Callable[[], bool] | None = None
    operation: Any = None  # The extension's, if that moves the data.
    turn: Any = None  # The lock that its collectives hold while they wait.
    pending: Any = None  # For a transfer that it only posts: the pattern of its Pending.


class Transport(ABC):
    """Moves one group's tensors of one device type. Building it is collective."""

    name: str
    context: TransportContext
    # True where `wait` only orders the caller's stream, and calls are not checked before they run.
    returns_early = False
    note = ""  # For `%dist status`: how this differs from what the user would expect.
    shared_queue: Any = None  # Where a transport that returns early puts its collectives.
    has_device_id = False  # The user gave the group one, which changes how torch routes transfers.

    def connect(self) -> None:  # noqa: B027
        """The part of building that may block outside the store, and that `abort` cuts short."""

    def note_matching(self, call: Call, batched: bool) -> None:  # noqa: B027
        """Make a call on CUDA tensors say how it will be matched. It works after an abort too."""

    def check(self, call: Call, batched: bool, capturing: bool) -> None:
        """Refuse a call on CUDA tensors before it is recorded."""
        if capturing:
            raise ValueError(
                f"This {call.name} cannot be captured in a CUDA graph: only NCCL's calls can. Make "
                "it outside the graph, or give each rank a GPU of its own."
            )

    def route(self, call: Call, blocking: bool) -> Route | None:
        """For a described call on plain tensors. None if such calls must always be issued."""
        return None

    def is_profiled(self, method: str, tensors: list[torch.Tensor]) -> bool:
        """Whether such a call would now reach a backend of torch's as it is, on this thread."""
        return False

    def set_timeout(self, seconds: float | None) -> None:
        """For the calls from now on."""
        self.context = replace(self.context, timeout=seconds)

    def follow_stream(self) -> Pending:
        """Stands for the calls of a graph that was just replayed on the current stream."""
        raise NotImplementedError

    @abstractmethod
    def issue(self, call: Call, blocking: bool) -> Pending | None:
        """Start a call. A blocking one may be completed here, and then gives None."""

    def issue_batch(self, calls: list[Call]) -> list[Pending]:
        """Start sends and receives that must make progress together."""
        return [pending for call in calls if (pending := self.issue(call, False))]

    def finish(self) -> None:  # noqa: B027
        """Before the abort that closes a healthy group: deliver what its calls have sent."""

    @abstractmethod
    def abort(self) -> None:
        """Make every call, now and later, raise Aborted. Any thread may, and more than once."""

    @abstractmethod
    def close(self) -> None:
        """After `abort`: end its threads and free everything. Never waits for a peer."""


class Completion:
    """A Pending that some thread of this process finishes."""

    queue = None

    def __init__(self, device: torch.device | None = None) -> None:
        self.error: BaseException | None = None
        self.finished_at = 0.0
        self.source = -1
        self._devices: Any = [device] if device is not None and device.type == "cuda" else None
        self._finished = threading.Event()
        self._callbacks: list[Callable[[], None]] = []
        self._first_callbacks: list[Callable[[], None]] = []

    def finish(self, error: BaseException | None = None) -> None:
        self.error = error
        self.finished_at = time.perf_counter()
        _run_each(self._first_callbacks)
        self._finished.set()
        _run_each(self._callbacks)

    def done(self) -> bool:
        return self._finished.is_set()

    def wait(self, timeout: float | None = None) -> None:
        if not self._finished.wait(timeout):
            raise TimeoutError
        if self.error is not None:
            raise self.error

    def synchronize(self) -> None:
        self._finished.wait(MOMENT_SECONDS)

    def when_done(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self.done():
            _run_each(self._callbacks)

    def before_done(self, callback: Callable[[], None]) -> None:
        """As `when_done`, and no wait ends before it has run."""
        self._first_callbacks.append(callback)
        if self.finished_at:
            _run_each(self._first_callbacks)

    def future(self, value: Any) -> torch.Future:
        trigger: torch.futures.Future[Any] = torch.futures.Future(devices=self._devices)

        # Only an exception raised inside `then` fails a future in a way that C++ can see.
        def result(_: Any) -> Any:
            if self.error is not None:
                raise RuntimeError(f"The collective failed: {self.error!r}")
            return value

        future = trigger.then(result)
        self.when_done(lambda: trigger.set_result(None))
        return future


def _run_each(callbacks: list[Callable[[], None]]) -> None:
    while callbacks:
        try:
            callback = callbacks.pop()  # Atomic, so each runs once without a lock.
        except IndexError:
            return
        callback()
