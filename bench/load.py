"""Drives a server with wrk, and checks each reply. The key, if any, is ATTND_API_KEY."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

import attnd
from bench.document import publish, table
from bench.launch import Server

KEY = os.environ.get("ATTND_API_KEY")
HEADERS = {"Authorization": f"Bearer {KEY}"} if KEY else {}
SEQUENCES = 8

Request = tuple[str, bytes]  # a path and a body


class Outcome(NamedTuple):
    right: int
    refused: int  # with a 503
    wrong: int
    broken: int  # connections that failed or timed out
    seconds: float
    p50_ms: float
    p99_ms: float

    @property
    def rate(self) -> float:
        return self.right / self.seconds


def tensors(q_heads: int, kv_heads: int, tokens: int, width: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    heads = {"q": q_heads, "k": kv_heads, "v": kv_heads}
    return {
        name: random.standard_normal((1, heads[name], tokens, width), np.float32) for name in heads
    }


@contextmanager
def scenarios(url: str, key: str | None = KEY) -> Iterator[dict[str, list[Request]]]:
    """Small calls, prefill, decoding over a cache that lives as long as the block, and a mix."""
    small = [("/v1/attention?verify=none", safetensors.numpy.save(tensors(4, 4, 16, 64)))]
    prefill = [("/v1/attention?causal=true", safetensors.numpy.save(tensors(8, 2, 1024, 64)))]
    client, context, decode = attnd.Client(url, api_key=key), tensors(1, 8, 2048, 128), []
    with client.create_cache(
        f"load-{os.getpid()}", layers=1, kv_heads=8, head_dim=128, dtype="bf16", ttl_s=600
    ) as cache:
        for sequence in range(SEQUENCES):
            cache.write(context["k"], context["v"], position=0, seq_ids=[sequence])
            step = tensors(32, 8, 1, 128) | {"seq_ids": np.array([sequence])}
            decode.append((f"{cache.path}/attention?position=2048", safetensors.numpy.save(step)))
        yield {
            "small": small,
            "prefill": prefill,
            "decode": decode,
            "mix": small * 8 + decode * 4 + prefill,
        }


def fetch(url: str, request: Request, headers: Mapping[str, str] = HEADERS) -> bytes:
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url + request[0], request[1], dict(headers))
        ) as reply:
            return bytes(reply.read())
    except urllib.error.HTTPError as refusal:
        if refusal.code != 400:  # which a request that is bad on purpose should get
            raise
        return refusal.read()


def drive(
    url: str,
    requests: list[Request],
    connections: int,
    seconds: int,
    headers: Mapping[str, str] = HEADERS,
    pause_ms: int = 0,
) -> Outcome:
    """A reply is right if it ends in the bytes that the same request gave alone."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = []
        for number, request in enumerate(requests):
            body, ending = Path(folder, f"{number}.body"), Path(folder, f"{number}.ending")
            body.write_bytes(request[1])
            ending.write_bytes(fetch(url, request, headers)[-4096:])
            arguments += [request[0], str(body), str(ending)]
        flags = [
            f"-c{connections}",
            f"-d{seconds}",
            "-t1",
            "--timeout=60",
            *(f"-H{k}: {v}" for k, v in headers.items()),
        ]
        script = str(Path(__file__).with_suffix(".lua"))
        output = subprocess.check_output(
            ["wrk", *flags, "-s", script, url, "--", *arguments],
            env=os.environ | {"PAUSE_MS": str(pause_ms)},
        )
    return Outcome(**json.loads(output.splitlines()[-1]))


def throughput(url: str, connections: int, seconds: int) -> str:
    rows = []
    with scenarios(url) as all_requests:
        for name, requests in all_requests.items():
            got = drive(url, requests, connections, seconds)
            figures = [f"{got.rate:.0f}", f"{got.p50_ms:.2f}", f"{got.p99_ms:.2f}"]
            rows.append([name, *figures, str(got.refused), str(got.wrong + got.broken)])
    return table(
        [f"{connections} connections", "Requests/s", "p50, ms", "p99, ms", "503s", "Errors"], rows
    )


@contextmanager
def two_tenants() -> Iterator[Server]:
    """Their names, and their keys, are `decoding` and `flooding`."""
    tenants = [
        {"name": name, "key_sha256": [hashlib.sha256(name.encode()).hexdigest()]}
        for name in ("decoding", "flooding")
    ]
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump({"tenants": tenants}, file)
        file.flush()
        with Server(f"--tenants-file={file.name}") as server:
            yield server


def floods(seconds: int) -> str:
    """One tenant's decode steps, 2 ms apart, while another sends all that it can."""

    def call(arrays: dict[str, np.ndarray], query: str = "") -> list[Request]:
        return [(f"/v1/attention?verify=none{query}", safetensors.numpy.save(arrays))]

    def decode() -> Outcome:
        return drive(
            server.url, requests["decode"], 1, seconds, {"Authorization": "Bearer decoding"}, 2
        )

    def row(name: str, got: Outcome, rate: str) -> list[str]:
        return [
            name,
            rate,
            f"{got.p50_ms:.2f} ({got.p50_ms / idle.p50_ms:.1f}x)",
            f"{got.p99_ms:.2f} ({got.p99_ms / idle.p99_ms:.1f}x)",
            str(got.refused + got.wrong + got.broken),
        ]

    tiny, large = tensors(1, 1, 16, 64), tensors(8, 8, 4096, 128)
    large["q"] = large["q"][:, :, :1].copy()
    kept = {"Authorization": "Bearer flooding"}
    kinds = {
        "`llama` prefills of 1024 tokens, on 8 connections": (
            call(tensors(32, 8, 1024, 128), "&causal=true"),
            8,
            kept,
        ),
        "Tiny calls, on 256 connections": (call(tiny), 256, kept),
        "The same, each on a new connection": (call(tiny), 256, kept | {"Connection": "close"}),
        "Bodies of 32 MiB, on 8 connections": (call(large), 8, kept),
    }
    with (
        two_tenants() as server,
        scenarios(server.url, "decoding") as requests,
        ThreadPoolExecutor(1) as thread,
    ):
        idle = decode()
        rows = [row("None", idle, "")]
        for name, (flood, connections, headers) in kinds.items():
            task = thread.submit(drive, server.url, flood, connections, seconds + 3, headers)
            time.sleep(2)
            rows.append(row(name, decode(), f"{task.result().rate:.0f}"))
    return table(["Flood", "Its requests/s", "Step p50, ms", "Step p99, ms", "Failed steps"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a server of your own; by default one is started on loopback")
    parser.add_argument("--connections", type=int, default=8)
    parser.add_argument("--seconds", type=int, default=5, help="for each scenario")
    parser.add_argument("--only", choices=["throughput", "floods"], help="run one of the two parts")
    arguments = parser.parse_args()
    if arguments.url:
        if arguments.only == "floods":
            parser.error("the floods need a server of their own, so they take no --url")
        print(throughput(arguments.url.rstrip("/"), arguments.connections, arguments.seconds))
        return
    if arguments.only != "floods":
        with Server() as server:
            text = throughput(server.url, arguments.connections, arguments.seconds)
        publish("operations.md", "load", text)
    if arguments.only != "throughput":
        publish("tenants.md", "floods", floods(arguments.seconds))


if __name__ == "__main__":
    main()
