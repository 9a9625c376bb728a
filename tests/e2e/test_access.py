"""A server with no key: where it listens, and which hosts and web pages it answers."""

import http.client
import json
import socket
import subprocess

import pytest
from wire import GEOMETRY, Reply, post_head, raw, send

from bench.launch import BINARY, Server


def ask(server, *headers, line="GET /v1/info HTTP/1.1"):
    """Sends just these header lines. {port} stands for the server's."""
    head = "\r\n".join((line, *headers, "", "")).replace("{port}", str(server.port))
    with raw(server, head.encode()) as connection:
        return read(connection)


def read(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


def start(*flags, **env):
    command = [BINARY, "--port=0", *flags]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


OWN = "Host: 127.0.0.1:{port}"


@pytest.mark.parametrize(
    "host",
    [
        "127.0.0.1:{port}",
        "127.0.0.1",
        "localhost:{port}",
        "LocalHost.:{port} ",
        "localhost:9",  # through a tunnel
        "[::1]:{port}",
        "[0:0:0:0:0:0:0:1]",
        "[::ffff:127.0.0.1]",
    ],
)
def test_its_own_names_are_accepted(server, host):
    assert ask(server, f"Host: {host}").status == 200


@pytest.mark.parametrize(
    "host",
    [
        "site.example",
        "site.example:{port}",
        "localhost.site.example",
        "127.0.0.1.site.example:{port}",
        "sitelocalhost",
        "localhost..",
        "localhost:{port}@site.example",
        "localhost:{port}.site.example",
        "localhost, site.example",
        "localhost:4294967376",
        "0.0.0.0:{port}",
        "192.0.2.1",
        "[::]",
        "[::1",
        "[::1].site.example",
        "a" * 5000,
        "é",
        "",
    ],
    ids=lambda host: host[:40],
)
def test_a_foreign_host_is_refused(server, host):
    error = ask(server, f"Host: {host}").error(403)
    assert error["code"] == "forbidden"
    assert "--allow-host" in error["message"]


@pytest.mark.parametrize("path", ["/healthz", "/metrics", "/v2/health/ready", "/", "/nowhere"])
def test_no_route_answers_a_stranger(server, path):
    line = f"GET {path} HTTP/1.1"
    assert ask(server, "Host: site.example", line=line).status == 403
    assert ask(server, OWN, "Origin: https://site.example", line=line).status == 403


def test_a_load_balancers_probe_needs_no_host(server):
    assert ask(server, line="GET /readyz HTTP/1.0").status == 200


def test_an_absolute_target_does_not_stand_in_for_the_host(server):
    own, foreign = (f"GET http://{name}/v1/info HTTP/1.1" for name in ("localhost", "site.example"))
    assert ask(server, "Host: site.example", line=own).status == 403
    assert ask(server, OWN, line=foreign).status == 404


@pytest.mark.parametrize(
    "headers",
    [
        (OWN, "host: site.example"),
        ("Host: site.example", OWN),
        (OWN, "Origin: https://site.example", "Origin: http://127.0.0.1:{port}"),
        (OWN, "Sec-Fetch-Site: cross-site", "Sec-Fetch-Site: none"),
    ],
)
def test_a_repeated_header_is_refused(server, headers):
    assert "more than one" in ask(server, *headers).error(400)["message"]


@pytest.mark.parametrize(
    "origin",
    [
        "https://site.example",
        "http://site.example:{port}",
        "null",
        "",
        "http://127.0.0.1",
        "http://localhost:3",
        "http://localhost.site.example:{port}",
        "http://127.0.0.1:{port}@site.example",
        "http://127.0.0.1:{port} https://site.example",
        "app://localhost:{port}",
    ],
)
def test_a_foreign_page_changes_nothing(server, origin):
    headers = {"Origin": origin.format(port=server.port), "Content-Type": "text/plain"}
    reply = send(server, "PUT", "/v1/caches/planted", json.dumps(GEOMETRY), headers)
    assert "--allow-origin" in reply.error(403)["message"]
    assert "Access-Control-Allow-Origin" not in reply.headers
    assert send(server, "GET", "/v1/caches/planted").status == 404


@pytest.mark.parametrize(
    ("host", "origin"),
    [
        ("127.0.0.1:{port}", "http://127.0.0.1:{port}"),
        ("127.0.0.1:{port}", "HTTP://LOCALHOST:{port}"),
        ("[::1]:9", "http://[::1]:9"),
        ("localhost:80", "http://localhost"),
    ],
)
def test_its_own_pages_are_accepted(server, host, origin):
    assert ask(server, f"Host: {host}", f"Origin: {origin}").status == 200


@pytest.mark.parametrize(
    ("site", "mode", "destination", "status"),
    [
        ("cross-site", "no-cors", "image", 403),
        ("same-site", "no-cors", "script", 403),
        ("cross-site", "navigate", "iframe", 403),
        ("cross-site", "navigate", "document", 200),
        ("none", "navigate", "document", 200),
        ("same-origin", "cors", "empty", 200),
    ],
)
def test_a_fetch_with_no_origin_is_known_by_its_site(server, site, mode, destination, status):
    fetch = f"Sec-Fetch-Site: {site}", f"Sec-Fetch-Mode: {mode}", f"Sec-Fetch-Dest: {destination}"
    assert ask(server, OWN, *fetch).status == status


def test_the_refusal_comes_before_the_body(server):
    with raw(server, post_head(1 << 30, extra="Origin: https://site.example\r\n")) as connection:
        assert read(connection).status == 403


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (
            [
                "--allow-host=Attnd.Example.",
                "--allow-host=other.example:81",
                "--allow-origin=https://App.Example:443/",
                "--allow-origin=http://localhost:3000",
            ],
            {"ATTND_ALLOW_HOST": "site.example"},  # the flags win
        ),
        (
            [],
            {
                "ATTND_ALLOW_HOST": "attnd.example, other.example:81",
                "ATTND_ALLOW_ORIGIN": "https://app.example,http://localhost:3000",
            },
        ),
    ],
)
def test_further_hosts_and_origins(flags, env):
    with Server(*flags, env=env) as server:
        for host in ("attnd.example", "attnd.example:8443", "other.example:81", "localhost"):
            assert ask(server, f"Host: {host}").status == 200
        for host in ("site.example", "other.example:82", "www.attnd.example", "app.example"):
            assert ask(server, f"Host: {host}").status == 403
        assert ask(server, "Host: attnd.example", "Origin: https://attnd.example").status == 200
        for origin in ("https://app.example", "http://localhost:3000"):
            reply = ask(server, OWN, f"Origin: {origin}", "Sec-Fetch-Site: cross-site")
            assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, origin)
        for origin in ("http://app.example", "https://app.example:444", "https://attnd.example"):
            assert ask(server, OWN, f"Origin: {origin}").status == 403
        assert ask(server, "Host: site.example", "Origin: https://app.example").status == 403


