"""The files that run the servers of an attnd.Cluster."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import kubernetes_validate
import numpy as np
import pytest
import yaml
from s3_mock import S3
from test_exposure import IMAGE

import attnd
from bench.launch import ROOT, Server
from bench.s3_servers import KEYS

COMPOSE = ROOT / "deploy/compose-cluster.yaml"
KEY = "a key for the test"
Q, K, V = np.random.default_rng(0).standard_normal((3, 1, 1, 300, 32), np.float32)


@contextmanager
def compose_up(volumes, **environment):
    """Runs each service on loopback, with the command and environment that Compose gives it."""
    config = subprocess.check_output(
        ["docker-compose", "-f", COMPOSE, "config"],
        env={"PATH": os.environ["PATH"], "ATTND_API_KEY": KEY, **environment},
    )
    with ExitStack() as stack:
        servers = []
        for service in yaml.safe_load(config)["services"].values():
            env = {name: value for name, value in service["environment"].items() if value}
            (volume,) = service["volumes"]
            source, target = (
                volume.split(":")[:2]
                if isinstance(volume, str)
                else (volume["source"], volume["target"])
            )
            assert env["ATTND_DATA_DIR"] == target
            env |= {"ATTND_DATA_DIR": str(volumes / source), "ATTND_HOST": "127.0.0.1"}
            servers.append(
                stack.enter_context(Server(*service.get("command", ()), env=IMAGE | env))
            )
        yield attnd.Cluster([server.url for server in servers], api_key=KEY)


def fill(cluster):
    cache = cluster.create_cache("split", layers=1, kv_heads=1, head_dim=32, dtype="f32")
    cache.write(K, V, position=0)
    return cache


def check(cluster, sequence=0):
    found = cluster.cache("split").attention(Q, seq_ids=[sequence], causal=True).output
    np.testing.assert_allclose(found, cluster.attention(Q, K, V, causal=True).output, atol=1e-5)


def test_compose_keeps_a_cache_through_a_restart(tmp_path):
    with compose_up(tmp_path) as cluster:
        fill(cluster)
        with pytest.raises(attnd.AttndError) as refusal:
            attnd.Cluster(cluster.urls).caches()
        assert refusal.value.status == 401
        subprocess.run(
            ["promtool", "check", "metrics"], input=cluster.metrics().encode(), check=True
        )
    with compose_up(tmp_path) as cluster:
        check(cluster)


def test_one_bucket_keeps_all_parts_when_the_volumes_are_lost(tmp_path):
    with S3() as s3:
        with compose_up(tmp_path, ATTND_STORE_URL=s3.url, **KEYS) as cluster:
            cache = fill(cluster)
            cache.save(0)
            cache.publish(0, [*range(300)])
        shutil.rmtree(tmp_path)
        tmp_path.mkdir()
        with compose_up(tmp_path, ATTND_STORE_URL=s3.url, **KEYS) as cluster:
            check(cluster)
            cache = cluster.cache("split")
            assert cache.match(1, [*range(300)]) == 256
            cache.write(K[:, :, 256:], V[:, :, 256:], seq_ids=[1], position=256)
            check(cluster, 1)


def test_compose_publishes_on_loopback_the_ports_that_it_names():
    text = COMPOSE.read_text()
    ports = [port for each in yaml.safe_load(text)["services"].values() for port in each["ports"]]
    assert ports == [f"{address}:8080" for address in re.findall(r"http://(127.0.0.1:\d+)", text)]


def test_the_manifest_gives_each_pod_the_name_that_it_documents():
    text = (ROOT / "deploy/kubernetes/cluster.yaml").read_text()
    servers, service = yaml.safe_load_all(text)
    for resource in servers, service:
        kubernetes_validate.validate(resource, "1.33", strict=True)
    spec, name = servers["spec"], service["metadata"]["name"]
    assert (spec["serviceName"], service["spec"]["clusterIP"]) == (name, "None")
    assert service["spec"]["selector"] == spec["template"]["metadata"]["labels"]
    pods = f'{servers["metadata"]["name"]}-{{n}}.{name}:8080" for n in range({spec["replicas"]})'
    assert pods in text
    assert "ATTND_API_KEY" in text
