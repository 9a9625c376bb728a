"""How a server on loopback stands up to overload and abuse. Writes docs/operations.md."""

from __future__ import annotations

import argparse
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import safetensors.numpy

import attnd
from bench.caches import Cache, body
from bench.document import publish, read, table
from bench.launch import Server
from bench.load import Outcome, drive, scenarios, tensors
from bench.wire import Exchange, timed


@contextmanager
def meanwhile(action: Callable[[], object], pause_s: float = 0) -> Iterator[list[float]]:
    """Repeats the action during the block, and gives its milliseconds."""
    times: list[float] = []
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause_s):
            times.append(timed(action)())

    with ThreadPoolExecutor(1) as thread:
        task = thread.submit(repeat)
        try:
            yield times
        finally:
            done.set()
        task.result()


def overload() -> list[str]:
    def best_rate() -> float:
        return max(drive(server.url, requests, connections, 5).rate for connections in (2, 8))

    requests = [("/v1/attention", safetensors.numpy.save(tensors(4, 1, 512, 64)))]
    with Server("--max-queue=50") as server:
        before = best_rate()
        with meanwhile(Exchange(server.port, "GET", "/readyz"), 0.05) as probes:
            got = drive(server.url, requests, 512, 30)
        peak = (before + best_rate()) / 2  # a shared machine's speed drifts
    return [
        "512 connections on a queue of 50",
        f"{got.right} right, {got.refused} refused, {got.wrong + got.broken} else; "
        f"{got.rate / peak:.0%} of the peak; the slowest probe took {max(probes):.0f} ms",
    ]


def fairness(batch: int) -> list[str]:
    with Server() as server:
        cache = Cache(server, "bf16", batch, 2048)
        step = cache.call("POST", "/attention?position=2048", body(batch, 1, "qkv"))
        prefill = Exchange(
            server.port,
            "POST",
            "/v1/attention?causal=true",
            safetensors.numpy.save(tensors(32, 8, 4096, 128)),
        )
        with meanwhile(step, 0.002) as idle:
            time.sleep(8)
        with meanwhile(step, 0.002) as busy:
            end = time.monotonic() + 8
            while time.monotonic() < end:
                prefill()
    idle_p99, busy_p99 = (np.percentile(times, 99) for times in (idle, busy))
    return [
        f"Decode steps for a batch of {batch}, beside `llama` prefills",
        f"p99 {busy_p99:.1f} ms, against {idle_p99:.1f} ms when idle",
    ]


def endurance() -> list[str]:
    def leave_early() -> None:
        cut = int(random.integers(2 * len(whole)))
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(whole[:cut])

    def footprint() -> str:
        time.sleep(1)
        descriptors = len(os.listdir(f"/proc/{server.process.pid}/fd"))
        return f"{server.memory() >> 20} MiB and {descriptors} descriptors"

    random, footprints = np.random.default_rng(0), []
    outcomes: list[Outcome] = []
    with Server("--log=none") as server, scenarios(server.url) as all_requests:
        path, body = all_requests["small"][0]
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        whole = head.encode() + body
        tiny = ("/v1/attention", safetensors.numpy.save(tensors(1, 1, 16, 64)))
        bad = [(path, body[:999]), (path, b'{"q": [[1], [2, 3]]}'), (f"{path}&scale=x", tiny[1])]
        requests = (
            [(path, body), (path, tiny[1]), (path, tiny[1]), *bad] * 20
            + [tiny]
            + all_requests["decode"][:1]
        )
        left = 0
        while sum(each.right for each in outcomes) < 1_000_000 and len(outcomes) < 60:
            with meanwhile(leave_early, 0.005) as leavers:
                outcomes.append(drive(server.url, requests, 16, 10))
            left += len(leavers)
            footprints.append(footprint())
    errors = sum(each.wrong + each.broken + each.refused for each in outcomes)
    return [
        f"{sum(each.right for each in outcomes)} mixed requests, half of them bad, "
        f"and {left} disconnects",
        f"{errors} wrong or lost; {footprints[0]} after 10 s, {footprints[-1]} at the end",
    ]


def memory() -> list[str]:
    def call(_: int) -> int:
        try:
            attnd.Client(server.url, retries=0).attention(**largest, verify="none")
        except attnd.AttndError as error:
            return error.status
        return 200

    largest = {"q": np.ones((1, 8, 1, 128), np.float32)}
    largest |= dict.fromkeys("kv", np.ones((1, 8, 30000, 128), np.float32))
    with Server("--max-in-flight=256M") as server, ThreadPoolExecutor(16) as threads:
        statuses = list(threads.map(call, range(32)))
        peak = server.memory("VmHWM") >> 20
    return [
        "32 requests of 234 MiB, 16 at once, with `--max-in-flight 256M`",
        f"{statuses.count(200)} served, {statuses.count(503)} refused; peak memory {peak} MiB",
    ]


TRIALS: dict[str, Callable[[], list[str]]] = {
    "overload": overload,
    "step": partial(fairness, 1),
    "batch": partial(fairness, 48),
    "memory": memory,
    "endurance": endurance,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TRIALS, help="run one trial, and keep the other rows")
    only = parser.parse_args().only
    before = [line[2:-2].split(" | ") for line in read("operations.md", "trials").splitlines()[2:]]
    rows = [
        trial() if only in (None, name) else before[i]
        for i, (name, trial) in enumerate(TRIALS.items())
    ]
    publish("operations.md", "trials", table(["Trial", "Result"], rows))


if __name__ == "__main__":
    main()
