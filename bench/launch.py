"""Starts the real server on loopback, for benchmarks and tests."""

from __future__ import annotations

import http.client
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BINARY = ROOT / os.environ.get("ATTND_BINARY", "build/attnd")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    """A running attnd on a free port. Leaving the `with` block stops it and checks its exit."""

    def __init__(
        self, *flags: str, env: Mapping[str, str] | None = None, launcher: Sequence[str] = ()
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the server
        self.process = subprocess.Popen(
            [*launcher, BINARY, "--port=0", *flags],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, **(env or {})},
        )
        assert self.process.stdout
        self.greeting: str = self.process.stdout.readline() + self.process.stdout.readline()
        address = re.search(r"https?://\S+:(\d+)", self.greeting)
        if not address:
            self.process.wait()
            raise RuntimeError(f"attnd did not start: {self.log()}")
        self.url: str = address[0]
        self.port = int(address[1])

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        expected = self.process.returncode or 0  # unless the caller has killed it and waited
        self.process.terminate()
        self.process.communicate(timeout=120)
        with self._log:
            if self.process.returncode != expected:
                raise RuntimeError(
                    f"attnd exited with {self.process.returncode}: {self.log()[-8000:]}"
                )

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.url.partition("://")[2], timeout=600)

    def gauge(self, name: str) -> float:
        """A sample of /metrics, by its name after `attnd_`."""
        with closing(self.connect()) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        return float(text.split(f"\nattnd_{name} ")[1].split()[0])

    def log(self) -> str:
        """What it has written to standard error."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode()

    def memory(self, field: str = "VmRSS") -> int:
        """A field of /proc/PID/status, in bytes."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024
