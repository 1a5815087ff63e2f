"""Keeps the state of the ranks' widgets in the kernel, where a reloaded page asks for it.

A rank could not answer in their place: it may be busy, or gone.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from ipywidgets.widgets.widget import Widget, _put_buffers

from nbdist.widget_internals import instances

_MODEL = ("_model_name", "_model_module", "_model_module_version")


class StandIn(Widget):
    """Holds one widget's state. That is only ever replaced, so any thread may use it."""

    def __init__(self, comm: Any) -> None:
        self.state: dict[str, Any] = {}
        super().__init__(comm=comm)

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> dict[str, Any]:
        return self.state

    def notify_change(self, change: Any) -> None:
        if change["name"] not in _MODEL:  # Those come from the rank, and need not be sent.
            super().notify_change(change)


def follow(kind: str, content: Mapping[str, Any], buffers: Sequence[Any]) -> None:
    """Take in a message that is on its way between a rank and the browser."""
    widget, data = instances().get(content["comm_id"]), content.get("data", {})
    if not isinstance(widget, StandIn):
        return
    if kind == "comm_close":
        del instances()[content["comm_id"]]
    elif kind == "comm_open" or data.get("method") == "update":
        changes = copy.deepcopy(data["state"]) if buffers else data["state"]
        _put_buffers(changes, data.get("buffer_paths", ()), [bytes(each) for each in buffers])
        widget.state = widget.state | changes
        for name in changes.keys() & _MODEL:
            widget.set_trait(name, changes[name])


def answer(request: dict[str, Any]) -> bool:
    """Send the browser a widget's state, if it is one that is kept here."""
    if isinstance(widget := instances().get(request["comm_id"]), StandIn):
        widget.send_state()
    return isinstance(widget, StandIn)
