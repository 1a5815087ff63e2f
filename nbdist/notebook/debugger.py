"""Shows the ranks in a front end's graphical debugger, beside the kernel's own debugpy.

JupyterLab cannot choose among threads, so all paused ranks are one thread, whose stack lists each
rank's frames. The frame that is selected there chooses the ranks that a step moves.
"""

import ast
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

from nbdist import ranksets
from nbdist.client.session import Session
from nbdist.errors import DistributedError
from nbdist.notebook.auto import AutoMode
from nbdist.notebook.debugger_sources import Sources
from nbdist.protocol import debugging
from nbdist.protocol.debugging import Command, Json, Pause

_THREAD = 1_000_000_000  # It and the ids above it are ours. debugpy counts its own from 1.
_ALL = _THREAD + 1  # The frame that stands for every paused rank.
_MAX_SCOPES = 8  # JupyterLab fetches the variables of each at every step.
_MAGIC = "get_ipython().run_cell_magic('distributed'"
_IDS = ("frameId", "srcFrameId", "variablesReference")


class _Remote(NamedTuple):
    """A frame or a variable, as one rank's debugpy numbers it."""

    rank: int
    id: int


class _Refused(Exception):
    """A request that fails, with this text."""


class RanksDebugger:
    """Answers the requests that concern ranks, on the kernel's control thread."""

    def __init__(self, shell: Any, auto: AutoMode) -> None:
        kernel: Any = getattr(shell, "kernel", None)
        self._kernel, self._own = kernel, getattr(kernel, "debugger", None)
        self._auto, self._sources = auto, Sources()
        self._sessions: WeakSet[Session] = WeakSet()
        self._running: Session | None = None  # That of the cell which runs in the foreground.
        self._stop: tuple[Session, Mapping[int, Pause]] | None = None
        self._chosen: int | None = None  # The rank that a step moves. None: all that are paused.
        self._tops: dict[int, int] = {}  # Each paused rank's innermost frame.
        self._ids: dict[_Remote, int] = {}
        self._remotes: dict[int, _Remote] = {}
        self._exceptions: list[str] = []
        self._lines: dict[str, list[Json]] = dict(getattr(self._own, "breakpoint_list", {}))
        if self._own is not None:
            self._forward, kernel.do_debug_request = kernel.do_debug_request, self._hear
            shell.input_transformers_post.append(self._below_breakpoints)

    @property
    def _is_on(self) -> bool:
        return self._own is not None and self._own.is_started

    @contextmanager
    def following(self, session: Session) -> Iterator[None]:
        """Have the breakpoints hold in the distributed cell that the block runs."""
        self._sources.add(self._auto.cell_number, self._auto.text)
        self._sessions.add(session)
        session.on_paused = partial(self._on_paused, session)
        if not self._is_on:
            yield
            return
        import debugpy

        self._send_breakpoints([session])
        self._running = session
        debugpy.trace_this_thread(False)  # Or it would stop at each exception that we catch.
        try:
            yield
        finally:
            debugpy.trace_this_thread(True)
            self._running = None

    def _below_breakpoints(self, lines: list[str]) -> list[str]:
        """Move auto mode's call below the cell's lines, or this kernel would stop at the first."""
        if self._is_on and self._auto.on and len(lines) == 1 and lines[0].startswith(_MAGIC):
            return ["\n"] * (lines[0].count(r"\n") + 1) + lines
        return lines

    def _send_breakpoints(self, sessions: Iterable[Session]) -> None:
        for session in sessions:
            lines = {
                name: breakpoints
                for path, breakpoints in list(self._lines.items())
                for name in self._sources.on_ranks(path, session.options.sync)
                if breakpoints
            }
            wanted = debugging.Breakpoints(lines, self._exceptions) if self._is_on else None
            session.tell(debugging.SetBreakpoints(wanted))

    # Events.

    def _on_paused(self, session: Session, ranks: Mapping[int, Pause]) -> None:
        """Tell the front end. The connection's thread calls this."""
        if not ranks:
            if self._stop is not None and self._stop[0] is session:
                self._go_on()
            return
        self._stop = session, ranks
        pause = ranks.get(self._chosen, None) if self._chosen is not None else None
        _, reason, text = pause or ranks[min(ranks)]
        self._publish("stopped", reason=reason, text=text, allThreadsStopped=False)

    def _go_on(self) -> None:
        self._stop = None
        self._publish("continued", allThreadsContinued=False)

    def _publish(self, event: str, **body: object) -> None:
        message = {"seq": 0, "type": "event", "event": event, "body": body | {"threadId": _THREAD}}
        self._kernel.session.send(self._kernel.iopub_socket, "debug_event", message)

    # Requests.

    async def _hear(self, request: Json) -> Json:
        name, arguments = request["command"], request.get("arguments") or {}
        if not self._is_ours(name, arguments):
            response = await self._forward(request)
            self._note(name, arguments, response)
            return response
        response = {"seq": 0, "type": "response", "request_seq": request["seq"], "command": name}
        try:
            body = self._answer(name, arguments)
        except (_Refused, DistributedError) as error:
            # JupyterLab reads these even of a failure, as when the ranks have just gone on.
            nothing: Json = {"stackFrames": [], "scopes": [], "variables": []}
            return response | {"success": False, "message": str(error), "body": nothing}
        return response | {"success": True, "body": body}

    def _is_ours(self, name: str, arguments: Json) -> bool:
        if name in (*debugging.MOVES, "pause") and self._own and not self._own.stopped_threads:
            # JupyterLab names thread 1 when it has none that is stopped, and always to continue.
            return bool(self._stop or self._running) or arguments.get("threadId") == _THREAD
        if name == "source":
            path = arguments.get("source", {}).get("path")
            return bool(self._stop and path) and not os.path.isfile(path)
        return any((arguments.get(key) or 0) >= _THREAD for key in ("threadId", *_IDS))

    def _note(self, name: str, arguments: Json, response: Json) -> None:
        """Follow what the kernel's own debugger was asked, and add the ranks to what it says."""
        if name == "threads" and response.get("success") and (self._stop or self._running):
            response["body"]["threads"].append({"id": _THREAD, "name": "ranks"})
        elif name == "debugInfo" and (stop := self._stop):
            response["body"]["stoppedThreads"].append(_THREAD)
            self._on_paused(*stop)  # A reloaded page enables its buttons only at an event.
        elif name == "setBreakpoints":
            self._lines[arguments["source"]["path"]] = arguments.get("breakpoints", [])
        elif name == "setExceptionBreakpoints":
            self._exceptions = arguments["filters"]
        elif name == "disconnect":
            self._lines, self._exceptions, self._ids, self._remotes = {}, [], {}, {}
            self._stop = None
        if name in ("setBreakpoints", "setExceptionBreakpoints", "disconnect"):
            self._send_breakpoints(list(self._sessions))

    def _answer(self, name: str, arguments: Json) -> Json:
        if name == "pause" and (running := self._running) is not None:
            every = dict.fromkeys(range(running.size), Command(name, arguments))
            running.ask(debugging.Commands(every))
            return {}
        if (stop := self._stop) is None:
            raise _Refused("No rank is paused.")
        session, paused = stop[0], sorted(stop[1])
        if name in debugging.MOVES:
            alone = self._chosen in paused and name != "continue"
            self._chosen = self._chosen if alone else None
            self._go_on()
            if name == "continue":  # Another rank may be in a step, and wait there for these.
                others = set(range(session.size)).difference(paused)
                session.ask(debugging.Commands(dict.fromkeys(others, debugging.END_STEP)))
            moved = [rank for rank in paused if rank == self._chosen or not alone]
            session.ask(debugging.Commands(dict.fromkeys(moved, Command(name, arguments))))
            return {"allThreadsContinued": False}
        if name == "stackTrace":
            frames, first = self._stack(session, paused), arguments.get("startFrame") or 0
            wanted = frames[first:][: arguments.get("levels") or None]
            return {"stackFrames": wanted, "totalFrames": len(frames)}
        asked = self._by_rank(arguments, paused)
        if name == "scopes":
            self._chosen = None if arguments["frameId"] == _ALL else min(asked)
            return {"scopes": list(self._scopes(session, asked))}
        if name == "evaluate":
            return self._evaluate(session, asked)
        if name == "richInspectVariables":
            return self._rich(session, dict([min(asked.items())]))
        if name == "copyToGlobals":
            target, value = arguments["dstVariableName"], arguments["srcVariableName"]
            change = {"expression": f"globals()[{target!r}]", "value": value}
            name = "setExpression"
            asked = {rank: change | {"frameId": own["srcFrameId"]} for rank, own in asked.items()}
        rank, body = min(self._ask(session, name, asked).items())
        if name == "variables" and self._own is not None:
            shown = (each for each in body[name] if self._own.accept_variable(each["name"]))
            return {name: [self._referring(rank, _with_value_shown(each)) for each in shown]}
        return self._referring(rank, body)

    def _stack(self, session: Session, paused: list[int]) -> list[Json]:
        """List every paused rank's frames. A front end selects the first, so that is the chosen."""
        asked = dict.fromkeys(paused, Command("stackTrace", {"threadId": _THREAD}))
        stacks: dict[int | None, list[Json]] = {}
        tops = {}
        for rank, response in session.ask(debugging.Commands(asked)).items():
            if frames := (response or {}).get("body", {}).get("stackFrames"):
                tops[rank] = frames[0]["id"]
                stacks[rank] = [self._frame(session, rank, frame) for frame in frames]
        self._tops = tops
        if len(tops) > 1:
            together = {"id": _ALL, "name": f"{ranksets.named(tops)} together"}
            stacks = {None: [stacks[min(tops)][0] | together]} | stacks
        order = sorted(stacks, key=lambda rank: rank != self._chosen)
        return [frame for rank in order for frame in stacks[rank]]

    def _frame(self, session: Session, rank: int, frame: Json) -> Json:
        return {
            "id": self._id(rank, frame["id"]),
            "name": f"rank {rank}: {frame['name'].removesuffix(' (Current frame)')}",
            "source": {"path": self._sources.here(frame["source"]["path"], session.options.sync)},
            "line": frame["line"],
            "column": 1,
        }

    def _scopes(self, session: Session, asked: dict[int, Json]) -> Iterator[Json]:
        """Give one rank's locals and globals, or the locals of each of several."""
        shown = dict(list(asked.items())[:_MAX_SCOPES])
        for rank, body in self._ask(session, "scopes", shown).items():
            for scope in body["scopes"][: 1 if len(asked) > 1 else None]:
                yield self._referring(rank, scope) | {"name": f"{scope['name']}, rank {rank}"}

    def _evaluate(self, session: Session, asked: dict[int, Json]) -> Json:
        """Evaluate on all the ranks at once, so that they can make a collective."""
        bodies = self._ask(session, "evaluate", asked)
        if len(bodies) == 1:
            return self._referring(*bodies.popitem())
        results = {rank: body["result"] for rank, body in bodies.items() if body["result"]}
        return {"result": _by_ranks(results), "variablesReference": 0}

    def _rich(self, session: Session, asked: dict[int, Json]) -> Json:
        ((rank, arguments),) = asked.items()
        if not (name := arguments["variableName"]).isidentifier():
            return {"data": {}, "metadata": {}}
        code = f"get_ipython().display_formatter.format({name})[0]"
        request = {"expression": code, "frameId": arguments["frameId"], "context": "clipboard"}
        result = self._ask(session, "evaluate", {rank: request})[rank]["result"]
        return {"data": ast.literal_eval(result), "metadata": {}}

    def _ask(self, session: Session, name: str, asked: dict[int, Json]) -> dict[int, Json]:
        """Give each rank's response's body, or raise what they object to."""
        commands = {rank: Command(name, arguments) for rank, arguments in asked.items()}
        late = f"No answer in {debugging.ANSWER_SECONDS:g} s. It may wait for another rank."
        answers = session.ask(debugging.Commands(commands))
        responses = {rank: each or {"message": late} for rank, each in answers.items()}
        failed = {
            r: each.get("message", "") for r, each in responses.items() if not each.get("success")
        }
        if failed:
            raise _Refused(_by_ranks(failed))
        return {rank: each.get("body", {}) for rank, each in responses.items()}

    def _by_rank(self, arguments: Json, paused: list[int]) -> dict[int, Json]:
        """Find the ranks that a request is for, and give it with their own ids."""
        key = next((key for key in _IDS if arguments.get(key)), None)
        if key is None:
            return {self._chosen if self._chosen in paused else paused[0]: arguments}  # type: ignore[dict-item]
        remote = self._remotes.get(arguments[key])
        ids = self._tops if arguments[key] == _ALL else dict([remote] if remote else [])
        if asked := {rank: arguments | {key: ids[rank]} for rank in paused if rank in ids}:
            return asked
        raise _Refused("That rank has gone on.")

    def _id(self, rank: int, own: int) -> int:
        remote = _Remote(rank, own)
        number = self._ids.setdefault(remote, _ALL + 1 + len(self._ids))
        self._remotes[number] = remote
        return number

    def _referring(self, rank: int, body: Json) -> Json:
        own = body.get("variablesReference")
        return body | {"variablesReference": self._id(rank, own)} if own else body


def _with_value_shown(variable: Json) -> Json:
    """Take a small tensor's type away. JupyterLab would show that, which all ranks have alike."""
    value = variable["value"]
    is_small_tensor = value.startswith("tensor(") and "\n" not in value
    return {key: each for key, each in variable.items() if key != "type" or not is_small_tensor}


def _by_ranks(texts: Mapping[int, str]) -> str:
    alike = {text: [rank for rank in texts if texts[rank] == text] for text in texts.values()}
    return "\n".join(f"{ranksets.named(ranks)}: {text}" for text, ranks in alike.items())
