"""KV caches. docs/caches.md gives the rules."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from attnd._calls import call_json
from attnd._link import Link, Operation
from attnd._transport import path_of
from attnd.errors import NotFound
from attnd.results import Metrics, Result, Tensor, record


@dataclass
class CacheInfo:
    name: str
    layers: int
    kv_heads: Any  # an int, or a list of them where the layers differ
    head_dim: Any
    value_dim: Any
    dtype: str
    ttl_s: float | None
    bytes: int
    lengths: dict[int, list[int]]  # by sequence id, then by layer
    sketch: bool = False
    center_keys: bool = False
    value_from_key: bool = False
    window: Any = None
    model: str | None = None
    sequence_ttl_s: float | None = None
    total_bytes: int | None = None  # in memory or not
    idle_s: float | None = field(default=None, compare=False)
    sequence_bytes: dict[int, int] = field(default_factory=dict)  # by id
    sequence_idle_s: dict[int, float] = field(default_factory=dict, compare=False)

    @property
    def sequences(self) -> list[dict[str, Any]]:
        """`lengths` as the server lists it: each sequence's `id` and `lengths`."""
        return [{"id": sequence, "lengths": each} for sequence, each in self.lengths.items()]

    @staticmethod
    def parse(values: dict[str, Any]) -> CacheInfo:
        def by_id(member: str) -> dict[int, Any]:
            return {each["id"]: each[member] for each in values["sequences"] if member in each}

        sizes = {"lengths": by_id("lengths"), "sequence_bytes": by_id("bytes")}
        return record(CacheInfo, values | sizes | {"sequence_idle_s": by_id("idle_s")})


def _listed(tokens: Any) -> Any:
    return tokens.tolist() if hasattr(tokens, "tolist") else tokens


class Cache:
    """A handle from `Client.create_cache` or `Client.cache`. Leaving a `with` block deletes it."""

    def __init__(self, link: Link, name: str) -> None:
        self.name = name
        self.path = path_of(name)  # on a server
        self._link = link

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(NotFound):
            self.delete()

    def attention(
        self, /, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, **arguments: Any
    ) -> Result[Tensor]:
        """Writes k and v, if given, at `position` or `positions`; then attends over the history.

        Takes `layer`, `seq_ids` and all that `Client.attention` takes.
        """
        return self._link.attend(self.name, {"q": q, "k": k, "v": v, **arguments})

    def write(self, /, k: Tensor, v: Tensor | None = None, **arguments: Any) -> Metrics:
        """Writes without attending."""
        return self._link.attend(self.name, {"k": k, "v": v, **arguments}).metrics

    def new_sequence(self) -> int:
        """Makes an empty sequence, and gives its id."""
        return int(call_json(self._link, Operation("run", "sequences", self.name))["id"])

    def publish(self, sequence: int, tokens: Any, salt: str | None = None) -> None:
        """Offers the sequence's first `len(tokens)` tokens for reuse."""
        self._run("publish", sequence, tokens=_listed(tokens), salt=salt)

    def match(
        self, sequence: int, tokens: Any, salt: str | None = None, replace: bool = False
    ) -> int:
        """Starts the sequence from the longest published prefix, and gives that length."""
        reply = self._run("match", sequence, tokens=_listed(tokens), salt=salt, replace=replace)
        return int(reply["length"])

    def save(self, sequence: int, replace: bool = False) -> None:
        """Returns once the sequence would survive a power cut.

        With `replace`, it overrides a version that another server has saved meanwhile.
        """
        self._run("save", sequence, replace=replace)

    def fork(self, source: int, to: int, length: int | None = None, replace: bool = False) -> None:
        """Makes sequence `to` share the first `length` tokens of `source`, or all of them."""
        self._run("fork", source, to=to, length=length, replace=replace)

    def export_sequence(self, sequence: int) -> bytes:
        """The sequence as a safetensors file."""
        return bytes(self._link.call(Operation("get", "", self.name, int(sequence))))

    def import_sequence(self, sequence: int, file: bytes) -> None:
        self._link.call(Operation("put", "", self.name, int(sequence)), [file])

    def delete_sequence(self, sequence: int) -> None:
        self._link.call(Operation("delete", "", self.name, int(sequence)))

    def info(self) -> CacheInfo:
        return CacheInfo.parse(call_json(self._link, Operation("get", cache=self.name)))

    def delete(self) -> None:
        self._link.call(Operation("delete", cache=self.name))

    def _run(self, name: str, sequence: int, /, **message: object) -> Any:
        return call_json(self._link, Operation("run", name, self.name, int(sequence)), message)
