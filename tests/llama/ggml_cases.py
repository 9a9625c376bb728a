"""Attention ops for ggml's graphs, each with its exact result."""

import re
from dataclasses import dataclass

import numpy as np

from bench.llama.ggml import call, encode


def decode(rows, kind):
    """What ggml's bytes stand for."""
    if kind in ("f32", "f16"):
        return rows.view(np.float32 if kind == "f32" else np.float16).astype(float)
    if kind == "bf16":
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(float)
    blocks = rows.reshape(*rows.shape[:-1], -1, 34 if kind == "q8_0" else 18)
    scales, codes = blocks[..., :2].copy().view(np.float16).astype(float), blocks[..., 2:]
    nibbles = np.concatenate([codes & 15, codes >> 4], -1) - 8.0
    return (scales * (codes.view(np.int8) if kind == "q8_0" else nibbles)).reshape(
        *rows.shape[:-1], -1
    )


def hiding(visible):
    return np.where(visible, 0, -np.inf)


def causal(queries, used, keys, window=None):
    """As llama.cpp makes it, with the keys padded."""
    behind = np.arange(used - queries, used)[:, None] - np.arange(keys)
    return hiding((behind >= 0) & (behind < (window or keys)))


def traces(log):
    return [dict(re.findall(r"(\w+)=(\S+)", line)) for line in re.findall("attnd: ran .*", log)]


@dataclass
class Op:
    queries: int = 1
    keys: int = 256
    heads: tuple = (8, 2)
    widths: tuple = (64, 64)
    types: tuple = ("f16", "f16")
    streams: int = 1
    mask: np.ndarray | None = None  # [stream, head, query, key], or its last axes
    rows: np.ndarray | None = None  # [stream, column]
    sinks: bool = False
    max_bias: float = 0
    softcap: float = 0
    latent: bool = False  # the values are the start of the keys
    seed: int = 0

    def add_to(self, graph, mask=None):
        """`mask` is a tensor that the graph has already."""
        random, (heads, kv_heads) = np.random.default_rng(self.seed), self.heads
        caches = self.streams if self.rows is None else 1
        self.q = random.normal(size=(self.streams, self.queries, heads, self.widths[0]))
        self.k, self.v = (
            random.normal(size=(caches, self.keys, kv_heads, width)) for width in self.widths
        )
        self.tensors = [graph.tensor(self.k, self.types[0]), graph.tensor(self.v, self.types[1])]
        k, v = map(graph.by_head, self.tensors)
        if self.latent:
            self.v = self.k[..., : self.widths[1]]
            head = encode(self.k, self.types[0]).shape[-1]
            steps = head * kv_heads, head, head * kv_heads * self.keys
            v = graph.op("view_4d", k, self.widths[1], self.keys, kv_heads, caches, *steps, 0)
        if self.mask is not None:
            self.mask_tensor = mask = mask or graph.tensor(self.mask, "f16")
        rows = None if self.rows is None else graph.tensor(self.rows, "i32")
        numbers = self.widths[0] ** -0.5, self.max_bias, self.softcap
        q = graph.by_head(graph.tensor(self.q, "f32"))
        self.node = graph.op("flash_attn_ext_rows", q, k, v, mask, rows, *numbers)
        self.sink_logits = random.normal(3, 2, heads) if self.sinks else np.full(heads, -np.inf)
        if self.sinks:
            call("flash_attn_ext_add_sinks", self.node, graph.tensor(self.sink_logits, "f32"))
        graph.add(self.node)
        return self

    def slopes(self):
        """From the ALiBi paper's code."""
        power = 1 << self.heads[0].bit_length() - 1
        own, finer = (2 ** (-self.max_bias * np.arange(1, n + 1) / n) for n in (power, 2 * power))
        return np.concatenate([own, finer[::2]])[: self.heads[0]]

    def exact(self):
        k, v = (decode(encode(x, t), t) for x, t in zip((self.k, self.v), self.types, strict=True))
        if self.rows is not None:
            k, v = k[0, self.rows], v[0, self.rows]
        k, v = (x.repeat(self.heads[0] // self.heads[1], 2).swapaxes(1, 2) for x in (k, v))
        logits = self.q.swapaxes(1, 2) @ k.swapaxes(2, 3) * self.widths[0] ** -0.5
        if self.softcap:
            logits = self.softcap * np.tanh(logits / self.softcap)
        if self.mask is not None:
            logits = logits + self.slopes()[:, None, None] * self.mask.astype(np.float16)
        weights = np.exp(logits)
        total = weights.sum(-1, keepdims=True) + np.exp(self.sink_logits)[:, None, None]
        return (weights @ v / np.where(total == 0, 1, total)).swapaxes(1, 2)

    def output(self, graph):
        return graph.bytes(self.node).view(np.float32).reshape(*self.q.shape[:3], -1).copy()

    def check(self, graph):
        """Bounds every row's error. With logits near 1, q, k, the weights and v each add one
        rounding, of 2^-24 in f32 and 2^-8 in bf16. Sums in f32 add some tens more. A prompt over
        f16 keys gets int16 products, whose stated bound is 1e-3."""
        bound = 2**-17 if self.types[0] in ("f32", "f16") else 4 * 2**-8
        if self.types[0] == "f16" and self.queries * self.heads[0] > 16 * self.heads[1]:
            bound = 1e-3
        exact = self.exact()
        error = np.linalg.norm(self.output(graph) - exact, axis=-1)
        assert (error <= bound * np.linalg.norm(exact, axis=-1)).all(), error.max()
