"""HTTP/1.1 on kept-alive sockets.

http.client alone takes longer over a reply's headers than the server takes over a decode step, and
cannot place a body. This speaks just what attnd does: bodies with a Content-Length.
"""

from __future__ import annotations

import os
import random
import re
import socket
import ssl
import time
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from attnd import errors

Part = bytes | memoryview
_JOINED_BYTES = 1 << 18  # a smaller request is copied together, to go out in one packet
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)")
_RETRY_AFTER = re.compile(rb"\r\nretry-after: *(\d+)")


class Reply(NamedTuple):
    status: int
    head: bytes  # in lower case
    body: NDArray[np.uint8]


class Transport:
    """Any number of threads may share one; each call in flight has a connection of its own."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout: float | None,
        connect_timeout: float | None,
        retries: int,
        ssl_context: ssl.SSLContext | None,
    ) -> None:
        self._idle: list[socket.socket] = []
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError(f"url is {url!r}, but must look like http://host:8080")
        if api_key and not api_key.strip().isprintable():
            raise ValueError("api_key must be one line of printable text")
        secure = parts.scheme == "https"
        self._address = (parts.hostname, parts.port or (443 if secure else 80))
        self._prefix = parts.path.rstrip("/")
        self._headers = f"Host: {parts.netloc}\r\n"
        self._headers += f"Authorization: Bearer {api_key.strip()}\r\n" if api_key else ""
        self._tls = (ssl_context or ssl.create_default_context()) if secure else None
        self._timeout, self._connect_timeout, self._retries = timeout, connect_timeout, retries
        self._process = os.getpid()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    __del__ = close

    def request(
        self,
        method: str,
        path: str,
        body: Sequence[Part] = (),
        accept: str = "*/*",
        retry: bool = True,
    ) -> NDArray[np.uint8]:
        """Returns the body of a 200, and raises for anything else."""
        size = sum(map(len, body))
        head = (
            f"{method} {self._prefix}{path} HTTP/1.1\r\n"
            f"{self._headers}Accept: {accept}\r\nContent-Length: {size}\r\n\r\n"
        ).encode()
        parts = [b"".join((head, *body))] if size < _JOINED_BYTES else [head, *body]
        reply = self._exchange(parts)
        for attempt in range(self._retries if retry else 0):
            if reply.status != 503:
                break
            asked = _RETRY_AFTER.search(reply.head)
            backoff = max(0.1 * 2**attempt, int(asked[1]) if asked else 0)
            time.sleep(min(backoff, 10) * random.uniform(1, 1.25))
            reply = self._exchange(parts)
        if reply.status != 200:
            raise errors.from_reply(reply.status, reply.body.tobytes())
        return reply.body

    def _exchange(self, parts: Sequence[Part]) -> Reply:
        if self._process != os.getpid():  # a forked child must not share its parent's sockets
            self.close()
            self._process = os.getpid()
        try:
            return self._exchange_on(self._idle.pop(), parts)
        except (IndexError, ConnectionError, ssl.SSLEOFError):  # none idle, or the server closed it
            pass
        return self._exchange_on(self._connect(), parts)

    def _connect(self) -> socket.socket:
        try:
            connection = socket.create_connection(self._address, self._connect_timeout)
        except OSError as error:
            host, port = self._address
            raise ConnectionError(f"cannot reach attnd at {host} port {port}: {error}") from error
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            connection = self._tls.wrap_socket(connection, server_hostname=self._address[0])
        connection.settimeout(self._timeout)
        return connection

    def _exchange_on(self, connection: socket.socket, parts: Sequence[Part]) -> Reply:
        reusable = False
        try:
            for part in parts:
                connection.sendall(part)
            reply = _receive(connection)
            reusable = reply.status == 200 and b"\r\nconnection: close" not in reply.head
            return reply
        finally:
            if reusable:
                self._idle.append(connection)
            else:
                connection.close()


def _receive(connection: socket.socket) -> Reply:
    data = b""
    while (split := data.find(b"\r\n\r\n")) < 0:
        if not (more := connection.recv(1 << 16)):
            raise ConnectionResetError("the server closed the connection")
        data += more
        if not b"HTTP/1.".startswith(data[:7]):
            raise OSError(f"the server does not speak HTTP: it sent {data[:40]!r}")
    head, status, start = data[:split].lower(), int(data[9:12]), memoryview(data)[split + 4 :]
    length = _LENGTH.search(head)
    if not length and status == 200:
        raise OSError("the reply has no Content-Length: a proxy must pass it on")
    body = np.empty(int(length[1]) if length else len(start), np.uint8)
    view, size = body.data, len(start)
    view[:size] = start
    while size < len(view):
        if not (count := connection.recv_into(view[size:])):
            raise ConnectionResetError("the server closed the connection in mid-reply")
        size += count
    return Reply(status, head, body)
