"""A rank's part in halting every rank at the same place, to stop there or to serve other tasks.

Told to hold, a rank says how far it has got, and takes no further step until it hears where to
halt. That is the first safe point that every rank can reach. For a stop it makes no further
collective either: where there is no training loop, it stops after the last collective that any
rank has made, which spares an abort.
"""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple, Protocol

from torch.optim import Optimizer

from nbdist import training
from nbdist.group.ledger import Ledger
from nbdist.group.records import Record
from nbdist.group.torch_internals import not_compiled, opaque
from nbdist.protocol import control
from nbdist.protocol.reports import SafePoint
from nbdist.rank.integrations import optimizers, passes
from nbdist.rank.interrupts import Interrupts, is_task_boundary
from nbdist.rank.loop_top import LoopTop
from nbdist.rank.repeats.step_log import StepLog

_CATCH_UP_SECONDS = 0.2
_POLL_SECONDS = 0.02


class Server(Protocol):
    """What a rank does at a safe point, when it is halted for other tasks."""

    def arrive(self, halt: int) -> None:
        """Tell the coordinator that it stands there."""

    def serve_halted(self, cell: int, point: "Point") -> None:
        """Perform tasks until the cell is resumed."""

    def stop_at(self, point: "Point") -> None:
        """Keep the cell's place, since it is about to be interrupted there."""

    def after_step(self) -> None: ...


class Point(NamedTuple):
    """A safe point that a cell has come to."""

    frames: Sequence[FrameType]  # The cell's, innermost first. None between two statements.
    traced: bool  # The innermost is at the top of a loop, and not in a call.
    steps: tuple[int, ...]


@dataclass
class _Halt:
    """One numbered halt. The link's thread writes all but `standing`."""

    hold: control.Hold
    standing: bool  # The cell is at a safe point, and will not leave it without an order.
    position: control.Position | None = None
    order: control.HaltAt | control.Interrupt | None = None
    serve: bool = False
    ordered: threading.Event = field(default_factory=threading.Event)
    decided: threading.Event = field(default_factory=threading.Event)

    def release(self) -> None:
        """Wake the main thread, if it waits for this halt."""
        self.ordered.set()
        self.decided.set()


@dataclass
class _Cell:
    """How far one task has got, with any Resumes of it."""

    number: int
    steps: int = 0  # Optimisers' steps, and marks.
    marks: int = 0
    last_turn: int = 0
    by_hand: int = 0  # That turn, if it was a backward pass and no optimiser's.
    statement_began: float = float("inf")
    stepped_at: float = float("-inf")
    halt: _Halt | None = None


