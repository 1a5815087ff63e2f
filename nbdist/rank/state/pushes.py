"""Binds pushed variables, and keeps the globals of pushed functions in step with the notebook's."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from nbdist.protocol.tasks import Payload
from nbdist.rank.state import leaves
from nbdist.serialization.payload import unpack


class Received(NamedTuple):
    """A push that is yet to be committed."""

    named: dict[str, Any]
    brought: dict[str, Any]  # The globals that its functions use.


class Pushes:
    """Remembers which variables came along with a pushed function, and in what state.

    Such a variable follows the notebook's at each push, until the rank assigns or changes it.
    """

    def __init__(self, namespace: dict[str, Any], device: torch.device) -> None:
        self._namespace, self._device = namespace, device
        self._arrived: dict[str, tuple[int, object]] = {}  # Each one's id and state.

    def receive(self, payload: Payload, frames: Iterable[Any]) -> Received:
        """Unpacks a push. It adds the globals that the rank lacks, and changes no variable."""
        names, brought = self._namespace, dict[str, Any]()
        before = set(names)
        named = unpack(payload, frames, device=self._device, namespace=names, brought=brought)
        for name in brought.keys() - before - named.keys():
            self._arrived[name] = id(names[name]), _state(names[name])
        return Received(named, {name: brought[name] for name in brought.keys() & before})

    def commit(self, push: Received, scope: dict[str, Any] | None = None) -> None:
        """Binds what was pushed by name, in any `scope`, and replaces stale globals."""
        for name in push.named:
            self._arrived.pop(name, None)
        for name in push.brought.keys() & self._arrived.keys():
            (identity, arrived), current = self._arrived[name], self._namespace.get(name)
            # One that the notebook has not changed stays, since other objects may refer to it.
            changed = identity == id(current) and (state := _state(push.brought[name])) != arrived
            if changed and _state(current) == arrived:
                self._namespace[name] = push.brought[name]
                self._arrived[name] = id(push.brought[name]), state
        (self._namespace if scope is None else scope).update(push.named)


def _state(value: Any) -> object:
    """Gives what is equal while a value is unchanged. What cannot be read equals nothing."""
    try:
        # A class that is defined again has its old name, and so its old checksum.
        return id(value if isinstance(value, type) else type(value)), leaves.checksum(value)
    except Exception:
        return object()
