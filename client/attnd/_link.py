"""What a client needs of the place that computes: a server, or this process."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Protocol

from attnd.results import Metrics, Result

Part = bytes | memoryview


class Operation(NamedTuple):
    """A row of the table in service/operations.c, and what it acts on."""

    verb: Literal["get", "put", "delete", "run"]
    name: str = ""
    cache: str | None = None
    sequence: int | None = None


class LazyResult(Result[Any]):
    """Building the metrics takes longer than a small call, so that waits until they are read.
    `report` then gives `measured` as JSON."""

    __slots__ = ("_measured", "_report")
    _measured: Any
    _report: Callable[[Any], str]

    @classmethod
    def of(
        cls, outputs: dict[str, Any], measured: Any, report: Callable[[Any], str] = str
    ) -> LazyResult:
        """The dataclass keeps its own constructor, which `dataclasses.replace` calls."""
        self = cls.__new__(cls)
        self.output, self._measured, self._report = outputs.get("output"), measured, report
        self.lse, self.block_mask = outputs.get("lse"), outputs.get("block_mask")
        return self

    def __getattr__(self, name: str) -> Metrics:
        if name != "metrics":
            raise AttributeError(f"a Result has no {name}")
        self.metrics = Metrics.parse(json.loads(self._report(self._measured)))
        return self.metrics

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (self.output, self.metrics, self.lse, self.block_mask)


class Link(Protocol):
    def attend(self, cache: str | None, arguments: dict[str, Any]) -> Result[Any]:
        """An attention call, on the cache of that name if there is one."""

    def call(self, operation: Operation, body: Sequence[Part] = (), /, **options: object) -> Part:
        """Returns the operation's reply, or raises its error."""

    def info(self) -> Part:
        """The version, the kernels and the limits, as JSON."""

    def metrics(self) -> str: ...

    def probe(self, name: Literal["healthz", "readyz"]) -> bool: ...

    def close(self) -> None: ...


class Cancellation:
    """Lets one thread stop a call on others. The servers then drop their work."""

    def __init__(self) -> None:
        self.asked = bytearray(1)  # which an Engine reads without the GIL
        self._lock = threading.Lock()
        self._connections: dict[int, socket.socket | None] = {}  # by thread

    def watch(self, connection: socket.socket | None) -> None:
        with self._lock:
            self._connections[threading.get_ident()] = connection
        if self.asked[0]:
            raise InterruptedError("the call was cancelled")

    def cancel(self) -> None:
        with self._lock:
            self.asked[0] = 1
            for connection in filter(None, self._connections.values()):
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)


cancellation: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)
