"""ipyparallel's controller, cut down to what carries tasks and output."""

import json
import os
import secrets
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nbdist.agent import network, processes
from nbdist.protocol.control import AgentConfig, ControllerReady

_PORTS = 16


def serve(pipe: Connection, config: AgentConfig, folder: Path) -> None:
    from ipyparallel.controller.app import IPController

    assert config.controller_ip is not None
    # The controller picks ports well before it binds them, and another could take one between.
    holders = [network.reserve_port("") for _ in range(_PORTS)]
    ports = [holder.getsockname()[1] for holder in holders]
    if sys.platform != "linux":  # Elsewhere a reserved port cannot be bound again.
        for holder in holders:
            holder.close()
    os.environ["IPYTHONDIR"] = str(folder / "ipython")

    class Controller(IPController):
        def bind(self, socket: Any, url: str) -> Any:
            """Registration has one port for both sides, and every interface includes loopback."""
            if self.engine_ip != "0.0.0.0" or url != self.client_url("registration"):
                return super().bind(socket, url)

    app = Controller.instance()
    # With Curve it would drop the signing key, and every kernel would log that it is insecure.
    app.config.Session.key = secrets.token_hex(16).encode()
    app.initialize(
        [
            f"--profile-dir={folder / 'controller'}",
            f"--IPController.engine_ip={config.controller_ip}",
            "--IPController.client_ip=127.0.0.1",
            "--location=127.0.0.1",
            *(f"--IPController.ports={port}" for port in ports),
            *(f"--IPController.engine_ports={port}" for port in config.controller_ports),
            "--IPController.enable_curve=True",
            "--IPController.broadcast_scheduler_depth=0",
            # Nothing waits for the hub's heartbeat, and only our monitor decides who is alive.
            "--ping=3000",
            "--HeartMonitor.max_heartmonitor_misses=1000000000",
            "--nodb",
            "--usethreads",
            "--scheme=none",
            "--log-level=ERROR",
        ]
    )
    for topic in (b"in", b"out", b"iopub"):  # The hub would keep a note of every task for ever.
        app.hub.monitor_handlers[topic] = lambda *_: None
    files = (Path(app.profile_dir.security_dir, name) for name in _connection_files(app))
    pipe.send(ControllerReady(*(json.loads(file.read_text()) for file in files)))
    app.loop.add_callback(threading.Thread(target=_end_with_agent, args=[pipe], daemon=True).start)
    app.start()


def _connection_files(app: object) -> tuple[str, str]:
    return app.client_json_file, app.engine_json_file  # type: ignore[attr-defined]


def _end_with_agent(pipe: Connection) -> None:
    with suppress(EOFError, OSError):
        pipe.recv()
    processes.kill_group(os.getpid())
