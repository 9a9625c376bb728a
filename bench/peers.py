"""attnd beside its peers, on the same tensors and threads. Writes docs/performance.md.

Arguments pick the parts to run: kernels, limits, service, softmax.
"""

from __future__ import annotations

import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import safetensors.torch
import torch

from bench import models
from bench.document import cpu_kind, publish, publish_for_cpu, table
from bench.launch import ROOT, Server
from bench.peer_kernels import PEERS, Problem
from bench.wire import Exchange, in_turns, timed

PAGE = "performance.md"
THREADS = int(os.environ.get("ATTND_THREADS", "2"))
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# batch, query heads, key heads, queries, keys, head size, causal
WORKLOADS = {
    "bert": (8, 12, 12, 512, 512, 64, False),
    "phi2": (1, 32, 32, 2048, 2048, 80, True),
    "llama": (1, 32, 8, 4096, 4096, 128, True),
    "decode-32k": (1, 32, 8, 1, 32768, 128, False),
    "decode-b16": (16, 32, 8, 1, 4096, 128, False),
    "48 KiB": (1, 4, 4, 16, 16, 64, False),
}
STANDARD = list(WORKLOADS)[:5]


def make_problem(name: str, dtype: torch.dtype) -> Problem:
    batch, q_heads, kv_heads, queries, keys, width, causal = WORKLOADS[name]
    torch.manual_seed(0)
    q = torch.randn(batch, q_heads, queries, width).to(dtype)
    k, v = (torch.randn(batch, kv_heads, keys, width).to(dtype) for _ in "kv")
    return Problem(q, k, v, causal)


def prepare(port: int, problem: Problem, query: str = "verify=none") -> Exchange:
    body = safetensors.torch.save({"q": problem.q, "k": problem.k, "v": problem.v})
    return Exchange(port, "POST", f"/v1/attention?causal={problem.causal}&{query}", body)


def output_of(exchange: Exchange) -> torch.Tensor:
    return safetensors.torch.load(exchange().body)["output"]


def check_agreement(name: str, theirs: torch.Tensor, ours: torch.Tensor) -> None:
    error = (theirs.reshape(ours.shape).double() - ours.double()).norm() / ours.double().norm()
    if not error <= max(4 * torch.finfo(ours.dtype).eps, 1e-4):
        raise SystemExit(f"{name} and attnd disagree: relative L2 error {error:.2g}")


def fastest_form(peer: str, problem: Problem, ours: torch.Tensor) -> Callable[[], float] | None:
    candidates = []
    for build in PEERS[peer]:
        for form in problem.forms():
            if kernel := build(form, THREADS):
                check_agreement(peer, kernel.output, ours)
                candidates.append(kernel.ms)
    return min(candidates, key=lambda run: min(run(), run()), default=None)


def race(server: Server, problem: Problem) -> dict[str, float]:
    exchange = prepare(server.port, problem)
    ours = output_of(exchange)
    peers = {peer: run for peer in PEERS if (run := fastest_form(peer, problem, ours))}
    return in_turns({"attnd": exchange.compute_ms, **peers})


def kernels(server: Server) -> None:
    results = {}
    for name in STANDARD:
        for label in DTYPES:
            results[f"{name} {label}"] = times = race(server, make_problem(name, DTYPES[label]))
            print(name, label, {key: round(ms, 1) for key, ms in times.items()}, flush=True)
    rows = [
        [
            label,
            *(f"{times[name]:.1f}" if name in times else "" for name in ["attnd", *PEERS]),
            f"{min(times[peer] for peer in PEERS if peer in times) / times['attnd']:.2f}",
        ]
        for label, times in results.items()
    ]
    header = ["Workload", "attnd", *PEERS, "Fastest peer / attnd"]
    publish_for_cpu(PAGE, "peers", table(header, rows))


