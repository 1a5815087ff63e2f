"""How the commands of one job find each other, when the user starts one on each node.

One command is the leader, whose coordinator listens at the rendezvous. Each other one is a
follower, which sends a Join there. These messages are JSON, since the versions are not yet known
to agree, and travel over CurveZMQ with the key from the user's key file.
"""

import hashlib
import json
import os
import secrets
import shlex
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from zmq.utils import z85

from nbdist import __version__, interfaces
from nbdist.protocol import registry
from nbdist.protocol.options import Rendezvous
from nbdist.ranksets import BadOption

_MIN_KEY_CHARACTERS = 32


@dataclass(frozen=True)
class Join:
    """A node's request for a place in the job."""

    run_id: str
    nnodes: int
    node_rank: int | None
    ranks: int | None
    address: str | None  # At which its ranks are reached, if the user has named one,
    interface: str  # and the interface that has it, if any does.
    hostname: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)

    @classmethod
    def of(cls, rendezvous: Rendezvous) -> Self:
        """Describe this node."""
        named = rendezvous.local_addr
        try:
            address = socket.gethostbyname(named) if named else None
        except (OSError, UnicodeError):
            raise BadOption(f"--local-addr {named}: give an IPv4 address of this host.") from None
        place = rendezvous.run_id, rendezvous.nnodes, rendezvous.node_rank, rendezvous.ranks
        return cls(*place, address, interfaces.name_of(address or ""))


def versions() -> dict[str, str]:
    """Give the versions that must agree before anything is unpickled."""
    return {"Python": "{}.{}".format(*sys.version_info), "nbdist": __version__}


def request(join: Join) -> bytes:
    """Encode a Join. The leader answers with objects that have these keys:

    refused         Why it has no place.
    agent, port     The fields of its AgentConfig, and the port of the control channel.
    ended, told     A Farewell's fields, or null for a restart; whether its agent was told to end.
    (none)          The leader only tests the connection.
    """
    fields = {"versions": versions(), "hostname": join.hostname, "join": asdict(join)}
    return json.dumps(fields).encode()


def key_file() -> Path:
    named = os.environ.get("NBDIST_KEY_FILE")
    return Path(named).expanduser().absolute() if named else registry.home().parent / "key"


def read_key(file: Path) -> str | None:
    """Give the CurveZMQ key that a key file stands for, or None if there is no such file."""
    try:
        with suppress(OSError):
            os.listdir(file.parent)  # Or NFS would remember for a minute that it was missing.
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as opened:
            status, data = os.fstat(opened.fileno()), opened.read(2**16) or b""
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unusable(file, f"cannot be read ({error.strerror})") from None
    if status.st_uid != os.geteuid():
        raise _unusable(file, "belongs to another user")
    if status.st_mode & 0o077:
        raise BadOption(
            f"The key file {file} is open to other users, who could run code as you with it. "
            f"Run `chmod 600 {shlex.quote(str(file))}`, or delete it to get a new key."
        )
    text = "".join(data.decode("utf-8-sig", "surrogateescape").split())
    if len(text) < _MIN_KEY_CHARACTERS:
        raise BadOption(
            f"The key file {file} holds {len(text)} characters, and a key needs "
            f"{_MIN_KEY_CHARACTERS} random ones. Delete it, and the leading node makes one."
        )
    return z85.encode(hashlib.sha256(text.encode(errors="surrogateescape")).digest()).decode()


def ensure_key(file: Path) -> str:
    """Read a key file, which is made if it is missing. Of several makers at once, one wins."""
    if key := read_key(file):
        return key
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, prefix=".key-") as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, file)
    except OSError as error:
        raise _unusable(file, f"cannot be made ({error.strerror})") from None
    if key := read_key(file):
        return key
    raise _unusable(file, "is a link that leads nowhere")


def _unusable(file: Path, why: str) -> BadOption:
    return BadOption(f"The key file {file} {why}. Name one of your own with NBDIST_KEY_FILE.")
