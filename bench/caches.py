"""Cached decoding as whole HTTP round trips on loopback. Writes docs/performance.md."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Callable
from itertools import cycle

import ml_dtypes
import numpy as np
import safetensors.numpy

from bench.document import publish_for_cpu, table
from bench.launch import BINARY, Server
from bench.wire import Exchange, in_turns, timed

THREADS = os.environ.get("ATTND_THREADS", "2")
Q_HEADS, KV_HEADS, WIDTH = 32, 8, 128
ELEMENT_BYTES = {"bf16": 2, "int8": 1}
BEYOND_CACHE_BYTES = 1 << 30
CHUNK = 4096


def body(batch: int, tokens: int, names: str) -> bytes:
    random = np.random.default_rng(0)
    shapes = {name: (batch, Q_HEADS if name == "q" else KV_HEADS, tokens, WIDTH) for name in names}
    return safetensors.numpy.save(
        {
            name: random.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)
            for name, shape in shapes.items()
        }
    )


class Cache:
    """A cache of the shape of an 8B model's, filled to `tokens` in every layer."""

    def __init__(
        self, server: Server, dtype: str, batch: int, tokens: int, layers: int = 1
    ) -> None:
        self.port, self.batch, self.tokens, self.layers = server.port, batch, tokens, layers
        self.path = f"/v1/caches/{dtype}-{batch}-{tokens}-{layers}"
        self.layer_bytes = batch * tokens * KV_HEADS * 2 * WIDTH * ELEMENT_BYTES[dtype]
        geometry = {"layers": layers, "kv_heads": KV_HEADS, "head_dim": WIDTH, "dtype": dtype}
        self.call("PUT", "", json.dumps(geometry).encode())()
        chunk = body(batch, min(tokens, CHUNK), "kv")
        for layer in range(layers):
            for position in range(0, tokens, CHUNK):
                self.call("POST", f"/attention?layer={layer}&position={position}", chunk)()

    def call(self, method: str, path: str = "", data: bytes = b"") -> Exchange:
        return Exchange(self.port, method, self.path + path, data)

    def stepper(self, names: str = "qkv") -> Callable[[], float]:
        """Writes one token a call, and attends if there is a q, layer after layer."""
        data, paths = body(self.batch, 1, names), f"/attention?position={self.tokens}&layer="
        steps = cycle([self.call("POST", f"{paths}{i}", data) for i in range(self.layers)])
        return timed(lambda: next(steps)())

    def size(self) -> int:
        return int(json.loads(self.call("GET")().body)["bytes"])


def memory_limit_ms() -> float:
    """The time in which this machine reads a gigabyte."""
    command = [str(BINARY.with_name("attn-bench")), "--memory-limit", THREADS]
    return 1e3 / float(subprocess.check_output(command))


def decoding(server: Server, name: str, batch: int, tokens: int) -> list[list[str]]:
    layers = BEYOND_CACHE_BYTES // (batch * tokens * KV_HEADS * 2 * WIDTH)
    caches = {
        dtype: Cache(server, dtype, batch, tokens, layers // size)
        for dtype, size in ELEMENT_BYTES.items()
    }
    ms = in_turns({"limit": memory_limit_ms} | {key: c.stepper() for key, c in caches.items()}, 9)
    rows = []
    for dtype, cache in caches.items():
        share = cache.layer_bytes / 1e9 * ms["limit"] / ms[dtype]
        note = f"{share:.0%} of the memory read limit"
        note += f"; {ms['bf16'] / ms[dtype]:.2f} times bf16" if dtype == "int8" else ""
        rows.append([f"{name}, {dtype} cache", f"{ms[dtype]:.2f} ms", note])
        cache.call("DELETE")()
    return rows


def shared_prefix(server: Server, batch: int = 32, tokens: int = 16384) -> list[str]:
    """A step for forks of one prompt, beside one for unshared sequences, and a prefill."""
    forks, apart = Cache(server, "bf16", 1, tokens, 4), Cache(server, "bf16", batch, tokens)
    for to in range(1, batch):
        forks.call("POST", "/sequences/0/fork", json.dumps({"to": to}).encode())()
    forks.batch = batch
    prefill = Exchange(
        server.port, "POST", "/v1/attention?causal&verify=none", body(1, 2048, "qkv")
    )
    ms = in_turns(
        {"forks": forks.stepper(), "apart": apart.stepper(), "prefill": prefill.compute_ms}
    )
    share = batch * tokens / ms["forks"] / (2048 * 2049 / 2 / ms["prefill"])
    for cache in forks, apart:
        cache.call("DELETE")()
    note = f"{ms['apart'] / ms['forks']:.1f} times as fast as unshared; "
    note += f"{share:.0%} of a prefill's arithmetic rate"
    return [f"{batch} forks of a {tokens // 1024}k prompt", f"{ms['forks']:.1f} ms", note]


def small_calls(server: Server) -> list[list[str]]:
    caches = {tokens: Cache(server, "bf16", 1, tokens) for tokens in (128, 1024, 131072)}
    health = timed(Exchange(server.port, "GET", "/healthz"))
    appends = {str(tokens): caches[tokens].stepper("kv") for tokens in (1024, 131072)}
    ms = in_turns({"health": health, "step": caches[128].stepper(), **appends})
    return [
        [
            "A step at 128 tokens",
            f"{ms['step']:.3f} ms",
            f"{ms['step'] / ms['health']:.2f} times `/healthz`",
        ],
        [
            "Appending at 128k tokens",
            f"{ms['131072']:.3f} ms",
            f"{ms['131072'] / ms['1024']:.2f} times that at 1k",
        ],
    ]


def memory(server: Server, dtype: str) -> list[str]:
    cache = Cache(server, dtype, 1, 8192)
    alone = cache.size()
    for to in range(1, 17):
        cache.call("POST", "/sequences/0/fork", json.dumps({"to": to}).encode())()
    note = (
        f"{alone / cache.layer_bytes - 1:.2%} over raw; 16 forks add {cache.size() / alone - 1:.2%}"
    )
    return [f"8k tokens of one layer, {dtype}", f"{alone / 2**20:.2f} MiB", note]


def main() -> None:
    with Server(f"--threads={THREADS}", "--idle-timeout-s=3600") as server:
        rows = decoding(server, "decode-32k", 1, 32768) + decoding(server, "decode-b16", 16, 4096)
        rows += [shared_prefix(server)]
        rows += small_calls(server) + [memory(server, dtype) for dtype in ELEMENT_BYTES]
    publish_for_cpu("performance.md", "caches", table(["What", "Measured", "Which is"], rows))


if __name__ == "__main__":
    main()
