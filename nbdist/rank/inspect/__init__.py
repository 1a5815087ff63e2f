"""A rank's side of `%dist show`, `memory` and `free`. It makes no call to another rank."""

import gc
import pickle
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, Protocol

import psutil
import torch

from nbdist.diagnostics import wording
from nbdist.protocol import tasks
from nbdist.protocol.summaries import Freed, Holdings, Path, Summary
from nbdist.protocol.work import Work
from nbdist.rank import tracebacks
from nbdist.rank.inspect import history, memory, scanning, summarising
from nbdist.rank.inspect.peaks import Peaks
from nbdist.rank.scope import Scope

_IN_AN_ERROR = 5


class Debuggable(Protocol):
    last_error: BaseException | None


class Inspector:
    """Summarises values and memory. It holds a shown value's tensors only until the next task."""

    def __init__(
        self, shell: Any, scope: Scope, device: torch.device, rank: Debuggable, peaks: Peaks
    ) -> None:
        self._shell, self._scope = shell, scope
        self._device = device
        self._rank, self._peaks = rank, peaks
        self._shown: dict[Path, torch.Tensor] = {}

    def begin(self, work: Work[object]) -> None:
        if not isinstance(work, tasks.FetchChunks):
            self._shown = {}

    def do(self, work: Work[object]) -> object:
        match work:
            case tasks.Show(expression):
                return pickle.dumps(self._show(expression))
            case tasks.FetchChunks():
                return pickle.dumps(self._fetch(work))
            case tasks.ListMemory():
                process = psutil.Process().memory_info().rss  # Before the search adds to it.
                return replace(self._holdings(), process=process, peak=self._peaks.last())
        return self._free()

    def with_largest(self, failure: tasks.Failure, error: BaseException) -> tasks.Failure:
        """Add the largest tensors to an out-of-memory error, whose frames still hold them."""
        with suppress(Exception):  # There may be no memory even for this.
            found = self._census(error).holdings()
            total = wording.size(sum(found.by_device.values()))
            lines = [f"Tensors held {total}. The largest, of those that `%dist memory` lists:"]
            for held in found.largest[:_IN_AN_ERROR]:
                lines.append(f"  {wording.size(held.nbytes):>9}  {held.path}  {held.detail}")
            note = tracebacks.escaped("\n" + "\n".join(lines)) if found.largest else ""
            return replace(
                failure,
                traceback=failure.traceback + note,
                whole_traceback=failure.whole_traceback + note,
            )
        return failure

    def _holdings(self) -> Holdings:
        return memory.with_totals(self._census(self._rank.last_error), self._device)

    def _census(self, error: BaseException | None) -> memory.Census:
        variables, outputs = history.split(self._shell)
        variables |= self._scope.locals()
        ours = [self._shell, self._scope, self._scope.globals, self._rank]
        return memory.Census(variables, outputs, history.errors(error), ours)

    def _free(self) -> Freed:
        before = self._holdings()
        history.forget(self._shell)
        self._rank.last_error = None
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        after = self._holdings()
        tensors = sum(before.by_device.values()) - sum(after.by_device.values())
        return Freed(max(0, tensors), max(0, (before.reserved or 0) - (after.reserved or 0)))

    def _show(self, expression: str) -> Summary:
        try:
            value = self._scope.evaluate(expression)
            summary, self._shown = summarising.summarise(value, self._scope.copy())
        except (Exception, SystemExit) as error:
            return Summary("", {}, error=tracebacks.failure(error).summary)
        return summary

    def _fetch(self, work: tasks.FetchChunks) -> dict[tuple[Path, int], Any]:
        found: dict[tuple[Path, int], Any] = {}
        shown, scanner = self._shown, scanning.Scanner()
        if work.last:
            self._shown = {}
        for path, some in groupby(work.chunks, lambda chunk: chunk[0]):
            if path in shown:
                fetched = scanner.fetch(shown[path], {number for _, number in some})
                found |= {(path, number): chunk for number, chunk in fetched}
        return found
