"""The image, built and run."""

import csv
import platform
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
from engines import Buildah, Docker, output
from loopback import free_port, until

import attnd


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    has_docker = subprocess.run("docker info", shell=True, capture_output=True).returncode == 0
    yield Docker() if has_docker else Buildah(folder)
    shutil.rmtree(folder)


@contextmanager
def serving(image, port, *env):
    env = ["ATTND_HOST=127.0.0.1", f"ATTND_PORT={port}", "ATTND_LOG=errors", *env]
    command = image.command(image.config["Entrypoint"], env)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f":{port}" in process.stdout.readline() + process.stdout.readline()
            yield process
        finally:
            if process.poll() is None:
                image.terminate(process)
    assert process.returncode == 0


def test_it_is_not_root_and_has_no_compiler(image):
    script = "id -u; command -v cc make; find / -xdev -writable -type d 2>/dev/null; true"
    assert output(*image.command(["sh", "-c", script])) == "65532\n/var/lib/attnd"


def test_it_serves_as_its_variables_say_and_passes_its_health_check(image):
    port = free_port()
    check = image.command(image.config["Healthcheck"]["Test"][1:], [f"ATTND_PORT={port}"])
    assert subprocess.run(check).returncode != 0
    with serving(image, port, "ATTND_API_KEY=secret", "ATTND_THREADS=1"):
        assert subprocess.run(check).returncode == 0
        client = attnd.Client(f"127.0.0.1:{port}", api_key="secret")
        q, k, v = np.random.default_rng(0).standard_normal((3, 256, 64), np.float32)
        weights = np.exp(q.astype(float) @ k.T / 8)
        expected = weights @ v / weights.sum(1, keepdims=True)
        assert np.abs(client.attention(q, k, v).output - expected).max() < 2e-6
        assert client.info()["threads"] == 1


def test_it_does_not_start_without_a_key(image):
    run = subprocess.run(image.command(image.config["Entrypoint"]), capture_output=True, timeout=60)
    assert run.returncode == 2
    assert b"--allow-anonymous" in run.stderr


def test_it_drains_on_stop(image):
    port = free_port()
    with serving(image, port, "ATTND_DRAIN_DELAY_S=5") as process:
        client = attnd.Client(f"127.0.0.1:{port}", retries=0)
        image.terminate(process)
        until(lambda: not client.ready())
        assert client.attention(*np.ones((3, 1, 1), np.float32)).output == 1
        process.wait(60)


@pytest.fixture(scope="module")
def perf_analyzer(tmp_path_factory):
    """Triton's load generator needs glibc 2.38, which the image has and the host may not."""
    folder = tmp_path_factory.mktemp("perf")
    wheel = f"--platform=manylinux_2_38_{platform.machine()}", "perf-analyzer==2.60.0"
    output(sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder, *wheel)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder)
    (program,) = (path for path in folder.rglob("perf_analyzer") if path.is_file())
    program.chmod(0o755)
    program.parent.chmod(0o777)  # for its report
    return program.parent


@pytest.mark.parametrize("model", ["attention-fp32", "attention-fp16", "attention-bf16:causal"])
def test_perf_analyzer_measures_the_lean_models(image, perf_analyzer, model):
    port = free_port()
    argv = ["/perf/perf_analyzer", "-u", f"127.0.0.1:{port}", "-m", model, "--request-count=50"]
    argv += [*(f"--shape={name}:1,2,64,32" for name in "qkv"), "-f", f"/perf/{port}.csv"]
    with serving(image, port):
        output(*image.command(argv, volumes=[f"{perf_analyzer}:/perf"]))
        metrics = attnd.Client(f"127.0.0.1:{port}").metrics()
    (report,) = csv.DictReader((perf_analyzer / f"{port}.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0
    assert f"attnd_tokens_total {50 * 64}\n" in metrics
