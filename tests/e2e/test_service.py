"""The command line, the routes and the limits."""

import subprocess

import pytest
import torch
from wire import TINY, attend, endless, normal, pack, post_head, raw, send

from bench.launch import BINARY, Server


def run(*flags):
    return subprocess.run([BINARY, *flags], capture_output=True, text=True, timeout=60)


def test_the_printed_curl_line_works(server):
    assert server.url.startswith("http://127.0.0.1:")
    command = server.greeting.split("Try: ")[1]
    assert b'"output"' in subprocess.check_output(["sh", "-c", command])


def test_info_and_health(server):
    assert send(server, "GET", "/healthz").json == {"status": "ok"}
    assert send(server, "HEAD", "/healthz").status == 200
    info = send(server, "GET", "/v1/info").json
    assert run("--version").stdout == f"attnd {info['version']}\n"
    assert {info["backend"], "openblas"} <= set(info["backends"])
    assert info["limits"]["max_json"] == 64 << 20


def test_a_flag_wins_over_the_environment():
    env = {"ATTND_THREADS": "3", "ATTND_BACKEND": "nonsense", "ATTND_MAX_BODY": "1.5MiB"}
    with Server("--backend=openblas", env=env) as server:
        info = send(server, "GET", "/v1/info").json
    assert (info["threads"], info["backend"], info["limits"]["max_body"]) == (
        3,
        "openblas",
        3 << 19,
    )


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--port", "http"], "--port is 'http'"),
        (["--port", "70000"], "65535"),
        (["--threads"], "needs a value"),
        (["--max-body", "1X"], "512M"),
        (["--backend", "cuda"], "openblas"),
        (["--colour"], "--help"),
        (["--port", "0", "-colour"], "-colour is not"),
        (["serve"], "--help"),
    ],
)
def test_a_bad_setting_gives_one_line(flags, says):
    result = run(*flags)
    assert result.returncode == 2
    assert says in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_taken_port_gives_one_line(server):
    result = run("--port", str(server.port))
    assert result.returncode == 1
    assert result.stderr.endswith(f"port {server.port}: Address already in use\n")


def test_a_file_sent_with_curls_d_is_told_of_data_binary(server, tmp_path):
    (tmp_path / "file").write_bytes(pack(normal(1, 1, 1, 4, 4, 8)))
    command = ["curl", "-s", "-d", f"@{tmp_path}/file", f"{server.url}/v1/attention"]
    assert b"--data-binary" in subprocess.check_output(command)


def test_unknown_routes_and_methods(server):
    assert "/v1/attention" in send(server, "POST", "/attention", TINY).error(404)["message"]
    reply = send(server, "GET", "/v1/attention")
    assert reply.error(405)["code"] == "method_not_allowed"
    assert reply.headers["Allow"] == "POST"


@pytest.fixture(scope="module")
def cramped():
    with Server("--max-body=2M", "--max-json=1K", "--max-reply=1M") as running:
        yield running


@pytest.mark.parametrize(
    ("body", "flag"),
    [
        (lambda: bytes(48 << 20), "--max-body"),
        (lambda: iter([bytes(2 << 20), b"x"]), "--max-body"),
        (lambda: b" " * 2000, "--max-json"),
        (
            lambda: pack({**normal(1, 1, 1, 999, 1, 1), "v": torch.ones(1, 1, 1, 999)}),
            "--max-reply",
        ),
    ],
)
def test_a_python_client_receives_its_413(cramped, body, flag):
    assert flag in send(cramped, "POST", "/v1/attention", body()).error(413)["message"]
    assert send(cramped, "POST", "/v1/attention", TINY).status == 200


@pytest.mark.parametrize("extra", ["", "Expect: 100-continue\r\n"])
def test_a_huge_length_is_refused_before_its_body(server, extra):
    with raw(server, post_head(1 << 60, extra=extra)) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_deadline_gives_504(server):
    assert attend(server, endless(), timeout_ms=20).error(504)["field"] == "timeout_ms"


@pytest.mark.native
def test_memory_does_not_grow_with_the_square_of_the_context():
    body = pack(normal(1, 1, 1, 32768, 32768, 64))
    with Server("--threads=2") as server:
        reply = send(server, "POST", "/v1/attention?causal=true", body)
        assert reply.status == 200
        assert server.memory("VmHWM") - len(body) - len(reply.body) < 64 << 20
