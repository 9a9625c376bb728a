"""Sequences as files.

A float sequence is the file that one server would write, so it opens on any number of servers.
Quantised pages, and those behind which a window has freed others, cannot be dealt out again without
loss. Such a sequence is a file of its parts' own files.
"""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from attnd.cluster import _sequences
from attnd.cluster._attention import attend_cached
from attnd.cluster._layout import Layout, float_name, invalid
from attnd.errors import Conflict

_WHOLE, _PARTS = "attnd-kv", "attnd-kv-parts"
_BITS = {"F32": np.uint32, "F16": np.uint16, "BF16": np.uint16, "U8": np.uint8}
_BITS |= {"I8": np.int8, "I64": np.int64}

Tensors = dict[str, tuple[str, Any]]  # each one's safetensors dtype, and its bits


def _write(kind: str, version: int, tensors: Tensors) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": kind, "format_version": str(version)}}
    end = 0
    for name, (code, array) in tensors.items():
        start, end = end, end + array.nbytes
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = (array.tobytes() for _, array in tensors.values())
    return b"".join((len(text).to_bytes(8, "little"), text, *data))


def _read(file: bytes) -> tuple[tuple[str, str], Tensors]:
    data = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(bytes(file[8:data]))
    metadata, tensors = header.pop("__metadata__"), {}
    for name, entry in header.items():
        start, end = (data + offset for offset in entry["data_offsets"])
        bits = np.frombuffer(memoryview(file)[start:end], _BITS[entry["dtype"]])
        tensors[name] = entry["dtype"], bits.reshape(entry["shape"])
    return (metadata["format"], metadata["format_version"]), tensors


def _design(layout: Layout) -> str:
    """The cache's fields as a server writes them in a file, for a float dtype."""
    fields = layout.fields()
    names = ["layers", "kv_heads", "head_dim", "value_dim", "window", "dtype", "value_from_key"]
    texts = {
        name: re.sub(r'[][" ]', "", json.dumps(fields[name])) for name in names if fields[name]
    }
    texts |= {"model": fields["model"]} if fields["model"] else {}
    return ", ".join(f"{name} {text}" for name, text in texts.items())


def _plain_design(layers: int, k: Any, v: Any, dtype: str) -> str:
    """The fields that a file of version 1 implies."""
    sizes = f"kv_heads {k.shape[1]}, head_dim {k.shape[2]}, value_dim {v.shape[2]}"
    return f"layers {layers}, {sizes}, dtype {dtype.lower()}"


def _widths(layout: Layout) -> list[int]:
    """By layer, the channels that are stored for one head of one token."""
    pairs = zip(layout.head_dim, layout.value_dim, strict=True)
    return [key + (0 if layout.latent else value) for key, value in pairs]