@not_compiled
class SafePoints:
    """Counts a cell's steps, and halts it where the coordinator says.

    The link's thread passes on the orders, and the main thread obeys them. Each side writes
    before it reads, so no lock is needed: a step or a call is either counted in the position, or
    finds the halt.
    """

    def __init__(
        self, interrupts: Interrupts, ledger: Ledger | None, server: Server, log: StepLog
    ) -> None:
        self.reached: SafePoint | None = None
        self._interrupts, self._ledger, self._server = interrupts, ledger, server
        self._loop_top, self._log = LoopTop(), log
        self._main = threading.get_ident()
        self._cell = _Cell(0)
        self._cells: dict[int, _Cell] = {}  # That one, any that it visits, and any yet to begin.
        self._last_halt: _Halt | None = None
        optimizers.watch(self._after_step)
        training.on_safe_point = opaque(lambda: self._at_mark(sys._getframe(2)))

    @property
    def steps(self) -> int:
        """The cell's steps as the user counts them: a step with two optimisers is one."""
        return self._cell.marks or self._cell.last_turn

    # On the main thread.

    def begin(self, cell: int, halted: int) -> None:
        """Begin a task, or go on with the one that `cell` names. A `halted` one is kept."""
        for number in list(self._cells):
            if number < cell and number != halted:
                del self._cells[number]
        self.reached, self._cell = None, self._cell_of(cell)
        if cell != halted:
            self.before_statement()

    def go_on(self, steps: tuple[int, ...]) -> None:
        """Count on from a Point's steps."""
        if steps:
            self._cell.marks, self._cell.last_turn, self._cell.by_hand = steps

    def end(self) -> None:
        self._loop_top.disarm()
        self._ungate()

    def before_statement(self) -> None:
        """Note that no loop runs, and stop here if one has just ended short of its safe point."""
        self._loop_top.disarm()
        cell = self._cell
        cell.statement_began = time.monotonic()
        halt = self._ordered_halt() if cell.steps else None
        if halt and halt.hold.then == "stop" and isinstance(halt.order, control.HaltAt):
            self._stop(sys._getframe(1), self._point([], False))

    def _after_step(self, optimizer: Optimizer, turn: int) -> None:
        self._log.after_turn(optimizer, turn)
        cell = self._cell
        if cell.marks or not self._count():
            return
        cell.last_turn, cell.by_hand = turn, 0 if isinstance(optimizer, Optimizer) else turn
        self._server.after_step()
        if cell.halt is not None and self._due_halt():
            self._loop_top.arm(_frames_around_step(), self._at_safe_point)

    def _at_mark(self, frame: FrameType) -> None:
        self._log.at_mark()
        if self._count():
            self._cell.marks += 1
            if self._cell.halt is not None:
                self._at_safe_point(frame, traced=False)

    def _at_safe_point(
        self, frame: FrameType, loop_is_over: bool = False, traced: bool = True
    ) -> None:
        cell = self._cell
        while halt := self._due_halt():  # Another may take its place while the cell stands here.
            if halt.hold.then == "stop":
                return self._stop(frame, self._point(_frames_from(frame), traced))
            if loop_is_over:
                return None  # Its counter would still name the step that has just been taken.
            halt.standing = True
            self._server.arrive(halt.hold.halt)
            _wait(halt.decided)
            if halt.serve:
                self._server.serve_halted(cell.number, self._point(_frames_from(frame), traced))
        return None

    def _count(self) -> bool:
        if threading.get_ident() != self._main:
            return False
        self._cell.steps += 1
        self._cell.stepped_at = time.monotonic()
        return True

    def _due_halt(self) -> _Halt | None:
        """Give the cell's halt, if the next safe point is the one for it."""
        halt = self._ordered_halt()
        if halt and isinstance(halt.order, control.HaltAt) and self._cell.steps >= halt.order.steps:
            return halt
        return None

    def _ordered_halt(self) -> _Halt | None:
        """Give the cell's halt, if it has one, after waiting for its order."""
        while (halt := self._cell.halt) is not None and not self._interrupts.delivered:
            _wait(halt.ordered)
            if halt is self._cell.halt:
                return halt
        return None

    def _point(self, frames: Sequence[FrameType], traced: bool) -> Point:
        return Point(frames, traced, (self._cell.marks, self._cell.last_turn, self._cell.by_hand))

    def _stop(self, frame: FrameType, point: Point) -> None:
        if not self._interrupts.delivered:
            self._server.stop_at(point)
        self.reached = SafePoint(self.steps, self._cell.marks > 0)
        self._interrupts.deliver(1, frame)

    def _gate(self, record: Record) -> None:
        """Hold back a collective that the position did not count, until the order comes."""
        halt, name = self._cell.halt, record.log.name
        if not record.seq or threading.get_ident() != self._main or halt is None:
            return
        if halt.position is not None and record.seq <= halt.position.issued.get(name, 0):
            return
        order = halt.order if self._ordered_halt() else None
        if isinstance(order, control.Interrupt) and record.seq > order.issued.get(name, 0):
            self._interrupts.deliver(order.press, None)

    # On the link's thread.

    def hold(self, hold: control.Hold) -> control.Position:
        cell = self._cell_of(hold.cell)
        earlier = cell.halt
        halt = cell.halt = self._last_halt = _Halt(
            hold, standing=bool(earlier and earlier.standing)
        )
        if earlier is not None:
            earlier.release()
        if hold.then == "stop" and self._ledger and self._gate not in self._ledger.guards:
            self._ledger.guards.append(self._gate)
        training = max(cell.stepped_at, passes.trained_at) >= cell.statement_began
        reachable = cell.steps if halt.standing else cell.steps + 1
        halt.position = control.Position(hold.halt, reachable, training, self._issued())
        return halt.position

    def obey(self, order: control.HaltAt | control.Decision | control.Interrupt) -> None:
        halt = self._last_halt
        if isinstance(order, control.Interrupt):
            self._interrupts.request(order.task, order.press, self._caught_up(order))
        if halt is None or getattr(order, "halt", halt.hold.halt) != halt.hold.halt:
            return
        match order:
            case control.HaltAt():
                self._ungate()
                halt.order = order
                halt.ordered.set()
            case control.Interrupt():
                halt.order = order
                halt.release()
            case control.Decision(_, serve):
                halt.serve = serve
                if not serve:
                    self._cell_of(halt.hold.cell).halt = None
                halt.release()

    def resume(self) -> None:
        """Forget the halt at which a cell has served, as its Resume arrives."""
        for cell in list(self._cells.values()):
            if cell.halt is not None and cell.halt.serve:
                cell.halt = None

    def _cell_of(self, number: int) -> _Cell:
        return self._cells.setdefault(number, _Cell(number))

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


def _wait(event: threading.Event) -> None:
    while not event.wait(_POLL_SECONDS):
        continue


def _frames_from(frame: FrameType | None) -> list[FrameType]:
    """Give the task's frames, from this one outwards."""
    frames = []
    while frame is not None and not is_task_boundary(frame.f_code):
        if frame.f_code.co_name == "run_code" and "IPython" in frame.f_code.co_filename:
            break  # Above this, IPython loops over the cell's statements.
        frames.append(frame)
        frame = frame.f_back
    return frames


def _frames_around_step() -> list[FrameType]:
    """Give the task's frames outside the outermost optimiser's step: one may loop over others."""
    frames = _frames_from(sys._getframe(1))
    steps = [at for at, frame in enumerate(frames) if optimizers.is_step(frame.f_code)]
    return frames[steps[-1] + 1 :] if steps else frames
