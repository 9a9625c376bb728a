"""Overlaps one batch's attention, on a server, with another batch's dense layers, here.

usage: overlap.py [URL]

Each half of the batch is a task. While one awaits its attention, the other multiplies. That pays
when the server has cores of its own.
"""

import asyncio
import sys
import time

import numpy as np
from numpy.typing import NDArray

import attnd

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, STEPS = 4, 8, 64, 1024, 8, 8
rng = np.random.default_rng(0)
weights = rng.standard_normal((LAYERS, HEADS * WIDTH, 3 * HEADS * WIDTH), np.float32) / 20
start = rng.standard_normal((BATCH, HEADS * WIDTH), np.float32)


async def decode(cache: attnd.AsyncCache, sequences: range) -> NDArray[np.float32]:
    x = start[sequences]
    for position in range(CONTEXT, CONTEXT + STEPS):
        for layer in range(LAYERS):
            q, k, v = np.split((x @ weights[layer]).reshape(len(x), -1, 1, WIDTH), 3, 1)
            place = {"layer": layer, "position": position, "seq_ids": [*sequences]}
            x = x + (await cache.attention(q, k, v, **place)).output.reshape(x.shape)
    return x


async def main(url: str = "http://127.0.0.1:8080") -> None:
    halves = range(BATCH // 2), range(BATCH // 2, BATCH)
    history = rng.standard_normal((2, BATCH, HEADS, CONTEXT, WIDTH), np.float32)
    sizes = {"layers": LAYERS, "kv_heads": HEADS, "head_dim": WIDTH, "dtype": "bf16"}
    async with (
        attnd.AsyncClient(url) as client,
        await client.create_cache("overlap", **sizes) as cache,
    ):
        for layer in range(LAYERS):
            await cache.write(history[0], history[1], layer=layer, position=0)
        clock = time.perf_counter()
        in_turn = [await decode(cache, half) for half in halves]
        print(f"One half after the other: {time.perf_counter() - clock:.3f} s")
        clock = time.perf_counter()
        overlapped = await asyncio.gather(*(decode(cache, half) for half in halves))
        print(f"Overlapped: {time.perf_counter() - clock:.3f} s")
    print("The results are", "the same." if np.array_equal(in_turn, overlapped) else "different.")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
