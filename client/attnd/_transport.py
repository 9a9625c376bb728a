"""HTTP/1.1 on kept-alive sockets.

http.client alone takes longer over a reply's headers than the server takes over a decode step, and
cannot place a body. This reads just what attnd sends, and leaves a proxy's other framings to it.

A kept connection may have been closed at the other end, and a request that then fails looks just
like one that was carried out and lost its reply. So an idempotent request takes a kept connection,
and is sent again if that fails. Any other takes a new connection, and is sent once.
"""

from __future__ import annotations

import http.client
import io
import os
import random
import re
import socket
import ssl
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit

import numpy as np

from attnd import _tensors, errors
from attnd._calls import copy_out, encode
from attnd._idempotence import is_idempotent
from attnd._link import LazyResult, Operation, Part, cancellation
from attnd.results import Result

_JOINED_BYTES = 1 << 18  # a smaller request is copied together, to go out in one packet
_TRUSTED_IDLE_S = 0.1  # a connection that has idled for longer is checked before it is used
_BROKEN = (ConnectionError, ssl.SSLEOFError)
_RETRY_AFTER = re.compile(rb"\r\nretry-after: *(\d+)")


class Reply(NamedTuple):
    status: int
    head: bytes  # in lower case
    body: memoryview


@lru_cache
def path_of(cache: str | None, sequence: int | None = None) -> str:
    path = "/v1" if cache is None else f"/v1/caches/{quote(cache, safe='')}"
    return path if sequence is None else f"{path}/sequences/{sequence}"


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
        self._idle: list[tuple[socket.socket, float]] = []  # each with the time of its last reply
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
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    __del__ = close

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens connections of its own."""
        return Transport, self._arguments

    def __deepcopy__(self, memo: object) -> Transport:
        return Transport(*self._arguments)  # which shares the SSL context, since none can be copied

    def attend(self, cache: str | None, arguments: dict[str, Any]) -> Result[Any]:
        out = arguments.pop("out", None)
        path = f"{path_of(cache)}/attention"
        body = self.request("POST", path, encode(arguments, cache is not None))
        tensors, metadata = _tensors.read_file(body, arguments.get("q"))
        if out is not None:
            tensors["output"] = copy_out(tensors.get("output"), out)
        return LazyResult.of(tensors, metadata["metrics"])

    def call(self, operation: Operation, body: Sequence[Part] = (), /, **options: object) -> Part:
        verb, name, cache, sequence = operation
        path = path_of(cache, sequence) + (f"/{name}" if name else "")
        query = f"?{urlencode(options)}" if options else ""
        return self.request("POST" if verb == "run" else verb.upper(), path + query, body)

    def info(self) -> Part:
        return self.request("GET", "/v1/info")

    def metrics(self) -> str:
        return self.request("GET", "/metrics").tobytes().decode()

    def probe(self, name: str) -> bool:
        try:
            self.request("GET", f"/{name}", retry=False)
        except (OSError, errors.Unavailable):
            return False
        return True

    def request(
        self, method: str, path: str, body: Sequence[Part] = (), retry: bool = True
    ) -> memoryview:
        size = sum(map(len, body))
        head = (
            f"{method} {self._prefix}{path} HTTP/1.1\r\n"
            f"{self._headers}Content-Length: {size}\r\n\r\n"
        ).encode()
        parts = [b"".join((head, *body))] if size < _JOINED_BYTES else [head, *body]
        if self._process != os.getpid():  # a forked child must not share its parent's sockets
            self.close()
            self._process = os.getpid()
        idempotent = is_idempotent(method, path, body)
        exchange = self._exchange_idempotent if idempotent else self._exchange_once
        reply = exchange(parts)
        for attempt in range(self._retries if retry else 0):
            if reply.status != 503:
                break
            # attnd's own 503 has changed nothing. One with no Retry-After is from a proxy, which
            # may have passed the request on.
            asked = _RETRY_AFTER.search(reply.head)
            if not asked and not idempotent:
                break
            backoff = max(0.1 * 2**attempt, int(asked[1]) if asked else 0)
            time.sleep(min(backoff, 10) * random.uniform(1, 1.25))
            reply = exchange(parts)
        if reply.status != 200:
            raise errors.from_reply(reply.status, reply.body.tobytes())
        return reply.body

    def _exchange_idempotent(self, parts: Sequence[Part]) -> Reply:
        if not (kept := self._take_idle()):
            return self._exchange_on(self._connect(), parts)
        try:
            return self._exchange_on(kept, parts)
        except _BROKEN as error:
            reply = self._exchange_on(self._connect(), parts)
            if reply.status == 409:  # a long write may have moved a window past its own position
                refusal = errors.from_reply(reply.status, reply.body.tobytes())
                raise _outcome_unknown(error) from refusal
            return reply

    def _exchange_once(self, parts: Sequence[Part]) -> Reply:
        with suppress(IndexError):  # the new connection takes the place of the oldest
            _abort(self._idle.pop(0)[0])
        connection = self._connect()
        try:
            return self._exchange_on(connection, parts)
        except _BROKEN as error:
            raise _outcome_unknown(error) from error

    def _take_idle(self) -> socket.socket | None:
        try:
            while True:
                connection, since = self._idle.pop()
                recent = time.monotonic() - since < _TRUSTED_IDLE_S
                if recent or _is_open(connection, self._timeout):
                    return connection
                connection.close()
        except IndexError:
            return None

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
            try:
                for part in parts:
                    connection.sendall(part)
            except _BROKEN:  # a gateway may have answered early
                pass
            reply = _receive(connection)
            if watcher:
                watcher.watch(None)
            reusable = reply.status == 200 and b"\r\nconnection: close" not in reply.head
            return reply
        finally:
            if reusable:
                self._idle.append((connection, time.monotonic()))
            else:
                connection.close()


def _is_open(connection: socket.socket, timeout: float | None) -> bool:
    """An idle connection has nothing to read, unless it is its end or a proxy's 408."""
    connection.setblocking(False)
    try:
        connection.recv(1)
    except OSError as error:
        connection.settimeout(timeout)
        return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    return False


def _abort(connection: socket.socket) -> None:
    """Closes by a reset. Otherwise TIME_WAIT would hold a port for a minute after each call."""
    with connection, suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _outcome_unknown(error: Exception) -> ConnectionResetError:
    return ConnectionResetError(f"the call may have taken effect, but its reply was lost: {error}")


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
            body = memoryview(bytearray(response.read()))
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
    length = head.partition(b"\r\ncontent-length:")[2].partition(b"\r")[0].strip()
    if not length.isdigit() or status < 200 or b"\r\ntransfer-encoding:" in head:
        return _receive_any(_Rewound(data, connection))
    if (size := len(start)) == int(length):
        return Reply(status, head, memoryview(bytearray(start)))
    view = np.empty(int(length), np.uint8).data
    view[:size] = start
    while size < len(view):
        if not (count := connection.recv_into(view[size:])):
            raise ConnectionResetError("the server closed the connection in mid-reply")
        size += count
    return Reply(status, head, view)
