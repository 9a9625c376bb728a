"""The builds that are compared, each in a process that waits for its turn."""

from __future__ import annotations

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from bench.llama.ggml import BUILD, ROOT

THREADS = os.environ.get("ATTND_THREADS", "2")
OURS, STOCK, STOCK_NO_FLASH, IK = "attnd", "stock, -fa on", "stock, -fa off", "ik_llama.cpp"


def environment(name: str) -> dict[str, str]:
    """The stock build is our own libllama over an unpatched ggml."""
    if name not in (STOCK, STOCK_NO_FLASH):
        return {}
    return {"LD_LIBRARY_PATH": str(BUILD / "stock/bin"), "ATTND_LLAMA_BUILD": str(BUILD / "stock")}


class Contender:
    def __init__(self, name: str, *command: str | int | Path, options: str = "") -> None:
        self._name = name
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 - closed on exit
        ours = {"ATTND_GGML": "1", "ATTND_GGML_OPTIONS": options}
        self._process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=ROOT,
            env=os.environ | ours | environment(name),
        )

    def __enter__(self) -> Contender:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._process.communicate()
        with self._log:
            if not error and ("runs on attnd" in self._said()) != (self._name == OURS):
                raise RuntimeError(f"{self._name} ran on the wrong attention:\n{self._said()}")

    def _said(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def seconds(self, *request: int) -> float:
        assert self._process.stdin
        assert self._process.stdout
        print(*request, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("seconds "):
                return float(line.split()[1])
        raise RuntimeError(f"{self._name} stopped:\n{self._said()[-4000:]}")


def take_turns(runners: Mapping[str, Callable[[], float]], seconds: float) -> dict[str, float]:
    """Each runner's median, over as many rounds as begin within the time. There is at least one."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    end = time.perf_counter() + seconds
    while not all(samples.values()) or time.perf_counter() < end:
        for name, run in runners.items():
            time.sleep(0.03)  # the last runner's threads may still be spinning
            samples[name].append(run())
    return {name: statistics.median(values) for name, values in samples.items()}
