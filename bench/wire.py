"""A lean HTTP client, so that a benchmark times the server and not itself."""

from __future__ import annotations

import json
import socket
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Key = TypeVar("Key")


class Exchange:
    """One request, prepared once and sent any number of times on a kept-alive connection."""

    def __init__(self, port: int, method: str, path: str, body: bytes = b"") -> None:
        head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        self._request = head.encode() + body
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._buffer = bytearray(1 << 16)
        self._head = b""
        self._end = 0

    def __call__(self) -> Exchange:
        self.send()
        if not self._head.startswith(b"HTTP/1.1 20"):
            raise RuntimeError(self.body.decode())
        return self

    def send(self) -> None:
        """Takes a refusal as well as a success."""
        self._socket.sendall(self._request)
        size = 0
        while (split := self._buffer.find(b"\r\n\r\n", 0, size)) < 0:
            size += self._receive(size)
        self._head = bytes(self._buffer[: split + 4])
        self._end = split + 4 + int(self._header(b"content-length"))
        self._buffer.extend(bytes(max(self._end - len(self._buffer), 0)))
        while size < self._end:
            size += self._receive(size)

    def _receive(self, offset: int) -> int:
        size = self._socket.recv_into(memoryview(self._buffer)[offset:])
        if size == 0:
            raise ConnectionError("the server closed the connection")
        return size

    def _header(self, name: bytes) -> bytes:
        start = self._head.lower().index(name + b":") + len(name) + 1
        return self._head[start : self._head.index(b"\r", start)]

    @property
    def body(self) -> bytes:
        return bytes(self._buffer[len(self._head) : self._end])

    @property
    def metrics(self) -> Any:
        return json.loads(self._header(b"attnd-metrics"))

    def compute_ms(self) -> float:
        """Sends the request, and returns the server's own time for the attention."""
        return float(self().metrics["time_ms"]["compute"])


def timed(call: Callable[[], object]) -> Callable[[], float]:
    """Turns a call into one that returns its milliseconds."""

    def measure() -> float:
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3

    return measure


def in_turns(
    runners: Mapping[Key, Callable[[], float]],
    rounds: int = 5,
    turn_s: float = 0.15,
    rest_s: float = 0.25,
) -> dict[Key, float]:
    """Median milliseconds of each runner. They take turns, so that drift falls on all alike."""
    samples: dict[Key, list[float]] = {key: [] for key in runners}
    for run in runners.values():
        run()
    for _ in range(rounds):
        for key, run in runners.items():
            time.sleep(rest_s)  # the last runner's threads may still be spinning
            end = time.perf_counter() + turn_s
            turn = [run()]
            while time.perf_counter() < end:
                turn.append(run())
            samples[key].append(statistics.median(turn))
    return {key: statistics.median(values) for key, values in samples.items()}
