"""What keeping caches gains and costs. Writes docs/storage.md.

An argument names the folder, on the disk to be measured, in which it makes its own.
"""

from __future__ import annotations

import json
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import attnd.hf
from bench import models
from bench.caches import THREADS, Cache, body
from bench.document import publish_for_cpu, table
from bench.launch import ROOT, Server
from bench.s3_servers import KEYS, minio, running
from bench.wire import Exchange, in_turns, timed


def serve(folder: Path | None, *flags: str) -> Server:
    kept = [f"--data-dir={folder}"] if folder else []
    return Server(f"--threads={THREADS}", "--idle-timeout-s=3600", *kept, *flags, env=KEYS)


def forget_files(folder: Path) -> None:
    """Drops them from Linux's page cache."""
    for path in (folder / "pages").iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(folder: Path) -> list[list[str]]:
    subject = models.subject()
    model, ids = models.load(subject.name), models.real_tokens(*subject)

    def seconds(server: Server) -> float:
        attnd.hf.register(server.url)
        model.set_attn_implementation("attnd")
        start = time.perf_counter()
        with attnd.hf.RemoteCache(model, prefix=ids) as cache:
            model(ids[:, cache.matched :], cache=cache, logits_to_keep=1)
            return time.perf_counter() - start

    with serve(folder) as server:
        prefill = seconds(server)
    forget_files(folder)
    with serve(folder) as server:
        cold = seconds(server)
    what = f"First token of {subject.label} at {subject.context} tokens, from a prefix on disk"
    return [[what, f"{cold:.2f} s", f"{prefill / cold:.0f} times sooner than a prefill"]]


def decode_step(folder: Path) -> list[list[str]]:
    """Means over long turns, so that the work in the background counts."""
    with (
        running(minio, folder / "s3") as store,
        serve(None) as plain,
        serve(folder / "kept") as kept,
        serve(folder / "shared", f"--store-url={store.bucket}") as shared,
    ):
        caches = [Cache(server, "bf16", 1, 4096, 32) for server in (plain, kept, shared)]
        steppers = [cache.stepper() for cache in caches]
        totals: list[list[float]] = [[] for _ in caches]
        for _ in range(4):
            for stepper, times in zip(steppers, totals, strict=True):
                for cache in caches[1:]:
                    cache.call("POST", "/sequences/0/save")()
                end = time.perf_counter() + 6
                while time.perf_counter() < end:
                    times.append(stepper())
    without, with_folder, with_bucket = map(statistics.fmean, totals)
    return [
        [
            "A decode step at 4k tokens",
            f"{with_folder:.3f} ms",
            f"{with_folder / without:.2f} times one without a data directory",
        ],
        [
            "The same on a sequence that is saved in a bucket",
            f"{with_bucket:.3f} ms",
            f"{with_bucket / with_folder:.2f} times one without a bucket",
        ],
    ]


def backups(folder: Path) -> list[list[str]]:
    """Steps with and without a backup of 1 GiB, in turns. curl shares the cores."""
    with serve(folder) as server:
        cache = Cache(server, "bf16", 1, 8192, 32)
        cache.call("POST", "/sequences/0/save")()
        step, seconds = cache.stepper(), []
        alone: list[float] = []
        beside: list[float] = []
        for _ in range(4):
            start = time.perf_counter()
            with subprocess.Popen(["curl", "-fsSo", os.devnull, f"{server.url}/v1/backup"]) as curl:
                while curl.poll() is None:
                    beside.append(step())
            assert curl.returncode == 0
            seconds.append(time.perf_counter() - start)
            while time.perf_counter() < start + 2 * seconds[-1]:
                alone.append(step())
    return [
        [
            f"A decode step at 8k tokens, during a backup of 1 GiB in {max(seconds):.1f} s",
            f"{statistics.fmean(beside):.3f} ms",
            f"{statistics.fmean(beside) / statistics.fmean(alone):.2f} times one without a backup",
        ]
    ]


def uploads(folder: Path, layers: int = 32) -> list[list[str]]:
    """Saves after a prompt, and then after each of several turns and steps."""
    rows, position = [], 0
    with (
        running(minio, folder / "s3") as store,
        serve(folder / "shared", f"--store-url={store.bucket}") as server,
        attnd.Client(server.url) as client,
    ):
        cache = client.create_cache("chat", layers=layers, kv_heads=8, head_dim=128, dtype="bf16")
        for tokens, saves in (2000, 1), (100, 20), (1, 20):
            k = torch.randn(1, 8, tokens, 128).bfloat16()
            before = server.gauge("store_uploaded_bytes_total")
            for _ in range(saves):
                for layer in range(layers):
                    cache.write(k, k, position=position, layer=layer)
                cache.save(0)
                position += tokens
            sent = (server.gauge("store_uploaded_bytes_total") - before) / saves
            rows.append(
                [
                    f"A save of {tokens} new token{'s' * (tokens > 1)} uploads",
                    f"{sent / 1024:,.0f} KiB",
                    f"{sent / (2 * layers * k.nbytes):.3f} times their bytes",
                ]
            )
    return rows


