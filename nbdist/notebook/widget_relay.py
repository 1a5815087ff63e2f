"""Carries the messages of a rank's own widgets to the browser and back."""

from functools import partial
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbdist.client.session import Session
from nbdist.protocol.requests import Comm

_WIDGET = "jupyter.widget"


def connect(shell: InteractiveShell, session: Session) -> None:
    kernel = getattr(shell, "kernel", None)
    if kernel is not None:
        session.on_comm = partial(_to_browser, kernel, kernel.get_parent(), session)


def _to_browser(kernel: Any, parent: Any, session: Session, message: Comm, buffers: Any) -> None:
    # Not the `comm` package's: older kernels do not use it, and ipywidgets 7 refuses its class.
    from ipykernel.comm import Comm as KernelComm

    from nbdist.notebook.display import stand_ins  # ipywidgets is slow to import.

    engine, kind, content = message.engine, message.kind, message.content
    manager, name = kernel.comm_manager, content["comm_id"]
    if kind == "comm_open":
        own = KernelComm(target_name=content["target_name"], comm_id=name, primary=False)
        if content["target_name"] == _WIDGET:
            stand_ins.StandIn(own)
        own.on_msg(partial(_to_rank, session, engine))
        own.on_close(partial(_to_rank, session, engine))
        manager.register_comm(own)
    elif name not in manager.comms:  # It is another notebook's.
        return
    elif kind == "comm_close":
        manager.comms.pop(name, None)
    stand_ins.follow(kind, content, buffers)
    kernel.session.send(
        kernel.iopub_socket,
        kind,
        content,
        parent=parent,
        metadata=message.metadata,
        buffers=buffers,
    )


def _to_rank(session: Session, engine: str, message: Any) -> None:
    from nbdist.notebook.display import stand_ins

    kind, content, buffers = message["msg_type"], message["content"], message["buffers"]
    if content.get("data", {}).get("method") == "request_state" and stand_ins.answer(content):
        return
    stand_ins.follow(kind, content, buffers)
    session.tell(Comm(engine, kind, content, message["metadata"]), buffers)