def _by_layer(rows: Any, shapes: list[tuple[int, ...]]) -> list[Any]:
    pieces = np.split(rows, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def export(layout: Layout, sequence: int) -> bytes:
    lengths = _sequences.lengths(layout, sequence)
    files = layout.servers.each(lambda n: layout.parts[n].export_sequence(sequence))
    parts = [_read(file)[1] for file in files]
    if not float_name(layout.part["dtype"]) or any(
        "extents" not in part or part["extents"][1][:, 1].any() for part in parts
    ):
        named = {f"part_{n}": ("U8", np.frombuffer(file, np.uint8)) for n, file in enumerate(files)}
        return _write(_PARTS, 1, named)

    code = layout.part["dtype"].upper()
    shapes = [*zip(lengths, layout.kv_heads, _widths(layout), strict=True)]
    layers = [np.empty(shape, _BITS[code]) for shape in shapes]
    for server, part in enumerate(parts):
        tracks: list[tuple[int, ...]] = []
        for length, heads, width in shapes:
            tracks.append((layout.held(server, length), heads // layout.groups, width))
            tracks.append((length, layout.groups + layout.log_width))
        held = _by_layer(part["rows"][1].view(_BITS[code]), tracks)[::2]
        for whole, share in zip(layers, held, strict=True):
            first = layout.group(server) * share.shape[1]
            tokens = layout.position(server, np.arange(len(share)))
            whole[tokens, first : first + share.shape[1]] = share

    design = _design(layout)
    k, v = np.split(layers[0], layout.head_dim[:1], 2)
    if design == _plain_design(layout.layers, k, v, code):
        k, v = np.split(np.concatenate(layers), layout.head_dim[:1], 2)
        return _write(
            _WHOLE, 1, {"lengths": ("I64", np.array(lengths)), "k": (code, k), "v": (code, v)}
        )
    tensors = {
        "extents": ("I64", np.array([[length, 0] for length in lengths])),
        "rows": ("U8", np.concatenate([layer.ravel() for layer in layers]).view(np.uint8)),
        "design": ("U8", np.frombuffer(design.encode(), np.uint8)),
    }
    return _write(_WHOLE, 2, tensors)


def _conflict(problem: str) -> Conflict:
    return Conflict(f"the sequence is from {problem}", 409, "conflict", "design")


def _layers_in(layout: Layout, version: str, tensors: Tensors) -> list[Any]:
    """Each layer of one server's file, as [tokens, heads, the key's and the value's channels]."""
    dtype = float_name(layout.part["dtype"])
    if not dtype or (version != "1" and tensors["extents"][1][:, 1].any()):
        raise _conflict(
            "one server, but a cluster can split such a file only in a float dtype, and if no "
            "window has freed tokens"
        )
    if version == "1":
        lengths, (code, k), (v_code, v) = tensors["lengths"][1], tensors["k"], tensors["v"]
        design = _plain_design(len(lengths), k, v, code if code == v_code else f"{code}, {v_code}")
        rows = np.concatenate([k, v], 2).ravel()
    else:
        lengths, rows = tensors["extents"][1][:, 0], tensors["rows"][1]
        design = tensors["design"][1].tobytes().decode()
    if design != _design(layout):
        raise _conflict(f"a cache with {design}, but this one has {_design(layout)}")
    if min(lengths) < 0:
        raise ValueError("a length is negative")
    bits = rows.view(_BITS[layout.part["dtype"].upper()])
    if dtype == "bfloat16":  # which NumPy lacks
        bits, dtype = bits.astype(np.uint32) << 16, "float32"
    shapes = zip(lengths, layout.kv_heads, _widths(layout), strict=True)
    return _by_layer(bits.view(dtype), [*shapes])


def import_(layout: Layout, sequence: int, file: bytes) -> None:
    parts, layers = [], []
    try:
        kind, tensors = _read(file)
        if kind == (_PARTS, "1"):
            parts = [tensors[f"part_{n}"][1].tobytes() for n in range(len(tensors))]
        elif kind in ((_WHOLE, "1"), (_WHOLE, "2"), (_WHOLE, "3")):
            layers = _layers_in(layout, kind[1], tensors)
        else:
            raise ValueError(f"it has format {kind[0]!r}, version {kind[1]!r}")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise invalid(
            "file", f"is no exported sequence that this client reads: {error!r}"
        ) from None
    if not layers and len(parts) != len(layout.servers):
        raise _conflict(f"{len(parts)} servers, but this cluster has {len(layout.servers)}")

    with _sequences.staged(layout, sequence, True) as scratch:
        if parts:
            layout.servers.each(lambda n: layout.parts[n].import_sequence(scratch, parts[n]))
        else:
            _sequences.begin(layout, scratch)
        for layer, rows in enumerate(layers):
            k, v = np.split(rows[None], [layout.head_dim[layer]], 3)
            place = {"layer": layer, "seq_ids": [scratch], "position": 0, "layout": "blhd"}
            if len(rows):
                attend_cached(layout, {"k": k, "v": None if layout.latent else v} | place)
        _sequences.lengths(layout, scratch)
