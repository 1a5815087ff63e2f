"""The data behind the ranks' key-value store."""

import re
from collections.abc import Callable, Collection, Hashable, Sequence

from nbdist.protocol.control import StoreCall

_GENERATION = re.compile(r"(?:generation|group/([^/]+)/)(\d+)/")
_MAX_MEETINGS = 4096

Respond = Callable[[object], None]


class Store:
    """Keys and values, and the waits for them. The coordinator's thread owns it."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._waiting: dict[str, list[Callable[[], None]]] = {}
        self._meetings: dict[Hashable, dict[str, Respond]] = {}

    def serve(self, call: StoreCall, reply: Respond) -> None:
        operation = getattr(self, f"_{call.operation}")
        if call.operation == "get":  # It may have to wait.
            operation(*call.arguments, 0, reply)
        else:
            reply(operation(*call.arguments))

    def meet(self, key: Hashable, size: int, sender: str, reply: Respond) -> None:
        """Reply to all once `size` have come. Some may never come, so old meetings are dropped."""
        present = self._meetings.setdefault(key, {})
        present[sender] = reply
        if len(present) == size:
            for each in self._meetings.pop(key).values():
                each(True)
        elif len(self._meetings) > _MAX_MEETINGS:
            del self._meetings[next(iter(self._meetings))]

    def forget_before(self, generation: int, intact: Collection[str]) -> None:
        """The groups that are left `intact` go on using the keys that they were formed with."""
        for table in (self._values, self._waiting):
            for key in list(table):
                match = _GENERATION.match(key)
                if match and int(match[2]) < generation and match[1] not in intact:
                    del table[key]

    def _get(self, keys: Sequence[str], start: int, reply: Respond) -> None:
        for index in range(start, len(keys)):
            if keys[index] not in self._values:
                resume = self._waiting.setdefault(keys[index], [])
                return resume.append(lambda: self._get(keys, index, reply))  # noqa: B023
        return reply([self._values.get(key, b"") for key in keys])

    def _set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        for resume in self._waiting.pop(key, ()):
            resume()

    def _add(self, key: str, amount: int) -> int:
        try:
            total = int(self._values.get(key, b"0")) + amount
        except ValueError:
            total = amount
        self._set(key, str(total).encode())
        return total

    def _check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def _compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if self._values.get(key, b"") == expected:
            self._set(key, desired)
        return self._values.get(key, expected)

    def _delete(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def _count(self) -> int:
        return len(self._values)
