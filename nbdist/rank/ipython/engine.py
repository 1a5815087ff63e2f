"""The engine: every private name of ipyparallel's and ipykernel's that a rank touches."""

import importlib
import json
import pickle
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import ipyparallel.engine.app
from ipyparallel.engine.app import IPEngine
from ipyparallel.engine.kernel import IPythonParallelKernel
from traitlets.config import Config

from nbdist.protocol import channel
from nbdist.protocol.control import Spawn
from nbdist.protocol.tasks import MESSAGE_TYPE, Output
from nbdist.protocol.work import Frames
from nbdist.rank.ipython.event_loop import EventLoop
from nbdist.rank.ipython.output import Output as RankOutput
from nbdist.rank.ipython.shell import RankShell

_DISPLAYS = ("display_data", "update_display_data", "execute_result", "clear_output")
_COMMS = ("comm_open", "comm_msg", "comm_close")


class Engine(NamedTuple):
    """What a rank uses of its engine."""

    shell: RankShell
    loop: EventLoop
    publish: Callable[..., None]  # Sends a message, and any frames, behind all output so far.


def preload() -> None:
    # A kernel imports debugpy if it can, which is slow, and no front end could reach it here.
    sys.modules["debugpy"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("ipykernel.debugger")
    finally:
        del sys.modules["debugpy"]
    for name in (
        "IPython.core.completerlib",
        "IPython.core.logger",
        "IPython.core.oinspect",
        "IPython.extensions.storemagic",
        "IPython.lib.pretty",
        "importlib.resources.readers",
        "tornado.platform.asyncio",
    ):
        importlib.import_module(name)


def start(order: Spawn, url: str, key: str, folder: Path, output: RankOutput) -> Engine:
    """Start this process's engine. It runs only when the main thread is lent to its loop."""

    class Kernel(IPythonParallelKernel):
        def __init__(self, **traits: Any) -> None:
            if order.script is not None:  # IPython's own only stands in for a module.
                main = ModuleType("__main__")
                traits |= {"user_module": main, "user_ns": vars(main)}
            super().__init__(shell_class=RankShell, **traits)
            self.shell_handlers["comm_msg"] = self._handle_widget_event
            self._send = self.session.send
            self.session.send = self._divert

        def _handle_widget_event(self, stream: Any, ident: Any, request: dict[str, Any]) -> None:
            with output.in_cell_of(request["content"]["comm_id"]):
                self.comm_manager.comm_msg(stream, ident, request)

        def publish(self, message: object, frames: Frames = ()) -> None:
            buffers = [pickle.dumps(message), *frames]
            content = {"output_of": message.task} if isinstance(message, Output) else {}
            self._send(self.iopub_socket, MESSAGE_TYPE, content, ident=b"nbdist", buffers=buffers)
            # It closes ended threads' pipes, and a script's main thread ends before its exit does.
            if isinstance(pipes := self.iopub_socket._event_pipes, dict):
                pipes.pop(threading.main_thread(), None)

        def _divert(self, stream: Any, message: Any, content: Any = None, **rest: Any) -> Any:
            """Send displays with the prints, so that they keep their order and their cell."""
            whole = isinstance(message, dict)
            kind = message["header"]["msg_type"] if whole else message
            if kind in _DISPLAYS:
                return output.display(kind, message["content"] if whole else content)
            if kind in _COMMS and output.widgets.hides(kind, content["comm_id"]):
                return None
            if kind == "comm_open":
                output.own(content["comm_id"])
            if kind == "comm_msg" and output.widgets.intercept(content):
                return None
            return self._send(stream, message, content, **rest)

        def _publish_status(self, *args: Any, **kwargs: Any) -> None:
            """Send nothing: no front end follows this kernel."""

        def pre_handler_hook(self) -> None:
            """Leaves SIGINT to our own handler."""

        def post_handler_hook(self) -> None:
            pass

    class Application(IPEngine):
        out_stream_factory = display_hook_factory = None  # The rank's own Output does their job.

        async def register_alone(self) -> None:
            """Take the reply that a hub would have sent. The coordinator knows its ranks."""
            content = {"status": "ok", "id": order.rank, "hb_period": 0}
            reply = self.session.serialize(self.session.msg("registration_reply", content))
            connect = self.init_connector()[0]
            self._abort_timeout = self.loop.call_later(0, lambda: None)  # 8.8 cancels this.

            def connect_if_served(socket: Any, address: str, **keys: Any) -> None:
                if urlsplit(address).port:
                    connect(socket, address, **keys)

            if (pending := self.complete_registration(reply, connect_if_served, str)) is not None:
                await pending

        def parse_command_line(self, argv: Any = None) -> None:
            """It has no command line, and building the parser takes milliseconds."""

        def start_heartbeat(self, *args: Any) -> None:
            """The rank's reports are its heartbeat."""

        def init_signal(self) -> None:
            pass

        def redirect_output(self, iopub_socket: Any) -> None:
            pass

        def init_crash_handler(self) -> None:
            pass

    ipyparallel.engine.app.Kernel = Kernel
    # A profile of its own, so that the user's start-up files do not run on every rank.
    profile = folder / f"profile{order.rank}"
    profile.mkdir(exist_ok=True)
    config = Config()
    config.ProfileDir.location = str(profile)
    config.BaseIPythonApplication.ipython_dir = str(folder)
    config.Application.log_level = "ERROR"
    config.HistoryManager.enabled = False
    config.Session.session = order.engine
    engine = Application.instance(
        config=config,
        connection_info_env=json.dumps(_connection(order, url, key)),
        curve_secretkey=key.encode(),
        curve_publickey=channel.public_half(key),
        enable_nanny=False,
    )
    engine.initialize()
    engine.loop.run_sync(engine.register_alone)
    kernel = engine.kernel
    kernel.set_parent([], kernel.session.msg(MESSAGE_TYPE), "shell")  # Output widgets need one.
    return Engine(kernel.shell, EventLoop(engine.loop.asyncio_loop), kernel.publish)


def _connection(order: Spawn, url: str, key: str) -> dict[str, Any]:
    """Give what a controller's file for engines holds. Nobody serves a socket on port 0."""
    host, (tasks, output) = urlsplit(url).hostname, order.ports
    unserved = dict.fromkeys(("registration", "task", "control", "hb_ping", "hb_pong"), 0)
    return unserved | {
        "interface": f"tcp://{host}",
        "location": host,
        "mux": tasks,
        "iopub": output,
        "broadcast": [0],
        "curve_serverkey": channel.public_half(key).decode(),
        "key": key,
        "signature_scheme": "hmac-sha256",
        "pack": "json",
        "unpack": "json",
    }
