"""`with ipywidgets.Output():` on a rank, and so `interact`.

A browser captures by the id of the request that it sent, and a rank's requests are ours. So the
capturing is done here instead.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbdist import widget_internals


class OutputWidgets:
    """Which Output widgets are capturing, so that what is printed inside goes to them."""

    def __init__(self) -> None:
        self.capturing: list[Any] = []
        self.unseen: set[str] = set()  # Widgets of which the browser is told nothing.
        self._hiding = threading.local()
        self._clear_first = False

    @contextmanager
    def hiding(self) -> Iterator[None]:
        """The widgets that this thread makes meanwhile are unseen."""
        self._hiding.on = True
        try:
            yield
        finally:
            self._hiding.on = False

    def hides(self, kind: str, name: str) -> bool:
        if kind == "comm_open" and getattr(self._hiding, "on", False):
            self.unseen.add(name)
        hidden = name in self.unseen
        if kind == "comm_close":
            self.unseen.discard(name)
        return hidden

    def intercept(self, content: dict[str, Any]) -> bool:
        """Whether this comm message only turns capturing on or off, which it then does."""
        state = content.get("data", {}).get("state")
        if not isinstance(state, dict) or list(state) != ["msg_id"]:
            return False
        widget = widget_internals.instances().get(content["comm_id"])
        if state["msg_id"] and widget is not None:
            self.capturing.append(widget)
        elif widget in self.capturing:
            self.capturing.remove(widget)
        return True

    def write(self, text: str, fd: int) -> bool:
        name = "stdout" if fd == 1 else "stderr"
        return self._add({"output_type": "stream", "name": name, "text": text})

    def display(self, kind: str, content: dict[str, Any]) -> bool:
        if kind == "clear_output":
            self._clear_first = content["wait"]
            if not content["wait"]:
                self.capturing[-1].outputs = ()
            return True
        shown = {"data": content["data"], "metadata": content["metadata"]}
        return kind != "update_display_data" and self._add({"output_type": "display_data", **shown})

    def _add(self, output: dict[str, Any]) -> bool:
        widget = self.capturing[-1]
        earlier = () if self._clear_first else widget.outputs
        self._clear_first = False
        if earlier and "text" in output and earlier[-1].get("name") == output["name"]:
            output["text"] = earlier[-1]["text"] + output["text"]
            earlier = earlier[:-1]
        widget.outputs = (*earlier, output)
        return True
