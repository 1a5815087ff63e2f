"""A rank's part in stopping or pausing every rank at the same place.

Told to hold, a rank says how far it has got, and takes no further step and makes no further
collective until it hears where to stop. That is one step past the furthest rank. Where there is
no training loop, it is after the last collective that any rank has made, which spares an abort.
A pause comes only at a safe point, and only once every rank has arrived there.
"""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from nbdist import training
from nbdist.group.ledger import Ledger
from nbdist.group.records import Record
from nbdist.group.torch_internals import not_compiled, opaque
from nbdist.protocol import control
from nbdist.protocol.reports import SafePoint
from nbdist.rank.integrations import optimizers, passes
from nbdist.rank.interrupts import TASK_BOUNDARY, Interrupts
from nbdist.rank.loop_top import LoopTop

_CATCH_UP_SECONDS = 0.2
_POLL_SECONDS = 0.02

Order = control.StopAt | control.PauseAt | control.Decision | control.Interrupt


@dataclass
class _Hold:
    task: int
    pause: int
    position: control.Position | None = None
    order: Order | None = None
    ordered: threading.Event = field(default_factory=threading.Event)
    decided: threading.Event = field(default_factory=threading.Event)


class _Counts(NamedTuple):
    steps: int = 0
    marks: int = 0
    last_turn: int = 0


@not_compiled
class SafePoints:
    """The reporter's thread passes on the coordinator's orders, and the main thread obeys them.

    Each side writes before it reads, so no lock is needed: a step or a call is either counted in
    the position, or finds the hold.
    """

    on_arrival: Callable[[int], None]
    on_pause: Callable[[], None]

    def __init__(self, interrupts: Interrupts, ledger: Ledger | None) -> None:
        self.reached: SafePoint | None = None
        self.resuming = 0  # The task in which the paused cell is about to go on.
        self._paused = _Counts()
        self._interrupts = interrupts
        self._ledger = ledger
        self._loop_top = LoopTop()
        self._main = threading.get_ident()
        self._hold: _Hold | None = None
        self._task = self._steps = self._marks = self._last_turn = 0
        self._statement_began = 0.0
        self._stepped_at = float("-inf")
        optimizers.watch(self._after_step)
        training.on_safe_point = opaque(lambda: self._at_mark(sys._getframe(2)))

    @property
    def steps(self) -> int:
        """As the user counts them: a step with two optimisers is one."""
        return self._marks or self._last_turn

    # On the main thread.

    def begin(self, task: int) -> None:
        resumes = task == self.resuming
        self._steps, self._marks, self._last_turn = self._paused if resumes else _Counts()
        if resumes:
            self._stepped_at = time.monotonic()  # The statement that trains is the one that runs.
        self.reached, self._task = None, task
        if not resumes:
            self.before_statement()

    def end(self) -> None:
        self._loop_top.disarm()
        self._ungate()

    def before_statement(self) -> None:
        """Between a cell's statements no loop is running, and one may have just ended early."""
        self._loop_top.disarm()
        self._statement_began = time.monotonic()
        if self._steps and isinstance(self._order(self._hold), control.StopAt):
            self._stop(sys._getframe(1))

    def _after_step(self, turn: int) -> None:
        if self._marks or not self._count():
            return
        self._last_turn = turn
        if self._hold is not None and self._is_target(self._hold):
            self._loop_top.arm(_frames_around_step(), self._at_safe_point)

    def _at_mark(self, frame: FrameType) -> None:
        if self._count():
            self._marks += 1
            self._at_safe_point(frame)

    def _at_safe_point(self, frame: FrameType, loop_is_over: bool = False) -> None:
        if (hold := self._hold) is None or not self._is_target(hold):
            return
        if not hold.pause:
            self._stop(frame)
        elif not loop_is_over:  # Its counter would still name the step that has just been taken.
            self._pause(hold)

    def _pause(self, hold: _Hold) -> None:
        self.on_arrival(hold.pause)
        while not hold.decided.wait(_POLL_SECONDS):
            continue
        if hold.order == control.Decision(hold.task, pause=True):
            self._paused = _Counts(self._steps, self._marks, self._last_turn)
            self.on_pause()

    def _count(self) -> bool:
        if threading.get_ident() != self._main:
            return False
        self._steps += 1
        self._stepped_at = time.monotonic()
        return True

    def _is_target(self, hold: _Hold | None) -> bool:
        order = self._order(hold)
        return isinstance(order, control.StopAt | control.PauseAt) and self._steps >= order.steps

    def _order(self, hold: _Hold | None) -> Order | None:
        if hold is None or hold.task != self._task or self._interrupts.delivered:
            return None
        while not hold.ordered.wait(_POLL_SECONDS):
            continue
        return hold.order

    def _stop(self, frame: FrameType) -> None:
        if not self._interrupts.delivered:
            self.reached = SafePoint(self.steps, self._marks > 0)
            self._interrupts.deliver(1, frame)

    def _gate(self, record: Record) -> None:
        if not record.seq or threading.get_ident() != self._main or (hold := self._hold) is None:
            return
        name = record.log.name
        if hold.position is not None and record.seq <= hold.position.issued.get(name, 0):
            return
        order = self._order(hold)
        if isinstance(order, control.Interrupt) and record.seq > order.issued.get(name, 0):
            self._interrupts.deliver(order.press, None)

    # On the reporter's thread.

    def hold(self, task: int, pause: int) -> control.Position:
        hold = self._hold = _Hold(task, pause)
        if not pause and self._ledger is not None and self._gate not in self._ledger.guards:
            self._ledger.guards.append(self._gate)
        steps, active = 0, False
        if self._task == task:
            steps = self._steps
            active = max(self._stepped_at, passes.trained_at) >= self._statement_began
        elif self.resuming == task:
            steps, active = self._paused.steps, True
        hold.position = control.Position(task, steps, active, self._issued(), pause)
        return hold.position

    def obey(self, order: Order) -> None:
        if isinstance(order, control.Interrupt):
            self._interrupts.request(order.task, order.press, self._caught_up(order))
        else:
            self._ungate()
        if (hold := self._hold) is not None and hold.task == order.task:
            hold.order = order
            hold.ordered.set()
            if not isinstance(order, control.PauseAt):
                hold.decided.set()

    def _caught_up(self, order: control.Interrupt) -> Callable[[], bool]:
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        return lambda: (
            time.monotonic() > deadline
            or all(own >= order.issued.get(name, 0) for name, own in self._issued().items())
        )

    def _issued(self) -> dict[str, int]:
        logs = list(self._ledger.logs.values()) if self._ledger else []
        return {log.name: log.issued for log in logs}

    def _ungate(self) -> None:
        if self._ledger is not None:
            self._ledger.remove_guard(self._gate)


def _frames_around_step() -> list[FrameType]:
    """The task's, outside the outermost optimiser's step: one may loop over others."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not TASK_BOUNDARY:
        frames = [] if optimizers.is_step(frame.f_code) else [*frames, frame]
        if frame.f_code.co_name == "run_code" and "IPython" in frame.f_code.co_filename:
            return frames[:-1]  # Above this, IPython loops over the cell's statements.
        frame = frame.f_back
    return frames
