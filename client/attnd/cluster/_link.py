"""The link that Client and Cache call, in place of one server's."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, Literal

from attnd._link import Operation, Part
from attnd.cluster import _attention, _caches, _export, _metrics, _sequences
from attnd.cluster._layout import Layout
from attnd.cluster._log import locked
from attnd.cluster._servers import Servers
from attnd.errors import Conflict, InvalidRequest
from attnd.results import Result

_MOST_LAYOUTS = 4096  # that are remembered


class ClusterLink:
    """It remembers only layouts, which it can always ask the servers for again."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._layouts: dict[str, Layout] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_servers": self._servers, "_layouts": {}}

    def attend(self, cache: str | None, arguments: dict[str, Any]) -> Result[Any]:
        if cache is None:
            return _attention.attend(self._servers, arguments)
        known = self._layouts.get(cache)
        try:
            return _attention.attend_cached(known or self._load(cache), arguments)
        except (InvalidRequest, Conflict):
            if not known or self._load(cache) == known:
                raise
        return self.attend(cache, arguments)  # another process has created the cache anew

    def _load(self, name: str) -> Layout:
        return self._remember(_caches.load(self._servers, name))

    def _remember(self, layout: Layout) -> Layout:
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        self._layouts[layout.name] = layout
        return layout

    def call(self, operation: Operation, body: Sequence[Part] = (), /, **options: object) -> Part:
        verb, name, cache, sequence = operation
        servers, data = self._servers, b"".join(body)
        reply: object = {}
        if cache is None:
            if name == "diagnose":  # which needs all of its tensors in one place
                return servers.clients[0]._link.call(operation, body, **options)
            if name != "caches":
                raise NotImplementedError(f"a cluster has no {name}: ask each of its servers")
            reply = {"caches": _caches.describe_all(servers)}
        elif sequence is not None:
            return self._on_sequence(operation, cache, sequence, data)
        elif verb == "put":
            self._remember(_caches.create(servers, cache, json.loads(data)))
        elif verb == "get":
            reply = _caches.describe(servers, cache)
        elif verb == "delete":
            self._layouts.pop(cache, None)
            _caches.delete(servers, cache)
        else:
            reply = {"id": _sequences.new(self._load(cache))}
        return json.dumps(reply).encode()

    def _on_sequence(self, operation: Operation, cache: str, sequence: int, data: bytes) -> bytes:
        message = json.loads(data) if operation.verb == "run" else {}
        with locked(cache, [sequence, int(message.get("to", sequence))]):
            if operation.verb == "delete":
                _sequences.delete(self._servers, cache, sequence)
                return b"{}"
            layout = self._load(cache)
            if operation.verb == "get":
                return _export.export(layout, sequence)
            if operation.verb == "put":
                _export.import_(layout, sequence, data)
                return b"{}"
            length = _RUN[operation.name](layout, sequence, **message)
            return json.dumps({"length": length}).encode()

    def info(self) -> Part:
        infos = self._servers.each(lambda n: self._servers.clients[n].info())
        return json.dumps(infos[0] | {"servers": infos}).encode()

    def metrics(self) -> str:
        texts = self._servers.each(lambda n: self._servers.clients[n].metrics())
        return _metrics.label_by_server(texts)

    def probe(self, name: Literal["healthz", "readyz"]) -> bool:
        return all(self._servers.each(lambda n: self._servers.clients[n]._link.probe(name)))

    def close(self) -> None:
        for client in self._servers.clients:
            client.close()


_RUN: dict[str, Callable[..., int | None]] = {
    "fork": _sequences.fork,
    "match": _sequences.match,
    "publish": _sequences.publish,
    "save": _sequences.save,
}
