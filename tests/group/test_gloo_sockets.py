import errno
import socket

import pytest

from nbdist.group.transports import gloo_sockets


@pytest.mark.parametrize("as_on_macos", [False, True])
def test_a_listeners_connections_are_found_and_released(as_on_macos, monkeypatch):
    def getsockopt(self, level, option, read=socket.socket.getsockopt):
        if as_on_macos and option == socket.SO_ACCEPTCONN:
            raise OSError(errno.ENOPROTOOPT, "Protocol not available")
        return read(self, level, option)

    monkeypatch.setattr(socket.socket, "getsockopt", getsockopt)
    before = gloo_sockets.listeners()
    with (
        socket.socket(),
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()),
        server.accept()[0] as accepted,
    ):
        found = gloo_sockets.listeners() - before
        assert found == {server.getsockname()}
        gloo_sockets.cut(found)
        assert accepted.recv(1) == b""
