"""What can stand between a client and its server: a relay that breaks calls, and a web server that is not weirgate."""

import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived
from h2.exceptions import ProtocolError

from servers import Server

AnyListener = TypeVar("AnyListener", bound="Listener")


class Listener:
    """A loopback port, with a thread for each connection. It is started by `with`."""

    def __init__(self, scheme: str = "http") -> None:
        self._port = socket.create_server(("127.0.0.1", 0))
        self._connections: list[socket.socket] = []
        self.address = f"127.0.0.1:{self._port.getsockname()[1]}"
        self.url = f"{scheme}://{self.address}"

    def __enter__(self: AnyListener) -> AnyListener:
        _on_a_thread(self._accept)
        return self

    def __exit__(self, *exception: object) -> None:
        self.die()
        for connection in [self._port, *self._connections]:
            connection.close()

    def die(self) -> None:
        """Refuses new connections, and ends those that it has."""
        _hang_up(self._port)
        self.end_connections()

    def end_connections(self) -> None:
        _hang_up(*self._connections)

    def _accept(self) -> None:
        while True:
            connection, _ = self._port.accept()
            self._connections.append(connection)
            _on_a_thread(self._serve, connection)

    def _serve(self, connection: socket.socket) -> None:
        raise NotImplementedError


class Relay(Listener):
    """A way to a server, which has a fault where the bytes `at` would pass in either direction.

    With the fault `cut` it ends that connection, each time. With `die` it ends all, and takes no more. With `freeze` it
    passes nothing more until it is thawed.
    """

    def __init__(self, server: Server, fault: Literal["cut", "die", "freeze"], *, at: bytes) -> None:
        super().__init__()
        self._server, self._fault = server, fault
        self._marker: bytes | None = at
        self._is_frozen = False
        self.faults = 0

    def thaw(self) -> None:
        """Ends the frozen connections, and has no more faults."""
        self._marker = None
        self._is_frozen = False
        self.end_connections()

    def _serve(self, connection: socket.socket) -> None:
        upstream = socket.create_connection(("127.0.0.1", self._server.port))
        self._connections.append(upstream)
        _on_a_thread(self._pass_on, upstream, connection)
        self._pass_on(connection, upstream)

    def _pass_on(self, source: socket.socket, sink: socket.socket) -> None:
        tail = b""
        while data := source.recv(1 << 16):
            if self._marker and self._marker in tail + data:
                self.faults += 1
                if self._fault == "freeze":
                    self._is_frozen = True
                elif self._fault == "die":
                    self.die()
                else:
                    break
            if self._is_frozen:
                return
            sink.sendall(data)
            tail = data[-64:]
        _hang_up(source, sink)


class WebServer(Listener):
    """An HTTP/2 server that answers every request with a page and one status, as a proxy with no route does."""

    def __init__(self, status: int, certificate: Path | None = None) -> None:
        super().__init__("https" if certificate else "http")
        self._status, self._certificate = status, certificate
        # The headers of each request.
        self.requests: list[dict[str, str]] = []

    def _serve(self, connection: socket.socket) -> None:
        if self._certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._certificate, self._certificate.with_suffix(".key"))
            context.set_alpn_protocols(["h2"])
            connection = context.wrap_socket(connection, server_side=True)
            self._connections.append(connection)
        http = H2Connection(H2Configuration(client_side=False))
        http.initiate_connection()
        while data := connection.recv(1 << 16):
            for event in http.receive_data(data):
                if isinstance(event, RequestReceived):
                    self.requests.append({name.decode(): value.decode() for name, value in event.headers})
                    http.send_headers(event.stream_id, [(":status", str(self._status)), ("content-type", "text/html")])
                    http.send_data(event.stream_id, b"<html>a page of the proxy's own</html>", end_stream=True)
            connection.sendall(http.data_to_send())


class OldWebServer(Listener):
    """A server that speaks only HTTP/1.1, and so refuses whatever a client sends."""

    def _serve(self, connection: socket.socket) -> None:
        connection.recv(1 << 16)
        connection.sendall(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        connection.shutdown(socket.SHUT_WR)


def _on_a_thread(function: Callable[..., None], *arguments: object) -> None:
    def run_until_hung_up_on() -> None:
        with suppress(OSError, ProtocolError):
            function(*arguments)

    threading.Thread(target=run_until_hung_up_on, daemon=True).start()


def _hang_up(*connections: socket.socket) -> None:
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
