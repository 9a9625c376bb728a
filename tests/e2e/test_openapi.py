"""The server does what /openapi.json says. tests/proto compares it with the option table."""

import re
import subprocess
import sys
from pathlib import Path

from wire import send

from bench.launch import ROOT, Server


def test_it_lists_every_route(server):
    reply = send(server, "GET", "/openapi.json")
    assert reply.body == (ROOT / "proto/openapi.json").read_bytes()
    listed = {
        (method.upper(), path)
        for path, item in reply.json["paths"].items()
        for method in item.keys() - {"parameters"}
    }
    assert listed == set(
        re.findall(r'\{"([A-Z]+)", "(/.*?)"', (ROOT / "server/routes.c").read_text())
    )


def test_schemathesis(tmp_path):
    program, settings = (
        Path(sys.executable).with_name("schemathesis"),
        Path(__file__).with_name("schemathesis.toml"),
    )
    with Server("--log=none") as server:
        command = [program, "--config-file", settings, "run", f"{server.url}/openapi.json"]
        subprocess.run(command, cwd=tmp_path, check=True)
