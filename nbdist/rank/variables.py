"""A rank's side of push, pull and call."""

from typing import Any

import torch

from nbdist.protocol import tasks
from nbdist.protocol.work import Frames, Work
from nbdist.rank import tracebacks
from nbdist.rank.scope import Scope
from nbdist.rank.state.pushes import Pushes
from nbdist.serialization import payload


class Variables:
    """Sends and receives a rank's variables. A push changes none until it is committed."""

    def __init__(self, scope: Scope, device: torch.device, nearby: bool) -> None:
        self._scope = scope
        self._device = device
        self._nearby = nearby
        self._pushes = Pushes(scope.globals, device)
        self._held: dict[str, Any] = {}
        self._lent: payload.Packed | None = None
        self._incoming: Frames = ()
        self._outgoing: Frames = ()

    def do(self, work: Work[object], frames: Frames) -> object:
        if isinstance(work, tasks.Continue) and self._lent is not None:
            self._outgoing = self._lent.take_chunk()
            return None
        self._reclaim()
        held, self._held = self._held, {}
        delivered, self._incoming = self._incoming, []
        frames = frames or delivered
        names = self._scope
        match work:
            case tasks.Deliver(first):
                self._incoming = frames if first else [*delivered, *frames]
            case tasks.Push():
                self._held = {"": self._pushes.receive(work.payload, frames)}
            case tasks.Commit(keep=True) if held:
                self._pushes.commit(held[""], names)
            case tasks.CallFunction():
                function, args, kwargs = payload.unpack(work.payload, frames, device=self._device)
                return self._lend(function(*args, **kwargs), "the result")
            case tasks.LookUp():
                return [payload.is_sharded(names[n]) if n in names else None for n in work.names]
            case tasks.Evaluate(expression):
                try:
                    self._held = {"": names.evaluate(expression)}
                except Exception as error:
                    return tracebacks.failure(error)
                return payload.is_sharded(self._held[""])
            case tasks.Pull(name, send, evaluated):
                value = held[""] if evaluated else names[name]
                if send:
                    return self._lend(value, name)
                payload.gather_only(value)
        return None

    def take_frames(self) -> Frames:
        frames, self._outgoing = self._outgoing, []
        return frames

    def _lend(self, value: Any, name: str) -> Any:
        """Pack a value, whose data must then stay until the notebook has read it."""
        self._lent = payload.pack(value, nearby=int(self._nearby), whole=True, name=name)
        self._outgoing = self._lent.take_chunk()
        return self._lent.payload

    def _reclaim(self) -> None:
        if self._lent is not None:
            self._lent.close()
            self._lent = None
