"""A real SeaweedFS on loopback, which checks signatures."""

import json
import subprocess
import uuid

import pytest
from loopback import free_port, until

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not/a+secret"}


class Store:
    def __init__(self, process, port):
        self.process, self.bucket = process, f"http://127.0.0.1:{port}/caches"

    def curl(self, *arguments):
        signing = "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", ":".join(KEYS.values())
        command = [
            "curl",
            "-sfm",
            "5",
            *signing,
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            *arguments,
        ]
        return subprocess.run(command, capture_output=True, text=True)

    def keys(self, url):
        listing = self.curl(f"{self.bucket}/?list-type=2&prefix={url.rpartition('/')[2]}").stdout
        return [part.partition("<")[0] for part in listing.split("<Key>")[1:]]


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweedfs")
    credentials = dict(zip(["accessKey", "secretKey"], KEYS.values(), strict=True))
    identity = {"name": "tester", "credentials": [credentials], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = [
        "weed",
        "server",
        "-s3",
        "-s3.config=s3.json",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
    ]
    command += [
        "-master.volumeSizeLimitMB=256",
        "-volume.max=50",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command + [f"-{name}={port}" for name, port in ports.items()],
            cwd=folder,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        try:
            running = Store(process, ports["s3.port"])
            until(
                lambda: (
                    process.poll() is not None
                    or running.curl("-XPUT", running.bucket).returncode == 0
                )
            )
            assert process.poll() is None, (folder / "log").read_text()
            # For its first 15 s, it lets a write into a new folder hang.
            probe = "-T", folder / "s3.json", "-H", "If-None-Match: *"
            until(
                lambda: (
                    running.curl(*probe, f"{running.bucket}/{uuid.uuid4()}/new/ready").returncode
                    == 0
                )
            )
            yield running
        finally:
            process.kill()


@pytest.fixture
def url(store, monkeypatch):
    """An empty folder of the bucket. Servers find its keys in the environment."""
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    return f"{store.bucket}/{uuid.uuid4().hex}"
