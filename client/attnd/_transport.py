"""HTTP/1.1 on kept-alive sockets.

http.client alone takes longer over a reply's headers than the server takes over a decode step, and
cannot place a body. This reads just what attnd sends, and leaves a proxy's other framings to it.
"""

from __future__ import annotations

import http.client
import io
import json
import os
import random
import re
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

import numpy as np
from numpy.typing import NDArray

from attnd import _tensors, errors
from attnd._calls import copy_out, encode
from attnd._link import Part, cancellation
from attnd.results import Metrics, Result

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
        self._arguments = (url, api_key, timeout, connect_timeout, retries, ssl_context)
        parts = urlsplit(url if "://" in url else f"http://{url}")
        local = parts.scheme == "unix" and parts.path and not parts.netloc
        if not local and (
            parts.scheme not in ("http", "https") or not parts.hostname or parts.username
        ):
            raise ValueError(f"url is {url!r}, but must look like http://host:8080 or unix:///path")
        if api_key and not api_key.strip().isprintable():
            raise ValueError("api_key must be one line of printable text")
        secure = parts.scheme == "https"
        self._socket_path = unquote(parts.path) if local else None
        self._address = (parts.hostname, parts.port or (443 if secure else 80))
        self._prefix = "" if local else parts.path.rstrip("/")
        self._headers = f"Host: {parts.netloc or 'localhost'}\r\n"
        self._headers += f"Authorization: Bearer {api_key.strip()}\r\n" if api_key else ""
        self._tls = (ssl_context or ssl.create_default_context()) if secure else None
        self._timeout, self._connect_timeout, self._retries = timeout, connect_timeout, retries
        self._process = os.getpid()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    __del__ = close

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens connections of its own."""
        return Transport, self._arguments

    def __deepcopy__(self, memo: object) -> Transport:
        return Transport(*self._arguments)  # which shares the SSL context, since none can be copied

    def attend(self, cache: str | None, arguments: dict[str, Any]) -> Result[Any]:
        out = arguments.pop("out", None)
        place = "" if cache is None else f"/caches/{quote(cache, safe='')}"
        body = self.request("POST", f"/v1{place}/attention", encode(arguments, cache is not None))
        tensors, metadata = _tensors.read_file(body, arguments.get("q"))
        output: Any = tensors.get("output")
        return Result(
            output if out is None else copy_out(output, out),
            Metrics.parse(json.loads(metadata["metrics"])),
            tensors.get("lse"),
            tensors.get("block_mask"),
        )

    def request(
        self,
        method: str,
        path: str,
        body: Sequence[Part] = (),
        accept: str = "*/*",
        retry: bool = True,
    ) -> memoryview:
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
        return reply.body.data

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
            connection = self._connect_locally() if self._socket_path else self._connect_by_tcp()
        except ssl.SSLError:
            raise
        except OSError as error:
            place = self._socket_path or "{} port {}".format(*self._address)
            raise ConnectionError(f"cannot reach attnd at {place}: {error}") from error
        connection.settimeout(self._timeout)
        return connection

    def _connect_locally(self) -> socket.socket:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self._socket_path))
            return connection.dup()

    def _connect_by_tcp(self) -> socket.socket:
        connection = socket.create_connection(self._address, self._connect_timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            return self._tls.wrap_socket(connection, server_hostname=self._address[0])
        return connection

    def _exchange_on(self, connection: socket.socket, parts: Sequence[Part]) -> Reply:
        reusable, watcher = False, cancellation.get()
        try:
            if watcher:
                watcher.watch(connection)
            with suppress(ConnectionError, ssl.SSLEOFError):  # a gateway may have answered early
                for part in parts:
                    connection.sendall(part)
            reply = _receive(connection)
            if watcher:
                watcher.watch(None)
            reusable = reply.status == 200 and b"\r\nconnection: close" not in reply.head
            return reply
        finally:
            if reusable:
                self._idle.append(connection)
            else:
                connection.close()


class _Rewound(io.RawIOBase):
    """A connection, with the bytes that were already taken from it put back."""

    def __init__(self, taken: bytes, connection: socket.socket) -> None:
        self._taken, self._connection = io.BytesIO(taken), connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._taken.readinto(buffer) or self._connection.recv_into(buffer)

    def makefile(self, _: str) -> io.BufferedReader:
        return io.BufferedReader(self)


def _receive_any(stream: Any) -> Reply:
    try:
        with http.client.HTTPResponse(stream) as response:
            response.begin()
            body = np.frombuffer(bytearray(response.read()), np.uint8)
    except http.client.HTTPException as error:
        raise ConnectionResetError(f"the reply is broken: {error!r}") from error
    head = "".join(f"\r\n{name}: {value}" for name, value in response.getheaders())
    head += "\r\nconnection: close" if response.will_close else ""
    return Reply(response.status, head.lower().encode(), body)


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
    if not length or status < 200 or b"\r\ntransfer-encoding:" in head:
        return _receive_any(_Rewound(data, connection))
    body = np.empty(int(length[1]), np.uint8)
    view, size = body.data, len(start)
    view[:size] = start
    while size < len(view):
        if not (count := connection.recv_into(view[size:])):
            raise ConnectionResetError("the server closed the connection in mid-reply")
        size += count
    return Reply(status, head, body)
