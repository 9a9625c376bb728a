"""Requests whose body or reply may exceed memory. Each has a connection of its own."""

from __future__ import annotations

import http.client
import socket
import ssl
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from attnd import errors
from attnd._link import cancellation
from attnd._transport import Transport

Progress = Callable[[int, int | None], object]  # the bytes so far, and in all if that is known

_PIECE_BYTES = 1 << 20
_LAST_MEMBER = "index.sqlite"


def no_progress(done: int, total: int | None) -> None:
    pass


def _send(connection: socket.socket, head: bytes, body: Iterable[bytes]) -> None:
    with suppress(ConnectionError, ssl.SSLEOFError):  # the reply may say why it stopped reading
        connection.sendall(head)
        for piece in body:
            connection.sendall(piece)


@contextmanager
def _request(
    link: Transport, method: str, path: str, size: int = 0, body: Callable[[], Any] = tuple
) -> Iterator[http.client.HTTPResponse]:
    """Gives a reply with status 200, whose body is still unread. `body` starts each attempt's."""
    head = (
        f"{method} {link._prefix}{path} HTTP/1.1\r\n{link._headers}"
        f"Content-Length: {size}\r\nConnection: close\r\n\r\n"
    ).encode()
    for retries_left in range(link._retries, -1, -1):
        with link._connect() as connection, http.client.HTTPResponse(connection) as response:
            if watcher := cancellation.get():
                watcher.watch(connection)
            _send(connection, head, body())
            try:
                response.begin()
                if response.status == 200:
                    yield response
                    return
                refusal = errors.from_reply(response.status, response.read(_PIECE_BYTES))
            except http.client.HTTPException as error:
                raise ConnectionResetError(f"the reply was cut off: {error!r}") from error
        wait = response.getheader("Retry-After", "")
        if response.status != 503 or not wait.isdecimal() or not retries_left:
            raise refusal
        time.sleep(min(int(wait), 10))


class _Copier:
    """A reply's body, which is written to a file as it is read."""

    def __init__(self, reply: http.client.HTTPResponse, file: BinaryIO, progress: Progress) -> None:
        self._reply, self._file, self._progress, self._total = reply, file, progress, reply.length
        self.size = 0

    def read(self, size: int) -> bytes:
        try:
            piece = self._reply.read(size)
        except (http.client.IncompleteRead, ConnectionError, ssl.SSLError, ValueError) as error:
            raise self.cut_off() from error
        if not piece and self._reply.length:
            raise self.cut_off()
        self._file.write(piece)
        self.size += len(piece)
        self._progress(self.size, self._total)
        return piece

    def finish(self) -> int:
        while self.read(_PIECE_BYTES):
            pass
        self._file.flush()
        return self.size

    def cut_off(self) -> ConnectionResetError:
        return ConnectionResetError(
            "the transfer was cut off before its end; the server's log may say why"
        )


def download(link: Transport, path: str, file: BinaryIO, progress: Progress = no_progress) -> int:
    with _request(link, "GET", path) as reply:
        return _Copier(reply, file, progress).finish()


def download_backup(link: Transport, file: BinaryIO, progress: Progress = no_progress) -> int:
    """A proxy may end a cut-off reply cleanly, so this also checks how the archive ends."""
    with _request(link, "GET", "/v1/backup") as reply:
        copier: Any = _Copier(reply, file, progress)
        last = None
        try:
            with tarfile.open(fileobj=copier, mode="r|", bufsize=1 << 16) as archive:
                while member := archive.next():
                    last = member
                    archive.members.clear()  # type: ignore[attr-defined]
                end = archive.offset + 2 * tarfile.BLOCKSIZE
        except tarfile.TarError as error:
            raise ConnectionResetError(f"the backup was cut off, or is no tar: {error}") from error
        size: int = copier.finish()
        if not last or last.name != _LAST_MEMBER or size < end:
            raise copier.cut_off()
        return size


def upload(
    link: Transport, path: str, file: BinaryIO, size: int, progress: Progress = no_progress
) -> None:
    """PUTs the first `size` bytes of a file that can seek."""

    def pieces() -> Iterator[bytes]:
        done = file.seek(0)
        while done < size:
            if not (piece := file.read(min(_PIECE_BYTES, size - done))):
                raise OSError("the file shrank while it was being sent")
            yield piece
            done += len(piece)
            progress(done, size)

    with _request(link, "PUT", path, size, pieces) as reply:
        reply.read(_PIECE_BYTES)
