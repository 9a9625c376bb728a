"""The client for asyncio.

Each call runs the ordinary client on a thread, which also keeps the copying of large tensors off
the event loop. Cancelling a call closes its connection, and the server drops the work.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from attnd._link import Cancellation, cancellation
from attnd.cache import Cache
from attnd.client import Client
from attnd.errors import NotFound

if TYPE_CHECKING:
    import torch

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_MOST_CALLS = 1024  # at once, in a process; later ones wait. Threads are started on demand.


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_CALLS, "attnd")


async def _run(call: Callable[[], Returned]) -> Returned:
    context, watcher = contextvars.copy_context(), Cancellation()
    context.run(cancellation.set, watcher)
    try:
        return await asyncio.wrap_future(_threads(os.getpid()).submit(context.run, call))
    except asyncio.CancelledError:
        watcher.cancel()
        raise


def _awaitable(
    method: Callable[Concatenate[Any, Arguments], Returned],
) -> Callable[Concatenate[Any, Arguments], Coroutine[Any, Any, Returned]]:
    @functools.wraps(method)
    async def call(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        return await _run(lambda: method(self.blocking, *args, **kwargs))

    return call


class AsyncCache:
    """`Cache` for asyncio. Leaving an `async with` block deletes it."""

    def __init__(self, cache: Cache) -> None:
        self.blocking, self.name, self.path = cache, cache.name, cache.path

    async def __aenter__(self) -> AsyncCache:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(NotFound):
            await self.delete()

    attention = _awaitable(Cache.attention)
    write = _awaitable(Cache.write)
    new_sequence = _awaitable(Cache.new_sequence)
    publish = _awaitable(Cache.publish)
    match = _awaitable(Cache.match)
    save = _awaitable(Cache.save)
    fork = _awaitable(Cache.fork)
    export_sequence = _awaitable(Cache.export_sequence)
    import_sequence = _awaitable(Cache.import_sequence)
    delete_sequence = _awaitable(Cache.delete_sequence)
    info = _awaitable(Cache.info)
    delete = _awaitable(Cache.delete)


class AsyncClient:
    """`Client` for asyncio: the same arguments, and the same methods, to be awaited."""

    def __init__(self, url: str | Client = "http://127.0.0.1:8080", **settings: Any) -> None:
        self.blocking = Client(url, **settings)
        self.url = self.blocking.url

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    close = _awaitable(Client.close)
    attention = _awaitable(Client.attention)
    diagnose = _awaitable(Client.diagnose)
    diagnose_file = _awaitable(Client.diagnose_file)
    check = _awaitable(Client.check)
    caches = _awaitable(Client.caches)
    info = _awaitable(Client.info)
    status = _awaitable(Client.status)
    tenants = _awaitable(Client.tenants)
    backup = _awaitable(Client.backup)
    metrics = _awaitable(Client.metrics)
    healthy = _awaitable(Client.healthy)
    ready = _awaitable(Client.ready)

    async def scaled_dot_product_attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        from attnd._sdpa import translate  # on this thread, whose autocast and grad modes count

        arguments, finish = translate(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        )
        return finish(arguments and (await self.attention(**arguments | options)).output)

    async def create_cache(self, name: str, **geometry: Any) -> AsyncCache:
        return AsyncCache(await _run(lambda: self.blocking.create_cache(name, **geometry)))

    def cache(self, name: str) -> AsyncCache:
        """A handle on an existing cache. It sends nothing."""
        return AsyncCache(self.blocking.cache(name))