def test_a_key_takes_the_place_of_the_checks():
    with Server("--host=0.0.0.0", "--api-key=k", "--allow-origin=https://app.example") as server:
        stranger = "Host: site.example", "Origin: https://site.example"
        assert ask(server, *stranger).status == 401
        assert ask(server, *stranger, "Authorization: Bearer k").status == 200
        assert ask(server, *stranger, line="GET /readyz HTTP/1.1").status == 200

        asks = "Access-Control-Request-Method: PUT", "Access-Control-Request-Headers: authorization"
        line = "OPTIONS /v1/caches/chat HTTP/1.1"
        assert ask(server, *stranger, *asks, line=line).status == 401
        preflight = ask(server, OWN, "Origin: https://app.example", *asks, line=line)
        assert preflight.status == 200
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        assert ask(server, OWN, "Origin: https://app.example", *asks).status == 401


def test_the_unix_socket_takes_any_host_but_no_foreign_page(tmp_path):
    with Server(f"--socket={tmp_path}/s"):
        for extra, status in (("", 200), ("Origin: https://site.example\r\n", 403)):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(f"{tmp_path}/s")
                connection.sendall(f"GET /v1/info HTTP/1.1\r\nHost: attnd\r\n{extra}\r\n".encode())
                assert read(connection).status == status


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "::ffff:0.0.0.0", "192.0.2.1"])
@pytest.mark.parametrize("switch", ["", "false"])
def test_it_does_not_listen_beyond_loopback(server, tmp_path, host, switch):
    """The port is taken, so an attempt to bind it would end otherwise."""
    flags = f"--port={server.port}", f"--socket={tmp_path}/s", f"--data-dir={tmp_path}/data"
    result = start(*flags, ATTND_HOST=host, ATTND_ALLOW_ANONYMOUS=switch, ATTND_ALLOW_HOST="a")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "--allow-anonymous" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "env"), [(["--allow-anonymous"], {}), ([], {"ATTND_ALLOW_ANONYMOUS": "1"})]
)
def test_allow_anonymous_takes_any_host_but_no_foreign_page(flags, env):
    with Server("--host=0.0.0.0", *flags, env=env) as server:
        assert ask(server, "Host: attnd.default.svc:8080").status == 200
        assert ask(server, "Host: 192.0.2.1:80", "Origin: http://192.0.2.1").status == 200
        assert ask(server, OWN, "Origin: https://site.example").status == 403
        assert ask(server, "Host: site.example", "Origin: http://site.example").status == 403


@pytest.mark.parametrize(
    "flag",
    [
        "--allow-anonymous=maybe",
        "--allow-host=",
        "--allow-host=*",
        "--allow-host=http://attnd.example",
        "--allow-origin=*",
        "--allow-origin=null",
        "--allow-origin=app.example",
        "--allow-origin=https://app.example/page",
    ],
)
def test_a_bad_value_names_its_flag(flag):
    result = start(flag)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"{flag.partition('=')[0]} is" in result.stderr
