"""The server does what /openapi.json says. tests/proto compares it with the option table."""

import re
import subprocess
import sys
from pathlib import Path

import torch
from wire import Cache, send

from bench.launch import ROOT, Server


def test_it_lists_every_route(server):
    reply = send(server, "GET", "/openapi.json")
    assert reply.body == (ROOT / "proto/openapi.json").read_bytes()
    listed = {
        (method.upper(), path)
        for path, item in reply.json["paths"].items()
        for method in item.keys() - {"parameters"}
    }
    assert listed == {tuple(route.split()) for route in send(server, "GET", "/").json["routes"]}


def test_schemathesis(tmp_path):
    program, settings = (
        Path(sys.executable).with_name("schemathesis"),
        Path(__file__).with_name("schemathesis.toml"),
    )
    with Server("--log=none") as server:
        # With these, generated calls get past 404.
        geometry = {"layers": 1, "kv_heads": 1, "head_dim": 2, "dtype": "bf16"}
        Cache(server, "kept", **geometry).attend(
            {"k": torch.ones(9, 2), "v": torch.ones(9, 2)}, position=0
        )
        command = [program, "--config-file", settings, "run", f"{server.url}/openapi.json"]
        subprocess.run(command, cwd=tmp_path, check=True)
        served = re.findall(
            r'route="(.*?)",status="200"', send(server, "GET", "/metrics").body.decode()
        )
    on_a_cache = {f"/v1/caches/{{name}}/{end}" for end in ("sequences/{id}", "sequences/{id}/fork")}
    assert on_a_cache <= set(served)
