"""A rank's side of `%dist show`, `memory` and `free`. It makes no call to another rank."""

import gc
import pickle
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, Protocol

import torch

from nbdist.diagnostics import wording
from nbdist.protocol import tasks
from nbdist.protocol.summaries import Freed, Path, Summary
from nbdist.rank import tracebacks
from nbdist.rank.evaluation import evaluate
from nbdist.rank.inspect import history, memory, scanning, summarising

USERS_WORK = (tasks.Show, tasks.Evaluate, tasks.FetchChunks, tasks.ListMemory, tasks.FreeMemory)
_IN_AN_ERROR = 5


class Debuggable(Protocol):
    last_error: BaseException | None


class Inspector:
    """The main thread's. It holds a shown value's tensors only until the next task."""

    def __init__(self, shell: Any, device: torch.device, rank: Debuggable) -> None:
        self._shell = shell
        self._device = device
        self._rank = rank
        self._shown: dict[Path, torch.Tensor] = {}

    def begin(self, work: Any) -> None:
        if not isinstance(work, tasks.FetchChunks):
            self._shown = {}

    def do(self, work: Any) -> Any:
        match work:
            case tasks.Show(expression):
                return pickle.dumps(self._show(expression))
            case tasks.FetchChunks():
                return pickle.dumps(self._fetch(work))
            case tasks.ListMemory():
                return memory.with_totals(self._census(self._rank.last_error), self._device)
        return self._free()

    def with_largest(self, failure: tasks.Failure, error: BaseException) -> tasks.Failure:
        """For an out-of-memory error, whose frames still hold their tensors."""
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

    def _census(self, error: BaseException | None) -> memory.Census:
        variables, outputs = history.split(self._shell)
        ours = [self._shell, self._shell.user_ns, self._rank]
        return memory.Census(variables, outputs, history.errors(error), ours)

    def _free(self) -> Freed:
        before = self.do(tasks.ListMemory())
        history.forget(self._shell)
        self._rank.last_error = None
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        after = self.do(tasks.ListMemory())
        tensors = sum(before.by_device.values()) - sum(after.by_device.values())
        return Freed(max(0, tensors), max(0, (before.reserved or 0) - (after.reserved or 0)))

    def _show(self, expression: str) -> Summary:
        namespace = self._shell.user_ns
        try:
            value = evaluate(expression, namespace, self._device)
            summary, self._shown = summarising.summarise(value, namespace)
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
