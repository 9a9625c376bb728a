"""The server's side of a RemoteCache: one sequence for each row of the batch."""

from __future__ import annotations

import secrets
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple, NoReturn

import safetensors.torch
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

import attnd
from attnd._tensors import dtype_name
from attnd.hf._host import host_tensor

PAGE_TOKENS = 64
_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Shape(NamedTuple):
    """The fields of a cache that depend on the layer."""

    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None = None
    value_from_key: bool = False


def _shapes_in(info: attnd.CacheInfo) -> list[Shape]:
    sizes = [
        each if isinstance(each, list) else [each] * info.layers
        for each in (info.kv_heads, info.head_dim, info.value_dim)
    ]
    return [Shape(h, d, v, None, info.value_from_key) for h, d, v in zip(*sizes, strict=True)]


def _exported(cache: attnd.Cache, sequence: int) -> list[torch.Tensor]:
    """For each layer of a cache of floats, its [tokens, heads, key and value]. The tokens that a
    window has freed are zeros."""
    file = safetensors.torch.load(cache.export_sequence(sequence))
    if "lengths" in file:
        return list(torch.cat([file["k"], file["v"]], -1).split(file["lengths"].tolist()))
    info = cache.info()
    elements, layers = file["rows"].view(_FLOATS[info.dtype]), []
    for (length, first), shape in zip(file["extents"].tolist(), _shapes_in(info), strict=True):
        width = shape.head_dim + (0 if shape.value_from_key else shape.value_dim)
        count = (length - first) * shape.kv_heads * width
        held, elements = elements[:count].view(-1, shape.kv_heads, width), elements[count:]
        layers.append(pad(held, (0, 0, 0, 0, first, 0)))
    return layers


def _unused_id() -> int:
    """Others may use a cache of the same name, now or after it has expired."""
    return secrets.randbits(53)


