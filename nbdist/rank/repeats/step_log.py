"""Records the steps of a job that a snapshot can resume, and checks those that run again."""

import time
from collections import deque
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import get_ident

from torch.optim import Optimizer

from nbdist.group.torch_internals import not_compiled
from nbdist.protocol import checkpoints, tasks
from nbdist.protocol.reports import Repeats
from nbdist.protocol.work import Work
from nbdist.rank.repeats.comparison import Comparison
from nbdist.rank.repeats.ring import SLOTS, Place, Ring
from nbdist.rank.repeats.sampling import Sample, Sampler

_ALWAYS = 16  # So many steps after a snapshot are all sampled,
_SHARE = 0.001  # and later ones in this share of the time, of which it can time about half.
_GPU_SECONDS, _GPU_POLL_SECONDS = 1.0, 0.001


@not_compiled
class StepLog:
    """Follows a cell from its first snapshot on. Main thread only; any may read its fields.

    It counts for itself, so a snapshot's serial is all that it needs to find its place again.
    """

    def __init__(self, file: Path) -> None:
        self.repeats: Repeats | None = None  # What the last restart's comparison found.
        self.turns = 0  # Of every optimiser, and marks, in any task.
        self._file, self._thread = file, get_ident()
        self._sampler = Sampler()
        self._follows = self._runs = False  # A cell; and that cell is not halted.
        self._count = self._step = self._kept_at = 0
        self._marked = False
        self._round: dict[int, int] = {}  # Each optimiser in this step, by id, with its turns.
        self._serial = 0  # Of the last snapshot.
        self._for_next_cell = False  # That was taken for a cell which is about to begin.
        self._sample_at = 0.0
        self._on_gpu: deque[tuple[int, int, Sample]] = deque()
        self._comparison: Comparison | None = None
        self._recalled: tuple[checkpoints.Recall, Place] | None = None  # Until its cell ends.

    @cached_property
    def _ring(self) -> Ring:
        return Ring(self._file)

    # Between steps.

    def begin(self, work: Work[object], halted: bool) -> None:
        """Note the beginning of a task. If a cell is `halted`, it visits that or resumes it."""
        match work:
            case checkpoints.Save():
                self._for_next_cell = work.cell is not None and not halted
                if work.cell is not None:
                    self._serial = work.buffer.serial
                if work.cell is not None and halted:
                    self._follow(anew=not self._follows)
                    self._note_snapshot()
            case tasks.Resume():
                self._run()
            case tasks.RunCell(setup=False) if not halted and (work.resumes or self._for_next_cell):
                if work.resumes and self._recalled is None and self._serial:
                    self._ring.note_visit(self._serial, self._step)  # Cells may have come between.
                self._follow(anew=not work.resumes)
                if self._for_next_cell:
                    self._note_snapshot()
                self._for_next_cell = False
                self._run()
            case tasks.RunCell() | tasks.CallFunction() | tasks.Push() | checkpoints.Apply():
                self._for_next_cell = False
                if self._follows:
                    self._ring.note_visit(self._serial, self._step)

    def end(self, halted: bool, well: bool, steps: int) -> None:
        """Note the end of a task, which took `steps`, and after which a cell may be `halted`."""
        self._runs = False
        self._sampler.take()
        if halted and steps and not self._follows:  # A visit may take its first snapshot.
            self._step = steps
        if halted or not self._follows:
            return
        self._follows = False
        self._sampler.remove()
        deadline = time.monotonic() + _GPU_SECONDS
        while well and self._on_gpu and time.monotonic() < deadline:
            self._collect()
            time.sleep(_GPU_POLL_SECONDS)
        self._on_gpu.clear()  # After a fault they may be an aborted call's garbage.
        if well and (comparison := self._comparison) and self._count < comparison.until:
            comparison.differ(self._step + 1, "the cell ended before it")
        self._conclude()
        self._recalled = None

    def recall(self, order: checkpoints.Recall) -> checkpoints.Recalled:
        """Go back to a snapshot's place, and say how many steps have been taken since."""
        self.repeats = self._comparison = self._recalled = None
        self._for_next_cell = False
        if (place := self._ring.place_of(order.serial)) is None:
            self._ring.clear()
            self._count, self._step, self._serial = 0, order.steps, 0
            return checkpoints.Recalled(None)
        (self._count, self._step, self._marked), furthest = place, self._ring.furthest
        self._serial, self._kept_at, self._recalled = order.serial, place.count, (order, place)
        if furthest.count <= place.count:
            return checkpoints.Recalled(0)
        self._comparison = Comparison(order.ticket, furthest.count)
        return checkpoints.Recalled(max(1, furthest.step - place.step))

    def _follow(self, anew: bool) -> None:
        if anew:
            self._ring.clear()
            self._count, self._marked, self._comparison, self._recalled = 0, False, None, None
            self._step = 0 if self._for_next_cell else self._step
        if not self._follows:
            self._follows = True
            self._round.clear()
            self._sampler.install()

    def _note_snapshot(self) -> None:
        self._ring.note_snapshot(self._serial, Place(self._count, self._step, self._marked))
        self._kept_at = self._count
        self._round.clear()

    def _run(self) -> None:
        self._runs = self._follows
        if self._runs and self._wants_sample():
            self._sampler.begin()

    # At each step.

    def after_turn(self, optimizer: Optimizer, turns: int) -> None:
        """Note an optimiser's turn. A step lasts until one of its optimisers has another."""
        self.turns += 1
        if not self._runs or get_ident() != self._thread:
            return
        if (sample := self._sampler.sample) is not None:
            sample.note_rates(optimizer)
        if self._marked:
            return
        others = self._round
        if not others or id(optimizer) in others or (turns == 1 and min(others.values()) > 1):
            self._step += 1
            others.clear()
        others[id(optimizer)] = turns
        self._advance()

    def at_mark(self) -> None:
        self.turns += 1
        if self._runs and get_ident() == self._thread:
            if self._marked or not self._round:  # The first may end a step that is counted already.
                self._step += 1
            self._marked = True
            self._advance()

    def _advance(self) -> None:
        self._count += 1
        self._ring.reach(self._count, self._step)
        if self._sampler.sample or self._on_gpu or self._comparison:
            self._keep_sample()
        if self._wants_sample():
            self._sampler.begin()

    def _keep_sample(self) -> None:
        sample, began = self._sampler.take(), time.perf_counter()
        if sample is not None:
            self._on_gpu.append((self._count, self._step, sample))
        self._collect()
        if sample is not None:
            self._sample_at = began + (sample.seconds + time.perf_counter() - began) / _SHARE
        if self._comparison and self._count >= self._comparison.until and not self._awaits_gpu():
            self._conclude()

    def _wants_sample(self) -> bool:
        if self._comparison and self._count < self._comparison.until:
            if self._ring.read(self._count + 1) is not None:
                return True
            return self._count - self._kept_at < _ALWAYS
        since = self._count - self._kept_at
        return since < _ALWAYS or (since < SLOTS // 2 and time.perf_counter() >= self._sample_at)

    def _collect(self) -> None:
        """Record and compare the samples that have reached the host."""
        while self._on_gpu and self._on_gpu[0][2].is_ready():
            count, step, sample = self._on_gpu.popleft()
            digest, comparison = sample.digest(), self._comparison
            if comparison and count <= comparison.until and (first := self._ring.read(count)):
                comparison.add(step, first, digest, sample.noise)
                if comparison.found.difference:
                    self._ring.forget_digests()  # They are of a run that this one has left.
                    self._conclude()
            self._ring.write(count, digest)

    def _awaits_gpu(self) -> bool:
        until = self._comparison.until if self._comparison else 0
        return bool(self._on_gpu) and self._on_gpu[0][0] <= until

    def _conclude(self) -> None:
        comparison, self._comparison = self._comparison, None
        if comparison is None or self._recalled is None:
            return
        order, place = self._recalled
        self.repeats = replace(
            comparison.found,
            whole=self._count >= comparison.until,
            visit=self._ring.visit_since(order.serial, place),
        )
