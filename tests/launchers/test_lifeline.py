import zmq

from nbdist.agent.lifeline import Lifeline
from nbdist.coordinator import events
from nbdist.coordinator.sockets import Authenticator, HostServer
from nbdist.protocol import channel, control
from tests.support.leaks import wait_until


def test_a_remote_agent_connects_once_and_is_heard(monkeypatch):
    """Of two connections under one name, the coordinator may keep the one that was given up."""
    connected, connect = [], zmq.Socket.connect
    monkeypatch.setattr(zmq.Socket, "connect", lambda *a: (connected.append(a[1]), connect(*a)))
    guard = Authenticator()
    server = HostServer(guard, events.LauncherTraits())
    url = f"tcp://127.0.0.1:{server.port}"
    lifeline = Lifeline(control.AgentConfig([url], server.key, "far"), url)
    socket = lifeline.connect()
    try:
        channel.send(socket, control.Heartbeat())
        heard = wait_until(lambda: guard.answer() or [*server.receive_control()])
        assert heard == [events.FromHost("far", control.Heartbeat())]
        assert connected.count(url) == 1
    finally:
        socket.context.destroy()
        guard.context.destroy()