def limits(_: Server) -> None:
    """Picks from the kernel benchmark's output."""
    groups = ["standard/", "precisions/", "backends/llama"]
    output = subprocess.check_output([ROOT / "build/attn-bench", *groups], text=True)
    pattern = r"^\w+/(\S+)/(\w+) +(.*?) +[\d.]+ +([\d.]+)x +\S+ \S+ +(\d+%)"
    found = {row[:3]: row[3:] for row in re.findall(pattern, output, re.M)}

    def cell(name: str, dtype: str, variant: str, share: bool) -> str:
        return str(found.get((name, dtype, variant), ("", ""))[share])

    columns = {
        **{dtype: (dtype, "", True) for dtype in DTYPES},
        "f32 on `avx2`": ("f32", "avx2", True),
        "`fast` / bf16": ("bf16", "fast", False),
        "int8 / bf16": ("bf16", "int8", False),
        "int8 and `fast` / bf16": ("bf16", "int8 fast", False),
    }
    rows = [[name, *(cell(name, *column) for column in columns.values())] for name in STANDARD]
    for row in rows:  # f16's first row runs int16
        row.append(f"{1 / float(f32):.2f}" if (f32 := cell(row[0], "f16", "f32", False)) else "")
    measured = output.splitlines()[1].removeprefix("limits: ")
    text = f"The limits are: {measured}.\n\n{table(['Workload', *columns, 'int16 / f32'], rows)}"
    publish_for_cpu(PAGE, "limits", text)


@contextmanager
def fastapi_peer() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", "uvicorn", "bench.fastapi_peer:app", "--log-level=error"]
        process = subprocess.Popen(
            [
                *command,
                f"--fd={listener.fileno()}",
                "--loop=uvloop",
                "--http=httptools",
                "--timeout-keep-alive=600",
            ],
            pass_fds=[listener.fileno()],
            env={**os.environ, "OMP_NUM_THREADS": str(THREADS)},
        )
        try:
            yield listener.getsockname()[1]
        finally:
            process.terminate()
            process.wait()


def service(server: Server) -> None:
    rows = []
    with fastapi_peer() as port:
        for name, query in (("bert", "verify=sample"), ("48 KiB", "verify=none")):
            problem = make_problem(name, torch.float32)
            ours, theirs = prepare(server.port, problem, query), prepare(port, problem)
            check_agreement("FastAPI", output_of(theirs), output_of(ours))
            mine, peer = in_turns({1: timed(ours), 2: timed(theirs)}, turn_s=0.5).values()
            rows.append(
                [f"{name} f32, `{query}`", f"{mine:.3g}", f"{peer:.3g}", f"{peer / mine:.1f}"]
            )
    publish(
        PAGE,
        "service",
        table([f"Round trip on {cpu_kind()}, ms", "attnd", "FastAPI + PyTorch", "Ratio"], rows),
    )


def softmax(server: Server) -> None:
    """Fast against accurate, over every layer of a real model at its longest context."""
    layers, rows = models.capture(*models.subject()), []
    for label in ("f32", "bf16"):
        total, worst = {"accurate": 0.0, "fast": 0.0}, 1.0
        for layer in layers:
            q, k, v = (tensor.to(DTYPES[label]) for tensor in (layer.q, layer.k, layer.v))
            modes = {
                mode: prepare(server.port, Problem(q, k, v, True), f"verify=none&softmax={mode}")
                for mode in total
            }
            turns = [{mode: modes[mode].compute_ms() for mode in modes} for _ in range(3)]
            for mode in total:
                total[mode] += sorted(turn[mode] for turn in turns)[1]
            worst = min(worst, models.pcc(output_of(modes["fast"]), layer.output))
        accurate, fast = total.values()
        rows.append(
            [label, f"{accurate:.0f}", f"{fast:.0f}", f"{accurate / fast:.3f}", f"{worst:.6f}"]
        )
    header = [
        f"{models.subject().label}, {models.subject().context} tokens, on {cpu_kind()}",
        "`accurate`, ms",
        "`fast`, ms",
        "Ratio",
        "Worst layer's PCC",
    ]
    publish(PAGE, "softmax", table(header, rows))


def main() -> None:
    parts = {"kernels": kernels, "limits": limits, "service": service, "softmax": softmax}
    with Server(f"--threads={THREADS}", "--idle-timeout-s=3600") as server:
        for name in sys.argv[1:] or parts:
            parts[name](server)


if __name__ == "__main__":
    main()
