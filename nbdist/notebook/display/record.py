"""Records what one run of a cell has shown, as a front end would hold it, in bounded memory."""

import itertools
import json
import time
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

MAX_BYTES = 4 * 2**20
_OUTPUT_BYTES = 200  # What even an empty one costs.
_LEFT_OUT = {
    "output_type": "display_data",
    "data": {"text/plain": "… this cell's earlier output was not kept through the reload …"},
    "metadata": {},
}


@dataclass
class Output:
    """One output, as JSON. Those that have the same display id are one object."""

    packed: bytes
    run: "weakref.ref[Run]"
    live: bool = False


class Run:
    """One run of a cell. Its owner does the locking."""

    def __init__(self, request: dict[str, Any], count: int | None) -> None:
        self.cell: str = request["metadata"]["cellId"]
        self.request: str = request["header"]["msg_id"]
        self.session: str = request["header"]["session"]  # The page that ran it.
        self.code: str = request["content"]["code"]
        self.count = count  # None if an error in an earlier cell kept it from running.
        self.running = True
        self.prompt: dict[str, Any] | None = None  # What it is asking the user.
        self.replaced = False  # The cell has been run again.
        self.changed = time.time()
        self.size = 0
        self._outputs: deque[tuple[Output, int]] = deque()
        self._cut = self._clears = False

    @property
    def is_live(self) -> bool:
        return self.running or any(output.live for output, _ in self._outputs)

    def add(self, output: Output) -> None:
        if self._clears:
            self.clear(wait=False)
        self._outputs.append((output, size := len(output.packed) + _OUTPUT_BYTES))
        self.size, self.changed = self.size + size, time.time()
        while self.size > MAX_BYTES:
            self.size, self._cut = self.size - self._outputs.popleft()[1], True

    def clear(self, wait: bool) -> None:
        self._clears = wait
        if not wait:
            self._outputs.clear()
            self.size, self._cut, self.changed = 0, False, time.time()

    def state(self) -> dict[str, Any]:
        names = "cell", "request", "session", "code", "count", "running", "prompt", "changed"
        return {name: getattr(self, name) for name in names}

    def outputs(self) -> list[dict[str, Any]]:
        """Give the outputs as a notebook stores them, with the pieces of a stream joined."""
        found: list[dict[str, Any]] = [_LEFT_OUT] if self._cut else []
        unpacked = (json.loads(output.packed) for output, _ in self._outputs)
        for stream, some in itertools.groupby(unpacked, lambda output: output.get("name")):
            if stream is None:
                found += some
            else:
                text = "".join(piece["text"] for piece in some)
                found.append({"output_type": "stream", "name": stream, "text": text})
        return found
