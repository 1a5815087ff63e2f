"""Only the owner gets in. Each attempt is on a cluster that the test has started."""

import json
import os
import subprocess
import sys

import psutil
import pytest

import nbdist
from nbdist import logs
from nbdist.protocol import channel, registry

NOBODY = 65534
# It imports first, since this Python may be in a folder that the other user cannot read.
VISITOR = """
import contextlib, itertools, json, os, pickle, sys, zmq
from zmq.utils.monitor import recv_monitor_message
from nbdist.protocol import requests
given, seen = json.load(sys.stdin), {}
if given["user"] is not None:
    os.setgroups([]); os.setgid(given["user"]); os.setuid(given["user"])
seen["files"] = [path for path in given["files"] if os.access(path, os.R_OK)]
context, kept = zmq.Context(), []
for (port, public), kind in itertools.product(given["ports"].items(), (zmq.DEALER, zmq.PUB)):
    socket = context.socket(kind)
    socket.curve_serverkey = public.encode()
    secret = given["key"].encode() if given["key"] else zmq.curve_keypair()[1]
    socket.curve_secretkey, socket.curve_publickey = secret, zmq.curve_public(secret)
    watch, event = socket.get_monitor_socket(), ""
    kept += [socket, watch]
    socket.connect(f"tcp://127.0.0.1:{port}")
    if not given["key"]:
        with contextlib.suppress(zmq.Again):  # Once it has been refused, a send would block.
            socket.send(pickle.dumps((1, requests.Stop())), zmq.NOBLOCK)
    while not event.startswith("HANDSHAKE"):
        event = zmq.Event(recv_monitor_message(watch)["event"]).name
    if event != "HANDSHAKE_FAILED_NO_DETAIL":  # That is for the wrong kind of socket.
        seen[port] = event
print(json.dumps(seen), flush=True)
os._exit(0)
"""


def visit(ports, user=None, key=None, files=()):
    given = {"ports": ports, "user": user, "key": key, "files": files}
    command = [sys.executable, "-c", VISITOR]
    return json.loads(
        subprocess.check_output(command, input=json.dumps(given).encode(), timeout=60)
    )


@pytest.fixture(scope="module")
def cluster():
    with nbdist.start(1, device="cpu", name="private") as cluster:
        cluster.detach()
    return lambda: nbdist.attach("private")


@pytest.mark.parametrize("user", [None, NOBODY], ids=["the same user", "another user"])
@pytest.mark.slow
def test_the_address_and_the_public_key_are_not_enough(cluster, user):
    if user is not None and os.geteuid() != 0:
        pytest.skip("needs root, to become another user")
    folder = registry.folder_of("private")
    record = registry.read(folder)
    os.chmod(registry.home().parent, 0o755)  # As a home folder may be.
    with cluster() as owner:
        (ranks_key,) = owner.call(lambda: sys.modules["IPython"].get_ipython().kernel.session.key)
        public = channel.public_half(ranks_key.decode()).decode()
        listening = psutil.Process(record.pid).net_connections("tcp")
        ports = {c.laddr.port for c in listening if c.status == psutil.CONN_LISTEN}
        ports = dict.fromkeys(ports, public) | {record.port: record.public_key}
        files = [str(path) for path in (folder.parent, folder, *folder.iterdir())]
        seen = visit(ports, user, files=files)
        assert seen.pop("files") == (files if user is None else [])
        assert list(seen.values()) == ["HANDSHAKE_FAILED_AUTH"] * 4
        assert owner.call(int) == [0]
    assert "which lacks the key" in "".join(logs.merged(folder))


def test_the_key_is_enough(cluster):
    folder = registry.folder_of("private")
    record = registry.read(folder)
    seen = visit({record.port: record.public_key}, key=registry.key_in(folder))
    assert seen[str(record.port)] == "HANDSHAKE_SUCCEEDED"
