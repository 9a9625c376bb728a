"""Each file of deploy/ passes its own checker, and agrees with the server."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import kserve
import kubernetes_validate
import numpy as np
import pytest
import yaml

import attnd
from bench.launch import BINARY, ROOT

DEPLOY = ROOT / "deploy"


@pytest.mark.parametrize(
    "command",
    [
        f"{Path(sys.executable).parent}/hadolint Dockerfile",
        "docker-compose -f deploy/compose.yaml config -q",
        "ATTND_STORE_URL=x docker-compose -f deploy/compose.yaml"
        " -f deploy/compose-bucket.yaml config -q",
        "haproxy -c -dW -f deploy/haproxy.cfg",
        "promtool check config deploy/prometheus.yml",
        "promtool test rules tests/deploy/alerts_test.yml",
    ],
    ids=["Dockerfile", "compose", "bucket", "haproxy", "prometheus", "alerts"],
)
def test_checker(command):
    subprocess.run(command, shell=True, cwd=ROOT, check=True)


def test_systemd_unit(tmp_path):
    unit = tmp_path / "attnd.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/usr/local/bin/attnd", str(BINARY)))
    command = ["systemd-analyze", "verify", "--man=no", unit]
    assert "attnd" not in subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("name", ["attnd", "caches"])
def test_kubernetes_manifests(name):
    for resource in yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text()):
        kubernetes_validate.validate(resource, "1.33", strict=True)


def test_kserve_manifest():
    """A predictor is a pod's spec, and a few fields of KServe's own."""
    manifest = yaml.safe_load((DEPLOY / "kubernetes/kserve.yaml").read_text())
    pod = manifest["spec"]["predictor"]
    assert set(pod) <= set(kserve.V1beta1PredictorSpec.attribute_map.values())
    del pod["minReplicas"], pod["maxReplicas"], pod["timeout"]
    kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod", "spec": pod}, "1.33", True)


@pytest.mark.parametrize("binary", [False, True])
def test_kserves_own_client(server, binary):
    inputs = [kserve.InferInput(name, [1, 2], "FP32") for name in "qkv"]
    for each in inputs:
        each.set_data_from_numpy(np.float32([[3, 4]]), binary_data=binary)
    rest = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
    call = rest.infer(server.url, kserve.InferRequest("attention", inputs), "attention")
    assert asyncio.run(call).outputs[0].as_numpy().tolist() == [[3, 4]]


def test_settings_and_probes_exist():
    files = [ROOT / "Dockerfile", *(path for path in DEPLOY.rglob("*") if path.is_file())]
    text = "".join(path.read_text() for path in files)
    flags = re.findall(r"--([a-z-]+)", subprocess.check_output([BINARY, "--help"], text=True))
    routes = json.loads((ROOT / "proto/openapi.json").read_text())["paths"]
    variables = {name.lower().replace("_", "-") for name in re.findall(r"ATTND_([A-Z_]+)", text)}
    probes = set(re.findall(r"(?:path: |httpchk GET )(/[\w/]+)", text))
    assert set() < variables <= set(flags)
    assert set() < probes <= set(routes)


def test_metrics_pass_promtool_and_hold_what_the_alerts_read(client):
    client.attention(*np.ones((3, 2, 2), np.float32))
    with pytest.raises(attnd.NotFound):
        client.cache('"\nevil').info()
    text = client.metrics()
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    read = set(re.findall(r"attnd_\w+", (DEPLOY / "alerts.yml").read_text()))
    assert set() < read <= set(re.findall(r"^\w+", text, re.M))


def test_the_image_is_given_the_sources_and_packages_that_the_server_needs():
    plan = subprocess.check_output(["make", "-Bn", "build/attnd"], cwd=ROOT, text=True)
    folders = set(re.findall(r" (\w+)/\S+\.c\b", plan))
    assert set() < folders <= set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    table = (ROOT / "scripts/packages").read_text()
    packages = set(re.findall(r"^(?:build|engine) +(\S+)", table, re.M))
    assert set() < packages <= set((ROOT / "Dockerfile").read_text().split())
