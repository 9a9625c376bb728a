"""The attention calls."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np

from attnd.cluster import _metrics
from attnd.cluster._call import Arguments, Call
from attnd.cluster._layout import Layout, invalid
from attnd.cluster._log import Ends, Entry, Log, locked, new_write
from attnd.cluster._servers import Servers
from attnd.cluster._stripes import StripedCall
from attnd.errors import AttndError, CacheFull, Conflict, InvalidRequest, NotFound
from attnd.results import Result

_REFUSALS = (InvalidRequest, NotFound, Conflict, CacheFull)  # which have changed nothing


def attend(servers: Servers, arguments: Arguments) -> Result[Any]:
    """A call with no cache is split by head, among as many servers as share those evenly."""
    call = Call(arguments, cached=False)
    groups = math.gcd(len(servers), call.heads("k")) if "q" in call and "k" in call else 1
    if groups == 1:
        return servers.clients[0].attention(**arguments)
    call.check_heads(call.heads("k"))
    results = servers.each(
        lambda n: servers.clients[n].attention(**{"v": None} | call.for_group(n, groups)),
        range(groups),
    )
    return call.result(results, _metrics.combine([[each.metrics] for each in results]))


def attend_cached(layout: Layout, arguments: Arguments) -> Result[Any]:
    call = Call(arguments, cached=True)
    layer = call.integer("layer", 0)
    if layer >= layout.layers:
        raise invalid("layer", f"is {layer}, but the cache has layers 0 to {layout.layers - 1}")
    batches = {len(call.lengths(name)) for name in "qkv" if name in call}
    if len(batches) != 1 or ("v" in call and "k" not in call):
        raise invalid("k", "and q must have one batch size, and v needs k; give q, k or both")
    if (
        "k" in call
        and "v" in call
        and call.arguments["k"].shape[:-1] != call.arguments["v"].shape[:-1]
    ):
        raise invalid("v", "must have k's shape, but for its last axis")
    call.check_heads(layout.kv_heads[layer])
    log = Log(layout, layer, call.integers("seq_ids", [*range(batches.pop())]))
    placed = [name for name in ("position", "positions") if name in call]
    if len(placed) != ("k" in call):
        raise invalid("position", "or positions, but not both, must come with k, and only with k")
    if "k" not in call and "kv_lens" in call:
        raise invalid("kv_lens", "counts new rows, but the request has no k")
    with locked(layout.name, log.ids):
        return _write(call, log) if "k" in call else _read(call, log)


class _Step:
    """What each server does for a call, and the results so far."""

    def __init__(self, call: Call, log: Log, positions: list[int], rows: list[int]) -> None:
        self._call, self._layout = call, log.layout
        self._place = {"layer": 2 * log.layer, "seq_ids": log.ids}
        striped = log.layout.stripes > 1
        self._striped = (
            StripedCall(call, log.layout, log.layer, positions, rows) if striped else None
        )
        self.results: list[list[Result[Any]]] = [[] for _ in log.layout.parts]

    def run(self, server: int) -> None:
        layout, striped = self._layout, self._striped
        chunks = (
            striped.chunks(server) if striped else [self._call.for_group(server, layout.groups)]
        )
        for chunk in chunks:
            result = layout.parts[server].attention(**{"q": None} | chunk | self._place)
            self.results[server].append(result)

    def result(self) -> Result[Any]:
        count, results = self._layout.groups, self.results
        groups = [
            self._striped.merge(results[group::count]) if self._striped else results[group][0]
            for group in range(count)
        ]
        metrics = _metrics.combine([[each.metrics for each in chunks] for chunks in results])
        return self._call.result(groups, metrics)


def _read(call: Call, log: Log) -> Result[Any]:
    ends = log.ends()
    lengths = log.lengths(ends)
    step = _Step(call, log, lengths, [0] * len(lengths))

    def run(server: int) -> None:
        step.run(server)
        if not _holds(log, server, lengths) or log.ends_on(server) != ends[server]:
            message = "another process has written to this part directly, or during this call"
            raise Conflict(message, 409, "conflict", "seq_ids")

    log.layout.servers.each(run)
    return step.result()


def _holds(log: Log, server: int, lengths: list[int]) -> bool:
    """Whether the part has as many keys as its log says. A query that may read none counts them."""
    layout, layer = log.layout, log.layer
    if layout.window[layer]:  # which refuses a query that reaches all keys
        return True
    heads = layout.kv_heads[layer] // layout.groups
    q = np.zeros((len(lengths), heads, 1, layout.head_dim[layer]), np.float32)
    probe = layout.parts[server].attention(q, layer=2 * layer, seq_ids=log.ids, block_mask=[False])
    return bool(probe.metrics.sparsity.keys_total == heads * layout.held(server, lengths).sum())


def _write(call: Call, log: Log) -> Result[Any]:
    rows = call.lengths("k")
    positions = call.integers("positions", [call.integer("position", 0)] * len(rows))
    if min(positions) < 0:
        raise invalid("positions", f"holds {min(positions)}, but each must be 0 or more")
    step, ends, write = _Step(call, log, positions, rows), log.ends(), new_write()
    log.check_positions(ends, positions)
    unknown = set()  # the servers whose last call may or may not have taken effect

    def run(server: int) -> None:
        try:
            log.mark(server, ends[server], positions)
            step.run(server)
            log.commit(server, positions, rows, write)
        except BaseException as error:
            if not isinstance(error, _REFUSALS):
                unknown.add(server)
            raise

    def undo(server: int) -> None:
        if server not in unknown:
            _undo(log, server, ends[server], positions, wrote=bool(step.results[server]))

    try:
        log.layout.servers.each(run)
    except _REFUSALS:
        with suppress(AttndError, OSError):  # the logs are true however far this gets
            log.layout.servers.each(undo)
        raise
    return step.result()


def _undo(log: Log, server: int, ends: Ends, positions: list[int], wrote: bool) -> None:
    """Puts a part back as it was, unless the write has replaced tokens."""
    layout, part = log.layout, log.layout.parts[server]
    if wrote:
        found = [end or Entry(0, 0) for end in ends]
        if positions != [None if end.is_marker else end.length for end in found]:
            return
        heads = layout.kv_heads[log.layer] // layout.groups
        k, v = no_rows(layout, log.layer, len(positions), heads)
        place = {"layer": 2 * log.layer, "seq_ids": log.ids, "kv_lens": [0] * len(positions)}
        part.write(k, v, positions=layout.held(server, positions), **place)
    log.restore(server, ends)
    for id_, end in zip(log.ids, ends, strict=True):
        if end is None:
            part.delete_sequence(id_)


def no_rows(layout: Layout, layer: int, batch: int, heads: int) -> tuple[Any, Any]:
    """A k and a v for a write that only truncates."""
    k, v = (
        np.zeros((batch, heads, 1, each[layer])) for each in (layout.head_dim, layout.value_dim)
    )
    return k, None if layout.latent else v
