"""Which heads and pages of a cache each server holds.

The servers form `groups` by `stripes`. A group has an equal share of every layer's key heads, and
within it stripe s has pages s, s + stripes, and so on. A server's share is a part: an ordinary
cache, whose layer 2l holds layer l's keys and values, and whose layer 2l + 1 holds its write log.
A part's name gives its place, so parts cannot be mistaken for each other, even in one bucket.

All of this is stored. A change to it needs another form of name.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnd.cache import Cache
from attnd.cluster import _entries
from attnd.cluster._servers import Servers
from attnd.errors import InvalidRequest

PAGE = 64
_WINDOW_MARGIN = 2  # so that the log's marker, and the entry before a rollback, cost no tokens
_MOST_LAYERS = 2048
_PART = re.compile(r"(.+)\.part-(\d+)-of-(\d+)")
_SIZES = ("kv_heads", "head_dim", "value_dim", "window")


def invalid(field: str, problem: str) -> InvalidRequest:
    return InvalidRequest(f"{field} {problem}", 400, "invalid_request", field)


def float_name(dtype: object) -> str | None:
    """What NumPy and PyTorch call a float dtype, given any spelling that a server takes."""
    found = re.fullmatch(r"(?:torch\.)?(b?)f(?:p|loat)?(16|32|64)", str(dtype).lower())
    return f"{found[1]}float{found[2]}" if found else None


def part_of(servers: Servers, name: str, server: int) -> Cache:
    return servers.clients[server].cache(f"{name}.part-{server}-of-{len(servers)}")


def name_of_whole(part: str, server: int, count: int) -> str | None:
    """The cache's name, if this part belongs on this server."""
    found = _PART.fullmatch(part)
    return found[1] if found and found.group(2, 3) == (str(server), str(count)) else None


def _by_layer(value: Any, layers: int) -> list[Any]:
    return value if isinstance(value, list) else [value] * layers


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _read_sizes(fields: dict[str, Any], name: str) -> list[Any]:
    given = fields.get(name, fields.get("head_dim") if name == "value_dim" else None)
    sizes = _by_layer(given, fields["layers"])
    if len(sizes) != fields["layers"] or not all(
        _is_count(size) or (size is None and name == "window") for size in sizes
    ):
        raise invalid(name, f"is {given!r}, but must be 1 or more, or a list of that by layer")
    return sizes


def part_fields(fields: dict[str, Any], count: int) -> dict[str, Any]:
    """The fields of each part, when a cache with these fields is split among `count` servers."""
    layers = fields["layers"]
    if not _is_count(layers) or layers > _MOST_LAYERS:
        raise invalid("layers", f"is {layers!r}, but must be from 1 to {_MOST_LAYERS} in a cluster")
    heads, head_dim, value_dim, window = (_read_sizes(fields, name) for name in _SIZES)
    groups = math.gcd(count, *heads)
    window = [size and size + _WINDOW_MARGIN for size in window]
    width = _entries.BYTES if float_name(fields["dtype"]) else _entries.BITS
    # The log's keys are zeros. Their width records the number of groups, so that a server refuses
    # a client that would split the cache otherwise.
    log_head_dim = groups + (width if fields.get("value_from_key") else 0)
    data = [each // groups for each in heads], head_dim, value_dim, window
    logs = [1] * layers, [log_head_dim] * layers, [width] * layers, window
    sizes = {
        name: [size for pair in zip(own, log, strict=True) for size in pair]
        for name, own, log in zip(_SIZES, data, logs, strict=True)
    }
    return fields | sizes | {"layers": 2 * layers}


@dataclass
class Layout:
    name: str
    servers: Servers
    part: dict[str, Any]  # a part's fields, as its server lists them

    def __post_init__(self) -> None:
        self.layers: int = self.part["layers"] // 2
        self.latent: bool = self.part["value_from_key"]
        self.log_head_dim, self.log_width = (self._sizes(name)[1] for name in _SIZES[1:3])
        self.groups: int = self.log_head_dim - (self.log_width if self.latent else 0)
        self.stripes = len(self.servers) // self.groups
        self.kv_heads = [heads * self.groups for heads in self._sizes("kv_heads")[::2]]
        self.head_dim, self.value_dim = (self._sizes(name)[::2] for name in _SIZES[1:3])
        self.window = [size and size - _WINDOW_MARGIN for size in self._sizes("window")[::2]]
        self.parts = [part_of(self.servers, self.name, n) for n in range(len(self.servers))]

    def _sizes(self, name: str) -> list[Any]:
        return _by_layer(self.part[name], self.part["layers"])

    def fields(self) -> dict[str, Any]:
        """The whole cache's, as one server would list them."""
        sizes = {name: getattr(self, name) for name in _SIZES}
        sizes = {name: each if len(set(each)) > 1 else each[0] for name, each in sizes.items()}
        return self.part | sizes | {"name": self.name, "layers": self.layers}

    def group(self, server: int) -> int:
        return server % self.groups

    def stripe(self, server: int) -> int:
        return server // self.groups

    def held(self, server: int, length: Any) -> Any:
        """How many of a sequence's first `length` tokens the server holds."""
        rounds, rest = np.divmod(length, PAGE * self.stripes)
        return rounds * PAGE + np.minimum(np.maximum(rest - PAGE * self.stripe(server), 0), PAGE)

    def position(self, server: int, index: Any) -> Any:
        """Where in the sequence the server's token of this index stands."""
        return (index // PAGE * self.stripes + self.stripe(server)) * PAGE + index % PAGE

    def covered(self, lengths: list[int]) -> int:
        """The longest start of a sequence that parts of these lengths hold without a gap."""
        return int(min(self.position(server, length) for server, length in enumerate(lengths)))
