"""A decode step on two one-core servers, against one. Writes docs/cluster.md.

With a number of tokens as its argument, it only prints the table.
"""

from __future__ import annotations

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import attnd
from bench.document import publish_for_cpu, table
from bench.launch import Server
from bench.wire import in_turns, timed

TOKENS, CHUNK = 128 << 10, 8 << 10
SHAPES = {  # query heads, and the cache's fields
    "8 key heads of 128, split by head": (32, {"kv_heads": 8, "head_dim": 128}),
    "1 key head of 256, split by pages": (8, {"kv_heads": 1, "head_dim": 256}),
}


def row(urls: list[str], tokens: int, heads: int, fields: dict[str, Any]) -> list[str]:
    random = np.random.default_rng(0)
    q = random.standard_normal((1, heads, 1, fields["head_dim"]), np.float32)
    kv = random.standard_normal((2, 1, fields["kv_heads"], CHUNK, fields["head_dim"]), np.float32)
    with ExitStack() as stack:

        def prepare(client: attnd.Client, name: str, length: int) -> partial[attnd.Result[Any]]:
            cache = stack.enter_context(client.create_cache(name, layers=1, dtype="bf16", **fields))
            for position in range(0, length, CHUNK):
                k, v = kv[:, :, :, : length - position]
                cache.write(k, v, position=position)
            k, v = kv[:, :, :, :1]
            return partial(cache.attention, q, k, v, position=length, causal=True)

        one = prepare(attnd.Client(urls[0]), "one", tokens)
        two = prepare(attnd.Cluster(urls), "two", tokens)
        halves = [prepare(attnd.Client(url), "half", tokens // 2) for url in urls]
        np.testing.assert_allclose(two().output, one().output, atol=1e-3)
        threads = stack.enter_context(ThreadPoolExecutor(2))
        both = timed(lambda: [*threads.map(lambda step: step(), halves)])
        ms = in_turns({"one": timed(one), "two": timed(two), "halves": both}, rounds=9)
    ratios = [f"{ms['one'] / ms[name]:.2f}" for name in ("two", "halves")]
    return [f"{ms['one']:.1f} ms", f"{ms['two']:.1f} ms", *ratios]


def main() -> None:
    tokens, cores = int(sys.argv[1]) if sys.argv[1:] else TOKENS, sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        launchers = [["taskset", "-c", str(core)] for core in (cores[0], cores[-1])]
        servers = (Server("--threads=1", "--log=none", launcher=each) for each in launchers)
        urls = [stack.enter_context(server).url for server in servers]
        rows = [[name, *row(urls, tokens, *shape)] for name, shape in SHAPES.items()]
    text = table(["Cache", "One server", "Two servers", "Speed-up", "Limit"], rows)
    if tokens == TOKENS:
        publish_for_cpu("cluster.md", "cluster", text)
    else:
        print(text)


if __name__ == "__main__":
    main()
