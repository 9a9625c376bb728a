"""Calls all servers at once."""

from __future__ import annotations

import contextvars
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from attnd.client import Client
from attnd.errors import AttndError, NotFound

Reply = TypeVar("Reply")

_MOST_CALLS = 1024  # at once, in a process; later ones wait. Threads are started on demand.


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_CALLS, "attnd-cluster")


class Servers:
    def __init__(self, clients: list[Client]) -> None:
        self.clients = clients

    def __len__(self) -> int:
        return len(self.clients)

    def describe(self, server: int) -> str:
        return f"server {server} of {len(self)} ({self.clients[server].url})"

    def each(self, call: Callable[[int], Reply], among: Iterable[int] | None = None) -> list[Reply]:
        """Gives `call(server)` for each server. It raises only once every call has ended."""

        def attempt(server: int) -> Reply | BaseException:
            try:
                return call(server)
            except AttndError as error:
                error.message = f"{self.describe(server)}: {error.message}"
                error.args = (error.message,)
                return error
            except BaseException as error:  # after an interrupt too, no write may still be running
                return error

        first, *others = range(len(self)) if among is None else among
        pool = _threads(os.getpid())
        futures = [pool.submit(contextvars.copy_context().run, attempt, n) for n in others]
        replies = []
        for reply in [attempt(first), *(future.result() for future in futures)]:
            if isinstance(reply, BaseException):
                raise reply
            replies.append(reply)
        return replies

    def delete(self, call: Callable[[int], object]) -> None:
        """Deletes whatever parts are left. It raises NotFound only if there are none."""
        missing = []

        def attempt(server: int) -> None:
            try:
                call(server)
            except NotFound as error:
                missing.append(error)

        self.each(attempt)
        if len(missing) == len(self):
            raise missing[0]
