"""A rank's part in stopping every rank at the same place.

Told to hold, a rank says how far it has got, and takes no further step and makes no further
collective until it hears where to stop. That is one step past the furthest rank. Where there is
no training loop, it is after the last collective that any rank has made, which spares an abort.
"""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType

from nbdist import training
from nbdist.engine import optimizers, passes
from nbdist.engine.interrupts import TASK_BOUNDARY, Interrupts
from nbdist.engine.loop_top import LoopTop
from nbdist.group.ledger import Ledger, Record
from nbdist.group.torch_internals import not_compiled, opaque
from nbdist.protocol import control
from nbdist.protocol.reports import SafePoint

_CATCH_UP_SECONDS = 0.2
_POLL_SECONDS = 0.02


@dataclass
class _Hold:
    task: int
    position: control.Position | None = None
    order: control.StopAt | control.Interrupt | None = None
    ordered: threading.Event = field(default_factory=threading.Event)


@not_compiled
class SafePoints:
    """The reporter's thread passes on the coordinator's orders, and the main thread obeys them.

    Each side writes before it reads, so no lock is needed: a step or a call is either counted in
    the position, or finds the hold.
    """

    def __init__(self, interrupts: Interrupts, ledger: Ledger | None) -> None:
        self.reached: SafePoint | None = None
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

    # On the main thread.

    def begin(self, task: int) -> None:
        self._steps = self._marks = 0
        self.reached, self._task = None, task
        self.before_statement()

    def end(self) -> None:
        self._loop_top.disarm()
        self._ungate()

    def before_statement(self) -> None:
        """Between a cell's statements no loop is running, and one may have just ended early."""
        self._loop_top.disarm()
        self._statement_began = time.monotonic()
        if self._steps and isinstance(self._order(), control.StopAt):
            self._stop(sys._getframe(1))

    def _after_step(self, turn: int) -> None:
        if self._marks or not self._count():
            return
        self._last_turn = turn
        if self._is_target():
            self._loop_top.arm(_frames_around_step(), self._stop)

    def _at_mark(self, frame: FrameType) -> None:
        if self._count():
            self._marks += 1
            if self._is_target():
                self._stop(frame)

    def _count(self) -> bool:
        if threading.get_ident() != self._main:
            return False
        self._steps += 1
        self._stepped_at = time.monotonic()
        return True

    def _is_target(self) -> bool:
        order = self._order()
        return isinstance(order, control.StopAt) and self._steps >= order.steps

    def _order(self) -> control.StopAt | control.Interrupt | None:
        hold = self._hold
        if hold is None or hold.task != self._task or self._interrupts.delivered:
            return None
        while not hold.ordered.wait(_POLL_SECONDS):
            continue
        return hold.order

    def _stop(self, frame: FrameType) -> None:
        if not self._interrupts.delivered:
            self.reached = SafePoint(self._marks or self._last_turn, self._marks > 0)
            self._interrupts.deliver(1, frame)

    def _gate(self, record: Record) -> None:
        if not record.seq or threading.get_ident() != self._main or (hold := self._hold) is None:
            return
        name = record.log.name
        if hold.position is not None and record.seq <= hold.position.issued.get(name, 0):
            return
        order = self._order()
        if isinstance(order, control.Interrupt) and record.seq > order.issued.get(name, 0):
            self._interrupts.deliver(order.press, None)

    # On the reporter's thread.

    def hold(self, task: int) -> control.Position:
        hold = self._hold = _Hold(task)
        if self._ledger is not None and self._gate not in self._ledger.guards:
            self._ledger.guards.append(self._gate)
        begun = self._task == task
        active = max(self._stepped_at, passes.trained_at) >= self._statement_began
        hold.position = control.Position(
            task, self._steps * begun, begun and active, self._issued()
        )
        return hold.position

    def obey(self, order: control.StopAt | control.Interrupt) -> None:
        if isinstance(order, control.Interrupt):
            self._interrupts.request(order.task, order.press, self._caught_up(order))
        else:
            self._ungate()
        if (hold := self._hold) is not None and hold.task == order.task:
            hold.order = order
            hold.ordered.set()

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
