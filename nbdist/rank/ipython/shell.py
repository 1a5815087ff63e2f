"""IPython on a rank: as in a plain cell, but errors go to the notebook and the rank never exits."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core import page
from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.utils.tokenutil import token_at_cursor

from nbdist.protocol.reports import cell_file
from nbdist.protocol.tasks import DIGEST, Assist, RunCell
from nbdist.protocol.work import Work
from nbdist.rank.inspect.reprs import digest
from nbdist.rank.ipython import prompts
from nbdist.rank.scope import Scope


@dataclass
class _Run:
    """How far one cell has got among the statements at its top level."""

    first: int
    go_on: Callable[[CodeType], CodeType]
    statement: int = -1
    depth: int = 0  # More than 1 in a cell that a statement runs.


class RankShell(ZMQInteractiveShell):
    """The shell in which the main thread runs cells. It raises their errors, unshown."""

    _shown: BaseException | None = None
    _autoreload: Any = ()
    before_statement: Callable[[], None]
    on_reset: Callable[[], None] = staticmethod(lambda: None)
    _run = _Run(0, lambda code: code)
    ast_transformers: list[Any]
    display_formatter: Any
    extension_manager: Any
    magics_manager: Any
    payload_manager: Any

    def prepare(self) -> None:
        self.set_hook("show_in_pager", page.as_hook(page.display_page), 50)
        self.Completer.use_jedi = False  # Its first answer takes seconds.
        del sys.ps1  # Lightning would take it to mean that it has to fork its own processes.
        warnings.filterwarnings("ignore", "To exit: use")
        self.display_formatter.format = _with_digest(self.display_formatter.format)

    @contextmanager
    def reloading(self, work: Work[object]) -> Iterator[None]:
        """Follow the notebook's %autoreload, whether code comes in a cell, a push or a call."""
        if (setting := getattr(work, "autoreload", None)) and setting != self._autoreload:
            self._autoreload = setting
            self.extension_manager.load_extension("autoreload")
            for name, line in setting:
                self.run_line_magic(name, line)
        magics = self.magics_manager.registry.get("AutoreloadMagics")
        if setting is None or magics is None or not magics._reloader.enabled:
            yield
            return
        if not isinstance(work, RunCell):
            magics._reloader.check()
        try:
            yield
        finally:
            magics.post_execute_hook()
            # Left to itself it reads a new module only at the next cell, and misses an edit before.
            if patcher := getattr(magics._reloader, "deduper_reloader", None):
                patcher.update_sources()

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        """Let cells, help and completion see a halted function's locals."""
        if not scope.has_locals:
            yield
            return
        self.user_ns, self.Completer.namespace = scope, scope.copy()
        self.ast_transformers.append(scope)
        try:
            yield
        finally:
            self.user_ns = self.Completer.namespace = scope.globals
            self.ast_transformers[:] = [each for each in self.ast_transformers if each is not scope]

    async def run(self, cell: RunCell, first: int, go_on: Callable[[CodeType], CodeType]) -> None:
        """Run a cell from its `first` statement, whose code `go_on` replaces. Raise its error."""
        halted, self._run = self._run, _Run(first, go_on)
        self._shown = None
        code = self.transform_cell(cell.code)
        # Keep the line numbers that the user sees, which count the magic's own line.
        blank = cell.code[: len(cell.code) - len(cell.code.lstrip())].count("\n")
        code = "\n" * (cell.first_line - 1 + blank) + code
        self.compile.get_code_name = lambda *_: self._name_once(cell.number)  # type: ignore
        result = None
        count, self.execution_count = self.execution_count, cell.number  # For `Out` and `_13`.
        try:
            result = await self.run_cell_async(cell.code, store_history=True, transformed_cell=code)
        finally:
            self._run, self.execution_count = halted, count
            self.events.trigger("post_execute")
            self.events.trigger("post_run_cell", result)
            self.payload_manager.clear_payload()
            prompts.stop_debugging()
        # Magics such as %time show an exception and swallow it.
        error = result.error_before_exec or result.error_in_exec or self._shown
        self._shown = self.last_execution_result = None
        result.error_before_exec = result.error_in_exec = None
        try:
            if error is not None:
                raise error
        finally:
            del error  # In a cycle with this frame, it would keep the failed frames' tensors.

    @property
    def statement(self) -> int | None:
        """The number of the statement that runs, unless that runs a cell of its own."""
        return self._run.statement if self._run.depth <= 1 else None

    async def run_code(self, code: CodeType, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        run = self._run
        run.statement += not run.depth
        if run.statement < run.first:
            return False
        run.depth += 1
        try:
            if run.statement > run.first or run.depth > 1:
                self.before_statement()
            else:
                code = run.go_on(code)
            return await super().run_code(code, *args, **kwargs)
        finally:
            run.depth -= 1

    def in_turn(
        self, statements: Sequence[CodeType], first: int, go_on: Callable[[CodeType], CodeType]
    ) -> Iterator[CodeType]:
        """Give a script's statements to run, and count them as a cell's."""
        run = self._run = _Run(first, go_on)
        if first >= len(statements):
            go_on(compile("", "<string>", "exec"))
        for run.statement, code in enumerate(statements[first:], first):
            if run.statement > first:
                self.before_statement()
            yield code if run.statement > first else go_on(code)

    def end_statements(self) -> None:
        self._run = RankShell._run

    def set_current(self, current: bool) -> None:
        """Choose whether `get_ipython` finds this shell, as libraries that suit a notebook ask."""
        for kind in self._walk_mro():
            kind._instance = self if current else None  # type: ignore[assignment]

    def reset(self, *args: Any, **kwargs: Any) -> None:
        self.on_reset()
        super().reset(*args, **kwargs)

    def assist(self, request: Assist) -> Any:
        if request.detail is not None:
            try:
                name = token_at_cursor(request.code, request.cursor)
                return self.object_inspect_mime(name, detail_level=request.detail)
            except KeyError:
                return None
        # IPython 7 would first list every Unicode name, which takes longer than Tab waits.
        self.Completer.backslash_combining_completions = "\\" in request.code
        with provisionalcompleter():
            found = self.Completer.completions(request.code, request.cursor)
            return [
                (c.start, c.end, c.text, c.type) for c in rectify_completions(request.code, found)
            ]

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        self._shown = (exc_tuple or sys.exc_info())[1]

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror

    def ask_exit(self) -> None:
        raise SystemExit

    def _format_exception_for_storage(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {}  # IPython's takes a tenth of a second, for a history that nobody reads.

    def _name_once(self, number: int) -> str:
        del self.compile.get_code_name  # Code that the cell itself compiles gets other names.
        return cell_file(number)


def _with_digest(format_value: Callable[..., Any]) -> Callable[..., Any]:
    def format_with_digest(value: Any, *args: Any, **kwargs: Any) -> Any:
        data, metadata = format_value(value, *args, **kwargs)
        with suppress(Exception):  # Its text alone is compared then.
            metadata = metadata | {DIGEST: digest(value)} if data else metadata
        return data, metadata

    return format_with_digest