def disk_seconds(folder: Path) -> float:
    """Reads every file past the page cache, in large pieces."""
    buffer, start = mmap.mmap(-1, 8 << 20), time.perf_counter()
    for path in (folder / "pages").iterdir():
        file = os.open(path, os.O_RDONLY | os.O_DIRECT)
        while os.readv(file, [buffer]) == len(buffer):
            pass
        os.close(file)
    return time.perf_counter() - start


def loading(folder: Path) -> list[list[str]]:
    with serve(folder) as server:
        cache = Cache(server, "bf16", 1, 8192, 32)
    loads, reads = [], []
    for _ in range(5):
        forget_files(folder)
        reads.append(disk_seconds(folder))
        with serve(folder) as server:
            loads.append(
                timed(Exchange(server.port, "POST", f"{cache.path}/attention", body(1, 1, "q")))()
                / 1e3
            )
    load, read = statistics.median(loads), statistics.median(reads)
    rate = cache.layers * cache.layer_bytes / load / 1e9
    return [
        [
            "Loading a sequence of 1 GiB",
            f"{rate:.2f} GB/s",
            f"{read / load:.0%} of the disk's read rate",
        ]
    ]


def beyond_memory(folder: Path, memory: int = 256 << 20) -> list[list[str]]:
    k = torch.randn(1, 8, 8192, 128).bfloat16()
    count = 10 * memory // (2 * k.nbytes)
    with serve(folder, f"--cache-memory={memory}") as server, attnd.Client(server.url) as client:
        cache = client.create_cache("many", layers=1, kv_heads=8, head_dim=128, dtype="bf16")
        outputs = [
            cache.attention(k[:, :, :1], k, k + i, seq_ids=[i], position=0).output
            for i in range(count)
        ]
        times, held = [], 0.0
        for i, output in enumerate(outputs):
            start = time.perf_counter()
            assert torch.equal(cache.attention(k[:, :, :1], seq_ids=[i]).output, output)
            times.append(1e3 * (time.perf_counter() - start))
            held = max(held, server.gauge("cache_held_bytes"))
    return [
        [
            f"A step on each of {count} sequences, ten times the memory",
            f"{statistics.fmean(times):.0f} ms",
            f"every output exact, in {held / memory:.0%} of the limit",
        ]
    ]


def matching(prefixes: int = 100_000, tokens: int = 8192) -> list[str]:
    """A request that is refused for its id costs the parsing alone."""
    prompt = np.random.default_rng(0).integers(0, 50000, tokens).tolist()
    with serve(None, "--log=none") as server, attnd.Client(server.url) as client:
        cache = client.create_cache("prompts", layers=4, kv_heads=1, head_dim=8, dtype="bf16")
        for layer in range(4):
            cache.write(*np.ones((2, tokens, 8), np.float32), position=0, layer=layer)
        cache.publish(0, prompt)
        for salt in range(prefixes):
            cache.publish(0, prompt[:64], str(salt))

        def call(name: str) -> Exchange:
            message = {"tokens": prompt, "salt": None, "replace": True}
            return Exchange(
                server.port,
                "POST",
                f"{cache.path}/sequences/{name}/match",
                json.dumps(message).encode(),
            )

        found, refused = call("1"), call(str(2**53))
        assert json.loads(found().body) == {"length": tokens}
        ms = in_turns({"match": timed(found), "parse": timed(refused.send)})
    return [
        f"`match` of 8k tokens among {prefixes:,} prefixes",
        f"{ms['match']:.2f} ms",
        f"{ms['match'] - ms['parse']:.2f} ms beyond parsing",
    ]


def main() -> None:
    rows: list[list[str]] = []
    with torch.inference_mode():
        for part in first_token, decode_step, backups, uploads, loading, beyond_memory:
            with tempfile.TemporaryDirectory(
                dir=sys.argv[1] if sys.argv[1:] else ROOT / "build"
            ) as folder:
                rows += part(Path(folder))
    publish_for_cpu(
        "storage.md", "storage", table(["What", "Measured", "Which is"], [*rows, matching()])
    )


if __name__ == "__main__":
    main()