class Sequences:
    """Layers of one shape share a cache on the server. A row has the same id in each cache."""

    def __init__(
        self, client: attnd.Client, name: str | None, layers: int, fields: dict[str, Any]
    ) -> None:
        """`fields` go to `create_cache`. If the dtype among them is None, the keys' is taken."""
        self.first = client.cache(name or f"hf-{uuid.uuid4().hex}")
        self.ids: list[int] = []
        self.shapes: dict[int, Shape] = {}  # of the layers that have been written
        self._client, self._layers, self._fields = client, layers, fields
        self._options = {"sparse": "sketch"} if fields.get("sketch") else {}
        self._exclusive = not name  # nobody else knows the caches' names
        self.lasting = False  # the first cache holds published prefixes, and outlives this
        self._caches: dict[Shape, attnd.Cache] = {}
        self.origin: list[int] = []  # the detached sequences that these were forked from

    def open_lasting(self, probe: Callable[[], list[Shape]]) -> None:
        """Makes or joins one cache for all layers. Only a model that did not make it is probed.

        Salts keep models apart, so any whose layers fit may join it.
        """
        fields, shapes = self._fields, None
        with suppress(attnd.NotFound):
            info = self.first.info()
            shapes = _shapes_in(info) if info.model == fields["model"] else None
            fields = fields | {"model": info.model}
        shapes = shapes or probe()
        sizes = {key: [getattr(shape, key) for shape in shapes] for key in Shape._fields[:3]}
        fields = fields | sizes | {"value_from_key": shapes[0].value_from_key}
        self._client.create_cache(self.first.name, layers=len(shapes), **fields)
        self.shapes, self.lasting = dict(enumerate(shapes)), True
        self._caches = dict.fromkeys(shapes, self.first)

    def match(self, rows: list[list[int]], padding: list[int], salt: str, more_than: int) -> int:
        """Gives the columns that padding and a published prefix cover in every row. If those are
        enough, the prefixes replace the rows."""
        unused, ends = list[int](), list[int]()
        try:
            for tokens, start in zip(rows, padding, strict=True):
                unused.append(self.first.new_sequence())
                ends.append(start + self.first.match(unused[-1], tokens, salt, replace=True))
            if min(ends) > more_than:
                self.ids, unused = unused, self.ids
        finally:
            for sequence in unused:
                self.first.delete_sequence(sequence)
        return min(ends)

    def publish(self, row: int, tokens: list[int], salt: str) -> None:
        self.first.publish(self.ids[row], tokens, salt)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a pickled RemoteCache would share its sequences on attnd with this one: "
            "use copy.deepcopy, or export them"
        )

    def write(
        self, layer: int, position: int | list[int], shape: Shape, arguments: dict[str, Any]
    ) -> attnd.Result[Any]:
        """Takes k and v in `blhd` among the arguments, and attends too if those hold a q."""
        place: dict[str, Any] = {"position": position}
        rows, starts = arguments["k"].shape[0], position == 0
        if isinstance(position, list):  # and k may be packed
            place, rows, starts = {"positions": position}, len(position), not any(position)
        if starts and rows != len(self.ids):
            self.close()
            self.ids = [row if self._exclusive else _unused_id() for row in range(rows)]
        if not self.lasting and shape not in self.shapes.values():
            number = list(self._caches).index(shape) if shape in self._caches else len(self._caches)
            self._caches[shape] = self._client.create_cache(
                f"{self.first.name}.{number}" if number else self.first.name,
                layers=self._layers,
                **self._fields | {"dtype": self._fields["dtype"] or arguments["k"].dtype},
                **shape._asdict(),
            )
        place |= {"layer": layer, "seq_ids": self.ids, "layout": "blhd"}
        place |= {"v": None} if shape.value_from_key else {}
        result = self._caches[shape].attention(**self._options | arguments | place)
        self.shapes[layer] = shape
        return result

    def attend(self, layer: int, arguments: dict[str, Any]) -> attnd.Result[Any]:
        cache = self._caches[self.shapes[layer]]
        return cache.attention(layer=layer, seq_ids=self.ids, **self._options | arguments)

    def truncate(self, layer: int, length: int | list[int]) -> None:
        if shape := self.shapes.get(layer):
            sizes = len(self.ids), 1, shape.kv_heads
            k, v = (torch.zeros(*sizes, width, device="cpu") for width in shape[1:3])
            self.write(
                layer, length, shape, {"q": None, "k": k, "v": v, "kv_lens": [0] * len(self.ids)}
            )

    def read(self, padding: list[int]) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's keys and values in `blhd`, with zeros as padding. They may go on past its
        length."""
        rows = {cache: [_exported(cache, each) for each in self.ids] for cache in self._in_use()}
        layers = {}
        for layer, shape in self.shapes.items():
            held = zip(rows[self._caches[shape]], padding or [0] * len(self.ids), strict=True)
            tokens = pad_sequence([pad(row[layer], (0, 0, 0, 0, n, 0)) for row, n in held], True)
            k = tokens[..., : shape.head_dim]
            layers[layer] = k, k if shape.value_from_key else tokens[..., shape.head_dim :]
        return layers

    def _in_use(self) -> list[attnd.Cache]:
        return list(dict.fromkeys(self._caches[shape] for shape in self.shapes.values()))

    def _fork(self, source: int) -> int:
        target = _unused_id()
        for cache in self._in_use():
            cache.fork(source, target)
        return target

    def copy(self) -> Sequences:
        other = Sequences(self._client, self.first.name, self._layers, self._fields)
        self._exclusive = False
        other._caches, other.shapes = self._caches, dict(self.shapes)
        other.lasting = self.lasting
        other.ids = [self._fork(source) for source in self.ids]
        return other

    def select(self, rows: torch.Tensor) -> None:
        """Makes row i continue row rows[i]. Only rows that are taken twice are forked."""
        if not self.ids:
            return
        old, new = self.ids, list[int]()
        for source in host_tensor(old)[rows.cpu()].tolist():
            new.append(self._fork(source) if source in new else source)
        self.ids = new
        for sequence in set(old) - set(new):
            for cache in self._in_use():
                cache.delete_sequence(sequence)

    def detach(self) -> dict[str, Any]:
        """Leaves the sequences on the server, in place of their origin, and describes them."""
        for cache, sequence in product(self._in_use(), self.ids):
            with suppress(attnd.Conflict):  # the server has no data directory
                cache.save(sequence)
        for cache, sequence in product(self._in_use(), self.origin):
            with suppress(attnd.NotFound):
                cache.delete_sequence(sequence)
        dtype = self._fields["dtype"]
        description = {
            "name": self.first.name,
            "fields": self._fields | {"dtype": dtype and dtype_name(dtype)},
            "lasting": self.lasting,
            "ids": self.ids,
            "layers": [[i, self._caches[s].name, list(s)] for i, s in self.shapes.items()],
        }
        self.ids, self.origin, self.shapes, self._exclusive = [], [], {}, False
        return description

    @classmethod
    def attach(cls, client: attnd.Client, layers: int, description: dict[str, Any]) -> Sequences:
        """Forks them, so that whatever becomes of these, the description stays true."""
        self = cls(client, description["name"], layers, description["fields"])
        self.lasting, caches = description["lasting"], dict[str, attnd.Cache]()
        for layer, name, sizes in description["layers"]:
            self.shapes[layer] = Shape(*sizes)
            self._caches[Shape(*sizes)] = caches.setdefault(name, client.cache(name))
        try:
            self.ids = [self._fork(source) for source in description["ids"]]
        except attnd.NotFound as error:
            error.args = (f"the handle has expired, or has been closed or detached again: {error}",)
            raise
        self.origin = list(description["ids"])
        return self

    def close(self) -> None:
        """Frees the sequences, and each cache in which nobody else has any."""
        ids, self.ids, self.origin, self.shapes = self.ids + self.origin, [], [], {}
        for cache in dict.fromkeys(self._caches.values()) if ids else ():
            for sequence in () if self._exclusive else ids:
                with suppress(attnd.NotFound):
                    cache.delete_sequence(sequence)
            with suppress(attnd.NotFound):
                if self._exclusive or not (self.lasting or cache.info().lengths):
                    cache.delete()
