"""Creates, lists and deletes caches."""

from __future__ import annotations

import json
from typing import Any

from attnd._calls import call_json
from attnd._link import Operation
from attnd.cluster._layout import Layout, invalid, name_of_whole, part_fields, part_of
from attnd.cluster._servers import Servers
from attnd.errors import Conflict

Listing = dict[str, Any]

_MOST_NAME = 112  # which leaves room for the suffix of a part
_TOTALS: dict[str, Any] = {"bytes": sum, "total_bytes": sum, "idle_s": min}  # over parts
_NOT_GEOMETRY = {"name", "sequences", "next", "ttl_s", "sequence_ttl_s", *_TOTALS}


def create(servers: Servers, name: str, fields: dict[str, Any]) -> Layout:
    if not 0 < len(name) <= _MOST_NAME:
        raise invalid("name", f"must have 1 to {_MOST_NAME} characters in a cluster")
    message = part_fields(fields, len(servers))

    def put(server: int) -> Any:
        part = part_of(servers, name, server)
        return call_json(part._link, Operation("put", cache=part.name), message)

    # The first server decides between two processes that create the cache with other fields.
    first = servers.each(put, [0])
    others = servers.each(put, range(1, len(servers))) if len(servers) > 1 else []
    return _layout(servers, name, first + others)


def _listings(servers: Servers, name: str, **paging: int) -> list[Listing]:
    def get(server: int) -> Any:
        part = part_of(servers, name, server)
        return json.loads(bytes(part._link.call(Operation("get", cache=part.name), **paging)))

    return servers.each(get)


def _layout(servers: Servers, name: str, parts: list[Listing]) -> Layout:
    first, *others = ({key: part[key] for key in part.keys() - _NOT_GEOMETRY} for part in parts)
    if any(other != first for other in others):
        message = (
            f"the parts of cache '{name}' have different fields; delete it, and create it anew"
        )
        raise Conflict(message, 409, "conflict")
    return Layout(name, servers, first)


def load(servers: Servers, name: str) -> Layout:
    return _layout(servers, name, _listings(servers, name, limit=1))


def describe(servers: Servers, name: str) -> Listing:
    return _whole(servers, name, _listings(servers, name))


def describe_all(servers: Servers) -> list[Listing]:
    """The caches that have all their parts."""

    def parts_on(server: int) -> dict[str | None, Listing]:
        listed = call_json(servers.clients[server]._link, Operation("get", "caches"))["caches"]
        return {name_of_whole(part["name"], server, len(servers)): part for part in listed}

    found = servers.each(parts_on)
    names = sorted(name for name in found[0] if name and all(name in parts for parts in found))
    return [_whole(servers, name, [parts[name] for parts in found]) for name in names]


def _whole(servers: Servers, name: str, parts: list[Listing]) -> Listing:
    """A length is what all parts hold, so a sequence that has lost a part has none."""
    layout = _layout(servers, name, parts)
    listed = [{each["id"]: each for each in part["sequences"]} for part in parts]
    found = [{id_: each["lengths"] for id_, each in part.items()} for part in listed]
    sequences: list[Listing] = []
    for id_ in sorted(set().union(*found)):
        by_layer = [*zip(*(each.get(id_, [0, 0] * layout.layers) for each in found), strict=True)]
        pairs = zip(by_layer[::2], by_layer[1::2], strict=True)
        lengths = [min(layout.covered([*keys]), *logs) for keys, logs in pairs]
        sequences.append({"id": id_, "lengths": lengths})
    for sequence in sequences:
        sequence |= _totals([each[sequence["id"]] for each in listed if sequence["id"] in each])
    return parts[0] | layout.fields() | _totals(parts) | {"sequences": sequences}


def _totals(parts: list[Listing]) -> Listing:
    known = [name for name in _TOTALS if all(name in part for part in parts)]
    return {name: _TOTALS[name](part[name] for part in parts) for name in known}


def delete(servers: Servers, name: str) -> None:
    servers.delete(lambda server: part_of(servers, name, server).delete())
