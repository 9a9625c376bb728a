"""Times FLASH_ATTN_EXT alone, in a process of its own, since each build has its own libraries.

Arguments: the cache's type, queries, keys, layers and threads. It answers each line of input with
the seconds that one layer takes.
"""

from __future__ import annotations

import sys
import time

import numpy as np

from bench.llama.ggml import Graph, encode

HEADS, KV_HEADS, WIDTH = 32, 8, 128  # an 8B Llama's
DISTINCT_KEYS = 256


def layer_bytes(kind: str, keys: int) -> int:
    bits = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q4_0": 4.5}[kind]
    return int(2 * keys * KV_HEADS * WIDTH * bits / 8)


def main(kind: str, queries: int, keys: int, layers: int, threads: int) -> None:
    random = np.random.default_rng(0)
    with Graph(threads, layers * layer_bytes(kind, keys) + (1 << 28)) as graph:
        q = graph.by_head(graph.tensor(random.normal(size=(queries, HEADS, WIDTH)), "f32"))
        hidden = np.arange(keys) > np.arange(keys - queries, keys)[:, None]
        mask = graph.tensor(np.where(hidden, -np.inf, 0), "f16")
        for _ in range(layers):
            k, v = (graph.empty((keys, KV_HEADS, WIDTH), kind) for _ in range(2))
            for cache in k, v:
                rows = encode(random.normal(size=(DISTINCT_KEYS, KV_HEADS, WIDTH)), kind).ravel()
                graph.bytes(cache).reshape(-1, rows.size)[:] = rows
            operands = q, graph.by_head(k), graph.by_head(v), mask, None
            graph.add(graph.op("flash_attn_ext_rows", *operands, WIDTH**-0.5, 0, 0))
        for line in sys.stdin:
            start = time.perf_counter()
            for _ in range(int(line)):
                graph.compute()
            print("seconds", (time.perf_counter() - start) / layers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
