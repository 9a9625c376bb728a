"""Real S3 servers on loopback, which check signatures. For benchmarks and tests."""

from __future__ import annotations

import json
import os
import subprocess
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.launch import free_port, until

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not/a+secret"}

Command = tuple[list[str], dict[str, str]]  # with its environment


class Store:
    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self.process, self.bucket = process, f"http://127.0.0.1:{port}/caches"

    def curl(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        signing = "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", ":".join(KEYS.values())
        unsigned = "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"
        command = ["curl", "-sfm", "5", *signing, *unsigned, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    def keys(self, url: str) -> list[str]:
        listing = self.curl(f"{self.bucket}/?list-type=2&prefix={url.rpartition('/')[2]}").stdout
        return [part.partition("<")[0] for part in listing.split("<Key>")[1:]]


def seaweedfs(folder: Path, port: int) -> Command:
    credentials = dict(zip(["accessKey", "secretKey"], KEYS.values(), strict=True))
    identity = {"name": "tester", "credentials": [credentials], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = "master", "volume", "filer", "s3"
    settings = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")} | {
        "s3.port": port,
        "s3.port.iceberg": 0,
        "s3.config": "s3.json",
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.volumeSizeLimitMB": 256,
        "master.telemetry": "false",
        "volume.max": 50,
    }
    return ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())], {}


def minio(folder: Path, port: int) -> Command:
    env = dict(zip(["MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"], KEYS.values(), strict=True))
    env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_DOMAIN": "s3.localhost"}
    return ["minio", "server", "--certs-dir=certs", f"--address=127.0.0.1:{port}", "data"], env


@contextmanager
def running(server: Callable[[Path, int], Command], folder: Path) -> Iterator[Store]:
    """With one empty bucket."""
    folder.mkdir(exist_ok=True)
    port = free_port()
    command, env = server(folder, port)
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=folder, env=os.environ | env, stdout=log, stderr=log
        ) as process,
    ):
        try:
            store = Store(process, port)
            create = "-XPUT", store.bucket
            until(lambda: process.poll() is not None or store.curl(*create).returncode == 0)
            assert process.poll() is None, (folder / "log").read_text()
            # For its first 15 s, SeaweedFS lets a write into a new folder hang.
            probe = "-T", __file__, "-H", "If-None-Match: *"
            until(lambda: not store.curl(*probe, f"{store.bucket}/{uuid.uuid4()}/a/b").returncode)
            yield store
        finally:
            process.kill()
