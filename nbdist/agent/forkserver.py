"""Imports torch once, forks each rank from that, and reports their exits.

It must never start a thread, a ZeroMQ context or CUDA: none of them survives a fork.
"""

import gc
import os
import select
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from nbdist import gc_pause, logs
from nbdist.agent import dumps, folders, identity, processes
from nbdist.logs import log
from nbdist.protocol.control import (
    AgentConfig,
    Ask,
    Exited,
    GetStack,
    Kill,
    LaunchedTask,
    Reply,
    Signalled,
    Spawn,
    Stack,
)

_DUMP_SECONDS = 0.3
_QUIET_SECONDS = 1.0  # By then the first ranks have started, and have no rival for the cores.


def serve(pipe: Connection, config: AgentConfig, task: LaunchedTask | None, folder: Path) -> None:
    log_folder = Path(config.logs or folder)
    logs.start(log_folder / f"forkserver-{config.name}.log")
    with _frozen():
        from nbdist.agent import inventory
        from nbdist.rank import bootstrap

        bootstrap.preload()
    url, direct = pipe.recv()  # Meanwhile the agent has found its way to the coordinator.
    pipe.send(inventory.take(direct, task, folder))
    log.info("Process %d has imported torch.", os.getpid())
    exits = processes.watch_signals(signal.SIGCHLD, signal.SIGTERM)
    ranks: dict[str, int] = {}

    # Under MPI a fork server has one rank, once. So has a script that nothing restarts.
    forks_again = config.launcher != "mpi"

    def spawn(order: Spawn) -> None:
        nonlocal forks_again
        if order.script is not None and not (order.script.restarts or order.script.max_attempt):
            forks_again = False

        def run() -> None:
            pipe.close()
            logs.start(log_folder / f"rank{order.rank}.log")
            if config.launcher == "mpi":
                identity.join_mpi(order, folder)
            dumps.enable(folder / f"{order.engine}.stack")
            bootstrap.run(order, url, config.key, folder)

        ranks[order.engine] = processes.fork(run, folder / f"{order.engine}.out")
        log.info("Forked %s as process %d.", order.engine, ranks[order.engine])

    def report_exits() -> None:
        if signal.SIGTERM in os.read(exits, 1024):  # The ranks would end with this process.
            pipe.send(Signalled())
        codes = processes.reap()
        for engine, pid in [item for item in ranks.items() if item[1] in codes]:
            del ranks[engine]
            log.info("%s has ended with code %d.", engine, codes[pid])
            processes.kill_group(pid)
            pipe.send(_exit_report(engine, codes[pid], folder))

    def obey(order: object) -> None:
        match order:
            case Spawn():
                spawn(order)
            case Kill(engine) if engine in ranks:
                processes.kill_descendants(ranks[engine])
                os.kill(ranks[engine], signal.SIGKILL)
            case Ask(ticket, GetStack(engines)):
                known = {engine: ranks[engine] for engine in engines if engine in ranks}
                pipe.send(Reply(ticket, _stacks(known, folder)))

    def attend(seconds: float | None, held: list[object] | None = None) -> bool:
        """Deal with one event, if one comes. With `held`, a fork and all after it wait there."""
        ready = select.select([pipe.fileno(), exits], [], [], seconds)[0]
        if exits in ready:
            report_exits()
        elif ready:
            order = pipe.recv()
            if held is not None and (held or isinstance(order, Spawn)):
                held.append(order)
            else:
                obey(order)
        return bool(ready)

    def load_compiler() -> None:
        """It takes seconds, in which ranks may die. None can be forked from half an import."""
        held: list[object] = []

        def between_modules() -> None:
            with suppress(EOFError, OSError):  # The loop below meets it again.
                attend(0, held)

        with _frozen():
            bootstrap.preload_compiler(between_modules)
        for order in held:
            obey(order)

    with suppress(EOFError, OSError):
        while attend(_QUIET_SECONDS) or not ranks:
            continue
        if forks_again:
            load_compiler()
        while True:
            attend(None)
    # The agent was killed, so its last duties fall to us.
    processes.end_descendants()
    folders.remove(folder)


@contextmanager
def _frozen() -> Iterator[None]:
    """For imports. They make almost no garbage, and collecting takes a tenth of their time."""
    with gc_pause.paused():
        yield
        gc.freeze()  # Or each rank's first collection would copy every shared page.


def _exit_report(engine: str, code: int, folder: Path) -> Exited:
    output, stack = folder / f"{engine}.out", folder / f"{engine}.stack"
    report = Exited(engine, code, processes.tail(output), dumps.crash_in(stack))
    for file in (output, stack):
        file.unlink(missing_ok=True)
    return report


def _stacks(ranks: dict[str, int], folder: Path) -> dict[str, Stack | None]:
    files = {engine: folder / f"{engine}.stack" for engine in ranks}
    for engine, pid in ranks.items():
        if files[engine].exists():  # Until then the signal would end it.
            os.truncate(files[engine], 0)
            os.kill(pid, dumps.SIGNAL)
    time.sleep(_DUMP_SECONDS)  # A dump has no closing mark, and a stopped rank writes none.
    return {engine: dumps.stack_in(file) for engine, file in files.items()}
