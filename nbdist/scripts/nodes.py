"""Which command leads a job that has one on each node, and what each of the others does."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from nbdist import interfaces, spawn
from nbdist.errors import StartError
from nbdist.protocol import channel, joining
from nbdist.protocol.options import Rendezvous
from nbdist.protocol.requests import Farewell
from nbdist.ranksets import BadOption

_POLL_SECONDS = 0.05
_KEY_SECONDS = 3.0  # For a shared file system to show the key that the leader has just made.
_REJOIN_SECONDS = 30.0  # In a restart the leader listens again at once.
_WORD_SECONDS = 30.0  # For the leader to notice that an agent has died, and say what follows.
_LAST_WORD_SECONDS = 2.0
_TOLD_SECONDS = 10.0  # For an agent that was told to end.
_leads: dict[int, socket.socket] = {}  # By port. Each is held until this process ends.


def leads(rendezvous: Rendezvous) -> bool:
    """Say whether this command is the leader. Of several on one machine, the first to ask is."""
    if rendezvous.nnodes == 1 or rendezvous.node_rank is not None:
        return not rendezvous.node_rank
    if rendezvous.is_host is not None:
        return rendezvous.is_host
    if rendezvous.port not in _leads and interfaces.is_this_host(rendezvous.host):
        claim = socket.socket(socket.AF_UNIX)
        try:  # An abstract name has the scope of a port, and goes with its process.
            claim.bind(f"\0nbdist-leader-{os.geteuid()}-{rendezvous.port}")
            _leads[rendezvous.port] = claim
        except OSError:
            claim.close()
    return rendezvous.port in _leads


def follow(
    rendezvous: Rendezvous, env: Mapping[str, str], handled: Iterable[signal.Signals]
) -> int:
    """Run this node's ranks until the job ends, and give its exit code. Main thread only.

    `env` is added to this process's environment. The leader's last words, or why there are none,
    go to standard error. The `handled` signals are passed on.
    """
    with _signals(handled) as signals:
        try:
            follower = _Follower(rendezvous, env, signals)
            patience = rendezvous.timeout
            while (farewell := follower.serve(patience)) is None:
                patience = _REJOIN_SECONDS
        except (StartError, BadOption) as error:
            farewell = Farewell(1, str(error))
    if farewell.text:
        print(farewell.text, file=sys.stderr, flush=True)
    return farewell.code


class _Follower:
    """Joins the leader, and runs an agent for it."""

    def __init__(self, rendezvous: Rendezvous, env: Mapping[str, str], signals: list[int]) -> None:
        self._rendezvous, self._env = rendezvous, dict(env)
        self._signals = signals
        self._join = joining.Join.of(rendezvous)
        self._where = f"{rendezvous.host}:{rendezvous.port}"
        self._file = joining.key_file()
        joining.read_key(self._file)  # A file that cannot serve is refused before any wait.

    def serve(self, patience: float) -> Farewell | None:
        """Take part in one launch. Gives None if the leader wants to launch again."""
        deadline, rebuffs = time.monotonic() + patience, 0
        while rebuffs < 3:  # Once, it may have been an earlier job's leader that was just ending.
            while (address := self._find_leader()) is None:
                if time.monotonic() > deadline:
                    raise StartError(self._nobody(patience))
                self._pause()
            with _Line(f"tcp://{address}:{self._rendezvous.port}", self._key()) as line:
                line.send(joining.request(self._join))
                while not (answer := line.hear()) and not line.is_cut:
                    if time.monotonic() > deadline + _KEY_SECONDS:
                        raise StartError(self._nobody(patience))
                    self._pause(line)
                if "agent" in answer:
                    config = answer["agent"] | {"urls": [f"tcp://{address}:{answer['port']}"]}
                    return self._supervise(line, config)
                if answer:
                    raise StartError(answer["refused"])
                rebuffs += not line.was_admitted
        raise StartError(
            f"The leading node at {self._where} has another key than {self._join.hostname} has in "
            f"{self._file}. Copy its key file here, or name the copy with NBDIST_KEY_FILE."
        )

    def _find_leader(self) -> str | None:
        """Give the leader's address once it listens. A proxy before it may accept sooner."""
        with suppress(OSError), socket.socket() as probe:
            probe.settimeout(2)
            probe.connect((self._rendezvous.host, self._rendezvous.port))
            if probe.recv(1) == b"\xff":  # How ZeroMQ's greeting begins.
                return probe.getpeername()[0]
        return None

    def _key(self) -> str:
        deadline = time.monotonic() + _KEY_SECONDS
        while (key := joining.read_key(self._file)) is None:
            if time.monotonic() > deadline:
                raise StartError(
                    f"{self._join.hostname} has no key file at {self._file}, so the leading node "
                    f"at {self._where} would refuse it. Copy that node's key file here, with mode "
                    "600, or name the copy with NBDIST_KEY_FILE."
                )
            self._pause()
        return key

    def _supervise(self, line: "_Line", config: dict[str, Any]) -> Farewell | None:
        """Run the agent to its end, and give what the leader says of that."""
        ours, theirs = Pipe()
        with theirs:
            agent = subprocess.Popen(
                spawn.command("nbdist.agent"),
                stdin=subprocess.PIPE,
                env=os.environ | self._env,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            config |= {"env": self._env, "follower": theirs.fileno()}
        with agent, ours:  # The agent ends when `ours` closes, and is waited for.
            assert agent.stdin is not None
            with suppress(BrokenPipeError), agent.stdin:
                agent.stdin.write(f"{json.dumps(config)}\n".encode())
            word = self._relay(line, agent, ours)
        was_killed = agent.returncode < 0
        deadline = time.monotonic() + (_WORD_SECONDS if was_killed else _LAST_WORD_SECONDS)
        while not (word := word or line.hear()) and not line.is_cut:
            if time.monotonic() > deadline:
                break
            self._pause(line)
        if not word or not word["ended"]:
            self._check_signals()
        if not word:
            raise StartError(
                f"{self._join.hostname} has lost the leading node at {self._where}, and has ended "
                "its ranks. The command there may say why."
            )
        return word["ended"] and Farewell(*word["ended"])

    def _relay(self, line: "_Line", agent: subprocess.Popen, pipe: Connection) -> dict[str, Any]:
        """Pass on signals while the agent runs. Gives the leader's word, if it came."""
        word: dict[str, Any] = {}
        passed, deadline = 0, float("inf")
        with suppress(EOFError, OSError):
            while time.monotonic() < deadline:
                if pipe.poll(_POLL_SECONDS):  # The agent never writes, so it has ended.
                    break
                for number in self._signals[passed:]:
                    if number == signal.SIGINT and passed:
                        agent.send_signal(signal.SIGHUP)  # Which ends it at once.
                    else:
                        pipe.send(number)
                    passed += 1
                if not word and (word := line.hear()):
                    deadline = time.monotonic() + (_TOLD_SECONDS if word["told"] else 0)
        return word

    def _pause(self, line: "_Line | None" = None) -> None:
        self._check_signals()
        if line is None:
            time.sleep(2 * _POLL_SECONDS)
        else:
            line.wait()

    def _check_signals(self) -> None:
        if self._signals:
            name = signal.Signals(self._signals[0]).name
            raise StartError(f"The command on {self._join.hostname} was ended by {name}.")

    def _nobody(self, seconds: float) -> str:
        return (
            f"No leading node answered at {self._where} in {seconds:g} s. Check that the command "
            "runs there, and that no firewall or other program has that port."
        )


class _Line:
    """One connection to the leader's rendezvous, which is never made again."""

    def __init__(self, url: str, key: str) -> None:
        self.was_admitted = self.is_cut = False
        self._socket = channel.dealer(key, uuid.uuid4().hex)
        self._socket.linger = 0
        wanted = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        self._events = self._socket.get_monitor_socket(wanted)
        self._socket.connect(url)

    def __enter__(self) -> "_Line":
        return self

    def __exit__(self, *exception: object) -> None:
        self._socket.context.destroy(linger=0)

    def send(self, request: bytes) -> None:
        self._socket.send(request)

    def wait(self) -> None:
        self._socket.poll(int(_POLL_SECONDS * 1000))

    def hear(self) -> dict[str, Any]:
        """Give the next answer, or an empty one. All that was sent is heard before `is_cut`."""
        while self._events.poll(0):
            if recv_monitor_message(self._events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.was_admitted = True
            else:
                self.is_cut = True
        answers = (json.loads(text) for (text,) in channel.arrivals(self._socket))
        return next(filter(None, answers), {})


@contextmanager
def _signals(handled: Iterable[signal.Signals]) -> Iterator[list[int]]:
    """Collect the signals that end a command, but for those that it was started to ignore."""
    heard: list[int] = []
    earlier = {
        number: signal.signal(number, lambda number, _: heard.append(number))
        for number in handled
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield heard
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
