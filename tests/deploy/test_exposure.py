"""With the settings that each file gives it, the server starts and lets no stranger in."""

import http.client
import re
from contextlib import closing

import pytest
import yaml
from cluster import Cluster

import attnd
from bench.launch import ROOT, Server

IMAGE = dict(
    re.findall(
        r"(ATTND_\w+)=(\S+)", re.search(r"^ENV .*", (ROOT / "Dockerfile").read_text(), re.M)[0]
    )
)
COMPOSE = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
NO_DELAY = "--drain-delay-s=0"


def status(address, **headers):
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/v1/caches", headers=headers)
        return connection.getresponse().status


def test_the_image_needs_the_key_that_its_documented_command_gives():
    with pytest.raises(RuntimeError, match="--allow-anonymous"):
        Server(env=IMAGE)
    command = re.search(r"^docker run .*", (ROOT / "docs/deployment.md").read_text(), re.M)[0]
    with Server(env=IMAGE | dict(re.findall(r"-e (\w+)=(\S+)", command))) as server:
        assert status(f"127.0.0.1:{server.port}") == 401


@pytest.mark.parametrize("name", ["attnd", "caches", "kserve"])
def test_each_kubernetes_file_asks_for_a_key(name):
    text = (ROOT / f"deploy/kubernetes/{name}.yaml").read_text()
    assert "ATTND_API_KEY" in text
    assert "kubectl create secret" in text
    assert "ANONYMOUS" not in text


def test_compose_serves_only_this_machines_programs(tmp_path):
    assert "ports" not in COMPOSE["attnd"]
    published = [port for service in COMPOSE.values() for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in published} == {"127.0.0.1"}
    with Server(NO_DELAY, env=IMAGE | COMPOSE["attnd"]["environment"]) as server:
        assert status(f"127.0.0.1:{server.port}", Host="172.18.0.2:8080") == 200  # as Prometheus

    with Cluster(
        tmp_path, lambda n: ["--allow-anonymous"], COMPOSE["haproxy"]["environment"]
    ) as cluster:
        cluster.open()
        cluster.start(2, drain_s=0)
        address = cluster.url.removeprefix("http://")
        assert attnd.Client(cluster.url).caches() == []
        for host in ("localhost", "LOCALHOST.:8080", "[::1]:8080", "haproxy:8080"):
            assert status(address, Host=host) == 200
        for host in ("site.example:8080", "localhost.site.example", "site.example, localhost"):
            assert status(address, Host=host) in (400, 403)
        assert status(address, Origin="https://site.example") == 403
        assert status(address, Origin=cluster.url) == 200
