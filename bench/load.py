"""Drives a server with wrk, and checks each reply. The key, if any, is ATTND_API_KEY."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
def scenarios(url: str) -> Iterator[dict[str, list[Request]]]:
    """Small calls, prefill, decoding over a cache that lives as long as the block, and a mix."""
    small = [("/v1/attention?verify=none", safetensors.numpy.save(tensors(4, 4, 16, 64)))]
    prefill = [("/v1/attention?causal=true", safetensors.numpy.save(tensors(8, 2, 1024, 64)))]
    client, context, decode = attnd.Client(url, api_key=KEY), tensors(1, 8, 2048, 128), []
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


def fetch(url: str, request: Request) -> bytes:
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url + request[0], request[1], HEADERS)
        ) as reply:
            return bytes(reply.read())
    except urllib.error.HTTPError as refusal:
        if refusal.code != 400:  # which a request that is bad on purpose should get
            raise
        return refusal.read()


def drive(url: str, requests: list[Request], connections: int, seconds: int) -> Outcome:
    """A reply is right if it ends in the bytes that the same request gave alone."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = []
        for number, request in enumerate(requests):
            body, ending = Path(folder, f"{number}.body"), Path(folder, f"{number}.ending")
            body.write_bytes(request[1])
            ending.write_bytes(fetch(url, request)[-4096:])
            arguments += [request[0], str(body), str(ending)]
        flags = [
            f"-c{connections}",
            f"-d{seconds}",
            "-t1",
            "--timeout=60",
            *(f"-H{k}: {v}" for k, v in HEADERS.items()),
        ]
        script = str(Path(__file__).with_suffix(".lua"))
        output = subprocess.check_output(["wrk", *flags, "-s", script, url, "--", *arguments])
    return Outcome(**json.loads(output.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="a server of your own; by default one is started on loopback")
    parser.add_argument("--connections", type=int, default=8)
    parser.add_argument("--seconds", type=int, default=5, help="for each scenario")
    arguments, rows = parser.parse_args(), []
    with ExitStack() as stack:
        url = (arguments.url or stack.enter_context(Server()).url).rstrip("/")
        for name, requests in stack.enter_context(scenarios(url)).items():
            got = drive(url, requests, arguments.connections, arguments.seconds)
            rows.append(
                [
                    name,
                    f"{got.rate:.0f}",
                    f"{got.p50_ms:.2f}",
                    f"{got.p99_ms:.2f}",
                    str(got.refused),
                    str(got.wrong + got.broken),
                ]
            )
    text = table(
        [
            f"{arguments.connections} connections",
            "Requests/s",
            "p50, ms",
            "p99, ms",
            "503s",
            "Errors",
        ],
        rows,
    )
    if arguments.url:
        print(text)
    else:
        publish("operations.md", "load", text)


if __name__ == "__main__":
    main()
