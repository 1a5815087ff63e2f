"""Carries the messages of a rank's own widgets to the browser and back."""

from functools import partial
from typing import Any

import comm

from nbdist.client.session import Session
from nbdist.protocol.requests import Comm


def connect(shell: Any, session: Session) -> None:
    kernel = getattr(shell, "kernel", None)
    if kernel is not None:
        session.on_comm = partial(_to_browser, kernel, kernel.get_parent(), session)


def _to_browser(kernel: Any, parent: Any, session: Session, message: Comm, buffers: Any) -> None:
    engine, kind, content = message.engine, message.kind, message.content
    manager = comm.get_comm_manager()
    if kind == "comm_open":
        stand_in = comm.create_comm(
            target_name=content["target_name"], comm_id=content["comm_id"], primary=False
        )
        stand_in.on_msg(partial(_to_rank, session, engine))
        stand_in.on_close(partial(_to_rank, session, engine))
        manager.register_comm(stand_in)
    elif content["comm_id"] not in manager.comms:  # It is another notebook's.
        return
    elif kind == "comm_close":
        manager.comms.pop(content["comm_id"], None)
    kernel.session.send(
        kernel.iopub_socket,
        kind,
        content,
        parent=parent,
        metadata=message.metadata,
        buffers=buffers,
    )


def _to_rank(session: Session, engine: str, message: Any) -> None:
    relayed = Comm(engine, message["msg_type"], message["content"], message["metadata"])
    session.send_comm(relayed, message["buffers"])
