"""A cached call in the terms of a server that holds every n-th page.

Such a server does not know where its keys stand. So causality, windows, ALiBi and block masks reach
it as one mask, which a causal decode step does not need. To keep that mask small, the queries go in
chunks, each with the new keys that it is the first to see.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from attnd._tensors import dtype_name, torch_of
from attnd.cluster._call import Arguments, Call, join
from attnd.cluster._layout import Layout, float_name, invalid
from attnd.merge import merge_states
from attnd.results import Result

_MASK_BYTES = 1 << 25
_WINDOW_SLACK = 128  # the tokens that a layer keeps beyond its window
_REPLACED = {"q", "k", "v", "q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_k"}
_REPLACED |= {"position", "positions"}
_POSITIONAL = {"causal", "align", "window_left", "window_right"}
_POSITIONAL |= {"mask", "block_mask", "alibi_slopes"}


def _array(tensor: Any) -> Any:
    """As a NumPy array of rank 4, in which no axis is expanded and no float is narrow."""
    torch = torch_of(tensor)
    strides = tensor.stride() if torch else tensor.strides
    tensor = tensor[(*(slice(None if stride else 1) for stride in strides), ...)]
    if float_name(dtype_name(tensor.dtype)) in ("float16", "bfloat16"):
        tensor = tensor.float() if torch else tensor.astype(np.float32)
    return np.asarray(tensor)[(None,) * (4 - tensor.ndim)]


def _pick(mask: Any, rows: Any, columns: Any) -> Any:
    for axis, indices in (2, rows), (3, columns):
        mask = mask.take(indices, axis, mode="clip") if mask.shape[axis] > 1 else mask
    return mask


class StripedCall:
    def __init__(
        self, call: Call, layout: Layout, layer: int, positions: list[int], rows: list[int]
    ) -> None:
        """A call that only reads has the lengths as its `positions`, and no `rows`."""
        self._call, self._layout, self._windowed = call, layout, bool(layout.window[layer])
        self._positions, self._lengths = np.array(positions), np.add(positions, rows)
        if "q" not in call:
            return
        given = call.arguments
        if given.get("return_block_mask"):
            raise invalid("return_block_mask", "cannot be used on a cache that is split by pages")
        self._dtype = float_name(given.get("out_dtype", dtype_name(given["q"].dtype)))
        if not self._dtype:
            raise invalid("out_dtype" if "out_dtype" in call else "q", "must be a float dtype")
        self._q_lens = np.array(call.lengths("q"))
        padded = given["q"].shape[-3 if call.layout == "blhd" else -2]
        self._queries = int(self._q_lens.max()) if call.offsets_of("q") else padded
        self._left = call.integer("window_left", -1, -1)
        self._right = call.integer("window_right", -1, -1)
        self._right = 0 if call.integer("causal", False) else self._right
        self._block = call.integer("block_size", 64, 1)
        self._shift = self._read_alignment()
        self._check_mask("mask", 1)
        self._check_mask("block_mask", self._block)

    def _read_alignment(self) -> Any:
        """Where each sequence's first query stands."""
        align = self._call.arguments.get("align", "none")
        if align not in ("none", "top_left", "bottom_right"):
            raise invalid("align", f"is {align!r}, but must be none, top_left or bottom_right")
        return (self._lengths - self._q_lens) * (align != "top_left")

    def _check_mask(self, name: str, block: int) -> None:
        if name not in self._call:
            return
        given, keys = self._call.arguments[name], max(int(self._lengths.max()), 1)
        full = [len(self._lengths), self._call.heads("q"), -(-self._queries // block)]
        full.append(-(-keys // block))
        pairs = zip(reversed(given.shape), reversed(full), strict=False)
        if given.ndim > 4 or any(size not in (1, needed) for size, needed in pairs):
            raise invalid(name, f"has shape {[*given.shape]}, which does not broadcast to {full}")
        mask = _array(given)
        if mask.dtype.kind in "iu" and not np.isin(mask, (0, 1)).all():
            raise invalid(name, "holds integers other than 0 and 1")
        if mask.dtype.kind == "f" and name == "block_mask":
            raise invalid(name, "must hold bools or integers")

    def chunks(self, server: int) -> Iterator[Arguments]:
        """The server's calls, in order."""
        layout = self._layout
        given = self._call.for_group(layout.group(server), layout.groups)
        rest = {name: given[name] for name in given.keys() - _REPLACED} | {"layout": "blhd"}
        if "q" not in given:
            yield rest | self._new_keys(server, given, self._positions, self._lengths)
            return
        rest = {name: rest[name] for name in rest.keys() - _POSITIONAL}
        rest |= {"return_lse": True, "out_dtype": "f64" if self._dtype == "float64" else "f32"}
        rest |= {"sinks": None} if layout.stripe(server) else {}
        written, step = self._positions, self._chunk_size(given)
        for start in range(0, self._queries, step):
            rows = np.arange(start, min(start + step, self._queries))
            real = rows < self._q_lens[:, None]  # [batch, rows], as are the next three
            places, lengths = self._shift[:, None] + rows, self._lengths[:, None]
            first = np.clip(places - self._left if self._left >= 0 else 0 * places, 0, lengths)
            end = np.clip(places + self._right + 1 if self._right >= 0 else lengths, 0, lengths)
            seen = (end * real).max(1) if start + step < self._queries else self._lengths
            before, written = written, np.maximum(written, seen)

            first, end, held = (
                layout.held(server, each) for each in (first, end, written[:, None])
            )
            keys, visible = max(int(held.max()), 1), None
            if (real & ((first > 0) | (end < held))).any():
                indices = np.arange(keys)
                visible = (first[:, None, :, None] <= indices) & (indices < end[:, None, :, None])
            chunk = rest | self._new_keys(server, given, before, written)
            chunk |= {"q": self._rows(given, "q", rows[None]), "q_lens": real.sum(1)}
            chunk["mask"] = self._mask(server, given, rows, keys, visible)
            if self._left >= 0:  # the least window around that mask, which keeps off freed pages
                reach = held - real.sum(1, keepdims=True) + (rows - start) - first
                chunk["window_left"] = int(reach.max(initial=0, where=real))
            yield chunk

    def _chunk_size(self, given: Arguments) -> int:
        masks = [_array(given[name]) for name in ("mask", "block_mask") if name in given]
        by_head = "alibi_slopes" in given or any(mask.shape[1] > 1 for mask in masks)
        size = 4 if "alibi_slopes" in given or "mask" in given else 1
        size *= self._call.heads("q") // self._layout.groups if by_head else 1
        keys = max(int(self._layout.held(0, self._lengths.max())), 1)  # the same for all servers
        rows = max(_MASK_BYTES // (size * keys * len(self._lengths)), 1)
        return min(rows, _WINDOW_SLACK) if self._windowed else rows

    def _rows(self, given: Arguments, name: str, rows: Any) -> Any:
        """Each sequence's own `rows` of q, k or v, in blhd. One past its end is any row."""
        tensor = given[name]
        if packed := self._call.offsets_of(name):
            return tensor[np.minimum(np.asarray(given[packed])[:-1, None] + rows, len(tensor) - 1)]
        tensor = tensor if self._call.layout == "blhd" else tensor.swapaxes(1, 2)
        return tensor[np.arange(len(tensor))[:, None], np.minimum(rows, tensor.shape[1] - 1)]

    def _new_keys(self, server: int, given: Arguments, start: Any, end: Any) -> Arguments:
        if "k" not in given:
            return {}
        start, end = self._layout.held(server, start), self._layout.held(server, end)
        indices = start[:, None] + np.arange(max((end - start).max(), 1))
        rows = self._layout.position(server, indices) - self._positions[:, None]
        tensors = {name: self._rows(given, name, rows) for name in "kv" if name in given}
        return tensors | {"positions": start, "kv_lens": end - start}

    def _mask(self, server: int, given: Arguments, rows: Any, held: int, visible: Any) -> Any:
        if not given.keys() & {"mask", "block_mask", "alibi_slopes"}:
            return visible
        keys, bias = self._layout.position(server, np.arange(held)), None
        for name, block in ("mask", 1), ("block_mask", self._block):
            if name in given:
                mask = _pick(_array(given[name]), rows // block, keys // block)
                if mask.dtype.kind == "f":
                    bias = mask
                else:
                    visible = (mask != 0) & (True if visible is None else visible)
        if "alibi_slopes" in given:
            distances = abs((self._shift[:, None] + rows)[:, None, :, None] - keys)
            slopes = _array(given["alibi_slopes"]).reshape(-1, 1, 1).astype(np.float32)
            bias = (0 if bias is None else bias) - slopes * distances.astype(np.float32)
        if bias is None or visible is None:
            return visible if bias is None else bias
        return np.where(visible, bias, -np.inf)

    def merge(self, stripes: list[list[Result[Any]]]) -> Result[Any]:
        """One group's result, from each stripe's chunks. Its metrics are not the whole's."""
        call, metrics = self._call, stripes[0][0].metrics
        if "q" not in call:
            return stripes[0][0]
        states = [
            (join([each.output for each in chunks], 1), join([each.lse for each in chunks], 2))
            for chunks in stripes
        ]
        if any((lse == np.inf).any() for _, lse in states):
            raise invalid(
                "q", "has logits past f32's range, so the servers' parts cannot be merged"
            )
        output, lse = merge_states(states, "blhd")
        if call.offsets_of("q"):
            real = np.arange(self._queries) < self._q_lens[:, None]
            output, lse = output[real], lse.swapaxes(1, 2)[real].T
        elif call.layout == "bhld":
            output = output.swapaxes(1, 2)
        if torch := torch_of(output):
            output = output.to(getattr(torch, str(self._dtype))).contiguous()
        else:
            output = output.astype(self._dtype, order="C")
        return Result(output, metrics, lse if call.arguments.get("return_lse") else None)
