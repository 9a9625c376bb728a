"""A call in one padded form, whatever form the kernel takes, and its attention in f64."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

Array = Any  # NumPy's own annotations lose the type at nearly every operation


def rounded(x: Array, dtype: str) -> Array:
    """The nearest numbers of f32, f16 or bf16, as f32."""
    x = np.asarray(x, np.float32)
    if dtype == "bf16":
        bits = x.view(np.uint32)
        return ((bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)
    return x.astype(np.float16).astype(np.float32) if dtype == "f16" else x


def share(part: Array, whole: Array) -> Array:
    """The quotient, or zero where the divisor is zero."""
    return np.where(whole == 0, 0, part / np.where(whole == 0, 1, whole))


def softmax(scores: Array, sink: Array = -np.inf) -> Array:
    top = np.maximum(scores.max(-1, keepdims=True), sink)
    top = np.where(top == -np.inf, 0, top)
    weights = np.exp(scores - top)
    return share(weights, weights.sum(-1, keepdims=True) + np.exp(sink - top))


@dataclass(frozen=True, eq=False)
class Inputs:
    q: Array  # [B, H, Lq, D]
    k: Array  # [B, Hkv, Lk, D]
    v: Array  # [B, Hkv, Lk, Dv]
    q_lens: Array
    kv_lens: Array
    options: dict[str, Any]  # all else that the kernel gets
    dtype: str

    def but(self, **changes: Array) -> Inputs:
        """With other numbers in q, k, v or a tensor among the options."""
        own, options = {}, dict(self.options)
        for name, value in changes.items():
            if name in ("q", "k", "v"):
                whole = np.broadcast_to(value, getattr(self, name).shape)
                own[name] = rounded(whole.copy(), self.dtype)
            else:
                narrow = name == "mask" and value.dtype != bool
                options[name] = rounded(value, self.dtype) if narrow else value
        return replace(self, options=options, **own)

    def arguments(self) -> dict[str, Any]:
        """In the form that the options ask for: padded, packed or paged."""
        tensors = {"q": self.q, "k": self.k, "v": self.v}
        for name, x in tensors.items():
            packed = ("cu_seqlens_q" if name == "q" else "cu_seqlens_k") in self.options
            if packed:
                lengths = self.q_lens if name == "q" else self.kv_lens
                x = np.concatenate([x[b, :, :n] for b, n in enumerate(lengths)], 1)
            elif name != "q" and (table := self.options.get("block_table")) is not None:
                pages = x.reshape(*x.shape[:2], table.shape[1], -1, x.shape[3]).swapaxes(1, 2)
                x = pages.reshape(table.size, *pages.shape[2:])[np.argsort(table.ravel())]
            swapped = packed or "layout" in self.options
            tensors[name] = np.ascontiguousarray(x.swapaxes(-3, -2) if swapped else x)
        return tensors | self.options

    def padded(self, output: Array) -> Array:
        """A kernel's output as [B, H, Lq, Dv], with zeros for padded queries."""
        if "cu_seqlens_q" in self.options:
            output = [x.swapaxes(0, 1) for x in np.split(output, np.cumsum(self.q_lens)[:-1])]
        elif "layout" in self.options:
            output = output.swapaxes(1, 2)
        whole = np.zeros((*self.q.shape[:3], self.v.shape[3]))
        for b, length in enumerate(self.q_lens):
            whole[b, :, :length] = output[b][:, :length]
        return whole

    def by_query_head(self, x: Array) -> Array:
        return np.nan_to_num(x).astype(float).repeat(self.q.shape[1] // x.shape[1], 1)

    @property
    def scale(self) -> float:
        return float(self.options.get("scale", self.q.shape[3] ** -0.5))

    @cached_property
    def logits(self) -> Array:
        """[B, H, Lq, Lk]: scaled, but before the softcap and the bias."""
        return np.nan_to_num(self.q) @ self.by_query_head(self.k).swapaxes(2, 3) * self.scale

    @cached_property
    def rows(self) -> Array:
        """[B, H, Lq]: whether a query is no padding."""
        real = np.arange(self.q.shape[2]) < self.q_lens[:, None, None]
        return np.broadcast_to(real, self.q.shape[:3])

    @cached_property
    def ahead(self) -> Array:
        """[B, 1, Lq, Lk]: how far a key lies ahead of a query."""
        shift = (self.kv_lens - self.q_lens) * (self.options.get("align") == "bottom_right")
        positions = np.arange(self.q.shape[2])[:, None] + shift[:, None, None, None]
        return np.arange(self.k.shape[2]) - positions

    @cached_property
    def stored(self) -> Array:
        """[B, 1, 1, Lk]: whether a key is no padding."""
        return np.arange(self.k.shape[2]) < self.kv_lens[:, None, None, None]

    @cached_property
    def allowed(self) -> Array:
        """The keys that everything but the mask leaves to each query."""
        get, ahead = self.options.get, self.ahead
        seen = self.rows[..., None] & self.stored & (ahead <= (0 if get("causal") else np.inf))
        seen &= (ahead >= -get("window_left", np.inf)) & (ahead <= get("window_right", np.inf))
        if (blocks := get("block_mask")) is not None:
            i, j = (np.arange(size) // get("block_size", 64) for size in seen.shape[2:])
            seen &= blocks[:, :, i[:, None], j]
        return seen

    @cached_property
    def mask(self) -> Array:
        """As a term of the scores."""
        mask = np.asarray(self.options.get("mask", 0.0))
        term = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        return np.broadcast_to(term, self.allowed.shape)

    @cached_property
    def visible(self) -> Array:
        return self.allowed & (self.mask > -np.inf)

    @property
    def has_empty_rows(self) -> bool:
        return bool((self.rows & ~self.visible.any(-1)).any())

    @cached_property
    def alibi(self) -> Array:
        slopes = self.options.get("alibi_slopes", np.zeros(1))
        return np.broadcast_to(-slopes[:, None, None] * abs(self.ahead), self.allowed.shape)

    @property
    def sink(self) -> Array:
        return self.options.get("sinks", np.array([-np.inf]))[:, None, None].astype(float)

    def capped(self, logits: Array) -> Array:
        cap = self.options.get("softcap")
        return cap * np.tanh(logits / cap) if cap else logits

    def scores(self, logits: Array = None, mask: Array = None) -> Array:
        """The softmax's input, from these logits and this mask in place of the call's own."""
        capped = self.capped(self.logits if logits is None else logits)
        biased = capped + self.alibi + (self.mask if mask is None else mask)
        return np.where(self.allowed, biased, -np.inf)

    @cached_property
    def weights(self) -> Array:
        return softmax(self.scores(), self.sink)

    def weigh(self, weights: Array) -> Array:
        return weights @ self.by_query_head(self.v)

    def attend(self, scores: Array) -> Array:
        return self.weigh(softmax(scores, self.sink))

    @cached_property
    def output(self) -> Array:
        return self.weigh(self.weights)
